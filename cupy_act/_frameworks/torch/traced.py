"""Calls the registered operator. TorchDynamo traces this, and runs the marked functions once, while it does."""

import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from ..._core.dtypes import name_of
from ..._core.family import family_of
from ..registry import Arrays
from .autograd import route_of
from .operator import OUT

F = TypeVar("F")


def _at_trace_time(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without its import of Dynamo, which takes a second."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def register_sharding() -> None:
    if "torch.distributed.tensor" in sys.modules:
        importlib.import_module(f"{__package__}.sharding")


@_at_trace_time
def _build(build: Callable[..., Any], text: str, keys: tuple[str, ...], *values: Any) -> Any:
    return build(text, **dict(zip(keys, values, strict=True)))


def _fixed(key: str, value: Any) -> Any:
    """Dynamo makes a number symbolic once it has seen it change. An option must be guarded on its value."""
    if isinstance(value, (np.ndarray, np.generic)):
        # Dynamo holds it as a tensor. Without fullgraph, this error makes it run the call outside the graph.
        raise TypeError(f"cupy_act: under torch.compile, {key} must be a Python number; convert it with .item()")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return value
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(value)


def constant(build: Callable[..., Any], text: str, options: Mapping[str, Any]) -> Any:
    return _build(build, text, tuple(options), *[_fixed(key, value) for key, value in options.items()])


@_at_trace_time
def out_needs_gradient(call: str, outs: tuple[str, ...]) -> str:
    family = family_of(call)
    keyword = family.out_keyword(outs)
    return f"{family.name}: {keyword} cannot be used where a gradient is needed; drop it, or use torch.no_grad()"


@_at_trace_time
def _route(call: str, names: tuple[str, ...], for_training: bool) -> tuple[str, ...]:
    register_sharding()
    route = route_of(call, names, for_training)
    return route.call, *route.results


@_at_trace_time
def _slot(call: str, name: str) -> str:
    family = family_of(call)
    return "counts" if name in family.counts else "integers" if name in family.integer_inputs else "floats"


@_at_trace_time
def _needs_tensor(call: str, name: str) -> str:
    return f"{family_of(call).name}: {name} must be a dense tensor here"


@_at_trace_time
def _takes_integers(call: str, name: str, dtype: torch.dtype) -> bool:
    return family_of(call).takes_integers(name, name_of(dtype))


def _holds_gradient(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return any([_holds_gradient(item) for item in value])
    return isinstance(value, torch.Tensor) and value.requires_grad


def _converted(call: str, name: str, value: Any, device: torch.device) -> torch.Tensor:
    """A list, a number or a NumPy array, with the dtype that an eager call gives it."""
    if _holds_gradient(value):  # as_tensor would drop it
        raise TypeError(_needs_tensor(call, name) + ", not a list of tensors that need a gradient; use torch.stack")
    slot = _slot(call, name)
    is_python = isinstance(value, list | tuple | float | int)
    dtype = torch.float64 if slot == "floats" and is_python else None
    convert = torch.tensor if slot == "counts" and is_python else torch.as_tensor  # which guards on every value
    try:
        tensor = convert(value, dtype=dtype, device="cpu" if slot == "counts" else device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{_needs_tensor(call, name)}: {error}") from error
    if not is_python and torch.is_grad_enabled():
        tensor = tensor.clone()  # autograd may save it, and would not notice its owner reusing the memory
    is_integer = not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)
    return tensor.double() if is_integer and not _takes_integers(call, name, tensor.dtype) else tensor


def _as_tensor(call: str, name: str, value: Any, x: Any) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        if name == "x" or value is None or isinstance(value, str):
            raise TypeError(_needs_tensor(call, name))
        value = _converted(call, name, value, x.device)
    # Dynamo takes no sparse tensor itself, and bans `layout` inside an autograd function's backward.
    if value.is_nested or (not torch.compiler.is_dynamo_compiling() and value.layout != torch.strided):
        raise TypeError(_needs_tensor(call, name))
    return value


def run(call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    tensors = [_as_tensor(call, name, value, arrays["x"]) for name, value in arrays.items()]
    for out in outs.values():
        if not isinstance(out, torch.Tensor):
            raise TypeError(_needs_tensor(call, "out"))
        tensors.append(out)
    needs_gradient = torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors])
    if needs_gradient and outs:
        raise ValueError(out_needs_gradient(call, tuple(outs)))
    route = _route(call, tuple(arrays), needs_gradient)
    names = ",".join(list(arrays) + [OUT + name for name in outs])
    results = dict(zip(route[1:], torch.ops.cupy_act.call.default(route[0], names, tensors), strict=True))
    for name, out in outs.items():
        results[name] = out.copy_(results[name])
    return results


register_sharding()
