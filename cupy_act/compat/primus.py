"""Primus-Turbo's fused activations, for the arrays of any framework.

GELU has the exact form, a clamp comes before the bias, and rows whose `row_mask` is 0 give zeros.
"""

from typing import Any as _Any

from .._ops import builtin as _ops

__all__ = [
    "bias_geglu_impl",
    "bias_gelu_impl",
    "bias_swiglu_impl",
    "weighted_bias_geglu_impl",
    "weighted_bias_quick_geglu_impl",
    "weighted_bias_swiglu_impl",
]

_GEGLU = _ops.geglu.with_options(clamp_at="before_bias")
_SWIGLU = _ops.swiglu.with_options(clamp_at="before_bias")
_QUICK_GEGLU = _ops.quick_geglu.with_options(clamp_at="before_bias")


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
