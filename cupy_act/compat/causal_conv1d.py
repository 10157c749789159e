"""The two functions of the `causal-conv1d` package, for the arrays of any framework. Time is the last axis here."""

from typing import Any as _Any

from .._ops.conv import causal_conv1d as _conv

__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]


def _time_first(function: str, name: str, array: _Any) -> _Any:
    """A view [batch, length, dim], as our op takes it, of an array [batch, dim, length]."""
    if not hasattr(array, "swapaxes"):
        raise TypeError(f"{function}: {name} must be an array, got {type(array).__name__}")
    if array.ndim != 3:
        raise ValueError(f"{function}: {name} must have shape [batch, dim, length], got {tuple(array.shape)}")
    return array.swapaxes(1, 2)


def _activation_name(function: str, activation: _Any) -> str | None:
    if activation is not None and not (isinstance(activation, str) and activation in ("silu", "swish")):
        raise ValueError(f"{function}: activation must be None, 'silu' or 'swish', got {activation!r}")
    return None if activation is None else "silu"


def causal_conv1d_fn(
    x: _Any,
    weight: _Any,
    bias: _Any = None,
    seq_idx: _Any = None,
    initial_states: _Any = None,
    return_final_states: bool = False,
    final_states_out: _Any = None,
    activation: str | None = None,
) -> _Any:
    """A causal depthwise convolution of x `[batch, dim, length]` with `weight` `[dim, width]`.

    `initial_states` `[batch, dim, width - 1]` holds the inputs before x's first. With `return_final_states` the result
    is `(y, final_states)`, and only then is `final_states_out` filled. Both results carry gradients.
    """
    name = "causal_conv1d_fn"
    results = _conv(
        _time_first(name, "x", x),
        weight,
        bias,
        activation=_activation_name(name, activation),
        history=None if initial_states is None else _time_first(name, "initial_states", initial_states),
        return_history=return_final_states,
        sequence_ids=seq_idx,
        detach_history=False,
        order="K",
    )
    if not return_final_states:
        return results.swapaxes(1, 2)
    y, states = results[0].swapaxes(1, 2), results[1].swapaxes(1, 2)
    if final_states_out is None:
        return y, states
    if _time_first(name, "final_states_out", final_states_out).shape != results[1].shape:
        shapes = tuple(states.shape), tuple(final_states_out.shape)
        raise ValueError(f"{name}: final_states_out must have shape {shapes[0]}, got {shapes[1]}")
    if final_states_out.dtype != states.dtype:
        raise TypeError(f"{name}: final_states_out must have dtype {states.dtype}, got {final_states_out.dtype}")
    if hasattr(final_states_out, "at"):
        raise TypeError(f"{name}: final_states_out cannot be used with JAX arrays, which are immutable")
    final_states_out[...] = states  # an assignment, which autograd can follow
    return y, final_states_out


def causal_conv1d_update(
    x: _Any,
    conv_state: _Any,
    weight: _Any,
    bias: _Any = None,
    activation: str | None = None,
    cache_seqlens: _Any = None,
    conv_state_indices: _Any = None,
) -> _Any:
    """A decoding step: convolves x `[batch, dim]` or `[batch, dim, length]` as the continuation of `conv_state`.

    `conv_state` `[batch, dim, state_length]` holds the latest inputs, and is updated in place. With
    `conv_state_indices` it may have any number of rows, and each sequence uses the row that its index names.
    """
    name = "causal_conv1d_update"
    if cache_seqlens is not None:
        raise ValueError(f"{name}: cache_seqlens, the circular state, is not supported; keep the newest entry last")
    is_one_token, state = getattr(x, "ndim", None) == 2, _time_first(name, "conv_state", conv_state)
    y = _conv(
        x[:, None] if is_one_token else _time_first(name, "x", x),
        weight,
        bias,
        activation=_activation_name(name, activation),
        history=state,
        history_out=state,
        slots=conv_state_indices,
        order="K",
    )
    return y[:, 0] if is_one_token else y.swapaxes(1, 2)
