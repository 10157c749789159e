"""The activation and the down projection after it.

With `recompute` they are one autograd function, which does not keep the activation's output: the activation's backward
kernel computes it again. Where nothing else holds the memory, it writes that over its gradient, and dx over x.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._core.results import PARAMETER, Grads
from .._frameworks import constant, run
from .._frameworks.constants import is_dynamo
from .._frameworks.torch import internals
from .._frameworks.torch.autograd import training_call
from .._ops.op import Op
from .arguments import Tensors
from .products import is_transposed, linear, outer
from .steps import is_exporting, is_traced, is_transformed

# `tensors` below holds these for the down projection ("ends" with experts). All its other items are the op's arrays.
_OF_THE_PRODUCT = ("down", "down_bias", "ends")


def _activated(call: str, tensors: Tensors) -> Tensors:
    return run(call, {name: tensor for name, tensor in tensors.items() if name not in _OF_THE_PRODUCT}, {})


def _projected(hidden: Tensor, tensors: Tensors, zero_y: bool) -> Tensor:
    if "ends" in tensors:
        return linear(hidden, tensors["down"], tensors["ends"], zero_y=zero_y)
    return F.linear(hidden, tensors["down"], tensors.get("down_bias"))


def activate_and_project(op: Op, tensors: Tensors, *, recompute: bool, zero_y: bool = False) -> Tensor:
    def both(tensors: Tensors) -> Tensor:
        return _projected(_activated(op._plain_call, tensors)["y"], tensors, zero_y)

    # Only the gradient of `down` needs the activation's output.
    if not (recompute and tensors["down"].requires_grad and torch.is_grad_enabled()) or is_transformed():
        return both(tensors)
    if is_dynamo() and not is_exporting():
        return checkpoint(both, tensors, use_reentrant=False)
    if is_traced(tensors["x"]):
        return both(tensors)
    return _Recomputing.apply(op, tuple(tensors), zero_y, *tensors.values())  # type: ignore[no-untyped-call,unused-ignore]


class _Recomputing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Op, names: tuple[str, ...], zero_y: bool, *values: Tensor) -> Tensor:
        tensors = dict(zip(names, values, strict=True))
        results = _activated(constant(training_call, op._plain_call, {}), tensors)
        ctx.op, ctx.names = op, names
        ctx.save_for_backward(*[results.get(f"saved_{name}", tensor) for name, tensor in tensors.items()])
        y = _projected(results["y"], tensors, zero_y)
        return y.detach()  # autograd forbids changing a view in place once a function has returned it

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        saved = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
        needed = ctx.needs_input_grad[3:]
        may_overwrite = not (is_dynamo() or torch.is_grad_enabled() or is_traced(dy))  # nothing records this backward
        if may_overwrite:
            needed = internals.asked_for(ctx, needed)
            internals.release_saved_tensors(ctx)
            # Drops our hold on the originals. One that someone else holds then counts as shared, and is spared.
            saved = {name: tensor.detach() for name, tensor in saved.items()}
        elif torch.is_grad_enabled() and saved["x"].itemsize == 1:
            raise TypeError(f"{ctx.op.name}: forward-mode and second derivatives need x itself; drop save_input")
        wanted = [name for name, is_needed in zip(ctx.names, needed, strict=True) if is_needed]
        with torch.autocast(dy.device.type, enabled=False):  # the saved tensors have the dtypes that forward used
            gradients = _gradients(ctx.op, dy, saved, wanted, may_overwrite)
        return None, None, None, *[gradients.get(name) for name in ctx.names]


def _gradients(op: Op, dy: Tensor, saved: Tensors, wanted: list[str], may_overwrite: bool) -> Tensors:
    down, ends = saved["down"], saved.get("ends")
    dhidden = dy @ down if ends is None else linear(dy, down.mT, ends, zero_dx=True)
    wrt = tuple([name.removeprefix(PARAMETER) for name in wanted if name not in _OF_THE_PRODUCT])
    buffers = {}
    if may_overwrite:
        spare = {name: saved[name] for name in wanted if name in ("x", "up") and saved[name].dtype == dy.dtype}
        spare |= {"y": dhidden.detach()} if "down" in wanted else {}
        dhidden = spare.get("y", dhidden)
        buffers = {name: tensor for name, tensor in spare.items() if internals.has_memory_to_itself(tensor)}
    arrays: dict[str, Any] = {
        name.removeprefix(PARAMETER): saved[name] for name in saved if name not in _OF_THE_PRODUCT
    }
    out = Grads(**buffers) if buffers else None  # type: ignore[arg-type]
    grads = op.backward(dhidden, **arrays, wrt=wrt, return_output="down" in wanted, out=out)

    gradients = {PARAMETER + name: gradient for name, gradient in grads.parameters.items()}
    gradients |= {name: getattr(grads, name) for name in wanted if name not in (*gradients, *_OF_THE_PRODUCT)}
    by_row = dy.reshape(-1, dy.shape[-1])
    if "down" in wanted and ends is not None:
        gradients["down"] = outer(dy, grads.y, ends, is_transposed(down))
    elif "down" in wanted:
        hidden = grads.y.reshape(-1, down.shape[1])
        gradients["down"] = (hidden.mT @ by_row).mT if is_transposed(down) else by_row.mT @ hidden
    if "down_bias" in wanted:
        gradients["down_bias"] = by_row.sum(0)
    return gradients
