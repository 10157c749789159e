"""Tells whether two expressions are one function, by multiplying both out. Neither is evaluated.

A sum is a set of products with their coefficients, and a product a set of factors with their powers.
"""

import collections
import math
from collections.abc import Iterable
from typing import Any

from .._core.expressions.graph import LEAVES, Graph

Product = frozenset[tuple[Any, float]]
Sum = dict[Product, float]

_DIGITS = 9  # to which coefficients must agree: models write constants such as sqrt(2 / pi) with ten
_MOST_TERMS = 64  # a product with more is not multiplied out
_ONE: Product = frozenset()


def _frozen(terms: Sum) -> frozenset[tuple[Product, float]]:
    return frozenset((product, float(f"{coefficient:.{_DIGITS}g}")) for product, coefficient in terms.items())


def _factor(*key: Any, power: float = 1.0) -> Sum:
    """A sum whose one term is a factor that is not taken apart. `key` identifies it."""
    return {frozenset([(key, power)]): 1.0}


def _collected(terms: Iterable[tuple[Product, float]]) -> Sum:
    total: Sum = collections.defaultdict(float)
    for product, coefficient in terms:
        total[product] += coefficient
    return {product: coefficient for product, coefficient in total.items() if coefficient}


def _plus(a: Sum, b: Sum) -> Sum:
    return _collected([*a.items(), *b.items()])


def _scaled(a: Sum, factor: float) -> Sum:
    return {product: factor * coefficient for product, coefficient in a.items()}


def _times(a: Sum, b: Sum) -> Sum:
    if len(a) * len(b) > _MOST_TERMS:
        return _factor("mul", _frozen(a), _frozen(b))
    return _collected((frozenset(_collected([*p, *q]).items()), c * d) for p, c in a.items() for q, d in b.items())


def _power(a: Sum, exponent: float) -> Sum:
    if len(a) == 1 and exponent.is_integer() and abs(exponent) <= 16:
        ((product, coefficient),) = a.items()
        if exponent and 1e-15 < abs(coefficient) < 1e15:
            return {frozenset((key, power * exponent) for key, power in product): coefficient**exponent}
    return _factor("base", _frozen(a), power=exponent)


def _step(kind: str, operands: list[Sum]) -> Sum:
    """One operation. Related functions are rewritten in terms of one, so that tanh and its sigmoid form match."""
    a, b = operands[0], operands[-1]
    match kind:
        case "add":
            return _plus(a, b)
        case "sub":
            return _plus(a, _scaled(b, -1))
        case "neg":
            return _scaled(a, -1)
        case "mul":
            return _times(a, b)
        case "div":
            return _times(a, _power(b, -1.0))
        case "sqrt":
            return _power(a, 0.5)
        case "pow" if list(b) == [_ONE]:
            return _power(a, b[_ONE])
        case "sigmoid":
            return _power(_plus({_ONE: 1.0}, _step("exp", [_scaled(a, -1)])), -1.0)
        case "softplus":
            return _step("log", [_plus({_ONE: 1.0}, _step("exp", [a]))])
        case "tanh":
            return _plus(_scaled(_step("sigmoid", [_scaled(a, 2)]), 2), {_ONE: -1.0})
        case "erf":
            return _plus(_scaled(_step("normal_cdf", [_scaled(a, math.sqrt(2))]), 2), {_ONE: -1.0})
    return _factor(kind, *map(_frozen, operands))


def normal_form(graph: Graph, root: int) -> frozenset[tuple[Product, float]]:
    """Equal forms mean equal functions, with equal slopes at their kinks. Equal functions may have unequal forms."""
    sums: dict[int, Sum] = {}
    for number in graph.needed_for([root]):
        kind, *rest = graph.nodes[number]
        if kind == "constant":
            sums[number] = _collected([(_ONE, rest[0])])
        else:
            sums[number] = _factor(kind, *rest) if kind in LEAVES else _step(kind, [sums[each] for each in rest])
    return _frozen(sums[root])
