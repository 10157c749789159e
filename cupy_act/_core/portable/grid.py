"""How a family lays its arrays over one grid, so that they broadcast against each other and can be cut alike.

The grid is the shape that the call iterates over. Its first axes number the rows, and the last ones the columns. A row
is live unless it is padding or masked out, and it may belong to a group, such as an expert.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..arrays import Shape, Spec, Specs, surely
from .namespace import Namespace

Arrays = dict[str, Any]


class Frame(NamedTuple):
    """An array's shape on the grid. A result is summed over the axes that its frame lacks, or where it has size 1."""

    shape: Shape  # aligned with the grid's last axes. Reshaping to it may split the array's axes, but never join them
    parts: tuple[str, ...] = ()  # names the arrays of that shape that are packed in it, such as the gate and the up
    parts_axis: int = -1  # where the parts are stacked, as for `np.stack`
    by_group: bool = False  # the shape is [groups, *columns], and each row has its group's entry
    padding: float | None = None  # a result's value in rows that are not live; None for a sum over the rows
    takes_largest: bool = False  # the result is the largest of its terms, and not their sum

    def split(self, name: str, array: Any) -> Arrays:
        """Views of the array in this frame: one for each part, or else one under its own name."""
        if not self.parts:
            return {name: array.reshape(self.shape)}
        axis = len(self.shape) + 1 + self.parts_axis
        stacked = array.reshape((*self.shape[:axis], len(self.parts), *self.shape[axis:]))
        return {part: stacked[(*[slice(None)] * axis, position)] for position, part in enumerate(self.parts)}


Frames = Mapping[str, Frame]


class Grid(NamedTuple):
    shape: Shape
    math: str  # the dtype of the arithmetic
    columns: int = 1  # how many of the last axes number the columns
    whole: Shape = ()  # the axes, counted from the end, that a block never cuts
    least_rows: int = 1  # a block gets fewer columns if it would otherwise have fewer rows than this
    # Which of a block's rows are live and each one's group, shaped to broadcast against it. Either may be None.
    rows: Callable[["Block"], tuple[Any, Any]] = lambda block: (None, None)


class Block:
    """A box of the grid. `block[name]` is an input's share of it, in the dtype of the arithmetic."""

    def __init__(self, xp: Namespace, grid: Grid, box: tuple[slice, ...], inputs: Mapping[str, tuple[Any, Frame]]):
        self.xp, self.grid, self.math, self.box, self.inputs = xp, grid, grid.math, box, inputs
        self.shape = self.live_shape = tuple([span.stop - span.start for span in box])
        self.into: Arrays = {}  # the buffers of the results that the body may compute in place
        self.scratch: dict[Any, Any] = {}  # temporaries that pass from block to block
        self.live, self.group = grid.rows(self)

    def __contains__(self, name: str) -> bool:
        return name in self.inputs

    def __getitem__(self, name: str) -> Any:
        array, frame = self.raw(name), self.inputs[name][1]
        if frame.by_group:
            table = array if not surely(array.shape[0] == 0) else self.xp.full((1, *array.shape[1:]), 0, self.math)
            array = table[self.group.reshape(-1)].reshape((*self.group.shape[: -self.grid.columns], *table.shape[1:]))
        return self.xp.convert(self.only_live(array), self.math)

    def only_live(self, array: Any) -> Any:
        """A subclass drops or zeroes the rows that are not live."""
        return array

    def raw(self, name: str) -> Any:
        """An input's share of the block in its own dtype, with the rows that are not live."""
        return self.inputs[name][0]

    def positions(self, axis: int) -> Any:
        """The block's indices along one axis of the grid, shaped to broadcast against it."""
        shape = [size if other == axis else 1 for other, size in enumerate(self.shape)]
        return self.xp.count(self.box[axis].start, self.box[axis].stop).reshape(shape)

    def reduced(self, terms: Any, frame: Frame) -> Any:
        """Sums the terms over the axes where the frame has size 1, or takes their largest.

        For a frame by group, the rows are not summed but joined into one axis, and the caller adds each to its group.
        """
        columns, rank = self.grid.columns, len(self.shape)
        shape = (*self.shape[:-columns], *frame.shape[1:]) if frame.by_group else frame.shape
        if axes := tuple(
            [axis for axis in range(rank) if surely(shape[axis] == 1) and not surely(terms.shape[axis] == 1)]
        ):
            terms = (self.xp.largest if frame.takes_largest else self.xp.total)(terms, axes)
        return terms.reshape((self.group.reshape(-1).shape[0], *terms.shape[-columns:])) if frame.by_group else terms


Body = Callable[[Block], Arrays]


class Work(ABC):
    """One call in progress. `arrays` has its inputs, and each result once that is done."""

    def __init__(self, xp: Namespace, arrays: Arrays, inputs: Specs, results: Specs, kept: Arrays) -> None:
        """`kept` has the old values of the results whose padding rows stay as they are."""
        self.xp, self.arrays, self.inputs, self.results = xp, dict(arrays), inputs, dict(results)
        self.kept = {name: xp.reinterpret(array, results[name].dtype) for name, array in kept.items()}

    def map(self, grid: Grid, reads: Frames, writes: Frames, body: Body) -> None:
        """Calls `body` on each block of the grid, and makes the results in `writes` from the terms that it gives.

        `reads` has the inputs that a block offers. Frames of arrays that the call lacks are ignored.
        """
        aligned = functools.partial(_aligned, len(grid.shape))
        inputs = {
            part: (view, frame)
            for name, frame in aligned(reads, self.arrays).items()
            for part, view in frame.split(name, self.arrays[name]).items()
        }
        if writes := aligned(writes, self.results):
            self._map(grid, inputs, writes, body)

    @abstractmethod
    def _map(self, grid: Grid, inputs: Mapping[str, tuple[Any, Frame]], writes: Frames, body: Body) -> None: ...

    @abstractmethod
    def put(self, name: str, values: Any) -> None:
        """Makes a result at once, from values of its shape and dtype."""

    def update(self, name: str, original: Any, index: Any, rows: Any, wanted: Any) -> None:
        """Makes a result that is `original` with each wanted one of `rows` put at its index.

        If the result has a kept buffer, that is changed in place of a copy of `original`.
        """
        if name not in self.kept:
            self.put(name, self.xp.copy(original))
        table = self.kept[name] if name in self.kept else self.arrays[name]
        is_empty = surely(table.shape[0] == 0) or surely(rows.shape[0] == 0)
        self.arrays[name] = table if is_empty else self.xp.put_rows(table, index, rows, wanted)

    def add_result(self, name: str, spec: Spec, kept: Any = None) -> None:
        """Declares an intermediate result, which `map` can then write and read. `kept` has its old values."""
        self.results[name] = spec
        if kept is not None:
            self.kept[name] = kept


def _aligned(rank: int, frames: Frames, present: Mapping[str, Any]) -> dict[str, Frame]:
    """The frames of the arrays that are present, with leading axes of size 1 up to the grid's rank."""
    return {
        name: frame
        if frame.by_group or len(frame.shape) == rank
        else Frame((1,) * (rank - len(frame.shape)) + frame.shape, *frame[1:])
        for name, frame in frames.items()
        if name in present
    }
