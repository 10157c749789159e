"""What only a GPU shows: graphs, launch limits, sums over many blocks, and arrays beyond 32-bit indices."""

import numpy as np
import pytest

import cupy_act as ca
from tests.deltanet.cases import conv, decay, l2, named, packed, rms
from tests.deltanet.reference import new_history
from tests.support.backends import CuPy, Torch
from tests.support.cases import BF16, describe, normal
from tests.support.compare import assert_matches, assert_same_bits

pytestmark = pytest.mark.gpu


def captured_by_cupy(gpu, function):
    """Returns what `function` does, and a function that overwrites some arrays and replays it."""
    with gpu.cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            results = function()
        finally:
            graph = stream.end_capture()

    def replay(copies):
        for target, source in copies:
            target.data.copy_from_device_async(source.data, target.nbytes, stream)
        graph.launch(stream)
        stream.synchronize()

    gpu.cupy.cuda.runtime.deviceSynchronize()
    return results, replay


def captured_by_torch(gpu, function):
    with gpu.torch.cuda.graph(graph := gpu.torch.cuda.CUDAGraph()):
        results = function()

    def replay(copies):
        for target, source in copies:
            target.copy_(source)
        graph.replay()

    return results, replay


@pytest.fixture(params=["cupy", "torch"])
def graphs(request):
    return (CuPy(), captured_by_cupy) if request.param == "cupy" else (Torch("cuda"), captured_by_torch)


def test_a_decoding_step_in_a_graph(graphs):
    (gpu, capture), case = graphs, conv((3, 9, 64), history=4)
    given = gpu.put_all(case.having(x=np.zeros((3, 1, 64), BF16)).inputs)
    ca.causal_conv1d(**given, return_history=True)  # loads the kernel, and leaves the state alone
    y, replay = capture(gpu, lambda: ca.causal_conv1d(**given, history_out=given["history"]))
    steps = []
    for t in range(9):
        replay([(given["x"], gpu.put(case.arrays["x"][:, t : t + 1].copy()))])
        steps.append(gpu.get(y))
    case.assert_right({"y": np.concatenate(steps, axis=1)})
    assert_same_bits(gpu.get(given["history"]), new_history(case.arrays["x"], case.arrays["history"]))


@pytest.mark.parametrize(
    "case", [packed(), l2(), rms(), decay(), conv((2, 0, 64))], ids=["packed", "l2", "rms", "decay", "no_tokens"]
)
def test_a_replay_sees_new_values_and_offsets(graphs, case):
    gpu, capture = graphs
    given = gpu.put_all({name: np.zeros_like(array) for name, array in case.arrays.items()})

    def both():
        y = case.op(**{name: given[name] for name in case.inputs})
        return vars(case.op.backward(**given)) | {"y": y}

    both()
    results, replay = capture(gpu, both)
    replay([(given[name], gpu.put(array)) for name, array in case.arrays.items() if array.size])
    case.assert_right({name: gpu.get(results[name]) for name in (*case.differentiable, "y")})


@named(conv, rms, decay)
@pytest.mark.parametrize("shape", [(262141, 1, 4), (1, 3, 131072)], ids=describe)
def test_launch_limits(make, shape):
    make(shape).check_backward(CuPy())


@named(conv, packed, rms, decay)
def test_sums_have_the_same_bits_every_time(make):
    gpu, case = CuPy(), packed((0, 5, 5, 3000, 8000), 8191, 128) if make is packed else make((1, 8191, 128))
    first = case.check_backward(gpu)
    for _ in range(19):
        for name, result in case.backward(gpu, return_output=True).items():
            assert_same_bits(result, first[name], name)


@pytest.mark.large
def test_more_than_2_to_the_32_elements():
    # One test, so that parallel workers never hold these 26 GB twice. x, gate and dy are one array, 0 but for its end.
    gpu, ending = CuPy(), normal(1 << 17, BF16)
    ending[: 1 << 16] = 0
    cupy, size = gpu.cupy, 2**32 + ending.size
    whole = cupy.empty(size, BF16)
    whole.data.memset(0, whole.nbytes)
    (whole.data + (whole.nbytes - ending.nbytes)).copy_from_device(gpu.put(ending).data, ending.nbytes)

    def assert_right(result, expected, name):
        if result.size == size:
            assert_matches(gpu.get(result[:, :1]), expected.rearranged(lambda array: array[:, :1]), name)
            result = result[:, -expected.value.shape[1] :]
        assert_matches(gpu.get(result), expected, name)

    for make, width, is_packed in [
        (conv, 8192, False),
        (conv, 8192, True),
        (l2, 32768, False),
        (rms, 128, False),
        (decay, 8192, False),
    ]:
        small, big = ending.reshape(1, -1, width), cupy.ndarray((1, size // width, width), BF16, whole.data)
        case = make(small.shape)
        case = case.having(**dict.fromkeys(case.like_x, small))
        given = gpu.put_all(case.arrays) | dict.fromkeys(case.like_x, big)
        if is_packed:
            case = case.having(cu_seqlens=np.array([0, small.shape[1] - 5, small.shape[1] - 1], np.int32))
            given["cu_seqlens"] = gpu.put(np.array([0, big.shape[1] - 5, big.shape[1] - 1], np.int32))
        expected, dy = case.expected(), given.pop("dy")
        assert_right(case.op(**given), expected["y"], "y")
        cupy.get_default_memory_pool().free_all_blocks()
        grads = case.op.backward(dy, **given)
        for name in case.differentiable:
            assert_right(getattr(grads, name), expected[name], name)
        del grads
    del whole, big, given, dy
    cupy.get_default_memory_pool().free_all_blocks()
