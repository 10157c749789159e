"""DTensor: each rank runs the operator on its shards, split as the family's axes allow."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ..._core.arrays import dense_strides
from ..._core.family import Axes, Labels
from .adapter import ADAPTER, spec_of
from .operator import LIBRARY, OPERATOR, OUT, checked

Cut = tuple[str, Any] | None  # the label that one axis of the mesh splits, and a placement that does so


def _is_shard(placement: Any) -> bool:
    return isinstance(placement, Shard) or hasattr(placement, "split_factor")


def _cut(mesh_axis: int, tensors: dict[str, DTensor], axes: Axes) -> Cut:
    """The first array that is split along a label that may be split decides, so x does if it can."""
    for name, tensor in tensors.items():
        placement: Any = tensor.placements[mesh_axis]
        label = axes.labels[name][placement.dim] if _is_shard(placement) else None
        if label is not None and label not in axes.whole:
            return label, placement
    return None


def _placements(cuts: list[Cut], labels: Labels, if_lacking: Placement) -> list[Placement]:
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


@torch.no_grad()
def _run_on_shards(_type: Any, _operator: Any, _types: Any, args: Any, _kwargs: Any) -> list[torch.Tensor]:
    call, names, given = args
    family, inputs, results = checked(call, names, [spec_of(tensor) for tensor in given])
    axes, mesh = family.axes(inputs), next(t.device_mesh for t in given if isinstance(t, DTensor))
    tensors = {}
    for key, tensor in zip(names.split(","), given, strict=True):
        name = key.removeprefix(OUT)
        if not isinstance(tensor, DTensor):
            if tensor.requires_grad or key in ("x", OUT + name):
                raise TypeError(f"{family.name}: {name} must be a DTensor, as other arrays of this call are")
            tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)
        if tensor.device_mesh != mesh:
            raise ValueError(f"{family.name}: {name} must be on x's mesh, {mesh}, got {tensor.device_mesh}")
        tensors[name] = _reshaped(tensor, axes.shapes.get(name, tensor.shape))

    cuts = [_cut(axis, tensors, axes) for axis in range(mesh.ndim)]
    shards = [
        t.redistribute(mesh, _placements(cuts, axes.labels[n], Replicate())).to_local() for n, t in tensors.items()
    ]
    placements = {name: _placements(cuts, axes.labels[name], Partial()) for name in results}
    summed = tuple(name for name in results if Partial() in placements[name])
    if family.keep_padding and not tensors.keys().isdisjoint(summed):
        raise ValueError(f'{family.name}: padding="keep" cannot be used for a result that is summed across shards')
    local_names = [key for key in names.split(",") if key.removeprefix(OUT) not in summed]
    shards = [shard for name, shard in zip(tensors, shards, strict=True) if name not in summed]

    finished: list[torch.Tensor] = []
    values = OPERATOR(family.replace(unrounded=summed).text, ",".join(local_names), shards)
    for (name, spec), local in zip(results.items(), values, strict=True):
        shape = axes.shapes.get(name, spec.shape)
        strides = spec.strides or dense_strides(shape)
        result: Any = DTensor.from_local(local, mesh, placements[name], shape=torch.Size(shape), stride=strides)
        if result.dtype != (dtype := ADAPTER.native_dtype(spec.dtype)):  # add up first, so that it is rounded once
            result = result.redistribute(mesh, _placements(cuts, axes.labels[name], Replicate())).to(dtype)
        finished.append(_reshaped(result, spec.shape))
    return finished


torch.library.register_torch_dispatch(OPERATOR, DTensor, _run_on_shards, lib=LIBRARY)
