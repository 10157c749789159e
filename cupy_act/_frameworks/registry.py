"""Finds an array's adapter. Only frameworks that are already imported are looked at."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

Arrays = dict[str, Any]
Runner = Callable[[str, Arrays, Arrays], Arrays]  # a call's text, its inputs and the caller's buffers, to its results

_ARRAY_TYPES = {"numpy": "ndarray", "cupy": "ndarray", "torch": "Tensor", "jax": "Array"}

RUNNERS: dict[type, Runner] = {}


def framework_of(value: object) -> str:
    """The name of the adapter's module. Numbers and lists go to NumPy."""
    for name, array_type in _ARRAY_TYPES.items():
        if isinstance(value, getattr(sys.modules.get(name), array_type, ())):
            return name
    return "dlpack" if hasattr(value, "__dlpack__") else "numpy"


def adapter_module(framework: str) -> Any:
    return importlib.import_module(f"{__package__}.{framework}")


def runner_of(value: object) -> Runner:
    runner = RUNNERS.get(type(value))
    if runner is None:
        runner = RUNNERS[type(value)] = adapter_module(framework_of(value)).run
    return runner
