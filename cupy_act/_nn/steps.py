"""`Step`: a part of a layer that has a hand-written backward, and how it runs in eager code and under tracers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._frameworks.constants import constant, is_dynamo
from .._frameworks.torch import internals
from .._frameworks.torch.adapter import OWN_DEVICES, has_memory

# (arguments, the result's gradient, which arguments need a gradient) -> their gradients; trailing ones may be left out
Backward = Callable[[Sequence[Any], Tensor, Sequence[bool]], Sequence[Tensor | None]]


def is_transformed() -> bool:
    """Whether torch.func or forward mode may be on. They follow only PyTorch's own operations and our ops."""
    return internals.is_in_torch_func() or internals.may_have_tangents()


def is_traced(x: Tensor) -> bool:
    """Whether a tracer runs the caller, or x has no plain memory to launch a kernel on, as a fake tensor has none."""
    return is_dynamo() or torch.jit.is_tracing() or not has_memory(x)  # type: ignore[attr-defined,no-untyped-call,unused-ignore]


def _asks_if_exporting(_: str, /) -> bool:
    return torch.compiler.is_exporting()


def is_exporting() -> bool:
    """Asked outside the trace, because the TorchDynamo of PyTorch 2.11 answers True under torch.compile too."""
    return constant(_asks_if_exporting, "", {}) if is_dynamo() else torch.compiler.is_exporting()


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: "Step", *arguments: Any) -> Tensor:
        step.setup_context(ctx, arguments, None)
        return step.run(*arguments)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, dy, ctx.needs_input_grad[1:])


_apply = internals.quick_apply(_Recorded)


def _gradients(ctx: Any, dy: Tensor, needed: Sequence[bool] | None = None) -> tuple[Tensor | None, ...]:
    arguments = [other if saved is None else saved for saved, other in zip(ctx.saved_tensors, ctx.others, strict=True)]
    needed = ctx.needs_input_grad if needed is None else needed
    found = ctx.gradients(arguments, dy, needed if is_dynamo() else internals.asked_for(ctx, needed))
    return *found, *[None] * (len(arguments) - len(found))


class Step:
    """A function of tensors with a hand-written backward, `gradients`.

    Eager code calls `run` in an autograd function, so that a checkpoint policy or a FLOP counter sees the products in
    it. A tracer gets the opaque operator `cupy_act::<name>`, whose result `fake` describes. A transform, or a device
    without our kernels, gets `plain`: the same function in operations that PyTorch can differentiate itself.
    """

    def __init__(
        self,
        name: str,
        run: Callable[..., Tensor],
        *,
        fake: Callable[..., Tensor],
        plain: Callable[..., Tensor],
        gradients: Backward,
        reads: Callable[[Sequence[bool]], Sequence[bool]],
        synchronizes: bool = False,
    ) -> None:
        """`reads` is told which arguments have a gradient, and says for the first few whether backward needs them.

        Those that it does not mention are all saved. `synchronizes` keeps the operator out of CUDA graphs.
        """
        self.run, self._plain, self._gradients, self._reads = run, plain, gradients, reads
        tags = [torch.Tag.cudagraph_unsafe] if synchronizes else []
        definition = torch.library.custom_op(f"cupy_act::{name}", run, mutates_args=(), tags=tags)
        definition.register_fake(fake)
        definition.register_autograd(_gradients, setup_context=self.setup_context)
        self._operator = getattr(torch.ops.cupy_act, name).default
        internals.intercept(self._operator, self._for_stored_programs)

    def __call__(self, *arguments: Any) -> Tensor:
        x = arguments[0]
        if is_transformed() or x.device.type not in (*OWN_DEVICES, "meta"):
            return self._plain(*arguments)
        if is_traced(x) or x.dtype == torch.float64:  # a tracer would freeze float64's loop over the experts
            return self._operator(*arguments)
        if torch.is_grad_enabled() and any(getattr(argument, "requires_grad", False) for argument in arguments):
            return _apply(self, *arguments)
        return self.run(*arguments)

    def setup_context(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        is_read = [*self._reads([getattr(each, "requires_grad", False) for each in inputs]), *[True] * len(inputs)]
        ctx.save_for_backward(*[a if isinstance(a, Tensor) and is_read[i] else None for i, a in enumerate(inputs)])
        ctx.gradients, ctx.others = self._gradients, [None if isinstance(each, Tensor) else each for each in inputs]

    def _for_stored_programs(self, dispatch: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """An exported program calls the operator directly. Under a transform, that would drop a tangent."""

        def choose(*arguments: Any, **keywords: Any) -> Tensor:
            is_seen = internals.is_in_torch_func() or internals.is_in_forward_mode()
            return (self._plain if is_seen else dispatch)(*arguments, **keywords)

        return choose
