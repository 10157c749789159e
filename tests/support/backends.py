"""Moves NumPy views to a back end and back, with their strides, offsets and aliasing intact.

Frameworks are imported on use, so that a CuPy run under compute-sanitizer loads neither PyTorch nor JAX.
"""

import ctypes
import os

import ml_dtypes
import numpy as np
from numpy.lib.array_utils import byte_bounds


def _owner(view):
    owner = base = view
    while (base := getattr(base, "base", None)) is not None:
        if isinstance(base, np.ndarray):
            owner = base
    return owner


def _bytes_of(owner):
    low, high = byte_bounds(owner)
    return np.frombuffer(bytearray(ctypes.string_at(low, high - low)), np.uint8)


class Backend:
    """One test's memory. A host buffer is copied on its first `put`; later views of it share that copy."""

    runs_kernels = False

    def __init__(self):
        self._buffers = {}

    def put(self, view):
        if not isinstance(view, np.ndarray):
            return view
        if view.size == 0:
            return self._empty(view)
        owner = _owner(view)
        if id(owner) not in self._buffers:
            self._buffers[id(owner)] = owner, self._upload(_bytes_of(owner))
        return self._view(self._buffers[id(owner)][1], view, view.ctypes.data - byte_bounds(owner)[0])

    def put_all(self, arrays):
        return {name: self.put(array) for name, array in arrays.items()}

    def get(self, array):
        """A host copy of a result, which must be of this back end's type."""
        raise NotImplementedError

    def assert_unwritten(self, but=()):
        """Every buffer put so far holds what it did, apart from the elements of the host views in `but`."""
        for owner, buffer in self._buffers.values():
            changed = self.get(buffer) != _bytes_of(owner)
            for view in but:
                if view.size and _owner(view) is owner:
                    offset = view.ctypes.data - byte_bounds(owner)[0]
                    np.ndarray((*view.shape, view.itemsize), bool, changed, offset, (*view.strides, 1))[...] = False
            assert not changed.any(), f"a {owner.dtype} {owner.shape} buffer was written at byte {changed.argmax()}"

    def poison_pool(self):
        """Leaves NaN in the memory that the next small results will get."""
        blocks = [self._upload(np.full(size, 0xFF, np.uint8)) for size in (64, 512, 2048, 16384) for _ in range(16)]
        del blocks


class NumPy(Backend):
    array_type = np.ndarray

    def _upload(self, data):
        # Aligned as a GPU allocation is, so that a case takes the same kernel path on every run.
        padded = np.empty(data.size + 256, np.uint8)
        buffer = padded[-padded.ctypes.data % 256 :][: data.size]
        buffer[:] = data
        return buffer.view(self.array_type)

    def _view(self, buffer, like, offset):
        return np.ndarray(like.shape, like.dtype, buffer, offset, like.strides).view(self.array_type)

    def _empty(self, like):
        return np.empty(like.shape, like.dtype).view(self.array_type)

    def get(self, array):
        assert type(array) is self.array_type
        return np.array(array)


class Emulated(NumPy):
    runs_kernels = True

    def __init__(self):
        from tests.emulator import EmulatedArray

        super().__init__()
        self.array_type = EmulatedArray


class CuPy(Backend):
    """Moves raw bytes only: any other copy would make CuPy compile kernels of its own."""

    runs_kernels = True

    def __init__(self):
        import cupy

        super().__init__()
        self.cupy = cupy
        self.is_sanitized = os.environ.get("CUPY_ACT_TEST_NO_POOL") == "1"
        if self.is_sanitized:
            cupy.cuda.set_allocator(None)  # a pool hides overruns from compute-sanitizer

    def _upload(self, data):
        buffer = self.cupy.empty(data.size, np.uint8)
        buffer.set(data)
        self.cupy.cuda.get_current_stream().synchronize()  # tests go on to use other streams
        return buffer

    def _view(self, buffer, like, offset):
        return self.cupy.ndarray(like.shape, like.dtype, buffer.data + offset, like.strides)

    def _empty(self, like):
        return self.cupy.empty(like.shape, like.dtype)

    def get(self, array):
        assert type(array) is self.cupy.ndarray
        if array.size == 0:
            return np.empty(array.shape, array.dtype)
        reach = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
        low, high = sum(r for r in reach if r < 0), sum(r for r in reach if r > 0) + array.itemsize
        if self.is_sanitized and high - low > array.nbytes:  # initcheck would report this copy reading the gaps
            return array.view(f"u{array.itemsize}").copy().get().view(array.dtype)
        data = self.cupy.ndarray((high - low,), np.uint8, array.data + low).get()
        return np.ndarray(array.shape, array.dtype, data, -low, array.strides)


class Torch(Backend):
    def __init__(self, device):
        import torch

        super().__init__()
        self.torch, self.device, self.runs_kernels = torch, device, device == "cuda"

    def put(self, view):
        if isinstance(view, np.ndarray) and any(stride < 0 for stride in view.strides):
            view = view.copy()  # PyTorch has no negative strides
        return super().put(view)

    def _upload(self, data):
        return self.torch.from_numpy(data).to(self.device, copy=True)

    def _view(self, buffer, like, offset):
        strides = [stride // like.itemsize for stride in like.strides]
        typed = buffer.view(getattr(self.torch, like.dtype.name))
        return typed.as_strided(like.shape, strides, offset // like.itemsize)

    def _empty(self, like):
        return self.torch.empty(like.shape, dtype=getattr(self.torch, like.dtype.name), device=self.device)

    def get(self, array):
        assert type(array) is self.torch.Tensor
        assert array.device.type == self.device
        if array.dtype == self.torch.bfloat16:
            return self.get(array.view(self.torch.int16)).view(ml_dtypes.bfloat16)
        return array.cpu().numpy().copy()


class Jax(Backend):
    """On JAX's default device. Its arrays are dense and immutable, so there are no buffers to track."""

    def __init__(self):
        import jax

        super().__init__()
        self.jax = jax

    @property
    def runs_kernels(self):
        return self.jax.default_backend() == "gpu"

    def put(self, view):
        return self.jax.device_put(view.copy()) if isinstance(view, np.ndarray) else view

    def get(self, array):
        assert isinstance(array, self.jax.Array)
        assert array.devices() == {self.jax.devices()[0]}
        return np.array(array)

    def poison_pool(self):
        """XLA chooses its results' memory by itself."""


BACKENDS = {
    "numpy": NumPy,
    "emulated": Emulated,
    "cupy": CuPy,
    "torch-cuda": lambda: Torch("cuda"),
    "torch-cpu": lambda: Torch("cpu"),
    "jax": Jax,
}
