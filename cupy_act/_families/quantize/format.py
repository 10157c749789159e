"""One description of any FP8 or FP4 format, and the arrays that hold a result in it."""

from typing import NamedTuple, TypeVar

from ..._core.arrays import Shape, Spec, ceil_div, dense_strides, round_up, surely
from ..._core.dtypes import E8M0
from ..._core.family import Labels

T = TypeVar("T")

E4M3, E2M1 = "float8_e4m3fn", "float4_e2m1fn"
SIDE = 128  # of a square of values that share a scale
TRANSPOSED = "transposed."  # before the names of the arrays that hold a result's transpose


class Format(NamedTuple):
    """An FP8 or FP4 format. Call texts store it as a list, so the order of its fields must never change."""

    element: str
    block: int | str  # columns that share a scale, or "square", "row" or "tensor"
    scale_type: str = "float32"  # or E8M0; or E4M3, as in NVFP4, which also has a float32 scale for the tensor
    layout: str = "row_major"
    rounding: str = "none"  # of a scale to a power of two: "up" or "down"
    amax_floor: float = 0.0

    @property
    def is_fp4(self) -> bool:
        return self.element == E2M1

    @property
    def data_dtype(self) -> str:
        return "uint8" if self.is_fp4 else self.element

    @property
    def columns(self) -> int:
        """The columns that share a scale in a block or a square; otherwise 0."""
        return self.block if isinstance(self.block, int) else SIDE * (self.block == "square")

    @property
    def has_tensor_scale(self) -> bool:
        return self.block == "tensor" or self.scale_type == E4M3

    @property
    def takes_given_scale(self) -> bool:
        return self.has_tensor_scale and self.rounding == "none"

    @property
    def given_scale_exponents(self) -> tuple[int, int]:
        """The range of a caller's scale, within which the inverses that a kernel needs are normal numbers."""
        return (-120, 117) if self.is_fp4 else (-126, 126)

    @property
    def has_row_scales(self) -> bool:
        """Whether the scales have the data's outer axes."""
        return self.block not in ("tensor", "square") and self.layout != "swizzled"

    @property
    def array_names(self) -> tuple[str, ...]:
        return "data", "scale", *(("amax",) if self.block == "tensor" else ("tensor_scale",) * self.has_tensor_scale)

    def blocks(self, width: int) -> int:
        return ceil_div(width, self.columns) if self.columns else 1

    def specs(self, op: str, shape: Shape, what: str = "result") -> dict[str, Spec]:
        """The shapes and dtypes of the arrays that hold values of this shape."""
        data = shape
        if self.is_fp4:
            if not shape or surely(shape[-1] % 2 != 0):
                raise ValueError(f"{op}: FP4 needs an even last axis, but the {what} has shape {shape}")
            data = (*shape[:-1], shape[-1] // 2)
        specs = {"data": Spec(data, self.data_dtype), "scale": self._scale_spec(op, shape)}
        return specs | dict.fromkeys(self.array_names[2:], Spec((), "float32"))

    def _scale_spec(self, op: str, shape: Shape) -> Spec:
        dtype = "uint8" if self.scale_type == E8M0 else self.scale_type
        if self.block == "tensor":
            return Spec((), dtype)
        outer, blocks = shape[:-1], self.blocks(shape[-1] if shape else 1)
        if self.block == "square":
            if not outer:
                raise ValueError(f"{op}: blocks of (128, 128) need an x of at least rank 2, got {len(shape)}")
            squares = (*outer[:-1], ceil_div(outer[-1], SIDE))
            return Spec((*squares, blocks), dtype, dense_strides((*squares, round_up(blocks, 4))))
        if self.layout == "row_major":
            return Spec((*outer, blocks), dtype)
        if len(shape) < 2 or (self.layout == "swizzled" and len(shape) > 2):
            rank = "rank 2" if self.layout == "swizzled" else "at least rank 2"
            raise ValueError(f"{op}: scale_layout {self.layout!r} needs an x of {rank}, got {len(shape)}")
        if self.layout == "swizzled":
            return Spec((round_up(outer[0], 128) * round_up(blocks, 4),), dtype)
        if self.layout == "packed":
            blocks, dtype = ceil_div(blocks, 4), "int32"
        *slabs, column, row = dense_strides((*outer[:-1], blocks, round_up(outer[-1], 4)))
        return Spec((*outer, blocks), dtype, (*slabs, row, column))

    def labels(self, values: Labels) -> dict[str, Labels]:
        """The axis labels of the arrays that hold values with these labels."""
        rows = values[:-1]
        if self.block == "square":
            scale: Labels = (*rows[:-1], None, None)
        else:
            scale = (*rows, None) if self.has_row_scales else () if self.block == "tensor" else (None,)
        return {"data": values, "scale": scale} | dict.fromkeys(self.array_names[2:], ())

    def unsplittable(self, values: Labels) -> frozenset[str]:
        """The labels that cannot be sharded, because a cut could separate values that share a scale or a tile."""
        spans_all = self.has_tensor_scale or self.layout == "swizzled"
        return frozenset(filter(None, values if spans_all else values[-1 - (self.block == "square") :]))

    @property
    def takes_a_batch(self) -> bool:
        """Whether values with one more leading axis give each entry of it what it would get alone."""
        return not self.has_tensor_scale and self.layout != "swizzled"


class Copy(NamedTuple):
    """One quantised copy of a result. Its arrays are named `prefix` and then "data", "scale" and so on."""

    result: str
    prefix: str
    format: Format
    is_transposed: bool

    def oriented(self, axes: tuple[T, ...]) -> tuple[T, ...]:
        return (*axes[:-2], axes[-1], axes[-2]) if self.is_transposed else axes
