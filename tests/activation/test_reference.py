"""The reference is the judge of everything else, so it is checked against mpmath and finite differences."""

import mpmath as mp
import numpy as np
import pytest

from cupy_act._core.catalogue import UNARY_OPS
from tests.support.cases import (
    BF16,
    BLEND,
    CLAMP_POSITIONS,
    F32,
    F64,
    SUBJECTS,
    SWIGLU,
    describe,
    inputs,
    normal,
    parameter,
)
from tests.support.compare import assert_matches, ulp
from tests.support.reference import FUNCTIONS, gate_and_up_columns, live_rows_and_experts

TEXTBOOK = {
    "silu": lambda a: a / (1 + mp.exp(-a)),
    "quick_gelu": lambda a: a / (1 + mp.exp(-1.702 * a)),
    "gelu": lambda a: a * (1 + mp.erf(a / mp.sqrt(2))) / 2,
    "gelu_tanh": lambda a: a * (1 + mp.tanh(mp.sqrt(2 / mp.pi) * (a + 0.044715 * a**3))) / 2,
    "relu": lambda a: max(a, 0),
    "squared_relu": lambda a: max(a, 0) ** 2,
    "sigmoid": lambda a: 1 / (1 + mp.exp(-a)),
    "situ": lambda a: 4 * mp.tanh(a / 4) / (1 + mp.exp(-a)),
    "tanh": mp.tanh,
    "softplus": lambda a: mp.log(1 + mp.exp(a)),
    "mish": lambda a: a * mp.tanh(mp.log(1 + mp.exp(a))),
    "identity": lambda a: a,
    "leaky_relu": lambda a: max(a, 0.01 * a),
    "relu6": lambda a: min(max(a, 0), 6),
    "hardswish": lambda a: a * min(max(a + 3, 0), 6) / 6,
    "laplace": lambda a: (1 + mp.erf((a - 0.707107) / (0.282095 * mp.sqrt(2)))) / 2,
    "gelu_10": lambda a: min(a * mp.ncdf(a), 10),
    "sqrtsoftplus": lambda a: mp.sqrt(mp.log1p(mp.exp(a))),
    "snake": lambda a: a + mp.sin(a) ** 2 / (1 + mp.mpf(1e-9)),
    "xielu": lambda a: a / 2 + 0.8 * (a * a if a > 0 else mp.expm1(min(a, mp.mpf(-1e-6))) - a),
}


def test_every_function_of_the_catalogue_has_a_reference():
    assert FUNCTIONS.keys() >= UNARY_OPS.keys()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_slope_against_finite_differences(name):
    value, slope = FUNCTIONS[name].bind({})
    points, step = np.linspace(-9.9, 9.95, 60), 1e-5
    np.testing.assert_allclose(slope(points), (value(points + step) - value(points - step)) / (2 * step), atol=1e-8)


@pytest.mark.parametrize("name", TEXTBOOK)
def test_value_and_slope_against_mpmath(name):
    points = np.concatenate([np.linspace(-9.9, 9.95, 60), [-40, -20, -1e-9, 1e-9, 20, 40]])
    with mp.workdps(60):
        values = [float(TEXTBOOK[name](mp.mpf(a))) for a in points]
        slopes = [float(mp.diff(TEXTBOOK[name], mp.mpf(a))) for a in points]
    for function, exact in zip(FUNCTIONS[name].bind({}), (values, slopes), strict=True):
        np.testing.assert_allclose(function(points), exact, rtol=2e-14, atol=2e-16)  # a fifth of float64's bound


def assert_gradients_are_derivatives(subject, arrays, **options):
    for name, gradient in subject.expected(arrays, **options).items():
        if name != "y":
            step = 1e-6 * normal(arrays[name].shape, F64, seed=9)
            above, below = (
                subject.expected(arrays | {name: arrays[name] + side * step}, **options)["y"].value for side in (1, -1)
            )
            difference = np.sum(arrays["dy"] * (above - below)) / 2
            assert np.sum(gradient.value * step) == pytest.approx(difference, rel=1e-6), name


@pytest.mark.parametrize("clamp_at", CLAMP_POSITIONS)
@pytest.mark.parametrize("name", ["swiglu", "situ_glu"])
@pytest.mark.parametrize("separate", [False, True])
def test_gradients_against_finite_differences(name, clamp_at, separate):
    extra = {"separate": True, "up_bias": F64} if separate else {}
    layout = {} if separate else {"interleave": 2, "gate_first": False}
    arrays = inputs(SUBJECTS[name], (2, 3, 6), F64, bias=F64, scale=F64, mask=bool, **extra)
    assert_gradients_are_derivatives(SUBJECTS[name], arrays, limit=1.5, offset=0.5, clamp_at=clamp_at, **layout)


@pytest.mark.parametrize(
    ("shape", "counts"), [((7, 4), {"group_sizes": np.array([2, 0, 3])}), ((3, 4, 4), {"row_counts": [4, 0, 1]})]
)
def test_gradients_per_expert(shape, counts):
    arrays = inputs(SWIGLU, shape, F64, scale=F64) | {"bias": normal((3, 8), F64)} | counts
    assert_gradients_are_derivatives(SWIGLU, arrays)
    assert not SWIGLU.expected(arrays)["bias"].value[1].any()


@pytest.mark.parametrize("shape", [(), (6,), (2, 1), (2, 6)], ids=describe)
@pytest.mark.parametrize("name", ["swiglu", "situ_glu", "leaky_relu", "snake.gated", "xielu", "blend"])
def test_gradients_of_parameters(name, shape):
    subject = SUBJECTS.get(name, BLEND)
    arrays = inputs(subject, (2, 9, 6), F64, bias=F64, scale=F64, mask=bool)
    for seed, key in enumerate([*subject.function.parameters, *subject.defaults]):
        arrays[key] = np.asarray(parameter(shape, F64, seed) * (-1 if key == "eps" else 1))
    options = {"limit": 1.2, "offset": 0.5, "clamp_at": CLAMP_POSITIONS[len(shape) % (2 if subject is BLEND else 3)]}
    assert set(subject.expected(arrays)) == set(arrays) - {"dy", "row_mask"} | {"y"}
    assert_gradients_are_derivatives(subject, arrays, **options if subject.gated else {})


def test_live_rows_and_experts():
    live, expert = live_rows_and_experts((6, 4), row_mask=[1, 0, 1, 1, 1, 1], group_sizes=[2, -1, 3])
    assert (live.tolist(), expert[:5].tolist()) == ([1, 0, 1, 1, 1, 0], [0, 0, 2, 2, 2])
    live, expert = live_rows_and_experts((3, 2, 4), row_counts=[1, -1, 9])
    assert (live.tolist(), expert.tolist()) == ([1, 0, 0, 0, 1, 1], [0, 0, 1, 1, 2, 2])


def test_column_map():
    assert np.array_equal(gate_and_up_columns(4), [[0, 1], [2, 3]])
    assert np.array_equal(gate_and_up_columns(8, 2, gate_first=False), [[2, 3, 6, 7], [0, 1, 4, 5]])


@pytest.mark.parametrize(("dtype", "steps"), [(BF16, 1), (F32, 200)])
@pytest.mark.parametrize("name", ["y", "x", "bias", "row_scale"])
def test_tolerances_pass_one_rounding_and_little_more(name, dtype, steps):
    expected = SWIGLU.expected(inputs(SWIGLU, (5, 40), dtype, bias=dtype, scale=dtype), limit=2)[name]
    assert_matches(expected.value.astype(dtype), expected)
    with pytest.raises(AssertionError):
        assert_matches((expected.value + steps * ulp(expected.value, dtype)).astype(dtype), expected)
