"""Ways to measure one call: GPU time, wall-clock time and memory."""

import contextlib
import gc
import itertools
import statistics
import sys
import time
import tracemalloc
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

GRAPH_MICROSECONDS = 2_000  # Long enough that the gap between two replays is lost in it.
TIMING_MICROSECONDS = 6_000  # Of one round.


class GraphTimer:
    """Times by replaying a CUDA graph of several calls, so that the host plays no part."""

    def __init__(self) -> None:
        self._start_afresh()

    def _start_afresh(self) -> None:
        # All graphs share a stream and a memory pool, to spare a cudaMalloc each. A pool dies with its last graph.
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        torch.ones(1, device="cuda")
        self._keeper = self._capture(lambda: torch.ones(1, device="cuda"), 1)

    def _capture(self, run: Callable[[], Any], calls: int) -> torch.cuda.CUDAGraph:
        # Not `torch.cuda.graph`: it empties the allocator's cache every time, which costs more than the timing.
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(pool=self._pool)
            try:
                for _ in range(calls):
                    run()
            except BaseException:
                with contextlib.suppress(RuntimeError):  # The first error is the one that explains.
                    graph.capture_end()
                raise
            graph.capture_end()
        return graph

    def microseconds(self, run: Callable[[], Any], calls: int | None = None) -> float:
        """The median over replays, per call. `run` must have been called before, so that it compiles nothing."""
        if calls is None:
            calls = min(max(round(GRAPH_MICROSECONDS / _event_times(run, 1)[0]), 1), 32)
        try:
            graph = self._capture(run, calls)
        except Exception:
            self._start_afresh()  # A broken capture can leave the pool recording.
            raise
        (once,) = _event_times(graph.replay, 1)
        replays = min(max(round(TIMING_MICROSECONDS / once), 3), 11)
        return statistics.median(_event_times(graph.replay, replays)) / calls


def _event_times(run: Callable[[], Any], repeats: int) -> list[float]:
    """Microseconds of each of several calls, queued back to back behind one that is not timed."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:
        run()
        event.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) * 1e3 for start, end in itertools.pairwise(events)]


def kernel_microseconds(run: Callable[[], Any], calls: int = 8) -> float:
    """The time of all that a call runs on the GPU, copies included, whichever framework or stream runs it."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(calls):
            run()
            torch.cuda.synchronize()  # JAX's contenders have to wait, so all do.
    times = defaultdict(list)
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation:
            times[event.name].append(event.time_range.elapsed_us())
    # Counted by kernel, as the profiler can lose a record at either end of its window.
    total = sum(statistics.fmean(each) * round(len(each) / calls) for each in times.values())
    if not total:
        raise RuntimeError("the profiler saw no kernel; does CUPTI work here?")
    return total


def host_microseconds(run: Callable[[], Any], calls: int) -> float:
    """The mean time until a call returns. The calls must be too few and too small to fill the GPU's queue."""
    start = time.perf_counter()
    for _ in itertools.repeat(None, calls):
        run()
    return (time.perf_counter() - start) / calls * 1e6


def wall_microseconds(run: Callable[[], Any], seconds: float, min_calls: int) -> float:
    """The median wall-clock time of a call, over at least that many seconds and calls."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < min_calls or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def _nbytes(results: dict[str, Any]) -> int:
    return sum(array.nbytes for array in results.values() if array is not None)


def _cupy_pool_bytes() -> int:
    cupy = sys.modules.get("cupy")
    return cupy.get_default_memory_pool().total_bytes() if cupy else 0


def gpu_extra_megabytes(run: Callable[[], dict[str, Any]]) -> float:
    """The peak that a call asks of PyTorch's and CuPy's allocators, less its results."""
    gc.collect()  # or an earlier case's model may be freed during the call
    if cupy := sys.modules.get("cupy"):
        cupy.get_default_memory_pool().free_all_blocks()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    # Requested, not allocated, bytes: the allocator rounds blocks up.
    before = torch.cuda.memory_stats()["requested_bytes.all.current"] + _cupy_pool_bytes()
    results = run()
    torch.cuda.synchronize()
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"] + _cupy_pool_bytes()
    return (peak - before - _nbytes(results)) / 1e6


def gpu_kept_megabytes(run: Callable[[], dict[str, Any]]) -> float:
    """What stays allocated for as long as a call's results live, less those results."""
    gc.collect()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    results = run()
    return (torch.cuda.memory_stats()["requested_bytes.all.current"] - before - _nbytes(results)) / 1e6


def host_extra_megabytes(run: Callable[[], dict[str, Any]]) -> float:
    """The peak that a call asks of NumPy and Python, less its results."""
    tracemalloc.start()
    try:
        results = run()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return max(peak - _nbytes(results), 0) / 1e6
