"""Plain tensors, with no gradient to record."""

from typing import Any

import torch

from ..._core.arrays import VECTOR_BYTES
from ..._core.plan import WORKSPACE
from ..registry import Arrays
from .adapter import ADAPTER, raw_stream

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_is_grad_enabled = torch.is_grad_enabled
_ready = ADAPTER.programs.ready


def _public_empty(shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


# What Inductor's generated code allocates with: the same allocator, on the current device, in a third of the time.
_empty = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", _public_empty)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor is just the memory at its pointer."""
    if type(tensor) not in _PLAIN_TYPES or not (tensor.is_cuda or tensor.is_cpu) or tensor.is_neg() or tensor.is_nested:
        return False
    try:
        return bool(tensor.data_ptr()) or not tensor.numel()
    except RuntimeError:  # sparse, or wrapped by torch.func
        return False


def launch(call: str, arrays: Arrays) -> Arrays | None:
    """The warm call: `ADAPTER.execute` with everything inlined. None for anything but plain tensors on a GPU."""
    key: list[Any] = [call, len(arrays)]
    addresses = []
    for name, tensor in arrays.items():
        if type(tensor) not in _PLAIN_TYPES or (tensor.requires_grad and _is_grad_enabled()):
            return None
        try:
            address, shape = tensor.data_ptr(), tensor.shape
        except RuntimeError:
            return None
        if not (address and tensor.is_cuda) or tensor.is_neg():
            return None
        addresses.append(address)
        number = tensor.get_device()
        key.append((name, shape, tensor.stride(), tensor.dtype, number, address % VECTOR_BYTES))
    program, allocations = _ready.get(whole_key := tuple(key)) or ADAPTER.programs.prepare(whole_key)
    device = program.device
    if device.current_context() != device.context:
        return None
    results = {}
    for name, shape, strides, dtype in allocations:
        results[name] = tensor = _empty(shape, strides, dtype)
        addresses.append(tensor.data_ptr())
    program.launch(addresses, raw_stream(number))
    if name == WORKSPACE:
        del results[name]
    return results


def mark_written(tensor: torch.Tensor) -> None:
    """So that autograd notices if it had saved the tensor."""
    torch.autograd.graph.increment_version(tensor)


def execute(call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    if not outs and (results := launch(call, arrays)) is not None:
        return results
    results = ADAPTER.execute(call, arrays, outs)
    for out in outs.values():
        mark_written(out)
    return results
