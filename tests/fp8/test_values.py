"""Known values, the edges of the scales' range, NaN and infinity, and every 16-bit conversion."""

import numpy as np
import pytest

import cupy_act as ca
from tests.fp8 import reference
from tests.fp8.checks import (
    BLOCKS,
    SWIZZLED,
    TENSOR,
    check_exactly,
    download,
    on_each_kernel,
    on_formats,
    put_codes,
    quantize,
    stored_values,
)
from tests.fp8.reference import CODES, LARGEST
from tests.support.cases import BF16, F16, F32, normal, ones_and_twos
from tests.support.compare import assert_about, assert_same_bits, assert_within

POW2 = ca.FP8(block=32, pow2=True)


def results(backend, op, x, format, given=None, **options):
    data, scale, seen = download(backend, quantize(backend, op, {"x": x}, format, given, **options))
    return data.astype(F32), scale, seen


def full(value, width=200):
    return np.full((2, width), value, F32)


@on_each_kernel
def test_zeros_get_a_positive_scale(backend, format):
    data, scale, _ = check_exactly(backend, full(0), format)
    assert not data.astype(F32).any()
    assert (reference.scale_values(format, scale, data.shape) > 0).all()


@pytest.mark.parametrize(("dtype", "expected"), [("e4m3", 448), ("e5m2", 1024)])
def test_a_scale_of_one(backend, dtype, expected):
    data, scale, seen = results(backend, ca.swiglu, full(32, 400), ca.FP8(dtype, "tensor"), 1)
    assert (set(data.flat), scale, seen) == ({expected}, 1, 1024)


@pytest.mark.parametrize(
    ("op", "x", "format", "given", "scale", "data"),
    [
        (ca.swiglu, ones_and_twos((2,), 200), POW2, None, 2.0**-8, 384),
        (ca.identity, full(300), POW2, None, 1, 288),
        (ca.identity, full(0), POW2, None, 2.0**-42, 0),
        (ca.identity, full(448), POW2, None, 1, 448),
        (ca.identity, full(np.nextafter(np.float32(448), np.inf)), POW2, None, 2, 224),
        (ca.identity, full(3), TENSOR, 2, 2, 1.5),
        (ca.identity, full(1), ca.FP8(block=32, pow2=True, amax_floor=896), None, 2, 0.5),
        (ca.identity, full(0), ca.FP8(amax_floor=0), None, 2.0**-126, 0),
    ],
)
def test_data_and_scale_agree(backend, op, x, format, given, scale, data):
    got_data, got_scale, _ = results(backend, op, x, format, given)
    assert (set(got_data.flat), set(got_scale.flat)) == ({data}, {scale})


def test_a_floor_of_minus_zero_is_zero():
    assert not np.signbit(ca.FP8("e5m2", 64, pow2=True, amax_floor=-0.0).amax_floor)  # kernels compare its bits


def test_the_limit_is_not_lost(backend):
    q = quantize(backend, ca.swiglu, {"x": full(20, 400)}, BLOCKS, limit=10)
    assert_about(backend.get(q.dequantize()), 99.9955, digits=4)


def test_y_is_not_rounded_to_the_input_dtype(backend):
    x = np.repeat(np.array([[1.5, 3]], BF16), 200, axis=1)
    q = quantize(backend, ca.swiglu, {"x": x, "row_scale": np.ones(1, F32)}, TENSOR)
    assert_about(backend.get(q.amax), 3.67909)


def test_swizzled_scales_are_padded_with_zeros(backend):
    backend.poison_pool()
    assert results(backend, ca.identity, np.ones((1, 32), F32), SWIZZLED)[1].tolist() == [119] + [0] * 511


@pytest.mark.parametrize("pow2", [False, True])
@pytest.mark.parametrize("dtype", CODES)
def test_scales_over_the_whole_range(backend, dtype, pow2):
    """Each power of two, and both sides of where a `pow2` scale doubles."""
    edge = np.float32(1.75)
    mantissas = np.array([1, np.nextafter(edge, 0), edge, np.nextafter(edge, 2), np.nextafter(np.float32(2), 0)], F32)
    x = np.zeros((254, 5, 32), F32)
    x[..., 7] = np.ldexp(mantissas, np.arange(-126, 128)[:, None]) * np.array([1, -1, 1, -1, 1], F32)
    check_exactly(backend, x.reshape(254, 160), ca.FP8(dtype, 32, pow2=pow2, amax_floor=0))


@on_formats(
    "128",
    "32-pow2",
    "mx-e5m2",
    "swizzled",
    "row",
    "row-e5m2-pow2",
    "tensor",
    "tensor-e5m2-pow2",
    "square",
    "packed",
    "mxfp4",
    "mxfp4-down-swizzled",
    "nvfp4",
)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_stays_so_and_spoils_only_its_scale(backend, format, bad):
    x = normal((3, 200))
    spoiled = x.copy()
    spoiled[1, 133] = bad
    clean, q = (ca.identity.quantize(backend.put(array), format=format) for array in (x, spoiled))
    y = backend.get(q.dequantize())
    assert not np.isfinite(y[1, 133])
    assert not np.isfinite(stored_values(backend, q)[1, 133])
    apart = reference.per_column(format, reference.amax(format, 1.0 * ~np.isfinite(spoiled)), 200) == 0
    apart &= not reference.is_nv(format)  # all share its tensor scale
    assert_same_bits(y[apart], backend.get(clean.dequantize())[apart])


@pytest.mark.parametrize("dtype", CODES)
def test_only_a_given_scale_saturates_infinity(backend, dtype):
    x = full(1)
    x[0, :2] = np.inf, -np.inf
    data, _, seen = results(backend, ca.identity, x, ca.FP8(dtype, "tensor"), 2)
    assert (*data[0, :3], seen) == (LARGEST[dtype], -LARGEST[dtype], 0.5, np.inf)
    x = x.copy()
    x[1, 5] = np.nan
    data, _, seen = results(backend, ca.identity, x, ca.FP8(dtype, "tensor"), 2)
    assert np.array_equal(np.isnan(data), np.isnan(x))
    assert np.isnan(seen)


@pytest.mark.parametrize("source", [F16, BF16], ids=str)
@pytest.mark.parametrize("dtype", CODES)
@np.errstate(invalid="ignore")
def test_every_16_bit_input_converts_as_in_ml_dtypes(backend, source, dtype):
    x = np.arange(1 << 16, dtype=np.uint16).view(source).reshape(64, 1024)
    data = download(backend, quantize(backend, ca.identity, {"x": x}, ca.FP8(dtype, "tensor"), 1))[0]
    expected = np.clip(x.astype(F32), -LARGEST[dtype], LARGEST[dtype]).astype(CODES[dtype])
    is_nan = np.isnan(x.astype(F32))
    assert np.isnan(data[is_nan].astype(F32)).all()
    assert_same_bits(data[~is_nan], expected[~is_nan])


@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.parametrize("as_bytes", [False, True])
def test_every_code_dequantizes(backend, dtype, as_bytes):
    codes = np.arange(256, dtype=np.uint8).view(CODES[dtype]).reshape(2, 128)
    data = backend.put(codes.view(np.uint8)) if as_bytes else put_codes(backend, codes)
    q = ca.Quantized(data, backend.put(np.array(0.5, F32)), format=ca.FP8(dtype, "tensor"))
    assert_within(backend.get(q.dequantize()), codes.astype(np.float64) / 2, 0)
