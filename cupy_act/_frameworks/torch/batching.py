"""A call under vmap: a single kernel where the batch can become a leading axis, else a loop."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch

from ..._core.arrays import Spec, memory_order
from ..._core.family import family_of
from ..registry import Arrays
from .adapter import new_like, spec_of
from .internals import OLD_VMAP
from .operators import CALL, OUT, as_kernel, invoke, names_of


def _run_batch(size: int, mapped: Collection[str], call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    """Runs the call on `size` examples. The tensors that `mapped` names, and all results, have the batch first."""
    family = family_of(call)
    for name in outs:
        if OUT + name not in mapped:
            raise ValueError(f"{family.name}: under vmap, {family.out_label(name)} must be batched too")

    def example(tensor: torch.Tensor, is_mapped: bool) -> Spec:
        return Spec(tuple(tensor.shape[is_mapped:]), spec_of(tensor).dtype)

    inputs = {name: example(tensor, name in mapped) for name, tensor in arrays.items()}
    results = family.results(inputs, {name: example(out, True) for name, out in outs.items()})
    axes = family.axes(inputs)
    if {*mapped, *results} <= axes.batched:
        stacked = dict(arrays)
        for name in axes.batched.intersection(arrays):
            shape = axes.shapes.get(name, inputs[name].shape)
            stacked[name] = arrays[name].reshape(size if name in mapped else 1, *shape).expand(size, *shape)
        values = invoke(call, stacked, {})
        return {name: values[name].reshape(size, *spec.shape) for name, spec in results.items()}
    if not size:
        return {name: new_like(arrays["x"], Spec((0, *spec.shape), spec.dtype)) for name, spec in results.items()}
    if outs:  # one example's buffer may be another's input
        arrays = {name: tensor.clone() for name, tensor in arrays.items()}
    each = [
        invoke(call, {n: t[i] if n in mapped else t for n, t in arrays.items()}, {n: t[i] for n, t in outs.items()})
        for i in range(size)
    ]
    return {name: outs[name] if name in outs else _stack([one[name] for one in each]) for name in results}


def _stack(examples: list[torch.Tensor]) -> torch.Tensor:
    """`torch.stack`, but each example keeps the order of its axes in memory."""
    order = memory_order(tuple(examples[0].shape), examples[0].stride())
    stacked = torch.stack([example.permute(order) for example in examples])
    return stacked.permute([0, *(1 + order.index(axis) for axis in range(len(order)))])


def vmap_rule(operator: Any) -> Callable[..., Any]:
    def rule(info: Any, in_dims: Any, call: str, names: str, *lists: list[torch.Tensor]) -> Any:
        all_dims = [dim for dims in in_dims[2:] for dim in dims]
        mapped = {name for name, dim in zip(names.split(","), all_dims, strict=True) if dim is not None}
        moved = [
            [tensor if dim is None else tensor.movedim(dim, 0) for tensor, dim in zip(tensors, dims, strict=True)]
            for tensors, dims in zip(lists, in_dims[2:], strict=True)
        ]
        values = as_kernel(operator, functools.partial(_run_batch, info.batch_size, mapped))(call, names, *moved)
        given = names_of(call, names)
        used = len(given.results if operator is CALL else given.new)  # the others are empty, and have no batch
        if not isinstance(values, list | tuple):
            return values, None if values is None else 0
        return values, type(values)([0 if i < used else None for i in range(len(values))])

    return rule


def old_vmap(call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    """The rule for the older vmap: see `internals.OldVmap`."""
    is_batched, remove_axis, add_axis = OLD_VMAP
    mapped = [name for name, tensor in arrays.items() if is_batched(tensor)]
    arrays = arrays | {name: remove_axis(arrays[name], 1, 1, 0) for name in mapped}
    if any(map(is_batched, arrays.values())):
        raise TypeError(f"{family_of(call).name}: nested batches of gradients need torch.func.vmap")
    results = _run_batch(len(arrays[mapped[0]]), mapped, call, arrays, outs)
    return {name: add_axis(result, 0, 1) for name, result in results.items()}
