"""Finds the function that a call names, by its key: a name in the catalogue, or the text of a traced expression."""

import functools
from typing import NamedTuple

from .catalogue import CATALOGUE


class Function(NamedTuple):
    formula: str  # in Python's syntax; statements that name its terms may follow
    functor: str  # a class template with one member for each parameter, in order
    cuda: str  # the source that defines it
    parameters: tuple[str, ...] = ()
    takes_up: bool = False  # it is a function of the gate and the up together


@functools.lru_cache(maxsize=256)
def function_of(key: str) -> Function:
    """For a traced expression, this derives the slope and writes the functor's source."""
    if key in CATALOGUE:
        formula, parameters = CATALOGUE[key]
        return Function(formula, key.title().replace("_", ""), f'#include "activations/{key}.cuh"', tuple(parameters))
    if not key.startswith("["):
        raise ValueError(f"cupy_act: the function {key!r} is unknown to this version")
    from . import expressions  # so that importing the package does not pay for it

    written, names = expressions.written(key)
    takes_up = written.has(expressions.UP)
    if takes_up:
        cuda = _surface_source(key, expressions.FUNCTOR, len(names), ())
    else:
        graph, value, (slope,) = expressions.derivatives(key, (expressions.X,))
        cuda = expressions.functor_source(graph, value, slope, len(names))
    return Function(expressions.formula_text(written, names), expressions.FUNCTOR, cuda, names, takes_up)


@functools.lru_cache(maxsize=256)
def surface_of(key: str, wanted: tuple[int, ...]) -> Function:
    """The function with a Surface functor, for kernels/parameters.cuh.

    Beside the slopes by x and up, that functor gives those by the parameters at the positions in `wanted`.
    """
    function = function_of(key)
    name = f"{function.functor}Surface"
    return function._replace(functor=name, cuda=_surface_source(key, name, len(function.parameters), wanted))


def _surface_source(key: str, name: str, parameters: int, wanted: tuple[int, ...]) -> str:
    from . import expressions

    leaves = expressions.X, expressions.UP, *[("parameter", position) for position in wanted]
    graph, value, (slope, up_slope, *others) = expressions.derivatives(key, leaves)
    by_position = dict(zip(wanted, others, strict=True))
    return expressions.surface_source(name, graph, [value, slope, up_slope, *map(by_position.get, range(parameters))])
