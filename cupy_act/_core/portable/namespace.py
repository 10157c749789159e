"""The array operations of portable code. This class has NumPy's, and another framework overrides what differs.

The array API standard would not do: it has no `out=`, no erfc, and no way to read a float's bits or add into rows.
"""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from ..arrays import Shape, surely
from ..dtypes import FLOAT8, ITEMSIZE, NUMPY, name_of

_NAMES = {"sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negative"}
_NAMES |= {"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "eq": "equal", "ne": "not_equal"}
_NAMES |= {"and": "logical_and", "or": "logical_or", "not": "logical_not"}
_FEW_RUNS = 8  # of equal indices, up to which `add_rows` sums each run by itself


class Namespace:
    """A name that is not defined here, such as `where` or `stack`, is the library's own. Dtypes go by their names."""

    library: Any = np
    style = "numpy"  # picks the rules in expressions/lowering.py
    in_blocks = True  # `InBlocks` runs the code, so values can be looked at and primitives take `out=`
    block_elements = 1 << 17

    def __getattr__(self, name: str) -> Any:
        return getattr(self.library, name)

    def primitive(self, kind: str) -> Callable[..., Any]:
        """The function that computes one kind of node of a lowered expression."""
        if kind in ("erf", "erfc"):
            import scipy.special  # slow to import, and few functions need it

            return getattr(scipy.special, kind)
        return _NUMPY_PRIMITIVES.get(kind) or self.by_common_name(kind)

    def by_common_name(self, kind: str) -> Callable[..., Any]:
        """The library's function for this kind of node, by the name that it has in NumPy."""
        return getattr(self.library, _NAMES.get(kind, kind))

    def full(self, shape: Shape, value: float, dtype: str) -> Any:
        return self.library.full(shape, value, NUMPY[dtype]) if shape else self.library.array(value, NUMPY[dtype])

    def count(self, start: int, stop: int) -> Any:
        """`arange`, in the dtype that the framework indexes with."""
        return self.library.arange(start, stop)

    def counts(self, array: Any, most: int) -> Any:
        """Integers of any dtype, converted to that of `count` and clipped to between 0 and `most`."""
        return np.clip(array.astype(np.int64), 0, most)

    def quotient(self, a: Any, b: Any) -> Any:
        """a / b, correctly rounded. A compiler must not turn it into a product with the reciprocal."""
        return a / b

    def convert(self, array: Any, dtype: str) -> Any:
        return array.astype(NUMPY[dtype], copy=False)

    def dense(self, array: Any) -> Any:
        """The array in row-major memory, if the framework's arrays have strides."""
        return np.ascontiguousarray(array)

    def reinterpret(self, array: Any, dtype: str) -> Any:
        """The same bits, as another dtype of the same size."""
        return array.view(NUMPY[dtype])

    def total(self, array: Any, axes: Shape) -> Any:
        """The sum over these axes, which stay with size 1. Its dtype may be wider than the array's."""
        return array.sum(axes, np.float64, keepdims=True)

    def running_max(self, vector: Any) -> Any:
        return np.maximum.accumulate(vector)

    def add_rows(self, table: Any, index: Any, rows: Any) -> Any:
        """`table`, maybe changed in place, with each row added at its index. The indices never fall."""
        firsts = np.flatnonzero(np.diff(index, prepend=-1))
        if len(firsts) > _FEW_RUNS:
            table[index[firsts]] += np.add.reduceat(rows, firsts, dtype=table.dtype)
        else:  # the usual block, for which `reduceat` is several times slower
            for first, run in zip(firsts, np.split(rows, firsts[1:]), strict=True):
                table[index[first]] += run.sum(0, table.dtype)
        return table

    def put_rows(self, table: Any, index: Any, rows: Any, wanted: Any) -> Any:
        """`table`, changed in place if arrays can be, with each wanted row at its index. All indices are in range."""
        table[index[wanted]] = rows[wanted]
        return table

    def assign(self, buffer: Any, values: Any) -> None:
        """Writes the values into the buffer, converted to its dtype."""
        buffer[...] = values

    # The same in every framework.

    def surely_all(self, conditions: Any) -> bool:
        """Whether all hold, so that a block can skip work. False where values cannot be looked at, as in a trace."""
        return self.in_blocks and bool(conditions.all())

    def largest(self, magnitudes: Any, axes: Shape) -> Any:
        """The maximum over these axes, which stay with size 1. It is 0 where there are no values."""
        if any(surely(size == 0) for size in magnitudes.shape):
            return self.convert(self.total(magnitudes, axes), name_of(magnitudes.dtype))
        return self.amax(magnitudes, axis=axes, keepdims=True)

    def bits(self, array: Any) -> Any:
        """The array's bits, as signed integers of the same size."""
        return self.reinterpret(array, f"int{8 * ITEMSIZE[name_of(array.dtype)]}")

    def storable(self, values: Any, dtype: str) -> Any:
        """`values`, such that converting them to `dtype` rounds only once, and saturates if that is FP8."""
        if dtype in FLOAT8:
            largest = float(ml_dtypes.finfo(NUMPY[dtype]).max)
            values = self.clip(values, -largest, largest)
        if name_of(values.dtype) != "float64" or ITEMSIZE[dtype] > 2 or self.style == "differentiated":
            return values
        # Frameworks convert through float32. Rounding to odd there keeps what the second rounding needs to know.
        nearest = self.convert(values, "float32")
        is_exact = (self.convert(nearest, "float64") == values) | (values != values)
        towards_zero = self.bits(nearest) - self.convert(abs(nearest) > abs(values), "int32")
        return self.where(is_exact, nearest, self.reinterpret(towards_zero | 1, "float32"))

    def stored(self, values: Any, dtype: str) -> Any:
        """The values in `dtype`, rounded once, and saturated if that is FP8."""
        return self.convert(self.storable(values, dtype), dtype)


def _keep(condition: Any, values: Any, out: Any = None) -> Any:
    """where(condition, values, 0), on the bits: `np.where` branches, and takes ten times as long on random data."""
    integers = f"i{values.itemsize}"
    kept = np.multiply(values.view(integers), condition, out=None if out is None else out.view(integers))
    return kept.view(values.dtype) if out is None else out


_NUMPY_PRIMITIVES: dict[str, Callable[..., Any]] = {
    "keep": _keep,
    "clip": lambda values, low, high, out=None: values.clip(low, high, out=out),
}
NUMPY_NAMESPACE = Namespace()
