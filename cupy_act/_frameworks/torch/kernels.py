"""What the dispatcher calls for the operators. Each rule is written once, on named tensors, and serves them all."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..._core.arrays import SYMBOLIC_CONDITIONS
from ..._core.family import family_of
from ..._families.gradients import Differentiable
from ..imports import load_missed
from ..registry import Arrays, Runner
from . import autograd, batching, internals, routes, whole
from .adapter import OWN_DEVICES, checked_results, new_like
from .buffers import as_view_of_its_base, compiler_finds, need_copies
from .operators import (
    CALL,
    DUAL,
    LIBRARY,
    OUT,
    SNAPSHOT,
    UPDATE,
    WRITES,
    as_kernel,
    invoke,
    invoke_and_copy,
    names_of,
    out_refusal,
    update_kernel,
)


def _is_surely(condition: torch.SymBool) -> bool:
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import, unless torch has done so

    return guard_or_false(condition)


def _fake(call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    results = checked_results(call, arrays, outs)
    return {name: outs[name] if name in outs else new_like(arrays["x"], spec) for name, spec in results.items()}


def _with_negation_resolved(call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    """For views that are negated lazily. The dispatcher resolves those, but not in a list of written tensors."""
    inputs, buffers = ({name: tensor.resolve_neg() for name, tensor in some.items()} for some in (arrays, outs))
    results = invoke(call, inputs, buffers)
    return results | {name: out.copy_(buffers[name]) if out.is_neg() else out for name, out in outs.items()}


def _through_autograd(call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    """The operators' autograd kernel."""
    # Under vmap, and in a graph that was traced without gradients, only this kernel learns that one is needed.
    for_training = autograd.needs_gradient(call, arrays, outs)
    if autograd.has_tangent(call, arrays, outs):
        return whole.differentiable(call, arrays)
    if not for_training:
        with internals.below_autograd():
            return invoke(call, arrays, outs)

    with internals.in_autograd_kernel() as redispatching:

        def below(call: str, arrays: Arrays, outs: Arrays) -> Arrays:
            with redispatching():
                return invoke(call, arrays, outs)

        return autograd.differentiate(call, arrays, below, routes.run)


def _with_tangents(call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    """The kernel of `dual`. It does not wait to see a tangent, since an outer transform's are hidden from here."""
    has_derivatives = isinstance(family_of(call), Differentiable) and arrays["x"].itemsize > 1  # FP8 has none
    if has_derivatives or any(forward_ad.unpack_dual(t, level=0).tangent is not None for t in arrays.values()):
        return whole.differentiable(call, arrays)
    return invoke(call, arrays, outs)


def _refusing_derivatives(run: Runner, call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    """`run`, for a PyTorch where we have no autograd kernel. Raises for a derivative that would be dropped."""
    if outs:
        autograd.needs_gradient(call, arrays, outs)
    if autograd.has_tangent(call, arrays, outs):
        raise TypeError(f"{family_of(call).name}: forward-mode derivatives of a traced program are not supported")
    return run(call, arrays, outs)


def _register_public_autograd() -> None:
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
        call, names, tensors = inputs
        given = names_of(call, names)
        if given.outs:
            raise ValueError(out_refusal(call, given.outs))
        family_of(call).require_derivatives()
        autograd.save_for_gradients(ctx, autograd.recording_of(call, given.inputs, False), routes.run, tensors, output)
        ctx.needed = [tensor.requires_grad for tensor in tensors]

    def backward(ctx: Any, incoming: Sequence[Tensor | None]) -> tuple[Any, ...]:
        return None, None, autograd.gradients(ctx, ctx.needed, incoming)

    torch.library.register_autograd(CALL, backward, setup_context=setup_context, lib=LIBRARY)


def _when_functionalized(mode: Any, operator: Any, types: Any, arguments: Any, keywords: Any) -> Any:
    """Lets a write through if the compiler will find its buffers, and otherwise fills them in another way.

    Only here, on the way to a compiler or a decomposed program, is it known what a buffer is a view of.
    """
    if all(map(compiler_finds, arguments[3])):
        return mode.__torch_dispatch__(operator, types, arguments, keywords)
    call, names, tensors, (*others, last) = arguments
    with mode:
        # A pool of histories is too large to copy, so `update` takes its base and makes the view itself.
        if family_of(call).updates() and all(map(compiler_finds, others)) and (view := as_view_of_its_base(last)):
            result = UPDATE(call, names, tensors, [*others, view[0]], *view[1:])
            return None if operator is WRITES[0] else result
        # Inductor cannot copy E8M0 scales, and a call takes them as bytes too.
        outs = [out.view(torch.uint8) if out.dtype == torch.float8_e8m0fnu else out for out in arguments[3]]
        return as_kernel(operator, invoke_and_copy)(*arguments[:3], outs)


class _NeedsDispatcher(Exception):
    pass


def _decline(call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    raise _NeedsDispatcher


def _shortcut(operator: Any, dispatch: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `dispatch`, so that plain tensors bypass the dispatcher, which takes longer than the launch.

    This is the warm path of a compiled graph.
    """
    kernel = as_kernel(operator, lambda call, arrays, outs: routes.run(call, arrays, outs, _decline, _decline))

    def shortcut(*arguments: Any, **keywords: Any) -> Any:
        if not keywords and not (operator is CALL and OUT in arguments[1]):
            try:
                return kernel(*arguments)
            except _NeedsDispatcher:
                load_missed()
            # A stored or traced graph calls the operator itself, whatever is tracing that graph now.
            if operator is not CALL and need_copies(arguments[3]):
                return as_kernel(operator, invoke_and_copy)(*arguments)
        return dispatch(*arguments, **keywords)

    return shortcut


def _register(operator: Any) -> None:
    kernel = functools.partial(as_kernel, operator)
    torch.library.register_fake(operator, kernel(_fake), lib=LIBRARY)
    torch.library.register_vmap(operator, batching.vmap_rule(operator), lib=LIBRARY)
    backends = dict.fromkeys(map(str.upper, OWN_DEVICES), routes.direct)
    for backend, run in (*backends.items(), ("CompositeExplicitAutograd", whole.on_another_device)):
        checked = run if internals.HAS_AUTOGRAD_KERNELS else functools.partial(_refusing_derivatives, run)
        LIBRARY.impl(operator, kernel(checked), backend)
    if internals.HAS_AUTOGRAD_KERNELS:
        LIBRARY.impl(operator, kernel(_through_autograd), "Autograd")
    if operator is not CALL:
        LIBRARY.impl(operator, kernel(_with_negation_resolved), "Negative")
        if internals.SEES_FUNCTIONALIZATION:
            torch.library.register_torch_dispatch(
                operator, internals.FUNCTIONAL_MODE, _when_functionalized, lib=LIBRARY
            )
    internals.intercept(operator, functools.partial(_shortcut, operator))


SYMBOLIC_CONDITIONS[torch.SymBool] = _is_surely
for _operator in (CALL, *WRITES.values()):
    _register(_operator)
if not internals.HAS_AUTOGRAD_KERNELS:
    _register_public_autograd()
if all(internals.OLD_VMAP):
    LIBRARY.impl(CALL, as_kernel(CALL, batching.old_vmap), "Batched")
LIBRARY.impl(DUAL, as_kernel(DUAL, _with_tangents), "CompositeImplicitAutograd")
LIBRARY.impl(UPDATE, update_kernel, "CompositeExplicitAutograd")
torch.library.register_fake(UPDATE, update_kernel, lib=LIBRARY)
LIBRARY.impl(SNAPSHOT, torch.clone, "CompositeExplicitAutograd")
