"""Programs that outlive a process: those that are exported, and those in JAX's persistent cache."""

import dataclasses
import hashlib
import itertools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

import cupy_act as ca
from cupy_act._core.arrays import Spec, View
from cupy_act._core.family import family_of
from cupy_act._core.plan import Target
from cupy_act._frameworks.jax import batching, custom_call, partitioning
from tests.emulator import SMALL_GPU
from tests.frameworks.test_jax import assert_right
from tests.frameworks.test_jax_handler import lowered_as_for_a_gpu
from tests.support.cases import F32, SWIGLU, normal
from tests.support.compare import assert_same_bits
from tests.support.processes import finish, start
from tests.support.sampling import sample
from tests.support.thrift import quick_xla_flags

ALLOWED = [jax.export.DisabledSafetyCheck.custom_call(name) for name in ("cupy_act", "cupy_act_sharded")]
STAR = ca.define("star", lambda x: x * x + x)


def with_gradients(op, **keywords):
    def step(*arrays):
        y, pull_back = jax.vjp(lambda *arrays: op(*arrays, **keywords), *arrays)
        return y, pull_back(y)

    return step


def quantized(format):
    def step(x):
        q = ca.swiglu.quantize(x, format=format)
        return q.data, q.scale, q.dequantize()

    return step


def in_both_directions(format, transposed):
    def step(x, bias):
        q = ca.swiglu.quantize(x, bias=bias, format=format, transposed=transposed)
        grads = ca.silu.backward(x, x, bias=bias, format=format, transposed=transposed)
        return jax.tree.leaves((q, grads, q.transposed.dequantize()))

    return step


def quantized_norm(x, weight):
    return jax.tree.leaves(ca.rms_norm.quantize(x, weight, format=ca.FP8(block=(128, 128))))


def sizes(count, size):
    return jnp.full(count, size, jnp.int32)


def biased(x, bias, row_scale, **counts):
    return ca.swiglu(x, bias=bias, row_scale=row_scale, **counts)


def packed_conv(x, weight, bias):
    return ca.causal_conv1d(x, weight, bias, cu_seqlens=jnp.arange(41, dtype=jnp.int32))


# Each step, and its arrays' shapes for t rows of w columns.
STEPS = {
    "bias": (with_gradients(biased), lambda t, w: [(t, w), (w,), (t,)]),
    "one_scale": (with_gradients(biased), lambda t, w: [(t, w), (w,), ()]),
    "groups": (
        with_gradients(lambda *arrays: biased(*arrays, group_sizes=sizes(40, 2))),
        lambda t, w: [(t, w), (40, w), (t,)],
    ),
    "slabs": (
        with_gradients(lambda *arrays: biased(*arrays, row_counts=sizes(arrays[0].shape[0], 1))),
        lambda t, w: [(t, 2, w), (w,), (t, 2)],
    ),
    "defined": (with_gradients(STAR), lambda t, w: [(t, w)]),
    "conv": (with_gradients(ca.causal_conv1d), lambda t, w: [(t, 3, w), (w, 4), (w,)]),
    "packed_conv": (with_gradients(packed_conv), lambda t, w: [(1, t, w), (w, 8), (w,)]),
    "l2_norm": (with_gradients(ca.l2_norm), lambda t, w: [(t, w)]),
    "gated_rms_norm": (with_gradients(ca.gated_rms_norm), lambda t, w: [(t, w), (t, w), (w,)]),
    "grouped_rms_norm": (with_gradients(ca.rms_norm), lambda t, w: [(t, 5, w), (5, w)]),
    "one_row": (with_gradients(ca.gated_rms_norm), lambda t, w: [(t,), (t,), (t,)]),
    "decay_gate": (with_gradients(ca.decay_gate), lambda t, w: [(t, w), (2,), (w,)]),
    "blocks": (quantized(ca.FP8()), lambda t, w: [(t, w)]),
    "tensor": (quantized(ca.FP8(block="tensor")), lambda t, w: [(t, w)]),
    "swizzled": (quantized(ca.MXFP8(scale_layout="swizzled")), lambda t, w: [(t, w)]),
    "both_blocks": (in_both_directions(ca.FP8(), ca.MXFP8(scale_layout="swizzled")), lambda t, w: [(t, w), (w,)]),
    "both_rows": (in_both_directions(ca.FP8(block="row"), ca.FP8(block="row")), lambda t, w: [(t, w), (w,)]),
    "quantized_norm": (quantized_norm, lambda t, w: [(t, w), (w,)]),
}

ONE_PER_FAMILY = ["groups", "conv", "gated_rms_norm", "decay_gate", "blocks", "both_rows"]
SCALES_SPAN_ROWS = "tensor", "swizzled", "both_blocks", "both_rows", "quantized_norm"


def arrays_for(case, rows, width=16):
    return [jnp.asarray(normal(shape, seed=seed)) for seed, shape in enumerate(STEPS[case][1](rows, width))]


def exported_for_any_rows(case, platform, allowed=ALLOWED[:1]):
    step, shapes = STEPS[case]
    specs = [jax.ShapeDtypeStruct(shape, F32) for shape in shapes(*jax.export.symbolic_shape("t"), 16)]
    return jax.export.export(jax.jit(step), platforms=[platform], disabled_checks=allowed)(*specs)


def assert_same_results(got, expected):
    for one, other in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert_same_bits(np.asarray(one), np.asarray(other))


def check_any_rows(case, exported, rows, **options):
    for count in rows:
        arrays = arrays_for(case, count)
        assert_same_results(jax.jit(exported.call, **options)(*arrays), jax.jit(STEPS[case][0])(*arrays))


@pytest.mark.parametrize("case", STEPS)
def test_symbolic_rows_export_for_cuda(case):
    assert re.search(r"custom_call @cupy_act\(.*workspace", exported_for_any_rows(case, "cuda").mlir_module())


@pytest.mark.parametrize("case", STEPS)
@pytest.mark.thorough(unless={"case": ONE_PER_FAMILY})
def test_symbolic_rows_run_on_the_cpu(case):
    with jax.default_device(jax.devices("cpu")[0]):
        check_any_rows(case, exported_for_any_rows(case, "cpu"), [90])


def test_symbolic_rows_run_on_the_emulator():
    allowed = [jax.export.DisabledSafetyCheck.custom_call("emulated_gpu")]
    with jax.default_device(jax.devices("cpu")[0]), lowered_as_for_a_gpu(sizes=SMALL_GPU):
        exported = exported_for_any_rows("bias", "cpu", allowed)
        assert "custom_call @emulated_gpu" in exported.mlir_module()
        check_any_rows("bias", exported, [600, 700])


@pytest.mark.gpu
@pytest.mark.parametrize("case", STEPS)
def test_symbolic_rows_run_on_a_gpu(case):
    """The exported program runs first, so its kernels are loaded when XLA may be recording a command buffer."""
    options = {"xla_gpu_graph_min_graph_size": 1}
    check_any_rows(case, exported_for_any_rows(case, "cuda"), [90, 5000], compiler_options=options)


@pytest.mark.parametrize("case", STEPS)
@pytest.mark.thorough(unless={"case": ONE_PER_FAMILY})
def test_no_plan_outgrows_the_workspace_of_symbolic_sizes(case, monkeypatch):
    calls, call_sharded = [], batching.call_sharded

    def spy(family, arrays):
        calls.append((family, custom_call.specs_of(arrays)))
        return call_sharded(family, arrays)

    monkeypatch.setattr(batching, "call_sharded", spy)
    jax.clear_caches()
    step, shapes = STEPS[case]
    with jax.enable_x64(True):
        for rows, width, dtype in itertools.product(
            (1, 130, 40_000, 9_000_001), (2, 1030, 4102, 57344, 4_000_002), (jnp.bfloat16, jnp.float64)
        ):
            jax.eval_shape(step, *(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes(rows, width)))
        assert calls
        for (family, inputs), target in itertools.product(calls, (Target(), SMALL_GPU)):
            specs = inputs | custom_call.results_of(family, inputs)
            plan = family.plan({name: View.of(name, spec) for name, spec in specs.items()}, frozenset(), target)
            assert plan.workspace_bytes <= custom_call.workspace_bound(family, inputs, target), (inputs, target)


@pytest.mark.parametrize("count", [1, 3, 64])
@pytest.mark.parametrize("experts", [None, "groups", "slabs"])
@pytest.mark.thorough(cover=True)
def test_nor_with_the_gradients_of_parameters(count, experts):
    op = ca.define("many", lambda x, **given: x * sum(given.values()), **{f"p{i}": 1 for i in range(count)})
    family = family_of(op._plain_call)
    names = family.parameter_inputs
    family = family.backward(("x", "bias", *names), "bfloat16")
    sizes = itertools.product((1, 130, 400_001), (1, 6, 1030, 57344), (Target(), SMALL_GPU), ((1, 1), (1, 0), (0, 0)))
    for rows, width, target, has_columns in sizes:
        x = Spec((rows, 2, width) if experts == "slabs" else (rows, width), "bfloat16")
        inputs = {"x": x, "dy": x, "bias": Spec((width,), "float32")}
        if experts == "groups":
            inputs["group_sizes"] = Spec((40,), "int32")
        for position, name in enumerate(names):  # the first alone is per expert, but it cuts the bands of all
            leading = {"groups": (40,), "slabs": (rows,)}.get(experts, ()) * (position == 0)
            inputs[name] = Spec((*leading, width if has_columns[position % 2] else 1), "float32")
        specs = inputs | custom_call.results_of(family, inputs)
        plan = family.plan({name: View.of(name, spec) for name, spec in specs.items()}, frozenset(), target)
        assert plan.workspace_bytes <= custom_call.workspace_bound(family, inputs, target), (inputs, target)
        assert all(launch.kernel.size <= 4096 for launch in plan.launches)


def test_a_stored_program_that_has_the_custom_call_for_the_cpu():
    """An earlier release exported this step. The file has its module alone, so that reading needs no flatbuffers."""
    stored = (Path(__file__).parents[1] / "data" / "stored" / "jax_step.mlirbc").read_bytes()
    step = jax.jit(with_gradients(lambda x, bias: ca.swiglu(x, bias=bias)))
    arrays = {"x": normal((96, 16)), "bias": normal(16, seed=1)}
    with jax.default_device(jax.devices("cpu")[0]):
        exported = jax.export.export(step, platforms=["cpu"])(*arrays.values())
        loaded = dataclasses.replace(exported, mlir_module_serialized=stored)
        assert loaded.mlir_module().count("custom_call @cupy_act(") == 2
        y, (dx, dbias) = loaded.call(*arrays.values())
    assert_right({"y": y, "x": dx, "bias": dbias}, SWIGLU, arrays | {"dy": np.asarray(y)})


def placed(case, mesh):
    """With the rows sharded."""
    specs = [jax.P(*("rows" if size == 96 else None for size in shape)) for shape in STEPS[case][1](96, 16)]
    return [
        jax.device_put(a, jax.NamedSharding(mesh, spec)) for a, spec in zip(arrays_for(case, 96), specs, strict=True)
    ]


def mesh_of(kind):
    return jax.make_mesh((jax.device_count(),), ("rows",), (jax.sharding.AxisType[kind],))


def run_a_cached_step(folder, kind):
    """Prints the bytes' digest, and the number of hits in the cache."""
    cases = ("bias", "defined", "conv", "l2_norm", "gated_rms_norm", "decay_gate", "blocks")
    arrays = {case: placed(case, mesh_of(kind)) for case in cases}
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))

    def cached_step(arrays):
        return [STEPS[case][0](*arrays[case]) for case in cases]

    results = jax.jit(cached_step)(arrays)
    hits = events.count("/jax/compilation_cache/cache_hits")
    print(hashlib.sha256(b"".join(np.asarray(a).tobytes() for a in jax.tree.leaves(results))).hexdigest(), hits)


def on_cpus(count, call, before="", **environment):
    """Several CPUs stand in for several GPUs, so they get the placeholder."""
    # XLA's CPU collectives can deadlock when it has no more threads than devices.
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": count, "PJRT_NPROC": 16}
    environment["XLA_FLAGS"] = quick_xla_flags()
    source = f"""
        from {__name__} import *
        from tests.frameworks.test_jax_handler import partitioned_as_for_a_gpu

        with partitioned_as_for_a_gpu():
            {call}
    """
    return finish(start(before, source, **environment))


def check_one_entry(folder, run):
    (first, misses), (second, hits) = (run(PYTHONHASHSEED=seed).split() for seed in (1, 2))
    assert (first, misses, hits) == (second, "0", "1")
    assert len(list(Path(folder).glob("jit_cached_step-*-cache"))) == 1


@pytest.mark.thorough
@pytest.mark.parametrize(("devices", "kind"), [(1, "Auto"), (2, "Auto"), (2, "Explicit")])
def test_two_processes_share_one_cache_entry(tmp_path, devices, kind):
    call = f"run_a_cached_step({str(tmp_path)!r}, {kind!r})"
    check_one_entry(tmp_path, lambda **environment: on_cpus(devices, call, **environment))


@pytest.mark.gpu
def test_two_processes_share_one_cache_entry_on_a_gpu(tmp_path):
    source = f"from {__name__} import *; run_a_cached_step({str(tmp_path)!r}, 'Auto')"
    check_one_entry(tmp_path, lambda **environment: finish(start(source, **environment)))


def collectives_of(function, *arguments):
    text = jax.jit(function).lower(*arguments).compile().as_text()
    return set(re.findall(r" (all-[a-z-]+?|collective-[a-z]+)(?:-start|-done)?\(", text))


def export_sharded_steps():
    for case, kind in sample(itertools.product(STEPS, ("Auto", "Explicit")), 7):
        step, arrays = jax.jit(STEPS[case][0]), placed(case, mesh_of(kind))
        exported = jax.export.export(step, platforms=["cpu", "cuda"], disabled_checks=ALLOWED)(*arrays)
        with jax.set_mesh(mesh_of(kind)):
            assert_same_results(jax.jit(exported.call)(*arrays), step(*arrays))
            if case not in ("groups", "packed_conv", "one_row", *SCALES_SPAN_ROWS):
                assert collectives_of(exported.call, *arrays) <= {"all-reduce"}, (case, kind)

    def for_any_rows(mesh):
        rows = jax.NamedSharding(mesh, jax.P("rows"))
        x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2 * t, 16"), F32, sharding=rows)
        return jax.export.export(jax.jit(ca.swiglu), disabled_checks=ALLOWED)(x)

    for kind in ("Auto", "Explicit"):
        with pytest.raises(ValueError, match="swiglu: symbolic sizes cannot be used on several devices"):
            for_any_rows(mesh_of(kind))
        one = jax.make_mesh((1,), ("rows",), (jax.sharding.AxisType[kind],))
        (x,) = placed("l2_norm", one)
        assert_same_results(for_any_rows(one).call(x), ca.swiglu(x))

    for kind in ("Auto", "Explicit"):  # no custom call is allowed
        jax.export.export(jax.jit(STEPS["bias"][0]), platforms=["tpu"])(*placed("bias", mesh_of(kind)))
    print("exported")


def test_a_sharded_step_exports():
    assert on_cpus(2, "export_sharded_steps()") == "exported"


def keep_tiles_local(*shapes):
    step = with_gradients(lambda x, up, bias: ca.swiglu(x, up, bias=bias))
    arrays = [normal(shape, seed=seed) for seed, shape in enumerate([(12, 24), (12, 24), (24,)])]
    y, (dx, dup, dbias) = jax.jit(step)(*arrays)
    splits = ["ab", "ba", ("b", None), (("b", "a"), None), (None, "a")]
    for shape, (rows, columns) in sample(itertools.product(shapes, splits), 3):
        mesh = jax.make_mesh(shape, ("a", "b"), (jax.sharding.AxisType.Auto,) * 2)
        specs = [jax.P(rows, columns), jax.P(rows, columns), jax.P(columns)]
        given = jax.device_put(arrays, [jax.NamedSharding(mesh, spec) for spec in specs])
        assert collectives_of(step, *given) <= {"all-reduce"}, (shape, rows, columns)
        got, (*got_dx, got_dbias) = jax.jit(step)(*given)
        assert_same_results((got, got_dx), (y, dx, dup))
        assert (
            abs(np.asarray(got_dbias) - dbias) <= 12 * 2.0**-23 * abs(dx).sum(0)
        ).all()  # 12 terms, in another order
    print("local")


@pytest.mark.parametrize("shardy", [1, 0])
def test_shards_stay_local_on_meshes_of_any_shape(shardy):
    assert on_cpus(6, "keep_tiles_local((2, 3), (3, 2), (1, 6))", JAX_USE_SHARDY_PARTITIONER=shardy) == "local"


@pytest.mark.parametrize(
    "change", ["del xla_bridge.register_plugin_callbacks", "mlir.build_mlir_module_helper = lambda: None"]
)
@pytest.mark.thorough
def test_shards_stay_local_when_a_private_name_has_changed(change):
    before = f"""
        from jax._src import xla_bridge
        from jax._src.interpreters import mlir

        build = mlir.build_mlir_module_helper
        {change}
        import cupy_act._frameworks.jax
        mlir.build_mlir_module_helper = build  # JAX's own partitioning needs it
    """
    assert on_cpus(4, "keep_tiles_local((2, 2)); print(partitioning.IS_REGISTERED)", before) == "local\nFalse"


def test_the_first_call_may_be_inside_shard_map():
    source = """
        import jax, cupy_act as ca

        with jax.set_mesh(jax.make_mesh((3,), ("axis0",))):
            jax.shard_map(ca.silu, in_specs=jax.P(), out_specs=jax.P())(jax.numpy.ones(4))
        print(ca._frameworks.jax.partitioning.IS_REGISTERED)
    """
    assert finish(start(source, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=3)) == "True"


def compile_for_two_gpus():
    assert partitioning.IS_REGISTERED
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("rows",))
    specs = [((96, 16), jax.P("rows")), ((16,), jax.P()), ((96,), jax.P("rows"))]
    arrays = [jax.ShapeDtypeStruct(shape, F32, sharding=jax.NamedSharding(mesh, spec)) for shape, spec in specs]
    text = jax.jit(STEPS["bias"][0]).lower(*arrays).compile().as_text()
    calls = [line for line in text.splitlines() if 'custom_call_target="cupy_act"' in line]
    assert len(calls) == 2, text
    assert all("f32[48,16]" in line for line in calls), text
    assert "all-reduce" in text
    assert "all-gather" not in text
    print("local")


@pytest.mark.gpu
def test_the_gpu_s_compiler_keeps_rows_local():
    """JAX pretends that a second host has a GPU, which is enough to compile."""
    before = "import jax; jax.config.update('jax_mock_gpu_topology', '2x1x1')"
    source = f"from {__name__} import *; compile_for_two_gpus()"
    assert finish(start(before, source, XLA_FLAGS="--xla_gpu_shard_autotuning=false")) == "local"
