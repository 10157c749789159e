"""FP8 formats, and the result of quantising."""

import dataclasses
from typing import Any, Literal

from .._core.results import container, static
from .._families.quantize import Dequantize
from .._frameworks import constant, run
from .options import dtype_name, finite, flag, one_of, whole_number

_CODES = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
_DEFAULT_FLOOR = 1e-10
_FLOAT32_MAX = 3.4028234663852886e38


def _code(what: str, dtype: Any) -> str:
    """Also takes a framework's float8 dtype, or its name."""
    name = dtype if isinstance(dtype, str) else dtype_name(dtype)
    return next((short for short, long in _CODES.items() if name == long), None) or one_of(*_CODES)(what, dtype)


def _checked(name: str, /, dtype: Any, block: Any, pow2: Any, amax_floor: Any, scale_layout: Any) -> tuple[Any, ...]:
    block = block if isinstance(block, str) else whole_number(f"{name}: block", block)
    if block not in (32, 64, 128, "row", "tensor"):
        raise ValueError(f"{name}: block must be 32, 64, 128, 'row' or 'tensor', got {block!r}")
    if not 0 <= (floor := finite(f"{name}: amax_floor", amax_floor)) <= _FLOAT32_MAX:
        raise ValueError(f"{name}: amax_floor must be a float32 that is not negative, got {floor}")
    layout = one_of("row_major", "swizzled" if name == "MXFP8" else "column_major")(
        f"{name}: scale_layout", scale_layout
    )
    if layout != "row_major" and isinstance(block, str):
        raise ValueError(f"{name}: scale_layout {layout!r} needs a block of 32, 64 or 128, got {block!r}")
    floor = abs(floor)  # kernels compare its bits, by which -0.0 would exceed every amax
    return _code(f"{name}: dtype", dtype), block, flag(f"{name}: pow2", pow2), floor, layout


@static
@dataclasses.dataclass(frozen=True)
class FP8:
    """FP8 data with a float32 scale for each `block`: 32, 64 or 128 columns, a "row", or the whole "tensor".

    A scale is max(amax, amax_floor) over the dtype's largest value, rounded up to a power of two if `pow2`.
    "column_major" scales have a stride of 1 along the rows, whose number is padded to a multiple of 4.
    """

    dtype: Literal["e4m3", "e5m2"] = "e4m3"
    block: int | Literal["row", "tensor"] = 128
    pow2: bool = False
    amax_floor: float = _DEFAULT_FLOOR
    scale_layout: Literal["row_major", "column_major"] = "row_major"

    def __post_init__(self) -> None:
        given = dict(zip(_FIELDS, _settings(self), strict=False))
        for field, value in zip(_FIELDS, constant(_checked, "FP8", given), strict=True):
            object.__setattr__(self, field, value)


@static
@dataclasses.dataclass(frozen=True)
class MXFP8:
    """FP8 data with a power of two for each 32 columns, stored as its exponent plus 127 in one byte.

    "swizzled" scales are flat, in the tiles of 128 rows by 4 blocks that Blackwell's tensor cores read.
    """

    dtype: Literal["e4m3", "e5m2"] = "e4m3"
    scale_layout: Literal["row_major", "swizzled"] = "row_major"

    def __post_init__(self) -> None:
        checked = constant(_checked, "MXFP8", dict(zip(_FIELDS, _settings(self), strict=False)))
        object.__setattr__(self, "dtype", checked[0])


_FIELDS = ("dtype", "block", "pow2", "amax_floor", "scale_layout")


def _settings(format: FP8 | MXFP8) -> tuple[Any, ...]:
    if isinstance(format, FP8):
        return format.dtype, format.block, format.pow2, format.amax_floor, format.scale_layout, False
    return format.dtype, 32, True, _DEFAULT_FLOOR, format.scale_layout, True


def scaling_of(what: str, format: Any) -> dict[str, Any]:
    """The format as the fields of a call."""
    if not isinstance(format, (FP8, MXFP8)):
        raise TypeError(f"{what}: format must be a cupy_act.FP8 or cupy_act.MXFP8, got {type(format).__name__}")
    dtype, block, pow2, floor, layout, exponents = _settings(format)
    return dict(code=_CODES[dtype], block=block, pow2=pow2, amax_floor=floor, scale_layout=layout, exponents=exponents)


def _dequantize_call(name: str, /, **scaling: Any) -> str:
    return Dequantize(name=name, **scaling).text


@container
@dataclasses.dataclass(eq=False)
class Quantized:
    """FP8 `data` and its `scale`: the values are about data * scale. `amax` is set for block="tensor".

    `Quantized(data, scale)` also names the buffers for `out=`.
    """

    data: Any
    scale: Any
    amax: Any = dataclasses.field(default=None, kw_only=True)
    format: FP8 | MXFP8 | None = dataclasses.field(default=None, kw_only=True, metadata={"static": True})

    def dequantize(self) -> Any:
        """The values as float32, in the data's framework."""
        call = constant(_dequantize_call, "dequantize", scaling_of("dequantize", self.format))
        return run(call, {"x": self.data, "scale": self.scale}, {})["y"]


def quantized_buffers(op: str, out: Quantized) -> dict[str, Any]:
    if not isinstance(out, Quantized):
        raise TypeError(f"{op}: out must be a cupy_act.Quantized, got {type(out).__name__}")
    buffers = {"data": out.data, "scale": out.scale, "amax": out.amax}
    return {name: buffer for name, buffer in buffers.items() if buffer is not None}
