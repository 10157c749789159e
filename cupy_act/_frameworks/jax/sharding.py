"""How a call splits over a mesh: as far as the family's axes allow. The rest is gathered."""

import math
from collections.abc import Mapping
from typing import Any

import jax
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
        """The call on one device's shards. A result that is a sum over a split label is added up across devices."""
        sums = {
            name: tuple(axis for label, over in self._over.items() if label not in self._labels[name] for axis in over)
            for name in self._results
        }
        results = call_locally(with_unrounded(self._family, sums), arrays)
        return {name: summed(results[name], sums[name], spec.dtype) for name, spec in self._results.items()}


def with_unrounded(family: Family, sums: Mapping[str, tuple[Any, ...]]) -> Family:
    """The call whose results stay in float32 where `sums` has mesh axes to add them over."""
    more = [name for name, over in sums.items() if over]
    return family.replace(unrounded=tuple(sorted({*family.unrounded, *more})))


def summed(part: Any, over: tuple[Any, ...], dtype: Any) -> Any:
    """The sum of `part` over these mesh axes, rounded to `dtype`. Without any, `part` as it is."""
    return jax.lax.psum(part, over).astype(dtype) if over else part


def explicit_mesh(arrays: Arrays) -> Any:
    """The mesh, if shardings are part of the arrays' types. Else None."""
    mesh = mesh_of(arrays)
    return mesh if mesh.explicit_axes else None


def mesh_of(arrays: Arrays) -> Any:
    """The mesh that is set, or else the first that an array has. It may be empty."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(array).sharding.mesh for array in arrays.values())]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def typed_split(family: Family, arrays: Arrays, mesh: Any) -> Split:
    """The split that follows from the shardings in the arrays' types, on an Explicit mesh."""
    return Split(family, arrays, {name: jax.typeof(array).sharding for name, array in arrays.items()}, mesh)


def fitted(family: Family, arrays: Arrays) -> Arrays:
    """The inputs in the shapes that their labels describe. Inside `shard_map`, all vary over the same mesh axes."""
    shapes, mesh = family.axes(specs_of(arrays)).shapes, explicit_mesh(arrays)
    split = None if mesh is None else typed_split(family, arrays, mesh)
    varying = frozenset().union(*map(varying_axes, arrays.values()))
    inputs = {}
    for name, array in arrays.items():
        array = placed(array, shapes.get(name, array.shape), None if split is None else split.sharding(name))
        inputs[name] = varying_over(varying, array)
    return inputs


def varying_over(axes: frozenset[Any], array: Any) -> Any:
    missing = in_mesh_order(axes - varying_axes(array))
    return jax.lax.pcast(array, missing, to="varying") if missing else array


def in_mesh_order(axes: frozenset[Any]) -> tuple[Any, ...]:
    return tuple(axis for axis in jax.sharding.get_abstract_mesh().axis_names if axis in axes)


def placed(array: Any, shape: Shape, sharding: NamedSharding | None) -> Any:
    """The array with this shape, and with this sharding unless that is None. Only an Explicit mesh has one."""
    if array.shape != shape:
        return jax.lax.reshape(array, shape, out_sharding=sharding)
    if sharding is None or jax.typeof(array).sharding == sharding:
        return array
    return jax.sharding.reshard(array, sharding)
