"""A step of a layer that neither our ops nor PyTorch's can differentiate as it is, and the ways to run it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._frameworks.constants import constant, is_dynamo
from .._frameworks.torch import internals
from .._frameworks.torch.adapter import OWN_DEVICES, has_memory

# From the arguments, the result's gradient and which arguments need one, to the gradients of the leading arguments.
Backward = Callable[[Sequence[Any], Tensor, Sequence[bool]], Sequence[Tensor | None]]


def is_transformed() -> bool:
    """By torch.func or forward mode, which follow only PyTorch's own operations and our ops."""
    return internals.is_in_torch_func() or internals.may_have_tangents()


def is_traced(x: Tensor) -> bool:
    return is_dynamo() or torch.jit.is_tracing() or not has_memory(x)  # type: ignore[attr-defined,no-untyped-call,unused-ignore]


def _asks_if_exporting(_: str, /) -> bool:
    return torch.compiler.is_exporting()


def is_exporting() -> bool:
    """Asked outside the trace, because the TorchDynamo of PyTorch 2.11 answers True under torch.compile too."""
    return constant(_asks_if_exporting, "", {}) if is_dynamo() else torch.compiler.is_exporting()


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: "Step", *arguments: Any) -> Tensor:
        step.remember(ctx, arguments, None)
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
    """Eager code runs it in plain sight, so that a checkpoint policy or a counter of operations sees its products.

    A tracer gets the operator `cupy_act::<name>`, and a transform or another device gets `plain`.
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
        """`reads` says which leading arguments `gradients` reads, from which have a gradient. It reads all others."""
        self.run, self._plain, self._gradients, self._reads = run, plain, gradients, reads
        tags = [torch.Tag.cudagraph_unsafe] * synchronizes
        definition = torch.library.custom_op(f"cupy_act::{name}", run, mutates_args=(), tags=tags)
        definition.register_fake(fake)
        definition.register_autograd(_gradients, setup_context=self.remember)
        self._operator = getattr(torch.ops.cupy_act, name).default
        internals.intercept(self._operator, self._for_stored_programs)

    def __call__(self, *arguments: Any) -> Tensor:
        x = arguments[0]
        if is_transformed() or x.device.type not in (*OWN_DEVICES, "meta"):
            return self._plain(*arguments)
        if is_traced(x) or x.dtype == torch.float64:  # whose loop over the experts no tracer must see
            return self._operator(*arguments)
        if torch.is_grad_enabled() and any(getattr(argument, "requires_grad", False) for argument in arguments):
            return _apply(self, *arguments)
        return self.run(*arguments)

    def remember(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        is_read = [*self._reads([getattr(each, "requires_grad", False) for each in inputs]), *[True] * len(inputs)]
        ctx.save_for_backward(*[a if isinstance(a, Tensor) and is_read[i] else None for i, a in enumerate(inputs)])
        ctx.gradients, ctx.others = self._gradients, [None if isinstance(each, Tensor) else each for each in inputs]

    def _for_stored_programs(self, dispatch: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """They call the operator itself, which would drop a tangent."""

        def choose(*arguments: Any, **keywords: Any) -> Tensor:
            is_seen = internals.is_in_torch_func() or internals.is_in_forward_mode()
            return (self._plain if is_seen else dispatch)(*arguments, **keywords)

        return choose
