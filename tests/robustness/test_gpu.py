"""Streams, threads, devices, empty graphs and memory, for every family."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cupy_act as ca
from tests.fp8 import checks as fp8
from tests.fp8.reference import assert_quantized, dequantized
from tests.frameworks.test_cupy import copy_on, produce_slowly, zeros
from tests.robustness.jobs import NAMES, make_job, on_each_job
from tests.support.backends import BACKENDS, CuPy, Torch
from tests.support.bounded import SINGLE, Bounded
from tests.support.cases import BF16, F32, SWIGLU, Y, inputs, ones_and_twos
from tests.support.compare import assert_about, assert_same_bits, assert_within, ulp

pytestmark = pytest.mark.gpu


@on_each_job
def test_a_slow_producer_on_a_side_stream(name):
    gpu, job = CuPy(), make_job(name)
    source, given = gpu.put(job.arrays["x"]), gpu.put_all(job.arrays | {"x": np.zeros_like(job.arrays["x"])})
    with gpu.cupy.cuda.Stream(non_blocking=True) as stream:
        job.run(given)  # compiling would outlast the producer
        produce_slowly(gpu.cupy, stream, given["x"], source)
        results = job.run(given)
        stream.synchronize()
    job.check(gpu, results)


@pytest.mark.parametrize("framework", ["cupy", "torch-cuda"])
def test_eight_threads_on_their_own_streams(framework):
    gpu, start = BACKENDS[framework](), threading.Barrier(8, timeout=60)
    jobs = [[make_job(name, seed=thread) for name in NAMES] for thread in range(8)]
    given = [[gpu.put_all(job.arrays) for job in own] for own in jobs]
    if framework == "cupy":
        streams = contexts = [gpu.cupy.cuda.Stream(non_blocking=True) for _ in jobs]
    else:
        streams = [gpu.torch.cuda.Stream() for _ in jobs]
        contexts = [gpu.torch.cuda.stream(stream) for stream in streams]
        gpu.torch.cuda.synchronize()

    def work(thread):
        start.wait()
        with contexts[thread]:
            rounds = [[job.run(a) for job, a in zip(jobs[thread], given[thread], strict=True)] for _ in range(20)]
            streams[thread].synchronize()
        return rounds

    with ThreadPoolExecutor(8) as pool:
        finished = list(pool.map(work, range(8)))
    for own, rounds in zip(jobs, finished, strict=True):
        for job, first, *later in zip(own, *rounds, strict=True):
            job.check(gpu, first)
            expected = job.download(gpu, first)
            for results in later:
                for name, got in job.download(gpu, results).items():
                    assert_same_bits(got, expected[name], name)


@on_each_job
def test_runs_on_the_device_of_x(name):
    gpu, job = CuPy(), make_job(name)
    runtime = gpu.cupy.cuda.runtime
    current, last = runtime.getDevice(), gpu.cupy.cuda.Device(runtime.getDeviceCount() - 1)
    with last:
        given = gpu.put_all(job.arrays)
    results = job.run(given)
    assert runtime.getDevice() == current
    with last:
        job.check(gpu, results)


@on_each_job
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_no_tokens_inside_a_graph(name):
    gpu, empty, job = Torch("cuda"), make_job(name, rows=0), make_job(name)
    given = gpu.put_all(empty.arrays)
    empty.run(given)
    with gpu.torch.cuda.graph(graph := gpu.torch.cuda.CUDAGraph()):
        results = empty.run(given)
    graph.replay()
    empty.check(gpu, results)
    job.check(gpu, job.run(gpu.put_all(job.arrays)))


@pytest.mark.parametrize("name", ["activation", "tensor", "conv"])
def test_cupy_carries_on_after_running_out_of_memory(name):
    gpu, job = CuPy(), make_job(name)
    given, pool, results, limit = gpu.put_all(job.arrays), gpu.cupy.cuda.MemoryPool(), None, 512
    with gpu.cupy.cuda.using_allocator(pool.malloc):
        while results is None:  # later and later allocations fail
            assert (pool.used_bytes(), limit < 2**24) == (0, True)
            pool.set_limit(size=(limit := 2 * limit))
            with contextlib.suppress(gpu.cupy.cuda.memory.OutOfMemoryError):
                results = job.run(given)
    assert limit > 1024
    job.check(gpu, results)


def test_torch_carries_on_after_running_out_of_memory():
    gpu = Torch("cuda")
    cuda, x = gpu.torch.cuda, gpu.put(ones_and_twos((1,), 1024))
    cuda.empty_cache()
    allowed, before = cuda.memory_reserved() + 2**26, cuda.memory_allocated()
    cuda.set_per_process_memory_fraction(allowed / cuda.mem_get_info()[1])
    try:
        with pytest.raises(cuda.OutOfMemoryError):
            ca.swiglu(x.expand(2 * allowed // 4096, -1))
        assert cuda.memory_allocated() <= before
        assert_about(gpu.get(ca.swiglu(x.expand(4, -1))), Y)
    finally:
        cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.large
def test_quantize_more_than_2_to_the_32_elements():
    # At most 11 GB at a time. Only the last row is not 0, and its codes start at byte 2^31.
    gpu, rows, ends = CuPy(), 524289, inputs(SWIGLU, (2, 4096), BF16)
    ends["x"][0] = 0
    cupy, y = gpu.cupy, SWIGLU.expected(ends)["y"]
    release = cupy.get_default_memory_pool().free_all_blocks
    x = zeros(cupy, (rows, 8192), BF16)
    copy_on(cupy.cuda.get_current_stream(), x[-1:], gpu.put(ends["x"])[1:])
    experts = gpu.put_all({"group_sizes": np.array([rows - 1, 1]), "bias": np.zeros((2, 8192), F32)})

    def first_and_last(array):
        return np.concatenate([gpu.get(array[:1]), gpu.get(array[-1:])]) if array.ndim else gpu.get(array)

    for format, extras in [(fp8.TENSOR, {}), (fp8.ROW, {}), (fp8.MX, experts), (fp8.BLOCKS, {})]:
        q = None
        release()
        q = ca.swiglu.quantize(x, format=format, **extras)
        data, scale = first_and_last(q.data).view(fp8.CODES["e4m3"]), first_and_last(q.scale)
        assert_quantized(format, data, scale, None if q.amax is None else gpu.get(q.amax), y)
    del x
    release()
    exact = dequantized(format, data, scale)
    assert_within(first_and_last(q.dequantize()), exact, ulp(exact, F32) / 2)
    del q
    release()


@pytest.mark.large
def test_both_directions_past_2_to_the_32_elements():
    # 18 GB. Only the last 128 rows are not 0, and in both directions the last of their codes lie past byte 2^32.
    gpu, rows, end = CuPy(), 2**20 + 128, fp8.uneven((128, 4096))
    cupy, y = gpu.cupy, Bounded.load(end, SINGLE)
    x = zeros(cupy, (rows, 4096), BF16)
    copy_on(cupy.cuda.get_current_stream(), x[-128:], gpu.put(end))
    q = ca.identity.quantize(x, format=fp8.BLOCKS, transposed=fp8.BLOCKS)
    fp8.assert_of(gpu, ca.Quantized(q.data[-128:], q.scale[-128:], format=fp8.BLOCKS), y)
    columns = ca.Quantized(q.transposed.data[-8:, -128:], q.transposed.scale[-8:, -1:], format=fp8.BLOCKS)
    fp8.assert_of(gpu, columns, y.rearranged(lambda array: array.T[-8:]))
    del x, q, columns
    cupy.get_default_memory_pool().free_all_blocks()
