"""The way from an op into x's framework. TorchDynamo traces these functions, so they do little."""

from collections.abc import Callable
from typing import Any

from .registry import RUNNERS, Arrays, runner_of


def run(call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    x = arrays["x"]
    return (RUNNERS.get(type(x)) or runner_of(x))(call, arrays, outs)


def constant(build: Callable[..., str], text: str, options: dict[str, Any]) -> str:
    """`build(text, **options)`, where `build` has an lru_cache."""
    try:
        return build(text, **options)
    except TypeError:
        pass
    return build.__wrapped__(text, **options)  # an option that cannot be hashed gets its own error too
