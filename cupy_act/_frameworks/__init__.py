"""Arrays in, arrays out: one adapter for each framework."""

import sys

from .dispatch import constant, run
from .registry import adapter_module

__all__ = ["constant", "run"]

if sys.modules.get("torch") is not None:
    adapter_module("torch")  # a saved program may be loaded before any op is called, and needs the operator
