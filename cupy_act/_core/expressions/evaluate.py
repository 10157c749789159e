"""An expression in NumPy."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .. import catalogue
from ..dtypes import Array
from .graph import COMPARISONS, Graph


def _special(name: str) -> Callable[[Array], Array]:
    def call(a: Array) -> Array:
        import scipy.special  # slow to import, and only the CPU needs it

        return getattr(scipy.special, name)(a)

    return call


_NUMPY: dict[str, Callable[..., Any]] = {
    **{kind: getattr(operator, kind) for kind in ("add", "sub", "mul", "neg", *COMPARISONS)},
    **{kind: getattr(np, kind) for kind in ("exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tanh", "abs")},
    **{kind: getattr(np, kind) for kind in ("minimum", "maximum", "where")},
    **{kind: getattr(np, f"logical_{kind}") for kind in ("and", "or", "not")},
    "div": np.divide,
    "pow": np.power,
    "erf": _special("erf"),
    "normal_cdf": _special("ndtr"),
    "relu": lambda a: np.maximum(a, 0),
    "sigmoid": lambda a: next(catalogue.sigmoid(a)),
    "softplus": lambda a: next(catalogue.softplus(a)),
    "sigmoid_slope": lambda a: [*catalogue.sigmoid(a)][1],
    "tanh_slope": lambda a: [*catalogue.tanh(a)][1],
    "normal_cdf_slope": lambda a: np.exp(-0.5 * a * a) / math.sqrt(2 * math.pi),
}


def numpy_curve(graph: Graph, value: int, slope: int) -> catalogue.Curve:
    for_value = graph.needed_for([value])
    for_slope = sorted(set(graph.needed_for([slope])).difference(for_value))
    last_use = {operand: number for number in for_value + for_slope for operand in graph.operands(number)}
    last_use |= {value: -1, slope: -1}

    def curve(a: Array, *parameters: float) -> Iterator[Array]:
        known: dict[int, Any] = {}
        for steps, result in ((for_value, value), (for_slope, slope)):
            for number in steps:
                kind, *rest = graph.nodes[number]
                if kind in _NUMPY:
                    known[number] = _NUMPY[kind](*(known[operand] for operand in rest))
                    for spent in {operand for operand in rest if last_use[operand] == number}:
                        del known[spent]
                else:
                    known[number] = (
                        a if kind == "x" else a.dtype.type(rest[0] if kind == "constant" else parameters[rest[0]])
                    )
            yield np.broadcast_to(known[result], a.shape)

    return curve
