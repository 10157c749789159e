"""The way from an op into x's framework. TorchDynamo traces these functions, so they do little."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from .registry import RUNNERS, Arrays, runner_of

T = TypeVar("T")


def is_dynamo() -> bool:
    return False


# Dynamo traces this in the function's place. Asking torch would need it imported, or a look into sys.modules, which
# Dynamo copies whole, failing if that imports something.
is_dynamo._torchdynamo_inline = lambda: True  # type: ignore[attr-defined]


def run(call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    if is_dynamo():
        from .torch import traced

        return traced.run(call, arrays, outs)
    x = arrays["x"]
    return (RUNNERS.get(type(x)) or runner_of(x))(call, arrays, outs)


@functools.lru_cache(maxsize=4096, typed=True)
def _remembered(build: Callable[..., Any], text: str, /, **options: Any) -> Any:
    return build(text, **options)


def constant(build: Callable[..., T], text: str, options: Mapping[str, Any]) -> T:
    """`build(text, **options)` for a pure `build`, cached. Under torch.compile it runs once, while tracing."""
    if is_dynamo():
        from .torch import traced

        return traced.constant(build, text, options)
    try:
        return _remembered(build, text, **options)
    except TypeError:
        pass
    return build(text, **options)  # an option that cannot be hashed gets its own error too
