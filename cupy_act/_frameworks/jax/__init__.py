"""JAX arrays, through one XLA custom call on CUDA, and through XLA's own operations elsewhere.

A call passes through `inputs` (other frameworks' arrays), `autodiff`, `batching` (vmap), `partitioning` (shards) and
`custom_call`. That lowers it to the code in `portable`, or on CUDA to a custom call that `handler` serves.
"""

import atexit
import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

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
    """The array, ready to be read as memory by a call whose x belongs to another framework."""
    if is_traced(array):
        raise TypeError(f"{what} is traced by JAX, so x must be a JAX or NumPy array")
    return array


@functools.lru_cache(maxsize=1024)
def _jitted(call: str) -> Callable[[Arrays], Arrays]:
    def cupy_act(arrays: Arrays) -> Arrays:  # profiles show this name
        return differentiable(family_of(call), arrays)

    return jax.jit(cupy_act)


def _finish_pending_work(process: int) -> None:
    """Waits for XLA before the interpreter exits.

    XLA calls our handler on a thread of its own. That needs the GIL, which an interpreter that is ending never gives
    up.
    """
    if os.getpid() != process:  # a forked child has none of XLA's threads
        return
    with jax.set_mesh(None), jax.transfer_guard("allow"):
        # A device starts its programs in order, so this one also waits for those whose results were dropped.
        last = [_tiny_program(jax.device_put(np.zeros(1, np.uint8), device)) for device in jax.local_devices()]
    for array in last + jax.live_arrays():
        with contextlib.suppress(Exception):  # an unread result's error is of no use now
            array.block_until_ready()


_tiny_program = jax.jit(lambda x: ~x)

atexit.register(_finish_pending_work, os.getpid())  # JAX registered its own cleanup earlier, so that runs later
