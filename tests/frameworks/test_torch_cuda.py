"""PyTorch on a GPU: graphs, streams, threads and the allocator."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cupy_act as ca
from tests.frameworks.torch_support import assert_right, example, gradients, upload

pytestmark = pytest.mark.gpu


def step(given, dy):
    y = ca.swiglu(**given)
    return {"y": y.detach(), **gradients(y, given, dy)}


def zeroed(arrays):
    return upload({name: 0 * array for name, array in arrays.items()}, "cuda")


@torch.no_grad()
def fill(given, dy, new_given, new_dy):
    for target, source in zip((*given.values(), dy), (*new_given.values(), new_dy), strict=True):
        target.copy_(source)


@pytest.mark.parametrize("rows", [6, 0])
def test_a_graph_of_forward_and_backward_replays_with_new_values(rows):
    arrays = example((rows,))
    step(*zeroed(arrays))
    given, dy = zeroed(arrays)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(given, dy)
    for values in (arrays, {name: -array for name, array in arrays.items()}):
        fill(given, dy, *upload(values, "cuda"))
        graph.replay()
        assert_right(results, values)


def test_a_slow_producer_on_a_side_stream():
    arrays = example()
    (given, dy), values, side = zeroed(arrays), upload(arrays, "cuda"), torch.cuda.Stream()
    with torch.cuda.stream(side):
        side.wait_stream(torch.cuda.default_stream())
        step(*zeroed(arrays))  # Compiling or allocating below would give the producer time to finish.
        torch.cuda.synchronize()
        torch.cuda._sleep(100_000_000)
        fill(given, dy, *values)
        results = step(given, dy)
    side.synchronize()
    assert_right(results, arrays)


def test_the_first_call_of_a_new_thread():
    arrays = example()
    given, dy = upload(arrays, "cuda", ())
    ca.swiglu(**given, out=torch.empty_like(dy))
    out = torch.zeros_like(dy)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(ca.swiglu, **given, out=out).result()
    assert_right({"y": out}, arrays)


def test_threads_on_their_own_streams_share_no_arguments():
    def work(factor):
        arrays = {name: array * factor for name, array in example().items()}
        with torch.cuda.stream(torch.cuda.Stream()):
            given, _ = upload(arrays, "cuda", ())
            results = torch.stack([ca.swiglu(**given) for _ in range(200)])
            assert_right({"y": results[0]}, arrays)
            return bool((results == results[0]).all())

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, (1, 2, -1, -2)))


@pytest.fixture
def backward_in_this_thread():
    """The engine's own thread drops a step's tensors in its own time."""
    with torch.autograd.set_multithreading_enabled(False):
        yield


@pytest.mark.usefixtures("backward_in_this_thread")
def test_a_step_neither_waits_for_the_gpu_nor_keeps_memory():
    arrays = example()
    given, dy = upload(arrays, "cuda")
    step(given, dy)
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(200):
            step(given, dy)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.memory_allocated() <= before  # Less, if the collector freed another test's tensors.


@pytest.mark.parametrize("wrt", [(), ("x",)], ids=["plain", "autograd"])
def test_a_bias_on_the_cpu_is_refused(wrt):
    given, _ = upload(example(), "cuda", wrt)
    with pytest.raises(ValueError, match=r"(?i)swiglu: bias .*(cuda|gpu).*cpu"):
        ca.swiglu(given["x"], bias=given["bias"].cpu())
