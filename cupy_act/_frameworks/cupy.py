"""CuPy arrays, on CuPy's current stream and from its memory pool."""

import functools
import operator
import os
from typing import Any

from .._core.arrays import Shape, dense_strides
from .._core.dtypes import FLOAT8, NUMPY, Array, name_of
from .._cuda.gpu import PER_THREAD_STREAM, Device, gpu, import_cupy
from .adapter import Allocator
from .buffer import Buffer
from .eager import Eager
from .foreign import run_mixed
from .numpy import span_elements
from .registry import Arrays

cupy = import_cupy()

# With this variable set, CuPy means the per-thread stream by 0, where the driver means the legacy one.
_DEFAULT_STREAM = PER_THREAD_STREAM if int(os.environ.get("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "0")) else 0
_HELD_FOR_GRAPHS: list[Any] = []
_dense_strides = functools.lru_cache(maxsize=256)(dense_strides)


def _empty(card: Device, shape: Shape, strides: Shape, dtype: Any) -> Any:
    """A new array on this GPU, whichever is current."""
    if card.current_context() == card.context:
        return _empty_here(shape, strides, dtype)
    with card.current():
        return _empty_here(shape, strides, dtype)


def _empty_here(shape: Shape, strides: Shape, dtype: Any) -> Any:
    if strides == _dense_strides(shape):
        return cupy.ndarray(shape, dtype)
    memory = cupy.cuda.alloc(span_elements(shape, strides) * dtype.itemsize)
    return cupy.ndarray(shape, dtype, memory, tuple(stride * dtype.itemsize for stride in strides))


def _current_stream(device: int) -> int:
    return cupy.cuda.get_current_stream(device).ptr or _DEFAULT_STREAM


class CupyAdapter(Eager):
    framework = "cupy"

    def __init__(self) -> None:
        super().__init__()
        self.address, self.stream = operator.attrgetter("data.ptr"), _current_stream

    def describe(self, array: Any) -> tuple[Any, Any, Any, Any, int]:
        memory = array.data
        return array.shape, array.strides, array.dtype, memory.device_id, memory.ptr

    def dtype_name(self, dtype: Any) -> str:
        """A dtype of the other byte order gets a name such as ">f4", which the checks refuse."""
        return name_of(dtype) if dtype.isnative else dtype.str

    def native_dtype(self, name: str) -> Any:
        return NUMPY["uint8" if name in FLOAT8 else name]  # CuPy has no float8

    def allocator(self, device: int) -> Allocator:
        return functools.partial(_empty, gpu(device))

    def copy(self, array: Any) -> Any:
        with gpu(array.data.device_id).current():
            copy = array.view(f"u{array.itemsize}").copy().view(array.dtype)  # bfloat16 would need CUDA's headers
        self.release(copy, array.data.device_id)
        return copy

    def release(self, temporary: Any, device: int) -> None:
        """Keeps a temporary for good if a CUDA graph is being captured.

        CuPy's pool knows nothing of graphs, and would hand out memory that every replay overwrites.
        """
        if gpu(device).is_capturing(self.stream(device)):
            _HELD_FOR_GRAPHS.append(temporary)

    def wrap(self, buffer: Buffer) -> Any:
        dtype = self.native_dtype(buffer.dtype)
        if 0 in buffer.shape:
            return _empty(gpu(buffer.device), buffer.shape, dense_strides(buffer.shape), dtype)
        low, high = buffer.span()
        memory = cupy.cuda.UnownedMemory(low, high - low, buffer.owner, buffer.device)
        return cupy.ndarray(buffer.shape, dtype, cupy.cuda.MemoryPointer(memory, buffer.address - low), buffer.strides)

    def upload(self, values: Array, device: int) -> Any:
        with gpu(device).current():
            return cupy.asarray(values)


ADAPTER = CupyAdapter()


def run(call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    for array in (*arrays.values(), *outs.values()):
        if not isinstance(array, cupy.ndarray):
            return run_mixed(ADAPTER, ADAPTER.execute, call, arrays, outs)
    return ADAPTER.execute(call, arrays, outs)
