"""Values and slopes of every function and operator, and of random formulas, against mpmath."""

import functools
import random

import numpy as np
import pytest

import cupy_act as ca
from tests.define.support import curve, defined, exact, switch
from tests.support.cases import F32, F64, STAR_RELU, describe, inputs
from tests.support.checks import check
from tests.support.compare import assert_within

NAN = float("nan")
BOUNDS = {F32: (2e-6, 5e-7), F64: (1e-13, 1e-15)}
POINTS = np.linspace(-3.05, 3.1, 24).astype(F32)  # none is at a kink
POSITIVE = np.geomspace(0.01, 30, 24).astype(F32)

ANYWHERE = {
    **{
        name: lambda m, x, name=name: getattr(m, name)(x)
        for name in ("exp", "expm1", "sin", "cos", "tanh", "erf", "sigmoid", "softplus", "relu", "abs")
    },
    "minimum": lambda m, x: m.minimum(x, x * x),
    "maximum": lambda m, x: m.maximum(0.5, x),
    "where": lambda m, x: m.where(x < 1, m.sin(x), 2 * x),
    "add": lambda m, x: (2 + x) + (x + 1),
    "sub": lambda m, x: (2 - x) - (x - 1),
    "mul": lambda m, x: 2 * x * (x * 3),
    "div": lambda m, x: 2 / x + (x / 4) / (4 + x),
    "signs": lambda m, x: -abs(+x),
    "whole_powers": lambda m, x: x**0 + x**1 + x**2 + x**7,
    "negative_power": lambda m, x: x**-3,
    "long_power": lambda m, x: x**17,
    "power_of_a_number": lambda m, x: 2**x,
    "conditions_as_numbers": lambda m, x: x * (x > 0) + (x <= -1),
    "joined_conditions": lambda m, x: m.where((x > -2) & (x < -1) | (x >= 1), x, 0.25),
    "constant_calls": lambda m, x: x * m.sqrt(2) + m.exp(1),
    "chain": lambda m, x: m.tanh(m.softplus(x)) * m.erf(m.sin(x)),
}
ABOVE_ZERO = {
    **{name: lambda m, x, name=name: getattr(m, name)(x) for name in ("log", "log1p", "sqrt")},
    "half_power": lambda m, x: x**0.5,
    "real_power": lambda m, x: x**-1.25,
    "power_of_x": lambda m, x: x ** (x / 16),
}
# As written, each of these cancels or overflows in float32.
TAILS = {
    "1+tanh": lambda m, x: 1 + m.tanh(x),
    "1-tanh": lambda m, x: 1 - m.tanh(x),
    "erf+1": lambda m, x: m.erf(x / 8) + 1,
    "1-erf": lambda m, x: 1 - m.erf(x / 8),
    "1-sigmoid": lambda m, x: 1 - m.sigmoid(x),
    "exp-1": lambda m, x: m.exp(x / 2**30) - 1,
    "1-exp": lambda m, x: 1 - m.exp(x / 2**30),
    "log(1+z)": lambda m, x: m.log(1 + x / 2**30),
    "log(1+exp)": lambda m, x: m.log(1 + m.exp(4 * x)),
    "exp/(1+exp)": lambda m, x: m.exp(4 * x) / (1 + m.exp(4 * x)),
}
SMOOTH = ANYWHERE | ABOVE_ZERO
# Each has its points, then its values and slopes there.
EDGES = {
    "minimum_to_first": (lambda m, x: m.minimum(2 * x, x + 1), [1], [2], [2]),
    "maximum_to_first": (lambda m, x: m.maximum(2 * x, x + 1), [1], [2], [2]),
    "minimum_to_constant": (lambda m, x: m.minimum(1, x), [1, 0, NAN], [1, 0, NAN], [0, 1, NAN]),
    "maximum_to_constant": (lambda m, x: m.maximum(1, x), [1, 2, NAN], [1, 2, NAN], [0, 1, NAN]),
    "abs": (lambda m, x: m.abs(x), [0, -0.0, -2, NAN], [0, 0, 2, NAN], [0, 0, -1, NAN]),
    "relu": (lambda m, x: m.relu(x), [0, NAN], [0, NAN], [0, NAN]),
    "lt": (lambda m, x: x < 1, [0, 1, 2], [1, 0, 0], [0, 0, 0]),
    "le": (lambda m, x: x <= 1, [0, 1, 2], [1, 1, 0], [0, 0, 0]),
    "gt": (lambda m, x: x > 1, [0, 1, 2], [0, 0, 1], [0, 0, 0]),
    "ge": (lambda m, x: x >= 1, [0, 1, 2], [0, 1, 1], [0, 0, 0]),
    "eq": (lambda m, x: x == 1, [0, 1, 2], [0, 1, 0], [0, 0, 0]),
    "ne": (lambda m, x: x != 1, [0, 1, 2], [1, 0, 1], [0, 0, 0]),
    "not": (lambda m, x: False | (True & ~(x > 1)), [0, 1, 2], [1, 1, 0], [0, 0, 0]),
    "untaken_nan": (lambda m, x: x * m.where(x > 0, m.sqrt(x), 2), [-1, 0, 4], [-2, 0, 8], [2, 2, 3]),
    "untaken_overflow": (lambda m, x: m.where(x > 0, x, m.exp(x) - 1), [1e4], [1e4], [1]),
    "untaken_pole": (lambda m, x: m.where(x == 0, 1, m.sin(x) / x), [0], [1], [0]),
    "root_of_relu": (lambda m, x: m.sqrt(m.relu(x)), [-1, 0, 4], [0, 0, 2], [0, 0, 0.25]),
    "root_of_clamp": (lambda m, x: m.sqrt(m.minimum(m.relu(x), 9)), [-1, 4, 16], [0, 2, 3], [0, 0.25, 0]),
    "root_of_negated": (lambda m, x: m.sqrt(1 - m.minimum(x, 1)), [2, -3], [0, 2], [0, -0.25]),
    "root_of_sum": (lambda m, x: m.sqrt(m.relu(x) + m.relu(-1 - x)), [-0.5, 4], [0, 2], [0, 0.25]),
}


@functools.cache
def switch_of(table):
    return switch({"smooth": SMOOTH.values(), "tails": TAILS.values(), "edges": [e[0] for e in EDGES.values()]}[table])


def test_the_tables_cover_the_module():
    assert set(ca.math.__all__) <= set(SMOOTH)
    assert len(ca.math.__all__) == 16


@pytest.mark.parametrize("dtype", BOUNDS, ids=describe)
def test_every_function_and_operator(backend, dtype):
    relative, absolute = BOUNDS[dtype]
    for which, (name, formula) in enumerate(SMOOTH.items()):
        points = POSITIVE if name in ABOVE_ZERO else POINTS
        results = curve(backend, switch_of("smooth"), points, dtype, which=which)
        for got, wanted in zip(results, exact(formula, points), strict=True):
            assert_within(got, wanted, relative * np.abs(wanted) + absolute, name)


def test_textbook_forms_keep_their_tails(backend):
    points = [-30, -15, -7, 7, 15, 30]
    for which, (name, formula) in enumerate(TAILS.items()):
        results = curve(backend, switch_of("tails"), points, F32, which=which)
        for got, wanted in zip(results, exact(formula, points), strict=True):
            # exp(z) has z times the rounding error of z, and is cut off at 1e-30, which is z = -69.
            assert_within(got, wanted, 69 * 2.0**-22 * np.abs(wanted) + 1e-30, name)


@pytest.mark.parametrize("dtype", BOUNDS, ids=describe)
def test_ties_kinks_and_untaken_branches(backend, dtype):
    for which, (name, (_, points, values, slopes)) in enumerate(EDGES.items()):
        results = curve(backend, switch_of("edges"), points, dtype, which=which)
        np.testing.assert_array_equal(results, [values, slopes], name)


@pytest.mark.parametrize(
    "formula",
    [lambda m, x: m.where(x > 0, x * x, 0), lambda m, x: m.where((x > 0) | (x < -1), x, 2), lambda m, x: m.relu(x)],
)
def test_no_condition_hides_a_nan(backend, formula):
    assert np.isnan(curve(backend, defined(formula), [NAN], F32)).all()


def test_a_parameter_as_exponent(backend):
    op = ca.define("power", lambda x, p: x**p, p=2)
    for p, values, slopes in [(0, [1, 1], [0, 0]), (1, [0, -2], [1, 1]), (3, [0, -8], [0, 12])]:
        np.testing.assert_allclose(curve(backend, op, [0, -2], p=p), [values, slopes], rtol=1e-13)


@pytest.mark.parametrize(("formula", "slope"), [(lambda x, p: x, 1), (lambda x, p: p, 0)])
def test_formulas_with_no_operation(backend, formula, slope):
    np.testing.assert_array_equal(curve(backend, ca.define("bare", formula, p=3), [3], F32), [[3], [slope]])


@pytest.mark.parametrize("options", [{}, {"b": 2}, {"s": np.float32(-1.5), "b": 0}], ids=describe)
def test_parameters_are_options(backend, options):
    check(backend, STAR_RELU, inputs(STAR_RELU, (7, 40), bias=F32), **options)


STEPS = [
    *(ANYWHERE[name] for name in ("sin", "cos", "tanh", "erf", "sigmoid", "softplus", "relu", "abs", "signs")),
    lambda m, a: m.exp(-a * a),
    lambda m, a: m.exp(m.sin(a)) - 1,
    lambda m, a: m.log(1 + a**2),
    lambda m, a: m.sqrt(a * a + 0.5),
    lambda m, a: 1 + m.tanh(a),
    lambda m, a: 1 - m.erf(a),
]
JOINS = [
    lambda m, a, b: a + b,
    lambda m, a, b: a - b / 3,
    lambda m, a, b: a * b,
    lambda m, a, b: a / (1 + m.exp(b)),
    lambda m, a, b: a / (2 + m.cos(b)),
    lambda m, a, b: (1.5 + m.sin(a)) ** m.tanh(b),
    lambda m, a, b: m.minimum(a, b + 0.1),
    lambda m, a, b: m.maximum(a - 0.1, b),
    lambda m, a, b: m.where(a > 0.3, a, b),
]


def random_formula(seed):
    def formula(m, x):
        rng, terms = random.Random(seed), [x, 0.7 * x - 0.2]
        for _ in range(5):
            terms.append(rng.choice(JOINS)(m, rng.choice(STEPS)(m, terms[-1]), rng.choice(terms)))
        return terms[-1]

    return formula


@pytest.mark.parametrize("batch", range(1, 5))
@pytest.mark.parametrize("backend", ["numpy", "emulated"], indirect=True)  # NVRTC takes seconds for a batch
@pytest.mark.thorough(unless={"batch": [1]})
def test_more_random_formulas(backend, batch):
    test_random_formulas(backend, batch)


def test_random_formulas(backend, batch=0):
    formulas = [random_formula(10 * batch + i) for i in range(10)]
    op = switch(formulas)
    for which, formula in enumerate(formulas):
        for got, wanted in zip(curve(backend, op, POINTS[::2], which=which), exact(formula, POINTS[::2]), strict=True):
            # Some thirty operations, which may cancel.
            assert_within(got, wanted, 1e-12 * (1 + np.abs(wanted)), f"formula {which}")
