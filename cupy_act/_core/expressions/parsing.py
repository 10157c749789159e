"""The package's own formulas, from Python's syntax into a graph. Users' formulas are traced, and never come here."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from .graph import Graph
from .printing import SYNTAX

_KINDS = {syntax: kind for kind, syntax in SYNTAX.items()}
_OF_NUMBERS: dict[str, Callable[..., float]] = {
    "neg": operator.neg,
    "mul": operator.mul,
    "div": operator.truediv,
    "sqrt": math.sqrt,
}


def parse(graph: Graph, formula: str, names: Mapping[str, int]) -> int:
    """Adds the formula's nodes, and gives its result. As in `formula_text`, statements that name terms may follow."""
    result, *statements = ast.parse(formula).body
    terms = {statement.targets[0].id: statement.value for statement in statements}  # type: ignore[attr-defined]

    def operation(kind: str, *trees: Any) -> int | float:
        operands = [read(tree) for tree in trees]
        if kind in _OF_NUMBERS and all(isinstance(operand, float) for operand in operands):
            return _OF_NUMBERS[kind](*operands)
        return graph(kind, *operands)

    def read(tree: Any) -> int | float:
        match tree:
            case ast.Constant(int(value) | float(value)):
                return float(value)
            case ast.Name(name):
                return math.pi if name == "pi" else read(terms[name]) if name in terms else names[name]
            case ast.UnaryOp(sign, operand):
                return operation(_KINDS[type(sign)], operand)
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
                return operation(_KINDS[type(sign)], left, right)
        return operation("normal_cdf" if tree.func.id == "Phi" else tree.func.id, *tree.args)

    return int(read(result.value))  # type: ignore[attr-defined]
