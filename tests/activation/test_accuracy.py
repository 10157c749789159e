"""The documented bounds on f and f' alone, and what becomes of NaN and infinity."""

import ml_dtypes
import numpy as np
import pytest

from tests.support.bounded import DOUBLE, SINGLE, Bounded
from tests.support.cases import BF16, CLAMP_POSITIONS, DTYPES, F16, F32, F64, GATED, SUBJECTS, UNARY, describe, inputs
from tests.support.checks import backward, download, forward
from tests.support.compare import assert_everywhere, assert_within, ulp, within

ALONE = [*UNARY, "situ_glu"]


def value_and_slope(backend, subject, a, **options):
    a = a.reshape(-1, 64)
    arrays = {"dy": np.ones_like(a), "x": a}
    if subject.gated:
        arrays["up"], options["up_cap"] = np.ones_like(a), None
    value = backend.get(forward(backend, subject.op, arrays, **options))
    return value.ravel(), backend.get(backward(backend, subject.op, arrays, **options).x).ravel()


def sweep(dtype):
    """Every 16-bit input; for wider types, the working range densely and all magnitudes sparsely."""
    if dtype.itemsize == 2:
        return np.arange(65536, dtype=np.uint16).view(dtype)
    rng = np.random.default_rng(0)
    magnitudes = 10.0 ** (rng.uniform(-44, 38.5, 8188) if dtype == F32 else rng.uniform(-100, 100, 8188))
    positive = np.concatenate([np.linspace(0, 20, 20480), np.linspace(20, 800, 4096), magnitudes])
    positive = np.append(positive, [np.inf, np.nan, 2.0**-126, float(np.finfo(F32).max)])
    return np.concatenate([positive, -positive]).astype(dtype)


def tolerance(exact, dtype, is_slope, cancels=False):
    precision = DOUBLE if dtype == F64 else SINGLE
    if dtype.itemsize == 2:
        return ulp(exact, dtype) + precision.absolute * (is_slope + cancels)
    return precision.relative * np.abs(exact) + precision.absolute * (1 + cancels)


@np.errstate(all="ignore")
def assert_accurate(got, a, function, is_slope, cancels=False):
    a = a.astype(F64)
    exact = function(a)
    ok = within(got, exact, tolerance(exact, got.dtype, is_slope, cancels))
    at_zero = function(np.zeros(1))
    ok |= (np.abs(a) < 2.0**-126) & within(got, at_zero, tolerance(at_zero, got.dtype, is_slope))
    ok |= (np.abs(exact) < 1e-30) & (got == 0)

    far = function(np.sign(a) * 1e100)
    limit = np.where(np.abs(far) > 1e40, far * np.inf, far)
    reaches_limit = within(got, limit, np.where(np.isinf(limit), 0, tolerance(limit, got.dtype, is_slope)))
    ok = np.where(np.isinf(a), reaches_limit | np.isnan(got), ok)
    assert_everywhere(ok, "f'" if is_slope else "f", a=a, got=got, exact=exact)


@pytest.mark.parametrize("dtype", DTYPES, ids=describe)
@pytest.mark.parametrize("name", ALONE)
@pytest.mark.thorough(cover=True)
def test_bounds(backend, name, dtype):
    a = sweep(dtype)
    value, slope = value_and_slope(backend, SUBJECTS[name], a)
    exact_value, exact_slope = SUBJECTS[name].function.bind({})
    assert_accurate(value, a, exact_value, is_slope=False, cancels=SUBJECTS[name].function.cancels)
    assert_accurate(slope, a, exact_slope, is_slope=True, cancels=SUBJECTS[name].function.cancels)


@pytest.mark.parametrize("as_arrays", [False, True], ids=["numbers", "arrays"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("snake", {"alpha": 3.7, "beta": 0.3}),
        ("snake", {"alpha": 0.01, "beta": -0.01}),
        ("xielu", {"alpha_p": 0.1, "alpha_n": 1.9, "beta": -0.7, "eps": -0.25}),
        ("silu", {"alpha": 1.0}),
        ("leaky_relu", {"slope": -0.3}),
        ("situ_glu", {"gate_cap": 4.0}),
    ],
    ids=describe,
)
@pytest.mark.thorough(cover=True)
def test_bounds_with_other_parameters(backend, name, options, as_arrays):
    subject, a = SUBJECTS[name], sweep(F32)
    a = np.where((np.abs(a) > 1e-30) & (np.abs(a) < 1e18), a, 1)
    options = {key: float(F32.type(value)) for key, value in options.items()}
    given = {key: backend.put(np.array(value, F32)) if as_arrays else value for key, value in options.items()}
    results, function = value_and_slope(backend, subject, a, **given), subject.function
    for got, part in zip(results, (function.value, function.slope), strict=True):
        with np.errstate(all="ignore"):
            exact = function.at(part, Bounded.load(a, SINGLE), **options)
        # Where one rounding moves the angle by a part of a turn, the sine may have any value.
        is_lost = np.abs(a * options["alpha"]) > 1e5 if name == "snake" else False
        swing = 2 * max(1, options.get("alpha", 1)) / abs(options.get("beta", 1))
        assert_within(got, exact.value, exact.error + swing * is_lost)


CURVED = ["squared_relu", "sqrtsoftplus", "snake", "xielu"]


@pytest.mark.parametrize("name", CURVED)
def test_curved_functions_up_to_the_largest_float64(backend, name):
    a = np.resize([sign * size for sign in (1, -1) for size in (1e110, 1.3e154, 1e300, 1e308)], 65536)
    for got, function in zip(
        value_and_slope(backend, SUBJECTS[name], a), SUBJECTS[name].function.bind({}), strict=True
    ):
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(got, function(a), rtol=1e-13, atol=2e-15)


@pytest.mark.parametrize("name", [name for name in ALONE if name not in CURVED])
def test_finite_up_to_the_largest_float64(backend, name):
    # Beyond the sweep the reference itself overflows, but every function has long been a straight line.
    largest = float(ml_dtypes.finfo(F64).max)
    a = np.resize([sign * size for sign in (1, -1) for size in (1e110, 1e160, 1e300, largest)], 65536)
    value, slope = value_and_slope(backend, SUBJECTS[name], a)
    far_value, far_slope = (f(np.sign(a) * 1e100) for f in SUBJECTS[name].function.bind({}))
    np.testing.assert_allclose(
        value, np.where(np.abs(far_value) > 1e50, far_slope * a, far_value), rtol=1e-13, atol=1e-15
    )
    np.testing.assert_allclose(slope, far_slope, rtol=1e-13, atol=1e-15)


def nan_positions(backend, subject, arrays, **options):
    results = download(backend, backward(backend, subject.op, arrays, **options))
    results["y"] = backend.get(forward(backend, subject.op, arrays, **options))
    return {name: np.argwhere(np.isnan(result)).tolist() for name, result in results.items()}


@pytest.mark.parametrize("name", [name for name in GATED if name != "identity.gated"])
def test_nan_gate_of_every_op(backend, name):
    arrays = inputs(GATED[name], (7, 40))
    arrays["x"][2, 3], arrays["x"][2, 43] = np.nan, 0.5
    assert nan_positions(backend, GATED[name], arrays) == {"y": [[2, 3]], "x": [[2, 3], [2, 43]]}


@pytest.mark.parametrize(("clamp_at", "dtype"), list(zip(CLAMP_POSITIONS, (BF16, F16, F32), strict=True)), ids=describe)
@pytest.mark.parametrize("name", ["swiglu", "reglu"])
def test_nan_passes_clamps(backend, name, clamp_at, dtype):
    arrays = inputs(GATED[name], (7, 40), dtype, bias=F32, scale=F32)
    arrays["bias"][:] = 0
    arrays["x"][2, 3], arrays["x"][2, 43] = np.nan, 0.5
    arrays["x"][5, 6], arrays["x"][5, 46] = 0.5, np.nan
    found = nan_positions(backend, GATED[name], arrays, limit=2, clamp_at=clamp_at)
    # dup holds a NaN up only in the clamp's mask, so either answer is right there.
    assert [at for at in found["x"] if at != [5, 46]] == [[2, 3], [2, 43], [5, 6]]
    assert [at for at in found["bias"] if at != [46]] == [[3], [6], [43]]
    assert (found["y"], found["row_scale"]) == ([[2, 3], [5, 6]], [[2], [5]])


@pytest.mark.parametrize(
    ("name", "at", "reached"),
    [
        ("x", (1, 3), {"y": [[1, 1]], "x": [[1, 1]], "bias": [[1]], "row_scale": [[1]]}),
        ("dy", (1, 1), {"y": [], "x": [[1, 1], [1, 3]], "bias": [[1], [3]], "row_scale": [[1]]}),
        ("bias", 2, {"y": [[0, 0], [1, 0]], "x": [[0, 0], [1, 0]], "bias": [[0]], "row_scale": [[0], [1]]}),
        (
            "row_scale",
            0,
            {"y": [[0, 0], [0, 1]], "x": [[0, j] for j in range(4)], "bias": [[j] for j in range(4)], "row_scale": []},
        ),
    ],
    ids=["up", "dy", "up_bias", "row_scale"],
)
def test_nan_reaches_only_the_formulas_that_contain_it(backend, name, at, reached):
    arrays = inputs(GATED["swiglu"], (2, 2), bias=F32, scale=F32)
    arrays[name][at] = np.nan
    assert nan_positions(backend, GATED["swiglu"], arrays) == reached


@pytest.mark.parametrize("clamp_at", CLAMP_POSITIONS)
def test_gradient_beyond_a_clamp_is_exactly_0(backend, clamp_at):
    arrays = {"dy": np.resize(np.array([np.inf, np.nan, 1], F32), (7, 40)), "x": np.full((7, 80), 20, F32)}
    arrays["x"][::2, 40:] = -20
    assert not backend.get(backward(backend, GATED["swiglu"].op, arrays, limit=2, clamp_at=clamp_at).x).any()
