"""The arguments with which a `forward` is read: those of a real call, or guessed ones while `patch` runs."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .nodes import Node
from .source import Source, Unreadable, is_plain
from .trace import Value
from .watching import Watcher

_ANY_WIDTH = 5040  # for a norm without a weight; it has many divisors, in case there are groups


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Example(NamedTuple):
    """Describes a tensor of a guessed call, so that none need be allocated."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_nested: bool = False


def likely_calls(module: Module) -> list[Call]:
    """Guesses to try in turn: tensors of rank 3, then of rank 2, one for each required argument.

    If the next argument defaults to None, as a norm's optional gate does, each rank is first tried with that one too.
    """
    weight = next((each for each in module.parameters() if each.is_floating_point() and each.dim()), None)
    dtype = torch.float32 if weight is None or weight.itemsize < 2 else weight.dtype
    width = getattr(module, "normalized_shape", (_ANY_WIDTH,))[-1] if weight is None else weight.shape[-1]
    slots = list(inspect.signature(type(module).forward).parameters.values())[1:]
    slots = [slot for slot in slots if slot.kind in (slot.POSITIONAL_ONLY, slot.POSITIONAL_OR_KEYWORD)]
    required = max(1, sum(slot.default is slot.empty for slot in slots))
    counts = [required + 1, required] if required < len(slots) and slots[required].default is None else [required]
    return [Call((Example((2,) * axes + (width,), dtype),) * count, {}) for axes in (2, 1) for count in counts]


class Traced(NamedTuple):
    watcher: Watcher
    inputs: list[Node]
    result: Any


def traced(source: Source, module: Module, call: Call, *, fixes_width: bool) -> Traced:
    """Runs the `forward` on stand-ins for the call's tensors, with guards on their ranks and dtypes.

    With `fixes_width`, the guards also demand this call's last size, and that all the tensors have one shape.
    """
    watcher, inputs, shapes = Watcher(source), list[Node](), list[Any]()
    source.require(f"len(args) == {len(call.args)} and len(kwargs) == {len(call.kwargs)}")

    def stand_in(real: Any, path: str) -> Any:
        if is_plain(real):
            return source.require_equal(path, real)
        name = source.fetch(path)
        if type(real) not in (Tensor, Example):
            source.require_same(f"type({name})", type(real))
            raise Unreadable(f"it is called with a {type(real).__name__}")
        source.require(f"type({name}) is {source.constant(Tensor)} and {name}.dtype is {source.constant(real.dtype)}")
        if source.require_equal(f"{name}.is_nested", real.is_nested):
            raise Unreadable("it is called with a nested tensor")
        source.require(f"{name}.ndim == {len(real.shape)}")
        value: Value = watcher.trace.leaf("input", name, (None,) * len(real.shape), real.dtype)
        if fixes_width and inputs:
            if not source.require_equal(f"({name}.shape == {inputs[0].variable}.shape)", real.shape == shapes[0]):
                raise Unreadable("its arguments differ in shape")
            value._node.shape = inputs[0].shape
        elif fixes_width and real.shape:
            source.require(f"{name}.shape[-1] == {real.shape[-1]}")
            value._node.shape = (*(size._node for size in value.shape[:-1]), real.shape[-1])
        inputs.append(value._node)
        shapes.append(real.shape)
        return value

    args = [stand_in(each, f"args[{index}]") for index, each in enumerate(call.args)]
    kwargs = {name: stand_in(each, f"kwargs[{name!r}]") for name, each in call.kwargs.items()}
    return Traced(watcher, inputs, watcher.run(type(module).forward, watcher.watch(module, "m"), *args, **kwargs))
