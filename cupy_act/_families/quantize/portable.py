"""Quantising and dequantising, with nothing wider than float32, which is all that some devices have."""

from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ..._core.arrays import Shape, Spec, ceil_div, round_up, surely
from ..._core.dtypes import E8M0, NUMPY
from ..._core.family import Family
from ..._core.portable import NUMPY_NAMESPACE, Arrays, Block, Frame, Grid, Namespace, Work
from ..activation.formula import Formula
from ..activation.portable import Layout
from .format import E4M3, SIDE, Copy, Format

_MANTISSA_BITS = 23
_SMALLEST = 2.0**-126  # a scale and its reciprocal are normal numbers
_LARGEST_FP4, _LARGEST_E4M3 = 6.0, 448.0


class Rows(NamedTuple):
    """Values to quantise, on a grid whose last two axes together are a row."""

    grid: Grid
    reads: dict[str, Frame]
    of_block: Callable[[Block], Any]

    @property
    def outer(self) -> Shape:
        return self.grid.shape[:-2]

    @property
    def width(self) -> int:
        return self.grid.shape[-2] * self.grid.shape[-1]


def of_formula(work: Work, formula: Formula) -> Rows:
    """An activation's y, which is computed a block at a time, as often as it is needed."""
    layout = Layout.of(formula, work)
    return Rows(layout.grid(work), layout.reads, lambda b: work.xp.convert(layout.evaluate(("y",), b)["y"], "float32"))


def of_result(work: Work, call: Family, copy: Copy) -> Rows:
    """A result that is already computed. Its padding rows are zeros, and are marked in case they are kept."""
    name, values = copy.prefix + "values", work.arrays[copy.result]
    work.arrays[name] = values = work.xp.swapaxes(values, -1, -2) if copy.is_transposed else values
    *outer, width = values.shape or (1,)
    grid, reads = Grid((*outer, 1, width), "float32", columns=2), {name: Frame((*outer, 1, width))}
    if isinstance(call, Formula) and not copy.is_transposed:
        layout = Layout.of(call, work)
        grid = grid._replace(rows=layout.grid(work).rows)
        reads |= {mask: layout.reads[mask] for mask in ("row_mask", "row_counts") if mask in layout.reads}
    return Rows(grid, reads, lambda block: block[name])


def _divided(xp: Namespace, values: Any, by: float) -> Any:
    return xp.quotient(values, xp.full((), by, "float32"))


def _from_exponent(xp: Namespace, biased: Any) -> Any:
    return xp.reinterpret(biased << _MANTISSA_BITS, "float32")


def _within(xp: Namespace, sizes: Any, format: Format) -> Any:
    least, most = format.given_scale_exponents
    return xp.where(xp.isfinite(sizes), xp.clip(sizes, 2.0**least, 2.0**most), sizes)


def _fp8_scale(xp: Namespace, format: Format, amax: Any) -> Any:
    floored = xp.clip(amax, float(np.float32(format.amax_floor)), None)
    scale = xp.clip(_divided(xp, floored, float(ml_dtypes.finfo(NUMPY[format.element]).max)), _SMALLEST, None)
    if format.rounding == "none":
        return scale
    rounded_up = (xp.bits(scale) + (2**_MANTISSA_BITS - 1)) & (255 << _MANTISSA_BITS)
    return xp.where(scale != scale, np.inf, xp.reinterpret(rounded_up, "float32"))


def _tensor_scale(xp: Namespace, format: Format, amax: Any, given: Any) -> Any:
    """The tensor's scale. One that the caller gave is clamped to the same range as on a GPU."""
    if given is not None:
        given = xp.convert(given, "float32").reshape(())
        return _within(xp, abs(given), format) if format.is_fp4 else xp.copysign(_within(xp, abs(given), format), given)
    if not format.is_fp4:
        return _fp8_scale(xp, format, amax)
    return xp.where(amax == 0, 1.0, _within(xp, _divided(xp, amax, _LARGEST_FP4 * _LARGEST_E4M3), format))


def _scaled(xp: Namespace, format: Format, values: Any, amax: Any, tensor_scale: Any) -> tuple[Any, Any]:
    """The values over their scale, and that scale as it is stored."""
    if not format.is_fp4:
        scale = _fp8_scale(xp, format, amax)
        return xp.quotient(values, scale), xp.bits(scale) >> _MANTISSA_BITS if format.scale_type == E8M0 else scale
    is_finite = xp.isfinite(amax)
    if format.scale_type == E4M3:
        wanted = xp.clip(xp.quotient(_divided(xp, amax, _LARGEST_FP4), tensor_scale), 2.0**-6, _LARGEST_E4M3)
        scale = xp.convert(xp.convert(xp.where(is_finite, wanted, np.nan), E4M3), "float32")
        return values * xp.quotient(xp.quotient(xp.full((), 1, "float32"), tensor_scale), scale), scale
    carry = 2 ** (_MANTISSA_BITS - 1) - 1 if format.rounding == "up" else 0  # for a mantissa above 6's, which is 1.5
    biased = xp.clip(((xp.bits(xp.where(is_finite, amax, 0.0)) + carry) >> _MANTISSA_BITS) - 2, 0, None)
    return values * _from_exponent(xp, 254 - biased), xp.where(is_finite, biased, 255)


def _fp4_bytes(xp: Namespace, values: Any) -> Any:
    """FP4 codes, two to a byte, rounded as in common/float4.cuh."""
    size = xp.where(values == values, abs(values), 0.0)
    steps = xp.minimum(xp.minimum(xp.round(2 * size), xp.round(size) + 2), xp.round(size / 2) + 4)
    codes = xp.convert(xp.clip(steps, None, 7), "int32") | ((xp.bits(values) >> 28) & 8)
    pairs = codes.reshape((*codes.shape[:-1], codes.shape[-1] // 2, 2))
    return pairs[..., 0] | (pairs[..., 1] << 4)


def _fp4_values(xp: Namespace, data: Any) -> Any:
    data = xp.convert(data, "int32")
    codes = xp.stack([data & 15, data >> 4], -1).reshape((*data.shape[:-1], 2 * data.shape[-1]))
    steps = xp.convert(codes & 7, "float32")
    sizes = xp.maximum(xp.maximum(steps / 2, steps - 2), 2 * steps - 8)
    return xp.where(codes > 7, -sizes, sizes)


def _padded(xp: Namespace, array: Any, axis: int, size: int, dtype: str) -> Any:
    shape = list(array.shape)
    shape[axis] = size - shape[axis]
    return array if surely(shape[axis] == 0) else xp.concatenate([array, xp.full(tuple(shape), 0, dtype)], axis)


def _in_blocks(xp: Namespace, format: Format, values: Any) -> Any:
    """Rows [..., W] as [..., blocks, columns of a block]."""
    *rows, width = values.shape
    blocks = format.blocks(width)
    size = width if surely(blocks == 1) else format.columns
    return _padded(xp, values, -1, blocks * size, "float32").reshape((*rows, blocks, size))


def _as_rows(blocks: Any, width: int) -> Any:
    *rows, count, size = blocks.shape
    return blocks.reshape((*rows, count * size))[..., :width]


def _laid_out(xp: Namespace, format: Format, scales: Any) -> Any:
    """The scales in the packed or the swizzled layout, from a byte for each block of each row."""
    *outer, blocks = scales.shape
    scales = _padded(xp, scales, -1, blocks := round_up(blocks, 4), "uint8")
    if format.layout == "packed":
        fours = xp.convert(scales, "int32").reshape((*outer, blocks // 4, 4))
        return fours[..., 0] | (fours[..., 1] << 8) | (fours[..., 2] << 16) | (fours[..., 3] << 24)
    rows = round_up(outer[0], 128)
    tiles = _padded(xp, scales, 0, rows, "uint8").reshape((rows // 128, 4, 32, blocks // 4, 4))
    return xp.swapaxes(tiles, 1, 3).reshape((rows * blocks,))


def _by_row(xp: Namespace, format: Format, stored: Any, shape: Shape) -> Any:
    """One scale for each block of each row, from any layout. Those of one byte come as bytes."""
    if format.block == "square":
        return stored[..., xp.count(0, shape[-2]) // SIDE, :]
    if format.layout == "packed":
        fours = xp.stack([(stored >> shift) & 255 for shift in (0, 8, 16, 24)], -1)
        return xp.convert(_as_rows(fours, shape[-1]), "uint8")
    stored = xp.reinterpret(stored, "float32" if format.scale_type == "float32" else "uint8")
    if format.layout != "swizzled":
        return stored
    down, across = ceil_div(shape[0], 128), ceil_div(shape[1], 4)
    tiles = xp.swapaxes(stored.reshape((down, across, 32, 4, 4)), 1, 3)
    return tiles.reshape((128 * down, 4 * across))[: shape[0], : shape[1]]


def _square_amaxes(xp: Namespace, format: Format, values: Any) -> Any:
    *slabs, rows, _ = values.shape
    blocks = _in_blocks(xp, format, abs(values))
    of_rows, down = xp.largest(blocks, (blocks.ndim - 1,))[..., 0], ceil_div(rows, SIDE)
    of_rows = _padded(xp, of_rows, -2, down * SIDE, "float32").reshape((*slabs, down, SIDE, blocks.shape[-2]))
    return xp.largest(of_rows, (of_rows.ndim - 2,))[..., 0, :]


def _put_tensor_scale(work: Work, copy: Copy, rows: Rows, quant_scale: float | None) -> Any:
    xp, format, amax = work.xp, copy.format, copy.prefix + "amax"
    given = work.arrays.get("quant_scale", quant_scale and xp.full((), quant_scale, "float32"))
    given = given if format.takes_given_scale else None
    if amax not in work.results and given is None:
        work.add_result(amax, Spec((), "float32"))
    work.map(rows.grid, rows.reads, {amax: Frame((), takes_largest=True)}, lambda b: {amax: abs(rows.of_block(b))})
    scale = _tensor_scale(xp, format, work.arrays.get(amax), given)
    work.put(copy.prefix + ("tensor_scale" if format.is_fp4 else "scale"), scale)
    return scale


def store(work: Work, copy: Copy, rows: Rows, quant_scale: float | None) -> None:
    xp, format, data, stored = work.xp, copy.format, copy.prefix + "data", copy.prefix + "scale"
    tensor_scale = _put_tensor_scale(work, copy, rows, quant_scale) if format.has_tensor_scale else None
    if format.block == "tensor":
        frame = Frame(rows.grid.shape, padding=0)
        work.map(rows.grid, rows.reads, {data: frame}, lambda b: {data: xp.quotient(rows.of_block(b), tensor_scale)})
        return

    scales, shape, reads = stored, (*rows.outer, format.blocks(rows.width)), dict(rows.reads)
    by_block = Frame((*rows.outer, 1, shape[-1]))
    if format.block == "square":
        amaxes = _square_amaxes(xp, format, work.arrays[copy.prefix + "values"])
        work.put(stored, _fp8_scale(xp, format, amaxes))
        scales, reads["amaxes"], work.arrays["amaxes"] = "unused", by_block, _by_row(xp, format, amaxes, shape)
    elif format.layout in ("swizzled", "packed"):
        scales, kept = copy.prefix + "bytes", work.kept.get(stored)
        if kept is not None and format.layout == "packed":  # a kept row keeps its last word whole
            shape = (*rows.outer, round_up(shape[-1], 4))
            by_block = Frame((*rows.outer, 1, shape[-1]))
        work.add_result(scales, Spec(shape, "uint8"), None if kept is None else _by_row(xp, format, kept, shape))

    def body(block: Block) -> Arrays:
        values = rows.of_block(block)
        values = _in_blocks(xp, format, values.reshape((*values.shape[:-2], 1, rows.width)))
        amax = block["amaxes"][..., None] if "amaxes" in block else xp.largest(abs(values), (values.ndim - 1,))
        values, scale = _scaled(xp, format, values, amax, tensor_scale)
        if format.scale_type == E4M3 and scales != stored:
            scale = xp.reinterpret(xp.convert(scale, E4M3), "uint8")
        values, scale = _as_rows(values, rows.width), scale[..., 0]
        if format.layout == "packed":
            scale = _padded(xp, scale, -1, shape[-1], "int32")
        return {data: _fp4_bytes(xp, values) if format.is_fp4 else values, scales: scale}

    zero = np.zeros(1, np.float32)
    of_zeros = _scaled(NUMPY_NAMESPACE, format, zero, zero, zero + 1)[1]
    if format.scale_type == E4M3 and scales != stored:
        of_zeros = of_zeros.astype(NUMPY[E4M3]).view(np.uint8)
    writes = {
        data: Frame((*rows.outer, 1, rows.width // (1 + format.is_fp4)), padding=0),
        scales: by_block._replace(padding=of_zeros.item()),
    }
    work.map(rows.grid._replace(whole=(-2, -1)), reads, writes, body)
    if format.layout in ("swizzled", "packed"):
        work.put(stored, xp.reinterpret(_laid_out(xp, format, work.arrays[scales]), work.results[stored].dtype))


def _times_power_of_two(xp: Namespace, values: Any, stored: Any) -> Any:
    """In two steps: 2^-127 is subnormal, and a thread may be set to read those as 0, as XLA's are."""
    exponent = xp.convert(stored, "int32")
    for biased in ((exponent >> 1) + 64, exponent - (exponent >> 1) + 63):
        values = values * xp.where(exponent == 255, np.nan, _from_exponent(xp, biased))
    return values


def dequantize(format: Format, work: Work) -> None:
    xp, arrays, shape = work.xp, work.arrays, work.results["y"].shape or (1,)
    scales = () if format.block == "tensor" else (*shape[:-1], format.blocks(shape[-1]))
    arrays["x"] = xp.reinterpret(arrays["x"], format.data_dtype)
    arrays["scale"] = _by_row(xp, format, arrays["scale"], scales)
    if format.scale_type == E4M3:
        arrays["scale"] = xp.convert(xp.reinterpret(arrays["scale"], E4M3), "float32")

    def body(block: Block) -> Arrays:
        codes = _in_blocks(xp, format, _fp4_values(xp, block.raw("x")) if format.is_fp4 else block["x"])
        scale = block.raw("scale")[..., None]
        values = _times_power_of_two(xp, codes, scale) if format.scale_type == E8M0 else codes * scale
        return {
            "y": _as_rows(values * arrays["tensor_scale"] if format.scale_type == E4M3 else values, block.shape[-1])
        }

    grid = Grid(shape, "float32", whole=(-1,) if format.columns else ())
    reads = {"x": Frame(work.inputs["x"].shape or (1,)), "scale": Frame(scales)}
    work.map(grid, reads, {"y": Frame(shape)}, body)
