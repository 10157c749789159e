"""What only a real GPU shows: streams, graphs, threads, the kernel cache, memory and sizes past 32 bits."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cupy_act as ca
from tests.support.backends import BACKENDS
from tests.support.capsules import Foreign
from tests.support.cases import BF16, F32, SILU, SWIGLU, Y, blank, describe, inputs, normal, ones_and_twos
from tests.support.checks import assert_results, backward, blank_results, download, forward
from tests.support.compare import assert_about, assert_matches, assert_same_bits
from tests.support.processes import finish, start

pytestmark = pytest.mark.gpu

SPIN_CYCLES = 100_000_000  # some 50 ms: an op on the wrong stream is long done by then
SPIN = 'extern "C" __global__ void spin(long long n) { long long t = clock64(); while (clock64() - t < n) {} }'


@pytest.fixture
def gpu():
    return BACKENDS["cupy"]()


@pytest.fixture
def cupy(gpu):
    return gpu.cupy


def zeros(cupy, shape, dtype):
    array = cupy.empty(shape, dtype)
    array.data.memset(0, array.nbytes)
    return array


def copy_on(stream, target, source):
    target.data.copy_from_device_async(source.data, source.nbytes, stream)


def produce_slowly(cupy, stream, target, source):
    spin = cupy.RawKernel(SPIN, "spin")
    cupy.cuda.runtime.deviceSynchronize()
    with stream:
        spin((1,), (1,), (np.int64(SPIN_CYCLES),))
        copy_on(stream, target, source)


@pytest.mark.parametrize("wrap", [lambda array: array, Foreign], ids=["cupy", "dlpack"])
def test_runs_on_the_current_stream(gpu, cupy, wrap):
    x, source = zeros(cupy, (4, 16), F32), gpu.put(ones_and_twos((4,), 8))
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        ca.swiglu(wrap(x))  # compiling would outlast the producer
        produce_slowly(cupy, stream, x, source)
        y = ca.swiglu(wrap(x))
    cupy.cuda.runtime.deviceSynchronize()
    assert_about(gpu.get(y), Y)


def test_waits_for_a_dlpack_producer_on_another_stream(gpu, cupy):
    x, source = zeros(cupy, (4, 16), F32), gpu.put(ones_and_twos((4,), 8))
    producer, consumer = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)

    class OnItsOwnStream(Foreign):
        def __dlpack__(self, **keywords):
            with producer:
                return super().__dlpack__(**keywords)

    foreign = OnItsOwnStream(x)
    with consumer:
        ca.swiglu(foreign)
    produce_slowly(cupy, producer, x, source)
    with consumer:
        y = ca.swiglu(foreign)
    cupy.cuda.runtime.deviceSynchronize()
    assert set(foreign.streams) == {consumer.ptr}
    assert_about(gpu.get(y), Y)


def test_torch_tensors_run_on_torchs_stream():
    backend = BACKENDS["torch-cuda"]()
    torch = backend.torch
    x, source = backend.put(np.zeros((4, 16), F32)), backend.put(ones_and_twos((4,), 8))
    with torch.cuda.stream(torch.cuda.Stream()):
        ca.swiglu(x)
        torch.cuda.synchronize()
        torch.cuda._sleep(SPIN_CYCLES)
        x.copy_(source)
        y = ca.swiglu(x)
    torch.cuda.synchronize()
    assert_about(backend.get(y), Y)


def test_arguments_from_another_framework(gpu):
    torch = BACKENDS["torch-cuda"]()
    arrays = inputs(SWIGLU, (6, 16), BF16, bias=F32, scale=F32)
    for own, other in [(gpu, torch), (torch, gpu)]:
        y = ca.swiglu(own.put(arrays["x"]), bias=other.put(arrays["bias"]), row_scale=other.put(arrays["row_scale"]))
        assert_matches(own.get(y), SWIGLU.expected(arrays)["y"])


def test_reversed_array_through_dlpack(gpu):
    x = normal((4, 8))[::-1, ::-1]
    assert_matches(gpu.get(ca.silu(Foreign(gpu.put(x)))), SILU.expected({"dy": x, "x": x})["y"])


@pytest.mark.parametrize("shape", [(301, 16), (0, 16), (4, 0)], ids=describe)
def test_graph_capture(gpu, cupy, shape):
    # Capture also proves that nothing synchronises with the host.
    arrays = inputs(SWIGLU, shape, BF16, bias=F32, scale=F32, mask=bool)
    sources = gpu.put_all(arrays)
    given = gpu.put_all({name: np.zeros_like(array) for name, array in arrays.items()})
    out = gpu.put_all(blank_results(arrays))
    dy, y = given.pop("dy"), out.pop("y")

    def step():
        ca.swiglu(**given, out=y)
        ca.swiglu.backward(dy, **given, out=ca.Grads(**out))

    with cupy.cuda.Stream(non_blocking=True) as stream:
        step()
        stream.synchronize()
        stream.begin_capture()
        try:
            step()
        finally:
            graph = stream.end_capture()
        for name, target in (given | {"dy": dy}).items():
            if target.size:
                copy_on(stream, target, sources[name])
        for result in (y, *out.values()):
            if result.size:
                result.data.memset_async(0xFF, result.nbytes, stream)
        graph.launch(stream)
        stream.synchronize()
    assert_results(download(gpu, ca.Grads(y=y, **out)), SWIGLU.expected(arrays), arrays)


def test_a_captured_workspace_is_not_handed_out_again(gpu, cupy):
    given = gpu.put_all(inputs(SWIGLU, (512, 128), BF16, bias=F32))
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc), cupy.cuda.Stream(non_blocking=True) as stream:
        ca.swiglu.backward(**given)
        assert pool.used_bytes() == 0
        stream.begin_capture()
        try:
            grads = ca.swiglu.backward(**given)
        finally:
            stream.end_capture()
        assert pool.used_bytes() > grads.x.data.mem.size + grads.bias.data.mem.size


@pytest.mark.parametrize("backend", ["cupy", "torch-cuda"], indirect=True)
def test_first_call_of_a_new_thread(backend):
    x = backend.put(ones_and_twos((4,), 8))
    for _ in range(2):  # the second thread finds the call cached, and so takes the shortest way to the launch
        out = backend.put(blank((4, 8), F32))
        with ThreadPoolExecutor(1) as pool:
            pool.submit(ca.swiglu, x, out=out).result()
        assert_about(backend.get(out), Y)


def test_threads_do_not_share_launch_parameters(gpu):
    hosts = [normal((4, 16), seed=seed) for seed in range(4)]
    expected = [gpu.get(ca.swiglu(gpu.put(x))) for x in hosts]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: [ca.swiglu(x) for _ in range(100)], [gpu.put(x) for x in hosts]))
    for ys, y in zip(results, expected, strict=True):
        for got in ys:
            assert_same_bits(gpu.get(got), y)


def test_runs_on_the_device_of_x(gpu, cupy):
    current, last = cupy.cuda.runtime.getDevice(), cupy.cuda.runtime.getDeviceCount() - 1
    with cupy.cuda.Device(last):
        x = gpu.put(ones_and_twos((4,), 8))
    y = ca.swiglu(x)
    assert (cupy.cuda.runtime.getDevice(), y.device.id) == (current, last)
    with y.device:
        assert_about(gpu.get(y), Y)


@pytest.mark.parametrize("backend", ["cupy", "torch-cuda"], indirect=True)
@pytest.mark.parametrize("name", ["bias", "row_scale", "out"])
def test_an_argument_on_the_cpu(backend, name):
    on_host = {"bias": normal(16), "row_scale": normal(4), "out": normal((4, 8))}[name]
    with pytest.raises(ValueError, match=rf"^swiglu\b.*\b{name}\b") as raised:
        ca.swiglu(backend.put(normal((4, 16))), **{name: on_host})
    assert all(device in str(raised.value).lower() for device in ("cpu", "cuda"))


def allocated_by(cupy, call):
    """The bytes that `call` asks of CuPy's allocator."""
    sizes, allocate = [], cupy.cuda.get_allocator()

    def counting(size):
        sizes.append(size)
        return allocate(size)

    with cupy.cuda.using_allocator(counting):
        call()
    return sum(sizes)


def test_no_memory_beyond_the_results(gpu, cupy):
    arrays = inputs(SWIGLU, (6, 16), BF16, bias=F32, scale=F32)
    arrays["x"] = np.asfortranarray(arrays["x"])
    out = gpu.put(blank((6, 16), BF16))
    gpu.put_all(arrays)
    assert allocated_by(cupy, lambda: forward(gpu, ca.swiglu, arrays)) == out.nbytes
    assert allocated_by(cupy, lambda: forward(gpu, ca.swiglu, arrays, out=out)) == 0
    assert allocated_by(cupy, lambda: ca.silu(out, out=out)) == 0


@pytest.mark.parametrize("shape", [(16384, 4096), (512, 131072), (2**21, 8)], ids=describe)
def test_backward_workspace_stays_under_64_mb(cupy, shape):
    rows, columns = shape
    dy, x = zeros(cupy, shape, BF16), zeros(cupy, (rows, 2 * columns), BF16)
    extras = {"bias": zeros(cupy, 2 * columns, F32), "row_scale": zeros(cupy, rows, F32)}
    out = ca.Grads(x=x, **{name: cupy.empty(array.shape, F32) for name, array in extras.items()})
    assert allocated_by(cupy, lambda: ca.swiglu.backward(dy, x, **extras, out=out)) <= 64 * 2**20


def test_memory_stays_flat(cupy):
    pool, bias = cupy.cuda.MemoryPool(), cupy.empty(15, F32)
    with cupy.cuda.using_allocator(pool.malloc):
        for call in range(10_000):
            if call % 4:
                ca.swiglu(Foreign(cupy.empty((4, 16), F32)))
            else:
                with pytest.raises(ValueError, match="bias"):
                    ca.swiglu(Foreign(cupy.empty((4, 16), F32)), bias=bias)
    cupy.cuda.runtime.deviceSynchronize()
    gc.collect()
    assert pool.used_bytes() < 16 * 512  # a few arrays may wait for their kernels


@pytest.mark.large
def test_sums_have_the_same_bits_every_time(gpu):
    arrays = inputs(SWIGLU, (4096, 4096), BF16, bias=F32, scale=F32)
    first = download(gpu, backward(gpu, ca.swiglu, arrays))
    for _ in range(19):
        grads = backward(gpu, ca.swiglu, arrays)
        assert_same_bits(gpu.get(grads.bias), first["bias"])
        assert_same_bits(gpu.get(grads.row_scale), first["row_scale"])
    assert_same_bits(gpu.get(grads.x), first["x"])


def test_blocks_that_loop_on_a_full_gpu(gpu):
    # Enough rows to occupy every multiprocessor, from a few distinct ones so that the reference is cheap.
    few, repeats = inputs(SWIGLU, (7, 1032), BF16, bias=F32, scale=F32, mask=bool), 1201
    many = {k: v if k == "bias" else np.broadcast_to(v, (repeats, *v.shape)).copy() for k, v in few.items()}
    results, expected = download(gpu, backward(gpu, ca.swiglu, many)), SWIGLU.expected(few)
    results["y"] = gpu.get(forward(gpu, ca.swiglu, many))
    total = expected["bias"].rearranged(lambda array: np.broadcast_to(array, (repeats, array.size))).sum(0)
    assert_matches(results.pop("bias"), total)
    for name, result in results.items():
        assert_matches(result[0], expected[name], name)
        assert_same_bits(result, np.broadcast_to(result[0], result.shape), name)


@pytest.mark.large
def test_more_than_2_to_the_32_elements(gpu, cupy):
    # One test, so that parallel workers never hold these 26 GB twice. Only the last row is not 0.
    rows, ends = 524289, inputs(SWIGLU, (2, 8192), BF16, scale=F32)
    ends = {"dy": ends["dy"], "x": ends["x"][:, :8192].copy(), "row_scale": ends["row_scale"]}
    whole = {name: zeros(cupy, (rows, *array.shape[1:]), array.dtype) for name, array in ends.items()}
    for name, array in ends.items():
        array[0] = 0
        copy_on(cupy.cuda.get_current_stream(), whole[name][-1:], gpu.put(array)[1:])
    bias = {"bias": np.zeros(8192, F32)}

    def first_and_last(array):
        return np.concatenate([gpu.get(array[:1]), gpu.get(array[-1:])])

    for subject, width, extras, options in [
        (SWIGLU, 8192, {}, {}),
        (SWIGLU, 8192, bias, {"limit": 2}),
        (SWIGLU, 8192, bias, {"limit": 2, "interleave": 1}),
        (SWIGLU, 8190, {}, {}),
        (SILU, 8192, bias, {}),
    ]:
        columns = width // 2 if subject.gated else width
        small, big = (a | {"dy": a["dy"][:, :columns], "x": a["x"][:, :width]} for a in (ends, whole))
        big |= gpu.put_all(extras)
        dy = big.pop("dy")
        results = {"y": first_and_last(subject.op(**big, **options))}
        cupy.get_default_memory_pool().free_all_blocks()
        grads = subject.op.backward(dy, **big, **options)
        results |= {"x": first_and_last(grads.x), "row_scale": first_and_last(grads.row_scale)}
        results |= {name: gpu.get(getattr(grads, name)) for name in extras}
        assert_results(results, subject.expected(small | extras, **options), small | extras)
        del grads
        cupy.get_default_memory_pool().free_all_blocks()
    del whole, big, dy
    cupy.get_default_memory_pool().free_all_blocks()


SETUP = """
    import cupy, numpy as np, cupy_act as ca
    x = cupy.asarray(np.tile(np.repeat(np.float32([1, 2]), 64), (4096, 1)))
"""
ONE_CALL = "print(ca.swiglu(x[:4]).get()[0, 0])"


def cached_kernels(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.glob("*.cubin")}


@pytest.mark.large
def test_row_counts_and_limits_do_not_recompile(tmp_path):
    calls = """
        for step in range(200):
            ca.swiglu(x[: 1 + 20 * step], limit=1 + step % 50 / 10)
        cupy.cuda.runtime.deviceSynchronize()
    """
    finish(start(SETUP, calls, CUPY_CACHE_DIR=tmp_path, CUPY_CACHE_IN_MEMORY=0))
    compiled = cached_kernels(tmp_path)
    assert 1 <= len(compiled) <= 5
    finish(start(SETUP, calls, CUPY_CACHE_DIR=tmp_path, CUPY_CACHE_IN_MEMORY=0))
    assert cached_kernels(tmp_path) == compiled


@pytest.mark.large
def test_eight_processes_on_one_empty_cache(tmp_path):
    processes = [start(SETUP, ONE_CALL, CUPY_CACHE_DIR=tmp_path) for _ in range(8)]
    assert_about(np.array([float(finish(process)) for process in processes], F32), Y)


@pytest.mark.large
def test_a_cache_that_cannot_be_written(tmp_path):
    # A file in the folder's place stops root too, which permissions do not. CuPy itself needs the folder at import.
    block = """
        import os, shutil
        shutil.rmtree(os.environ["CUPY_CACHE_DIR"])
        open(os.environ["CUPY_CACHE_DIR"], "w").close()
    """
    call = f"try: {ONE_CALL}\nexcept Exception as error: print(error)"
    printed = finish(start(SETUP, block, call, CUPY_CACHE_DIR=tmp_path / "cache", CUPY_CACHE_IN_MEMORY=0))
    assert printed.startswith("1.4621") or "CUPY_CACHE_DIR" in printed
