"""Derivatives of a call, for every family and every route."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..._core.dtypes import name_of
from ..._core.family import family_of
from ..constants import constant, is_dynamo
from ..registry import Arrays, Runner
from . import internals, whole
from .operators import invoke, out_refusal


class Recording(NamedTuple):
    """What autograd needs to know of a call with these inputs. It is worked out once, and cached."""

    call: str
    inputs: tuple[str, ...]
    results: tuple[str, ...]
    is_gradient: bool
    # The positions of an input and of the result that is saved in its place, such as x and its copy in FP8.
    stand_ins: tuple[tuple[int, int], ...]
    constants: tuple[int, ...]  # the positions of the results without a gradient
    more_gradients: tuple[str, ...]  # the gradients that the backward call takes beside "dy"
    has_adjoint: bool  # the call is linear in x, which then need not be saved


def training_call(call: str, /) -> str:
    """The call to make when a gradient will be needed. Raises now if it has none."""
    family = family_of(call)
    family.require_derivatives()
    return call if family.is_gradient else family.for_training().text


def _recording(call: str, /, inputs: tuple[str, ...], for_training: bool) -> Recording:
    if for_training:
        call = training_call(call)
    family = family_of(call)
    results = family.result_names(inputs)
    stand_ins = {i: results.index(f"saved_{name}") for i, name in enumerate(inputs) if f"saved_{name}" in results}
    # Stand-ins stay in the graph, or a second derivative through them would silently be zero.
    carriers = results if family.is_gradient else family.carriers()
    constants = [i for i, name in enumerate(results) if name not in carriers and i not in stand_ins.values()]
    return Recording(
        call,
        inputs,
        results,
        is_gradient=family.is_gradient,
        stand_ins=tuple(stand_ins.items()),
        constants=tuple(constants),
        more_gradients=() if family.is_gradient else tuple(f"d{name}" for name in carriers[1:]),
        has_adjoint=family.adjoint(inputs, x_rank=2) is not None,  # x's rank decides which it is, but not whether
    )


def recording_of(call: str, inputs: tuple[str, ...], for_training: bool) -> Recording:
    return constant(_recording, call, {"inputs": inputs, "for_training": for_training})


def _backward_call(call: str, /, wrt: tuple[str, ...], x_dtype: torch.dtype) -> str:
    return family_of(call).backward(wrt, name_of(x_dtype)).text


def _adjoint_call(call: str, /, inputs: tuple[str, ...], x_rank: int) -> str:
    adjoint = family_of(call).adjoint(inputs, x_rank)
    assert adjoint is not None
    return adjoint.text


def save_for_gradients(
    ctx: Any, recording: Recording, run: Runner, inputs: Sequence[Tensor], results: Sequence[Tensor]
) -> None:
    """Keeps on `ctx` what `gradients` needs. `run` will make the backward call."""
    ctx.call, ctx.inputs, ctx.x_dtype, ctx.run = recording.call, recording.inputs, inputs[0].dtype, run
    ctx.differentiable_results = recording.results if recording.is_gradient else None
    ctx.more_gradients, saved = recording.more_gradients, list(inputs)
    ctx.rank_of_unsaved_x = saved.pop(0).dim() if recording.has_adjoint else None
    for position, result in recording.stand_ins:
        saved[position] = results[result]
        if getattr(inputs[position], "activation_offloading", False):  # Megatron's offloading hook reads it
            results[result].activation_offloading = True  # type: ignore[attr-defined]
    ctx.save_for_backward(*saved)
    if recording.constants or recording.stand_ins or recording.is_gradient:
        ctx.mark_non_differentiable(*(results[position] for position in recording.constants))
        ctx.set_materialize_grads(False)


def gradients(ctx: Any, needed: Sequence[bool], incoming: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The gradient of each input that is `needed`, from those of the results. Compiled autograd traces this."""
    wrt = tuple([name for name, is_needed in zip(ctx.inputs, needed, strict=True) if is_needed])
    if ctx.differentiable_results is not None:
        return _of_a_backward_call(ctx, wrt, incoming)
    call = constant(_backward_call, ctx.call, {"wrt": wrt, "x_dtype": ctx.x_dtype})
    if (dy := incoming[0]) is None:
        return [None] * len(needed)
    if ctx.rank_of_unsaved_x is not None:
        call = constant(_adjoint_call, ctx.call, {"inputs": ctx.inputs, "x_rank": ctx.rank_of_unsaved_x})
        arrays = dict(zip(ctx.inputs, (dy, *ctx.saved_tensors), strict=True))
        return [(invoke if is_dynamo() else ctx.run)(call, arrays, {})["y"], *[None] * (len(needed) - 1)]
    arrays = dict(zip(ctx.inputs, ctx.saved_tensors, strict=True), dy=dy)
    if ctx.more_gradients:  # such a call has no constants, so autograd gives zeros for a result that was not used
        arrays.update(zip(ctx.more_gradients, incoming[1:], strict=True))
    results = (invoke if is_dynamo() else ctx.run)(call, arrays, {})
    return [results.get("d" + name) for name in ctx.inputs]


def _of_a_backward_call(ctx: Any, wrt: tuple[str, ...], incoming: Sequence[Tensor | None]) -> list[Tensor | None]:
    """`gradients` of a backward call. Second derivatives have no kernel, so autograd follows the portable code."""
    flowing = {name: t for name, t in zip(ctx.differentiable_results, incoming, strict=True) if t is not None}
    arrays = dict(zip(ctx.inputs, ctx.saved_tensors, strict=True))
    found = dict(zip(wrt, whole.pulled_back(ctx.call, arrays, wrt, flowing), strict=True)) if flowing else {}
    return [found.get(name) for name in ctx.inputs]


def _results(recording: Recording, run: Runner, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    results = run(recording.call, dict(zip(recording.inputs, inputs, strict=True)), {})
    return tuple([results[name] for name in recording.results])


class CupyAct(torch.autograd.Function):
    """Takes a recording, what runs its forward call, what runs its backward call, and the inputs."""

    @staticmethod
    def forward(ctx: Any, recording: Recording, run: Runner, run_backward: Runner, *inputs: Tensor) -> Any:
        results = _results(recording, run, inputs)
        save_for_gradients(ctx, recording, run_backward, inputs, results)
        return results

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, *gradients(ctx, ctx.needs_input_grad[3:], incoming)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> NoReturn:
        """Reached only where the operators have no autograd kernel of ours, which sees a tangent first."""
        raise TypeError(f"{family_of(ctx.call).name}: this PyTorch allows no forward mode around other transforms")


class CupyActTransformable(CupyAct):
    """A slower form that torch.func accepts, for a PyTorch that lacks the private names for an autograd kernel."""

    generate_vmap_rule = True

    @staticmethod
    def forward(recording: Recording, run: Runner, _: Runner, *inputs: Tensor) -> Any:  # type: ignore[override]
        return _results(recording, run, inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        save_for_gradients(ctx, inputs[0], inputs[2], inputs[3:], output)


_apply = internals.quick_apply(CupyAct)


def needs_gradient(call: str, arrays: Arrays, outs: Arrays) -> bool:
    """Whether autograd must record the call. Raises if so and it has buffers. TorchDynamo traces this."""
    if not torch.is_grad_enabled() or not any([t.requires_grad for t in (*arrays.values(), *outs.values())]):
        return False
    if outs:
        raise ValueError(constant(out_refusal, call, {"outs": tuple(outs)}))
    return True


def has_tangent(call: str, arrays: Arrays, outs: Arrays) -> bool:
    """Whether a tensor has a tangent of forward mode. Raises if so and there are buffers. TorchDynamo traces this."""
    tensors = *arrays.values(), *outs.values()
    if not internals.may_have_tangents() or all([forward_ad.unpack_dual(t).tangent is None for t in tensors]):
        return False
    if outs:
        raise ValueError(constant(out_refusal, call, {"outs": tuple(outs)}))
    return True


def differentiate(
    call: str, arrays: Arrays, run: Runner, run_backward: Runner, *, for_training: bool = True, apply: Any = _apply
) -> Arrays:
    """Runs the call by `run` inside an autograd function, whose backward runs by `run_backward`."""
    recording = recording_of(call, tuple(arrays), for_training)
    return dict(zip(recording.results, apply(recording, run, run_backward, *arrays.values()), strict=True))
