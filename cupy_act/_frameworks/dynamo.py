"""What needs TorchDynamo itself. Imported only while it traces, since loading Dynamo takes a second."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar


def _build(build: Callable[..., Any], text: str, keys: tuple[str, ...], *values: Any) -> Any:
    return build(text, **dict(zip(keys, values, strict=True)))


torch.compiler.assume_constant_result(_build)


def _guarded(key: str, value: Any) -> Any:
    """An option as a plain value, which the graph is then compiled for.

    Dynamo makes a number symbolic once it has seen it change, but a call's text needs its value.
    """
    if isinstance(value, (np.ndarray, np.generic)):
        # Dynamo holds it as a tensor. Without fullgraph, this error makes it run the call outside the graph.
        raise TypeError(f"cupy_act: under torch.compile, {key} must be a Python number; convert it with .item()")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return value
    return guard_scalar(value)


def constant(build: Callable[..., Any], text: str, options: Mapping[str, Any]) -> Any:
    """`constants.constant` while Dynamo traces: `build` runs for real, and its result is a constant of the graph."""
    return _build(build, text, tuple(options), *[_guarded(key, value) for key, value in options.items()])


@torch.compiler.disable  # type: ignore[untyped-decorator,misc,unused-ignore]
def outside_the_graph(function: Callable[..., Any], *arguments: Any) -> Any:
    """Breaks the graph, and runs the function without tracing any of it."""
    return function(*arguments)
