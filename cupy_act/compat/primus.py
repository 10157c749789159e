"""Primus-Turbo's fused activations, for the arrays of any framework.

The `_with_probs` functions are in Primus-Turbo's releases. The `_impl` functions follow a change proposed to it.
GELU has the exact form, a clamp comes before the bias, and rows whose `row_mask` is 0 give zeros.
"""

from math import prod as _prod
from typing import Any as _Any

from .._ops import builtin as _ops
from .._ops.op import Op as _Op

__all__ = [
    "bias_geglu_impl",
    "bias_gelu_impl",
    "bias_swiglu_impl",
    "geglu_with_probs",
    "swiglu_with_probs",
    "weighted_bias_geglu_impl",
    "weighted_bias_quick_geglu_impl",
    "weighted_bias_swiglu_impl",
]

_GEGLU = _ops.geglu.with_options(clamp_at="before_bias")
_SWIGLU = _ops.swiglu.with_options(clamp_at="before_bias")
_QUICK_GEGLU = _ops.quick_geglu.with_options(clamp_at="before_bias")


def _with_probs(op: _Op, x: _Any, probs: _Any, row_mask: _Any, clamp_limit: float | None) -> _Any:
    # Primus-Turbo flattens the rows of both arrays, and does not restore them in its result.
    if getattr(probs, "ndim", 0) > 1:
        probs = probs.reshape(-1)
    y = op(x, row_scale=probs, row_mask=row_mask, limit=clamp_limit)
    return y if y.ndim == 2 else y.reshape(_prod(y.shape[:-1]), y.shape[-1])


def swiglu_with_probs(x: _Any, probs: _Any, row_mask: _Any, clamp_limit: float | None = None) -> _Any:
    """SwiGLU of the clamped `x`, gates first, times one probability per row. The result is `[rows, H]`."""
    return _with_probs(_ops.swiglu, x, probs, row_mask, clamp_limit)


def geglu_with_probs(x: _Any, probs: _Any, row_mask: _Any, clamp_limit: float | None = None) -> _Any:
    """GEGLU of the clamped `x`, gates first, times one probability per row. The result is `[rows, H]`."""
    return _with_probs(_ops.geglu, x, probs, row_mask, clamp_limit)


def bias_gelu_impl(input: _Any, bias: _Any = None, row_mask: _Any = None) -> _Any:
    """GELU of `input + bias`."""
    return _ops.gelu(input, bias=bias, row_mask=row_mask)


def bias_geglu_impl(input: _Any, bias: _Any = None, row_mask: _Any = None, clamp_value: float | None = None) -> _Any:
    """GEGLU of the clamped `input` plus `bias`, gates first."""
    return _GEGLU(input, bias=bias, row_mask=row_mask, limit=clamp_value)


def bias_swiglu_impl(input: _Any, bias: _Any = None, row_mask: _Any = None, clamp_value: float | None = None) -> _Any:
    """SwiGLU of the clamped `input` plus `bias`, gates first."""
    return _SWIGLU(input, bias=bias, row_mask=row_mask, limit=clamp_value)


def weighted_bias_geglu_impl(
    input: _Any, bias: _Any = None, weights: _Any = None, row_mask: _Any = None, clamp_value: float | None = None
) -> _Any:
    """`bias_geglu_impl` times one weight per row."""
    return _GEGLU(input, bias=bias, row_scale=weights, row_mask=row_mask, limit=clamp_value)


def weighted_bias_swiglu_impl(
    input: _Any, bias: _Any = None, weights: _Any = None, row_mask: _Any = None, clamp_value: float | None = None
) -> _Any:
    """`bias_swiglu_impl` times one weight per row."""
    return _SWIGLU(input, bias=bias, row_scale=weights, row_mask=row_mask, limit=clamp_value)


def weighted_bias_quick_geglu_impl(
    input: _Any,
    bias: _Any = None,
    weights: _Any = None,
    row_mask: _Any = None,
    linear_offset: float = 0.0,
    clamp_value: float | None = None,
) -> _Any:
    """Gated quick GELU of the clamped `input` plus `bias`, times one weight per row."""
    return _QUICK_GEGLU(input, bias=bias, row_scale=weights, row_mask=row_mask, limit=clamp_value, offset=linear_offset)
