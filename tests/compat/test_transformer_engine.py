"""TransformerEngine's plain functions. The scaled ones are in test_functions.py."""

import jax
import ml_dtypes
import numpy as np
import pytest
import torch

import cupy_act as ca
from cupy_act.compat import transformer_engine as te
from tests.compat.support import check_autograd, compiled, eager
from tests.support.backends import BACKENDS
from tests.support.cases import F32, SUBJECTS, inputs
from tests.support.compare import assert_matches, assert_same_bits

UNARY = {"gelu": "gelu_tanh", "qgelu": "quick_gelu", "relu": "relu", "srelu": "squared_relu", "silu": "silu"}
GATED = {"geglu": "geglu_tanh", "qgeglu": "quick_geglu", "reglu": "reglu", "sreglu": "squared_reglu"}
GATED |= {"swiglu": "swiglu", "glu": "glu", "clamped_swiglu": "swiglu_oai", "situglu": "situ_glu"}
SUBJECT = {name: SUBJECTS[ours] for name, ours in (UNARY | GATED).items()}
BACKWARD = {name: f"d{name}" for name in SUBJECT} | {"clamped_swiglu": "clamped_dswiglu"}
ON_A_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cupy", "torch-cuda")]
SHAPE = (2, 3, 32)


def check(name, backend, **options):
    """`options` have our names, in the order of TransformerEngine's arguments."""
    arrays = inputs(SUBJECT[name], SHAPE)
    given, expected, rest = backend.put_all(arrays), SUBJECT[name].expected(arrays, **options), options.values()
    assert_matches(backend.get(getattr(te, name)(given["x"], None, *rest)), expected["y"])
    assert_matches(backend.get(getattr(te, BACKWARD[name])(given["dy"], given["x"], None, *rest)), expected["x"])


def test_every_function_is_covered():
    plain = {name for name in te.__all__ if not name.startswith("scaled_")}
    assert plain == {*SUBJECT, *BACKWARD.values(), *(f"dbias_d{name}" for name in UNARY)}


@pytest.mark.parametrize("backend", ["numpy", "jax", "torch-cpu"])
@pytest.mark.parametrize("name", SUBJECT)
@pytest.mark.thorough(unless={"backend": ["numpy", "torch-cpu"]})
def test_values_and_gradients(name, backend):
    check(name, BACKENDS[backend]())


def test_options():
    check("clamped_swiglu", BACKENDS["numpy"](), limit=1.5, alpha=1.25, offset=0.5)
    check("situglu", BACKENDS["numpy"](), gate_cap=2.0, up_cap=3.0)


def test_autograd(device):
    arrays = inputs(SUBJECT["swiglu"], SHAPE)
    check_autograd(lambda x: te.swiglu(x, None), arrays, SUBJECT["swiglu"].expected(arrays), device)


def check_bias_gradient(name, backend, wrap=lambda function: function, quantizer=None):
    arrays = inputs(SUBJECT[name], SHAPE)
    given, expected = backend.put_all(arrays), SUBJECT[name].expected(arrays | {"bias": np.zeros(SHAPE[-1], F32)})
    dbias, dx = wrap(lambda dy, x: getattr(te, f"dbias_d{name}")(dy, x, quantizer))(given["dy"], given["x"])
    assert_matches(backend.get(dbias), expected["bias"])
    if quantizer is None:
        assert_matches(backend.get(dx), expected["x"])
    else:  # half a step of e4m3, with room for its subnormal codes
        plain = getattr(te, BACKWARD[name])(arrays["dy"], arrays["x"])
        np.testing.assert_allclose(backend.get(dx.dequantize()), plain, rtol=2**-4, atol=1e-4)


@pytest.mark.parametrize("name", UNARY)
def test_the_bias_gradient(name):
    check_bias_gradient(name, BACKENDS["numpy"]())


@pytest.mark.parametrize("backend", ["numpy", "jax", "torch-cpu", *ON_A_GPU])
def test_the_bias_gradient_is_summed_before_quantising(backend):
    check_bias_gradient("gelu", BACKENDS[backend](), quantizer=ca.FP8(block=32))


@pytest.mark.parametrize(("backend", "wrap"), [("jax", jax.jit), ("torch-cpu", compiled)], ids=["jax", "torch"])
def test_the_bias_gradient_under_a_compiler(backend, wrap):
    check_bias_gradient("silu", BACKENDS[backend](), wrap)


@pytest.mark.parametrize(
    ("backend", "wrap"), [("numpy", eager), ("jax", jax.jit), ("torch-cpu", eager), ("torch-cpu", compiled)]
)
def test_the_bias_gradient_of_an_input_saved_as_e4m3(backend, wrap):
    backend, arrays = BACKENDS[backend](), inputs(SUBJECT["gelu"], SHAPE)
    codes = arrays["x"].astype(ml_dtypes.float8_e4m3fn)
    expected = SUBJECT["gelu"].expected(arrays | {"x": codes.astype(F32), "bias": np.zeros(SHAPE[-1], F32)})
    given = backend.put_all({"dy": arrays["dy"], "x": codes})
    dbias, dx = wrap(te.dbias_dgelu)(given["dy"], given["x"])
    assert dbias.dtype == dx.dtype == given["dy"].dtype
    assert_matches(backend.get(dbias), expected["bias"])
    assert_matches(backend.get(dx), expected["x"])


def test_the_bias_gradient_of_no_rows_is_zero():
    nothing = torch.ones(0, 8, dtype=torch.bfloat16)
    dbias, dx = te.dbias_drelu(nothing, nothing, None)
    assert (dbias.dtype, dbias.tolist(), dx.shape) == (torch.bfloat16, [0] * 8, (0, 8))


@pytest.mark.parametrize("format", [ca.FP8("e5m2", "tensor"), ca.MXFP8(), ca.NVFP4()], ids=["tensor", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("name", SUBJECT)
def test_a_quantizer_is_a_format(name, format):
    arrays = inputs(SUBJECT[name], SHAPE)
    for function, given in ((name, ["x"]), (BACKWARD[name], ["dy", "x"])):
        got, plain = (getattr(te, function)(*map(arrays.get, given), quantizer) for quantizer in (format, None))
        assert got.format == format
        assert_same_bits(got.dequantize(), ca.identity.quantize(plain, format=format).dequantize())


def test_bad_arguments():
    x = np.ones((2, 8), F32)
    for function, arrays in ((te.gelu, [x]), (te.dgelu, [x, x]), (te.dbias_dgelu, [x, x])):
        with pytest.raises(TypeError, match=r"gelu_tanh: format must be a cupy_act\.FP8, .* got object"):
            function(*arrays, object())
    with pytest.raises(TypeError, match="relu: x must be an array, got NoneType"):
        te.dbias_drelu(x, None)
    with pytest.raises(ValueError, match="relu: x must have a last axis"):
        te.dbias_drelu(x[0, 0], x[0, 0])
    with pytest.raises(ValueError, match="relu: dy must have"):
        te.dbias_drelu(x[:, :4], x)
    with pytest.raises(ValueError, match="relu: dy must have"):
        te.dbias_drelu(x[:, :4], x.astype(ml_dtypes.float8_e4m3fn))
