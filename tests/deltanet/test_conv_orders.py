"""The convolution where time is adjacent in memory, and the order of its results."""

import numpy as np
import pytest

import cupy_act as ca
from cupy_act._core.plan import Target
from tests.deltanet.cases import chunk, conv, packed, resumed, with_ids
from tests.deltanet.reference import new_history
from tests.deltanet.test_conv_serving import time_last
from tests.emulator import emulating
from tests.emulator.nvrtc import kernels_of
from tests.support.backends import Emulated
from tests.support.cases import F16, F32, F64, blank
from tests.support.compare import assert_same_bits

kernel_path = pytest.mark.kernel_path


def kept(case):
    return case.stored(time_last).using(order="K")


def shifted(array):
    """Along time, one element off alignment."""
    batch, tokens, width = array.shape
    view = blank(array.size + 1, array.dtype)[1:].reshape(batch, width, tokens).transpose(0, 2, 1)
    view[...] = array
    return view


BOTH_DIRECTIONS = {
    "aligned": lambda: kept(conv((2, 1064, 5))),
    "odd_length": lambda: kept(conv((3, 1031, 3))),
    "rows_from_columns": lambda: conv((2, 264, 72)).stored(time_last),
}
BACKWARD = {
    "dy_in_the_other_order": lambda: conv((2, 139, 6)).stored(time_last, "x").using(order="K"),
    "out_of_phase": lambda: kept(conv((2, 40, 3), F16, taps=2)).stored(shifted, "x"),
    "chunk": lambda: kept(chunk(resumed(conv((5, 24, 3), history=5)))),
    "packed": lambda: kept(chunk(resumed(packed((0, 1, 1, 3, 20, 290), 301, 3, F32, taps=8, history=9)))),
    "ids": lambda: with_ids(conv((2, 70, 6), F64, taps=3)).stored(time_last),
    "one_tap": lambda: kept(conv((2, 17, 3), F32, taps=1)),
}


@kernel_path
@pytest.mark.parametrize("name", BOTH_DIRECTIONS)
def test_along_time(backend, name):
    backend.poison_pool()
    BOTH_DIRECTIONS[name]().check(backend)


@kernel_path
@pytest.mark.parametrize("name", BACKWARD)
def test_backward_along_time(backend, name):
    backend.poison_pool()
    BACKWARD[name]().check_backward(backend)


@pytest.mark.parametrize("name", [*BOTH_DIRECTIONS, *BACKWARD])
def test_these_cases_reach_the_kernel(name):
    case = (BOTH_DIRECTIONS | BACKWARD)[name]()
    assert "conv_along_time" in [kernel.name for kernel in kernels_of(lambda: case.backward(Emulated()))]


@pytest.mark.parametrize("name", ["aligned", "odd_length"])
@pytest.mark.parametrize("target", [Target(), Target(partial_sum_bytes=200)], ids=["short_pieces", "tall_bands"])
def test_pieces_and_bands(name, target):
    with emulating(target):
        BOTH_DIRECTIONS[name]().check_backward(Emulated(), return_output=False)


def test_order_k_keeps_the_order_of_x(backend):
    case = BOTH_DIRECTIONS["aligned"]()
    arrays = backend.put_all(case.arrays)

    def strides(array):
        return array.stride() if hasattr(array, "stride") else array.strides

    for result in case.forward(backend), ca.causal_conv1d.backward(**arrays, order="K").x:
        assert strides(result) == strides(arrays["x"])


def test_order_k_in_other_frameworks(framework):
    kept(conv()).check(framework)


@kernel_path
def test_a_long_new_history(backend):
    case = conv((2, 150, 300), history=210)
    y, history = map(backend.get, case.forward(backend, return_history=True))
    case.assert_right({"y": y})
    assert_same_bits(history, new_history(case.arrays["x"], case.arrays["history"]))


def test_a_sum_of_y_has_a_broadcast_dy(backend):
    case = kept(conv((2, 24, 3)))
    case.having(dy=np.broadcast_to(case.arrays["dy"][:1, :1, :1], (2, 24, 3))).check_backward(backend)
