"""JAX arrays, through one XLA custom call.

From the outside in: `inputs` (adoption), `autodiff`, `batching`, `sharding`, `custom_call`, and at run time `handler`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

from ..._core.family import family_of
from ..jax_pytrees import register_with_jax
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


register_with_jax()
