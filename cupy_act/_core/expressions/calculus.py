"""Rewrites a formula into forms that stay accurate for very large and small values, and differentiates it.

The derivative is taken forwards, so the slope of a `where` is a `where` of slopes, and the branch that is not taken
is never multiplied into anything.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .graph import COMPARISONS, CONDITIONS, LEAVES, UP, Graph, Node, X

_LARGEST_UNROLLED_POWER = 16
_SATURATING = ("exp", "expm1", "tanh", "erf", "sigmoid", "softplus", "normal_cdf")  # their slope underflows to 0


class _Builder(Graph):
    """A graph that simplifies what is added, and spares it cancellation and overflow: exp(z) - 1 becomes expm1(z)."""

    def _one_plus(self, number: int) -> int | None:
        """z, if the node is 1 + z."""
        kind, *terms = self.nodes[number]
        return terms[1] if kind == "add" and self.value(terms[0]) == 1 else None

    def _add(self, a: int, b: int) -> int | None:
        if self.value(b) is not None and self.value(a) is None:
            return self("add", b, a)
        if self.value(a) == 1 and (z := self.inside(b, "tanh")) is not None:
            return self("mul", 2.0, self("sigmoid", self("mul", 2.0, z)))
        if self.value(a) == 1 and (z := self.inside(b, "erf")) is not None:
            return self("mul", 2.0, self("normal_cdf", self("mul", math.sqrt(2), z)))
        return b if self.value(a) == 0 else None

    def _sub(self, a: int, b: int) -> int | None:
        if self.value(b) == 1 and (z := self.inside(a, "exp")) is not None:
            return self("expm1", z)
        if self.value(a) == 1 and (z := self.inside(b, "sigmoid")) is not None:
            return self("sigmoid", self("neg", z))
        if self.value(a) == 1 and (z := self.inside(b, "exp")) is not None:
            return self("neg", self("expm1", z))
        if self.value(a) == 1 and (kind := self.nodes[b][0]) in ("tanh", "erf"):  # both are odd
            return self("add", a, self(kind, self("neg", self.nodes[b][1])))
        return a if self.value(b) == 0 else self("neg", b) if self.value(a) == 0 else None

    def _mul(self, a: int, b: int) -> int | None:
        return b if self.value(a) == 1 else a if self.value(b) == 1 else None

    def _div(self, a: int, b: int) -> int | None:
        if (term := self._one_plus(b)) is not None and (z := self.inside(term, "exp")) is not None:
            return self("sigmoid", z) if a == term else self("mul", a, self("sigmoid", self("neg", z)))
        return None

    def _neg(self, a: int) -> int | None:
        return self.inside(a, "neg")

    def _log(self, a: int) -> int | None:
        return None if (z := self._one_plus(a)) is None else self("log1p", z)

    def _log1p(self, a: int) -> int | None:
        return None if (z := self.inside(a, "exp")) is None else self("softplus", z)

    def _sqrt(self, a: int) -> int | None:
        if (z := self.inside(a, "softplus")) is None:
            return None
        # Softplus underflows long before its root does.
        return self("where", self("lt", z, -40.0), self("exp", self("mul", 0.5, z)), self.add("sqrt", a))

    def _where(self, condition: int, a: int, b: int) -> int | None:
        return a if a == b else None

    def _pow(self, a: int, b: int) -> int | None:
        power = self.value(b)
        if power == 0.5:
            return self("sqrt", a)
        if power is None or not power.is_integer() or abs(power) > _LARGEST_UNROLLED_POWER:
            return None
        if power < 0:
            return self("div", 1.0, self("pow", a, -power))
        if power < 2:
            return a if power else self.add("constant", 1.0)
        half = self("pow", a, power // 2)
        return self("mul", self("mul", half, half), a if power % 2 else 1.0)


class _Derivative:
    """Adds the derivative of `result` by `leaf` to the graph. `slopes` has that of each node on the way."""

    def __init__(self, graph: _Builder, result: int, leaf: Node) -> None:
        self.g, self.leaf, self.zero = graph, leaf, graph.add("constant", 0.0)
        self.slopes: dict[int, int] = {}
        self._zeroable: list[bool] = []
        for number in graph.needed_for([result]):
            self.slopes[number] = self._of(number)

    def _can_be_zeroed(self, slope: int) -> bool:
        """Whether a `where` in this slope can make all of it 0."""
        known = self._zeroable
        for number in range(len(known), slope + 1):
            kind, parts = self.g.nodes[number][0], [known[operand] for operand in self.g.operands(number)]
            is_zeroable = all(parts) if kind in ("add", "sub", "neg") else kind == "where" and any(parts[1:])
            known.append(is_zeroable or number == self.zero)
        return known[slope]

    def _times(self, factor: int, slope: int) -> int:
        """factor * slope, but a slope that a `where` made 0 stays 0 under an infinite factor, as in sqrt(relu(x))."""
        g, (kind, *operands) = self.g, self.g.nodes[slope]
        if slope == self.zero:
            return slope
        if not self._can_be_zeroed(slope):
            return g("mul", factor, slope)
        if kind == "where" and all(o == self.zero or not self._can_be_zeroed(o) for o in operands[1:]):
            return g("where", operands[0], *(o if o == self.zero else g("mul", factor, o) for o in operands[1:]))
        return g("where", g("eq", slope, 0.0), 0.0, g("mul", factor, slope))

    def _plus(self, a: int, b: int) -> int:
        return a if b == self.zero else self.g("add", a, b)

    def _of(self, y: int) -> int:
        """The slope of node y, from those of its operands."""
        g, (kind, *operands) = self.g, self.g.nodes[y]
        if kind in LEAVES or kind in CONDITIONS:
            return g.add("constant", 1.0) if g.nodes[y] == self.leaf else self.zero
        slopes = [self.slopes[operand] for operand in operands]
        if all(slope == self.zero for slope in slopes):
            return self.zero
        if kind == "where":
            return g("where", operands[0], *slopes[1:])
        if len(operands) == 2:
            return self._of_binary(kind, y, *operands, *slopes)
        a, da = operands[0], slopes[0]
        if kind == "neg":
            return g("neg", da)
        if kind == "relu":
            return g("where", g("le", a, 0.0), 0.0, da)
        if kind == "abs":
            return g("where", g("eq", a, 0.0), 0.0, g("where", g("lt", a, 0.0), g("neg", da), da))
        factor = self._slope_of_function(kind, y, a)
        if kind in _SATURATING and self._varies(da):
            return g("where", g("eq", factor, 0.0), 0.0, self._times(factor, da))  # da may be infinite there
        return self._times(factor, da)

    def _varies(self, number: int) -> bool:
        """Whether the node depends on x or up."""
        return any(self.g.nodes[n] in (X, UP) for n in self.g.needed_for([number]))

    def _of_binary(self, kind: str, y: int, a: int, b: int, da: int, db: int) -> int:
        g = self.g
        if kind in ("add", "sub"):
            return g(kind, da, db)
        if kind in ("minimum", "maximum"):
            return g("where", g("lt" if kind == "minimum" else "gt", b, a), db, da)
        if kind == "mul":
            if a == b:
                return self._times(g("mul", 2.0, a), da)
            return self._plus(self._times(b, da), self._times(a, db))
        if kind == "div":
            return self._times(g("div", 1.0, b), g("sub", da, self._times(y, db)))
        power_rule = g("mul", b, g("pow", a, g("sub", b, 1.0)))
        if g.value(b) is None:  # x**0 is flat at 0 too
            power_rule = g("where", g("eq", b, 0.0), 0.0, power_rule)
        by_base = self._times(power_rule, da)
        return self._plus(by_base, self._times(g("where", g("eq", y, 0.0), 0.0, g("mul", y, g("log", a))), db))

    def _slope_of_function(self, kind: str, y: int, a: int) -> int:
        """The slope of y = kind(a) by a. Some have an operation of their own, such as "sigmoid_slope"."""
        g = self.g
        rules: dict[str, Callable[[], int]] = {
            "exp": lambda: y,
            "expm1": lambda: g("exp", a),
            "log": lambda: g("div", 1.0, a),
            "log1p": lambda: g("div", 1.0, g("add", 1.0, a)),
            "sqrt": lambda: g("div", 0.5, y),
            "sin": lambda: g("cos", a),
            "cos": lambda: g("neg", g("sin", a)),
            "erf": lambda: g("mul", 2 / math.sqrt(math.pi), g("exp", g("neg", g("mul", a, a)))),
            "softplus": lambda: g("sigmoid", a),
        }
        return rules[kind]() if kind in rules else g(f"{kind}_slope", a)


def _passing_nan(g: _Builder, result: int, leaf: Node) -> int:
    """`result`, but NaN where the leaf is, even if a `where` would hide that."""
    is_nan: dict[int, bool] = {}  # given that the leaf is NaN; for a comparison, whether it compares a NaN
    needed = g.needed_for([result])
    for number in needed:
        kind, operands = g.nodes[number][0], g.operands(number)
        if kind == "where":
            test, taken, other = g.nodes[operands[0]][0], is_nan[operands[1]], is_nan[operands[2]]
            is_decided = test in COMPARISONS and is_nan[operands[0]]
            is_nan[number] = (taken if test == "ne" else other) if is_decided else taken and other
        else:
            is_nan[number] = g.nodes[number] == leaf or (kind != "pow" and any(is_nan[operand] for operand in operands))
    a = g.add(*leaf)
    return result if is_nan[result] or a not in needed else g("where", g("ne", a, a), a, result)


class Derivatives(NamedTuple):
    graph: Graph
    value: int
    slopes: tuple[int, ...]


def differentiate(written: Graph, leaves: Sequence[Node]) -> Derivatives:
    """The last node's value, and its slope by each leaf."""
    g = _Builder()
    (value,) = g.include(written, [len(written.nodes) - 1])
    results = [value, *(_Derivative(g, value, leaf).slopes[value] for leaf in leaves)]
    value, *slopes = [_passing_nan(g, _passing_nan(g, result, X), UP) for result in results]
    return Derivatives(g, value, tuple(slopes))
