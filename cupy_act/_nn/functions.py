"""The layers as functions: compositions of our ops and PyTorch's products. TorchDynamo traces them."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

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
    BIAS_OF,
    Tensors,
    checked_weights,
    integers,
    local_experts,
    prefixed,
    require_device,
    require_floats,
    require_shape,
    working_dtype,
)
from .fp8 import fp8_mlp
from .groups import sizes_and_ends, with_bias
from .products import linear
from .recompute import activate_and_project

AnyActivation = Op | str | Activation


def mlp(
    x: Tensor,
    *,
    activation: AnyActivation = swiglu,
    recompute: bool = False,
    fp8: FP8 | None = None,
    **weights: Tensor | None,
) -> Tensor:
    """A dense MLP, down_proj(activation(first projection of x)), for x `[..., hidden]`.

    weights     each `[out, in]`. The first projection is `gate_up_proj`, or `gate_proj` and `up_proj`, or `up_proj`
                alone for a unary activation. The second is `down_proj`. Each may have a bias, as in `up_proj_bias`
    activation  an op, its name, or an `Activation`
    recompute   saves memory: backward computes the activation's output again, so that it need not be kept
    fp8         `FP8(block=128)` or `FP8(block="row")`: every product runs in FP8, in backward too
    """
    if fp8 is not None:
        return dense_in_fp8("mlp", x, activation, recompute, fp8, weights)
    op, parameters = op_and_tensors("mlp", activation)
    first, given = checked_weights("mlp", x, op, parameters, weights, has_experts=False)
    _require_width("mlp", x, given)
    inputs = [F.linear(x, given[name], _cast_like(given.get(f"{name}_bias"), given[name])) for name in first]
    down = given["down_proj"], given.get("down_proj_bias")
    return dense_tail(op, inputs, parameters, *down, recompute=_checked_recompute("mlp", recompute))


def dense_in_fp8(layer: str, x: Tensor, activation: Any, recompute: Any, fp8: Any, weights: dict[str, Any]) -> Tensor:
    op, parameters = op_and_tensors(layer, activation)
    _, given = checked_weights(layer, x, op, parameters, weights, has_experts=False, casts=False)
    _require_width(layer, x, given)
    return fp8_mlp(layer, x, op, parameters, given, fp8, _checked_recompute(layer, recompute))


def dense_tail(
    op: Op, inputs: Sequence[Tensor], parameters: Tensors, down: Tensor, bias: Tensor | None, *, recompute: bool
) -> Tensor:
    """The activation of `inputs`, which the first projections have made, and then the down projection."""
    tensors = {**dict(zip(BIAS_OF, inputs, strict=False)), **prefixed(parameters), "down": _cast_like(down, inputs[0])}
    if bias is not None:
        tensors["down_bias"] = _cast_like(bias, inputs[0])
    # Autocast would then cast the activation's output, and the recomputing backward knows of no such step.
    is_cast = working_dtype(inputs[0]) != inputs[0].dtype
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
    """One `mlp` for each expert, on rows x `[rows, hidden]` that are sorted by expert, times `probs`, one for each row.

    Expert e has the next `group_sizes[e]` rows. Rows past the last expert's are never read, and give 0.
    Weights are `[experts, out, in]`. Their names, `activation` and `recompute` are as in `mlp`.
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
    """A mixture of experts: for each token of x `[..., hidden]`, the sum of probs * `mlp` over the experts it chose.

    `expert_ids` and `probs` are `[..., K]`. An id outside 0 to experts - 1 is dropped, and `probs=None` means 1.
    Weights are `[experts, out, in]`. Their names, `activation` and `recompute` are as in `mlp`.
    """
    return routed_experts("moe", x, expert_ids, probs, activation, recompute, weights)


def sorted_experts(
    layer: str, x: Tensor, group_sizes: Any, probs: Any, activation: Any, recompute: Any, weights: dict[str, Any]
) -> Tensor:
    """`grouped_mlp`, with the name that its errors start with."""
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
    recompute = _checked_recompute(layer, recompute)

    sizes, ends = sizes_and_ends(layer, group_sizes, x)
    tensors = _project_first(
        layer, _cast_like(x, given["down_proj"]), first, given, parameters, sizes, ends, scale, zero_dx=True
    )
    bias = given.get("down_proj_bias")
    y = activate_and_project(op, tensors, recompute=recompute, zero_y=bias is None)
    return y if bias is None else with_bias(y, bias, scale, sizes)


def routed_experts(
    layer: str, x: Tensor, expert_ids: Any, probs: Any, activation: Any, recompute: Any, weights: dict[str, Any]
) -> Tensor:
    """`moe`, with the name that its errors start with."""
    (op, parameters), recompute = op_and_tensors(layer, activation), _checked_recompute(layer, recompute)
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
    rows = permute(_as_rows(_cast_like(x, given["down_proj"])), routing)
    tensors = _project_first(layer, rows, first, given, parameters, sizes, found["ends"], scale, zero_dx=False)
    del rows  # where autograd does not keep them, their memory is free for the next product
    y = activate_and_project(op, tensors, recompute=recompute)
    del tensors
    bias = given.get("down_proj_bias")
    y = combine(y, routing) if bias is None else with_bias(y, bias, scale, sizes, routing, ids)
    if key is not None:
        decoding.learn(key, op, first, x, ids, weights)
    if x.dim() == 2:
        return y
    # Not a view: `y += residual` would drop a view's hooks, such as the one by which FSDP gathers the weights again.
    return internals.reshaped(y, x.shape) if y.requires_grad else y.view(x.shape)


def _project_first(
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
    """Runs the first projections, and gives their results with all else that `activate_and_project` takes.

    The activation adds their biases. It also applies `scale`, the router's probs: applied after the second product,
    its gradient would need that product's result kept.
    """
    tensors = {}
    for name, own in zip(first, BIAS_OF, strict=False):
        tensors[own] = linear(rows, given[name], ends, zero_dx=zero_dx)
        if f"{name}_bias" in given:
            tensors[BIAS_OF[own]] = given[f"{name}_bias"]
    if scale is not None:
        tensors["row_scale"] = scale
    local = {name: local_experts(layer, f"activation.{name}", tensor) for name, tensor in parameters.items()}
    return {**tensors, **prefixed(local), "group_sizes": sizes, "down": given["down_proj"], "ends": ends}


def _cast_like(tensor: Any, other: Tensor) -> Any:
    return tensor if tensor is None or tensor.dtype == other.dtype else tensor.to(other.dtype)


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor[None] if tensor.dim() == 1 else tensor.flatten(0, -2)


def _checked_recompute(layer: str, recompute: Any) -> bool:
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
    # With down_proj_bias, the gradient of probs is a sum of two parts, which must not each be rounded to 16 bits.
    return probs.float() if probs.itemsize == 2 and probs.requires_grad and torch.is_grad_enabled() else probs
