"""One call under `vmap`: a single kernel where the batch can become a leading axis, else a loop."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.sharding import NamedSharding

from ..._core.family import Family
from ..registry import Arrays
from .custom_call import results_of, specs_of
from .partitioning import call_sharded
from .sharding import explicit_mesh, fitted, placed


def batchable(family: Family, arrays: Arrays) -> Arrays:
    """The call's results, with a rule for `vmap`."""
    results, mesh = results_of(family, specs_of(arrays)), explicit_mesh(arrays)
    inputs = fitted(family, arrays)
    foldable = family.axes(specs_of(inputs)).batched

    @custom_vmap
    def call(inputs: Arrays) -> Arrays:
        return call_sharded(family, inputs)

    @call.def_vmap
    def call_batch(size: int, is_batched: list[dict[str, bool]], inputs: Arrays) -> tuple[Arrays, dict[str, bool]]:
        batch = {name: array for name, array in inputs.items() if is_batched[0][name]}
        if foldable >= batch.keys() | results.keys():
            shared = {name: inputs[name] for name in foldable & inputs.keys() - batch.keys()}
            stacked = {name: jnp.broadcast_to(array, (size, *array.shape)) for name, array in shared.items()}
            batches = batchable(family, inputs | stacked)
        else:
            batches = _loop(family, inputs, batch)
        return batches, dict.fromkeys(results, True)

    computed = call(inputs)
    for name, spec in results.items():
        # A gradient is laid out as its array is.
        source = arrays.get(name.removeprefix("d")) if family.is_gradient else None
        sharding = None if mesh is None or source is None else NamedSharding(mesh, jax.typeof(source).sharding.spec)
        computed[name] = placed(computed[name], spec.shape, sharding)
    return computed


def _loop(family: Family, inputs: Arrays, batch: Arrays) -> Arrays:
    """Runs the call on each example in turn. `batch` has those of the inputs that are mapped."""
    mesh = explicit_mesh(batch)
    over = jax.typeof(next(iter(batch.values()))).sharding.spec[0]

    def with_batch_over(axes: Any, arrays: Arrays) -> Arrays:
        if over is None:
            return arrays
        specs = {name: jax.P(axes, *jax.typeof(array).sharding.spec[1:]) for name, array in arrays.items()}
        return {name: placed(array, array.shape, NamedSharding(mesh, specs[name])) for name, array in arrays.items()}

    # A loop cannot walk an axis whose type says that it is sharded.
    results = jax.lax.map(lambda example: batchable(family, inputs | example), with_batch_over(None, batch))
    return with_batch_over(over, results)
