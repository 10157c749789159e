"""CuPy arrays, on CuPy's current stream and from its memory pool."""

import functools
from typing import Any

from .._core.arrays import Shape, dense_strides
from .._core.dtypes import FLOAT8, NUMPY, Array, name_of
from .._cuda.gpu import gpu, import_cupy
from .buffer import Buffer
from .eager import Eager
from .foreign import run_mixed
from .numpy import span_elements
from .registry import Arrays

cupy = import_cupy()

_HELD_FOR_GRAPHS: list[Any] = []
_dense_strides = functools.lru_cache(maxsize=256)(dense_strides)


class CupyAdapter(Eager):
    framework = "cupy"

    def describe(self, array: Any) -> tuple[Any, Any, Any, int, int]:
        memory = array.data
        return array.shape, array.strides, array.dtype, memory.device_id, memory.ptr

    def dtype_name(self, dtype: Any) -> str:
        return name_of(dtype)

    def native_dtype(self, name: str) -> Any:
        return NUMPY["uint8" if name in FLOAT8 else name]  # CuPy has no float8

    def empty(self, shape: Shape, strides: Shape, dtype: Any, device: int) -> tuple[Any, int]:
        if strides == _dense_strides(shape):
            array = cupy.ndarray(shape, dtype)
        else:
            memory = cupy.cuda.alloc(span_elements(shape, strides) * dtype.itemsize)
            array = cupy.ndarray(shape, dtype, memory, tuple(stride * dtype.itemsize for stride in strides))
        return array, array.data.ptr

    def copy(self, array: Any) -> Any:
        with array.device:
            copy = array.view(f"u{array.itemsize}").copy().view(array.dtype)  # bfloat16 would need CUDA's headers
        self.release(copy, array.data.device_id)
        return copy

    def release(self, temporary: Any, device: int) -> None:
        """CuPy's pool knows nothing of graphs, and would hand out memory that every replay overwrites."""
        if gpu(device).is_capturing(self.stream(device)):
            _HELD_FOR_GRAPHS.append(temporary)

    def wrap(self, buffer: Buffer) -> Any:
        dtype = self.native_dtype(buffer.dtype)
        if 0 in buffer.shape:
            with cupy.cuda.Device(buffer.device):
                return cupy.ndarray(buffer.shape, dtype)
        low, high = buffer.span()
        memory = cupy.cuda.UnownedMemory(low, high - low, buffer.owner, buffer.device)
        return cupy.ndarray(buffer.shape, dtype, cupy.cuda.MemoryPointer(memory, buffer.address - low), buffer.strides)

    def upload(self, values: Array, device: int) -> Any:
        with gpu(device).current():
            return cupy.asarray(values)

    def stream(self, device: int) -> int:
        return cupy.cuda.get_current_stream(device).ptr or _DEFAULT_STREAM


def _default_stream() -> int:
    from cupy_backends.cuda.stream import get_default_stream_ptr

    # With CUPY_CUDA_PER_THREAD_DEFAULT_STREAM, CuPy's stream 0 is not the driver's.
    stream = get_default_stream_ptr()
    return stream if stream == cupy.cuda.runtime.streamPerThread else 0


_DEFAULT_STREAM = _default_stream()
ADAPTER = CupyAdapter()


def run(call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    for array in (*arrays.values(), *outs.values()):
        if not isinstance(array, cupy.ndarray):
            return run_mixed(ADAPTER, lambda array: array.data.device_id, ADAPTER.execute, call, arrays, outs)
    return ADAPTER.execute(call, arrays, outs)
