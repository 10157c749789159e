"""Runs a call on each device's shards, as far as the family's axes allow. The rest is gathered."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.sharding import NamedSharding

from ..._core.arrays import Shape
from ..._core.family import Family
from ..registry import Arrays
from .custom_call import call_locally, results_of, specs_of, varying_axes


class Split:
    """The mesh axes that each label is split over. The first input to shard a label decides."""

    def __init__(self, family: Family, arrays: Mapping[str, Any], shardings: Mapping[str, Any], mesh: Any) -> None:
        inputs = specs_of(arrays)
        self._family, self._mesh, self._results = family, mesh, results_of(family, inputs)
        axes = family.axes(inputs)
        self._labels = axes.labels
        self._over: dict[str | None, tuple[Any, ...]] = {}
        for name, (shape, _, _) in inputs.items():
            if axes.shapes.get(name, shape) != shape:
                continue
            for label, size, entry in zip(axes.labels[name], shape, getattr(shardings[name], "spec", ()), strict=False):
                over = entry if isinstance(entry, tuple) else () if entry is None else (entry,)
                is_free = label is not None and label not in axes.whole and label not in self._over
                is_unused = not any(axis in taken for taken in self._over.values() for axis in over)
                # XLA pads uneven shards, and the padding would reach the sums.
                if over and is_free and is_unused and size % math.prod(mesh.shape[axis] for axis in over) == 0:
                    self._over[label] = over

    def spec(self, name: str) -> jax.P:
        return jax.P(*(self._over.get(label) for label in self._labels[name]))

    def sharding(self, name: str) -> NamedSharding:
        return NamedSharding(self._mesh, self.spec(name))

    def result_shardings(self) -> dict[str, NamedSharding]:
        return {name: self.sharding(name) for name in self._results}

    def call_on_shards(self, arrays: Arrays) -> Arrays:
        sums = {
            name: tuple(axis for label, over in self._over.items() if label not in self._labels[name] for axis in over)
            for name in self._results
        }
        results = call_locally(with_unrounded(self._family, sums), arrays)
        return {name: summed(results[name], sums[name], spec.dtype) for name, spec in self._results.items()}


def with_unrounded(family: Family, sums: Mapping[str, tuple[Any, ...]]) -> Family:
    """The call whose results stay in float32 where `sums` has mesh axes to add them over."""
    more = [name for name, over in sums.items() if over]
    return dataclasses.replace(family, unrounded=tuple(sorted({*family.unrounded, *more})))


def summed(part: Any, over: tuple[Any, ...], dtype: Any) -> Any:
    return jax.lax.psum(part, over).astype(dtype) if over else part


def explicit_mesh(arrays: Arrays) -> Any:
    """The mesh, if shardings are part of the arrays' types. Else None."""
    mesh = _mesh_of(arrays)
    return mesh if mesh.explicit_axes else None


def _mesh_of(arrays: Arrays) -> Any:
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(array).sharding.mesh for array in arrays.values())]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def _typed_split(family: Family, arrays: Arrays, mesh: Any) -> Split:
    return Split(family, arrays, {name: jax.typeof(array).sharding for name, array in arrays.items()}, mesh)


def fitted(family: Family, arrays: Arrays) -> Arrays:
    """The inputs in the shapes that their labels describe, and all varying alike inside `shard_map`."""
    shapes, mesh = family.axes(specs_of(arrays)).shapes, explicit_mesh(arrays)
    split = None if mesh is None else _typed_split(family, arrays, mesh)
    varying = frozenset().union(*map(varying_axes, arrays.values()))
    inputs = {}
    for name, array in arrays.items():
        array = placed(array, shapes.get(name, array.shape), None if split is None else split.sharding(name))
        missing = in_mesh_order(varying - varying_axes(array))
        inputs[name] = jax.lax.pcast(array, missing, to="varying") if missing else array
    return inputs


def in_mesh_order(axes: frozenset[Any]) -> tuple[Any, ...]:
    return tuple(axis for axis in jax.sharding.get_abstract_mesh().axis_names if axis in axes)


def placed(array: Any, shape: Shape, sharding: NamedSharding | None) -> Any:
    """`sharding` is for an explicit mesh."""
    if array.shape != shape:
        return jax.lax.reshape(array, shape, out_sharding=sharding)
    if sharding is None or jax.typeof(array).sharding == sharding:
        return array
    return jax.sharding.reshard(array, sharding)


def call_sharded(family: Family, arrays: Arrays) -> Arrays:
    """For fitted arrays."""
    mesh = _mesh_of(arrays)
    is_empty = any(0 in array.shape for array in arrays.values())  # XLA's partitioners can crash on these
    if not mesh.explicit_axes:
        # custom_partitioning does not work inside shard_map.
        return call_locally(family, arrays) if is_empty or mesh.manual_axes else _call_partitioned(family, arrays)
    split = _typed_split(family, arrays, mesh)
    with jax.sharding.use_abstract_mesh(mesh):
        if is_empty:
            return jax.sharding.reshard(call_locally(family, arrays), split.result_shardings())
        if mesh.auto_axes and not mesh.manual_axes:
            call = jax.sharding.auto_axes(lambda a: call_sharded(family, a), out_sharding=split.result_shardings())
            return call(arrays)
        return jax.shard_map(
            lambda shards: split.call_on_shards(fitted(family, shards)),
            in_specs=({name: split.spec(name) for name in arrays},),
            out_specs={name: sharding.spec for name, sharding in split.result_shardings().items()},
            # The default is every axis but those that an enclosing vmap has taken.
            axis_names=frozenset(mesh.explicit_axes if mesh.manual_axes else ()),
        )(arrays)


def _call_partitioned(family: Family, arrays: Arrays) -> Arrays:
    """The shardings are known only when XLA has propagated them, and it then asks for the code of one shard."""

    def split_of(mesh: Any, operands: tuple[Arrays]) -> Split:
        return Split(family, operands[0], {name: array.sharding for name, array in operands[0].items()}, mesh)

    def partition(mesh: Any, operands: tuple[Arrays], _: Any) -> tuple[Any, ...]:
        split = split_of(mesh, operands)

        def on_shards(shards: Arrays) -> Arrays:
            # XLA asks while the caller's mesh is set, whose explicit axes would put constraints inside the sums.
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh.update_axis_types(manual)):
                return split.call_on_shards(shards)

        manual = dict.fromkeys(mesh.axis_names, jax.sharding.AxisType.Manual)
        return mesh, on_shards, split.result_shardings(), ({n: split.sharding(n) for n in operands[0]},)

    call = custom_partitioning(lambda whole: call_locally(family, whole))
    call.def_partition(
        partition,
        infer_sharding_from_operands=lambda mesh, operands, _: split_of(mesh, operands).result_shardings(),
        sharding_rule=_propagation_rule(family, arrays),
    )
    return call(arrays)


def _propagation_rule(family: Family, arrays: Arrays) -> SdyShardingRule:
    inputs = specs_of(arrays)
    axes = family.axes(inputs)
    factors: dict[object, str] = {}
    whole = []

    def mapping(name: str) -> ArrayMapping:
        keys = [(name, axis) if label is None else label for axis, label in enumerate(axes.labels[name])]
        for key in keys:
            if key not in factors:
                factors[key] = f"f{len(factors)}"
                if isinstance(key, tuple) or key in axes.whole:
                    whole.append(factors[key])
        return ArrayMapping(*(factors[key] for key in keys))

    operands, results = (tuple(map(mapping, sorted(names))) for names in (inputs, results_of(family, inputs)))
    return SdyShardingRule(operands, results, need_replication_factors=tuple(whole))
