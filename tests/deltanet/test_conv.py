"""The convolution's taps, packed sequences, history and decoding."""

import numpy as np
import pytest

import cupy_act as ca
from tests.deltanet.cases import Case, conv, on_backends, packed
from tests.deltanet.reference import new_history
from tests.emulator import emulating
from tests.support.backends import Emulated, NumPy
from tests.support.cases import BF16, F32, blank, column_slice, describe, permuted, stepped
from tests.support.compare import assert_matches, assert_same_bits

kernel_path = pytest.mark.kernel_path


def digits(x=(1, 2, 3, 4), **arrays):
    """Each tap is a decimal digit of the result."""
    x = np.array(x, F32).reshape(1, -1, 1)
    given = {"x": x, "dy": np.ones_like(x), "weight": np.array([[1, 10, 100]], F32), **arrays}
    return Case(ca.causal_conv1d, given, {"activation": None})


def test_sequences_do_not_bleed(backend):
    y = digits(cu_seqlens=np.array([0, 2, 4])).forward(backend)
    assert backend.get(y).ravel().tolist() == [100, 210, 300, 430]


def test_empty_and_short_sequences(backend):
    history = np.array([[5, 6], [np.nan, np.nan], [7, 8]], F32)[..., None]
    case = digits(cu_seqlens=np.array([0, 1, 1, 4]), history=history)
    results = case.check_backward(backend)
    assert results["y"].ravel().tolist() == [165, 287, 328, 432]
    assert results["history"][..., 0].tolist() == [[1, 10], [0, 0], [1, 11]]
    assert results["weight"].tolist() == case.backward(backend, wrt=("weight",))["weight"].tolist() == [[22, 19, 10]]


def test_a_partial_last_tile(backend):
    assert digits(np.ones(4099)).backward(backend, wrt=("weight",))["weight"].tolist() == [[4097, 4098, 4099]]


@pytest.mark.parametrize("taps", [pytest.param(k, marks=[kernel_path] * (k in (1, 8))) for k in range(1, 9)])
def test_taps(backend, taps):
    packed(taps=taps, history=taps - 1).check_backward(backend)


@pytest.mark.parametrize(
    "layout",
    [lambda w: w[:, None], lambda w: permuted(w, (1, 0)), lambda w: stepped(w[:, None], (2, 1, -1))],
    ids=["conv1d", "tap_major", "strided"],
)
def test_weight_layouts(backend, layout):
    conv().stored(layout, "weight").check_backward(backend)


OFFSETS = [
    (0,),
    (0, 0, 0),
    (0, 150),
    (0, 8, 16, 32, 64, 128),
    (0, 7, 16, 33, 64, 64, 129, 150, 150),
    tuple(np.arange(600) // 4),  # more than one round of the scan
]


@pytest.mark.parametrize(
    "offsets", [pytest.param(o, marks=[kernel_path] * (len(o) in (1, 600)), id=str(len(o))) for o in OFFSETS]
)
def test_packed_sequences(backend, offsets):
    backend.poison_pool()
    packed(offsets, 150).check(backend)


def test_packed_sequences_of_no_tokens(backend):
    backend.poison_pool()
    packed((0, 0, 0), 0).check(backend)


def test_packed_sequences_without_history(backend):
    packed(history=None).check_backward(backend)


@pytest.mark.parametrize("form", [np.ndarray.tolist, lambda a: stepped(a.astype(np.int64), [2])], ids=["list", "int64"])
def test_forms_of_offsets(backend, form):
    case = packed()
    case.assert_right({"y": backend.get(case.stored(form, "cu_seqlens").forward(backend))})


def test_history_that_no_tap_reaches_is_not_read(backend):
    case = packed()
    case.arrays["history"][:, :2] = case.arrays["history"][1] = np.nan
    assert all(np.isfinite(result).all() for result in case.check(backend).values())


@pytest.mark.parametrize("tokens", [0, 2, 21])
def test_a_batch_with_history(backend, tokens):
    backend.poison_pool()
    conv((3, tokens, 64), history=5).check_backward(backend)


def expected_history(case, length=3):
    x, offsets = case.arrays["x"], case.arrays.get("cu_seqlens")
    zeros = np.zeros((len(x) if offsets is None else len(offsets) - 1, length, x.shape[2]), x.dtype)
    return new_history(x, case.arrays.get("history", zeros), offsets)


HISTORIES = {
    "no_tokens": lambda: conv((2, 0, 64), history=3),
    "short": lambda: conv((2, 2, 64), history=5),
    "longer_than_a_piece": lambda: conv((2, 40, 64), history=70),
    "packed": packed,
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=[kernel_path] * (n in ("short", "packed"))) for n in HISTORIES])
def test_history_out_in_place(backend, name):
    case = HISTORIES[name]().stored(column_slice, "history")
    history = case.arrays["history"]
    y = case.forward(backend, history_out=backend.put(history))
    case.assert_right({"y": backend.get(y)})
    assert_same_bits(backend.get(backend.put(history)), expected_history(case))
    backend.assert_unwritten(but=[history])


@pytest.mark.parametrize("shift", [-1, 1])
def test_history_out_that_overlaps_the_history(backend, shift):
    case = conv((2, 2, 64), history=7)
    buffer = case.arrays["history"]
    case, target = case.having(history=buffer[:, 1:6]), backend.put(buffer[:, 1 + shift : 6 + shift])
    case.assert_right({"y": backend.get(case.forward(backend, history_out=target))})
    assert_same_bits(backend.get(target), expected_history(case))


def test_history_out_sets_the_length_where_there_is_no_history(backend):
    case, target = conv((2, 2, 64)), backend.put(blank((2, 6, 64), BF16))
    y, history = case.forward(backend, history_out=target, return_history=True)
    assert history is target
    case.assert_right({"y": backend.get(y)})
    assert_same_bits(backend.get(history), expected_history(case, 6))


def check_return_history(backend, case):
    y, history = case.forward(backend, return_history=True)
    case.assert_right({"y": backend.get(y)})
    assert_same_bits(backend.get(history), expected_history(case, case.arrays["weight"].shape[-1] - 1))
    backend.assert_unwritten()


on_returned = pytest.mark.parametrize("case", [conv(), conv(taps=1), packed()], ids=["fresh", "one_tap", "packed"])


@on_returned
def test_return_history(backend, case):
    check_return_history(backend, case)


@on_returned
def test_return_history_in_other_frameworks(framework, case):
    check_return_history(framework, case)


@pytest.mark.parametrize(
    "layout",
    [pytest.param(np.copy, marks=kernel_path), lambda state: permuted(state, (0, 2, 1))],
    ids=["dense", "time_last"],
)
def test_decoding_step_by_step_equals_one_call(backend, layout):
    case = conv((3, 9, 64), history=4)
    whole, history = case.expected()["y"], layout(case.arrays["history"])
    state = backend.put(history)
    for t in range(9):
        step = case.having(x=case.arrays["x"][:, t : t + 1], history=history)
        y = backend.get(step.forward(backend, history_out=state))
        assert_matches(y, whole.rearranged(lambda array, t=t: array[:, t : t + 1]))
    assert_same_bits(backend.get(state), expected_history(case))


def test_a_decoding_step_is_one_launch_on_the_callers_memory():
    case, backend, launches = conv((3, 1, 64), history=4), Emulated(), []
    state, y = backend.put(case.arrays["history"]), backend.put(case.blank("y"))
    with emulating() as gpu:
        launch = gpu.launch
        gpu.launch = lambda *arguments: launches.append(launch(*arguments))
        case.forward(backend, history_out=state, out=y)
        touched = {low for low, *_ in gpu.memory}
    assert len(launches) == 1
    assert touched == {array.ctypes.data for array in (y, *backend.put_all(case.inputs).values())}
    case.assert_right({"y": backend.get(y)})


WRONG_OFFSETS = [
    (1, 5, 9, 37),
    (0, 20, 3, 30),
    (0, -5, 9, 20),
    (0, 9, 20, 38),
    (2**31 - 1, -(2**31), 2**31 - 1, 0),
    (-1, -1, -1, -1),
]


@on_backends("numpy", "cupy", "torch-cuda")
@pytest.mark.parametrize("offsets", WRONG_OFFSETS, ids=describe)
def test_wrong_offsets_on_the_host_raise(backend, offsets):
    case = conv((1, 37, 64)).having(cu_seqlens=list(offsets))
    with pytest.raises(ValueError, match="causal_conv1d: cu_seqlens must"):
        case.forward(backend, out=backend.put(case.blank("y")))
    with pytest.raises(ValueError, match="causal_conv1d: cu_seqlens must"):
        case.backward(backend)
    backend.assert_unwritten()


def test_wrong_offsets_on_the_host_raise_in_other_frameworks(framework):
    with pytest.raises(ValueError, match="causal_conv1d: cu_seqlens must"):
        conv((1, 37, 64)).having(cu_seqlens=[0, 20, 3]).forward(framework)


@kernel_path
@on_backends("emulated", "cupy", "torch-cuda")
def test_wrong_offsets_on_the_device_stay_in_bounds_and_leave_nothing_unwritten(backend):
    case = conv((1, 37, 64), history=5, offsets=(0, 1, 2, 3))
    for offsets in [*(np.array(o, np.int32) for o in WRONG_OFFSETS), np.array([0, 2**32 + 3, -(2**63), 2**63 - 1])]:
        backend.poison_pool()
        wrong = case.having(cu_seqlens=offsets)
        results = [*map(backend.get, wrong.forward(backend, return_history=True)), *wrong.backward(backend).values()]
        assert all(np.isfinite(result).all() for result in results), offsets
    backend.assert_unwritten()


@on_backends("emulated", "cupy")
def test_offsets_on_the_device_are_cut_at_the_last_token(backend):
    case = conv((1, 37, 64), history=5, offsets=(0, 9, 37, 37))
    case.assert_right(case.having(cu_seqlens=np.array([0, 9, 50, 900], np.int32)).backward(backend))


def test_numpy_across_its_blocks_of_rows():
    packed((0, 2, 2, 290), 301, 1000, F32, taps=8, history=9).check(NumPy())


def test_backward_takes_return_history_as_forward_does():
    x, weight = np.arange(1.0, 5).reshape(1, 4, 1), np.array([[1.0, 10, 100]])
    grads = ca.causal_conv1d.backward(np.ones_like(x), x, weight, activation=None, return_history=True)
    assert grads.x.ravel().tolist() == [111, 111, 110, 100]
