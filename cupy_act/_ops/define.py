"""Ops from a user's formula."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self, SupportsFloat

from .._core.functions import function_of
from .op import Op
from .options import COMMON_DEFAULTS, GATED_DEFAULTS, finite
from .recipe import Recipe

_ARRAYS = ("x", "up", "dy", "bias", "up_bias", "row_scale", "row_mask", "group_sizes", "row_counts", "quant_scale")
# Fixed for good: a keyword that ops gain later is shadowed by a parameter of that name, not added here.
_RESERVED = frozenset({"self", "out", "wrt", "return_output", "format", *_ARRAYS, *COMMON_DEFAULTS, *GATED_DEFAULTS})
_MOST_PARAMETERS = 64

if TYPE_CHECKING:

    class DefinedOp(Op):
        """An op that takes keywords that a type checker cannot know."""

        def __call__(self, *args: Any, **keywords: Any) -> Any: ...
        def backward(self, *args: Any, **keywords: Any) -> Any: ...
        def quantize(self, *args: Any, **keywords: Any) -> Any: ...
        def with_options(self, **options: Any) -> Self: ...

else:
    DefinedOp = Op


def define(name: str, function: Callable[..., Any], /, **parameters: SupportsFloat) -> DefinedOp:
    """An op from its formula, with all that a built-in op has. The derivative is worked out.

        star = define("star_relu", lambda x, s, b: s * cupy_act.math.relu(x) ** 2 + b, s=0.8944, b=-0.4472)

    `function` is called once, on symbols, and may use arithmetic, comparisons and `cupy_act.math`. Its arguments
    after x become parameters with the defaults given here. A call may give each another number, or an array, which has
    a gradient; a new value compiles nothing. If the second argument is `up`, the op is gated, and y is f(gate, up):

        blend = define("blend", lambda x, up, t: cupy_act.math.tanh(x * up) + t * x, t=0.5)
    """
    from .._core.expressions.graph import is_parameter_name  # here, so that importing the package stays quick
    from .tracer import trace

    if not isinstance(name, str):
        raise TypeError(f'define: name must be a string, as in define("name", function), got {type(name).__name__}')
    if not name or not name.isprintable():
        raise ValueError(f"define: name must be one line of text, got {name!r}")
    what = f"define({name!r})"
    if not callable(function):
        raise TypeError(f"{what}: function must be callable, such as lambda x: x * x, got {type(function).__name__}")
    if len(parameters) > _MOST_PARAMETERS:
        raise ValueError(f"{what}: a formula may have at most {_MOST_PARAMETERS} parameters, got {len(parameters)}")
    for key in parameters:
        if key in _RESERVED or not is_parameter_name(key):
            raise ValueError(f"{what}: the parameter name {key!r} is reserved or no identifier; rename it")
    values: dict[str, float | None] = {key: finite(f"{what}: {key}", value) for key, value in parameters.items()}
    key = trace(what, function, sorted(values))
    return DefinedOp(Recipe(name, key, function_of(key).takes_up, values, {}).text)
