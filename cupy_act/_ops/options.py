"""The options of ops: their names, defaults and checks. Each check returns the value in its one plain form."""

import math
import numbers
from collections.abc import Callable
from typing import Any, Generic, Literal, SupportsFloat, SupportsIndex, TypedDict, TypeVar

import numpy as np

from .._core.dtypes import FLOATS, name_of
from .._frameworks.constants import is_dynamo
from .._frameworks.registry import lends_memory

NUMBERS = (int, float, np.generic)

Check = Callable[[str, Any], Any]  # takes "op: option", with which its errors begin, and the user's value
_Parameter = TypeVar("_Parameter")


class _SharedOptions(TypedDict, total=False):
    limit: SupportsFloat | None
    clamp_at: Literal["after_bias", "before_bias", "after_activation"]
    offset: SupportsFloat
    interleave: SupportsIndex | None
    gate_first: bool
    out_dtype: Any
    padding: Literal["zero", "keep"]
    save_input: Literal["e4m3"] | None
    order: Literal["C", "K"]


class _OptionsWith(_SharedOptions, Generic[_Parameter], total=False):
    alpha: _Parameter
    beta: _Parameter
    slope: _Parameter
    alpha_p: _Parameter
    alpha_n: _Parameter
    eps: _Parameter
    gate_cap: _Parameter
    up_cap: _Parameter | None


Options = _OptionsWith[SupportsFloat]
CallOptions = _OptionsWith[Any]  # at a call, a parameter may be an array of any framework


def _kind_of(value: Any) -> str:
    return repr(value) if value is None or isinstance(value, str | numbers.Number) else type(value).__name__


def is_array(value: Any) -> bool:
    """Whether a parameter was given as an array, and not as a number. TorchDynamo traces this."""
    if value is None or isinstance(value, NUMBERS):
        return False
    if is_dynamo() and isinstance(value, np.ndarray):
        return value.ndim > 0  # Dynamo shows a NumPy scalar as an array too
    return isinstance(value, (list, tuple)) or hasattr(value, "shape") or lends_memory(value)


def number(what: str, value: Any) -> float:
    is_real = isinstance(value, numbers.Real) or (isinstance(value, np.generic) and name_of(value.dtype) in FLOATS)
    if not is_real or isinstance(value, bool):
        raise TypeError(f"{what} must be a Python or NumPy number, got {_kind_of(value)}")
    try:
        return float(value) + 0.0  # -0.0 equals 0.0 in a cache, so it must mean the same
    except OverflowError:
        raise ValueError(f"{what} must fit a float, got an integer of {int(value).bit_length()} bits") from None


def finite(what: str, value: Any) -> float:
    if not math.isfinite(result := number(what, value)):
        raise ValueError(f"{what} must be finite, got {result}")
    return result


def positive(what: str, value: Any) -> float:
    if not (result := number(what, value)) > 0:
        raise ValueError(f"{what} must be positive, got {value}")
    return result


def finite_positive(what: str, value: Any) -> float:
    return positive(what, finite(what, value))


def whole_number(what: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{what} must be an integer, got {_kind_of(value)}")
    if int(value) < 1:
        raise ValueError(f"{what} must be at least 1, got {value}")
    return int(value)


def flag(what: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{what} must be True or False, got {_kind_of(value)}")
    return bool(value)


def one_of(*choices: str) -> Check:
    def check(what: str, value: Any) -> str:
        if isinstance(value, str) and value in choices:
            return choices[choices.index(value)]  # `str` would give the name of an enum's member
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{what} must be one of {', '.join(map(repr, choices))}, got {_kind_of(value)}")

    return check


def optional(check: Check) -> Check:
    return lambda what, value: None if value is None else check(what, value)


def dtype_name(value: Any) -> str | None:
    """The name of any framework's dtype, or None if `value` is no dtype. An array does not stand for its own."""
    try:
        return None if hasattr(value, "ndim") and not isinstance(value, type | np.dtype) else name_of(value)
    except (TypeError, ValueError, SyntaxError):
        return None


def _float_dtype(what: str, value: Any) -> str:
    name = dtype_name(value)
    if name not in FLOATS:
        raise TypeError(f"{what} must be one of {', '.join(FLOATS)}, got {name or _kind_of(value)}")
    return name


def gradient_names(what: str, value: Any) -> tuple[str, ...] | None:
    """The check of `wrt`. The names are sorted, so that their order does not make another call."""
    if isinstance(value, str):
        return (value,)
    if value is None:
        return None
    if not isinstance(value, tuple | list | set | frozenset) or not all(isinstance(name, str) for name in value):
        raise TypeError(f'{what} must be a tuple of names such as ("x",), got {_kind_of(value)}')
    return tuple(sorted(set(value)))


COMMON_DEFAULTS: dict[str, Any] = {"out_dtype": None, "padding": "zero", "save_input": None}
GATED_DEFAULTS: dict[str, Any] = {
    "limit": None,
    "clamp_at": "after_bias",
    "offset": 0.0,
    "interleave": None,
    "gate_first": True,
}
# Added after `define` was released, so a parameter of one of these names shadows the option.
LATER_DEFAULTS: dict[str, Any] = {"order": "C"}
CHECKS: dict[str, Check] = {
    "gate_cap": finite_positive,
    "up_cap": optional(finite_positive),
    "limit": optional(positive),
    "clamp_at": one_of("after_bias", "before_bias", "after_activation"),
    "offset": finite,
    "interleave": optional(whole_number),
    "gate_first": flag,
    "out_dtype": optional(_float_dtype),
    "padding": one_of("zero", "keep"),
    "save_input": optional(one_of("e4m3")),
    "order": one_of("C", "K"),
}
