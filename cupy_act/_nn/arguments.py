"""The checks of the layers' arguments, all made before any product. TorchDynamo traces them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.arrays import differ
from .._core.results import PARAMETER
from .._frameworks import constant
from .._frameworks.constants import is_dynamo
from .._frameworks.torch.routes import PLAIN_TYPES
from .._ops.op import Op

Tensors = dict[str, Tensor]

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_PROJECTIONS = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")
_WEIGHTS = (*_PROJECTIONS, *[f"{name}_bias" for name in _PROJECTIONS])
BIAS_OF = {"x": "bias", "up": "up_bias"}  # the op's names for its two inputs, and for the bias of each


def require_floats(layer: str, name: str, value: Any) -> None:
    if not isinstance(value, Tensor) or value.dtype not in FLOATS:
        came = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{layer}: {name} must be a tensor of float16, bfloat16, float32 or float64, got {came}")


def require_device(layer: str, name: str, tensor: Tensor, x: Tensor) -> None:
    if tensor.device != x.device:
        raise ValueError(f"{layer}: {name} must be on x's device, {x.device}, got {tensor.device}")


def require_shape(layer: str, name: str, tensor: Tensor, *allowed: tuple[Any, ...]) -> None:
    if not is_dynamo() and type(tensor) in PLAIN_TYPES and tensor.shape in allowed:
        return  # a shortcut for tensors whose sizes cannot be symbolic
    if all([differ(tuple(tensor.shape), shape) for shape in allowed]):
        shapes = " or ".join([str(shape) for shape in allowed])
        raise ValueError(f"{layer}: {name} must have shape {shapes}, got {tuple(tensor.shape)}")


def integers(layer: str, name: str, value: Any) -> Tensor:
    """A tensor of int32 or int64. A list or a NumPy array becomes one on the CPU."""
    if isinstance(value, list | tuple | np.ndarray):
        try:
            value = torch.tensor(value.copy() if isinstance(value, np.ndarray) else value, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"{layer}: {name} must hold integers: {error}") from error
    if not isinstance(value, Tensor):
        raise TypeError(f"{layer}: {name} must be a tensor or a list, got {type(value).__name__}")
    if value.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{layer}: {name} must be int32 or int64, got {value.dtype}")
    return value


def working_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a matrix product would take it: autocast's where that is on, and otherwise its own."""
    kind = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else None
    if kind and tensor.dtype != torch.float64 and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return tensor.dtype


def local_experts(layer: str, name: str, tensor: Any) -> Tensor:
    """This rank's shard of a DTensor, which must be split by expert. Any other tensor comes back as it is."""
    if not hasattr(tensor, "placements"):
        return tensor
    if not all([getattr(placement, "dim", None) == 0 for placement in tensor.placements]):
        raise ValueError(f"{layer}: {name} must be split by expert, as Shard(0), got {tensor.placements}")
    return tensor.to_local()


def prefixed(parameters: Tensors) -> Tensors:
    """An op's parameters under the names that they have in a call, which no other array can have."""
    return {PARAMETER + name: tensor for name, tensor in parameters.items()}


def require_fusable(layer: str, op: Op) -> None:
    if op.with_options(out_dtype=None, padding="zero") != op:
        raise ValueError(f"{layer}: activation must not set out_dtype or padding, got {op!r}")


def _first_projections(layer: str, /, op_text: str, given: tuple[str, ...]) -> tuple[str, ...]:
    """The names of the projections before the activation. Raises unless the `given` weights make a whole layer."""
    op = Op(op_text)
    require_fusable(layer, op)
    if unknown := [name for name in given if name not in _WEIGHTS]:
        raise TypeError(
            f"{layer}: {unknown[0]} is no argument; the weights are {', '.join(_PROJECTIONS)}, and their _bias"
        )
    choices = [("gate_up_proj",), ("gate_proj", "up_proj")] if op.is_gated else [("up_proj",)]
    for first in choices:
        if {name.removesuffix("_bias") for name in given} == {*first, "down_proj"} <= set(given):
            return first
    needed = ", or ".join(" and ".join(first) for first in choices)
    raise TypeError(f"{layer}: {op.name} needs down_proj and {needed}; got {', '.join(given) or 'no weight'}")


def checked_weights(
    layer: str,
    x: Tensor,
    op: Op,
    parameters: Mapping[str, Tensor],
    weights: Mapping[str, Any],
    *,
    has_experts: bool,
    casts: bool = True,
) -> tuple[tuple[str, ...], Tensors]:
    """Checks x and the weights. Gives the names of the projections before the activation, and the weights but for None.

    Sharded experts come back as this rank's shard. With `casts`, each matrix is cast as autocast would cast it.
    """
    require_floats(layer, "x", x)
    given = {name: value for name, value in weights.items() if value is not None}
    first = constant(_first_projections, layer, {"op_text": op._text, "given": tuple(given)})
    for name, value in given.items():
        require_floats(layer, name, value)
        require_device(layer, name, value, x)
    for name, value in parameters.items():
        require_device(layer, f"activation.{name}", value, x)
    if has_experts:
        if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call,unused-ignore]
            raise RuntimeError(f"{layer}: torch.jit.trace is not supported; use torch.export")
        given = {name: local_experts(layer, name, value) for name, value in given.items()}

    if given["down_proj"].dim() != 2 + has_experts or 0 in given["down_proj"].shape:
        sizes = "(experts, hidden, intermediate)" if has_experts else "(hidden, intermediate)"
        raise ValueError(f"{layer}: down_proj must have shape {sizes}, none 0, got {tuple(given['down_proj'].shape)}")
    *experts, hidden, intermediate = given["down_proj"].shape
    width, dtype = intermediate * (2 if first == ("gate_up_proj",) else 1), working_dtype(x)
    for name in (*first, "down_proj"):
        shape = (*experts, hidden, intermediate) if name == "down_proj" else (*experts, width, hidden)
        require_shape(layer, name, given[name], shape)
        if f"{name}_bias" in given:
            require_shape(layer, f"{name}_bias", given[f"{name}_bias"], shape[:-1])
        if given[name].dtype != dtype:
            if working_dtype(given[name]) != dtype:
                raise TypeError(f"{layer}: x must have {name}'s dtype, {given[name].dtype}, got {x.dtype}")
            given[name] = given[name].to(dtype) if casts else given[name]
    return first, given
