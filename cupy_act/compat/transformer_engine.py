"""TransformerEngine's scaled activations, for the arrays of any framework.

`act_scales` has one value per row. A `glu_interleave_size` of 0 means two halves, gates first.
With `cupy_act.FP8` or `cupy_act.MXFP8` as its `quantizer`, a forward function returns a `cupy_act.Quantized`.
The backward functions take no quantizer but None, and return `(grad_input, grad_scales)`,
the second None without `compute_scale_grad`.
"""

from typing import Any as _Any

from .._ops import builtin as _ops
from .._ops.fp8 import FP8 as _FP8
from .._ops.fp8 import MXFP8 as _MXFP8
from .._ops.op import Op as _Op

__all__ = [
    "scaled_clamped_dswiglu",
    "scaled_clamped_swiglu",
    "scaled_dsituglu",
    "scaled_dsrelu",
    "scaled_dswiglu",
    "scaled_situglu",
    "scaled_srelu",
    "scaled_swiglu",
]

_Format = _FP8 | _MXFP8 | None


def _forward(op: _Op, x: _Any, scales: _Any, quantizer: _Format, **options: _Any) -> _Any:
    if quantizer is None:
        return op(x, row_scale=scales, **options)
    return op.quantize(x, row_scale=scales, format=quantizer, **options)


def _backward(
    op: _Op, dy: _Any, x: _Any, scales: _Any, quantizer: None, scale_grad: bool, **options: _Any
) -> tuple[_Any, _Any]:
    if quantizer is not None:
        raise ValueError(f"{op.name}: quantizer must be None in a backward function, got {quantizer!r}")
    grads = op.backward(dy, x, row_scale=scales, wrt=None if scale_grad else ("x",), **options)
    return grads.x, grads.row_scale


def scaled_swiglu(input: _Any, act_scales: _Any, quantizer: _Format = None, glu_interleave_size: int = 0) -> _Any:
    """SwiGLU times `act_scales`."""
    return _forward(_ops.swiglu, input, act_scales, quantizer, interleave=glu_interleave_size or None)


def scaled_clamped_swiglu(
    input: _Any,
    act_scales: _Any,
    quantizer: _Format = None,
    limit: float = 7.0,
    alpha: float = 1.702,
    glu_linear_offset: float = 1.0,
    glu_interleave_size: int = 0,
) -> _Any:
    """gpt-oss's clamped SwiGLU times `act_scales`."""
    options = {"limit": limit, "alpha": alpha, "offset": glu_linear_offset, "interleave": glu_interleave_size or None}
    return _forward(_ops.swiglu_oai, input, act_scales, quantizer, **options)


def scaled_situglu(
    input: _Any,
    act_scales: _Any,
    quantizer: _Format = None,
    beta1: float = 4.0,
    beta2: float = 25.0,
    glu_interleave_size: int = 0,
) -> _Any:
    """SiTU-GLU times `act_scales`. `beta1` caps the gates and `beta2` the linear half."""
    options = {"gate_cap": beta1, "up_cap": beta2, "interleave": glu_interleave_size or None}
    return _forward(_ops.situ_glu, input, act_scales, quantizer, **options)


def scaled_srelu(input: _Any, act_scales: _Any, quantizer: _Format = None) -> _Any:
    """Squared ReLU times `act_scales`."""
    return _forward(_ops.squared_relu, input, act_scales, quantizer)


def scaled_dswiglu(
    grad: _Any,
    fwd_input: _Any,
    act_scales: _Any,
    quantizer: None = None,
    glu_interleave_size: int = 0,
    compute_scale_grad: bool = True,
) -> tuple[_Any, _Any]:
    """The gradients of `scaled_swiglu`."""
    options = {"interleave": glu_interleave_size or None}
    return _backward(_ops.swiglu, grad, fwd_input, act_scales, quantizer, compute_scale_grad, **options)


def scaled_clamped_dswiglu(
    grad: _Any,
    fwd_input: _Any,
    act_scales: _Any,
    quantizer: None = None,
    limit: float = 7.0,
    alpha: float = 1.702,
    glu_linear_offset: float = 1.0,
    glu_interleave_size: int = 0,
    compute_scale_grad: bool = True,
) -> tuple[_Any, _Any]:
    """The gradients of `scaled_clamped_swiglu`."""
    options = {"limit": limit, "alpha": alpha, "offset": glu_linear_offset, "interleave": glu_interleave_size or None}
    return _backward(_ops.swiglu_oai, grad, fwd_input, act_scales, quantizer, compute_scale_grad, **options)


def scaled_dsituglu(
    grad: _Any,
    fwd_input: _Any,
    act_scales: _Any,
    quantizer: None = None,
    beta1: float = 4.0,
    beta2: float = 25.0,
    glu_interleave_size: int = 0,
    compute_scale_grad: bool = True,
) -> tuple[_Any, _Any]:
    """The gradients of `scaled_situglu`."""
    options = {"gate_cap": beta1, "up_cap": beta2, "interleave": glu_interleave_size or None}
    return _backward(_ops.situ_glu, grad, fwd_input, act_scales, quantizer, compute_scale_grad, **options)


def scaled_dsrelu(
    grad: _Any, fwd_input: _Any, act_scales: _Any, quantizer: None = None, compute_scale_grad: bool = True
) -> tuple[_Any, _Any]:
    """The gradients of `scaled_srelu`."""
    return _backward(_ops.squared_relu, grad, fwd_input, act_scales, quantizer, compute_scale_grad)
