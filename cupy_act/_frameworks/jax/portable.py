"""A call in XLA's own operations: what runs on every platform but CUDA, and what JAX itself differentiates."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ..._core.arrays import Shape, Specs
from ..._core.dtypes import FLOAT8, NUMPY
from ..._core.family import Family
from ..._core.portable import Namespace, Whole
from ..registry import Arrays

_NOT_IN_NUMPY: dict[str, Callable[..., Any]] = {"sigmoid": jax.lax.logistic, "erf": jax.lax.erf, "erfc": jax.lax.erfc}


class JaxNamespace(Namespace):
    library = jnp
    in_blocks = False

    def __init__(self, style: str) -> None:
        self.style = style

    def primitive(self, kind: str) -> Callable[..., Any]:
        return _NOT_IN_NUMPY.get(kind) or self.by_common_name(kind)

    def count(self, start: int, stop: int) -> Any:
        return jax.lax.iota(int, stop - start) + start

    def counts(self, array: Any, most: int) -> Any:
        return jnp.clip(array.astype(int), 0, most)

    def quotient(self, a: Any, b: Any) -> Any:
        """Behind a barrier: XLA rewrites a / b if it sees that b is a constant or a broadcast, or a a quotient."""
        return jnp.divide(*jax.lax.optimization_barrier(jnp.broadcast_arrays(a, b)))

    def convert(self, array: Any, dtype: str) -> Any:
        converted = array.astype(NUMPY[dtype])
        # XLA may skip a rounding whose result is widened again, but codes must be the same for whoever reads them.
        return jax.lax.optimization_barrier(converted) if dtype in FLOAT8 else converted

    def dense(self, array: Any) -> Any:
        return array

    def reinterpret(self, array: Any, dtype: str) -> Any:
        return array if array.dtype == NUMPY[dtype] else jax.lax.bitcast_convert_type(array, NUMPY[dtype])

    def total(self, array: Any, axes: Shape) -> Any:
        """Drops the axes of size 1 first: with them, XLA's sums on the CPU can take fifteen times as long."""
        long = [axis for axis, size in enumerate(array.shape) if size != 1]
        sums = array.reshape([array.shape[axis] for axis in long]).sum(
            [long.index(axis) for axis in axes if axis in long]
        )
        return sums.reshape([1 if axis in axes else size for axis, size in enumerate(array.shape)])

    def running_max(self, vector: Any) -> Any:
        return jax.lax.cummax(vector)

    def searchsorted(self, ends: Any, values: Any, side: str) -> Any:
        if jax.export.is_symbolic_dim(ends.shape[0]):  # a binary search must know its number of steps
            return {"left": jnp.less, "right": jnp.less_equal}[side](ends, values[..., None]).sum(-1)
        return jnp.searchsorted(ends, values, side)

    def add_rows(self, table: Any, index: Any, rows: Any) -> Any:
        return table.at[index].add(rows, indices_are_sorted=True)

    def put_rows(self, table: Any, index: Any, rows: Any, wanted: Any) -> Any:
        return table.at[jnp.where(wanted, index, table.shape[0])].set(rows, mode="drop")


def computed(family: Family, arrays: Arrays, inputs: Specs, results: Specs, style: str) -> Arrays:
    """The results of the family's portable code. `style` is "whole", or "differentiated" for JAX to differentiate."""
    # The caller may have turned these off for code of their own.
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        work = Whole(JaxNamespace(style), arrays, inputs, results, {})
        family.compute(work)
    return {name: work.arrays[name] for name in results}
