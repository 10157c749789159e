"""An expression as a list of operations, each on earlier ones. Equal operations are stored once.

The text of a graph is stored in pickles and exported programs: operations may be added, but never changed.
"""

import json
import keyword
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ..dtypes import FLOAT32_MAX

MAX_OPERATIONS = 500
LARGEST_CONSTANT = FLOAT32_MAX

LEAVES = (
    "x",
    "up",
    "parameter",
    "constant",
)  # in place of operands, a parameter has its position, a constant its value
X, UP = ("x",), ("up",)
FUNCTIONS = ("exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tanh", "erf", "sigmoid", "softplus", "relu", "abs")
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
CONDITIONS = (*COMPARISONS, "and", "or", "not")
_ARITY = {
    **dict.fromkeys((*FUNCTIONS, "neg", "not"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "pow", "minimum", "maximum", "and", "or", *COMPARISONS), 2),
    "where": 3,
}

Node = tuple[Any, ...]  # the kind, then the numbers of its operands: their positions in `Graph.nodes`


def conditions_taken_by(kind: str) -> int:
    """How many of this operation's operands are conditions. They come first, and the others are numbers."""
    return {"and": 2, "or": 2, "not": 1, "where": 1}.get(kind, 0)


def is_parameter_name(name: object) -> bool:
    return isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name)


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._numbers: dict[Node, int] = {}

    def add(self, *node: Any) -> int:
        """Adds a node as it is, without simplifying it, and gives its number."""
        if node not in self._numbers:
            self._numbers[node] = len(self.nodes)
            self.nodes.append(node)
        return self._numbers[node]

    def __call__(self, kind: str, *given: int | float) -> int:
        """Adds an operation. An operand is a node's number, or a float for a constant.

        A subclass simplifies by methods named `_<kind>`, which give another node, or None to leave it.
        """
        operands = [self.add("constant", o) if isinstance(o, float) else o for o in given]
        rule: Callable[..., int | None] | None = getattr(self, f"_{kind}", None)
        simpler = rule(*operands) if rule else None
        return self.add(kind, *operands) if simpler is None else simpler

    def include(self, other: "Graph", roots: Sequence[int], leaves: Mapping[Node, int] = {}) -> list[int]:
        """Copies what `other` needs for its `roots`, and gives their numbers here.

        `leaves` maps some of other's leaves to nodes of this graph, which take their place.
        """
        new: dict[int, int] = {}
        for number in other.needed_for(roots):
            if (node := other.nodes[number])[0] in LEAVES:
                new[number] = leaves[node] if node in leaves else self.add(*node)
            else:
                new[number] = self(node[0], *(new[operand] for operand in node[1:]))
        return [new[root] for root in roots]

    def has(self, node: Node) -> bool:
        return node in self._numbers

    def value(self, number: int) -> float | None:
        """A constant's value, or None for any other node."""
        return self.nodes[number][1] if self.nodes[number][0] == "constant" else None

    def inside(self, number: int, kind: str) -> int | None:
        """The node's first operand if it is an operation of this kind, or else None."""
        return self.nodes[number][1] if self.nodes[number][0] == kind else None

    def operands(self, number: int) -> Node:
        kind, *rest = self.nodes[number]
        return () if kind in LEAVES else tuple(rest)

    def needed_for(self, roots: Iterable[int]) -> list[int]:
        """The roots and all that they depend on, in an order in which they can be computed."""
        needed = set(roots)
        for number in reversed(range(len(self.nodes))):
            if number in needed:
                needed.update(self.operands(number))
        return sorted(needed)

    def text(self, parameters: Iterable[str]) -> str:
        """The parameters' names and the nodes, as JSON. The last node is the result."""
        return json.dumps([list(parameters), self.nodes], separators=(",", ":"))

    @classmethod
    def from_text(cls, text: str) -> tuple["Graph", tuple[str, ...]]:
        """The graph and its parameters' names.

        The text may come from a file, and its numbers go into CUDA source, so every part is checked.
        """
        graph = cls()
        try:
            parameters, nodes = json.loads(text)
            is_sound = (
                type(parameters) is list
                and all(is_parameter_name(name) for name in parameters)
                and len(set(parameters)) == len(parameters)
                and sum(kind not in LEAVES for kind, *_ in nodes) <= MAX_OPERATIONS
                and all(graph._fits(n, len(parameters)) and graph.add(*n) == i for i, n in enumerate(nodes))
                and nodes[-1][0] not in CONDITIONS
            )
        except (TypeError, ValueError, LookupError, RecursionError):
            is_sound = False
        if not is_sound:
            raise ValueError("cupy_act: a stored formula is damaged, or was saved by a newer version")
        return graph, tuple(parameters)

    def _fits(self, node: list[Any], parameters: int) -> bool:
        """Whether the node is well formed, and reads only earlier nodes, each of the right type."""
        kind, *rest = node
        if kind == "constant":
            return len(rest) == 1 and type(rest[0]) is float and abs(rest[0]) <= LARGEST_CONSTANT
        end = parameters if kind == "parameter" else len(self.nodes)
        if len(rest) != {"x": 0, "up": 0, "parameter": 1, **_ARITY}.get(kind):
            return False
        if not all(type(operand) is int and 0 <= operand < end for operand in rest):
            return False
        return kind in LEAVES or all(
            (self.nodes[operand][0] in CONDITIONS) == (position < conditions_taken_by(kind))
            for position, operand in enumerate(rest)
        )
