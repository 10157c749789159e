"""The way from an op into x's framework. TorchDynamo traces these functions, so they do little."""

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


def constant(build: Callable[..., T], text: str, options: Mapping[str, Any]) -> T:
    """`build(text, **options)`, where `build` has an lru_cache. Under torch.compile it runs once, while tracing."""
    torch = modules.get("torch")
    if torch is not None and torch.compiler.is_dynamo_compiling():
        from .torch import traced

        plain = build.__wrapped__  # type: ignore[attr-defined]  # torch 2.11 cannot read a cache's own attributes
        return traced.constant(plain.__module__, plain.__name__, text, options)
    try:
        return build(text, **options)
    except TypeError:
        uncached = build.__wrapped__  # type: ignore[attr-defined]
    return uncached(text, **options)  # an option that cannot be hashed gets its own error too
