"""The documented FP8 and FP4 formulas in float64.

Shares no code with the library, and reads only a format's public fields.
"""

import ml_dtypes
import numpy as np

import cupy_act as ca
from tests.support.bounded import Bounded
from tests.support.compare import assert_everywhere, ulp

CODES = {"e4m3": np.dtype(ml_dtypes.float8_e4m3fn), "e5m2": np.dtype(ml_dtypes.float8_e5m2)}
LARGEST = {"e4m3": 448.0, "e5m2": 57344.0, "e2m1": 6.0}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
ULP = 2.0**-23
TILE = 128


def is_mx(format):
    return isinstance(format, ca.MXFP8 | ca.MXFP4)


def is_nv(format):
    return isinstance(format, ca.NVFP4)


def is_fp4(format):
    return isinstance(format, ca.MXFP4 | ca.NVFP4)


def is_square(format):
    return isinstance(format, ca.FP8) and format.block == (TILE, TILE)


def element_of(format):
    return "e2m1" if is_fp4(format) else format.dtype


def block_of(format):
    """The columns that share a scale, or "row" or "tensor"."""
    return 32 if is_mx(format) else 16 if is_nv(format) else TILE if is_square(format) else format.block


def is_pow2(format):
    return is_mx(format) or (not is_nv(format) and format.pow2)


def has_one_scale(format):
    return is_nv(format) or block_of(format) == "tensor"


def takes_a_scale(format):
    return format is not None and has_one_scale(format) and not is_pow2(format)


def blocks_in(format, width):
    return 1 if isinstance(block_of(format), str) else -(-width // block_of(format))


def as_rows(array):
    return array.reshape(np.prod(array.shape[:-1], dtype=int), array.shape[-1] if array.ndim else 1)


@np.errstate(all="ignore")
def rounded(values, dtype="e4m3"):
    """To nearest even, saturating, as float64."""
    values = np.clip(np.asarray(values, np.float64), -LARGEST[dtype], LARGEST[dtype])
    step = ulp(values, CODES.get(dtype, ml_dtypes.float4_e2m1fn))
    return np.rint(values / step) * step


def data_shape(format, shape):
    return (*shape[:-1], shape[-1] // 2) if is_fp4(format) else shape


def data_dtype(format):
    return np.dtype(np.uint8) if is_fp4(format) else CODES[format.dtype]


def data_values(format, data):
    """In the shape of y, as float64."""
    if not is_fp4(format):
        return data.astype(np.float64)
    return E2M1[np.stack([data % 16, data // 16], -1).reshape(*data.shape[:-1], 2 * data.shape[-1])]


def scale_shape(format, shape):
    rows, width = as_rows(np.broadcast_to(0, shape)).shape
    blocks = blocks_in(format, width)
    if format.scale_layout == "swizzled":
        return (-(-rows // 128) * -(-blocks // 4) * 512,)
    if is_square(format):
        return (*shape[:-2], -(-shape[-2] // TILE), blocks)
    if block_of(format) == "tensor":
        return ()
    return (*shape[:-1], -(-blocks // 4) if format.scale_layout == "packed" else blocks)


def scale_dtype(format):
    if is_nv(format):
        return CODES["e4m3"]
    return np.dtype(np.uint8 if is_mx(format) else np.int32 if format.scale_layout == "packed" else np.float32)


def swizzled_places(rows, blocks):
    """Where each scale is in the flat array: tiles of 128 by 4, each stored as [32 rows][4 row groups][4 blocks]."""
    down, across = -(-rows // 128), -(-blocks // 4)
    places = np.arange(down * across * 512).reshape(down, across, 32, 4, 4).transpose(0, 3, 2, 1, 4)
    return places.reshape(128 * down, 4 * across)[:rows, :blocks]


def unpacked(scale):
    """The four exponents of each int32, as [rows, 4 * words]."""
    words = as_rows(scale).astype(np.int64)
    return (words[..., None] >> np.array([0, 8, 16, 24]) & 255).reshape(len(words), 4 * words.shape[1])


def scale_values(format, scale, shape):
    """The stored scales of a y of `shape`, as float64 [rows, blocks]."""
    rows, width = as_rows(np.broadcast_to(0, shape)).shape
    if block_of(format) == "tensor":
        return np.full((rows, 1), scale, np.float64)
    blocks, layout = blocks_in(format, width), format.scale_layout
    if layout == "swizzled":
        scale = scale[swizzled_places(rows, blocks)]
    elif layout == "packed":
        scale = unpacked(scale)[:, :blocks]
    elif is_square(format):
        scale = scale[..., np.arange(shape[-2]) // TILE, :]
    scale = scale.reshape(rows, blocks).astype(np.float64)
    return np.where(scale == 255, np.nan, 2.0 ** (scale - 127)) if is_mx(format) or layout == "packed" else scale


def per_column(format, scales, width):
    block = block_of(format)
    return scales[:, np.zeros(width, int) if isinstance(block, str) else np.arange(width) // block]


def amax(format, sizes):
    """Of an array shaped like y, for each scale of each row: [rows, blocks]."""
    if is_square(format):
        sizes = sizes.copy()
        for top in range(0, sizes.shape[-2], TILE):
            sizes[..., top : top + TILE, :] = sizes[..., top : top + TILE, :].max(-2, keepdims=True)
    sizes = as_rows(sizes)
    block, (rows, width) = block_of(format), sizes.shape
    if isinstance(block, str):
        return np.full((rows, 1), sizes.max(initial=0)) if block == "tensor" else sizes.max(1, initial=0)[:, None]
    return np.pad(sizes, ((0, 0), (0, -width % block))).reshape(rows, blocks_in(format, width), block).max(2)


@np.errstate(divide="ignore")
def scale_for(format, largest, tensor_scale=None):
    if is_nv(format):
        return rounded(np.maximum(largest / (6 * np.float64(tensor_scale)), 2.0**-6))
    if is_fp4(format):
        exponent = np.ceil(np.log2(largest / 6)) if format.rounding == "up" else np.floor(np.log2(largest)) - 2
        return 2.0 ** np.maximum(exponent, -127)
    floor = np.float32(1e-10 if is_mx(format) else format.amax_floor)
    scale = np.maximum(np.maximum(largest, np.float64(floor)) / LARGEST[format.dtype], 2.0**-126)
    return 2.0 ** np.ceil(np.log2(scale)) if is_pow2(format) else scale


@np.errstate(all="ignore")
def dequantized(format, data, scale, tensor_scale=None):
    values = data_values(format, data)
    rows, outer = as_rows(values), np.float64(tensor_scale) if is_nv(format) else 1
    scales = per_column(format, scale_values(format, scale, values.shape), rows.shape[1])
    return (rows * scales * outer).reshape(values.shape)


@np.errstate(all="ignore")
def perhaps_in_bfloat16(y):
    """Bounds that hold y both as it is and after it is rounded to bfloat16."""
    ends = [y.value - y.error, y.value + y.error]
    ends += [end.astype(np.float32).astype(ml_dtypes.bfloat16).astype(np.float64) for end in ends]
    low, high = np.min(ends, 0), np.max(ends, 0)
    return Bounded((low + high) / 2, (high - low) / 2, y.precision)


def assert_between(got, low, high, what):
    assert_everywhere(np.asarray((low <= got) & (got <= high)), what, got=got, low=low, high=high)


def _assert_tensor_scale(got, least, most, given):
    assert (got.shape, got.dtype) == ((), np.float32)
    if given is not None:
        assert got == np.float32(given), "tensor_scale"
    elif most == 0:
        assert got == 1, "tensor_scale"
    elif not (least == 0 and got == 1):
        low, high = np.clip([least / 2688 * (1 - ULP), most / 2688 * (1 + ULP)], 2.0**-120, 2.0**117)
        assert_between(got, low, high, "tensor_scale")


def assert_quantized(format, data, scale, seen, y, *, tensor_scale=None, given=None, live=None, keeps=False):
    """`data`, `scale` and the amax `seen` follow from some float32 values within the bounds of `y`, a Bounded."""
    shape = y.value.shape
    assert (data.shape, scale.shape) == (data_shape(format, shape), scale_shape(format, shape))
    assert (data.dtype, scale.dtype) == (data_dtype(format), scale_dtype(format))
    value = as_rows(y.value)
    error = as_rows(y.error) + np.abs(value - value.astype(np.float32))
    least, most = np.maximum(np.abs(value) - error, 0), np.abs(value) + error
    live = np.ones(len(value), bool) if live is None else live
    scales, slack = scale_values(format, scale, shape), 0 if is_pow2(format) else 2 * ULP
    low, high = (amax(format, sizes.reshape(shape))[live] for sizes in (least, most))

    if is_nv(format):
        _assert_tensor_scale(tensor_scale, least.max(initial=0), most.max(initial=0), given)
        low, high = (scale_for(format, end, tensor_scale) for end in (low * (1 - slack), high * (1 + slack)))
        assert_between(scales[live], low, high, "scale")
        scales = scales * np.float64(tensor_scale)
    elif given is None:
        assert_between(
            scales[live], scale_for(format, low) * (1 - slack), scale_for(format, high) * (1 + slack), "scale"
        )
    else:
        assert scale == np.float32(given)
    assert is_nv(format) or tensor_scale is None
    if block_of(format) == "tensor":
        assert (seen.shape, seen.dtype) == ((), np.float32)
        assert_between(seen, least.max(initial=0), most.max(initial=0), "amax")
        assert 0 < scale < np.inf
    else:
        assert seen is None
    if format.scale_layout == "swizzled":
        assert not np.delete(scale.view(np.uint8), swizzled_places(*scales.shape).ravel()).any(), "the tiles' filling"
    if format.scale_layout == "packed":
        assert not unpacked(scale)[live if keeps else slice(None), scales.shape[1] :].any(), "the words' filling"

    codes, divisor = as_rows(data_values(format, data)), per_column(format, scales[live], value.shape[1])
    reach = (error + 2 * slack * most)[live]  # the reciprocal and the product round too
    low, high = (rounded((value[live] + side * reach) / divisor, element_of(format)) for side in (-1, 1))
    assert_between(codes[live], low, high, "data")
    if not keeps:
        assert not codes[~live].any(), "padding rows"
        assert_between(scales[~live], 2.0**-127, np.finfo(np.float32).max, "scales of padding rows")
