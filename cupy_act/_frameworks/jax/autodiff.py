"""Derivatives of any order. The first in reverse mode is the family's backward call, which keeps only the inputs.

The others are JAX's own derivatives of the portable code. Values always come from the call itself.
"""

import functools
from collections.abc import Mapping
from typing import Any, NoReturn

import jax

from ..._core.dtypes import FLOATS, INTEGERS
from ..._core.family import Family
from ..registry import Arrays
from .batching import batchable
from .custom_call import results_of, specs_of
from .portable import computed
from .rules import Linear, partial_jvp, with_jvp
from .sharding import explicit_mesh, in_mesh_order, placed, summed, varying_over, with_unrounded

Types = Mapping[str, Any]  # as `jax.typeof` gives them, with shardings


def differentiable(family: Family, arrays: Arrays) -> Arrays:
    """The call's results, with rules for JAX to differentiate them."""
    jvp = _backward_jvp if family.is_gradient else _forward_jvp
    return with_jvp(functools.partial(batchable, family), functools.partial(jvp, family), arrays)


def _backward_jvp(family: Family, arrays: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
    """The results and tangents of a backward call: a second derivative."""
    results = differentiable(family, arrays)
    return results, _portable_tangents(family, _types_of(results), arrays, tangents)


def _forward_jvp(family: Family, arrays: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
    """The results and tangents of a forward call. In reverse mode, the tangents transpose to the backward call."""
    if any(name.startswith("saved_") for name in family.result_names(arrays)):  # a derivative of a training call
        _refuse_saved_fp8(family)
    training, inputs = family.for_training(), _types_of(arrays)
    everything = differentiable(training, arrays)
    results = {name: everything[name] for name in results_of(family, specs_of(arrays))}
    saved = {name: everything.get(f"saved_{name}", array) for name, array in arrays.items()}
    # A call that quantises has no carrier. All its results get tangents that raise when used.
    carriers = family.carriers() or [n for n in results if str(results[n].dtype) not in INTEGERS]
    types = _types_of({name: results[name] for name in carriers})

    def push(saved: Arrays, tangents: Arrays) -> Arrays:
        training.require_derivatives()
        return _portable_tangents(family, types, saved, tangents)

    if not carriers:  # MXFP4 has only integers, which JAX would take for constants and never `push` to
        training.require_derivatives()
    pull = functools.partial(_gradients, training, inputs)
    return results, Linear(push, pull, types)(saved, tangents)


def _gradients(training: Family, inputs: Types, saved: Arrays, cotangents: Arrays, wrt: tuple[str, ...]) -> Arrays:
    """The gradients of the inputs in `wrt`, by the backward call."""
    backward = training.backward(wrt, str(inputs["x"].dtype))
    # Inside shard_map, the gradient of an array that all devices share is a sum over them.
    varying = {name: type_.manual_axis_type.varying for name, type_ in inputs.items()}
    sums = {f"d{name}": in_mesh_order(frozenset().union(*varying.values()) - varying[name]) for name in wrt}
    arrays = saved | {f"d{name}": cotangent for name, cotangent in cotangents.items()}
    if (adjoint := training.adjoint(inputs, inputs["x"].ndim)) and not sums["dx"]:
        parts = {"dx": differentiable(adjoint, saved | {"x": cotangents["y"]})["y"]}
    else:
        parts = differentiable(with_unrounded(backward, sums), arrays)
    gradients, mesh = {}, explicit_mesh(saved)
    for name in wrt:
        total = summed(parts[f"d{name}"], sums[f"d{name}"], inputs[name].dtype)
        gradients[name] = placed(total, total.shape, mesh and jax.NamedSharding(mesh, inputs[name].sharding.spec))
    return gradients


def _portable_tangents(family: Family, wanted: Types, arrays: Arrays, tangents: Arrays) -> Arrays:
    """The tangents of the `wanted` results, by JAX's forward mode over the portable code."""
    inputs, mesh = specs_of(arrays), explicit_mesh(arrays)
    if inputs["x"].dtype not in FLOATS:
        _refuse_saved_fp8(family)
    results = {name: spec for name, spec in results_of(family, inputs).items() if name in wanted}

    def portable(arrays: Arrays) -> Arrays:
        found = computed(family, arrays, inputs, results, "differentiated")
        return {name: varying_over(wanted[name].manual_axis_type.varying, array) for name, array in found.items()}

    if mesh is None:
        return partial_jvp(portable, arrays, tangents)[1]
    # The portable code knows nothing of shardings, so XLA chooses them inside it.
    shardings = {name: jax.NamedSharding(mesh, type_.sharding.spec) for name, type_ in wanted.items()}
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(portable, axes=mesh.explicit_axes, out_sharding=shardings)
        # Only the inputs may be kept: JAX cannot pass values from inside `auto_axes` out of a shard_map.
        return partial_jvp(jax.checkpoint(automatic, prevent_cse=False), arrays, tangents)[1]


def _refuse_saved_fp8(family: Family) -> NoReturn:
    raise TypeError(
        f"{family.name}: save_input keeps x as FP8, which gives only first derivatives in reverse mode; "
        "for second derivatives or forward mode, leave it out"
    )


def _types_of(arrays: Arrays) -> Types:
    return {name: jax.typeof(array) for name, array in arrays.items()}
