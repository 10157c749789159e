"""The reference itself: it agrees with ml_dtypes, and sees small faults."""

import numpy as np
import pytest

from tests.fp8 import reference
from tests.fp8.checks import SWIZZLED, check_exactly, on_formats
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


@on_formats()
@pytest.mark.parametrize("what", ["data", "scale"])
def test_one_wrong_step_is_seen(format, what):
    x = normal((3, 40))
    data, scale, seen = check_exactly(NumPy(), x, format)
    if what == "data":
        data.view(np.uint8)[-1, -1] ^= 1
    else:
        scale.flat[0] = scale.flat[0] + 1 if reference.is_mx(format) else scale.flat[0] * 1.000001
    with pytest.raises(AssertionError, match=what):
        reference.assert_quantized(format, data, scale, seen, Bounded.load(x, SINGLE))


def test_a_dirty_tile_is_seen():
    x = normal((3, 40))
    data, scale, seen = check_exactly(NumPy(), x, SWIZZLED)
    scale[-1] = 1
    with pytest.raises(AssertionError, match="filling"):
        reference.assert_quantized(SWIZZLED, data, scale, seen, Bounded.load(x, SINGLE))
