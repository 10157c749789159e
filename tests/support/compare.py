"""Comparisons of host arrays that say where they fail."""

import ml_dtypes
import numpy as np


@np.errstate(all="ignore")
def ulp(value, dtype):
    """The spacing of `dtype` at each value."""
    info = ml_dtypes.finfo(dtype)
    exponent = np.frexp(np.maximum(np.abs(value), float(info.smallest_normal)))[1]
    return np.ldexp(float(info.eps), exponent - 1)


@np.errstate(all="ignore")
def within(got, exact, tolerance):
    """Elementwise. NaN matches only NaN; an infinity matches a value that the tolerance takes out of range."""
    largest = float(ml_dtypes.finfo(got.dtype).max)
    got = got.astype(np.float64)
    overflowed = np.isinf(got) & (np.sign(got) == np.sign(exact)) & (np.abs(exact) + tolerance > largest)
    return (np.abs(got - exact) <= tolerance) | (got == exact) | overflowed | (np.isnan(got) & np.isnan(exact))


def assert_everywhere(ok, what, **context):
    if not np.all(ok):
        first = tuple(int(i) for i in np.argwhere(~np.asarray(ok))[0])
        details = ", ".join(f"{name}={np.broadcast_to(a, ok.shape)[first]}" for name, a in context.items())
        raise AssertionError(f"{what}: {np.count_nonzero(~ok)} of {ok.size} wrong, first at {first}: {details}")


def assert_within(got, exact, tolerance, what="result"):
    assert got.shape == np.shape(exact), what
    assert_everywhere(within(got, exact, tolerance), what, got=got, exact=exact, tolerance=tolerance)


def assert_matches(got, expected, what="result"):
    """`got` is `expected`, a Bounded, after one rounding at the store."""
    store = ulp(np.abs(expected.value) + expected.error, got.dtype) / 2
    exactly_zero = (expected.value == 0) & (expected.error == 0)
    assert_within(got, expected.value, np.where(exactly_zero, 0.0, expected.error + store), what)


def assert_about(got, printed, digits=5):
    """`got` is a constant printed with `digits` decimals, to float32's accuracy and one rounding."""
    exact = np.broadcast_to(np.asarray(printed, np.float64), got.shape)
    assert_within(got, exact, 0.5 * 10.0**-digits + 2e-6 * np.abs(exact) + ulp(exact, got.dtype) / 2)


def assert_same_bits(got, expected, what="result"):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), what
    bits = f"u{got.itemsize}"
    assert_everywhere(got.view(bits) == expected.view(bits), what, got=got, expected=expected)
