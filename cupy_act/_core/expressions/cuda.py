"""An expression as a functor like those in cuda_src/activations. No name that the user chose appears in it."""

from .graph import CONDITIONS, Graph

FUNCTOR = "Defined"

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&&", "or": "||"}
_INFIX |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_CURVES = {"sigmoid": "logistic", "tanh": "hyperbolic_tangent", "normal_cdf": "normal_cdf", "softplus": "Softplus<T>()"}
_CODE = {
    **{kind: f"{{}} {sign} {{}}" for kind, sign in _INFIX.items()},
    **{kind: f"{kind}({{}})" for kind in ("exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "erf")},
    **{kind: f"{curve}({{}}).value" for kind, curve in _CURVES.items()},
    **{f"{kind}_slope": f"{curve}({{}}).slope" for kind, curve in _CURVES.items()},
    "neg": "-{}",
    "not": "!{}",
    "abs": "magnitude({})",
    "relu": "nan_max({}, T(0))",
    "pow": "pow({}, {})",
    "minimum": "nan_min({}, {})",
    "maximum": "nan_max({}, {})",
    "where": "{} ? {} : {}",
}
_LEAF_CODE = {"x": "a", "parameter": "p{}", "constant": "T({!r})"}
_FUNCTOR = """\
#include "activations/softplus.cuh"

template <class T> struct {name} {{
{members}  DEVICE Curve<T> operator()([[maybe_unused]] T a) const {{
{body}    return {{{value}, {slope}}};
  }}
}};
"""


def functor_source(graph: Graph, value: int, slope: int, parameters: int) -> str:
    names: dict[int, str] = {}
    lines: list[str] = []
    for number in graph.needed_for([value, slope]):
        kind, *rest = graph.nodes[number]
        if kind in _LEAF_CODE:
            names[number] = _LEAF_CODE[kind].format(*rest)
        else:
            names[number] = f"t{len(lines)}"
            code = _CODE[kind].format(*(names[operand] for operand in rest))
            lines.append(f"    {'bool' if kind in CONDITIONS else 'T'} {names[number]} = {code};\n")
    members = "".join(f"  T p{i};\n" for i in range(parameters))
    return _FUNCTOR.format(name=FUNCTOR, members=members, body="".join(lines), value=names[value], slope=names[slope])
