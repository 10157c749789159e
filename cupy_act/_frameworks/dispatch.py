"""The way from an op into x's framework. TorchDynamo traces these functions, so they do little."""

import functools
from collections.abc import Callable, Mapping
from sys import modules
from typing import Any, TypeVar

from .registry import RUNNERS, Arrays, runner_of

T = TypeVar("T")


def run(call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    torch = modules.get("torch")
    if torch is not None and torch.compiler.is_dynamo_compiling():
        from .torch import traced

        return traced.run(call, arrays, outs)
    x = arrays["x"]
    return (RUNNERS.get(type(x)) or runner_of(x))(call, arrays, outs)


@functools.lru_cache(maxsize=4096, typed=True)
def _remembered(build: Callable[..., Any], text: str, /, **options: Any) -> Any:
    return build(text, **options)


def constant(build: Callable[..., T], text: str, options: Mapping[str, Any]) -> T:
    """`build(text, **options)` for a pure `build`, cached. Under torch.compile it runs once, while tracing."""
    torch = modules.get("torch")
    if torch is not None and torch.compiler.is_dynamo_compiling():
        from .torch import traced

        return traced.constant(build, text, options)
    try:
        return _remembered(build, text, **options)
    except TypeError:
        pass
    return build(text, **options)  # an option that cannot be hashed gets its own error too
