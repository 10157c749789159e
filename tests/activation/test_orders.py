"""Any order of axes in memory, in and out, and the option that keeps x's."""

import itertools
import pickle

import numpy as np
import pytest

import cupy_act as ca
from tests.emulator import EmulatedArray
from tests.emulator.nvrtc import kernels_of
from tests.fp8 import checks as fp8
from tests.support import checks
from tests.support.backends import Emulated, NumPy
from tests.support.cases import (
    BF16,
    F32,
    F64,
    SILU,
    SUBJECTS,
    SWIGLU,
    inputs,
    normal,
    parameter,
    permuted,
    stepped,
)

T, CHANNELS_LAST = (1, 0), (0, 2, 3, 1)


def stored(arrays, order, names=("x", "up", "dy")):
    return {name: permuted(array, order) if name in names else array for name, array in arrays.items()}


def order_of(array):
    strides = array.stride() if hasattr(array, "stride") else array.strides
    return tuple(np.argsort(strides)[::-1])


SIZES = np.array([33, 0, 70, 5])
# The subject, its arrays and its options. Each goes through windows.
WINDOWS = {
    "whole vectors": (SWIGLU, stored(inputs(SWIGLU, (136, 72), BF16, scale=F32), T, "x"), {}),
    "odd sizes": (SWIGLU, stored(inputs(SWIGLU, (67, 131), BF16, scale=F32, mask=bool), T), {}),
    "stacked, with a spare band": (SWIGLU, stored(inputs(SWIGLU, (936, 72), BF16, scale=F32), T, "x"), {}),
    "in and out": (SWIGLU, stored(inputs(SWIGLU, (520, 70), BF16, bias=F32, scale=F32), T), {"order": "K"}),
    "interleaved": (SWIGLU, stored(inputs(SWIGLU, (40, 24), F32), T, "x"), {"interleave": 1}),
    "channels last": (SILU, stored(inputs(SILU, (2, 72, 4, 6), BF16), CHANNELS_LAST, "x"), {}),
    "three channels": (SILU, stored(inputs(SILU, (2, 3, 20, 61), F64), CHANNELS_LAST), {}),
    "into three channels": (SILU, stored(inputs(SILU, (2, 20, 31, 3), BF16), (0, 3, 1, 2)), {}),
    "a parameter": (
        SUBJECTS["leaky_relu"],
        stored(inputs(SILU, (3, 40, 5, 7), scale=F32), CHANNELS_LAST) | {"slope": parameter(7)},
        {"order": "K"},
    ),
    "groups": (
        SWIGLU,
        stored(inputs(SWIGLU, (120, 32), BF16), T) | {"group_sizes": SIZES, "bias": normal((4, 64))},
        {"order": "K"},
    ),
    "slabs": (SWIGLU, stored(inputs(SWIGLU, (4, 76, 32), BF16), (0, 2, 1)) | {"row_counts": SIZES}, {"order": "K"}),
    "upside down": (SILU, inputs(SILU, (40, 9), BF16) | {"x": stepped(normal((9, 40), BF16), (1, -1)).T}, {}),
}


@pytest.mark.kernel_path
@pytest.mark.parametrize("case", WINDOWS)
def test_values(backend, case):
    subject, arrays, options = WINDOWS[case]
    if case == "upside down" and type(backend).__name__.startswith("Torch"):
        arrays = arrays | {"x": permuted(arrays["x"], T)}  # a tensor has no negative strides
    checks.check(backend, subject, arrays, return_output=True, **options)


@pytest.mark.parametrize("case", WINDOWS)
def test_the_cases_go_through_windows(case):
    subject, arrays, options = WINDOWS[case]
    for call in (checks.forward, checks.backward):
        kernels = kernels_of(lambda call=call: call(Emulated(), subject.op, arrays, **options))
        assert any("Transposed<" in kernel.members for kernel in kernels)


@pytest.mark.kernel_path
@fp8.on_each_kernel
def test_fp8(backend, format):
    arrays = stored(inputs(SWIGLU, (72, 300), BF16, scale=F32), T)
    q = fp8.check(backend, SWIGLU, arrays, format, order="K")
    assert order_of(q.data) == (0, 1)


@pytest.mark.kernel_path
def test_a_transposed_buffer_keeps_its_padding_rows(backend):
    arrays = stored(inputs(SWIGLU, (120, 32), BF16), T) | {"group_sizes": SIZES}
    before = permuted(normal((120, 32), BF16), T)
    y = backend.get(checks.forward(backend, ca.swiglu, arrays, padding="keep", out=backend.put(before)))
    assert y[108:].tobytes() == before[108:].tobytes()
    y[108:] = 0
    checks.assert_results({"y": y}, SWIGLU.expected(arrays), arrays)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_k_keeps_the_order_and_c_does_not(backend, order):
    arrays = stored(inputs(SWIGLU, (4, 6, 8), separate=True), order, ("x", "up"))
    for option, expected in (("K", order), ("C", (0, 1, 2))):
        y = checks.forward(backend, ca.swiglu, arrays, order=option)
        grads = checks.backward(backend, ca.swiglu, arrays, order=option)
        assert order_of(y) == order_of(grads.x) == order_of(grads.up) == expected
        results = checks.download(backend, grads) | {"y": backend.get(y)}
        checks.assert_results(results, SWIGLU.expected(arrays), arrays)


def test_channels_last_with_k_runs_the_kernel_of_dense_rows():
    x = np.zeros((4, 7, 7, 256), BF16).view(EmulatedArray)
    assert kernels_of(lambda: ca.silu(x.transpose(0, 3, 1, 2), order="K")) == kernels_of(lambda: ca.silu(x))


def test_another_number_of_rows_gets_its_own_plan(backend):
    wide = normal((16, 64), BF16)
    for rows in (48, 33, 40):  # with one bit length and the same strides
        checks.check_forward(backend, SILU, {"x": wide.T[:rows], "dy": wide.T[:rows]})


@pytest.mark.parametrize("order", ["C", "K"])
def test_many_blocks_on_the_cpu(order):
    arrays = stored(inputs(SWIGLU, (700, 600), bias=F32, scale=F32, mask=bool), T)
    checks.check(NumPy(), SWIGLU, arrays, order=order)


def test_the_option():
    op = ca.silu.with_options(order="K")
    assert pickle.loads(pickle.dumps(op)) == op != ca.silu == op.with_options(order="C")
    assert "order" not in ca.silu._text + ca.silu._plain_call
    assert order_of(op(normal((3, 4)).T)) == T
    with pytest.raises(ValueError, match="silu: order must be one of 'C', 'K', got 'F'"):
        ca.silu(normal(3), order="F")
    with pytest.raises(TypeError, match="silu: order must be one of"):
        ca.silu.quantize(normal(3), format=ca.FP8(), order=1)


def test_a_parameter_named_order_shadows_the_option():
    op, x = ca.define("scaled", lambda x, order: x * order, order=2), normal((3, 4)).T
    np.testing.assert_array_equal(op(x), 2 * x)
    np.testing.assert_array_equal(op(x, order=4), 4 * x)
    assert op(x).flags.c_contiguous
    assert "memory" not in op.__doc__
    with pytest.raises(TypeError, match="order must be a Python or NumPy number"):
        op(x, order="K")
