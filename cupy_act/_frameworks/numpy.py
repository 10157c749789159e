"""NumPy arrays, numbers and lists."""

import math
from typing import Any

import numpy as np

from .._core.arrays import CPU, Shape, dense_strides
from .._core.dtypes import NUMPY, Array, name_of
from .._core.family import Family, family_of
from .buffer import Buffer
from .eager import Eager, host_values, require_unmasked
from .foreign import run_mixed
from .registry import Arrays, adapter_module, framework_of


def span_elements(shape: Shape, strides: Shape) -> int:
    return math.prod(shape) and 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


class _Integers(np.ndarray[Any, Any]):
    """Integers that the checks take for float64. The NumPy code converts them block by block, as it reads them."""


class NumpyAdapter(Eager):
    framework = "numpy"

    def describe(self, array: Array) -> tuple[Any, Any, Any, int, int]:
        return array.shape, array.strides, NUMPY["float64"] if type(array) is _Integers else array.dtype, CPU, 0

    def dtype_name(self, dtype: Any) -> str:
        return name_of(dtype)

    def native_dtype(self, name: str) -> Any:
        return NUMPY[name]

    def empty(self, shape: Shape, strides: Shape, dtype: Any, device: int) -> tuple[Any, int]:
        if strides == dense_strides(shape):
            return np.empty(shape, dtype), 0
        memory = np.empty(span_elements(shape, strides), dtype)
        return np.ndarray(shape, dtype, memory, strides=[stride * dtype.itemsize for stride in strides]), 0

    def copy(self, array: Array) -> Array:
        return array.copy()

    def wrap(self, buffer: Buffer) -> Array:
        return buffer.to_numpy()

    def buffer(self, array: Array) -> Buffer:
        return Buffer.of_numpy(array)

    def to_numpy(self, array: Array) -> Array:
        return np.asarray(array)


ADAPTER = NumpyAdapter()


def run(call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    if all(type(array) is np.ndarray for array in (*arrays.values(), *outs.values())):
        return _execute(call, arrays, outs)
    if any(framework_of(array) == "jax" and adapter_module("jax").is_traced(array) for array in arrays.values()):
        return adapter_module("jax").run(call, arrays, outs)  # as JAX's own functions do with a NumPy array
    family = family_of(call)
    plain = {n: _operand(family, n, a) if framework_of(a) == "numpy" else a for n, a in arrays.items()}
    return run_mixed(ADAPTER, lambda _: CPU, _execute, call, plain, outs)


def _execute(call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    family = family_of(call)
    return ADAPTER.execute(call, {name: _operand(family, name, array) for name, array in arrays.items()}, outs)


def _operand(family: Family, name: str, value: Any) -> Array:
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "iu":
        return host_values(family, name, value)
    require_unmasked(family, name, value)
    return np.asarray(value) if family.takes_integers(name, name_of(value.dtype)) else value.view(_Integers)
