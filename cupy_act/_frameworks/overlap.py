"""Which of the caller's arrays share memory with the ones that will be written."""

from collections.abc import Sequence

import numpy as np

from .._core.arrays import CPU, View
from .._core.dtypes import Array
from .._core.family import Family
from .buffer import Buffer

_SEARCH_STEPS = 10_000
_REMEMBERED_DISTANCES = 64
_ANY_ADDRESS = 1 << 62


class Overlaps:
    """Finds the arrays of a call that overlap its buffers, for one layout of those arrays.

    Whether two overlap then depends only on the distance between their addresses, which a warm call compares with two
    bounds. The exact search runs only for arrays whose bytes interleave, such as the halves of one buffer. The
    distances at which it finds no overlap are remembered.
    """

    def __init__(self, family: Family, views: Sequence[View], input_count: int) -> None:
        """`views` has the inputs, then the buffers. Raises for a buffer that overlaps itself."""
        self._family, self._views, self._input_count = family, views, input_count
        # Two arrays' positions, the bounds between which their distance may mean an overlap, and harmless distances.
        self._pairs: list[tuple[int, int, int, int, set[int]]] = []
        spans = [_buffer_at(view, 0).span() for view in views]
        for second, out in enumerate(views[input_count:], input_count):
            if _overlaps_itself(out):
                label = family.out_label(out.name)
                raise ValueError(f"{family.name}: {label} must not overlap itself, got strides {out.strides} (bytes)")
            low, high = spans[second]
            for first, view in enumerate(views[:second]):
                if 0 not in view.shape + out.shape:
                    harmless = {0} if first < input_count and self._works_in_place(view, out) else set()
                    self._pairs.append((first, second, low - spans[first][1], high - spans[first][0], harmless))

    def _works_in_place(self, view: View, out: View) -> bool:
        """Whether the kernel may write `out` over `view`, if both start at one address."""
        return (
            (view.shape, view.itemsize) == (out.shape, out.itemsize)
            and all(size == 1 or s == t for size, s, t in zip(view.shape, view.strides, out.strides, strict=True))
            and any({view.name, out.name} <= group for group in self._family.in_place)
        )

    def spoiled_inputs(self, addresses: Sequence[int]) -> list[str]:
        """The inputs that must be copied before the buffers are written. Raises if two buffers overlap."""
        spoiled = []
        for first, second, low, high, harmless in self._pairs:
            distance = addresses[first] - addresses[second]
            if low < distance < high and distance not in harmless:
                view, out = self._views[first], self._views[second]
                if not _share_memory(_numpy_view(view, distance), _numpy_view(out, 0)):
                    if len(harmless) < _REMEMBERED_DISTANCES:
                        harmless.add(distance)
                elif first < self._input_count:
                    spoiled.append(view.name)
                else:
                    labels = " and ".join(map(self._family.out_label, (view.name, out.name)))
                    raise ValueError(f"{self._family.name}: {labels} must not overlap")
        return spoiled


def _buffer_at(view: View, address: int) -> Buffer:
    return Buffer(view.shape, view.strides, view.dtype, CPU, address)


def _numpy_view(view: View, offset: int) -> Array:
    """An array at a made-up address. NumPy finds an overlap from addresses and strides, and reads nothing."""
    return _buffer_at(view, _ANY_ADDRESS + offset).to_numpy()


def _share_memory(a: Array, b: Array) -> bool:
    try:
        return np.shares_memory(a, b, _SEARCH_STEPS)  # type: ignore[arg-type,call-overload,unused-ignore]
    except np.exceptions.TooHardError:
        return True


def _overlaps_itself(view: View) -> bool:
    reach = view.itemsize  # the bytes that the axes so far span. If each stride steps past that, there is no overlap
    for stride, size in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if size > 1 and stride < reach:
            break
        reach += stride * (size - 1)
    else:
        return False
    array = _numpy_view(view, 0)
    while array.ndim and array.size:
        if _share_memory(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False
