"""The route through the operators, for whatever records or transforms them. TorchDynamo traces this."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..._core.arrays import CPU
from ..._core.dtypes import name_of
from ..._core.family import family_of
from ..constants import constant, is_dynamo
from ..foreign import on_host
from ..host_values import in_plain_bytes
from ..imports import load_missed
from ..registry import Arrays
from . import internals, whole
from .adapter import ADAPTER, has_memory
from .autograd import CupyActTransformable, differentiate, has_tangent, needs_gradient, training_call
from .operators import SNAPSHOT, invoke, invoke_dual


def _slot(call: str, /, name: str) -> str:
    """What the input with this name takes: "counts", "integers" or "floats"."""
    family = family_of(call)
    return "counts" if name in family.counts else "integers" if name in family.integer_inputs else "floats"


def _tensor_refusal(call: str, /, name: str, is_out: bool = False) -> str:
    """The message for an argument that cannot be used under a tracer."""
    family = family_of(call)
    return f"{family.name}: {family.out_label(name) if is_out else name} must be a dense tensor here"


def _takes_integers(call: str, /, name: str, dtype: torch.dtype) -> bool:
    return family_of(call).takes_integers(name, name_of(dtype))


def _holds_gradient(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return any([_holds_gradient(item) for item in value])
    return isinstance(value, Tensor) and value.requires_grad


def _from_python(call: str, name: str, value: Any, slot: str) -> Tensor:
    """A number or a list as a tensor on the CPU. Its items may be symbolic."""
    refusal = constant(_tensor_refusal, call, {"name": name})
    if _holds_gradient(value):  # as_tensor would drop it
        raise TypeError(refusal + ", not a list of tensors that need a gradient; use torch.stack")
    convert = torch.tensor if slot == "counts" else torch.as_tensor  # `as_tensor` would guard on every count
    try:
        tensor = convert(value, dtype=torch.float64 if slot == "floats" else None, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{refusal}: {error}") from error
    if slot == "floats":
        return tensor
    return tensor.long() if not tensor.numel() else tensor.double() if tensor.is_floating_point() else tensor


def _from_numpy(call: str, name: str, value: Any) -> Tensor:
    if not is_dynamo():
        values = on_host(family_of(call), name, value)
        assert values is not None
        return ADAPTER.upload(in_plain_bytes(values).copy(), CPU)
    tensor = torch.as_tensor(value)
    if torch.is_grad_enabled():
        tensor = SNAPSHOT(tensor)  # autograd may save it, and would not notice its owner reusing the memory
    is_integer = not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)
    if is_integer and not constant(_takes_integers, call, {"name": name, "dtype": tensor.dtype}):
        return tensor.double()
    return tensor


def as_tensor(call: str, name: str, value: Any, x: Any) -> Tensor:
    """An input as a dense tensor.

    A list, a number or a NumPy array gets the dtype that it has in an eager call, and goes to x's device. Counts stay
    on the host.
    """
    if not isinstance(value, Tensor):
        if name == "x" or value is None or isinstance(value, str):
            raise TypeError(constant(_tensor_refusal, call, {"name": name}))
        slot = constant(_slot, call, {"name": name})
        is_python = isinstance(value, list | tuple | float | int | torch.SymInt | torch.SymFloat)
        value = _from_python(call, name, value, slot) if is_python else _from_numpy(call, name, value)
        if value.dtype == torch.float64 and x.is_mps:  # which has no such dtype
            value = value.float()
        return value if slot == "counts" else value.to(x.device)
    # Dynamo takes no sparse tensor itself, and bans `layout` inside an autograd function's backward.
    if value.is_nested or (not is_dynamo() and value.layout != torch.strided):
        raise TypeError(constant(_tensor_refusal, call, {"name": name}))
    return value


def _may_be_transformed(arrays: Arrays) -> bool:
    """Whether torch.func or forward mode may be at work on these tensors, as far as the public API tells."""
    if internals.is_in_functionalize():  # which takes no autograd function
        return False
    return not all(has_memory(t) and forward_ad.unpack_dual(t).tangent is None for t in arrays.values())


def _is_exporting_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()  # importing it is slow


def run(call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    if not is_dynamo():
        load_missed()
    arrays = {name: as_tensor(call, name, value, arrays["x"]) for name, value in arrays.items()}
    for name, out in outs.items():
        if not isinstance(out, Tensor):
            raise TypeError(constant(_tensor_refusal, call, {"name": name, "is_out": True}))
    for_training = needs_gradient(call, arrays, outs)
    # A compiled graph enters forward mode without telling Python, so `call` would not look for tangents.
    if is_dynamo() and internals.is_in_forward_mode() and (not outs or has_tangent(call, arrays, outs)):
        return invoke_dual(call, arrays)
    if not is_dynamo() and not outs and _is_exporting_onnx():
        return whole.results_of(call, arrays, outs)
    if internals.HAS_AUTOGRAD_KERNELS or outs or is_dynamo() or not _may_be_transformed(arrays):
        return invoke(constant(training_call, call, {}) if for_training else call, arrays, outs)
    if has_tangent(call, arrays, outs):
        return whole.differentiable(call, arrays)
    # The autograd kernel that `register_autograd` writes knows neither torch.func nor forward mode.
    return differentiate(call, arrays, invoke, run, for_training=for_training, apply=CupyActTransformable.apply)
