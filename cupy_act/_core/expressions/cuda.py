"""An expression as a functor like those in cuda_src/activations. No name that the user chose appears in it."""

from collections.abc import Sequence
from typing import NamedTuple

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
_SURFACE_FUNCTOR = """\
#include "activations/softplus.cuh"

template <class T> struct {name} {{
  static constexpr bool has_angles = {has_angles};
{members}
  static DEVICE {name} with({parameters}) {{
{once}    return {{{kept}}};
  }}

  DEVICE Surface<T, {count}> operator()(
      [[maybe_unused]] T a, [[maybe_unused]] T u, [[maybe_unused]] bool large) const {{
{body}    return {{{value}, {slope}, {up_slope}, {{{parameter_slopes}}}, {has_large_angle}}};
  }}
}};
"""


def _leaf(kind: str, held: float = 0) -> str:
    """The C++ for a leaf. `held` is a constant's value, or a parameter's position."""
    if kind != "constant":
        return {"x": "a", "up": "u"}.get(kind, f"p{held}")
    underflows = 0 < abs(held) < _SMALLEST_FLOAT  # the compiler would warn
    return f"T(same<T, double> ? {held!r} : 0)" if underflows else f"T({held!r})"


class _Variable(NamedTuple):
    type: str
    name: str
    varies: bool  # with the gate or the up


class _Statements:
    """The C++ statements that compute some nodes of a graph. `names` has the expression for each node."""

    def __init__(self, graph: Graph, results: Sequence[int]) -> None:
        self.graph = graph
        self.variables: dict[str, _Variable] = {}  # by their code, so a curve's value and slope come from one call
        self.names: dict[int, str] = {}
        self.varies: dict[int, bool] = {}
        for number in graph.needed_for(results):
            kind, *held = graph.nodes[number]
            operands = graph.operands(number)
            self.varies[number] = kind in ("x", "up") or any(self.varies[operand] for operand in operands)
            self.names[number] = _leaf(kind, *held) if kind in LEAVES else self.emit(number, kind, operands)

    def declare(self, type: str, code: str, like: int) -> str:
        """The name of a variable with this code, which is new unless there is one. It varies if node `like` does."""
        return self.variables.setdefault(code, _Variable(type, f"t{len(self.variables)}", self.varies[like])).name

    def emit(self, number: int, kind: str, operands: Sequence[int]) -> str:
        """Declares what computes one operation, and gives the expression for its value."""
        names = [self.names[operand] for operand in operands]
        if kind == "div" and self.graph.value(operands[1]) is not None:
            names[1] = self.declare("T", names[1], operands[1])  # a literal 0 would draw a warning
        if curve := _CURVES.get(kind.removesuffix("_slope")):
            member = ".value" if kind in _CURVES else ".slope"
            return self.declare("Curve<T>", f"{curve}({names[0]})", number) + member
        return self.declare("bool" if kind in CONDITIONS else "T", _CODE[kind].format(*names), number)

    def lines(self, *varies: bool) -> str:
        """The declarations of the variables whose `varies` is among these."""
        return "".join(f"    {v.type} {v.name} = {code};\n" for code, v in self.variables.items() if v.varies in varies)


class _QuickStatements(_Statements):
    """Statements with less work for each element.

    They use our own sine and expm1 in place of libm's. A divisor that is made of parameters and constants alone is
    inverted once, and multiplied by.
    """

    def emit(self, number: int, kind: str, operands: Sequence[int]) -> str:
        first, last = self.names[operands[0]], self.names[operands[-1]]
        if kind == "div" and not self.varies[operands[1]]:
            inverse = self.declare("T", f"reciprocal({last})", operands[1])
            return inverse if self.graph.value(operands[0]) == 1 else self.declare("T", f"{first} * {inverse}", number)
        if kind in ("sin", "cos"):
            code = f"sine({first}, large)" if self.varies[number] else f"sine({first})"
            return self.declare("Curve<T>", code, number) + (".value" if kind == "sin" else ".slope")
        if kind in ("expm1", "exp") and self.graph.has(("expm1", *operands)):
            curve = self.declare("Curve<T>", f"exp_minus_one({first})", number)
            return curve + (".value" if kind == "expm1" else ".slope")
        return super().emit(number, kind, operands)


def functor_source(graph: Graph, value: int, slope: int, parameters: int) -> str:
    """The functor of a function of x alone, whose parameters are numbers. It gives a Curve: value and slope."""
    code = _Statements(graph, [value, slope])
    members, body = "".join(f"  T p{i};\n" for i in range(parameters)), code.lines(False, True)
    return _FUNCTOR.format(name=FUNCTOR, members=members, body=body, value=code.names[value], slope=code.names[slope])


def surface_source(name: str, graph: Graph, results: Sequence[int | None]) -> str:
    """The functor for kernels/parameters.cuh. Its Surface has the value, and the slopes by x, up and each parameter.

    `results` has the nodes of those, with None for a slope that is not wanted. The functor's `with` takes the
    parameters, and computes ahead all that depends on them alone.
    """
    code = _QuickStatements(graph, [result for result in results if result is not None])
    value, slope, up_slope, *slopes = ["0" if result is None else code.names[result] for result in results]
    parameters = [_Variable("T", f"p{i}", False) for i in range(len(slopes))]
    kept = parameters + [variable for variable in code.variables.values() if not variable.varies]
    sines = [n for n, varies in code.varies.items() if varies and graph.nodes[n][0] in ("sin", "cos")]
    tests = dict.fromkeys(f"is_large_angle({code.names[graph.nodes[number][1]]})" for number in sines)
    return _SURFACE_FUNCTOR.format(
        name=name,
        has_angles="true" if tests else "false",
        has_large_angle=" || ".join(tests) or "false",
        members="".join(f"  {variable.type} {variable.name};\n" for variable in kept),
        parameters=", ".join(f"T {parameter.name}" for parameter in parameters),
        once=code.lines(False),
        kept=", ".join(variable.name for variable in kept),
        count=len(slopes),
        body=code.lines(True),
        value=value,
        slope=slope,
        up_slope=up_slope,
        parameter_slopes=", ".join(slopes),
    )
