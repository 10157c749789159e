"""Derivatives of a call, for every family and every route."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from ..._core.dtypes import name_of
from ..._core.family import family_of
from ..constants import constant, is_dynamo
from ..registry import Arrays, Runner
from . import internals
from .operators import invoke, refuse_out


class Recording(NamedTuple):
    """What autograd needs to know of a call with these inputs."""

    call: str
    inputs: tuple[str, ...]
    results: tuple[str, ...]
    saves: bool  # False if its backward would only raise
    stand_ins: tuple[tuple[int, int], ...]  # the position of an input, and of the result that is saved in its place
    constants: tuple[int, ...]  # the positions of the results without a gradient


def training_call(call: str, /) -> str:
    """The call to make when a gradient will be needed. Raises now if it has none."""
    family = family_of(call)
    if family.is_gradient:
        return call
    family.backward((), "float32")
    return family.for_training().text


def _recording(call: str, /, inputs: tuple[str, ...], for_training: bool) -> Recording:
    family = family_of(call := training_call(call) if for_training else call)
    results = family.result_names(inputs)
    stand_ins = {i: results.index(f"saved_{name}") for i, name in enumerate(inputs) if f"saved_{name}" in results}
    has_gradient = "y" in results and not family.is_gradient
    # Stand-ins stay in the graph, or a second derivative through them would silently be zero.
    constants = [i for i, name in enumerate(results) if has_gradient and name != "y" and i not in stand_ins.values()]
    return Recording(call, inputs, results, has_gradient, tuple(stand_ins.items()), tuple(constants))


def recording_of(call: str, inputs: tuple[str, ...], for_training: bool) -> Recording:
    return constant(_recording, call, {"inputs": inputs, "for_training": for_training})


def _backward_call(call: str, /, wrt: tuple[str, ...], x_dtype: torch.dtype) -> str:
    return family_of(call).backward(wrt, name_of(x_dtype)).text


def remember(ctx: Any, recording: Recording, run: Runner, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """`run` will make the backward call."""
    ctx.call, ctx.inputs, ctx.x_dtype, ctx.run = recording.call, recording.inputs, inputs[0].dtype, run
    if recording.saves:
        saved = list(inputs)
        for position, result in recording.stand_ins:
            saved[position] = results[result]
            if getattr(inputs[position], "activation_offloading", False):  # Megatron's offloading hook reads it
                results[result].activation_offloading = True  # type: ignore[attr-defined]
        ctx.save_for_backward(*saved)
    if recording.constants or recording.stand_ins:
        ctx.mark_non_differentiable(*(results[position] for position in recording.constants))
        ctx.set_materialize_grads(False)


def gradients(ctx: Any, needed: Sequence[bool], dy: Tensor | None) -> list[Tensor | None]:
    """One for each input. Compiled autograd traces this."""
    wrt = tuple([name for name, is_needed in zip(ctx.inputs, needed, strict=True) if is_needed])
    call = constant(_backward_call, ctx.call, {"wrt": wrt, "x_dtype": ctx.x_dtype})
    if dy is None:
        return [None] * len(needed)
    arrays = dict(zip(ctx.inputs, ctx.saved_tensors, strict=True), dy=dy)
    results = (invoke if is_dynamo() else ctx.run)(call, arrays, {})
    return [results.get("d" + name) for name in ctx.inputs]


def _results(recording: Recording, run: Runner, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    results = run(recording.call, dict(zip(recording.inputs, inputs, strict=True)), {})
    return tuple([results[name] for name in recording.results])


class CupyAct(torch.autograd.Function):
    """Takes a recording, what runs its forward call, what runs its backward call, and the inputs."""

    @staticmethod
    def forward(ctx: Any, recording: Recording, run: Runner, run_backward: Runner, *inputs: Tensor) -> Any:
        results = _results(recording, run, inputs)
        remember(ctx, recording, run_backward, inputs, results)
        return results

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, *gradients(ctx, ctx.needs_input_grad[3:], dy)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> NoReturn:
        raise TypeError(f"{family_of(ctx.call).name}: forward-mode derivatives are not supported")


class CupyActTransformable(CupyAct):
    """The slower form that torch.func takes through its public API."""

    generate_vmap_rule = True

    @staticmethod
    def forward(recording: Recording, run: Runner, _: Runner, *inputs: Tensor) -> Any:  # type: ignore[override]
        return _results(recording, run, inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        remember(ctx, inputs[0], inputs[2], inputs[3:], output)


_apply = internals.quick_apply(CupyAct)


def needs_gradient(call: str, arrays: Arrays, outs: Arrays) -> bool:
    """Raises if it does and there are buffers. TorchDynamo traces this."""
    if not torch.is_grad_enabled() or not any([t.requires_grad for t in (*arrays.values(), *outs.values())]):
        return False
    if outs:
        raise ValueError(constant(refuse_out, call, {"outs": tuple(outs)}))
    return True


def differentiate(
    call: str, arrays: Arrays, run: Runner, run_backward: Runner, *, for_training: bool = True, apply: Any = _apply
) -> Arrays:
    recording = recording_of(call, tuple(arrays), for_training)
    return dict(zip(recording.results, apply(recording, run, run_backward, *arrays.values()), strict=True))
