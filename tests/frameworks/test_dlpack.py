"""PyTorch and JAX as plain arrays, and objects that offer nothing but DLPack."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import cupy_act as ca
from tests.support.backends import BACKENDS
from tests.support.capsules import COMPLEX, CUDA, OPENCL, READ_ONLY, Foreign, Handmade, HandmadeLegacy
from tests.support.cases import BF16, F16, F32, F64, LAYOUTS, SILU, SWIGLU, blank, describe, inputs, normal
from tests.support.checks import assert_results, check, download, forward
from tests.support.compare import assert_matches, assert_same_bits

both_versions = pytest.mark.parametrize("producer", [Handmade, HandmadeLegacy])


@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=describe)
def test_results_come_back_in_the_type_of_x(framework, dtype):
    arrays = inputs(SWIGLU, (2, 5, 16), dtype, bias=F32, scale=F32, mask=bool)
    check(framework, SWIGLU, arrays, return_output=True, limit=2)


def test_ranks_and_empty_arrays(framework):
    check(framework, SILU, {"dy": normal((), seed=1), "x": normal(())})
    check(framework, SWIGLU, inputs(SWIGLU, (0, 16), bias=F32, scale=F32))


def test_out_dtype_of_any_framework(framework):
    dtype = framework.put(np.ones(1, BF16)).dtype
    assert ca.swiglu.with_options(out_dtype=dtype) == ca.swiglu.with_options(out_dtype="bfloat16")
    assert framework.get(forward(framework, ca.swiglu, inputs(SWIGLU, (7, 40)), out_dtype=dtype)).dtype == BF16


def test_an_array_as_an_option_is_refused(framework):
    with pytest.raises(TypeError, match=r"^swiglu\b.*limit"):
        forward(framework, ca.swiglu, inputs(SWIGLU, (7, 40)), limit=framework.put(np.array(2, F32)))


def test_numpy_arguments_beside_another_framework(framework):
    arrays = inputs(SWIGLU, (5, 16), bias=F32, scale=F32)
    y = ca.swiglu(framework.put(arrays["x"]), bias=arrays["bias"], row_scale=arrays["row_scale"])
    assert_matches(framework.get(y), SWIGLU.expected(arrays)["y"])


def test_a_sequence_of_arrays_is_no_x(framework):
    half = framework.put(np.ones((2, 4), F32))
    for x in ((half, half), [half, half], [[np.ones((2, 4)), half]]):
        with pytest.raises(TypeError, match=rf"swiglu: x must be .* got a {type(x).__name__} of {type(half).__name__}"):
            ca.swiglu(x)
    assert ca.relu([np.ones(2), (np.float32(-1), 2)]).tolist() == [[1, 1], [0, 2]]


def test_torch_arguments_beside_numpy():
    arrays = inputs(SWIGLU, (5, 16), bias=BF16)
    grads = ca.swiglu.backward(arrays["dy"], arrays["x"], bias=BACKENDS["torch-cpu"]().put(arrays["bias"]))
    assert_results(download(BACKENDS["numpy"](), grads), SWIGLU.expected(arrays), arrays)


@pytest.mark.parametrize("layout", ["shifted", "column_slice", "transposed"])
def test_strided_torch_tensors(layout):
    arrays = inputs(SWIGLU, (5, 16), BF16, bias=F32, scale=F32)
    check(BACKENDS["torch-cpu"](), SWIGLU, {name: LAYOUTS[layout](array) for name, array in arrays.items()})


@pytest.mark.parametrize("backend", ["torch-cpu", pytest.param("torch-cuda", marks=pytest.mark.gpu)], indirect=True)
class TestTorch:
    def test_out_is_filled_and_autograd_is_told(self, backend):
        arrays, out = inputs(SWIGLU, (7, 40)), backend.put(blank((7, 40), F32))
        for _ in range(2):  # the second call is warm
            version = out._version
            assert forward(backend, ca.swiglu, arrays, out=out) is out
            assert out._version > version
        assert_matches(backend.get(out), SWIGLU.expected(arrays)["y"])

    def test_lazy_negation_is_seen(self, backend):
        arrays = inputs(SWIGLU, (7, 40))
        negated = backend.put(-arrays["x"])
        ca.swiglu(negated)
        assert_matches(backend.get(ca.swiglu(negated._neg_view())), SWIGLU.expected(arrays)["y"])

    def test_a_parameter_under_no_grad(self, backend):
        arrays = inputs(SWIGLU, (7, 40))
        with backend.torch.no_grad():
            y = ca.swiglu(backend.torch.nn.Parameter(backend.put(arrays["x"])))
        assert_matches(backend.get(y), SWIGLU.expected(arrays)["y"])

    def test_integer_x_is_refused(self, backend):
        with pytest.raises(TypeError, match=r"^silu\b.*\bx\b"):
            ca.silu(backend.put(np.arange(4)))


def test_jax_arrays_are_never_written():
    jax = BACKENDS["jax"]()
    x, out = normal((4, 8)), jax.put(np.zeros((4, 8), F32))
    with pytest.raises(TypeError, match=r"^silu\b.*\bout\b"):
        ca.silu(jax.put(x), out=out)
    with pytest.raises((TypeError, ValueError), match=r"^silu\b.*\bout\b"):
        ca.silu(x, out=out)
    assert not jax.get(out).any()


@both_versions
@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64], ids=describe)
def test_every_argument_as_a_capsule(producer, dtype):
    arrays = inputs(SWIGLU, (2, 3, 8), dtype, separate=True, bias=F32, up_bias=BF16, scale=F16, mask=bool)
    given = {name: producer(array) for name, array in arrays.items()}
    grads = ca.swiglu.backward(**given, return_output=True)
    results = download(BACKENDS["numpy"](), grads)
    assert len(results) == 6
    assert_results(results, SWIGLU.expected(arrays), arrays)
    gc.collect()
    for capsule in given.values():
        capsule.assert_released()


@both_versions
@pytest.mark.parametrize(
    ("view", "fields"),
    [
        (np.s_[:], {"strides": None}),
        (np.s_[1:], {"byte_offset": 32}),
        (np.s_[::-1, ::2], {}),
        (np.s_[0, ::-1], {"strides": [2**62 - 1]}),  # how CuPy has exported a stride of -1
        (np.s_[::-1], {"strides": [2**62 - 8, 1]}),
        (np.s_[:1], {"strides": [12345678901, 1]}),
        (np.s_[:0], {"strides": None}),
        (np.s_[0, 0, ...], {"strides": None}),
        (np.s_[:], {"flags": READ_ONLY}),
    ],
    ids=[
        "no_strides",
        "offset",
        "negative",
        "wrapped",
        "wrapped_rows",
        "unused_stride",
        "empty",
        "rank_0",
        "read_only",
    ],
)
def test_odd_capsules(producer, view, fields):
    x = normal((4, 8))[view]
    assert_matches(ca.silu(producer(x, **fields)), SILU.expected({"dy": x, "x": x})["y"])


@both_versions
@pytest.mark.parametrize("fields", [{"code": 99}, {"code": COMPLEX}, {"lanes": 4}], ids=describe)
def test_unknown_dtype(producer, fields):
    x = producer(normal((4, 8), F64), **fields)
    with pytest.raises(TypeError, match=r"^silu\b.*\bx\b"):
        ca.silu(x)
    gc.collect()
    x.assert_released()


def test_unknown_device():
    with pytest.raises((TypeError, ValueError), match=r"^silu\b.*\bx\b"):
        ca.silu(Handmade(normal((4, 8)), device=(OPENCL, 0)))


def test_different_devices_are_both_named():
    with pytest.raises(ValueError, match=r"^silu\b.*bias") as raised:
        ca.silu(normal((4, 8)), bias=Handmade(normal(8), device=(CUDA, 0)))
    assert all(device in str(raised.value).lower() for device in ("cpu", "cuda"))


@both_versions
def test_capsule_as_out(producer):
    x, buffer = normal((4, 8)), blank((4, 16), F32)
    out = producer(buffer[:, ::2])
    assert ca.silu(x, out=out) is out
    assert_same_bits(buffer[:, ::2], ca.silu(x))
    assert np.isnan(buffer[:, 1::2]).all()


def test_read_only_capsule_as_out():
    buffer = blank((4, 8), F32)
    with pytest.raises(ValueError, match=r"^silu\b.*\bout\b"):
        ca.silu(normal((4, 8)), out=Handmade(buffer, flags=READ_ONLY))
    assert np.isnan(buffer).all()


def test_result_in_the_namespace_of_x():
    class Own(Foreign):
        def __array_namespace__(self, api_version=None):
            return SimpleNamespace(from_dlpack=lambda array, **keywords: Own(np.from_dlpack(array)))

    x = normal((4, 8))
    y = ca.silu(Own(x))
    assert type(y) is Own
    assert_same_bits(np.from_dlpack(y), ca.silu(x))
    assert type(ca.silu.backward(y, Own(x)).x) is Own


def test_cpu_producers_are_given_no_stream():
    x = Foreign(normal((4, 8)))
    ca.silu(x)
    assert set(x.streams) == {None}


def test_no_argument_outlives_its_call():
    references = []
    for call in range(10_000):
        x = np.ones((2, 8), F32)
        references.append(weakref.ref(x))
        if call % 4:
            ca.swiglu(Foreign(x))
        else:
            with pytest.raises(ValueError, match="bias"):
                ca.swiglu(Foreign(x), bias=Foreign(x[0, 1:]))
    del x
    gc.collect()
    assert sum(reference() is not None for reference in references) == 0
