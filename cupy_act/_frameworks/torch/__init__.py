"""The PyTorch bridge. A call takes the cheapest of three routes that is right for it:

plain tensors                                   launched directly
plain tensors that need a gradient              the same, inside an autograd function
compiling, subclasses, modes and torch.func     the registered operator
"""

import torch
from torch import _C
from torch.autograd import forward_ad

from ..foreign import run_mixed
from ..registry import Arrays
from . import operator, pytrees, traced
from .adapter import ADAPTER, device_number
from .autograd import differentiate, route_of
from .direct import execute, is_plain, launch, mark_written

__all__ = ["ADAPTER", "lend", "mark_written", "operator", "pytrees", "run"]

_PRE_DISPATCH = _C.DispatchKey.PreDispatch  # type: ignore[attr-defined,unused-ignore]
_dispatch_modes, _has_function_mode = _C._len_torch_dispatch_stack, _C._is_torch_function_mode_enabled
_in_torch_func, _is_jit_tracing = _C._are_functorch_transforms_active, _C._is_tracing


def _is_watched() -> bool:
    """Whether something is recording or transforming operators, and would miss a direct launch."""
    return (
        _dispatch_modes() > 0
        or _in_torch_func()
        or forward_ad._current_level >= 0
        or _is_jit_tracing()
        or (_has_function_mode() and _C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH))
    )


def run(call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    if not outs and not _is_watched() and (results := launch(call, arrays)) is not None:
        return results
    if all(isinstance(a, torch.Tensor) and a.is_cuda for a in (*arrays.values(), *outs.values())):
        return _run_tensors(call, arrays, outs)
    tensors = [a for a in arrays.values() if isinstance(a, torch.Tensor)]
    if all(map(is_plain, tensors)):
        are_saved = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        return run_mixed(ADAPTER, device_number, _run_tensors, call, arrays, outs, are_saved=are_saved)
    return traced.run(call, arrays, outs)


def _run_tensors(call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    tensors = *arrays.values(), *outs.values()
    if _is_watched() or not all(map(is_plain, tensors)):
        return traced.run(call, arrays, outs)
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        return execute(call, arrays, outs)
    if outs:
        raise ValueError(traced.out_needs_gradient(call, tuple(outs)))
    return differentiate(route_of(call, tuple(arrays), True), execute, tensors)


def lend(tensor: torch.Tensor, what: str) -> torch.Tensor:
    """For a call whose x belongs to another framework."""
    if tensor.requires_grad and torch.is_grad_enabled():
        raise TypeError(f"{what} needs a gradient, which would be dropped because x is no tensor; detach it")
    return tensor.detach().resolve_neg()
