"""TransformerEngine's activations, for the arrays of any framework.

A gated function splits its input's last axis in two, gates first, unless `glu_interleave_size` is above 0. `act_scales`
has one value per row. `quantizer` is None or a format such as `cupy_act.FP8`; with a format, the result, or the input's
gradient, is a `cupy_act.Quantized`. The scaled backward functions return `(grad_input, grad_scales)`, and `grad_scales`
is None unless `compute_scale_grad`.
"""

from typing import Any as _Any

import numpy as _np

from .._frameworks.registry import framework_of as _framework_of
from .._ops import builtin as _ops
from .._ops.formats import AnyFormat as _AnyFormat
from .._ops.op import Op as _Op

__all__ = [
    "clamped_dswiglu",
    "clamped_swiglu",
    "dbias_dgelu",
    "dbias_dqgelu",
    "dbias_drelu",
    "dbias_dsilu",
    "dbias_dsrelu",
    "dgeglu",
    "dgelu",
    "dglu",
    "dqgeglu",
    "dqgelu",
    "dreglu",
    "drelu",
    "dsilu",
    "dsituglu",
    "dsreglu",
    "dsrelu",
    "dswiglu",
    "geglu",
    "gelu",
    "glu",
    "qgeglu",
    "qgelu",
    "reglu",
    "relu",
    "scaled_clamped_dswiglu",
    "scaled_clamped_swiglu",
    "scaled_dsituglu",
    "scaled_dsrelu",
    "scaled_dswiglu",
    "scaled_situglu",
    "scaled_srelu",
    "scaled_swiglu",
    "silu",
    "situglu",
    "sreglu",
    "srelu",
    "swiglu",
]

_Format = _AnyFormat | None


def _forward(op: _Op, x: _Any, quantizer: _Format, **options: _Any) -> _Any:
    return op(x, **options) if quantizer is None else op.quantize(x, format=quantizer, **options)


def _backward(op: _Op, dy: _Any, x: _Any, quantizer: _Format, **options: _Any) -> _Any:
    return op.backward(dy, x, format=quantizer, **options).x


def _zeros(width: int, like: _Any) -> _Any:
    """A vector with `like`'s dtype, made on its device: a copy from the host could not be captured in a CUDA graph."""
    if hasattr(like, "new_zeros"):
        return like.new_zeros(width)
    if _framework_of(like) == "cupy":
        with like.device:
            return _np.zeros_like(like, shape=(width,))  # NumPy hands this call to CuPy
    return _np.zeros(width, getattr(like, "dtype", float))  # JAX takes a NumPy array as a constant


def _bias_backward(op: _Op, dy: _Any, x: _Any, quantizer: _Format) -> tuple[_Any, _Any]:
    """x holds the bias already. A bias of zeros has the same gradient, which the kernel sums in the same pass."""
    if not hasattr(x, "shape"):
        raise TypeError(f"{op.name}: x must be an array, got {type(x).__name__}")
    if len(x.shape) == 0:
        raise ValueError(f"{op.name}: x must have a last axis for the bias, got shape ()")
    like = dy if x.dtype.itemsize == 1 else x  # the gradients of an x that was saved as FP8 have dy's dtype
    grads = op.backward(dy, x, bias=_zeros(x.shape[-1], like), format=quantizer)
    return grads.bias, grads.x


def _scaled_backward(
    op: _Op, dy: _Any, x: _Any, scales: _Any, quantizer: _Format, scale_grad: bool, **options: _Any
) -> tuple[_Any, _Any]:
    grads = op.backward(dy, x, row_scale=scales, wrt=None if scale_grad else ("x",), format=quantizer, **options)
    return grads.x, grads.row_scale


def gelu(input: _Any, quantizer: _Format = None) -> _Any:
    """GELU in its tanh form."""
    return _forward(_ops.gelu_tanh, input, quantizer)


def dgelu(grad: _Any, fwd_input: _Any, quantizer: _Format = None) -> _Any:
    """The gradient of `gelu`."""
    return _backward(_ops.gelu_tanh, grad, fwd_input, quantizer)


def dbias_dgelu(grad: _Any, fwd_input: _Any, quantizer: _Format = None) -> tuple[_Any, _Any]:
    """The sum of `dgelu` over the rows, and `dgelu`."""
    return _bias_backward(_ops.gelu_tanh, grad, fwd_input, quantizer)


def geglu(input: _Any, quantizer: _Format = None) -> _Any:
    """The gated form of `gelu`."""
    return _forward(_ops.geglu_tanh, input, quantizer)


def dgeglu(grad: _Any, fwd_input: _Any, quantizer: _Format = None) -> _Any:
    """The gradient of `geglu`."""
    return _backward(_ops.geglu_tanh, grad, fwd_input, quantizer)


def qgelu(input: _Any, quantizer: _Format = None) -> _Any:
    """x sigmoid(1.702 x)."""
    return _forward(_ops.quick_gelu, input, quantizer)


def dqgelu(grad: _Any, fwd_input: _Any, quantizer: _Format = None) -> _Any:
    """The gradient of `qgelu`."""
    return _backward(_ops.quick_gelu, grad, fwd_input, quantizer)


def dbias_dqgelu(grad: _Any, fwd_input: _Any, quantizer: _Format = None) -> tuple[_Any, _Any]:
    """The sum of `dqgelu` over the rows, and `dqgelu`."""
    return _bias_backward(_ops.quick_gelu, grad, fwd_input, quantizer)


def qgeglu(input: _Any, quantizer: _Format = None) -> _Any:
    """The gated form of `qgelu`."""
    return _forward(_ops.quick_geglu, input, quantizer)


def dqgeglu(grad: _Any, fwd_input: _Any, quantizer: _Format = None) -> _Any:
    """The gradient of `qgeglu`."""
    return _backward(_ops.quick_geglu, grad, fwd_input, quantizer)


def relu(input: _Any, quantizer: _Format = None) -> _Any:
    """ReLU."""
    return _forward(_ops.relu, input, quantizer)


def drelu(grad: _Any, fwd_input: _Any, quantizer: _Format = None) -> _Any:
    """The gradient of `relu`."""
    return _backward(_ops.relu, grad, fwd_input, quantizer)


def dbias_drelu(grad: _Any, fwd_input: _Any, quantizer: _Format = None) -> tuple[_Any, _Any]:
    """The sum of `drelu` over the rows, and `drelu`."""
    return _bias_backward(_ops.relu, grad, fwd_input, quantizer)


def reglu(input: _Any, quantizer: _Format = None) -> _Any:
    """The gated form of `relu`."""
    return _forward(_ops.reglu, input, quantizer)


def dreglu(grad: _Any, fwd_input: _Any, quantizer: _Format = None) -> _Any:
    """The gradient of `reglu`."""
    return _backward(_ops.reglu, grad, fwd_input, quantizer)


def srelu(input: _Any, quantizer: _Format = None) -> _Any:
    """Squared ReLU."""
    return _forward(_ops.squared_relu, input, quantizer)


def dsrelu(grad: _Any, fwd_input: _Any, quantizer: _Format = None) -> _Any:
    """The gradient of `srelu`."""
    return _backward(_ops.squared_relu, grad, fwd_input, quantizer)


def dbias_dsrelu(grad: _Any, fwd_input: _Any, quantizer: _Format = None) -> tuple[_Any, _Any]:
    """The sum of `dsrelu` over the rows, and `dsrelu`."""
    return _bias_backward(_ops.squared_relu, grad, fwd_input, quantizer)


def sreglu(input: _Any, quantizer: _Format = None) -> _Any:
    """The gated form of `srelu`."""
    return _forward(_ops.squared_reglu, input, quantizer)


def dsreglu(grad: _Any, fwd_input: _Any, quantizer: _Format = None) -> _Any:
    """The gradient of `sreglu`."""
    return _backward(_ops.squared_reglu, grad, fwd_input, quantizer)


def silu(input: _Any, quantizer: _Format = None) -> _Any:
    """SiLU."""
    return _forward(_ops.silu, input, quantizer)


def dsilu(grad: _Any, fwd_input: _Any, quantizer: _Format = None) -> _Any:
    """The gradient of `silu`."""
    return _backward(_ops.silu, grad, fwd_input, quantizer)


def dbias_dsilu(grad: _Any, fwd_input: _Any, quantizer: _Format = None) -> tuple[_Any, _Any]:
    """The sum of `dsilu` over the rows, and `dsilu`."""
    return _bias_backward(_ops.silu, grad, fwd_input, quantizer)


def swiglu(input: _Any, quantizer: _Format = None) -> _Any:
    """The gated form of `silu`."""
    return _forward(_ops.swiglu, input, quantizer)


def dswiglu(grad: _Any, fwd_input: _Any, quantizer: _Format = None) -> _Any:
    """The gradient of `swiglu`."""
    return _backward(_ops.swiglu, grad, fwd_input, quantizer)


def glu(input: _Any, quantizer: _Format = None) -> _Any:
    """The sigmoid of the first half, times the second."""
    return _forward(_ops.glu, input, quantizer)


def dglu(grad: _Any, fwd_input: _Any, quantizer: _Format = None) -> _Any:
    """The gradient of `glu`."""
    return _backward(_ops.glu, grad, fwd_input, quantizer)


def clamped_swiglu(
    input: _Any, quantizer: _Format = None, limit: float = 7.0, alpha: float = 1.702, glu_linear_offset: float = 1.0
) -> _Any:
    """gpt-oss's clamped SwiGLU."""
    return _forward(_ops.swiglu_oai, input, quantizer, limit=limit, alpha=alpha, offset=glu_linear_offset)


def clamped_dswiglu(
    grad: _Any,
    fwd_input: _Any,
    quantizer: _Format = None,
    limit: float = 7.0,
    alpha: float = 1.702,
    glu_linear_offset: float = 1.0,
) -> _Any:
    """The gradient of `clamped_swiglu`."""
    return _backward(_ops.swiglu_oai, grad, fwd_input, quantizer, limit=limit, alpha=alpha, offset=glu_linear_offset)


def situglu(input: _Any, quantizer: _Format = None, beta1: float = 4.0, beta2: float = 25.0) -> _Any:
    """SiTU-GLU. `beta1` caps the gates and `beta2` the linear half."""
    return _forward(_ops.situ_glu, input, quantizer, gate_cap=beta1, up_cap=beta2)


def dsituglu(grad: _Any, fwd_input: _Any, quantizer: _Format = None, beta1: float = 4.0, beta2: float = 25.0) -> _Any:
    """The gradient of `situglu`."""
    return _backward(_ops.situ_glu, grad, fwd_input, quantizer, gate_cap=beta1, up_cap=beta2)


def scaled_swiglu(input: _Any, act_scales: _Any, quantizer: _Format = None, glu_interleave_size: int = 0) -> _Any:
    """SwiGLU times `act_scales`."""
    return _forward(_ops.swiglu, input, quantizer, row_scale=act_scales, interleave=glu_interleave_size or None)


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
    return _forward(_ops.swiglu_oai, input, quantizer, row_scale=act_scales, **options)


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
    return _forward(_ops.situ_glu, input, quantizer, row_scale=act_scales, **options)


def scaled_srelu(input: _Any, act_scales: _Any, quantizer: _Format = None) -> _Any:
    """Squared ReLU times `act_scales`."""
    return _forward(_ops.squared_relu, input, quantizer, row_scale=act_scales)


def scaled_dswiglu(
    grad: _Any,
    fwd_input: _Any,
    act_scales: _Any,
    quantizer: _Format = None,
    glu_interleave_size: int = 0,
    compute_scale_grad: bool = True,
) -> tuple[_Any, _Any]:
    """The gradients of `scaled_swiglu`."""
    options = {"interleave": glu_interleave_size or None}
    return _scaled_backward(_ops.swiglu, grad, fwd_input, act_scales, quantizer, compute_scale_grad, **options)


def scaled_clamped_dswiglu(
    grad: _Any,
    fwd_input: _Any,
    act_scales: _Any,
    quantizer: _Format = None,
    limit: float = 7.0,
    alpha: float = 1.702,
    glu_linear_offset: float = 1.0,
    glu_interleave_size: int = 0,
    compute_scale_grad: bool = True,
) -> tuple[_Any, _Any]:
    """The gradients of `scaled_clamped_swiglu`."""
    options = {"limit": limit, "alpha": alpha, "offset": glu_linear_offset, "interleave": glu_interleave_size or None}
    return _scaled_backward(_ops.swiglu_oai, grad, fwd_input, act_scales, quantizer, compute_scale_grad, **options)


def scaled_dsituglu(
    grad: _Any,
    fwd_input: _Any,
    act_scales: _Any,
    quantizer: _Format = None,
    beta1: float = 4.0,
    beta2: float = 25.0,
    glu_interleave_size: int = 0,
    compute_scale_grad: bool = True,
) -> tuple[_Any, _Any]:
    """The gradients of `scaled_situglu`."""
    options = {"gate_cap": beta1, "up_cap": beta2, "interleave": glu_interleave_size or None}
    return _scaled_backward(_ops.situ_glu, grad, fwd_input, act_scales, quantizer, compute_scale_grad, **options)


def scaled_dsrelu(
    grad: _Any, fwd_input: _Any, act_scales: _Any, quantizer: _Format = None, compute_scale_grad: bool = True
) -> tuple[_Any, _Any]:
    """The gradients of `scaled_srelu`."""
    return _scaled_backward(_ops.squared_relu, grad, fwd_input, act_scales, quantizer, compute_scale_grad)
