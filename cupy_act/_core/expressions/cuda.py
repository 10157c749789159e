"""An expression as a functor like those in cuda_src/activations. No name that the user chose appears in it."""

import functools

from .graph import CONDITIONS, LEAVES, Graph

FUNCTOR = "Defined"

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&&", "or": "||"}
_INFIX |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_CURVES = {"sigmoid": "logistic", "tanh": "hyperbolic_tangent", "normal_cdf": "normal_cdf", "softplus": "Softplus<T>()"}
_CODE = {
    **{kind: f"{{}} {sign} {{}}" for kind, sign in _INFIX.items()},
    **{kind: f"{kind}({{}})" for kind in ("exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "erf")},
    "neg": "-{}",
    "not": "!{}",
    "abs": "magnitude({})",
    "relu": "nan_max({}, T(0))",
    "pow": "pow({}, {})",
    "minimum": "nan_min({}, {})",
    "maximum": "nan_max({}, {})",
    "where": "{} ? {} : {}",
}
_SMALLEST_FLOAT = 2.0**-149
_FUNCTOR = """\
#include "activations/softplus.cuh"

template <class T> struct {name} {{
{members}  DEVICE Curve<T> operator()([[maybe_unused]] T a) const {{
{body}    return {{{value}, {slope}}};
  }}
}};
"""


def _leaf(kind: str, held: float = 0) -> str:
    if kind != "constant":
        return "a" if kind == "x" else f"p{held}"
    underflows = 0 < abs(held) < _SMALLEST_FLOAT  # the compiler would warn
    return f"T(same<T, double> ? {held!r} : 0)" if underflows else f"T({held!r})"


def functor_source(graph: Graph, value: int, slope: int, parameters: int) -> str:
    names: dict[int, str] = {}
    lines: list[str] = []

    @functools.cache  # a curve's value and slope come from one call
    def variable(declared_as: str, code: str) -> str:
        lines.append(f"    {declared_as} t{len(lines)} = {code};\n")
        return f"t{len(lines) - 1}"

    for number in graph.needed_for([value, slope]):
        kind, *rest = graph.nodes[number]
        operands = [names[operand] for operand in graph.operands(number)]
        if kind == "div" and graph.nodes[rest[1]][0] == "constant":
            operands[1] = variable("T", operands[1])  # a literal 0, in a branch never taken, would draw a warning
        if kind in LEAVES:
            names[number] = _leaf(kind, *rest)
        elif curve := _CURVES.get(kind.removesuffix("_slope")):
            names[number] = variable("Curve<T>", f"{curve}({operands[0]})") + (
                ".value" if kind in _CURVES else ".slope"
            )
        else:
            names[number] = variable("bool" if kind in CONDITIONS else "T", _CODE[kind].format(*operands))
    members = "".join(f"  T p{i};\n" for i in range(parameters))
    return _FUNCTOR.format(name=FUNCTOR, members=members, body="".join(lines), value=names[value], slope=names[slope])
