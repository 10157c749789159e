"""An activation's portable code. Its grid is [*rows, runs, run], on which every layout's gates and ups are views."""

import functools
import math
from collections.abc import Callable
from typing import Any

from ..._core.arrays import Shape, Spec, Specs, surely
from ..._core.dtypes import FLOATS, math_dtype
from ..._core.expressions.evaluate import evaluate
from ..._core.portable import Arrays, Block, Frame, Grid, Work
from .chain import chain
from .formula import SAVED_DTYPE, Formula

_GROUPS_PER_ROW = 32  # a block has fewer columns where there are more groups, which bounds their pending sums


class Layout:
    def __init__(self, formula: Formula, inputs: Specs) -> None:
        self.formula, self.inputs, x = formula, inputs, inputs["x"]
        self.outer, self.is_packed = x.shape[:-1], formula.gated and "up" not in inputs
        self.width = (x.shape[-1] // 2 if self.is_packed else x.shape[-1]) if x.shape else 1
        self.columns = (self.width // formula.interleave, formula.interleave) if formula.interleave else (1, self.width)
        self.like_y = Frame((*self.outer, *self.columns), padding=0)
        self.reads = self._frames("")
        if "row_counts" in inputs:
            self.reads["row_counts"] = Frame((*self.outer[:-1], 1, 1, 1))
        self.writes = {"y": self.like_y, **self._frames("d" if formula.is_gradient else "saved_")}
        self.has_tables = any(frame.by_group for frame in self.reads.values())
        math = math_dtype(x.dtype if x.dtype in FLOATS else formula.x_dtype or inputs["dy"].dtype)
        self._grid = Grid(self.like_y.shape, math, columns=2)

    @staticmethod
    def of(formula: Formula, work: Work) -> "Layout":
        # Under the whole-array driver, sizes may be symbolic, and cannot be a cache's key.
        return _known_layout(formula, *work.inputs.items()) if work.xp.in_blocks else Layout(formula, work.inputs)

    def grid(self, work: Work) -> Grid:
        if Formula.integer_inputs.isdisjoint(self.inputs):
            return self._grid
        groups = self.inputs["group_sizes"].shape[0] if self.has_tables and work.xp.in_blocks else 0
        return self._grid._replace(least_rows=1 + groups // _GROUPS_PER_ROW, rows=self._rows(work))

    def _frames(self, prefix: str) -> dict[str, Frame]:
        """The frames of the inputs, under their names with `prefix` before them: results such as dx have the same."""
        frames, inputs = {}, self.inputs
        for name, (shape, _, _) in inputs.items():
            if name in ("x", "up", "dy"):
                frame = self.like_y
            elif name in ("row_scale", "row_mask"):
                frame = Frame((*self.outer, 1, 1), padding=0) if shape or not self.outer else Frame(())
            elif name in ("bias", "up_bias"):
                frame = self._shared(shape, self.columns)
            elif name in self.formula.parameter_inputs:
                frame = self._shared(shape, (1, 1) if not shape or surely(shape[-1] == 1) else self.columns)
            else:
                continue
            if self.is_packed and name in ("x", "bias"):
                parts = prefix + name, prefix + ("up" if name == "x" else "up_bias")
                frame = frame._replace(parts=parts if self.formula.gate_first else parts[::-1], parts_axis=-2)
            frames[prefix + name] = frame
        return frames

    def _shared(self, shape: Shape, columns: Shape) -> Frame:
        """The frame of an array that all rows share, or all rows of an expert."""
        if len(shape) < 2:
            return Frame(columns)
        return (
            Frame((shape[0], *columns), by_group=True)
            if "group_sizes" in self.inputs
            else Frame((shape[0], 1, *columns))
        )

    def _rows(self, work: Work) -> Callable[[Block], tuple[Any, Any]]:
        xp, outer, sizes = work.xp, self.outer, work.arrays.get("group_sizes")
        if sizes is not None:
            count = math.prod(outer)
            ends = xp.concatenate([xp.count(0, 1), xp.cumsum(xp.counts(sizes, count), 0)])
            ends = xp.running_max(xp.where(ends < 0, count, ends))  # a sum that overflowed is past the last row

        def rows(block: Block) -> tuple[Any, Any]:
            tests, group = [], None
            if "row_mask" in block:
                tests.append(xp.convert(block.raw("row_mask"), "bool"))
            if "row_counts" in block:
                tests.append(block.positions(len(outer) - 1) < block.raw("row_counts"))
            if sizes is not None:
                row = xp.count(0, 1).reshape((1, 1))
                for axis, size in enumerate(outer):
                    row = row * size + block.positions(axis)
                tests.append(row < ends[-1])
                group = xp.searchsorted(ends[1:-1], row, side="right") if self.has_tables else None
            return (tests[0] & tests[-1] if tests else None), group

        return rows

    def evaluate(self, wanted: tuple[str, ...], block: Block) -> Arrays:
        return evaluate(block, chain, self.formula, tuple(block.inputs), wanted)


@functools.lru_cache(maxsize=256)
def _known_layout(formula: Formula, *inputs: tuple[str, Spec]) -> Layout:
    return Layout(formula, dict(inputs))


def activation(formula: Formula, work: Work) -> None:
    layout = Layout.of(formula, work)
    if work.inputs["x"].dtype not in FLOATS:
        work.arrays |= {n: work.xp.reinterpret(work.arrays[n], SAVED_DTYPE) for n in ("x", "up") if n in work.inputs}
    results = [name for name in work.results if name in layout.writes]  # a call that quantises has others too
    wanted = tuple([part for name in results for part in layout.writes[name].parts or [name]])
    work.map(layout.grid(work), layout.reads, layout.writes, functools.partial(layout.evaluate, wanted))
