"""A function as a graph of operations, from which its derivatives, its CUDA functor and its display are made."""

import functools

from ..catalogue import CATALOGUE
from .calculus import Derivatives, differentiate
from .cuda import FUNCTOR, functor_source, surface_source
from .graph import UP, Graph, Node, X
from .parsing import parse
from .printing import formula_text

__all__ = ["FUNCTOR", "UP", "X", "derivatives", "formula_text", "functor_source", "surface_source", "written"]


def written(key: str) -> tuple[Graph, tuple[str, ...]]:
    """The function as its author wrote it, with the result last, and the names of its parameters."""
    if key not in CATALOGUE:
        return Graph.from_text(key)
    graph, (formula, parameters) = Graph(), CATALOGUE[key]
    names = {name: graph.add("parameter", position) for position, name in enumerate(parameters)}
    parse(graph, formula, {**names, "x": graph.add(*X)})
    return graph, tuple(parameters)


@functools.lru_cache(maxsize=256)
def derivatives(key: str, leaves: tuple[Node, ...]) -> Derivatives:
    """The function's value, and its slope by each leaf: X, UP or ("parameter", position)."""
    return differentiate(written(key)[0], leaves)
