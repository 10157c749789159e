"""The convolution's pools, dropped histories, ids, and the gradient of a returned history."""

import numpy as np
import pytest

import cupy_act as ca
from tests.deltanet.cases import chunk, conv, on_backends, packed, resumed, with_ids
from tests.deltanet.reference import new_history
from tests.emulator import emulating
from tests.support.backends import Emulated, NumPy
from tests.support.cases import BF16, F32, blank, normal, permuted
from tests.support.compare import assert_matches, assert_same_bits

kernel_path = pytest.mark.kernel_path
SLOTS, POOL = np.array([5, 0, -1, 3, 6], np.int32), 7


def time_last(array):
    return permuted(array, (0, 2, 1))


class Pooled:
    """A case whose histories lie in a pool, and what a call must leave there."""

    def __init__(self, case, layout=np.copy, slots=SLOTS):
        history, used = case.arrays["history"], (slots >= 0) & (slots < POOL)
        pool = normal((POOL, *history.shape[1:]), history.dtype, 9)
        pool[slots[used]] = history[used]
        self.alone, self.pool, self.used = case, layout(pool), used
        self.case = case.having(history=self.pool, slots=slots)
        given = {name: case.arrays.get(name) for name in ("x", "history", "cu_seqlens", "has_history", "rewind")}
        self.after = pool.copy()
        self.after[slots[used]] = new_history(**given)[used]

    def assert_right(self, y, pool):
        live = self.used[:, None, None]
        if (offsets := self.case.arrays.get("cu_seqlens")) is not None:
            live = np.repeat([*self.used, False], np.diff([*offsets, y.shape[1]]))[:, None]
        assert_matches(y, self.alone.expected()["y"].rearranged(lambda array: np.where(live, array, 0)))
        assert_same_bits(pool, self.after)

    def check_in_place(self, backend):
        state = backend.put(self.pool)
        y = self.case.forward(backend, history_out=state)
        self.assert_right(backend.get(y), backend.get(state))
        backend.assert_unwritten(but=[self.pool])


def five(tokens, history, width=64, dtype=BF16):
    return resumed(conv((5, tokens, width), dtype, history=history))


POOLS = {  # one for each way to a kernel
    "step": lambda: (five(1, 3), np.copy),
    "step_woven": lambda: (five(1, 3), time_last),
    "step_of_drafts": lambda: (five(3, 6, 37, F32), time_last),
    "walk": lambda: (five(5, 9), np.copy),
    "packed": lambda: (resumed(packed()), time_last),
    "long": lambda: (five(5, 300), np.copy),
    "long_along_time": lambda: (five(19, 40, 6).stored(time_last, "x"), time_last),
}


@kernel_path
@pytest.mark.parametrize("name", POOLS)
def test_a_pool_is_updated_in_place(backend, name):
    Pooled(*POOLS[name]()).check_in_place(backend)


@kernel_path
@on_backends("emulated", "cupy", "torch-cuda")
@pytest.mark.parametrize("name", POOLS)
def test_on_the_device_a_slot_past_the_pool_is_padding_and_rewind_is_cut(backend, name):
    case, layout = POOLS[name]()
    length = case.arrays["history"].shape[1]
    case = case.having(history=normal(case.arrays["history"].shape, case.dtype_of("history"), 8))
    case = case.having(rewind=np.array([0, 0, length, length, length], np.int32))
    pooled = Pooled(case, layout, np.array([2, POOL, 4, -(2**31), 2**31 - 1], np.int32))
    pooled.case = pooled.case.having(rewind=np.array([-(2**31), -1, 2**31 - 1, length + 1, 99999], np.int32))
    pooled.check_in_place(backend)


@kernel_path
@on_backends("emulated", "cupy")
def test_64_bit_slots_and_counts_do_not_wrap(backend):
    case = conv((5, 1, 64), history=3).having(rewind=np.array([3, 0, 0, 0, 0]))
    pooled = Pooled(case, slots=np.array([1, 2, 2**32 + 3, -(2**63), 2**63 - 1]))
    pooled.case = pooled.case.having(rewind=np.array([2**32, 1 - 2**32, 0, 0, 0]))
    pooled.check_in_place(backend)


@kernel_path
@on_backends("emulated", "cupy")
def test_on_the_device_a_slot_used_twice_touches_no_other(backend):
    pooled = Pooled(five(1, 3), slots=np.full(5, 4, np.int32))
    pooled.case.forward(backend, history_out=backend.put(pooled.pool))
    backend.assert_unwritten(but=[pooled.pool[4]])


def check_returned_pool(backend, name):
    pooled = Pooled(*POOLS[name]())
    pooled.assert_right(*map(backend.get, pooled.case.forward(backend, return_history=True)))
    backend.assert_unwritten()


@kernel_path
def test_return_history_gives_the_whole_pool(backend):
    backend.poison_pool()
    check_returned_pool(backend, "step")


@pytest.mark.parametrize("name", ["step", "packed"])
def test_return_history_gives_the_whole_pool_in_other_frameworks(framework, name):
    check_returned_pool(framework, name)


def test_a_pool_that_is_only_written(backend):
    case = conv((5, 5, 64), history=4)
    pooled = Pooled(case.having(has_history=np.zeros(5, bool)))
    state = backend.put(pooled.pool)
    y = case.having(history=None, slots=SLOTS).forward(backend, history_out=state)
    pooled.assert_right(backend.get(y), backend.get(state))


def test_another_pool_keeps_its_other_rows(backend):
    pooled = Pooled(five(1, 3))
    other = normal(pooled.pool.shape, BF16, 11)
    y = pooled.case.forward(backend, history_out=backend.put(other))
    untouched = [1, 2, 4]
    pooled.after[untouched] = other[untouched]
    pooled.assert_right(backend.get(y), backend.get(backend.put(other)))
    backend.assert_unwritten(but=[other])


@pytest.mark.parametrize(("sequences", "pool"), [(0, 3), (2, 0)])
def test_no_sequences_or_an_empty_pool(backend, sequences, pool):
    case = conv((sequences, 1, 64)).having(history=normal((pool, 3, 64)), slots=np.full(sequences, -1, np.int32))
    y, after = map(backend.get, case.forward(backend, return_history=True))
    assert_same_bits(y, np.zeros((sequences, 1, 64), BF16))
    assert_same_bits(after, case.arrays["history"])


@pytest.mark.parametrize("name", ["step", "step_woven", "step_of_drafts", "walk"])
def test_a_step_with_a_pool_is_one_launch_on_the_callers_memory(name):
    pooled, backend, launches = Pooled(*POOLS[name]()), Emulated(), []
    y = backend.put(pooled.case.blank("y"))
    with emulating() as gpu:
        gpu.launch = lambda *_: launches.append(1)
        pooled.case.forward(backend, history_out=backend.put(pooled.pool), out=y)
        touched = {low for low, *_ in gpu.memory}
    assert len(launches) == 1
    assert touched == {array.ctypes.data for array in (y, *backend.put_all(pooled.case.inputs).values())}


@pytest.mark.gpu
def test_a_captured_step_follows_its_slots():
    import torch

    x, weight, pool = (torch.randn(shape, device="cuda") for shape in [(3, 1, 64), (64, 4), (POOL, 3, 64)])
    slots, y = torch.tensor([-1, -1, -1], device="cuda"), torch.empty_like(x)
    ca.causal_conv1d(x, weight, history=pool, history_out=pool, slots=slots, out=y)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ca.causal_conv1d(x, weight, history=pool, history_out=pool, slots=slots, out=y)
    for chosen in ([4, 0, 2], [2, -1, 6]):
        slots.copy_(torch.tensor(chosen))
        expected = ca.causal_conv1d(x, weight, history=pool, slots=slots, return_history=True)
        graph.replay()
        assert all(map(torch.equal, (y, pool), expected))


@kernel_path
@pytest.mark.parametrize("layout", [np.copy, time_last])
def test_a_large_step(backend, layout, monkeypatch):
    monkeypatch.setattr("cupy_act._families.conv.tuning.STEP_WIDE_FROM", 1)
    Pooled(conv((5, 1, 1096), history=4), layout).check_in_place(backend)


CHUNKS = {
    "batch": lambda: conv((5, 21, 64), history=5),
    "shorter_than_the_history": lambda: conv((5, 2, 64), history=5),
    "no_tokens": lambda: conv((5, 0, 64), history=5),
    "packed": packed,
    "long": lambda: conv((5, 21, 64), history=40),
}


@kernel_path
@pytest.mark.parametrize("name", CHUNKS)
def test_gradients_with_dropped_entries_and_through_the_new_history(backend, name):
    backend.poison_pool()
    chunk(resumed(CHUNKS[name]())).check_backward(backend)


def test_the_new_history_has_a_gradient_without_an_old_one(backend):
    chunk(conv(history=5)).having(history=None).check_backward(backend)


@kernel_path
@pytest.mark.parametrize(("taps", "dtype"), [(4, np.int32), (7, np.int64)])
def test_sequence_ids(backend, taps, dtype):
    with_ids(conv((2, 150, 64), taps=taps), dtype).check_backward(backend)


@kernel_path
def test_any_value_is_an_id(backend):
    case = conv((1, 9, 64), taps=7)
    ids = np.array([[2**32, 0, 2**63 - 1, 2**63 - 1, -(2**63), 2**31, 2**31, 0, 2**32]])
    case.having(sequence_ids=ids).check_backward(backend)


def test_ids_that_come_back_count_again():
    x, weight = np.arange(1.0, 6).reshape(1, 5, 1), np.array([[1.0, 10, 100]])
    y = ca.causal_conv1d(x, weight, activation=None, sequence_ids=[[0, 1, 0, -1, 0]])
    assert y.ravel().tolist() == [100, 200, 301, 0, 503]


def test_rewind_by_known_values():
    x, weight, history = np.full((1, 1, 1), 9.0), np.array([[1.0, 10, 100]]), np.arange(1.0, 5).reshape(1, 4, 1)
    y, after = ca.causal_conv1d(x, weight, activation=None, history=history, rewind=[2], return_history=True)
    assert (y.item(), after.ravel().tolist()) == (921, [0, 1, 2, 9])


@pytest.mark.parametrize("make", [lambda: chunk(resumed(packed())), lambda: with_ids(conv())], ids=["chunk", "ids"])
def test_gradients_in_other_frameworks(framework, make):
    make().check(framework)


def test_numpy_across_its_blocks():
    with_ids(conv((2, 301, 1000), F32, taps=8)).check(NumPy())
    chunk(resumed(packed((0, 2, 2, 290), 301, 1000, F32, taps=8, history=200))).check(NumPy())
    Pooled(five(40, 200, 1000, F32)).check_in_place(NumPy())


def test_a_simulated_server_matches_each_sequence_alone(backend):
    """Requests join, leave and reuse slots. Each step brings three drafts, of which some are rejected."""
    random, width, drafts, length, lanes = np.random.default_rng(0), 37, 3, 6, 5
    case = conv((1, 1, width), F32)
    filter_ = {name: backend.put(case.arrays[name]) for name in ("weight", "bias")}
    pool = backend.put(time_last(blank((4, length, width), F32)))
    free, running, finished = [0, 1, 2, 3], [], []
    for _ in range(30):
        if free and random.random() < 0.6:
            running.append({"slot": free.pop(0), "x": [], "y": [], "rejected": 0, "left": random.integers(2, 9)})
        batch = list(random.permutation(running + [None] * (lanes - len(running))))
        x = random.normal(size=(lanes, drafts, width)).astype(F32)
        state = {
            "slots": np.array([request["slot"] if request else -1 for request in batch], np.int32),
            "has_history": np.array([bool(request and request["x"]) for request in batch]),
            "rewind": np.array([request["rejected"] if request else 0 for request in batch], np.int32),
        }
        y = ca.causal_conv1d(backend.put(x), **filter_, history=pool, history_out=pool, **backend.put_all(state))
        for request, its_x, its_y in zip(batch, x, backend.get(y), strict=True):
            if request is None:
                assert not its_y.any()
                continue
            request["rejected"] = random.integers(drafts)
            request["x"] += list(its_x[: drafts - request["rejected"]])
            request["y"] += list(its_y[: drafts - request["rejected"]])
            request["left"] -= 1
        done, running = ([r for r in running if bool(r["left"]) == is_running] for is_running in (False, True))
        finished, free = finished + done, free + [request["slot"] for request in done]
    assert len(finished) > 8
    for request in finished:
        x = np.array([request["x"]])
        case.having(x=x, dy=x).assert_right({"y": np.array([request["y"]])})


def _with(**arrays):
    return conv((2, 3, 64), history=3).having(**arrays)


IDS = np.zeros((2, 3), np.int32)
BAD_VALUES = [
    (_with(slots=[0, 2]), {}, ValueError, "slots must be below 2"),
    (_with(slots=[1, 1]), {}, ValueError, "slots must name no slot twice"),
    (_with(rewind=[0, -1]), {}, ValueError, "rewind must be from 0 to 3"),
    (_with(rewind=[4, 0]), {}, ValueError, "rewind must be from 0 to 3"),
]
BAD_CALLS = [
    (_with(slots=[0]), {}, ValueError, r"slots must have shape \(2,\)"),
    (_with(slots=[0.0, 1.0]), {}, TypeError, "slots must have dtype int32 or int64"),
    (_with(slots=[0, 1], history=None), {"return_history": True}, ValueError, "slots needs a pool"),
    (_with(has_history=[0, 1]), {}, TypeError, "has_history must have dtype bool"),
    (_with(has_history=[True, True], history=None), {}, ValueError, "has_history needs history"),
    (_with(rewind=[0, 0], history=None), {}, ValueError, "rewind needs history"),
    (_with(sequence_ids=IDS), {}, ValueError, "sequence_ids cannot be used with history"),
    (_with(sequence_ids=IDS, history=None), {"return_history": True}, ValueError, "sequence_ids cannot be used with"),
    (_with(sequence_ids=IDS[0], history=None), {}, ValueError, r"sequence_ids must have shape \(2, 3\)"),
    (packed(history=None).having(sequence_ids=[[0] * 37]), {}, ValueError, "sequence_ids cannot be used with cu_seq"),
    (_with(), {"order": "F"}, ValueError, "order must be one of 'C', 'K'"),
    (_with(), {"detach_history": 0}, TypeError, "detach_history must be True or False"),
]


@on_backends("numpy", "cupy", "torch-cuda")
@pytest.mark.parametrize(("case", "options", "error", "message"), BAD_VALUES + BAD_CALLS)
def test_bad_arguments_raise_before_anything_is_written(backend, case, options, error, message):
    with pytest.raises(error, match=f"causal_conv1d: {message}"):
        case.forward(backend, out=backend.put(case.blank("y")), **options)
    backend.assert_unwritten()


@pytest.mark.parametrize(("case", "options", "error", "message"), BAD_VALUES)
def test_bad_values_on_the_host_raise_in_other_frameworks(framework, case, options, error, message):
    with pytest.raises(error, match=f"causal_conv1d: {message}"):
        case.forward(framework, **options)


def test_bad_arguments_of_backward():
    with pytest.raises(ValueError, match="causal_conv1d: slots cannot be used where a gradient is needed"):
        _with(slots=[0, 1]).backward(NumPy())
    with pytest.raises(ValueError, match=r"causal_conv1d: dhistory_out must have shape \(2, 3, 64\)"):
        _with(dhistory_out=normal((2, 4, 64))).backward(NumPy())
