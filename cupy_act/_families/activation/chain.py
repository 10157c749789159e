"""The portable form of kernels/formula.cuh: an expression graph for one element of y and of each gradient."""

from ..._core.expressions.evaluate import Terms, apply
from ..._core.expressions.graph import UP, Graph, X
from ..._core.functions import function_of
from ..._core.results import PARAMETER
from .formula import Formula


def chain(formula: Formula, given: tuple[str, ...], wanted: tuple[str, ...]) -> Terms:
    """`given` and `wanted` name inputs and results. The halves of a packed x are called x and up here."""
    g, function = Graph(), function_of(formula.function)
    limit, clamp_at = formula.limit, formula.clamp_at if formula.limit else None

    def read(name: str, number: float | None = None) -> int | None:
        return (
            g.add("parameter", name) if name in given else None if number is None else g.add("constant", float(number))
        )

    def times(a: int, b: int | None) -> int:
        return a if b is None else g("mul", a, b)

    def unless(is_clamped: int | None, term: int) -> int:
        return term if is_clamped is None else g("where", is_clamped, 0.0, term)

    def clamped(a: int, is_up: bool) -> tuple[int, int]:
        assert limit is not None
        below = g("minimum", a, limit)
        return (g("maximum", below, -limit), g("gt", g("abs", a), limit)) if is_up else (below, g("gt", a, limit))

    def operand(name: str, bias_name: str, is_up: bool) -> tuple[int, int | None]:
        """The gate or the up after its bias and its clamp, and the condition that the clamp acted."""
        a, bias, is_clamped = g.add("parameter", name), read(bias_name), None
        if clamp_at == "before_bias":
            a, is_clamped = clamped(a, is_up)
        a = a if bias is None else g("add", a, bias)
        if clamp_at == "after_bias" or (clamp_at == "after_activation" and is_up):
            a, is_clamped = clamped(a, is_up)
        return a, is_clamped

    a, gate_is_clamped = operand("x", "bias", False)
    u, up_is_clamped = operand("up", "up_bias", True)
    by_up = by_cap = None
    if formula.function == "situ" and (cap := read(PARAMETER + "up_cap", formula.up_cap)) is not None:
        u, by_up, by_cap = apply(g, "soft_cap", [u], [cap], [X, ("parameter", 0)])
    if formula.offset:
        u = g("add", u, formula.offset)

    names = formula.parameter_inputs[: len(formula.parameters)]
    parameters = [
        g.add("parameter", n) if n in given else float(p) for n, p in zip(names, formula.parameters, strict=True)
    ]
    leaves = {"dx": X, "dup": UP} | {f"d{n}": ("parameter", i) for i, n in enumerate(names) if f"d{n}" in wanted}
    value, *found = apply(g, formula.function, [a, u], parameters, list(leaves.values()))
    slopes = dict(zip(leaves, found, strict=True))  # of y before its scale, and without regard to the clamps
    if clamp_at == "after_activation":
        value, gate_is_clamped = clamped(value, False)
    if formula.gated and not function.takes_up:
        slopes = {name: g("mul", slope, u) for name, slope in slopes.items()} | {"dup": times(value, by_up)}
        slopes |= {} if by_cap is None else {f"d{PARAMETER}up_cap": g("mul", value, by_cap)}
        value = g("mul", value, u)

    dy, scale = g.add("parameter", "dy"), read("row_scale", formula.scale)
    terms = {name: g("mul", slope, times(dy, scale)) for name, slope in slopes.items()}
    for name, bias, is_clamped in (("dx", "dbias", gate_is_clamped), ("dup", "dup_bias", up_is_clamped)):
        passed = unless(is_clamped, terms[name])
        terms |= {name: passed, bias: terms[name] if clamp_at == "before_bias" else passed}
    if clamp_at == "after_activation":
        terms |= {f"d{name}": unless(gate_is_clamped, terms[f"d{name}"]) for name in names if f"d{name}" in terms}
    terms |= {"y": times(value, scale), "drow_scale": g("mul", dy, value)}
    terms |= {f"saved_{name}": g.add("parameter", name) for name in ("x", "up")}
    return Terms(g, {name: terms[name] for name in wanted}, ("x", "up", "dy"))
