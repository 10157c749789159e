"""An expression as a list of operations, each on earlier ones. Equal operations are stored once.

The text of a graph is stored in pickles and exported programs: operations may be added, but never changed.
"""

import json
import keyword
from collections.abc import Iterable
from typing import Any

MAX_OPERATIONS = 500
LARGEST_CONSTANT = 3.4028234663852886e38

LEAVES = ("x", "parameter", "constant")  # the last two hold a position and a value, where others hold operands
FUNCTIONS = ("exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tanh", "erf", "sigmoid", "softplus", "relu", "abs")
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
CONDITIONS = (*COMPARISONS, "and", "or", "not")
_ARITY = {
    **dict.fromkeys((*FUNCTIONS, "neg", "not"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "pow", "minimum", "maximum", "and", "or", *COMPARISONS), 2),
    "where": 3,
}

Node = tuple[Any, ...]


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._numbers: dict[Node, int] = {}

    def add(self, *node: Any) -> int:
        if node not in self._numbers:
            self._numbers[node] = len(self.nodes)
            self.nodes.append(node)
        return self._numbers[node]

    def operands(self, number: int) -> Node:
        kind, *rest = self.nodes[number]
        return () if kind in LEAVES else tuple(rest)

    def needed_for(self, roots: Iterable[int]) -> list[int]:
        """In an order that they can be computed in."""
        needed = set(roots)
        for number in reversed(range(len(self.nodes))):
            if number in needed:
                needed.update(self.operands(number))
        return sorted(needed)

    def text(self, parameters: Iterable[str]) -> str:
        """The last node is the result."""
        return json.dumps([list(parameters), self.nodes], separators=(",", ":"))

    @classmethod
    def from_text(cls, text: str) -> tuple["Graph", tuple[str, ...]]:
        """The text may come from a file, and its numbers go into CUDA source, so every part is checked."""
        parameters, nodes = json.loads(text)
        graph = cls()
        is_sound = bool(nodes) and all(name.isidentifier() and not keyword.iskeyword(name) for name in parameters)
        for number, (kind, *rest) in enumerate(nodes):
            if kind == "constant":
                is_sound &= len(rest) == 1 and type(rest[0]) is float and abs(rest[0]) <= LARGEST_CONSTANT
            else:
                end = len(parameters) if kind == "parameter" else number
                is_sound &= len(rest) == {"x": 0, "parameter": 1, **_ARITY}.get(kind)
                is_sound &= all(type(operand) is int and 0 <= operand < end for operand in rest)
            if not is_sound or graph.add(kind, *rest) != number:
                break
        if not is_sound or len(graph.nodes) != len(nodes):
            raise ValueError("cupy_act: a stored formula is damaged, or was saved by a newer version")
        return graph, tuple(parameters)
