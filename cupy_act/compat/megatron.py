"""Megatron-LM's fused activations, for the arrays of any framework. GELU has the tanh form in all `_impl` functions.

`fp8_input_store` makes autograd keep the input as unscaled e4m3: it is the ops' `save_input="e4m3"`.
"""

from numbers import Real as _Real
from typing import Any as _Any
from typing import Literal as _Literal

from .._ops import builtin as _ops
from .._ops.op import Op as _Op

__all__ = [
    "activation_from_config",
    "bias_geglu_impl",
    "bias_gelu_impl",
    "bias_swiglu_impl",
    "weighted_bias_quick_geglu_impl",
    "weighted_bias_swiglu_impl",
    "weighted_squared_relu_impl",
]

# Not `get`: it also knows gated ops, and would take torch.nn.functional.linear for the identity.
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


def _swiglu_limit(clamp_value: float | None) -> float | None:
    """Anything but a number goes on to the op, whose error says what is wrong with it."""
    return None if isinstance(clamp_value, _Real) and clamp_value <= 0 else clamp_value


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
) -> _Any:
    """SwiGLU of `input + bias`, clamped after the bias if `clamp_value` is positive.

    `cpu_offload_input` sets `activation_offloading = True` on the tensors that autograd saves.
    """
    if cpu_offload_input:
        if fp8_input_store and _is_tensor(input):
            input = input.view_as(input)  # only the FP8 copy is saved, and it inherits the mark from this view
        _mark_for_offload(input, bias)
    return _ops.swiglu(input, bias=bias, limit=_swiglu_limit(clamp_value), save_input=_saved_as(fp8_input_store))


def weighted_bias_swiglu_impl(
    input: _Any,
    bias: _Any,
    weights: _Any,
    fp8_input_store: bool = False,
    clamp_value: float | None = None,
) -> _Any:
    """`bias_swiglu_impl` times one weight per row."""
    limit = _swiglu_limit(clamp_value)
    return _ops.swiglu(input, bias=bias, row_scale=weights, limit=limit, save_input=_saved_as(fp8_input_store))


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


def weighted_squared_relu_impl(input: _Any, weights: _Any) -> _Any:
    """Squared ReLU times one weight per row."""
    return _ops.squared_relu(input, row_scale=weights)


def activation_from_config(config: _Any) -> _Op:
    """The op that Megatron's MLP applies under `config`, a TransformerConfig or any object with its attributes.

    Reads `activation_func`, by its `__name__`, and these, each off if missing: `gated_linear_unit`,
    `bias_activation_fusion`, `activation_func_clamp_value`, `glu_linear_offset`, `moe_mlp_glu_interleave_size`.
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
    if (soft_clamp := getattr(config, "activation_func_tanh_clamp_scale", None)) is not None:
        raise ValueError(
            f"activation_from_config: activation_func_tanh_clamp_scale must be None, got {soft_clamp}; "
            "for SwiGLU with that clamp, use cupy_act.situ_glu"
        )

    fused = name if getattr(config, "bias_activation_fusion", False) else None
    op = _ops.gelu_tanh if fused == "gelu" else _UNFUSED[name]
    if not getattr(config, "gated_linear_unit", False):
        return op

    limit = getattr(config, "activation_func_clamp_value", None)
    if fused == "gelu":
        limit = None  # the MLP does not pass it to its fused GEGLU
    elif fused == "silu":
        limit = _swiglu_limit(limit)
    return op.gated().with_options(
        limit=limit,
        clamp_at="before_bias" if fused == "quick_gelu" and limit is not None else "after_bias",
        offset=getattr(config, "glu_linear_offset", None) or 0.0,
        interleave=getattr(config, "moe_mlp_glu_interleave_size", None) or None,
    )
