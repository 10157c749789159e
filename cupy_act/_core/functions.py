"""Finds the function that a call names."""

import functools

from .catalogue import CATALOGUE, Function


@functools.lru_cache(maxsize=256)
def function_of(key: str) -> Function:
    """`key` is a name in the catalogue, or the text of a traced expression."""
    if key in CATALOGUE:
        return CATALOGUE[key]
    if not key.startswith("["):
        raise ValueError(f"cupy_act: the function {key!r} is unknown to this version")
    from .expressions import defined_function  # so that importing the package does not pay for it

    return defined_function(key)
