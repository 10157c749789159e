"""An expression as Python text: the result, then a statement for each term that it uses more than once."""

import ast
import collections
import itertools
from collections.abc import Sequence
from typing import Any

from .graph import Graph

_DEEPEST = 12  # terms nested deeper get a name too, so that nothing recurses far
_BINARY: dict[str, Any] = {"add": ast.Add, "sub": ast.Sub, "mul": ast.Mult, "div": ast.Div, "pow": ast.Pow}
_BINARY |= {"and": ast.BitAnd, "or": ast.BitOr}
_UNARY: dict[str, Any] = {"neg": ast.USub, "not": ast.Invert}
_COMPARE: dict[str, Any] = {"lt": ast.Lt, "le": ast.LtE, "gt": ast.Gt, "ge": ast.GtE, "eq": ast.Eq, "ne": ast.NotEq}
SYNTAX = _BINARY | _UNARY | _COMPARE


def _leaf(kind: str, rest: list[Any], parameters: Sequence[str]) -> ast.expr:
    if kind != "constant":
        return ast.Name(parameters[rest[0]] if rest else kind)
    size = abs(rest[0])
    constant = ast.Constant(int(size) if size.is_integer() and size < 1e9 else size)
    return ast.UnaryOp(ast.USub(), constant) if rest[0] < 0 else constant


def _operation(kind: str, operands: list[ast.expr]) -> ast.expr:
    if kind in _BINARY:
        return ast.BinOp(operands[0], _BINARY[kind](), operands[1])
    if kind in _UNARY:
        return ast.UnaryOp(_UNARY[kind](), operands[0])
    if kind in _COMPARE:
        return ast.Compare(operands[0], [_COMPARE[kind]()], operands[1:])
    return ast.Call(ast.Name(kind), operands, [])


def formula_text(graph: Graph, parameters: Sequence[str]) -> str:
    """The text of the graph's last node, such as "t_1 * t_1; t_1 = exp(x + 1)"."""
    uses = collections.Counter(operand for number in range(len(graph.nodes)) for operand in graph.operands(number))
    trees: list[ast.expr] = []
    depths: list[int] = []
    named: list[str] = []
    free_names = (name for count in itertools.count(1) if (name := f"t_{count}") not in parameters)
    for number, (kind, *rest) in enumerate(graph.nodes):
        operands = graph.operands(number)
        tree = _operation(kind, [trees[o] for o in operands]) if operands else _leaf(kind, rest, parameters)
        depth = max((depths[operand] + 1 for operand in operands), default=0)
        if uses[number] and (depth > _DEEPEST or (depth > 1 and uses[number] > 1)):
            name = next(free_names)
            named.append(f"{name} = {ast.unparse(tree)}")
            tree, depth = ast.Name(name), 0
        trees.append(tree)
        depths.append(depth)
    return "; ".join([ast.unparse(trees[-1]), *named])
