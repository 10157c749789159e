"""The formats that a result can be quantised to."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

from .._core.dtypes import E8M0, FLOAT32_MAX
from .._core.results import static
from .._families.quantize.format import E2M1, E4M3, SIDE
from .._frameworks import constant
from .options import Check, dtype_name, finite, flag, one_of, whole_number

_FP8_DTYPES = {"e4m3": E4M3, "e5m2": "float8_e5m2"}
_DEFAULT_FLOOR = 1e-10


def _fp8_name(what: str, dtype: Any) -> str:
    """Gives "e4m3" or "e5m2", from that name, or from a framework's float8 dtype or its name."""
    name = dtype if isinstance(dtype, str) else dtype_name(dtype)
    short_name = next((short for short, long in _FP8_DTYPES.items() if name == long), None)
    return short_name or one_of(*_FP8_DTYPES)(what, dtype)


def _block(what: str, block: Any) -> Any:
    if isinstance(block, tuple | list):
        block = tuple(whole_number(what, side) for side in block)
    elif not isinstance(block, str):
        block = whole_number(what, block)
    if block not in (32, 64, 128, (SIDE, SIDE), "row", "tensor"):
        raise ValueError(f"{what} must be 32, 64, 128, (128, 128), 'row' or 'tensor', got {block!r}")
    return block


def _checked_fp8(
    name: str, /, dtype: Any, block: Any, pow2: Any, amax_floor: Any, scale_layout: Any
) -> tuple[Any, ...]:
    block, pow2 = _block(f"{name}: block", block), flag(f"{name}: pow2", pow2)
    if not 0 <= (floor := finite(f"{name}: amax_floor", amax_floor)) <= FLOAT32_MAX:
        raise ValueError(f"{name}: amax_floor must be a float32 that is not negative, got {floor}")
    layout = one_of("row_major", "column_major", "packed")(f"{name}: scale_layout", scale_layout)
    if layout != "row_major" and not isinstance(block, int):
        raise ValueError(f"{name}: scale_layout {layout!r} needs a block of 32, 64 or 128, got {block!r}")
    if layout == "packed" and not pow2:
        raise ValueError(f"{name}: scale_layout 'packed' holds exponents alone, so it needs pow2=True")
    floor = abs(floor)  # kernels compare its bits, by which -0.0 would exceed every amax
    return _fp8_name(f"{name}: dtype", dtype), block, pow2, floor, layout


_MX_CHECKS: dict[str, Check] = {
    "scale_layout": one_of("row_major", "swizzled"),
    "dtype": _fp8_name,
    "rounding": one_of("up", "down"),
}


def _checked_mx(name: str, /, **fields: Any) -> tuple[Any, ...]:
    return tuple(_MX_CHECKS[field](f"{name}: {field}", value) for field, value in fields.items())


def _normalize(format: Any, name: str, check: Callable[..., tuple[Any, ...]], *fields: str) -> None:
    """Replaces these fields of a new format by what `check` makes of them, so that equal formats look alike."""
    checked = constant(check, name, {field: getattr(format, field) for field in fields})
    for field, value in zip(fields, checked, strict=True):
        object.__setattr__(format, field, value)


@static
@dataclasses.dataclass(frozen=True)
class FP8:
    """FP8 data with a float32 scale for each `block`: 32, 64 or 128 columns, (128, 128), a "row", or the "tensor".

    A scale is max(amax, amax_floor) over the dtype's largest value, rounded up to a power of two if `pow2`.
    "column_major" scales have a stride of 1 along the rows, whose number is padded to a multiple of 4.
    "packed" scales have that layout too, but each is an int32 with a byte for each of four blocks: its exponent + 127.
    """

    dtype: Literal["e4m3", "e5m2"] = "e4m3"
    block: int | tuple[int, int] | Literal["row", "tensor"] = 128
    pow2: bool = False
    amax_floor: float = _DEFAULT_FLOOR
    scale_layout: Literal["row_major", "column_major", "packed"] = "row_major"

    def __post_init__(self) -> None:
        _normalize(self, "FP8", _checked_fp8, "dtype", "block", "pow2", "amax_floor", "scale_layout")


@static
@dataclasses.dataclass(frozen=True)
class MXFP8:
    """FP8 data with a power of two for each 32 columns, stored as its exponent plus 127 in one byte.

    "swizzled" scales are flat, in the tiles of 128 rows by 4 blocks that Blackwell's tensor cores read.
    """

    dtype: Literal["e4m3", "e5m2"] = "e4m3"
    scale_layout: Literal["row_major", "swizzled"] = "row_major"

    def __post_init__(self) -> None:
        _normalize(self, "MXFP8", _checked_mx, "scale_layout", "dtype")


@static
@dataclasses.dataclass(frozen=True)
class MXFP4:
    """FP4 data, two values to a byte, with scales like MXFP8's.

    A scale's exponent is ceil(log2(amax / 6)), under which nothing saturates, or with "down" floor(log2(amax)) - 2.
    """

    scale_layout: Literal["row_major", "swizzled"] = "row_major"
    rounding: Literal["up", "down"] = "up"

    def __post_init__(self) -> None:
        _normalize(self, "MXFP4", _checked_mx, "scale_layout", "rounding")


@static
@dataclasses.dataclass(frozen=True)
class NVFP4:
    """FP4 data, two values to a byte, with an e4m3 scale for each 16 columns, and a float32 one for the tensor."""

    scale_layout: Literal["row_major", "swizzled"] = "row_major"

    def __post_init__(self) -> None:
        _normalize(self, "NVFP4", _checked_mx, "scale_layout")


AnyFormat = FP8 | MXFP8 | MXFP4 | NVFP4


def format_fields(what: str, format: Any) -> tuple[Any, ...]:
    """A public format as the fields of the kernels' `Format`."""
    if isinstance(format, FP8):
        block = "square" if isinstance(format.block, tuple) else format.block
        scale_type, rounding = E8M0 if format.scale_layout == "packed" else "float32", "up" if format.pow2 else "none"
        return _FP8_DTYPES[format.dtype], block, scale_type, format.scale_layout, rounding, format.amax_floor
    if isinstance(format, MXFP8):
        return _FP8_DTYPES[format.dtype], 32, E8M0, format.scale_layout, "up", _DEFAULT_FLOOR
    if isinstance(format, MXFP4):
        return E2M1, 32, E8M0, format.scale_layout, format.rounding, 0.0
    if isinstance(format, NVFP4):
        return E2M1, 16, E4M3, format.scale_layout, "none", 0.0
    raise TypeError(f"{what} must be a cupy_act.FP8, MXFP8, MXFP4 or NVFP4, got {type(format).__name__}")
