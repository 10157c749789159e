"""Finds an array's adapter. Only frameworks that are already imported are looked at."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from .constants import is_dynamo

Arrays = dict[str, Any]
Runner = Callable[[str, Arrays, Arrays], Arrays]  # a call's text, its inputs and the caller's buffers, to its results

_ARRAY_TYPES = {"numpy": "ndarray", "cupy": "ndarray", "torch": "Tensor", "jax": "Array"}

RUNNERS: dict[type, Runner] = {}


def framework_of(value: object) -> str:
    """The name of the value's adapter module: "numpy", "cupy", "torch", "jax" or "dlpack". Lists go to NumPy."""
    if is_dynamo():  # after a graph break it traces each function by itself, and can fail on sys.modules
        from .dynamo import outside_the_graph

        return outside_the_graph(framework_of, value)
    for name, array_type in _ARRAY_TYPES.items():
        if isinstance(value, getattr(sys.modules.get(name), array_type, ())):
            return name
    return "dlpack" if lends_memory(value) else "numpy"


def lends_memory(value: object) -> bool:
    return hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")


def adapter_module(framework: str) -> Any:
    return importlib.import_module(f"{__package__}.{framework}")


def runner_of(value: object) -> Runner:
    """The runner for a value whose type is not in RUNNERS yet."""
    framework = framework_of(value)
    runner = adapter_module(framework).run
    # Any other type is not cached: one of its instances may have an array interface, and the next not.
    if framework not in ("numpy", "dlpack") or isinstance(value, np.ndarray):
        RUNNERS[type(value)] = runner
    return runner
