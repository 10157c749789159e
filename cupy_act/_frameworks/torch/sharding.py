"""DTensor: each rank runs the call on its shards, split as the family's axes allow."""

import functools
from typing import Any, cast

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ..._core.arrays import dense_strides
from ..._core.family import Axes, Labels, family_of
from ..registry import Arrays, Runner
from .adapter import ADAPTER, result_specs, specs_of
from .operators import CALL, LIBRARY, WRITES, as_kernel, invoke

Cut = tuple[str, Any] | None  # the label that one axis of the mesh splits, and a placement that does so


def _is_shard(placement: Any) -> bool:
    return isinstance(placement, Shard) or hasattr(placement, "split_factor")


def _cut(mesh_axis: int, tensors: dict[str, DTensor], axes: Axes) -> Cut:
    """How one axis of the mesh splits the call.

    The first array that is sharded along a label that may be split decides, so x does if it can.
    """
    for name, tensor in tensors.items():
        placement: Any = tensor.placements[mesh_axis]
        label = axes.labels[name][placement.dim] if _is_shard(placement) else None
        if label is not None and label not in axes.whole:
            return label, placement
    return None


def _placements(cuts: list[Cut], labels: Labels, if_lacking: Placement) -> list[Placement]:
    """The placements of an array with these labels. It gets `if_lacking` where a label that it lacks is split."""
    placements: list[Placement] = []
    for cut in cuts:
        if cut is None or cut[0] not in labels:
            placements.append(Replicate() if cut is None else if_lacking)
        elif hasattr(cut[1], "split_factor"):
            placements.append(type(cut[1])(labels.index(cut[0]), split_factor=cut[1].split_factor))
        else:
            placements.append(Shard(labels.index(cut[0])))
    return placements


def _reshaped(tensor: Any, shape: Any) -> Any:
    return tensor if tuple(tensor.shape) == tuple(shape) else tensor.reshape(shape)


def _on_mesh(what: str, tensor: torch.Tensor, mesh: Any, *, may_be_plain: bool) -> DTensor:
    if not isinstance(tensor, DTensor):
        if tensor.requires_grad or not may_be_plain:
            raise TypeError(f"{what} must be a DTensor, as other arrays of this call are")
        return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)
    if tensor.device_mesh != mesh:
        raise ValueError(f"{what} must be on x's mesh, {mesh}, got {tensor.device_mesh}")
    # Below autograd, torch 2.11 would call `detach_` on a tensor that needs a gradient, which DTensor does not support.
    return tensor if torch.is_grad_enabled() else cast(DTensor, tensor.detach())


def on_shards(run: Runner, call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    """Redistributes the DTensors, calls `run` on this rank's shards, and makes DTensors of the results.

    Autograd can follow this, if it can follow `run`.
    """
    family = family_of(call)
    results, axes = result_specs(family, arrays, outs), family.axes(specs_of(arrays))
    mesh = next(t.device_mesh for t in (*arrays.values(), *outs.values()) if isinstance(t, DTensor))
    tensors = {}
    for name, tensor in (arrays | outs).items():
        what = f"{family.name}: {family.out_label(name) if name in outs else name}"
        tensor = _on_mesh(what, tensor, mesh, may_be_plain=name != "x" and name not in outs)
        tensors[name] = _reshaped(tensor, axes.shapes.get(name, tensor.shape))

    cuts = [_cut(axis, tensors, axes) for axis in range(mesh.ndim)]
    whole = {name: _placements(cuts, axes.labels[name], Replicate()) for name in (*arrays, *results)}
    partial = {name: _placements(cuts, axes.labels[name], Partial()) for name in whole}
    summed = tuple(name for name in results if partial[name] != whole[name])
    if family.keep_padding and not outs.keys().isdisjoint(summed):
        raise ValueError(f'{family.name}: padding="keep" cannot be used for a result that is summed across shards')

    shards = {
        name: tensor.redistribute(mesh, whole[name]).to_local(grad_placements=partial[name])
        for name, tensor in tensors.items()
        if name not in summed
    }
    local_outs = {name: shards.pop(name) for name in outs if name not in summed}
    # A buffer that is placed rightly already is written in place. Its shard comes from the caller's own DTensor:
    # the compiler would not know what a detached one is a view of, and would copy it.
    own = {n for n in local_outs if outs[n].shape == tensors[n].shape and list(outs[n].placements) == whole[n]}
    local_outs |= {name: outs[name].to_local() for name in own}
    values = run(family.replace(unrounded=summed).text, shards, local_outs)

    finished = dict(outs)
    for name, spec in results.items():
        if name in own:
            continue
        shape = axes.shapes.get(name, spec.shape)
        strides = spec.strides or dense_strides(shape)
        result: Any = DTensor.from_local(values[name], mesh, partial[name], shape=torch.Size(shape), stride=strides)
        dtype = outs[name].dtype if name in outs else ADAPTER.native_dtype(spec.dtype)
        if result.dtype != dtype:  # add up first, so that it is rounded once
            result = result.redistribute(mesh, whole[name]).to(dtype)
        result = _reshaped(result, spec.shape)
        finished[name] = outs[name].copy_(result) if name in outs else result
    return finished


def _register(operator: Any) -> None:
    def rule(_type: Any, _operator: Any, _types: Any, arguments: Any, _keywords: Any) -> Any:
        with torch.no_grad():
            return as_kernel(operator, functools.partial(on_shards, invoke))(*arguments)

    torch.library.register_torch_dispatch(operator, DTensor, rule, lib=LIBRARY)


for _operator in (CALL, *WRITES.values()):
    _register(_operator)
