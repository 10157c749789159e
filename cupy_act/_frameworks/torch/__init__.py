"""PyTorch tensors, as plain arrays."""

import torch

from ..._core.family import family_of
from ..foreign import run_mixed
from ..registry import Arrays
from .adapter import ADAPTER, device_number


def lend(tensor: torch.Tensor, what: str) -> torch.Tensor:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise TypeError(f"{what} needs a gradient, which would be dropped; detach it")
    return tensor.detach().resolve_neg()


def mark_written(tensor: torch.Tensor) -> None:
    torch.autograd.graph.increment_version(tensor)


def _execute(call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    op = family_of(call).name
    results = ADAPTER.execute(call, {name: lend(tensor, f"{op}: {name}") for name, tensor in arrays.items()}, outs)
    for out in outs.values():
        mark_written(out)
    return results


def run(call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    return run_mixed(ADAPTER, device_number, _execute, call, arrays, outs)
