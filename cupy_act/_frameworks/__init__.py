"""Arrays in, arrays out: one adapter for each framework."""

import sys

from .._core.results import ON_BUILD
from .dispatch import constant, run
from .jax_pytrees import register_with_jax
from .registry import adapter_module

__all__ = ["constant", "register_with_torch", "run"]

ON_BUILD.append(register_with_jax)


def register_with_torch() -> None:
    """A saved program may be loaded before any op is called, and needs the operator and the containers."""
    if sys.modules.get("torch") is not None:
        adapter_module("torch")
