"""Megatron-LM's fused activations, for the arrays of any framework. GELU has the tanh form in all `_impl` functions.

`fp8_input_store` makes autograd keep the input as unscaled e4m3: it is the ops' `save_input="e4m3"`.
"""

from math import pi as _pi
from numbers import Real as _Real
from typing import Any as _Any
from typing import Literal as _Literal

from .._frameworks import constant as _constant
from .._ops import builtin as _ops
from .._ops.define import define as _define
from .._ops.op import Op as _Op
from .._ops.options import finite_positive as _finite_positive

__all__ = [
    "activation_from_config",
    "bias_geglu_impl",
    "bias_gelu_impl",
    "bias_swiglu_impl",
    "weighted_bias_quick_geglu_impl",
    "weighted_bias_swiglu_impl",
    "weighted_squared_relu_impl",
]

# The op for each `activation_func.__name__`. `cupy_act.get` would accept too much: gated ops, and "linear".
_UNFUSED = {
    "fast_gelu": _ops.gelu_tanh,
    "gelu": _ops.gelu,
    "mish": _ops.mish,
    "quick_gelu": _ops.quick_gelu,
    "relu": _ops.relu,
    "sigmoid": _ops.sigmoid,
    "silu": _ops.silu,
    "softplus": _ops.softplus,
    "squared_relu": _ops.squared_relu,
    "tanh": _ops.tanh,
    "unfused_fast_gelu": _ops.gelu_tanh,
}


def _tanh_clamped_text(name: str, /, clamp_scale: float) -> str:
    from .. import math as m  # so that importing this module does not pay for the tracer

    formulas: dict[str, _Any] = {
        "gelu": lambda a: 0.5 * a * (1 + m.erf(a * 0.5**0.5)),
        "gelu_tanh": lambda a: 0.5 * a * (1 + m.tanh((2 / _pi) ** 0.5 * (a + 0.044715 * a**3))),
        "mish": lambda a: a * m.tanh(m.softplus(a)),
        "quick_gelu": lambda a: a * m.sigmoid(1.702 * a),
        "relu": m.relu,
        "sigmoid": m.sigmoid,
        "silu": lambda a: a * m.sigmoid(a),
        "softplus": m.softplus,
        "squared_relu": lambda a: m.relu(a) ** 2,
        "tanh": m.tanh,
    }
    return _define(
        f"tanh_clamped_{name}",
        lambda x, clamp_scale: formulas[name](clamp_scale * m.tanh(x / clamp_scale)),
        clamp_scale=_finite_positive(f"{name}: clamp_scale", clamp_scale),
    )._text


def _tanh_clamped(op: _Op, scale: float | None) -> _Op:
    """The unary `op` of `scale * tanh(x / scale)`. The scale is an option, so all its values share their kernels."""
    if scale is None:
        return op
    # torch.compile cannot trace `define`. `constant` runs it outside the graph, and caches it for eager calls.
    return _Op(_constant(_tanh_clamped_text, op.name, {"clamp_scale": scale}))


def _swiglu_limit(clamp_value: float | None) -> float | None:
    """Megatron takes a clamp of 0 or less as none. What is no number goes on to the op, which refuses it."""
    return None if isinstance(clamp_value, _Real) and clamp_value <= 0 else clamp_value


def _swiglu(
    caller: str, clamp_value: float | None, gate_scale: float | None, linear_scale: float | None
) -> tuple[_Op, dict[str, _Any]]:
    """The op and its options for these clamps."""
    if gate_scale is None:
        if linear_scale is not None:
            raise ValueError(f"{caller}: linear_clamp_scale needs gate_clamp_scale")
        return _ops.swiglu, {"limit": _swiglu_limit(clamp_value)}
    if clamp_value is not None:
        raise ValueError(f"{caller}: pass clamp_value or gate_clamp_scale, not both")
    return _ops.situ_glu, {"gate_cap": gate_scale, "up_cap": linear_scale}


def _saved_as(fp8_input_store: bool) -> _Literal["e4m3"] | None:
    return "e4m3" if fp8_input_store else None


def _is_tensor(array: _Any) -> bool:
    return hasattr(array, "requires_grad")


def _mark_for_offload(*arrays: _Any) -> None:
    for array in arrays:
        if _is_tensor(array):
            array.activation_offloading = True


def bias_gelu_impl(input: _Any, bias: _Any) -> _Any:
    """GELU of `input + bias`."""
    return _ops.gelu_tanh(input, bias=bias)


def bias_geglu_impl(input: _Any, bias: _Any) -> _Any:
    """GEGLU of `input + bias`, gates first."""
    return _ops.geglu_tanh(input, bias=bias)


def bias_swiglu_impl(
    input: _Any,
    bias: _Any,
    fp8_input_store: bool = False,
    cpu_offload_input: bool = False,
    clamp_value: float | None = None,
    gate_clamp_scale: float | None = None,
    linear_clamp_scale: float | None = None,
) -> _Any:
    """SwiGLU of `input + bias`, clamped after the bias if `clamp_value` is positive.

    With `gate_clamp_scale` it is `situ_glu`, and the two scales are its `gate_cap` and `up_cap`.
    `cpu_offload_input` sets `activation_offloading = True` on the tensors that autograd saves.
    """
    op, clamps = _swiglu("bias_swiglu_impl", clamp_value, gate_clamp_scale, linear_clamp_scale)
    if cpu_offload_input:
        if fp8_input_store and _is_tensor(input):
            input = input.view_as(input)  # the saved FP8 copy inherits this view's mark; the caller's tensor gets none
        _mark_for_offload(input, bias)
    return op(input, bias=bias, save_input=_saved_as(fp8_input_store), **clamps)


def weighted_bias_swiglu_impl(
    input: _Any,
    bias: _Any,
    weights: _Any,
    fp8_input_store: bool = False,
    clamp_value: float | None = None,
    gate_clamp_scale: float | None = None,
    linear_clamp_scale: float | None = None,
) -> _Any:
    """`bias_swiglu_impl` times one weight per row."""
    op, clamps = _swiglu("weighted_bias_swiglu_impl", clamp_value, gate_clamp_scale, linear_clamp_scale)
    return op(input, bias=bias, row_scale=weights, save_input=_saved_as(fp8_input_store), **clamps)


def weighted_bias_quick_geglu_impl(
    input: _Any,
    bias: _Any,
    weights: _Any,
    fp8_input_store: bool = False,
    linear_offset: float = 0.0,
    clamp_value: float | None = None,
) -> _Any:
    """Gated quick GELU times one weight per row. `input` is clamped before the bias is added."""
    return _ops.quick_geglu(
        input,
        bias=bias,
        row_scale=weights,
        limit=clamp_value,
        clamp_at="before_bias",
        offset=linear_offset,
        save_input=_saved_as(fp8_input_store),
    )


def weighted_squared_relu_impl(input: _Any, weights: _Any = None, clamp_scale: float | None = None) -> _Any:
    """Squared ReLU of `input`, or of `clamp_scale * tanh(input / clamp_scale)`, times one weight per row."""
    return _tanh_clamped(_ops.squared_relu, clamp_scale)(input, row_scale=weights)


def _tanh_scales(config: _Any, name: str) -> tuple[float | None, float | None]:
    """The scales for the gate, or a unary input, and for the linear half. Refuses what TransformerConfig refuses."""
    field = "activation_func_tanh_clamp_scale"
    scale, linear_scale = getattr(config, field, None), getattr(config, f"{field}_linear", None)
    gated = getattr(config, "gated_linear_unit", False)
    if linear_scale is not None and (scale is None or not gated):
        raise ValueError(f"activation_from_config: {field}_linear needs {field} and gated_linear_unit")
    if scale is not None:
        if getattr(config, "activation_func_clamp_value", None) is not None:
            raise ValueError(f"activation_from_config: set activation_func_clamp_value or {field}, not both")
        if gated and name != "silu":
            raise ValueError(f"activation_from_config: {field} with gated_linear_unit needs silu, got {name}")
        if not gated and getattr(config, "bias_activation_fusion", False):
            raise ValueError(f"activation_from_config: {field} with bias_activation_fusion needs gated_linear_unit")
    return scale, linear_scale


def activation_from_config(config: _Any) -> _Op:
    """The op that Megatron's MLP applies under `config`, a TransformerConfig or any object with its attributes.

    Reads `activation_func`, by its `__name__`, and these, each off if missing: `gated_linear_unit`,
    `bias_activation_fusion`, `activation_func_clamp_value`, `activation_func_tanh_clamp_scale`,
    `activation_func_tanh_clamp_scale_linear`, `glu_linear_offset`, `moe_mlp_glu_interleave_size`.
    """
    function = getattr(config, "activation_func", None)
    name = getattr(function, "__name__", None)
    if name not in _UNFUSED:
        raise ValueError(
            f"activation_from_config: activation_func must be a function named one of {', '.join(_UNFUSED)}; "
            f"got {name or function!r}"
        )
    if isinstance(function, _Op) and function != _UNFUSED[name]:  # its name does not tell its options or its formula
        raise ValueError(f"activation_from_config: activation_func must be plain cupy_act.{name}, got {function!r}")
    scale, linear_scale = _tanh_scales(config, name)

    fused = name if getattr(config, "bias_activation_fusion", False) else None
    op = _ops.gelu_tanh if fused == "gelu" else _UNFUSED[name]
    if not getattr(config, "gated_linear_unit", False):
        return _tanh_clamped(op, scale)

    op = op.gated() if scale is None else _ops.situ_glu.with_options(gate_cap=scale, up_cap=linear_scale)
    limit = getattr(config, "activation_func_clamp_value", None)
    if fused == "gelu":
        limit = None  # the MLP does not pass it to its fused GEGLU
    elif fused == "silu":
        limit = _swiglu_limit(limit)
    return op.with_options(
        limit=limit,
        clamp_at="before_bias" if fused == "quick_gelu" and limit is not None else "after_bias",
        offset=getattr(config, "glu_linear_offset", None) or 0.0,
        interleave=getattr(config, "moe_mlp_glu_interleave_size", None) or None,
    )
