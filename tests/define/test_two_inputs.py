"""Formulas of the gate and the up together."""

import functools
import pickle

import numpy as np
import pytest

import cupy_act as ca
from tests.fp8 import checks as fp8
from tests.fp8.reference import CODES, rounded
from tests.support.cases import BF16, BLEND, F16, F32, F64, SWIGLU, Subject, describe, inputs, normal, parameter
from tests.support.checks import assert_results, backward, check, check_backward, download, forward
from tests.support.compare import assert_same_bits

SPELLED_OUT = Subject(ca.define("own", lambda x, up: x * ca.math.sigmoid(x) * up), SWIGLU.function, True)


@pytest.mark.kernel_path
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (BF16, {"t": -1.5}),
        (F16, {"interleave": 1, "limit": 1.5, "offset": 0.5}),
        (F32, {"interleave": 8, "gate_first": False, "limit": 1.5, "clamp_at": "before_bias"}),
    ],
    ids=describe,
)
def test_packed(backend, dtype, options):
    check(backend, BLEND, inputs(BLEND, (9, 40), dtype, bias=F32, scale=F32, mask=bool), **options)


@pytest.mark.kernel_path
@pytest.mark.parametrize("shape", [(), (2, 33)], ids=describe)
def test_separate_with_a_parameter(backend, shape):
    arrays = inputs(BLEND, (2, 9, 33), F64, separate=True, bias=F32, up_bias=F64, scale=F64)
    check_backward(backend, BLEND, arrays | {"t": parameter(shape)}, return_output=True, limit=2, offset=-1)


def test_swiglu_spelled_out(backend):
    check(backend, SPELLED_OUT, inputs(SWIGLU, (9, 40), bias=F32), limit=2, offset=1)


@fp8.on_formats("128", "row", "tensor")
def test_quantize(backend, format):
    fp8.check(backend, BLEND, inputs(BLEND, (5, 136), BF16, scale=F32), format)


def test_backward_from_a_saved_input(backend):
    arrays = inputs(BLEND, (5, 40), BF16) | {"t": parameter(40)}
    codes = rounded(arrays["x"]).astype(CODES["e4m3"])
    grads = backward(backend, BLEND.op, arrays | {"x": fp8.put_codes(backend, codes)}, save_input="e4m3")
    assert_results(download(backend, grads), BLEND.expected(arrays | {"x": codes.astype(BF16)}), arrays)


@pytest.mark.parametrize("used", ["x", "up"])
def test_a_formula_that_ignores_one_input(backend, used):
    op = pickle.loads(pickle.dumps(ca.define("one", lambda x, up: x if used == "x" else up)))
    arrays, ignored = inputs(BLEND, (3, 8), separate=True), "up" if used == "x" else "x"
    arrays[ignored][0] = np.nan
    results = download(backend, backward(backend, op, arrays, return_output=True))
    assert_same_bits(results["y"], arrays[used])
    assert_same_bits(results[used], arrays["dy"])
    assert not results[ignored].any()


def test_nan_in_the_up_passes_a_where(backend):
    op = ca.define("chosen", lambda x, up: ca.math.where(up > 0, x, 0))
    arrays = {"x": normal((1, 3)), "up": np.array([[1, np.nan, -1]], F32)}
    np.testing.assert_array_equal(backend.get(forward(backend, op, arrays)), [[arrays["x"][0, 0], np.nan, 0]])


def test_ways_to_name_the_second_argument():
    def positional(x, up, /, t):
        return t * x - up

    same = [lambda x, up, t: t * x - up, lambda gate, *, up, t: t * gate - up, positional]
    (op,) = {ca.define("own", function, t=2) for function in same}
    assert op.is_gated
    for constant in (lambda x, up=3: x * up, functools.partial(lambda x, up: x * up, up=3)):
        assert ca.define("own", constant) == ca.define("own", lambda x: x * 3)


def test_errors():
    with pytest.raises(TypeError, match="up must be the function's second argument"):
        ca.define("bad", lambda x, t, up: x * up, t=1)
    leaked = []
    ca.define("first", lambda x, up: leaked.append(up) or x)
    with pytest.raises(TypeError, match="up belongs to another formula"):
        ca.define("second", lambda x: x * leaked[0])
    with pytest.raises(TypeError, match="gated already"):
        BLEND.op.gated()
    with pytest.raises(ValueError, match="must be a unary op"):
        ca.gated_rms_norm([1.0], [1.0], activation=BLEND.op)
    for refuses in (BLEND.op.with_options, functools.partial(BLEND.op, [1.0, 2.0])):
        with pytest.raises(ValueError, match=r"^blend: clamp_at cannot be 'after_activation'"):
            refuses(limit=1, clamp_at="after_activation")


def test_what_it_says_of_itself():
    op = BLEND.op.with_options(limit=7, offset=1)
    assert repr(op) == "<cupy_act.blend(t=0.5, limit=7.0, offset=1.0)>"
    assert "y = row_scale * f(min(a, limit), clip(u, -limit, limit) + offset)" in op.__doc__
    assert "f(x, up) = tanh(x * up) + t * x" in op.__doc__
    assert "after_activation" not in op.__doc__
    assert r"f(x, \mathrm{up}) &= \operatorname{tanh}\left(x \cdot \mathrm{up}\right)" in op._repr_latex_()
    assert "= a * u;" in op.cuda_source()
