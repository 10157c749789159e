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
    if key in CATALOGUE:
        formula, parameters = CATALOGUE[key]
        return Function(formula, key.title().replace("_", ""), f'#include "activations/{key}.cuh"', tuple(parameters))
    if not key.startswith("["):
        raise ValueError(f"cupy_act: the function {key!r} is unknown to this version")
    from . import expressions  # so that importing the package does not pay for it

    written, names = expressions.written(key)
    graph, value, (slope,) = expressions.derivatives(key, (expressions.X,))
    cuda = expressions.functor_source(graph, value, slope, len(names))
    return Function(
        expressions.formula_text(written, names), expressions.FUNCTOR, cuda, names, written.has(expressions.UP)
    )
