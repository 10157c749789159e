"""The layer's checks, and its two ways to run: an autograd function in eager code, and operators under a tracer.

To a compiler each pass is one operator. It has nothing to fuse there, and must not change a scale's strides.
"""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.dtypes import name_of
from ..._frameworks import constant
from ..._frameworks.constants import is_dynamo
from ..._frameworks.torch import internals
from ..._ops.formats import FP8
from ..._ops.op import Op
from ..._ops.recipe import recipe_of
from ..arguments import Tensors, prefixed, working_dtype
from ..products import is_transposed
from ..steps import is_traced
from . import passes
from .passes import Settings, padded_rows, settings_of
from .product import ALIGNMENT, BLOCK, CODE


def checked_format(layer: str, fp8: Any, op: Op, hidden: int, intermediate: int) -> FP8:
    if not isinstance(fp8, FP8):
        raise TypeError(f"{layer}: fp8 must be a cupy_act.FP8 or None, got {type(fp8).__name__}")
    if fp8.block not in (BLOCK, "row"):
        raise ValueError(f"{layer}: fp8 must have block=128 or block='row', got {fp8.block!r}")
    if fp8.dtype != "e4m3":
        raise ValueError(f"{layer}: fp8 must have dtype='e4m3': there is no product of two {fp8.dtype} matrices")
    if hidden % ALIGNMENT or intermediate % ALIGNMENT:
        raise ValueError(
            f"{layer}: with fp8, the hidden and the intermediate size must be multiples of {ALIGNMENT}, "
            f"got {hidden} and {intermediate}"
        )
    if constant(_sets_option, op._text, {"names": ("save_input",)}):
        raise ValueError(f"{layer}: with fp8, activation must not set save_input; use recompute=True")
    return fp8


def _sets_option(op_text: str, /, names: tuple[str, ...]) -> bool:
    return any(name in recipe_of(op_text).options for name in names)


def _settings_text(layer: str, /, dtype: torch.dtype, **fields: Any) -> str:
    return json.dumps({"layer": layer, "dtype_name": name_of(dtype), **fields}, sort_keys=True, separators=(",", ":"))


def fp8_mlp(layer: str, x: Tensor, op: Op, parameters: Tensors, weights: Tensors, fp8: Any, recompute: bool) -> Tensor:
    """Under autocast nothing is cast: x and the weights are quantised as they are."""
    down = weights["down_proj"]
    fp8 = checked_format(layer, fp8, op, down.shape[0], down.shape[1])
    tensors = {"x": x, **weights, **prefixed(parameters)}
    for name, tensor in tensors.items():
        if hasattr(tensor, "placements"):
            raise TypeError(f"{layer}: with fp8, {name} must not be a DTensor; fully_shard the layer, or drop fp8")
    if x.dtype == torch.float64:
        raise TypeError(f"{layer}: with fp8, x must be float16, bfloat16 or float32, got {x.dtype}")
    if x.layout != torch.strided:
        raise TypeError(f"{layer}: with fp8, x must be a dense tensor, got {x.layout}")
    if internals.is_in_torch_func() or internals.is_in_forward_mode():
        raise TypeError(f"{layer}: with fp8 there is no forward mode and no torch.func transform; use autograd")
    if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call,unused-ignore]
        raise RuntimeError(f"{layer}: with fp8, torch.jit.trace is not supported; use torch.export")
    trained = [name for name, tensor in tensors.items() if tensor.requires_grad] if torch.is_grad_enabled() else []
    fields = {"op_text": op._text, "block": fp8.block, "pow2": fp8.pow2, "amax_floor": fp8.amax_floor}
    fields |= {"dtype": working_dtype(x), "names": tuple(tensors), "trained": tuple(trained), "recompute": recompute}
    text = constant(_settings_text, layer, {**fields, "joins": _can_join(op, weights, fp8)})
    if is_traced(x) or is_traced(down):
        return _FORWARD(text, list(tensors.values()))[0]
    if trained:
        return _Recorded.apply(text, *tensors.values())  # type: ignore[no-untyped-call,unused-ignore]
    return passes.forward(settings_of(text), tensors)[0]


def _can_join(op: Op, weights: Tensors, fp8: FP8) -> bool:
    """Whether gate_proj and up_proj can be quantised into one matrix, so that one product serves both."""
    if "gate_proj" not in weights or fp8.block == "row" or weights["gate_proj"].shape[0] % BLOCK != 0:
        return False  # joined, the two would share scales
    kinds = [
        [
            (each.dtype, each.requires_grad)
            for each in (weights.get(name), weights.get(f"{name}_bias"))
            if each is not None
        ]
        for name in ("gate_proj", "up_proj")
    ]
    is_packed_otherwise = constant(_sets_option, op._text, {"names": ("interleave", "gate_first")})
    are_dense = not (is_transposed(weights["gate_proj"]) or is_transposed(weights["up_proj"]))
    return kinds[0] == kinds[1] and are_dense and not is_packed_otherwise


def _save_for_backward(ctx: Any, text: str, tensors: Sequence[Tensor], kept: Sequence[Tensor]) -> None:
    ctx.text, ctx.x_dtype = text, tensors[0].dtype
    ctx.save_for_backward(*tensors[1:], *kept)


def _saved_by_name(settings: Settings, saved: Sequence[Tensor]) -> Tensors:
    return dict(zip([*settings.names[1:], *settings.kept], saved, strict=True))


def _gradients(ctx: Any, dy: Tensor, needed: Sequence[bool]) -> list[Tensor | None]:
    settings = settings_of(ctx.text)
    if torch.is_grad_enabled():
        raise TypeError(f"{settings.layer}: with fp8 there are no second derivatives; drop create_graph, or fp8")
    wanted = [name for name, is_needed in zip(settings.names, needed, strict=True) if is_needed]
    if unprepared := [name for name in wanted if name not in settings.trained]:
        raise RuntimeError(
            f"{settings.layer}: {unprepared[0]} needed no gradient when this program was traced, "
            "so fp8 has kept nothing for one; trace it again"
        )
    if settings.joins:  # one product gives the gradients of both projections
        halves = [(f"gate_proj{kind}", f"up_proj{kind}") for kind in ("", "_bias")]
        both = {name for pair in halves if not set(pair).isdisjoint(wanted) for name in pair}
        wanted = [name for name in settings.names if name in wanted or name in both]
    if is_traced(dy):
        if not is_dynamo() and all(internals.OLD_VMAP) and internals.OLD_VMAP.is_batched(dy):
            raise TypeError(f"{settings.layer}: with fp8 there is no is_grads_batched; take one gradient at a time")
        results = _BACKWARD(ctx.text, dy, list(ctx.saved_tensors), ",".join(wanted), ctx.x_dtype)
    else:
        saved = _saved_by_name(settings, ctx.saved_tensors)
        internals.release_saved_tensors(ctx)
        results = passes.backward(settings, dy, saved, wanted, ctx.x_dtype)
    found = dict(zip(settings.gradient_names(wanted), results, strict=True))
    for kind in ("", "_bias"):
        if settings.joins and f"gate_proj{kind}" in found:
            found[f"gate_proj{kind}"], found[f"up_proj{kind}"] = found[f"gate_proj{kind}"].chunk(2)
    return [found.get(name) for name in settings.names]


def _forward(settings: str, tensors: list[Tensor]) -> list[Tensor]:
    parsed = settings_of(settings)
    return passes.forward(parsed, dict(zip(parsed.names, tensors, strict=True)))


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, text: str, *tensors: Tensor) -> Tensor:
        y, *kept = _forward(text, list(tensors))
        _save_for_backward(ctx, text, tensors, kept)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[1:]
        return None, *_gradients(ctx, dy, needed if is_dynamo() else internals.asked_for(ctx, needed))


def _backward(settings: str, dy: Tensor, saved: list[Tensor], wanted: str, x_dtype: torch.dtype) -> list[Tensor]:
    parsed = settings_of(settings)
    return passes.backward(parsed, dy, _saved_by_name(parsed, saved), wanted.split(","), x_dtype)


def _fake_forward(text: str, tensors: list[Tensor]) -> list[Tensor]:
    settings, x = settings_of(text), tensors[0]
    named = dict(zip(settings.names, tensors, strict=True))
    rows, found = padded_rows(x.numel() // x.shape[-1]), {}
    for own, names in settings.first.items():
        found[f"activation.{own}"] = x.new_empty((rows, len(names) * named[names[0]].shape[0]), dtype=settings.dtype)
    blocks = 1 if settings.block == "row" else (rows + BLOCK - 1) // BLOCK
    for name, width in zip(("x", "hidden"), named["down_proj"].shape, strict=True):
        found[f"{name}.data"] = x.new_empty((width, rows), dtype=CODE)
        found[f"{name}.scale"] = x.new_empty(blocks * width, dtype=torch.float32)
    return [x.new_empty(x.shape, dtype=settings.dtype), *[found[name] for name in settings.kept]]


def _fake_backward(text: str, dy: Tensor, saved: list[Tensor], wanted: str, x_dtype: torch.dtype) -> list[Tensor]:
    settings = settings_of(text)

    def gradient(name: str) -> Tensor:
        if name == "x":
            return dy.new_empty(dy.shape, dtype=x_dtype)
        like = _saved_by_name(settings, saved)[name]
        if settings.joins and name.startswith("gate_proj"):
            return like.new_empty((2 * like.shape[0], *like.shape[1:]))
        if name.endswith("_proj") and is_transposed(like):
            return like.new_empty(like.mT.shape).mT
        return like.new_empty(like.shape)

    return [gradient(name) for name in settings.gradient_names(wanted.split(","))]


def _setup_context(ctx: Any, inputs: tuple[str, list[Tensor]], output: list[Tensor]) -> None:
    _save_for_backward(ctx, *inputs, output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _operator_gradients(ctx: Any, gradients: list[Tensor | None]) -> tuple[None, list[Tensor | None]]:
    if gradients[0] is None:  # y got no gradient, and `_setup_context` has asked for None instead of zeros
        return None, [None] * len(ctx.needs_input_grad[1])
    return None, _gradients(ctx, gradients[0], ctx.needs_input_grad[1])


_definition = torch.library.custom_op("cupy_act::fp8_mlp", _forward, mutates_args=())
_definition.register_fake(_fake_forward)
_definition.register_autograd(_operator_gradients, setup_context=_setup_context)
torch.library.custom_op("cupy_act::fp8_mlp_backward", _backward, mutates_args=()).register_fake(_fake_backward)
_FORWARD, _BACKWARD = torch.ops.cupy_act.fp8_mlp.default, torch.ops.cupy_act.fp8_mlp_backward.default
