"""Arrays from elsewhere are read as their values, and written where they really are."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import cupy_act as ca
from tests.emulator.tensors import emulating_tensors
from tests.frameworks.torch_support import on_each_device
from tests.support.backends import BACKENDS
from tests.support.capsules import Foreign, Handmade
from tests.support.cases import BF16, F32, blank, normal

SPIN_CYCLES = 100_000_000
IS_COPIED = 2
EXPECTED_ROWS = [1] * 3 + [0] * 5


def unaligned(array):
    copy = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


odd_bytes = pytest.mark.parametrize(
    "odd", [lambda array: array.astype(array.dtype.newbyteorder()), unaligned], ids=["swapped", "unaligned"]
)


@odd_bytes
@pytest.mark.parametrize(
    "name",
    ["numpy", "torch-cpu", "jax", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cupy", "torch-cuda"))],
)
def test_host_counts_in_odd_bytes(name, odd):
    backend = BACKENDS[name]()
    x = backend.put(np.ones((8, 4), F32))
    assert backend.get(ca.relu(x, group_sizes=odd(np.int32([2, 1]))))[:, 0].tolist() == EXPECTED_ROWS
    y = ca.causal_conv1d(x[None], x[:4, :1], activation=None, cu_seqlens=odd(np.int64([0, 2, 3])))
    assert backend.get(y)[0, :, 0].tolist() == EXPECTED_ROWS


@odd_bytes
def test_host_counts_in_odd_bytes_reach_a_kernel(odd):
    with emulating_tensors() as card:
        assert ca.relu(torch.ones(8, 4), group_sizes=odd(np.int32([2, 1])))[:, 0].tolist() == EXPECTED_ROWS
    assert card.launches


@odd_bytes
@pytest.mark.parametrize("route", [lambda function: function, torch.vmap], ids=["eager", "vmap"])
def test_a_numpy_bias_in_odd_bytes(route, odd):
    x, bias = torch.randn(3, 8), normal(8)
    assert torch.equal(route(lambda x: ca.silu(x, bias=odd(bias)))(x), ca.silu(x, bias=bias))


def test_a_traced_call_takes_the_numpy_arrays_that_an_eager_one_does():
    x, bias = torch.randn(3, 8), normal(8, BF16)[::-1]
    assert torch.equal(torch.vmap(lambda x: ca.silu(x, bias=bias))(x), ca.silu(x, bias=bias))
    assert torch.equal(torch.vmap(lambda x: ca.silu(x, bias=Foreign(normal(8))))(x), ca.silu(x, bias=normal(8)))


@pytest.mark.gpu
def test_a_cupy_array_of_the_other_byte_order_is_refused():
    x = BACKENDS["cupy"]().put(np.ones((8, 4), F32))
    with pytest.raises(TypeError, match="relu: x must have dtype"):
        ca.relu(x.view(">f4"))


class Copying(Foreign):
    """A producer from before DLPack 1.0 that hands out copies, and cannot say so."""

    def __dlpack__(self, stream=None):
        return self._array.copy().__dlpack__()


class CopyingUnlessForbidden(Foreign):
    def __dlpack__(self, copy=None, **keywords):
        return self._array.__dlpack__(copy=copy is None, **keywords)


@pytest.mark.parametrize(
    "producer", [Copying, lambda array: Handmade(array, flags=IS_COPIED)], ids=["silent", "flagged"]
)
@pytest.mark.parametrize("framework", ["numpy", "torch-cpu"])
def test_a_copy_is_no_buffer(producer, framework):
    x, buffer = BACKENDS[framework]().put(normal((4, 8))), blank((4, 8), F32)
    with pytest.raises(TypeError, match="silu: out must lend its own memory"):
        ca.silu(x, out=producer(buffer))
    with pytest.raises(TypeError, match=r"silu: out\.x must lend its own memory"):
        ca.silu.backward(x, x, out=ca.Grads(x=producer(buffer)))
    assert np.isnan(buffer).all()
    assert np.array_equal(ca.silu(producer(normal((4, 8)))), ca.silu(normal((4, 8))))  # as an input it will do


def test_a_producer_is_asked_not_to_copy():
    x, buffer = normal((4, 8)), blank((4, 8), F32)
    ca.silu(x, out=CopyingUnlessForbidden(buffer))
    assert np.array_equal(buffer, ca.silu(x))


@on_each_device
@pytest.mark.parametrize("name", ["row_mask", "row_scale", "group_sizes"])
def test_a_numpy_argument_may_change_before_a_compiled_backward(device, name):
    torch.compiler.reset()
    x, values = (
        torch.ones(4, 8, device=device, requires_grad=True),
        np.array([1, 0, 1, 0], F32 if "scale" in name else int),
    )
    y = torch.compile(lambda x, values: ca.relu(x, **{name: values}), fullgraph=True)(x, values)
    values[:] = 1
    y.sum().backward()
    assert torch.equal(x.grad, y)
    assert y.sum() == 16


def by_interface(array, **changes):
    return SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__ | changes, keeps=array)


def test_an_object_with_a_cuda_array_interface_is_never_read_on_the_host():
    class OnAGpu:
        def __array__(self, *arguments, **keywords):
            return np.ones(4)

    assert ca.relu(OnAGpu()).tolist() == [1] * 4
    swapped = OnAGpu()
    swapped.__cuda_array_interface__ = {"shape": (4,), "typestr": ">f4", "data": (0, False), "version": 3}
    with pytest.raises(TypeError, match="relu: x has an unsupported dtype, >f4"):
        ca.relu(swapped)


@pytest.mark.gpu
class TestOnAGpu:
    @pytest.fixture
    def cupy(self):
        return BACKENDS["cupy"]().cupy

    def test_numba(self, cupy):
        cuda = pytest.importorskip("numba.cuda")
        x = normal((4, 16))
        y = ca.swiglu(cuda.to_device(x))
        assert type(y) is cupy.ndarray
        assert np.array_equal(y.get(), ca.swiglu(cupy.asarray(x)).get())

    @pytest.mark.parametrize("name", ["cupy", "torch-cuda", "jax"])
    def test_the_interface_beside_each_framework(self, cupy, name):
        backend, bias = BACKENDS[name](), cupy.asarray(np.arange(16, dtype=F32))[::2]
        y = ca.relu(backend.put(np.ones((4, 8), F32)), bias=by_interface(bias))
        assert backend.get(y)[3].tolist() == list(range(1, 17, 2))

    def test_the_interface_as_a_buffer(self, cupy):
        x, out = cupy.asarray(np.ones(8, F32)), cupy.asarray(np.zeros(8, F32))
        with pytest.raises(ValueError, match="relu: out must be writable"):
            ca.relu(x, out=by_interface(out, data=(out.data.ptr, True)))
        ca.relu(x, out=by_interface(out))
        assert out.get().all()

    def test_the_stream_of_the_interface_is_waited_for(self):
        x, side = torch.zeros(8, device="cuda"), torch.cuda.Stream()
        offer = by_interface(x, stream=side.cuda_stream, version=3)
        ca.relu(offer)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(SPIN_CYCLES)
            x.fill_(3)
        assert ca.relu(offer).get()[0] == 3

    @pytest.mark.parametrize("wrap", [lambda tensor: tensor, Foreign], ids=["tensor", "dlpack"])
    def test_the_per_thread_stream(self, cupy, wrap):
        x, bias = cupy.asarray(np.ones(8, F32)), torch.zeros(8, device="cuda")
        with cupy.cuda.Stream.ptds:
            ca.relu(x, bias=wrap(bias))
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda.synchronize()
                torch.cuda._sleep(SPIN_CYCLES)
                y = ca.relu(x, bias=wrap(bias.fill_(2)))
            assert y.get()[0] == 3
