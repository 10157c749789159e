"""A call as one block, by operations that change nothing and never look at a value."""

from collections.abc import Mapping
from typing import Any

from ..arrays import surely
from ..dtypes import name_of
from .grid import Block, Body, Frame, Frames, Grid, Work


class _WholeBlock(Block):
    def only_live(self, array: Any) -> Any:
        """Zeroes the padding rows if the code will be differentiated.

        A NaN there would reach the gradients of what all rows share, such as a bias, as 0 times NaN.
        """
        if self.live is None or self.xp.style != "differentiated":
            return array
        return self.xp.where(self.live, array, self.xp.full((), 0, name_of(array.dtype)))


class Whole(Work):
    def map(self, grid: Grid, reads: Frames, writes: Frames, body: Body) -> None:
        # Converted before they are split: XLA on the CPU would copy each 16-bit part to memory.
        packed = [name for name, frame in reads.items() if frame.parts and name in self.arrays]
        self.arrays |= {name: self.xp.convert(self.arrays[name], grid.math) for name in packed}
        super().map(grid, reads, writes, body)

    def _map(self, grid: Grid, inputs: Mapping[str, tuple[Any, Frame]], writes: Frames, body: Body) -> None:
        xp = self.xp
        block = _WholeBlock(xp, grid, tuple([slice(0, size) for size in grid.shape]), inputs)
        terms = body(block)
        for name, frame in writes.items():
            spec, old = self.results[name], frame.split(name, self.kept[name]) if name in self.kept else {}
            parts = [xp.stored(self._reduced(block, terms[part], frame), spec.dtype) for part in frame.parts or [name]]
            if old and block.live is not None and frame.padding is not None:
                pairs = zip(parts, old.values(), strict=True)
                parts = [xp.reinterpret(xp.where(block.live, *map(xp.bits, pair)), spec.dtype) for pair in pairs]
            self.arrays[name] = (xp.stack(parts, frame.parts_axis) if frame.parts else parts[0]).reshape(spec.shape)

    def _reduced(self, block: Block, terms: Any, frame: Frame) -> Any:
        xp, dtype = self.xp, name_of(terms.dtype)
        if block.live is not None:
            terms = xp.where(block.live, terms, xp.full((), frame.padding or 0, dtype))
        values = block.reduced(terms, frame)
        if not frame.by_group:
            return values
        table = xp.full(frame.shape, 0, dtype)
        return table if surely(frame.shape[0] == 0) else xp.add_rows(table, block.group.reshape(-1), values)

    def put(self, name: str, values: Any) -> None:
        self.arrays[name] = values
