"""An FP8 format: which values share a scale, and how the scales are laid out."""

import dataclasses

from ..._core.arrays import Shape, Spec, ceil_div, dense_strides, round_up
from ..._core.family import Family, Labels


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scaling(Family):
    code: str  # the data's dtype
    block: int | str
    pow2: bool = False
    amax_floor: float = 1e-10
    scale_layout: str = "row_major"
    exponents: bool = False  # MXFP8's scales

    @property
    def is_per_row(self) -> bool:
        """Whether the scales have the data's outer axes."""
        return self.block != "tensor" and self.scale_layout != "swizzled"

    def blocks(self, width: int) -> int:
        return ceil_div(width, self.block) if isinstance(self.block, int) else 1

    def scale_spec(self, data: Shape) -> Spec:
        dtype = "uint8" if self.exponents else "float32"
        if self.block == "tensor":
            return Spec((), dtype)
        outer, blocks = data[:-1], self.blocks(data[-1] if data else 1)
        if self.scale_layout == "row_major":
            return Spec((*outer, blocks), dtype)
        if len(data) < 2 or (self.scale_layout == "swizzled" and len(data) > 2):
            rank = "rank 2" if self.scale_layout == "swizzled" else "at least rank 2"
            raise ValueError(f"{self.name}: scale_layout {self.scale_layout!r} needs an x of {rank}, got {len(data)}")
        if self.scale_layout == "swizzled":
            return Spec((round_up(outer[0], 128) * round_up(blocks, 4),), dtype)
        *slabs, column, row = dense_strides((*outer[:-1], blocks, round_up(outer[-1], 4)))
        return Spec((*outer, blocks), dtype, (*slabs, row, column))

    def scale_labels(self, rows: Labels) -> Labels:
        if self.is_per_row:
            return (*rows, None)
        return () if self.block == "tensor" else (None,)

    def unsplittable(self, rows: Labels) -> frozenset[str]:
        """A cut through the columns could move the edges of blocks, and one through the rows could part a scale."""
        return frozenset(filter(None, ("w", *(() if self.is_per_row else rows))))
