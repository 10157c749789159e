"""The documented FP8 formulas in float64. Shares no code with the library, and reads only a format's public fields."""

import ml_dtypes
import numpy as np

import cupy_act as ca
from tests.support.compare import assert_everywhere, ulp

CODES = {"e4m3": np.dtype(ml_dtypes.float8_e4m3fn), "e5m2": np.dtype(ml_dtypes.float8_e5m2)}
LARGEST = {"e4m3": 448.0, "e5m2": 57344.0}
ULP = 2.0**-23


def is_mx(format):
    return isinstance(format, ca.MXFP8)


def block_of(format):
    return 32 if is_mx(format) else format.block


def is_pow2(format):
    return is_mx(format) or format.pow2


def blocks_in(format, width):
    return 1 if isinstance(block_of(format), str) else -(-width // block_of(format))


def as_rows(array):
    return array.reshape(np.prod(array.shape[:-1], dtype=int), array.shape[-1] if array.ndim else 1)


@np.errstate(all="ignore")
def rounded(values, dtype="e4m3"):
    """To nearest even, saturating, as float64."""
    values = np.clip(np.asarray(values, np.float64), -LARGEST[dtype], LARGEST[dtype])
    step = ulp(values, CODES[dtype])
    return np.rint(values / step) * step


def scale_shape(format, shape):
    rows, width = as_rows(np.broadcast_to(0, shape)).shape
    if format.scale_layout == "swizzled":
        return (-(-rows // 128) * -(-blocks_in(format, width) // 4) * 512,)
    return () if block_of(format) == "tensor" else (*shape[:-1], blocks_in(format, width))


def swizzled_places(rows, blocks):
    """Where each scale is in the flat array: tiles of 128 by 4, each stored as [32 rows][4 row groups][4 blocks]."""
    down, across = -(-rows // 128), -(-blocks // 4)
    places = np.arange(down * across * 512).reshape(down, across, 32, 4, 4).transpose(0, 3, 2, 1, 4)
    return places.reshape(128 * down, 4 * across)[:rows, :blocks]


def scale_values(format, scale, shape):
    """The stored scales of a y of `shape`, as float64 [rows, blocks]."""
    rows, width = as_rows(np.broadcast_to(0, shape)).shape
    if block_of(format) == "tensor":
        return np.full((rows, 1), scale, np.float64)
    blocks = blocks_in(format, width)
    scale = scale[swizzled_places(rows, blocks)] if format.scale_layout == "swizzled" else scale.reshape(rows, blocks)
    return np.where(scale == 255, np.nan, 2.0 ** (scale - 127.0)) if is_mx(format) else scale.astype(np.float64)


def per_column(format, scales, width):
    block = block_of(format)
    return scales[:, np.zeros(width, int) if isinstance(block, str) else np.arange(width) // block]


def amax(format, sizes):
    """Of [rows, width], for each scale."""
    block, (rows, width) = block_of(format), sizes.shape
    if isinstance(block, str):
        return np.full((rows, 1), sizes.max(initial=0)) if block == "tensor" else sizes.max(1, initial=0)[:, None]
    return np.pad(sizes, ((0, 0), (0, -width % block))).reshape(rows, blocks_in(format, width), block).max(2)


def scale_for(format, largest):
    floor = np.float32(1e-10 if is_mx(format) else format.amax_floor)
    scale = np.maximum(np.maximum(largest, np.float64(floor)) / LARGEST[format.dtype], 2.0**-126)
    return 2.0 ** np.ceil(np.log2(scale)) if is_pow2(format) else scale


@np.errstate(all="ignore")
def dequantized(format, data, scale):
    rows = as_rows(data).astype(np.float64)
    return (rows * per_column(format, scale_values(format, scale, data.shape), rows.shape[1])).reshape(data.shape)


def assert_between(got, low, high, what):
    assert_everywhere(np.asarray((low <= got) & (got <= high)), what, got=got, low=low, high=high)


def assert_quantized(format, data, scale, seen, y, *, given=None, live=None, keeps=False):
    """`data`, `scale` and the amax `seen` follow from some float32 values within the bounds of `y`, a Bounded."""
    assert (data.shape, scale.shape) == (y.value.shape, scale_shape(format, y.value.shape))
    assert (data.dtype, scale.dtype) == (CODES[format.dtype], np.uint8 if is_mx(format) else np.float32)
    value = as_rows(y.value)
    error = as_rows(y.error) + np.abs(value - value.astype(np.float32))
    least, most = np.maximum(np.abs(value) - error, 0), np.abs(value) + error
    live = np.ones(len(value), bool) if live is None else live
    scales, slack = scale_values(format, scale, data.shape), 0 if is_pow2(format) else 2 * ULP

    if given is None:
        low, high = (scale_for(format, amax(format, sizes))[live] for sizes in (least, most))
        assert_between(scales[live], low * (1 - slack), high * (1 + slack), "scale")
    else:
        assert scale == np.float32(given)
    if block_of(format) == "tensor":
        assert (seen.shape, seen.dtype) == ((), np.float32)
        assert_between(seen, least.max(initial=0), most.max(initial=0), "amax")
        assert 0 < scale < np.inf
    else:
        assert seen is None
    if format.scale_layout == "swizzled":
        assert not np.delete(scale, swizzled_places(*scales.shape).ravel()).any(), "the tiles' filling"

    codes, divisor = as_rows(data).astype(np.float64), per_column(format, scales[live], value.shape[1])
    reach = (error + 2 * slack * most)[live]  # the reciprocal and the product round too
    low, high = (rounded((value[live] + side * reach) / divisor, format.dtype) for side in (-1, 1))
    assert_between(codes[live], low, high, "data")
    if not keeps:
        assert not codes[~live].any(), "padding rows"
        assert_between(scales[~live], 2.0**-127, np.finfo(np.float32).max, "scales of padding rows")
