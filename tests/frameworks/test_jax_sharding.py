"""Sharded JAX arrays, on four CPU devices.

JAX fixes its devices when it starts, so one test runs this file again in a process that has them.
"""

import contextlib
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import cupy_act as ca
from tests.frameworks.test_jax import assert_right, counts, y_and_gradients
from tests.frameworks.test_jax_handler import partitioned_as_for_a_gpu
from tests.support.cases import BF16, F32, F64, SWIGLU, inputs, normal
from tests.support.processes import finish, start
from tests.support.thrift import quick_xla_flags

pytestmark = pytest.mark.bridge

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
MESHES = {"auto": (AUTO, AUTO), "explicit": (EXPLICIT, EXPLICIT), "mixed": (EXPLICIT, AUTO), "by_xla": (AUTO, AUTO)}

PACKED = inputs(SWIGLU, (8, 12), BF16, bias=BF16, scale=F32, mask=bool)
SEPARATE = inputs(SWIGLU, (8, 12), BF16, separate=True, bias=BF16, up_bias=F32, scale=BF16)
SLABS = inputs(SWIGLU, (4, 6, 8), scale=F32) | {"bias": normal((4, 16)), "row_counts": counts(6, 0, 3, 1)}


def along(spec, *names):
    return dict.fromkeys(names, spec)


ROWS = along(P(("a", "b")), "x", "dy", "row_scale", "row_mask")
TILES = along(P("a", "b"), "x", "up", "dy") | along(P("b"), "bias", "up_bias") | {"row_scale": P("a")}
LOCAL = {
    "rows": (PACKED, ROWS),
    "one_scale": (PACKED | {"row_scale": normal(())}, ROWS | {"row_scale": P()}),
    "columns": (SEPARATE, along(P(None, "a"), "x", "up", "dy") | along(P("a"), "bias", "up_bias")),
    "tiles": (SEPARATE, TILES),
    "experts": (SLABS | {"row_scale": normal((24, 1))}, along(P("a"), *SLABS)),
    "grouped_columns": (
        SEPARATE | {"group_sizes": counts(3, 0, 2), "bias": normal((3, 12))},
        along(P(None, "a"), "x", "up", "dy", "bias") | {"up_bias": P("a")},
    ),
}
GATHERED = {
    "packed_columns": (PACKED, along(P("a", "b"), "x", "dy")),
    "grouped_rows": (PACKED | {"group_sizes": counts(3, 0, 2), "bias": normal((3, 24))}, ROWS),
    "counted_rows": (SLABS, along(P("a", "b"), "x", "dy")),
    "only_x": (SEPARATE, {"x": P("a", "b")}),
    "only_bias": (SEPARATE, {"bias": P("a")}),
    "no_rows": (inputs(SWIGLU, (0, 8), bias=F32), along(P("a"), "x", "dy")),
}


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("a", "b"), MESHES[kind])


def shard(arrays, specs, mesh):
    return {name: jax.device_put(a, jax.NamedSharding(mesh, specs.get(name, P()))) for name, a in arrays.items()}


def step(arrays):
    y = jax.eval_shape(lambda: ca.swiglu(**{name: array for name, array in arrays.items() if name != "dy"}))
    if y.sharding is not None and y.sharding.mesh.explicit_axes:
        arrays = arrays | {"dy": jax.sharding.reshard(arrays["dy"], y.sharding)}  # as vjp demands
    return y_and_gradients(ca.swiglu, arrays)


def run_and_list_collectives(function, arrays):
    compiled = jax.jit(function).lower(arrays).compile()
    return compiled(arrays), set(re.findall(r" (all-[a-z-]+|collective-[a-z]+)\(", compiled.as_text()))


def plain_swiglu(a):
    return jax.nn.silu(a["x"] + a["bias"]) * (a["up"] + a["up_bias"]) * a["row_scale"][:, None]


def higher_derivatives(op, arrays):
    def penalty(arrays):
        return sum((g * g).sum() for g in jax.grad(lambda a: jnp.sin(op(a)).sum())(arrays).values())

    return jax.jvp(op, (arrays,), (arrays,))[1], jax.grad(penalty)(arrays)


class OnFourDevices:
    @pytest.fixture(autouse=True)
    def partitioning(self, request):
        """On Auto axes the CPUs stand in for GPUs. With "by_xla" they are partitioned as CPUs are."""
        is_auto = "kind" in request.fixturenames and request.getfixturevalue("kind") in ("auto", "mixed")
        with partitioned_as_for_a_gpu() if is_auto else contextlib.nullcontext():
            yield

    @pytest.mark.parametrize(("kind", "manual"), [(k, None) for k in MESHES] + [("auto", "ab"), ("explicit", "a")])
    @pytest.mark.thorough(unless={"kind": ["auto"]})
    def test_higher_derivatives(self, kind, manual):
        arrays = inputs(SWIGLU, (8, 12), F64, separate=True, bias=F64, up_bias=F64, scale=F64)
        del arrays["dy"]

        def op(arrays):
            return ca.swiglu(**arrays)

        if manual:
            specs = {name: P(*(axis if axis in manual else None for axis in TILES[name])) for name in arrays}
            op = jax.shard_map(op, in_specs=(specs,), out_specs=specs["x"], axis_names=set(manual))
        derivatives = jax.jit(higher_derivatives, static_argnums=0)
        with jax.enable_x64(True):
            expected = derivatives(plain_swiglu, arrays)
            with jax.set_mesh(mesh := mesh_of(kind)):
                got = derivatives(op, shard(arrays, TILES, mesh))
        for one, other in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
            np.testing.assert_allclose(one, other, rtol=1e-10, atol=1e-10)

    # JAX's own gradients are gathered where one array axis is split over an Explicit and an Auto axis.
    @pytest.mark.parametrize(("case", "kind"), [(c, k) for c in LOCAL for k in MESHES if (c, k) != ("rows", "mixed")])
    @pytest.mark.thorough(cover=True)
    def test_shards_stay_where_they_are(self, case, kind):
        arrays, specs = LOCAL[case]
        with jax.set_mesh(mesh := mesh_of(kind)):
            given = shard(arrays, specs, mesh)
            results, collectives = run_and_list_collectives(step, given)
        assert collectives <= {"all-reduce"}
        for name in ("y", "x"):
            assert results[name].sharding.is_equivalent_to(given["x"].sharding, arrays["x"].ndim)
        assert_right(results, SWIGLU, arrays)

    @pytest.mark.parametrize("kind", ["auto", "explicit", "by_xla"])
    @pytest.mark.parametrize("case", GATHERED)
    @pytest.mark.thorough(cover=True)
    def test_any_other_sharding_gives_the_same_results(self, case, kind):
        arrays, specs = GATHERED[case]
        with jax.set_mesh(mesh := mesh_of(kind)):
            assert_right(jax.jit(step)(shard(arrays, specs, mesh)), SWIGLU, arrays)

    @pytest.mark.parametrize("kind", ["auto", "explicit"])
    def test_eager_calls_with_no_mesh_set(self, kind):
        given = shard(SEPARATE, TILES, mesh_of(kind))
        grads = ca.swiglu.backward(**given, return_output=True)
        assert grads.x.sharding.is_equivalent_to(given["x"].sharding, 2)
        assert_right(
            {name: getattr(grads, name) for name in (*SEPARATE.keys() - {"dy", "row_mask"}, "y")}, SWIGLU, SEPARATE
        )

    @pytest.mark.parametrize("kind", ["auto", "by_xla"])
    def test_uneven_shards(self, kind):
        arrays, mesh = inputs(SWIGLU, (7, 8), bias=F32), mesh_of(kind)

        def uneven(arrays):
            x = jax.lax.with_sharding_constraint(arrays["x"], jax.NamedSharding(mesh, P("a")))
            return y_and_gradients(ca.swiglu, arrays | {"x": x})

        assert_right(jax.jit(uneven)(shard(arrays, {}, mesh)), SWIGLU, arrays)

    @pytest.mark.parametrize("kind", ["auto", "explicit"])
    @pytest.mark.parametrize("manual", [{"a", "b"}, {"a"}], ids=["all_axes", "one_axis"])
    @pytest.mark.parametrize("check_vma", [True, False])
    @pytest.mark.thorough(cover=True)
    def test_shard_map(self, kind, manual, check_vma):
        # Without check_vma, JAX itself adds up the shards' gradients, in their own dtype.
        arrays = SEPARATE if check_vma else inputs(SWIGLU, (8, 12), separate=True, bias=F32, up_bias=F32, scale=F32)
        specs = {name: P(*(axis if axis in manual else None for axis in spec)) for name, spec in TILES.items()}

        def wrap(function):
            in_specs = ({name: spec for name, spec in specs.items() if name != "dy"},)
            return jax.shard_map(
                function, in_specs=in_specs, out_specs=specs["x"], axis_names=manual, check_vma=check_vma
            )

        with jax.set_mesh(mesh := mesh_of(kind)):
            given = shard(arrays, TILES, mesh)
            results, collectives = run_and_list_collectives(lambda a: y_and_gradients(ca.swiglu, a, wrap), given)
        assert_right(results, SWIGLU, arrays)
        if len(manual) == 2:  # else shard_map itself gathers along the other axis
            assert collectives == {"all-reduce"}

    def test_counts_are_local_inside_shard_map(self):
        x, specs = PACKED["x"], (P("a"), P("a"))
        with jax.set_mesh(mesh_of("auto")):
            local = jax.shard_map(lambda x, n: ca.swiglu(x, group_sizes=n), in_specs=specs, out_specs=P("a"))
            y = local(jnp.asarray(x), jnp.asarray(counts(1, 3)))
        assert_right({"y": y}, SWIGLU, {"x": x, "dy": PACKED["dy"], "row_mask": counts(1, 0, 0, 0, 1, 1, 1, 0)})

    @pytest.mark.parametrize("kind", ["auto", "explicit"])
    @pytest.mark.parametrize("shared_bias", [True, False])
    @pytest.mark.thorough(cover=True)
    def test_vmap_over_a_sharded_batch(self, kind, shared_bias):
        arrays = inputs(SWIGLU, (4, 6, 8), bias=F32) | ({} if shared_bias else {"bias": normal((4, 16))})
        specs = along(P("a"), "x", "dy") | {"bias": P() if shared_bias else P("a")}
        op = jax.vmap(lambda x, bias: ca.swiglu(x, bias=bias), (0, None if shared_bias else 0))
        with jax.set_mesh(mesh := mesh_of(kind)):
            given = shard(arrays, specs, mesh)
            _, collectives = run_and_list_collectives(lambda a: op(a["x"], a["bias"]), given)
            results = jax.jit(lambda a: y_and_gradients(lambda x, bias: op(x, bias), a))(given)
        assert not (shared_bias and collectives)
        assert_right(results, SWIGLU, arrays)

    def test_a_shared_bias_under_spmd_axis_name(self):
        arrays = inputs(SWIGLU, (4, 6, 8), bias=F32)
        with jax.set_mesh(mesh_of("auto")):
            local = jax.shard_map(lambda x, bias: ca.swiglu(x, bias=bias), in_specs=P(), out_specs=P())
            op = jax.vmap(local, (0, None), spmd_axis_name="a")
            results = jax.jit(lambda a: y_and_gradients(lambda x, bias: op(x, bias), a))(arrays)
        assert_right(results, SWIGLU, arrays)

    def test_different_devices(self):
        x, bias = (jax.device_put(np.ones(8, F32), device) for device in jax.devices()[:2])
        with pytest.raises(ValueError, match=r"swiglu: bias must be on x's device, .*0.*, got .*1"):
            ca.swiglu(x, bias=bias)


if os.environ.get("JAX_NUM_CPU_DEVICES") == "4":

    class TestOnFourDevices(OnFourDevices):
        pass

else:

    def test_on_four_devices():
        source = f"""
            import contextlib, sys, pytest
            with contextlib.redirect_stdout(sys.stderr):
                sys.exit(pytest.main(["-q", "--tb=short", "-p", "no:cacheprovider", {__file__!r}]))
        """
        # XLA's CPU collectives can deadlock when it has no more threads than devices.
        cpus = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": 4, "PJRT_NPROC": 16, "XLA_FLAGS": quick_xla_flags()}
        finish(start(source, **cpus, PYTEST_ADDOPTS=""))
