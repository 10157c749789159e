"""Block-wise access to NumPy arrays of any rank and strides, so that temporaries stay small and in cache."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from .._core.arrays import Shape
from .._core.dtypes import NUMPY, Array, math_dtype, name_of, rounded_once

BLOCK_ELEMENTS = 1 << 16


def spans(begin: int, end: int, step: int) -> Iterator[slice]:
    return (slice(first, min(first + step, end)) for first in range(begin, end, step))


def row_spans(begin: int, end: int, width: int) -> Iterator[slice]:
    return spans(begin, end, max(BLOCK_ELEMENTS // max(width, 1), 1))


class HostRows:
    """An array whose first `rank` axes are addressed by one flat row number."""

    def __init__(self, array: Array, rank: int) -> None:
        self._outer: Shape | None = None
        try:
            self.array = np.reshape(array, (math.prod(array.shape[:rank]), *array.shape[rank:]), copy=False)
        except ValueError:
            self.array, self._outer = array, array.shape[:rank]

    @classmethod
    def per_row(cls, array: Array, rows: int) -> "HostRows":
        """For an array with one value per row, in any shape, or one for all."""
        return cls(array, array.ndim) if array.ndim else cls(np.broadcast_to(array, (rows,)), 1)

    def _index(self, rows: slice | Array) -> tuple[Any, ...]:
        if self._outer is None:
            return (rows,)
        return np.unravel_index(np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows, self._outer)

    def read(self, rows: slice | Array, *columns: slice) -> Array:
        return self.array[*self._index(rows), *columns]

    def view(self, dtype: np.dtype[Any], rows: slice | Array, *columns: slice) -> Array | None:
        """The block itself, to compute into, if it has this dtype and indexing would not copy it."""
        is_view = self._outer is None and isinstance(rows, slice) and self.array.dtype == dtype
        return self.array[rows, *columns] if is_view else None

    def write(self, values: Array, rows: slice | Array, *columns: slice) -> None:
        self.array[*self._index(rows), *columns] = rounded_once(values, self.array.dtype)


class RowBlocks:
    """The arrays of a call that are shaped like x. Iterating gives spans of whole rows."""

    def __init__(self, arrays: Mapping[str, Array], like_x: Iterable[str]) -> None:
        x = arrays["x"]
        self.math, self.width = NUMPY[math_dtype(name_of(x.dtype))], x.shape[-1]
        self._rows = math.prod(x.shape[:-1])
        self._sheets = {name: HostRows(arrays[name], x.ndim - 1) for name in like_x if name in arrays}

    def __iter__(self) -> Iterator[slice]:
        return row_spans(0, self._rows, self.width)

    def read(self, name: str, rows: slice) -> Array:
        return self._sheets[name].read(rows).astype(self.math, copy=False)

    def write(self, results: Mapping[str, Array], rows: slice) -> None:
        """Those that the call has."""
        for name in results.keys() & self._sheets.keys():
            self._sheets[name].write(results[name], rows)


def store(arrays: Mapping[str, Array], name: str, values: Array) -> None:
    """Fills a whole result, if the call has it."""
    if name in arrays:
        arrays[name][...] = rounded_once(values, arrays[name].dtype)
