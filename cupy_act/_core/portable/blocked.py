"""A call on the CPU, in blocks: temporaries stay small and in the cache, and padding rows cost no arithmetic."""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ..arrays import Spec, Specs
from ..dtypes import name_of
from .grid import Arrays, Block, Body, Frame, Frames, Grid, Work
from .namespace import Namespace

_ALL = slice(None)
_ADJACENT_ROWS = 256  # the most rows that a block reserves, so that it reads runs of a transposed array


def _adjacent_row_axis(grid: Grid, arrays: Iterable[Any]) -> int | None:
    """If an array that fills the grid is transposed: the axis of rows along which its elements are adjacent.

    The axis is counted from the end, and the first such array decides. It is None if blocks may not cut that axis.
    """
    for array in arrays:
        if array.shape == grid.shape:
            strides = array.stride() if hasattr(array, "stride") else array.strides
            axes = [axis for axis in range(-len(strides), 0) if strides[axis] and grid.shape[axis] > 1]
            if axes and (axis := min(axes, key=lambda axis: abs(strides[axis]))) < -grid.columns:
                return None if axis in grid.whole else axis
    return None


def _cuts(grid: Grid, elements: int, arrays: Iterable[Any]) -> list[list[slice]]:
    """For each axis, the spans that cut the grid into blocks of about `elements`.

    The last axes are cut least, but a block also gets whole cache lines of a transposed array.
    """
    if math.prod([size or 1 for size in grid.shape]) <= elements:
        return [[slice(0, size)] for size in grid.shape]
    rank, steps = len(grid.shape), [max(size, 1) for size in grid.shape]
    room = elements // math.prod([steps[axis] for axis in grid.whole])
    reserved = min(grid.least_rows, math.prod(steps[: -grid.columns]))
    adjacent = _adjacent_row_axis(grid, arrays)
    run = 1 if adjacent is None else max(min(steps[adjacent], _ADJACENT_ROWS, math.isqrt(room)), 1)
    room //= run
    for axis in range(-1, -rank - 1, -1):
        if axis not in grid.whole:
            room *= run if axis == adjacent else 1
            steps[axis] = max(min(steps[axis], room // reserved if axis >= -grid.columns else room), 1)
            room //= steps[axis]
    return [
        [slice(start, min(start + step, size)) for start in range(0, max(size, 1), step)]
        for size, step in zip(grid.shape, steps, strict=True)
    ]


def _index(grid: Grid, frame: Frame, box: tuple[slice, ...]) -> tuple[slice, ...]:
    """The index of the part of an array that belongs to a box of the grid."""
    if frame.shape == grid.shape and not frame.by_group:
        return box
    first = -grid.columns if frame.by_group else 0
    spans = zip(box[first:], frame.shape[first:], grid.shape[first:], strict=True)
    return (_ALL,) * frame.by_group + tuple([span if own == size else _ALL for span, own, size in spans])


class _CpuBlock(Block):
    """If only some of its rows are live, the body sees just those, along one axis."""

    def __init__(self, xp: Namespace, grid: Grid, box: tuple[slice, ...], inputs: Mapping[str, tuple[Any, Frame]]):
        super().__init__(xp, grid, box, inputs)
        self.live_rows: Any = None  # a mask over the block's rows, or None if all are live
        if self.live is None or xp.surely_all(self.live):
            self.live = None
        else:
            rows = self.shape[: -grid.columns]
            self.live_rows = xp.broadcast_to(self.live, rows + (1,) * grid.columns).reshape(rows)
            self.live_shape = (int(self.live_rows.sum()), *self.shape[len(rows) :])

    def raw(self, name: str) -> Any:
        array, frame = self.inputs[name]
        return array[_index(self.grid, frame, self.box)]

    def __getitem__(self, name: str) -> Any:
        array = super().__getitem__(name)
        # Interleaved parts lie in short runs, which would slow every operation that reads them.
        return self.xp.dense(array) if self.inputs[name][1].parts and self.shape[-2] > 1 else array

    def only_live(self, array: Any) -> Any:
        if self.live_rows is None:
            return array
        columns = tuple(array.shape[-self.grid.columns :])
        if math.prod(array.shape[: -self.grid.columns]) == 1:
            return array.reshape((1, *columns))
        return self.xp.broadcast_to(array, (*self.live_rows.shape, *columns))[self.live_rows]

    def in_every_row(self, terms: Any) -> Any:
        """The inverse of `only_live`, with 0 in the rows that are not live."""
        if self.live_rows is None:
            return terms
        every_row = self.xp.full((*self.live_rows.shape, *terms.shape[1:]), 0, name_of(terms.dtype))
        every_row[self.live_rows] = terms
        return every_row


class _Result:
    """Stores each block's terms in one buffer. A sum over several blocks is kept in float64 until the last of them."""

    def __init__(self, buffer: Any, frame: Frame, is_kept: bool, grid: Grid, cuts: list[list[slice]]) -> None:
        self.buffer, self.frame, self.is_kept, self.dtype = buffer, frame, is_kept, name_of(buffer.dtype)
        shape = (1,) * (len(cuts) - grid.columns) + frame.shape[1:] if frame.by_group else frame.shape
        self.visits = math.prod([len(spans) for spans, size in zip(cuts, shape, strict=True) if size == 1])
        self.is_elementwise = shape == grid.shape and frame.padding is not None
        self.pending: dict[tuple[int | None, ...], tuple[Any, int]] = {}

    def take(self, block: _CpuBlock, terms: Any) -> None:
        """Stores the terms, or adds them to their sum. `terms` is None if no row is live."""
        xp, frame = block.xp, self.frame
        index = _index(block.grid, frame, block.box)
        target = self.buffer[index]
        if self.is_elementwise and block.live_rows is not None:
            self._store_rows(block, target, terms)
            return
        values = None if terms is None else block.reduced(block.in_every_row(terms), frame)
        if self.visits > 1 or frame.by_group:
            key = tuple([span.start for span in index])
            total, visits = self.pending.pop(key) if key in self.pending else (xp.full(target.shape, 0, "float64"), 0)
            if values is not None and 0 not in block.shape:
                total = self._added(block, total, values)
            if visits + 1 < self.visits:
                self.pending[key] = total, visits + 1
                return
            values = total
        if frame.padding is not None and block.live_rows is not None:
            self._store_rows(block, target, None if terms is None or values is None else values[block.live_rows])
        else:
            xp.assign(target, xp.full((), 0, "float32") if values is None else xp.storable(values, self.dtype))

    def _store_rows(self, block: _CpuBlock, target: Any, live_values: Any) -> None:
        xp = block.xp
        if not self.is_kept:
            xp.assign(target, xp.full((), self.frame.padding or 0, "float32"))
        if live_values is not None:
            xp.bits(target)[block.live_rows] = xp.bits(xp.stored(live_values, self.dtype))

    def _added(self, block: _CpuBlock, total: Any, values: Any) -> Any:
        if self.frame.by_group:
            return block.xp.add_rows(total, block.group.reshape(-1), values)
        return (block.xp.maximum if self.frame.takes_largest else block.xp.add)(total, values, out=total)


class InBlocks(Work):
    def __init__(
        self, xp: Namespace, arrays: Arrays, inputs: Specs, results: Specs, outs: Collection[str], kept: Collection[str]
    ) -> None:
        """`arrays` has a buffer for each result too. Those in `outs` are the caller's, and may be inputs as well."""
        buffers = {name: xp.reinterpret(arrays[name], spec.dtype) for name, spec in results.items()}
        super().__init__(xp, arrays | buffers, inputs, results, {name: buffers[name] for name in kept})
        self._outs = outs

    def _map(self, grid: Grid, inputs: Mapping[str, tuple[Any, Frame]], writes: Frames, body: Body) -> None:
        cuts, results, direct = _cuts(grid, self.xp.block_elements, (array for array, _ in inputs.values())), {}, {}
        for name, frame in writes.items():
            for part, buffer in frame.split(name, self.arrays[name]).items():
                results[part] = result = _Result(buffer, frame, name in self.kept, grid, cuts)
                # A caller's buffer may be an input too, which the body may still need for another result.
                is_safe = name not in self._outs or (len(writes) == 1 and not frame.parts)
                if is_safe and result.is_elementwise and result.dtype == grid.math:
                    direct[part] = buffer

        scratch: dict[Any, Any] = {}
        # Columns are the outer loop, so that only one span of their sums is pending at a time.
        for columns in itertools.product(*cuts[-grid.columns :]):
            for rows in itertools.product(*cuts[: -grid.columns]):
                block = _CpuBlock(self.xp, grid, rows + columns, inputs)
                terms = dict.fromkeys(results)
                if block.live_rows is None or block.live_shape[0] > 0:
                    block.scratch = scratch
                    block.into = {name: buffer[block.box] for name, buffer in direct.items() if block.live_rows is None}
                    terms = body(block)
                for name, result in results.items():
                    if name not in block.into or terms[name] is not block.into[name]:
                        result.take(block, terms[name])

    def put(self, name: str, values: Any) -> None:
        self.xp.assign(self.arrays[name], values)

    def add_result(self, name: str, spec: Spec, kept: Any = None) -> None:
        super().add_result(name, spec, kept)
        self.arrays[name] = self.xp.full(spec.shape, 0, spec.dtype) if kept is None else kept
