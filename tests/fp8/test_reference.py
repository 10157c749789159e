"""The reference itself: it agrees with ml_dtypes, and sees small faults."""

import ml_dtypes
import numpy as np
import pytest

import cupy_act as ca
from tests.fp8 import reference
from tests.fp8.checks import SWIZZLED, assert_of, check_exactly, on_formats
from tests.support.backends import NumPy
from tests.support.bounded import SINGLE, Bounded
from tests.support.cases import normal


@pytest.mark.parametrize("dtype", reference.CODES)
def test_rounding_is_that_of_ml_dtypes(dtype):
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    values = values[np.abs(values) <= reference.LARGEST[dtype]]
    assert np.array_equal(reference.rounded(values, dtype), values.astype(reference.CODES[dtype]).astype(np.float64))


def test_the_swizzle_is_the_documented_one():
    i, j = np.ogrid[:300, :7]
    documented = 512 * (i // 128 * 2 + j // 4) + 16 * (i % 32) + 4 * (i % 128 // 32) + j % 4
    assert np.array_equal(reference.swizzled_places(300, 7), documented)


def test_rounding_to_fp4_is_that_of_ml_dtypes():
    values = np.arange(-6 * 64, 6 * 64 + 1) / 64
    codes = values.astype(ml_dtypes.float4_e2m1fn)
    assert np.array_equal(reference.rounded(values, "e2m1"), codes.astype(np.float64))
    assert np.array_equal(reference.E2M1[codes.view(np.uint8)], codes.astype(np.float64))


@on_formats()
@pytest.mark.parametrize("what", ["data", "scale"])
def test_one_wrong_step_is_seen(format, what):
    x = normal((3, 40))
    q = ca.identity.quantize(x, format=format)
    assert_of(NumPy(), q, Bounded.load(x, SINGLE))
    if what == "data":
        q.data.view(np.uint8)[-1, -1] ^= 1
    elif q.scale.dtype == np.float32:
        q.scale.flat[0] *= 1.000001
    else:
        q.scale.view(f"u{q.scale.itemsize}").flat[0] -= 1
    with pytest.raises(AssertionError, match=what):
        assert_of(NumPy(), q, Bounded.load(x, SINGLE))


def test_the_allowance_for_bfloat16_is_one_rounding():
    y = reference.perhaps_in_bfloat16(Bounded.load(np.array([1, 1 + 2.0**-9, -1 - 3 * 2.0**-9, 0]), SINGLE))
    assert (y.value - y.error).tolist() == [1, 1, -1 - 2.0**-7, 0]
    assert (y.value + y.error).tolist() == [1, 1 + 2.0**-9, -1 - 3 * 2.0**-9, 0]


def test_a_dirty_tile_is_seen():
    x = normal((3, 40))
    data, scale, seen = check_exactly(NumPy(), x, SWIZZLED)
    scale[-1] = 1
    with pytest.raises(AssertionError, match="filling"):
        reference.assert_quantized(SWIZZLED, data, scale, seen, Bounded.load(x, SINGLE))
