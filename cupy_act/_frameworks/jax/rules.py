"""Two primitives that attach derivatives to a function. JAX's own means fall short of what `autodiff` needs.

`jax.custom_jvp` loses its rule in the gradient of a `scan`, so that could not be differentiated again. `linear_call`
has no rule for `vmap`, and traces both of its sides at once. No function that is passed here may hold on to a tracer.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive, jaxpr_as_fun, unmapped_aval
from jax.interpreters import ad, batching, mlir

from ..registry import Arrays
from .custom_call import varying_axes
from .sharding import in_mesh_order, summed

Jvp = Callable[[Arrays, Arrays], tuple[Arrays, Arrays]]  # tangents that are zero are left out, on both sides


def partial_jvp(function: Callable[[Any], Any], values: dict[Any, Any], tangents: dict[Any, Any]) -> tuple[Any, Any]:
    """`jax.jvp`, where the values without a tangent are constants. A tangent of zeros would turn infinity into NaN."""
    return jax.jvp(lambda moving: function(values | moving), ({key: values[key] for key in tangents},), (tangents,))


def _nonzero(tangents: dict[Any, Any]) -> dict[Any, Any]:
    return {key: t for key, t in tangents.items() if type(t) is not ad.Zero and t.dtype != jax.dtypes.float0}


def _mapped(axis: Any, function: Callable[..., Any], *in_axes: Any) -> Callable[..., Any]:
    """`vmap` over the axis that a batching rule was given."""
    return jax.vmap(function, in_axes, axis_size=axis.size, spmd_axis_name=axis.spmd_name)


def with_jvp(function: Callable[[Arrays], Arrays], jvp: Jvp, arrays: Arrays) -> Arrays:
    """`function(arrays)`, whose derivatives come from `jvp`."""
    jaxpr, results = jax.make_jaxpr(function, return_shape=True)(arrays)
    operands, inputs = jax.tree.flatten(arrays)
    outputs: Any = jax.tree.structure(results)
    return outputs.unflatten(_call.bind(*operands, jaxpr=jaxpr, jvp=jvp, trees=(inputs, outputs)))


def _evaluate(*operands: Any, jaxpr: Any, **_: Any) -> Any:
    return jaxpr_as_fun(jaxpr)(*operands)


def _call_jvp(operands: Sequence[Any], tangents: Sequence[Any], *, jaxpr: Any, jvp: Jvp, trees: Any) -> tuple[Any, Any]:
    moving = _nonzero(trees[0].unflatten(tangents))
    if moving:
        results, found = jvp(trees[0].unflatten(operands), moving)
    else:
        results, found = trees[1].unflatten(_call.bind(*operands, jaxpr=jaxpr, jvp=jvp, trees=trees)), {}
    zeros = {name: ad.Zero(jax.typeof(result).to_tangent_aval()) for name, result in results.items()}
    return trees[1].flatten_up_to(results), trees[1].flatten_up_to(zeros | found)


def _call_batched(
    axis: Any, operands: Sequence[Any], dims: Any, *, jaxpr: Any, jvp: Jvp, trees: Any
) -> tuple[Any, Any]:
    if all(dim is None for dim in dims):
        return _call.bind(*operands, jaxpr=jaxpr, jvp=jvp, trees=trees), [None] * trees[1].num_leaves
    by_name = trees[0].unflatten(dims)

    def function(arrays: Arrays) -> Arrays:
        return trees[1].unflatten(_evaluate(*jax.tree.leaves(arrays), jaxpr=jaxpr))

    def batched_jvp(arrays: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        return _mapped(axis, jvp, by_name, {name: by_name[name] for name in tangents})(arrays, tangents)

    results = with_jvp(_mapped(axis, function, by_name), batched_jvp, trees[0].unflatten(operands))
    return jax.tree.leaves(results), [0] * len(results)


_call = Primitive("cupy_act_call")
_call.multiple_results = True
_call.def_impl(_evaluate)
_call.def_abstract_eval(lambda *_, jaxpr, **__: jaxpr.out_avals)
mlir.register_lowering(_call, mlir.lower_fun(_evaluate))
ad.primitive_jvps[_call] = _call_jvp
batching.fancy_primitive_batchers[_call] = _call_batched


@dataclasses.dataclass(frozen=True, eq=False)
class Linear:
    """The map from some inputs' tangents to some results'. Forward mode runs `push`, and reverse mode only `pull`."""

    push: Callable[[Arrays, Arrays], Arrays]  # (residuals, tangents) -> the results' tangents
    pull: Callable[
        [Arrays, Arrays, tuple[str, ...]], Arrays
    ]  # (residuals, cotangents, names) -> those inputs' gradients
    result_types: Mapping[str, Any]

    def __call__(self, residuals: Arrays, tangents: Arrays) -> Arrays:
        operands, tree = jax.tree.flatten((residuals, tangents))
        return dict(zip(self.result_types, _linear.bind(*operands, linear=self, tree=tree), strict=True))


def _push(*operands: Any, linear: Linear, tree: Any) -> Any:
    found = linear.push(*tree.unflatten(operands))
    return [found[name] for name in linear.result_types]


def _result_types(*operands: Any, linear: Linear, tree: Any) -> Any:
    """The results vary over every mesh axis that an operand does. A `vmap` with `spmd_axis_name` can add such axes."""
    varying = frozenset().union(*(operand.manual_axis_type.varying for operand in operands))
    return [
        type_.update(manual_axis_type=type_.manual_axis_type.update(varying=type_.manual_axis_type.varying | varying))
        for type_ in linear.result_types.values()
    ]


def _linear_jvp(operands: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    moving = _nonzero(dict(enumerate(tangents)))
    return partial_jvp(lambda values: _push(*values.values(), **params), dict(enumerate(operands)), moving)


def _transpose(cotangents: Any, *operands: Any, linear: Linear, tree: Any) -> list[Any]:
    residuals, tangents = tree.unflatten(operands)
    wrt = tuple([name for name, tangent in tangents.items() if ad.is_undefined_primal(tangent)])
    found: Arrays = {}
    if not all(type(cotangent) is ad.Zero for cotangent in cotangents):
        given = dict(zip(linear.result_types, map(ad.instantiate_zeros, cotangents), strict=True))
        found = linear.pull(residuals, given, wrt)
    return [None] * len(residuals) + [found.get(name) for name in tangents]


def _linear_batched(
    axis: Any, operands: Sequence[Any], dims: Sequence[Any], *, linear: Linear, tree: Any
) -> tuple[Any, Any]:
    """The rule for `vmap`. It gives another `Linear`, so that the gradient of a `vmap` is the `vmap` of `pull`."""
    if all(dim is None for dim in dims):
        return list(linear(*tree.unflatten(operands)).values()), [None] * len(linear.result_types)
    residual_dims, tangent_dims = tree.unflatten(dims)
    varying = tree.unflatten(map(varying_axes, operands))[1]

    def unbatched(name: str, batch: Any) -> Any:
        if tangent_dims[name] is not None:
            return jax.numpy.moveaxis(batch, 0, tangent_dims[name])
        # With `spmd_axis_name`, other devices have the rest of the batch.
        return summed(batch.sum(0), in_mesh_order(varying_axes(batch) - varying[name]), batch.dtype)

    def pull(residuals: Arrays, cotangent: Any, wrt: tuple[str, ...]) -> Arrays:
        each = _mapped(axis, lambda saved, dy: linear.pull(saved, dy, wrt), residual_dims, 0)(residuals, cotangent)
        return {name: unbatched(name, batch) for name, batch in each.items()}

    types = {n: unmapped_aval(axis.size, 0, t, axis.explicit_mesh_axis) for n, t in linear.result_types.items()}
    push = _mapped(axis, linear.push, residual_dims, tangent_dims)
    return list(Linear(push, pull, types)(*tree.unflatten(operands)).values()), [0] * len(types)


_linear = Primitive("cupy_act_tangent")
_linear.multiple_results = True
_linear.def_impl(_push)
_linear.def_abstract_eval(_result_types)
mlir.register_lowering(_linear, mlir.lower_fun(_push))
ad.primitive_jvps[_linear] = _linear_jvp
ad.primitive_transposes[_linear] = _transpose
batching.fancy_primitive_batchers[_linear] = _linear_batched
