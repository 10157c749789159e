"""JAX arrays, as plain arrays."""

from typing import Any

import jax

from .._core.family import family_of
from . import dlpack
from .registry import Arrays


def lend(array: Any, what: str) -> Any:
    if isinstance(array, jax.core.Tracer):
        raise TypeError(f"{what} must be a concrete array, got a JAX tracer")
    return array


def run(call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    name = family_of(call).name
    if outs:
        raise TypeError(f"{name}: out cannot be used with JAX arrays, which are immutable")
    lend(arrays["x"], f"{name}: x")
    return dlpack.run(call, arrays, outs)
