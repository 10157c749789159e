"""Values that follow from an op and its options alone: cached in eager code, and fixed while torch.compile traces."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")


def is_dynamo() -> bool:
    """Whether TorchDynamo is tracing the caller."""
    return False


# With this mark, Dynamo traces the lambda in the function's place. `torch.compiler.is_dynamo_compiling` would need
# torch imported, or looked up in sys.modules. But Dynamo copies that whole dict, and fails if that imports something.
# A release of Dynamo that ignores the mark still gives the right results, with a graph break at each op.
is_dynamo._torchdynamo_inline = lambda: True  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=4096, typed=True)
def _remembered(build: Callable[..., Any], text: str, /, **options: Any) -> Any:
    return build(text, **options)


def constant(build: Callable[..., T], text: str, options: Mapping[str, Any]) -> T:
    """`build(text, **options)` for a pure `build`, cached. Under torch.compile it runs once, while tracing."""
    if is_dynamo():
        from . import dynamo

        return dynamo.constant(build, text, options)
    try:
        return _remembered(build, text, **options)
    except TypeError:
        pass
    return build(text, **options)  # an option cannot be hashed, or `build` raised, and now does so again
