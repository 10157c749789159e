"""Runs a call on each device's shards.

On an Explicit mesh the arrays' types tell their shardings. On an Auto mesh only XLA knows them, while it compiles.
It partitions its own operations by itself. For our CUDA call the program holds a placeholder, and XLA asks `_partition`
for the code of one shard.

JAX's `custom_partitioning` does the same, but its placeholder holds a Python object's address, so the program misses
the persistent cache and cannot be exported. Ours holds a description of the call. That takes some of JAX's private
names, and `custom_partitioning` is the fallback where one has moved.
"""

import contextlib
import functools
import importlib
import json
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from jax.extend.backend import backends
from jax.interpreters import mlir

from ..._core.arrays import Specs
from ..._core.family import Family, family_of
from ..._core.version import VERSION
from ..._families.quantize import Dequantize, Format
from ..registry import Arrays
from .custom_call import bind, call_locally, describe, is_symbolic, new_primitive, results_of, specs_of
from .sharding import Split, fitted, mesh_of, typed_split

PLACEHOLDER = "cupy_act_sharded"

_PRIVATE_NAMES = {
    "jax._src.core": ["extend_axis_env_nd"],
    "jax._src.custom_partitioning_sharding_rule": ["sdy_sharding_rule_to_mlir"],
    "jax._src.interpreters.mlir": ["build_mlir_module_helper", "module_to_bytecode"],
    "jax._src.sharding_impls": ["SPMDAxisContext", "parse_flatten_op_sharding"],
    "jax._src.xla_bridge": ["register_plugin_callbacks"],
    "jaxlib.xla_client": ["HloSharding", "Shape", "register_custom_call_partitioner"],
}


def call_sharded(family: Family, arrays: Arrays) -> Arrays:
    """The call on arrays that may be sharded, and that have been through `fitted`."""
    mesh = mesh_of(arrays)
    is_empty = any(0 in array.shape for array in arrays.values())  # XLA's partitioners can crash on these
    if not mesh.explicit_axes:
        # XLA cannot partition a custom call inside shard_map.
        return call_locally(family, arrays) if is_empty or mesh.manual_axes else _call_partitioned(family, arrays)
    if mesh.size > 1:
        _require_known_sizes(family, specs_of(arrays))
    split = typed_split(family, arrays, mesh)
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


def _require_known_sizes(family: Family, inputs: Specs) -> None:
    """XLA cannot fill in the symbolic sizes of a shard."""
    if is_symbolic(inputs):
        raise ValueError(f"{family.name}: symbolic sizes cannot be used on several devices; export for fixed sizes")


def _call_partitioned(family: Family, arrays: Arrays) -> Arrays:
    """The call where only XLA will know the shardings: by our placeholder, or else by `custom_partitioning`."""
    if IS_REGISTERED:
        return bind(_primitive, family, arrays)
    from jax.experimental.custom_partitioning import custom_partitioning

    def split_of(mesh: Any, operands: tuple[Arrays]) -> Split:
        return Split(family, operands[0], {name: array.sharding for name, array in operands[0].items()}, mesh)

    def partition(mesh: Any, operands: tuple[Arrays], _: Any) -> tuple[Any, ...]:
        split = split_of(mesh, operands)
        on_shards = functools.partial(_on_shards, split, mesh.abstract_mesh)
        return mesh, on_shards, split.result_shardings(), ({n: split.sharding(n) for n in operands[0]},)

    call = custom_partitioning(lambda whole: call_locally(family, whole))
    call.def_partition(
        partition,
        infer_sharding_from_operands=lambda mesh, operands, _: split_of(mesh, operands).result_shardings(),
        sharding_rule=_propagation_rule(family, specs_of(arrays)),
    )
    return call(arrays)


def _on_shards(split: Split, mesh: Any, shards: Arrays) -> Arrays:
    # XLA asks while the caller's mesh is set, whose explicit axes would put constraints inside the sums.
    manual = dict.fromkeys(mesh.axis_names, jax.sharding.AxisType.Manual)
    with jax.sharding.use_abstract_mesh(mesh.update_axis_types(manual)):
        return split.call_on_shards(shards)


def _propagation_rule(family: Family, inputs: Specs) -> Any:
    """Tells XLA which axes belong together. Operands and results are in the order of their names."""
    from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule

    axes = family.axes(inputs)
    factors: dict[object, str] = {}
    whole = []

    def mapping(name: str) -> Any:
        keys = [(name, axis) if label is None else label for axis, label in enumerate(axes.labels[name])]
        for key in keys:
            if key not in factors:
                factors[key] = f"f{len(factors)}"
                if isinstance(key, tuple) or key in axes.whole:
                    whole.append(factors[key])
        return ArrayMapping(*(factors[key] for key in keys))

    operands, results = (tuple(map(mapping, sorted(names))) for names in (inputs, results_of(family, inputs)))
    return SdyShardingRule(operands, results, need_replication_factors=tuple(whole))


@mlir.lower_fun
def _lower_whole(*arrays: Any, call: str, names: tuple[str, ...]) -> list[Any]:
    return list(call_locally(family_of(call), dict(zip(names, arrays, strict=True))).values())


def _lower(platform: str, ctx: Any, *operands: Any, call: str, names: tuple[str, ...]) -> Any:
    """Lowers the call to the placeholder, unless the program has only one device."""
    family, inputs, results = describe(ctx.avals_in, call, names)
    devices = getattr(ctx.module_context.axis_context, "num_devices", 1)
    if devices == 1:
        return _lower_whole(ctx, *operands, call=call, names=names)
    _require_known_sizes(family, inputs)
    # The cache's key sees only this text, and another release may write other code for a shard.
    text = json.dumps(
        {"call": call, "inputs": sorted(names), "platform": platform, "devices": devices, "release": VERSION}
    )
    operands = tuple(operands[names.index(name)] for name in sorted(names))
    types = dict(zip(results, ctx.avals_out, strict=True))
    placeholder = jax.ffi.ffi_lowering(PLACEHOLDER, api_version=2, backend_config=text, skip_ffi_layout_processing=True)
    values: list[Any] = list(placeholder(ctx.replace(avals_out=[types[name] for name in sorted(results)]), *operands))
    values[0].owner.attributes["sdy.sharding_rule"] = _private.sdy_sharding_rule_to_mlir(
        _propagation_rule(family, inputs), [operand.type for operand in operands], [value.type for value in values]
    )
    return [values[sorted(results).index(name)] for name in results]


def _mesh_for(shardings: Sequence[Any], devices: int) -> Any:
    """A mesh that can express these shardings.

    XLA's shardings name no mesh. But the order of their device ids shows the strides of its axes.
    """
    strides = {devices}
    for sharding in shardings:
        if sharding.is_tiled():
            ids, tiles = sharding.tile_assignment_devices(), sharding.tile_assignment_dimensions()
            sizes = sharding.to_proto().iota_reshape_dims
            strides |= {ids[math.prod(tiles[axis:]) % devices] for axis in range(len(tiles))}
            strides |= {math.prod(sizes[axis:]) for axis in range(len(sizes))}
    axes: list[int] = []
    for stride in sorted(strides - {0, 1}):
        if stride % math.prod(axes) == 0 and devices % stride == 0:
            axes.insert(0, stride // math.prod(axes))
    return jax.sharding.AbstractMesh(tuple(axes), tuple(f"axis{number}" for number in range(len(axes))))


def _named(sharding: Any, mesh: Any) -> Any:
    """XLA's sharding as a `NamedSharding` on this mesh, or None."""
    with contextlib.suppress(ValueError, NotImplementedError, AssertionError):
        return jax.NamedSharding(mesh, _private.parse_flatten_op_sharding(sharding, mesh)[0])
    return None  # the devices are in an order that the mesh cannot express, so this array does not decide the split


def _partition(shapes: Any, shardings: Any, result_shape: Any, _: Any, text: bytes) -> tuple[bytes, list[Any], Any]:
    """The code of one shard, and the shardings of its operands and of its results.

    Exported programs hold `text`, so add fields to it with a default, and never rename one.
    """
    described = json.loads(text)
    family, names, platform = family_of(described["call"]), described["inputs"], described["platform"]
    mesh = _mesh_for(shardings, described["devices"])
    arrays = {n: jax.ShapeDtypeStruct(s.dimensions(), s.numpy_dtype()) for n, s in zip(names, shapes, strict=True)}
    # The dtypes are settled, and XLA may ask in a thread that lacks the caller's setting for 64 bits.
    with jax.enable_x64(True), _private.extend_axis_env_nd(mesh.shape.items()):
        split = Split(family, arrays, {n: _named(s, mesh) for n, s in zip(names, shardings, strict=True)}, mesh)
        shards = {n: jax.ShapeDtypeStruct(split.sharding(n).shard_shape(a.shape), a.dtype) for n, a in arrays.items()}
        module = _private.build_mlir_module_helper(
            jax.make_jaxpr(functools.partial(_on_shards, split, mesh))(shards),
            name="cupy_act_shard",
            platforms=[platform],
            backend=None if platform == "cpu" else backends().get(platform),  # for loading the kernels
            axis_context=_private.SPMDAxisContext(mesh, frozenset(mesh.axis_names)),
        )

    def for_xla(name: str) -> Any:
        return split.sharding(name)._to_xla_hlo_sharding(len(split.spec(name)))

    results = [for_xla(name) for name in sorted(split.result_shardings())]
    result = _private.HloSharding.tuple_sharding(result_shape, results) if result_shape.is_tuple() else results[0]
    return _private.module_to_bytecode(module), [for_xla(name) for name in names], result


def _rehearse() -> None:
    """Partitions a tiny call, since a private function may keep its name and change its arguments."""
    call = Dequantize(name="dequantize", stored_as=Format("float8_e4m3fn", 32, "float8_e8m0fnu")).text
    text = json.dumps({"call": call, "inputs": ["scale", "x"], "platform": "cpu", "devices": 2}).encode()
    shape, rows = _private.Shape.array_shape(np.dtype("uint8"), (2, 1)), _private.HloSharding.iota_tile([2, 1])
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):  # the caller's may have another size
        _partition([shape, shape], [rows, rows], shape, None, text)


def _register() -> bool:
    """Tells XLA of the placeholder, unless one of JAX's private names has moved or changed."""
    try:
        for module, names in _PRIVATE_NAMES.items():
            vars(_private).update({name: getattr(importlib.import_module(module), name) for name in names})
        _rehearse()
        register = functools.partial(
            _private.register_custom_call_partitioner,
            name=PLACEHOLDER,
            partition=_partition,
            # These two serve GSPMD, the older propagation, which does not read the rule.
            prop_user_sharding=lambda sharding, *_: sharding,
            infer_sharding_from_operands=lambda a, b, result, text: _partition(a, b, result, None, text)[2],
        )
        register()
        _private.register_plugin_callbacks(register)  # a GPU's plugin has an XLA of its own
    except Exception:
        return False
    return True


_private = SimpleNamespace()
IS_REGISTERED = _register()
_primitive = new_primitive(PLACEHOLDER)
mlir.register_lowering(_primitive, _lower_whole)
mlir.register_lowering(_primitive, functools.partial(_lower, "cuda"), platform="cuda")
