"""NumPy arrays, numbers and lists."""

import math
import operator
from typing import Any

import numpy as np

from .._core.arrays import CPU, Shape, Spec, dense_strides
from .._core.dtypes import NUMPY, Array, name_of
from .._core.family import Family, family_of
from .adapter import Allocator
from .buffer import Buffer
from .eager import Eager
from .foreign import run_mixed
from .host_values import host_values, require_unmasked
from .registry import Arrays, adapter_module, framework_of


def span_elements(shape: Shape, strides: Shape) -> int:
    """How many elements of memory an array with these strides needs. No stride may be negative."""
    return math.prod(shape) and 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


class _IntegersAsFloats(np.ndarray[Any, Any]):
    """A view of integers that the checks take for float64. The portable code converts them block by block."""


def _dtype(array: Array) -> Any:
    return NUMPY["float64"] if type(array) is _IntegersAsFloats else array.dtype


def _empty(shape: Shape, strides: Shape, dtype: Any) -> Array:
    if strides == dense_strides(shape):
        return np.empty(shape, dtype)
    memory = np.empty(span_elements(shape, strides), dtype)
    return np.ndarray(shape, dtype, memory, strides=[stride * dtype.itemsize for stride in strides])


class NumpyAdapter(Eager):
    framework = "numpy"

    def __init__(self) -> None:
        super().__init__()
        self.address, self.stream = operator.attrgetter("ctypes.data"), lambda device: 0

    def describe(self, array: Array) -> tuple[Any, Any, Any, Any, int]:
        return array.shape, array.strides, _dtype(array), CPU, self.address(array)

    def spec(self, array: Array) -> Spec:
        return Spec(array.shape, name_of(_dtype(array)))  # without the address, which is slow to get

    def allocator(self, device: int) -> Allocator:
        return _empty

    def copy(self, array: Array) -> Array:
        return array.copy()

    def wrap(self, buffer: Buffer) -> Array:
        return buffer.to_numpy()

    def to_numpy(self, array: Array) -> Array:
        return np.asarray(array)


ADAPTER = NumpyAdapter()


def run(call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    are_plain = all(type(array) is np.ndarray for array in arrays.values())
    if are_plain and all(type(out) is np.ndarray and out.flags.writeable for out in outs.values()):
        return _execute(call, arrays, outs)
    if any(framework_of(array) == "jax" and adapter_module("jax").is_traced(array) for array in arrays.values()):
        return adapter_module("jax").run(call, arrays, outs)  # as JAX's own functions do with a NumPy array
    family = family_of(call)
    plain = {n: _operand(family, n, a) if framework_of(a) == "numpy" else a for n, a in arrays.items()}
    return run_mixed(ADAPTER, _execute, call, plain, outs)


def _execute(call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    family = family_of(call)
    return ADAPTER.execute(call, {name: _operand(family, name, array) for name, array in arrays.items()}, outs)


def _operand(family: Family, name: str, value: Any) -> Array:
    """`host_values`, without converting an array of integers as a whole."""
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "iu":
        return host_values(family, name, value)
    require_unmasked(family, name, value)
    return np.asarray(value) if family.takes_integers(name, name_of(value.dtype)) else value.view(_IntegersAsFloats)
