"""Reverse mode through the family's own backward call. Every other derivative raises."""

from typing import Any, NoReturn

import jax
from jax.custom_derivatives import SymbolicZero

from ..._core.dtypes import INTEGERS
from ..._core.family import Family
from ..registry import Arrays
from .batching import batchable
from .custom_call import results_of, specs_of, varying_axes
from .sharding import explicit_mesh, in_mesh_order, placed, summed, with_unrounded

_Residuals = tuple[Arrays, dict[str, None]]  # the second holds `wrt` in its keys, which JAX leaves static


def differentiable(family: Family, arrays: Arrays) -> Arrays:
    inputs = specs_of(arrays)
    result_names = tuple(results_of(family, inputs))
    varying = {name: varying_axes(array) for name, array in arrays.items()}
    everywhere = frozenset().union(*varying.values())
    mesh = explicit_mesh(arrays)
    specs = {name: jax.typeof(array).sharding.spec for name, array in arrays.items()}

    @jax.custom_vjp
    def call(arrays: Arrays) -> Arrays:
        return batchable(family, arrays)

    def forward(primals: Arrays) -> tuple[Arrays, _Residuals]:
        values = {name: primal.value for name, primal in primals.items()}
        wrt = [name for name, primal in primals.items() if primal.perturbed and inputs[name].dtype not in INTEGERS]
        results = _final(family.for_training(), values)
        saved = {name: results.get(f"saved_{name}", value) for name, value in values.items()}
        return {name: results[name] for name in result_names}, (saved, dict.fromkeys(wrt))

    def backward(residuals: _Residuals, cotangents: Arrays) -> tuple[Arrays]:
        saved, wrt = residuals
        gradients: Arrays = dict.fromkeys(inputs)
        flowing = {name for name, cotangent in cotangents.items() if not isinstance(cotangent, SymbolicZero)}
        if not (wrt and flowing):
            return (gradients,)
        gradient = family.for_training().backward(tuple(wrt), inputs["x"].dtype)  # raises for a call that has none
        if "y" in flowing:
            # Inside shard_map, the gradient of an array that all devices share is a sum over them.
            sums = {f"d{name}": in_mesh_order(everywhere - varying[name]) for name in wrt}
            parts = _final(with_unrounded(gradient, sums), saved | {"dy": cotangents["y"]})
            for name in wrt:
                total = summed(parts[f"d{name}"], sums[f"d{name}"], inputs[name].dtype)
                gradients[name] = placed(total, total.shape, mesh and jax.NamedSharding(mesh, specs[name]))
        return (gradients,)

    call.defvjp(forward, backward, symbolic_zeros=True)
    return call(arrays)


def _final(family: Family, arrays: Arrays) -> Arrays:
    """A call that is part of a derivative already."""

    def refuse(*_: Any) -> NoReturn:
        raise TypeError(f"{family.name}: second derivatives are not supported")

    call = jax.custom_jvp(lambda arrays: batchable(family, arrays))
    call.defjvp(refuse)
    return call(arrays)
