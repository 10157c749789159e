"""The layers as functions: compositions of our ops and PyTorch's products. TorchDynamo traces them."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.results import PARAMETER
from .._frameworks import constant, run
from .._frameworks.torch import internals
from .._ops.builtin import swiglu
from .._ops.formats import FP8
from .._ops.op import Op
from .._ops.options import flag
from .._ops.routing import Routing, combine, permute, route_call
from . import decoding
from .activation import Activation, op_and_tensors
from .arguments import (
    checked_weights,
    integers,
    local_experts,
    require_device,
    require_floats,
    require_shape,
    working_dtype,
)
from .fp8 import fp8_mlp
from .groups import sizes_and_ends, with_bias
from .products import linear
from .recompute import Tensors, activate_and_project

AnyActivation = Op | str | Activation


def mlp(
    x: Tensor,
    *,
    activation: AnyActivation = swiglu,
    recompute: bool = False,
    fp8: FP8 | None = None,
    **weights: Tensor | None,
) -> Tensor:
    """down_proj(activation(first projection of x)), for x `[..., hidden]`.

    weights     `[out, in]`: `gate_up_proj`, or `gate_proj` and `up_proj`, or `up_proj` alone for a unary activation;
                `down_proj`; and any of them with `_bias`
    activation  an op, its name, or an `Activation`
    recompute   keep the activation's input for backward, but not its output
    fp8         `FP8(block=128)` or `FP8(block="row")`: every product runs in FP8, in backward too
    """
    if fp8 is not None:
        return dense_in_fp8("mlp", x, activation, recompute, fp8, weights)
    op, parameters = op_and_tensors("mlp", activation)
    first, given = checked_weights("mlp", x, op, parameters, weights, has_experts=False)
    _require_width("mlp", x, given)
    inputs = [F.linear(x, given[name], _like(given.get(f"{name}_bias"), given[name])) for name in first]
    down = given["down_proj"], given.get("down_proj_bias")
    return dense_tail(op, inputs, parameters, *down, recompute=_flag("mlp", recompute))


def dense_in_fp8(layer: str, x: Tensor, activation: Any, recompute: Any, fp8: Any, weights: dict[str, Any]) -> Tensor:
    op, parameters = op_and_tensors(layer, activation)
    _, given = checked_weights(layer, x, op, parameters, weights, has_experts=False, casts=False)
    _require_width(layer, x, given)
    return fp8_mlp(layer, x, op, parameters, given, fp8, _flag(layer, recompute))


def dense_tail(
    op: Op, inputs: Sequence[Tensor], parameters: Tensors, down: Tensor, bias: Tensor | None, *, recompute: bool
) -> Tensor:
    """All that follows the first projections."""
    tensors = {**dict(zip(("x", "up"), inputs, strict=False)), **_prefixed(parameters), "down": _like(down, inputs[0])}
    if bias is not None:
        tensors["down_bias"] = _like(bias, inputs[0])
    is_cast = working_dtype(inputs[0]) != inputs[0].dtype  # autocast then adds a step before the product
    return activate_and_project(op, tensors, recompute=recompute and not is_cast)


def grouped_mlp(
    x: Tensor,
    group_sizes: Tensor | Sequence[int],
    probs: Tensor | None = None,
    *,
    activation: AnyActivation = swiglu,
    recompute: bool = False,
    **weights: Tensor | None,
) -> Tensor:
    """probs * `mlp`, with an expert's weights `[experts, out, in]` for each of the rows x `[rows, hidden]`.

    Expert e has the next `group_sizes[e]` rows. Rows past the last expert's are never read, and give 0.
    """
    return sorted_experts("grouped_mlp", x, group_sizes, probs, activation, recompute, weights)


def moe(
    x: Tensor,
    expert_ids: Tensor,
    probs: Tensor | None,
    *,
    activation: AnyActivation = swiglu,
    recompute: bool = False,
    **weights: Tensor | None,
) -> Tensor:
    """For each token of x `[..., hidden]`, the sum over its choices `[..., K]` of probs * that expert's `mlp`.

    Weights are `[experts, out, in]`. An id outside 0 to experts - 1 is dropped. `probs=None` means 1.
    """
    return routed_experts("moe", x, expert_ids, probs, activation, recompute, weights)


def sorted_experts(
    layer: str, x: Tensor, group_sizes: Any, probs: Any, activation: Any, recompute: Any, weights: dict[str, Any]
) -> Tensor:
    op, parameters = op_and_tensors(layer, activation)
    first, given = checked_weights(layer, x, op, parameters, weights, has_experts=True)
    experts, hidden, _ = given["down_proj"].shape
    if x.dim() != 2 or x.shape[1] != hidden:
        raise ValueError(f"{layer}: x must have shape (rows, {hidden}), got {tuple(x.shape)}")
    scale = _checked_probs(layer, probs, x, (x.shape[0],), (x.shape[0], 1))
    group_sizes = integers(layer, "group_sizes", group_sizes)
    require_shape(layer, "group_sizes", group_sizes, (experts,))
    if not group_sizes.is_cpu:
        require_device(layer, "group_sizes", group_sizes, x)
    recompute = _flag(layer, recompute)

    sizes, ends = sizes_and_ends(layer, group_sizes, x)
    tensors = _first_half(
        layer, _like(x, given["down_proj"]), first, given, parameters, sizes, ends, scale, zero_dx=True
    )
    bias = given.get("down_proj_bias")
    y = activate_and_project(op, tensors, recompute=recompute, zero_y=bias is None)
    return y if bias is None else with_bias(y, bias, scale, sizes)


def routed_experts(
    layer: str, x: Tensor, expert_ids: Any, probs: Any, activation: Any, recompute: Any, weights: dict[str, Any]
) -> Tensor:
    (op, parameters), recompute = op_and_tensors(layer, activation), _flag(layer, recompute)
    key = decoding.key_of(op, x, {"ids": expert_ids, "probs": probs}, weights, parameters)
    if key is not None and (known := decoding.KNOWN.get(key)):
        return known(x, expert_ids, probs, weights, parameters)

    first, given = checked_weights(layer, x, op, parameters, weights, has_experts=True)
    _require_width(layer, x, given)
    ids = integers(layer, "expert_ids", expert_ids)
    if isinstance(expert_ids, Tensor):
        require_device(layer, "expert_ids", ids, x)
    else:
        ids = ids.to(x.device)
    if ids.dim() != x.dim():
        raise ValueError(f"{layer}: expert_ids must have x's axes, with the choices last, got {tuple(ids.shape)}")
    require_shape(layer, "expert_ids", ids, (*x.shape[:-1], ids.shape[-1]))
    probs = _checked_probs(layer, probs, x, tuple(ids.shape))

    ids = _as_rows(ids)
    call = constant(route_call, "route", {"num_experts": given["down_proj"].shape[0], "with_ends": True})
    found = run(call, {"x": ids}, {})
    routing, sizes = Routing(found["group_sizes"], found["rows"], found["choices"]), found["group_sizes"]
    scale = None if probs is None else permute(probs.reshape(*ids.shape, 1), routing)
    rows = permute(_as_rows(_like(x, given["down_proj"])), routing)
    tensors = _first_half(layer, rows, first, given, parameters, sizes, found["ends"], scale, zero_dx=False)
    del rows  # where autograd does not keep them, their memory is free for the next product
    y = activate_and_project(op, tensors, recompute=recompute)
    del tensors
    bias = given.get("down_proj_bias")
    y = combine(y, routing) if bias is None else with_bias(y, bias, scale, sizes, routing, ids)
    if key is not None:
        decoding.learn(key, op, first, x, ids, weights)
    if x.dim() == 2:
        return y
    # On a view, `y += residual` would drop y's hooks, and with them FSDP's gathering of the weights for backward.
    return internals.reshaped(y, x.shape) if y.requires_grad else y.view(x.shape)


def _first_half(
    layer: str,
    rows: Tensor,
    first: tuple[str, ...],
    given: Tensors,
    parameters: Tensors,
    sizes: Tensor,
    ends: Tensor,
    scale: Tensor | None,
    *,
    zero_dx: bool,
) -> Tensors:
    """The first projections, among all that `activate_and_project` takes. The activation adds their biases.

    It applies the scale too, so that the rows after the second product need not be kept for the scale's gradient.
    """
    tensors = {}
    for name, own, bias in zip(first, ("x", "up"), ("bias", "up_bias"), strict=False):
        tensors[own] = linear(rows, given[name], ends, zero_dx=zero_dx)
        if f"{name}_bias" in given:
            tensors[bias] = given[f"{name}_bias"]
    if scale is not None:
        tensors["row_scale"] = scale
    local = {name: local_experts(layer, f"activation.{name}", tensor) for name, tensor in parameters.items()}
    return {**tensors, **_prefixed(local), "group_sizes": sizes, "down": given["down_proj"], "ends": ends}


def _prefixed(parameters: Tensors) -> Tensors:
    return {PARAMETER + name: tensor for name, tensor in parameters.items()}


def _like(tensor: Any, other: Tensor) -> Any:
    return tensor if tensor is None or tensor.dtype == other.dtype else tensor.to(other.dtype)


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor[None] if tensor.dim() == 1 else tensor.flatten(0, -2)


def _flag(layer: str, recompute: Any) -> bool:
    return recompute if isinstance(recompute, bool) else flag(f"{layer}: recompute", recompute)


def _require_width(layer: str, x: Tensor, given: Tensors) -> None:
    hidden = given["down_proj"].shape[-2]
    if not x.dim() or x.shape[-1] != hidden:
        raise ValueError(f"{layer}: x must have shape (..., {hidden}), got {tuple(x.shape)}")


def _checked_probs(layer: str, probs: Any, x: Tensor, *shapes: tuple[Any, ...]) -> Tensor | None:
    if probs is None:
        return None
    require_floats(layer, "probs", probs)
    require_device(layer, "probs", probs, x)
    require_shape(layer, "probs", probs, *shapes)
    # With a second bias its gradient is a sum of two parts, which must not each be rounded to 16 bits.
    return probs.float() if probs.itemsize == 2 and probs.requires_grad and torch.is_grad_enabled() else probs
