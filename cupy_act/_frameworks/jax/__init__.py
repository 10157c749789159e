"""JAX arrays, through one XLA custom call.

From the outside in: `inputs` (adoption), `autodiff`, `batching`, `sharding`, `custom_call`, and at run time `handler`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

from ..._core import results
from ..._core.family import family_of
from ..registry import Arrays
from .autodiff import differentiable
from .inputs import adopted, is_traced

__all__ = ["is_traced", "lend", "run"]


def run(call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    family = family_of(call)
    if outs:
        raise TypeError(
            f"{family.name}: {family.out_keyword(outs)} cannot be used with JAX arrays, which are immutable"
        )
    return _jitted(call)(adopted(family, arrays))


def lend(array: Any, what: str) -> Any:
    """`array`, for a call that runs in another framework."""
    if is_traced(array):
        raise TypeError(f"{what} is traced by JAX, so x must be a JAX or NumPy array")
    return array


@functools.lru_cache(maxsize=1024)
def _jitted(call: str) -> Callable[[Arrays], Arrays]:
    def cupy_act(arrays: Arrays) -> Arrays:  # profiles show this name
        return differentiable(family_of(call), arrays)

    return jax.jit(cupy_act)


def _register_pytrees() -> None:
    for container in results.CONTAINERS:
        jax.tree_util.register_dataclass(container)  # which reads the fields' "static" metadata


_register_pytrees()
