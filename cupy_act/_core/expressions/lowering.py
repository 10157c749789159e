"""Rewrites an expression into the operations that an array library has, in the forms that suit it."""

import functools
import math

from .graph import CONDITIONS, LARGEST_CONSTANT, LEAVES, Graph
from .parsing import parse

# A rule gives an operation as a formula of its operands x, y and z. The key "f(g)" stands for f(g(x)).
_EVERYWHERE = {
    "relu": "maximum(x, 0)",
    "softplus": "relu(x) + log1p(exp(-abs(x)))",
    "normal_cdf": "0.5 * erfc(-sqrt(0.5) * x)",
    "sigmoid_slope": "sigmoid(x) * sigmoid(-x)",
    "tanh_slope": "4 * sigmoid_slope(2 * x)",
    "normal_cdf_slope": "(1 / sqrt(2 * pi)) * exp(-0.5 * (x * x))",
    "tanh(softplus)": "n / (n + 2); n = e * (e + 2); e = minimum(exp(x), 1e18)",
    "tanh_slope(softplus)": "4 * (r * r); r = m / (1 + m * m); m = sigmoid(-x)",
}
# On a CPU, a library's `where` takes ten times as long as a product. keep(c, x) is where(c, x, 0).
_IN_BLOCKS = {**_EVERYWHERE, "where": "keep(x, y) + keep(~x, z)"}
# By `Namespace.style`. "torch" and "numpy" are for blocks on the CPU.
_RULES = {
    "whole": _EVERYWHERE,
    "torch": _IN_BLOCKS,
    "numpy": {**_IN_BLOCKS, "sigmoid": "1 / (1 + exp(-x))", "sigmoid_slope": "1 / (2 + e + 1 / e); e = exp(-x)"},
    # For code that a framework differentiates. Its own functions would split the gradient in a tie, or pass it on at 0.
    "differentiated": {
        **_EVERYWHERE,
        "relu": "where(x <= 0, 0, x)",
        "abs": "where(x < 0, -x, relu(x))",
        "minimum": "where((y < x) | (y != y), y, x)",
        "maximum": "where((y > x) | (y != y), y, x)",
        "softplus": "relu(x) + log1p(exp(where(x > 0, -x, x)))",
    },
}
# SciPy's erfc is not vectorised. This is the fit of `normal_cdf` in common/math.cuh.
_RULES["numpy float32"] = {
    **_RULES["numpy"],
    "normal_cdf": "abs(keep(x > 0, 1) - exp(-0.5 * (x * x)) * tail); t = 1 / (1 + 0.26 * abs(x)); "
    "tail = t * (0.103481972 + t * (0.10765404 + t * (0.0708290192 + t * (0.172855411 + t * (-0.115221191 "
    "+ t * (0.235021829 + t * -0.074621196))))))",
}


class _Lowered(Graph):
    """A graph that applies one style's rules to whatever is added."""

    def __init__(self, style: str, dtype: str) -> None:
        super().__init__()
        self.rules = _RULES.get(f"{style} {dtype}", _RULES[style])
        self.style, self.in_blocks = style, "where" in self.rules
        self.origins: dict[int, tuple[str, int]] = {}  # the kind and first operand that a rule's result replaced

    def __call__(self, kind: str, *given: int | float) -> int:
        operands = [self.add("constant", o) if isinstance(o, float) else o for o in given]
        if kind == "where" and self.in_blocks and self.nodes[operands[0]] == ("ne", operands[1], operands[1]):
            # where(a != a, a, b) passes a NaN on. So does clip(a, 0, 0) + b, and it needs no `where`.
            return self("add", self("clip", operands[1], 0.0, 0.0), operands[2])
        inner, innermost = self.origins.get(operands[0], ("", 0))
        if f"{kind}({inner})" in self.rules:
            kind, operands = f"{kind}({inner})", [innermost]
        if kind not in self.rules:
            return super().__call__(kind, *operands)
        result = parse(self, self.rules[kind], dict(zip("xyz", operands, strict=False)))
        self.origins[result] = kind, operands[0]
        return result

    def _add(self, a: int, b: int) -> int | None:
        return b if self.value(a) == 0 else a if self.value(b) == 0 else None

    def _mul(self, a: int, b: int) -> int | None:
        if (numerator := self.inside(b, "div")) is not None and self.value(numerator) == 1:
            return self("div", a, self.nodes[b][2])
        return b if self.value(a) == 1 else a if self.value(b) == 1 else None

    def _neg(self, a: int) -> int | None:
        if (first := self.inside(a, "mul")) is not None and (factor := self.value(first)) is not None:
            return self("mul", -factor, self.nodes[a][2])
        return self.inside(a, "neg")

    def _sqrt(self, a: int) -> int | None:
        """Moves the root into the branches of sqrt(relu(x)), or the framework would multiply its slope at 0 by 0."""
        kind, *operands = self.nodes[a]
        if self.style != "differentiated" or kind != "where" or 0 not in map(self.value, operands[1:]):
            return None
        return self("where", operands[0], *(b if self.value(b) == 0 else self("sqrt", b) for b in operands[1:]))

    def _keep(self, condition: int, a: int) -> int | None:
        if (constant := self.value(a)) is None:
            return None
        is_product = self.style == "torch" and abs(constant) <= LARGEST_CONSTANT  # there, conditions are 1 or 0
        return a if constant == 0 else self("mul", a, condition) if is_product else None

    def _minimum(self, a: int, b: int) -> int | None:
        return self._bounded(a, b, is_upper=True)

    def _maximum(self, a: int, b: int) -> int | None:
        return self._bounded(a, b, is_upper=False)

    def _bounded(self, a: int, b: int, is_upper: bool) -> int | None:
        """A minimum or maximum with a constant, as `clip`. That is quicker in NumPy, and takes two bounds at once."""
        a, b = (a, b) if self.value(a) is None else (b, a)
        if not self.in_blocks or (bound := self.value(b)) is None:
            return None
        low, high = (-math.inf, bound) if is_upper else (bound, math.inf)
        if self.nodes[a][0] == "clip":
            a, *old = self.operands(a)
            low, high = (min(max(self.nodes[number][1], low), high) for number in old)
        return self("clip", a, low, high)


def lower(graph: Graph, roots: list[int], style: str, dtype: str) -> tuple[Graph, list[int]]:
    """A new graph in the operations of this style, and the roots' numbers in it."""
    lowered = _Lowered(style, dtype)
    roots = lowered.include(graph, roots)
    return (lowered, _guard_branches(lowered, roots)) if style == "differentiated" else (lowered, roots)


def _guard_branches(g: Graph, roots: list[int]) -> list[int]:
    """The same values, with branches that cannot spoil a derivative.

    Reverse mode sends 0 into the branch of a `where` that is not taken, and that times an infinite slope is NaN. So
    whatever a branch reads from outside goes through a `where` of its own, which drops the NaN on its way back.
    """
    order = [number for number in g.needed_for(roots) if g.nodes[number][0] not in (*LEAVES, *CONDITIONS)]
    uses: dict[int, list[int | None]] = {root: [None] for root in roots}  # when each node is read; None is always
    reach: dict[int, int | None] = {}  # the `or` of each node's uses
    for number in reversed(order):
        if number not in uses:  # only conditions read it, and they have no derivative
            continue
        conditions = [condition for condition in dict.fromkeys(uses[number]) if condition is not None]
        own = reach[number] = None if None in uses[number] else functools.reduce(functools.partial(g, "or"), conditions)
        kind, *operands = g.nodes[number]
        if kind == "where":
            for operand, test in zip(operands[1:], (operands[0], g("not", operands[0])), strict=True):
                uses.setdefault(operand, []).append(test if own is None else g("and", own, test))
        else:
            for operand in operands:
                uses.setdefault(operand, []).append(own)

    new: dict[int, int] = {}
    for number in sorted(reach):
        (kind, *operands), own = g.nodes[number], reach[number]
        for position, operand in enumerate(operands):
            operands[position] = new.get(operand, operand)
            is_number = g.value(operand) is None and g.nodes[operand][0] not in CONDITIONS
            if is_number and own not in (None, reach.get(operand)):
                operands[position] = g.add("where", own, operands[position], g.add("constant", 0.0))
        new[number] = g.add(kind, *operands)
    return [new.get(root, root) for root in roots]
