"""Descriptions of arrays that belong to no framework."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .dtypes import ITEMSIZE

Shape = tuple[int, ...]

CPU = -1  # a device is CPU, or the number of a GPU
VECTOR_BYTES = 16


class Spec(NamedTuple):
    """What the checks see. Sizes may be symbolic."""

    shape: Shape
    dtype: str
    strides: Shape | None = None  # in elements: of a result that is not row-major, and of x under order="K"


Specs = Mapping[str, Spec]


class View(NamedTuple):
    """What a plan sees: an array, or part of one, without its address."""

    name: str  # of the array, whose address is known at the launch
    shape: Shape
    dtype: str
    strides: Shape  # in bytes
    misalignment: int = 0  # the array's address modulo VECTOR_BYTES
    offset: int = 0  # bytes from that address

    @classmethod
    def of(cls, name: str, spec: Spec, offset: int = 0) -> "View":
        """A newly allocated array."""
        strides = spec.strides or dense_strides(spec.shape)
        return cls(name, spec.shape, spec.dtype, tuple(s * ITEMSIZE[spec.dtype] for s in strides), 0, offset)

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    def reshaped(self, shape: Shape, strides: Shape) -> "View":
        return View(self.name, shape, self.dtype, strides, self.misalignment, self.offset)

    def with_columns(self) -> "View":
        """With at least one axis. A single column's stride means nothing, and must not count as strided."""
        if self.shape and self.shape[-1] > 1:
            return self
        return self.reshaped(self.shape or (1,), (*self.strides[:-1], self.itemsize))

    def from_column(self, column: int) -> "View":
        return self._replace(offset=self.offset + column * self.strides[-1])


Views = Mapping[str, View]


# For each framework's type of a comparison of symbolic sizes: whether it is known to hold.
SYMBOLIC_CONDITIONS: dict[type, Callable[[Any], bool]] = {}


def surely(condition: Any) -> bool:
    """False where it depends on data that a tracer does not have. The call is checked again when it runs."""
    return SYMBOLIC_CONDITIONS.get(type(condition), bool)(condition)


def differ(a: Shape, b: Shape) -> bool:
    return len(a) != len(b) or any(surely(m != n) for m, n in zip(a, b, strict=True))


def dense_strides(shape: Shape, itemsize: int = 1) -> Shape:
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= 1 if surely(size == 0) else size
    return tuple(reversed(strides))


def memory_order(shape: Shape, strides: Shape) -> Shape:
    """The axes, from the longest stride to the shortest. One whose stride says nothing follows the axis before it."""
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
