"""Quantising and dequantising, with nothing wider than float32, which is all that some devices have."""

from typing import Any

import ml_dtypes
import numpy as np

from ..._core.arrays import Shape, Spec, ceil_div, round_up, surely
from ..._core.dtypes import NUMPY
from ..._core.portable import NUMPY_NAMESPACE, Arrays, Block, Frame, Grid, Namespace, Work
from ..activation.formula import Formula
from ..activation.portable import Layout
from .scaling import Scaling

_MANTISSA_BITS = 23
_SMALLEST, _LARGEST = 2.0**-126, 2.0**126  # a scale and its reciprocal are normal numbers


def _scale_for(xp: Namespace, scaling: Scaling, amax: Any) -> Any:
    largest = xp.full((), float(ml_dtypes.finfo(NUMPY[scaling.code]).max), "float32")
    floored = xp.clip(amax, float(np.float32(scaling.amax_floor)), None)
    scale = xp.clip(xp.quotient(floored, largest), _SMALLEST, None)
    if not scaling.pow2:
        return scale
    rounded_up = (xp.bits(scale) + (2**_MANTISSA_BITS - 1)) & (255 << _MANTISSA_BITS)
    return xp.where(scale != scale, np.inf, xp.reinterpret(rounded_up, "float32"))


def _as_stored(xp: Namespace, scaling: Scaling, scale: Any) -> Any:
    return xp.bits(scale) >> _MANTISSA_BITS if scaling.exponents else scale


def _invertible(xp: Namespace, scale: Any) -> Any:
    """A caller's scale, as `GivenScale` takes it on a GPU."""
    return xp.where(xp.isfinite(scale), xp.copysign(xp.clip(abs(scale), _SMALLEST, _LARGEST), scale), scale)


def _padded(xp: Namespace, array: Any, axis: int, size: int, dtype: str) -> Any:
    shape = list(array.shape)
    shape[axis] = size - shape[axis]
    return array if surely(shape[axis] == 0) else xp.concatenate([array, xp.full(tuple(shape), 0, dtype)], axis)


def _in_blocks(xp: Namespace, scaling: Scaling, values: Any) -> Any:
    """Rows [..., W] as [..., blocks, columns of a block]."""
    *rows, width = values.shape
    blocks = scaling.blocks(width)
    size = width if isinstance(scaling.block, str) or surely(blocks == 1) else scaling.block
    return _padded(xp, values, -1, blocks * size, "float32").reshape((*rows, blocks, size))


def _as_rows(blocks: Any, width: int) -> Any:
    *rows, count, size = blocks.shape
    return blocks.reshape((*rows, count * size))[..., :width]


def _swizzled(xp: Namespace, scales: Any, dtype: str) -> Any:
    rows, blocks = round_up(scales.shape[0], 128), round_up(scales.shape[1], 4)
    tiles = _padded(xp, _padded(xp, scales, 0, rows, dtype), 1, blocks, dtype).reshape(
        (rows // 128, 4, 32, blocks // 4, 4)
    )
    return xp.swapaxes(tiles, 1, 3).reshape((rows * blocks,))


def _unswizzled(xp: Namespace, stored: Any, shape: Shape) -> Any:
    down, across = ceil_div(shape[0], 128), ceil_div(shape[1], 4)
    tiles = xp.swapaxes(stored.reshape((down, across, 32, 4, 4)), 1, 3)
    return tiles.reshape((128 * down, 4 * across))[: shape[0], : shape[1]]


def quantize(formula: Formula, scaling: Scaling, quant_scale: float | None, work: Work) -> None:
    xp, layout = work.xp, Layout.of(formula, work)
    grid = layout.grid(work)

    def y_of(block: Block) -> Any:
        return xp.convert(layout.evaluate(("y",), block)["y"], "float32")

    if scaling.block == "tensor":
        work.map(grid, layout.reads, {"amax": Frame((), takes_largest=True)}, lambda b: {"amax": abs(y_of(b))})
        given = work.arrays.get("quant_scale", quant_scale and xp.full((), quant_scale, "float32"))
        if given is None:
            scale = _scale_for(xp, scaling, work.arrays["amax"])
        else:
            scale = _invertible(xp, xp.convert(given, "float32").reshape(()))
        work.put("scale", scale)
        work.map(grid, layout.reads, {"data": layout.like_y}, lambda b: {"data": xp.quotient(y_of(b), scale)})
        return

    blocks, dtype, scales = scaling.blocks(layout.width), work.results["scale"].dtype, "scale"
    if scaling.scale_layout == "swizzled":
        scales, shape = "unswizzled", (*layout.outer, blocks)
        work.add_result(
            scales, Spec(shape, dtype), _unswizzled(xp, work.kept["scale"], shape) if "scale" in work.kept else None
        )

    def body(block: Block) -> Arrays:
        y = y_of(block)
        y = _in_blocks(xp, scaling, y.reshape((*y.shape[:-2], 1, layout.width)))
        scale = _scale_for(xp, scaling, xp.largest(abs(y), (y.ndim - 1,)))
        return {"data": _as_rows(xp.quotient(y, scale), layout.width), scales: _as_stored(xp, scaling, scale[..., 0])}

    of_zeros = _as_stored(
        NUMPY_NAMESPACE, scaling, _scale_for(NUMPY_NAMESPACE, scaling, np.zeros(1, np.float32))
    ).item()
    writes = {
        "data": Frame((*layout.outer, 1, layout.width), padding=0),
        scales: Frame((*layout.outer, 1, blocks), padding=of_zeros),
    }
    work.map(grid._replace(whole=(-2, -1)), layout.reads, writes, body)
    if scales != "scale":
        work.put("scale", _swizzled(xp, work.arrays[scales], dtype))


def _times_power_of_two(xp: Namespace, values: Any, stored: Any) -> Any:
    """In two steps: 2^-127 is subnormal, and a thread may be set to read those as 0, as XLA's are."""
    exponent = xp.convert(stored, "int32")
    for biased in ((exponent >> 1) + 64, exponent - (exponent >> 1) + 63):
        values = values * xp.where(exponent == 255, np.nan, xp.reinterpret(biased << _MANTISSA_BITS, "float32"))
    return values


def dequantize(scaling: Scaling, work: Work) -> None:
    xp, arrays, shape = work.xp, work.arrays, work.inputs["x"].shape or (1,)
    scales = () if scaling.block == "tensor" else (*shape[:-1], scaling.blocks(shape[-1]))
    arrays["x"] = xp.reinterpret(arrays["x"], scaling.code)
    if scaling.exponents:
        arrays["scale"] = xp.reinterpret(arrays["scale"], "uint8")
    if scaling.scale_layout == "swizzled":
        arrays["scale"] = _unswizzled(xp, arrays["scale"], scales)

    def body(block: Block) -> Arrays:
        codes, scale = _in_blocks(xp, scaling, block["x"]), block.raw("scale")[..., None]
        values = _times_power_of_two(xp, codes, scale) if scaling.exponents else codes * scale
        return {"y": _as_rows(values, block.shape[-1])}

    grid = Grid(shape, "float32", whole=(-1,) if isinstance(scaling.block, int) else ())
    work.map(grid, {"x": Frame(shape), "scale": Frame(scales)}, {"y": Frame(shape)}, body)
