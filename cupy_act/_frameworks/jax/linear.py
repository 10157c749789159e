"""A linear map with one implementation for forward mode and another for its transpose, which reverse mode runs.

`jax.custom_derivatives.linear_call` is such a map too, but it has no rule for `vmap`, and it traces both sides at once.
Here a side is traced only when it is needed, so a training step never meets the forward one.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir

from ..registry import Arrays


@dataclasses.dataclass(frozen=True, eq=False)
class Linear:
    """From the tangents of some inputs to that of one result. Neither function may hold on to a tracer."""

    push: Callable[[Arrays, Arrays], Any]  # (residuals, tangents) -> the result's tangent
    pull: Callable[[Arrays, Any, tuple[str, ...]], Arrays]  # (residuals, cotangent, names) -> those inputs' cotangents
    result_type: Any

    def __call__(self, residuals: Arrays, tangents: Arrays) -> Any:
        operands, tree = jax.tree.flatten((residuals, tangents))
        return _primitive.bind(*operands, linear=self, tree=tree)


def partial_jvp(function: Callable[[Any], Any], values: dict[Any, Any], tangents: dict[Any, Any]) -> tuple[Any, Any]:
    """`jax.jvp`, where the values without a tangent are constants. A tangent of zeros would turn infinity into NaN."""
    return jax.jvp(lambda moving: function(values | moving), ({key: values[key] for key in tangents},), (tangents,))


def _push(*operands: Any, linear: Linear, tree: Any) -> Any:
    return linear.push(*tree.unflatten(operands))


def _result_type(*operands: Any, linear: Linear, tree: Any) -> Any:
    """A `vmap` with `spmd_axis_name` makes the operands vary over more axes of a `shard_map`."""
    manual = linear.result_type.manual_axis_type
    varying = manual.varying.union(*(operand.manual_axis_type.varying for operand in operands))
    return linear.result_type.update(manual_axis_type=manual.update(varying=varying))


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    moving = {i: t for i, t in enumerate(tangents) if type(t) is not ad.Zero and t.dtype != jax.dtypes.float0}
    return partial_jvp(lambda values: _push(*values.values(), **params), dict(enumerate(operands)), moving)


def _transpose(cotangent: Any, *operands: Any, linear: Linear, tree: Any) -> list[Any]:
    residuals, tangents = tree.unflatten(operands)
    wrt = tuple([name for name, tangent in tangents.items() if ad.is_undefined_primal(tangent)])
    found = {} if type(cotangent) is ad.Zero else linear.pull(residuals, cotangent, wrt)
    return [None] * len(residuals) + [found.get(name) for name in tangents]


def _batched(axis: Any, operands: Sequence[Any], dims: Sequence[Any], *, linear: Linear, tree: Any) -> tuple[Any, Any]:
    """It stays a `Linear`, so that the gradient of a `vmap` is the `vmap` of `pull`."""
    if all(dim is None for dim in dims):
        return linear(*tree.unflatten(operands)), None
    residual_dims, tangent_dims = tree.unflatten(dims)

    def mapped(function: Callable[..., Any], *in_axes: Any) -> Callable[..., Any]:
        return jax.vmap(function, in_axes, axis_size=axis.size, spmd_axis_name=axis.spmd_name)

    def pull(residuals: Arrays, cotangent: Any, wrt: tuple[str, ...]) -> Arrays:
        each = mapped(lambda *example: linear.pull(*example, wrt), residual_dims, 0)(residuals, cotangent)
        return {
            name: batch.sum(0) if tangent_dims[name] is None else jax.numpy.moveaxis(batch, 0, tangent_dims[name])
            for name, batch in each.items()
        }

    result_type = unmapped_aval(axis.size, 0, linear.result_type, axis.explicit_mesh_axis)
    return Linear(mapped(linear.push, residual_dims, tangent_dims), pull, result_type)(*tree.unflatten(operands)), 0


_primitive = Primitive("cupy_act_tangent")
_primitive.def_impl(_push)
_primitive.def_abstract_eval(_result_type)
mlir.register_lowering(_primitive, mlir.lower_fun(_push, multiple_results=False))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.fancy_primitive_batchers[_primitive] = _batched
