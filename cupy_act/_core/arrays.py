"""Descriptions of arrays that belong to no framework."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .dtypes import ITEMSIZE

Shape = tuple[int, ...]

CPU = -1  # a device is CPU, or the number of a GPU
VECTOR_BYTES = 16


class Spec(NamedTuple):
    """An array as the checks see it. Under a tracer its sizes may be symbolic."""

    shape: Shape
    dtype: str
    strides: Shape | None = None  # in elements; given for a result that is not row-major, and for x, to keep its order


Specs = Mapping[str, Spec]


class View(NamedTuple):
    """An array, or part of one, as a plan sees it: the layout in memory, but not the address."""

    name: str  # of the array, whose address is known at the launch
    shape: Shape
    dtype: str
    strides: Shape  # in bytes
    misalignment: int = 0  # the array's address modulo VECTOR_BYTES
    offset: int = 0  # bytes from that address

    @classmethod
    def of(cls, name: str, spec: Spec, offset: int = 0) -> "View":
        """The view of an array that will be allocated for `spec`, and so is aligned."""
        strides = spec.strides or dense_strides(spec.shape)
        return cls(name, spec.shape, spec.dtype, tuple(s * ITEMSIZE[spec.dtype] for s in strides), 0, offset)

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    def reshaped(self, shape: Shape, strides: Shape) -> "View":
        return View(self.name, shape, self.dtype, strides, self.misalignment, self.offset)

    def with_columns(self) -> "View":
        """The same memory with a last axis. If that has one column, it counts as dense whatever its stride was."""
        if self.shape and self.shape[-1] > 1:
            return self
        return self.reshaped(self.shape or (1,), (*self.strides[:-1], self.itemsize))

    def from_column(self, column: int) -> "View":
        """The view moved to start at this column. Its shape stays as it is."""
        return self._replace(offset=self.offset + column * self.strides[-1])


Views = Mapping[str, View]


# Comparing symbolic sizes gives a framework's own type of bool. Its bridge registers here how `surely` reads one.
SYMBOLIC_CONDITIONS: dict[type, Callable[[Any], bool]] = {}


def surely(condition: Any) -> bool:
    """Whether a comparison of sizes, which may be symbolic, is known to hold.

    It is False where the answer depends on data that a tracer does not have. The call is checked again when it runs.
    """
    return SYMBOLIC_CONDITIONS.get(type(condition), bool)(condition)


def differ(a: Shape, b: Shape) -> bool:
    """Whether two shapes are known to differ."""
    return len(a) != len(b) or any(surely(m != n) for m, n in zip(a, b, strict=True))


def dense_strides(shape: Shape, itemsize: int = 1) -> Shape:
    """Row-major strides: in elements, or in bytes if `itemsize` is given."""
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= 1 if surely(size == 0) else size
    return tuple(reversed(strides))


def memory_order(shape: Shape, strides: Shape) -> Shape:
    """The axes, from the longest stride to the shortest.

    The stride of an axis of size 1, or of a broadcast one, says nothing. Such an axis stays behind the axis before it.
    """
    order: list[int] = []
    position = 0
    for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        if not (surely(size <= 1) or surely(stride == 0)):
            placed = {i: abs(strides[other]) for i, other in enumerate(order) if not surely(shape[other] <= 1)}
            shorter = [i for i, step in placed.items() if surely(step > 0) and surely(step < abs(stride))]
            position = min(shorter, default=len(order))
        order.insert(position, axis)
        position += 1
    return tuple(order)


def strides_in_order(shape: Shape, order: Shape) -> Shape:
    """The strides, in elements, of a dense array whose axes lie in memory in this order."""
    dense = dense_strides(tuple([shape[axis] for axis in order]))
    return tuple([dense[order.index(axis)] for axis in range(len(shape))])


def device_name(device: int) -> str:
    return "cpu" if device == CPU else f"cuda:{device}"


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def next_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
