"""The forward and backward pass of GroupedMLP. TorchDynamo traces both.

One autograd function covers the layer, because the order of its backward steps sets the peak of memory: each weight's
gradient is far larger than the rows, so the second is made last, when only the activation's output is left beside it.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from .._core.results import PARAMETER, Grads
from .._frameworks import constant, run
from .._frameworks.torch import internals
from .._frameworks.torch.autograd import training_call
from .._ops.builtin import identity
from .._ops.op import Op
from .products import grouped_affine, grouped_linear, refuse_tangents, weight_gradient, zero_rows

# x, probs, sizes, ends, down and down_bias; weight and bias, of the op's x; up_weight and up_bias, of its up.
# Those that the layer lacks are left out. The op's parameters follow, each with PARAMETER before its name.
Tensors = dict[str, Tensor]

_PROJECTIONS = (("x", "weight"), ("up", "up_weight"))
_OP_ARRAYS = (("bias", "bias"), ("up_bias", "up_bias"), ("row_scale", "probs"))


def experts(op: Op, tensors: Tensors, recompute: bool) -> Tensor:
    refuse_tangents(tensors.values())
    wanted = tuple([name for name, tensor in tensors.items() if tensor.requires_grad and torch.is_grad_enabled()])
    if internals.is_in_torch_func() and wanted:
        raise TypeError("GroupedMLP: derivatives under torch.func are not supported; use backward() or autograd.grad")
    if not wanted:
        return _forward(op._plain_call, tensors, keep_inputs=False)[0]
    if torch.compiler.is_dynamo_compiling():
        constant(_leave_guard_untraced, "", {})
        tensors = {name: _first_order_only(tensor) if name in wanted else tensor for name, tensor in tensors.items()}
    settings = op._text, tuple(tensors), wanted, recompute
    return _Experts.apply(*settings, *tensors.values())  # type: ignore[no-untyped-call,unused-ignore]


def _refuse_create_graph() -> None:
    if torch.is_grad_enabled():
        raise TypeError("GroupedMLP: second derivatives are not supported, so neither is create_graph=True")


class _FirstOrderOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        _refuse_create_graph()
        return gradient


def _first_order_only(tensor: Tensor) -> Tensor:
    """Dynamo fixes the grad mode of a backward that it traces, so only one that it leaves alone sees create_graph."""
    return _FirstOrderOnly.apply(tensor)  # type: ignore[no-untyped-call,unused-ignore]


def _leave_guard_untraced(_: str, /) -> None:
    """Called while tracing. As a decorator it would import Dynamo, which takes a second."""
    torch.compiler.allow_in_graph(_first_order_only)


def _scales_late(tensors: Tensors) -> bool:
    """Whether probs waits for the pass that adds the second bias, which it multiplies too."""
    return "down_bias" in tensors and "probs" in tensors


def _op_arrays(tensors: Tensors) -> Tensors:
    return {name: tensors[own] for name, own in (*_OP_ARRAYS, ("group_sizes", "sizes")) if own in tensors}


def _parameters(op: Op, names: Collection[str]) -> list[str]:
    return [name for name in op._parameters if PARAMETER + name in names]


def _forward(call: str, tensors: Tensors, *, keep_inputs: bool) -> tuple[Tensor, Tensor, Tensors]:
    """The result, the activation's output, and its inputs as backward takes them."""
    x, ends, arrays = tensors["x"], tensors["ends"], _op_arrays(tensors)
    inputs = {n: grouped_linear(x, tensors[own], ends, zero_padding=False) for n, own in _PROJECTIONS if own in tensors}
    arrays.update({name: tensor for name, tensor in tensors.items() if name.startswith(PARAMETER)})
    if _scales_late(tensors):
        del arrays["row_scale"]
    results = run(call, {**inputs, **arrays}, {})
    inputs = {f"op_{name}": results.get(f"saved_{name}", array) for name, array in inputs.items() if keep_inputs}
    hidden, down = results["y"], tensors["down"]
    if "down_bias" in tensors:
        y = grouped_affine(hidden, down, tensors["down_bias"], tensors.get("probs"), tensors["sizes"], ends)
    else:
        y = grouped_linear(hidden, down, ends, zero_padding=True)
    return y, hidden, inputs


def _backward(op: Op, dy: Tensor, saved: Tensors, wanted: tuple[str, ...], may_overwrite: bool) -> Tensors:
    """Takes the large arrays out of `saved`, so that each is freed after its last use."""
    ends, probs = saved["ends"], saved.get("probs")
    gradients, hidden = _through_activation(op, dy, saved, wanted, may_overwrite)
    for name, own in _PROJECTIONS:
        if own in saved:
            _through_projection(gradients.pop(f"op_{name}", None), own, saved, wanted, gradients)

    wrt = tuple([name for name, own in (("bias", "down_bias"), ("row_scale", "probs")) if own in wanted])
    if wrt and "down_bias" in saved:
        # The product's share of dprobs came from the activation. With x = 0 this gives the bias's share.
        bias, sizes = saved["down_bias"], saved["sizes"]
        sums = identity.backward(dy, zero_rows(dy), bias=bias, row_scale=probs, group_sizes=sizes, wrt=wrt)
        gradients["down_bias"] = sums.bias
        if "probs" in wanted:
            gradients["probs"] = gradients["probs"] + sums.row_scale
    if "down" in wanted:
        if hidden is None:
            hidden = saved.pop("hidden")
            if _scales_late(saved):
                hidden = identity(hidden, row_scale=probs, group_sizes=saved["sizes"])
        gradients["down"] = weight_gradient(dy, hidden, ends)
    return gradients


def _through_activation(
    op: Op, dy: Tensor, saved: Tensors, wanted: tuple[str, ...], may_overwrite: bool
) -> tuple[Tensors, Tensor | None]:
    """The gradients of the activation's arrays, and its scaled output if that is needed and was not kept."""
    inputs = {name: saved.pop(f"op_{name}") for name, own in _PROJECTIONS if own in saved}
    projected = [name for name, own in _PROJECTIONS if own in saved and (own in wanted or "x" in wanted)]
    wrt = (*projected, *[name for name, own in _OP_ARRAYS if own in wanted], *_parameters(op, wanted))
    recompute = "down" in wanted and "hidden" not in saved
    if not (wrt or recompute):
        return {}, None
    dhidden = grouped_linear(dy, saved["down"].mT, saved["ends"], zero_padding=False)
    out = None
    if may_overwrite and inputs["x"].dtype == dy.dtype:
        buffers: dict[str, Any] = {name: inputs[name] for name in projected}
        out = Grads(**buffers)
    arrays: dict[str, Any] = {**inputs, **_op_arrays(saved)}
    arrays.update({name: saved[PARAMETER + name] for name in _parameters(op, saved)})
    grads = op.backward(dhidden, **arrays, wrt=wrt, return_output=recompute, out=out)
    gradients = {own: getattr(grads, name) for name, own in _OP_ARRAYS if own in wanted}
    gradients.update({PARAMETER + name: gradient for name, gradient in grads.parameters.items()})
    return {**gradients, **{f"op_{name}": getattr(grads, name) for name in projected}}, grads.y


def _through_projection(dy: Any, weight: str, saved: Tensors, wanted: tuple[str, ...], gradients: Tensors) -> None:
    if "x" in wanted:
        dx = grouped_linear(dy, saved[weight].mT, saved["ends"], zero_padding=True)
        gradients["x"] = dx.add_(gradients["x"]) if "x" in gradients else dx
    if weight in wanted:
        gradients[weight] = weight_gradient(dy, saved["x"], saved["ends"])


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, op_text: str, names: tuple[str, ...], wanted: tuple[str, ...], recompute: bool, *values: Tensor
    ) -> Tensor:
        tensors = dict(zip(names, values, strict=True))
        call = constant(training_call, Op(op_text)._plain_call, {})
        y, hidden, inputs = _forward(call, tensors, keep_inputs=True)
        saved = {**tensors, **inputs}
        if "down" in wanted and not recompute:
            saved["hidden"] = hidden
        if "weight" not in wanted and "up_weight" not in wanted:
            del saved["x"]
        ctx.op_text, ctx.names, ctx.wanted, ctx.saved_names = op_text, names, wanted, tuple(saved)
        ctx.save_for_backward(*saved.values())
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        saved, is_last_use = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True)), False
        if not torch.compiler.is_compiling():  # the compiler plans memory itself
            _refuse_create_graph()
            is_last_use = internals.release_saved_tensors(ctx)
        gradients = _backward(Op(ctx.op_text), dy.contiguous(), saved, ctx.wanted, is_last_use)
        return None, None, None, None, *[gradients.get(name) for name in ctx.names]
