"""The primitive for one call on one device's arrays, and its lowerings.

On CUDA it is an XLA custom call, and on any other platform the portable code.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from ..._core.arrays import Spec, Specs, View
from ..._core.dtypes import NUMPY
from ..._core.family import Family, family_of
from ..._core.plan import WORKSPACE, Plan, Target
from ..._cuda.gpu import gpu
from ..registry import Arrays
from . import handler, xla_api
from .portable import computed

TARGET = "cupy_act"

xla_api.register(TARGET, "cpu", handler.run_on_host)  # only programs that earlier releases exported call it
xla_api.register(TARGET, "CUDA", handler.Launcher(gpu), capturable=True)


def specs_of(arrays: Mapping[str, Any]) -> dict[str, Spec]:
    """The arrays' specs, x first and the others by name. Their own order is lost, since JAX sorts a dict's keys."""
    names = sorted(arrays, key=lambda name: (name != "x", name))
    return {name: Spec(tuple(arrays[name].shape), str(arrays[name].dtype)) for name in names}


def results_of(family: Family, inputs: Specs) -> dict[str, Spec]:
    """`family.results`, refusing those that JAX cannot hold."""
    results = family.results(inputs, {})
    for name, spec in results.items():
        if spec.strides is not None and name not in family.may_be_dense(inputs):
            raise ValueError(f"{family.name}: JAX arrays have no strides, so {name} must have a row-major layout")
        if jax.dtypes.canonicalize_dtype(NUMPY[spec.dtype]) != NUMPY[spec.dtype]:
            raise TypeError(f"{family.name}: {name} can have dtype {spec.dtype} only with jax_enable_x64")
    return {name: Spec(spec.shape, spec.dtype) for name, spec in results.items()}


def varying_axes(array: Any) -> frozenset[Any]:
    """The mesh axes along which an array inside `shard_map` differs."""
    return jax.typeof(array).manual_axis_type.varying


def is_symbolic(specs: Specs) -> bool:
    return any(jax.export.is_symbolic_dim(size) for spec in specs.values() for size in spec.shape)


def call_locally(family: Family, arrays: Arrays) -> Arrays:
    """The call on arrays that are not sharded, or on one device's shards."""
    return bind(_primitive, family, arrays)


def bind(primitive: Primitive, family: Family, arrays: Arrays) -> Arrays:
    inputs = specs_of(arrays)
    results = primitive.bind(*(arrays[name] for name in inputs), call=family.text, names=tuple(inputs))
    return dict(zip(results_of(family, inputs), results, strict=True))


def describe(avals: Iterable[Any], call: str, names: tuple[str, ...]) -> tuple[Family, Specs, Specs]:
    """The family, the inputs and the results of a primitive's call."""
    family, inputs = family_of(call), specs_of(dict(zip(names, avals, strict=True)))
    return family, inputs, results_of(family, inputs)


def _like(x: Any, spec: Spec) -> Any:
    """The type of an unsharded array that varies across a `shard_map` as x does."""
    sharding = x.sharding.update(spec=jax.P(*[None] * len(spec.shape)))
    return x.update(shape=spec.shape, dtype=NUMPY[spec.dtype], weak_type=False, sharding=sharding)


def _result_types(*avals: Any, call: str, names: tuple[str, ...]) -> list[Any]:
    return [_like(avals[0], spec) for spec in describe(avals, call, names)[2].values()]


@functools.lru_cache(maxsize=256)
def _compiled(call: str, names: tuple[str, ...]) -> Callable[..., Any]:
    return jax.jit(functools.partial(_primitive.bind, call=call, names=names))


def _run_without_jit(*arrays: Any, call: str, names: tuple[str, ...]) -> Any:
    with jax.disable_jit(False):
        return _compiled(call, names)(*arrays)


def _lower_portably(ctx: Any, *operands: Any, call: str, names: tuple[str, ...]) -> Any:
    family, inputs, results = describe(ctx.avals_in, call, names)

    def portable(*arrays: Any) -> list[Any]:
        return list(computed(family, dict(zip(names, arrays, strict=True)), inputs, results, "whole").values())

    # JAX has checked the shardings by now, and the portable code knows nothing of them.
    plain = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in ctx.avals_in]
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return mlir.lower_fun(portable)(ctx.replace(avals_in=plain), *operands)


def lower_for_gpu(
    ctx: Any, *operands: Any, call: str, names: tuple[str, ...], target: str = TARGET, sizes: Target | None = None
) -> Any:
    """Lowers the call to XLA's custom call. The tests give another `target` and `sizes`, to run it emulated."""
    family, inputs, results = describe(ctx.avals_in, call, names)
    if is_symbolic(inputs):
        workspace = workspace_bound(family, inputs, sizes or Target())
    else:
        views = {name: View.of(name, spec) for name, spec in {**inputs, **results}.items()}
        plan_for = functools.partial(family.plan, views, frozenset(family.updates()))
        workspace = plan_for(sizes or Target()).workspace_bytes
        _load_kernels(plan_for, ctx.module_context)
    buffers = list(results)
    if workspace != 0:
        buffers.append(WORKSPACE)
        ctx = ctx.replace(avals_out=[*ctx.avals_out, _like(ctx.avals_in[0], Spec((workspace,), "uint8"))])
    # A pool is updated in place. XLA copies it first, unless it was donated or has no further use.
    aliases = {list(inputs).index(source): buffers.index(name) for name, source in family.updates().items()}
    lowering = jax.ffi.ffi_lowering(target, operand_output_aliases=aliases)
    values = lowering(ctx, *operands, call=handler.attribute(call, inputs, buffers))
    return list(values)[: len(results)]


def workspace_bound(family: Family, inputs: Specs, target: Target) -> Any:
    """Bytes enough for the call's plan at any value of its symbolic sizes. The handler checks that they are."""
    x = inputs["x"].shape
    groups = sum(math.prod(inputs[name].shape) for name in (family.counts - family.row_ids) & inputs.keys())
    # Alignment, each group's offset, and two sums for each row that is too wide for a thread block.
    bound = family.workspace_of(inputs) + 1024 + 8 * groups + math.prod(x) // 64
    if "dy" in inputs:
        labels, results = family.axes(inputs).labels, results_of(family, inputs)
        sums = [spec for name, spec in results.items() if len(x) < 2 or labels[name] != labels["x"]]
        if sums:
            # Partial sums keep to their budgets, but each tile, group and result has at least one of its own.
            has_slabs = len(x) == 3 and any(len(spec.shape) == 2 for spec in inputs.values())
            bands = groups + 1 + (x[0] if has_slabs else 0)
            least = math.prod(x) // 128 + sum(math.prod(spec.shape) for spec in sums)
            least += max(len(sums), 2) * bands * math.prod(x[-1:])
            bound += 3 * target.partial_sum_bytes + 16 * least + 128 * len(sums)
    return bound


def _load_kernels(plan_for: Callable[[Target], Plan], module: Any) -> None:
    """Compiles and loads the plan's kernels on each GPU, while the program is lowered.

    Its first run would be too late: XLA may then be recording a graph, or other GPUs may be waiting in a collective.
    """
    if module.backend is None:  # exported for another machine
        return
    assigned = getattr(module.axis_context, "device_assignment", None)
    for device in module.backend.local_devices():
        if device.platform != "cpu" and (not assigned or device in assigned):
            card = gpu(device.local_hardware_id)
            for launch in plan_for(card.target).launches:
                card.load(launch.kernel)


def new_primitive(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(_result_types)
    primitive.def_impl(_run_without_jit)
    return primitive


_primitive = new_primitive(TARGET)
mlir.register_lowering(_primitive, _lower_portably)
mlir.register_lowering(_primitive, lower_for_gpu, platform="cuda")
