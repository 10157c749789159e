"""The documented meaning of `ca.math` in mpmath, so that one formula can be run both ways."""

from types import SimpleNamespace

import mpmath as mp
import numpy as np

import cupy_act as ca
from tests.support.cases import F64
from tests.support.checks import backward

EXACT = SimpleNamespace(
    **{name: getattr(mp, name) for name in ("exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tanh", "erf")},
    sigmoid=lambda a: 1 / (1 + mp.exp(-a)),
    softplus=lambda a: mp.log1p(mp.exp(a)),
    relu=lambda a: max(a, mp.mpf(0)),
    abs=abs,
    minimum=min,
    maximum=max,
    where=lambda condition, a, b: mp.mpf(a if condition else b),
)


def defined(formula):
    """`formula` takes a namespace of functions, then x."""
    return ca.define("formula", lambda x: formula(ca.math, x))


def exact(formula, points):
    """Values and slopes."""
    with mp.workdps(150):
        points = [mp.mpf(float(a)) for a in points]
        values = [float(formula(EXACT, a)) for a in points]
        return np.array(values), np.array([float(mp.diff(lambda a: formula(EXACT, a), a)) for a in points])


def curve(backend, op, points, dtype=F64, **options):
    """Values and slopes from one kernel, of one shape whatever the number of points."""
    x = np.resize(np.array(points, dtype), (4, 64))
    assert len(points) <= x.size
    grads = backward(backend, op, {"dy": np.ones_like(x), "x": x}, return_output=True, **options)
    return tuple(backend.get(result).ravel()[: len(points)] for result in (grads.y, grads.x))


def switch(formulas):
    """Many formulas in one op, and so in one kernel: the option `which` picks one."""

    def choose(x, which):
        result = x
        for number, formula in enumerate(formulas):
            result = ca.math.where(which == number, formula(ca.math, x), result)
        return result

    return ca.define("switch", choose, which=0)
