"""JAX's transformations, on its default device."""

import dataclasses
import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cupy_act as ca
from cupy_act._core.arrays import Spec
from cupy_act._core.family import family_of
from cupy_act._families.activation.family import ActivationForward
from cupy_act._frameworks import run
from tests.support.capsules import Foreign
from tests.support.cases import BF16, F16, F32, F64, SILU, SWIGLU, inputs, normal, ones_and_twos
from tests.support.checks import FIELDS, assert_results, without_dy
from tests.support.compare import assert_about, assert_matches, assert_same_bits
from tests.support.processes import finish, start

pytestmark = pytest.mark.bridge


def put(arrays):
    return {name: jnp.asarray(array) for name, array in arrays.items()}


def y_and_gradients(op, arrays, wrap=lambda f: f, **options):
    """Through `jax.vjp`, under the names that the reference uses."""
    floats = {name: array for name, array in arrays.items() if name in FIELDS}
    rest = {name: array for name, array in without_dy(arrays).items() if name not in FIELDS}
    y, pull_back = jax.vjp(wrap(lambda floats: op(**floats, **rest, **options)), floats)
    return {"y": y, **pull_back(arrays["dy"])[0]}


def assert_right(results, subject, arrays, **options):
    assert_results(jax.tree.map(np.asarray, results), subject.expected(arrays, **options), arrays)


def kernel_calls(function, *arguments):
    """The lines of the program for CUDA that call a kernel."""
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    return [line for line in text.splitlines() if "custom_call @cupy_act(" in line]


def counts(*values):
    return np.array(values, np.int32)


FULL = inputs(SWIGLU, (6, 24), bias=F32, scale=F32, mask=bool)
SLABS = inputs(SWIGLU, (3, 4, 8), scale=F32)
CASES = {
    "full": FULL,
    "mixed_precision": inputs(SWIGLU, (2, 5, 16), BF16, bias=F32, scale=F32),
    "separate": inputs(SWIGLU, (300, 15), F16, separate=True, bias=F16, up_bias=F32),
    "flat_scale": SLABS | {"row_scale": normal((12, 1))},
    "one_scale": SLABS | {"row_scale": normal(())},
    "groups": FULL | {"group_sizes": counts(2, 0, 3), "bias": normal((3, 48))},
    "slabs": SLABS | {"row_counts": counts(4, 0, 2), "bias": normal((3, 16))},
    "one_slab": FULL | {"row_counts": counts(4)},
    "no_rows": inputs(SWIGLU, (0, 8), bias=F32, scale=F32),
}


@pytest.mark.parametrize("case", CASES)
def test_gradients_under_jit(case):
    results = jax.jit(lambda arrays: y_and_gradients(ca.swiglu, arrays, limit=2))(put(CASES[case]))
    assert all(result.devices() == {jax.devices()[0]} for result in results.values())
    assert_right(results, SWIGLU, CASES[case], limit=2)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["eager", "jit", "checkpoint"])
def test_gradients_around(wrap):
    assert_right(y_and_gradients(ca.swiglu, put(FULL), wrap), SWIGLU, FULL)


def test_with_jit_disabled():
    with jax.disable_jit():
        assert_right(y_and_gradients(ca.swiglu, put(FULL)), SWIGLU, FULL)


def test_float64_and_rank_0():
    arrays = {"x": normal((), F64), "dy": normal((), F64, 1)}
    with jax.enable_x64(True):
        assert_right(y_and_gradients(ca.silu, put(arrays)), SILU, arrays)


def test_grads_is_a_pytree():
    grads = jax.jit(lambda arrays: ca.swiglu.backward(**arrays, return_output=True))(put(FULL))
    assert grads.up is None
    assert_right({name: getattr(grads, name) for name in ("x", "bias", "row_scale", "y")}, SWIGLU, FULL)


def test_only_needed_gradients_are_computed():
    a = put(FULL)
    (call,) = kernel_calls(jax.grad(lambda b: ca.swiglu(a["x"], bias=b, row_scale=a["row_scale"]).sum()), a["bias"])
    assert "dbias" in call
    assert "dx" not in call
    assert "drow_scale" not in call


def test_residuals_are_the_inputs():
    a = put(FULL)
    _, pull_back = jax.vjp(lambda x, bias: ca.swiglu(x, bias=bias), a["x"], a["bias"])
    kept = {array.unsafe_buffer_pointer() for array in jax.tree.leaves(pull_back)}
    assert kept == {a["x"].unsafe_buffer_pointer(), a["bias"].unsafe_buffer_pointer()}


def batch_of(arrays, names):
    """Three examples that differ in `names`, and the arguments and axes for vmap."""
    examples = [arrays | {name: np.roll(arrays[name], shift) for name in names} for shift in range(3)]
    stacked = arrays | {name: np.stack([example[name] for example in examples], -1) for name in names}
    return examples, put(stacked), ({name: -1 if name in names else None for name in arrays},)


@pytest.mark.parametrize(
    ("case", "names"),
    [
        ("full", ("x", "dy")),
        ("full", ("row_scale",)),
        ("full", ("bias",)),
        ("flat_scale", ("dy",)),
        ("one_scale", ("x", "row_scale")),
        ("groups", ("x", "group_sizes")),
        ("slabs", ("x", "row_counts")),
        ("one_slab", ("x",)),
    ],
)
@pytest.mark.thorough(one_in=2)
def test_vmap_of_grad(case, names):
    examples, stacked, axes = batch_of(CASES[case], names)
    results = jax.jit(jax.vmap(lambda arrays: y_and_gradients(ca.swiglu, arrays), axes))(stacked)
    for i, example in enumerate(examples):
        assert_right({name: np.asarray(result)[i] for name, result in results.items()}, SWIGLU, example)


def test_grad_of_vmap():
    arrays = CASES["mixed_precision"]

    def op(x, bias, row_scale):
        return jax.vmap(jax.vmap(lambda x, scale: ca.swiglu(x, bias=bias, row_scale=scale)))(x, row_scale)

    assert_right(jax.jit(lambda arrays: y_and_gradients(op, arrays))(put(arrays)), SWIGLU, arrays)


def test_vmap_over_rows_is_one_kernel():
    a = put(CASES["mixed_precision"])
    batched = jax.vmap(lambda x: ca.swiglu(x, bias=a["bias"], row_scale=a["row_scale"][0]))
    (call,) = kernel_calls(batched, a["x"])
    assert "2x5x16xbf16" in call


def test_scan():
    arrays = CASES["mixed_precision"]

    def op(x, bias, row_scale):
        step = jax.checkpoint(lambda b, row: (b, ca.swiglu(row[0], bias=b, row_scale=row[1])))
        return jax.lax.scan(step, bias, (x, row_scale))[1]

    assert_right(y_and_gradients(op, put(arrays)), SWIGLU, arrays)


def test_options_are_never_stale():
    x = jnp.full((1, 2), 20.0)
    jitted = jax.jit(lambda x, limit: ca.swiglu(x, limit=limit), static_argnums=1)
    for limit, y in [(3, 8.5732), (5, 24.8327), (7, 48.9554), (3, 8.5732)]:
        assert_about(np.asarray(ca.swiglu(x, limit=limit)), y, 4)
        assert_about(np.asarray(jitted(x, limit)), y, 4)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"bias": np.zeros(7, F32)}, ValueError, r"swiglu: bias must have shape \(8,\), got \(7,\)"),
        ({"row_mask": np.zeros(4, F32)}, TypeError, "swiglu: row_mask must have dtype"),
        ({"group_sizes": [3, 2]}, ValueError, "swiglu: group_sizes must add up to at most 4"),
        ({"group_sizes": np.array([2**32, 0])}, ValueError, "swiglu: group_sizes must add up to at most 4"),
        ({"interleave": 3}, ValueError, "swiglu: interleave must divide"),
        ({"padding": "keep"}, ValueError, "needs out"),
        ({"out": np.zeros((4, 4), F32)}, TypeError, "swiglu: out cannot be used with JAX"),
    ],
)
def test_errors(wrap, keywords, error, message):
    with pytest.raises(error, match=message):
        wrap(lambda x: ca.swiglu(x, **keywords))(jnp.ones((4, 8)))


def test_a_traced_option_is_refused():
    with pytest.raises(TypeError, match="limit"):
        jax.jit(lambda x, limit: ca.swiglu(x, limit=limit))(jnp.ones((4, 8)), 3.0)


def test_float64_results_need_x64():
    with pytest.raises(TypeError, match=r"swiglu: .*jax_enable_x64"):
        ca.swiglu(jnp.ones((4, 8)), out_dtype="float64")


def test_counts_on_the_host_are_checked_and_traced_ones_cut():
    arrays = FULL | {"group_sizes": counts(-1, 4, 9)}
    with pytest.raises(ValueError, match="must not be negative"):
        ca.swiglu(jnp.asarray(FULL["x"]), group_sizes=jax.device_put(arrays["group_sizes"], jax.devices("cpu")[0]))
    assert_right(jax.jit(lambda arrays: y_and_gradients(ca.swiglu, arrays))(put(arrays)), SWIGLU, arrays)


def test_numpy_arrays_and_lists():
    mask = FULL["row_mask"] * 2**32  # 0 when cut to 32 bits
    others = {"bias": FULL["bias"].astype(F64), "row_scale": FULL["row_scale"].tolist(), "row_mask": mask}
    y = ca.swiglu(jnp.asarray(FULL["x"]), **others, group_sizes=[2, 3])
    assert_right({"y": y}, SWIGLU, FULL | {"group_sizes": counts(2, 3)})


def test_numpy_x_with_a_traced_bias():
    arrays = inputs(SWIGLU, (6, 8), bias=F32)
    _, pull_back = jax.vjp(lambda bias: ca.swiglu(arrays["x"], bias=bias), jnp.asarray(arrays["bias"]))
    assert_right({"bias": pull_back(arrays["dy"])[0]}, SWIGLU, arrays)


def test_other_frameworks_arrays():
    import torch

    arrays = inputs(SWIGLU, (6, 8), bias=F32)
    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    x, bias = jnp.asarray(arrays["x"]), torch.tensor(arrays["bias"].repeat(2), device=device)[::2]
    for lent in (bias, Foreign(bias)):
        assert_right({"y": ca.swiglu(x, bias=lent)}, SWIGLU, arrays)
    with pytest.raises((TypeError, ValueError), match=r"swiglu: bias.*grad"):
        ca.swiglu(x, bias=bias.requires_grad_())


@dataclasses.dataclass(frozen=True, kw_only=True)
class Saving(ActivationForward):
    """Has a result without a gradient, and keeps a float16 x for backward."""

    kind = "test_jax_saving"
    saves: bool = False
    strided: bool = False

    def outputs(self, inputs):
        x = inputs["x"]
        saved = {"saved_x": x._replace(dtype="float16")} if self.saves else {}
        return super().outputs(inputs) | {"extra": Spec(x.shape, x.dtype, (1, 4) if self.strided else None)} | saved

    def axes(self, inputs):
        axes = super().axes(inputs)
        return axes._replace(labels={**axes.labels, "extra": axes.labels["x"], "saved_x": axes.labels["x"]})

    def compute(self, work):
        for name in work.results.keys() & {"extra", "saved_x"}:
            work.put(name, work.xp.convert(work.arrays["x"], work.results.pop(name).dtype))
        super().compute(work)

    def for_training(self):
        return dataclasses.replace(self, saves=True)


def test_a_family_with_more_results():
    family = Saving(**vars(family_of(ca.silu._plain_call)))
    with jax.default_device(jax.devices("cpu")[0]):
        x = jnp.asarray(normal((4, 8)))
        results, pull_back = jax.vjp(lambda x: run(family.text, {"x": x}, {}), x)
        assert set(results) == {"y", "extra"}
        (saved,) = jax.tree.leaves(pull_back)
        assert_same_bits(np.asarray(saved), np.asarray(x).astype(F16))
        assert not jax.grad(lambda x: run(family.text, {"x": x}, {})["extra"].sum())(x).any()
        with pytest.raises(ValueError, match="silu: JAX arrays have no strides"):
            run(dataclasses.replace(family, strided=True).text, {"x": x}, {})


def test_threads():
    def work(seed):
        arrays = FULL | {"x": normal((6, 48), seed=seed)}
        assert_right({"y": ca.swiglu(**put(without_dy(arrays)))}, SWIGLU, arrays)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(40)))


def test_nothing_leaks():
    def work(count):
        for _ in range(count):
            ca.swiglu(jnp.asarray(ones_and_twos((2,), 4))).block_until_ready()
        gc.collect()
        return len(jax.live_arrays()), tracemalloc.get_traced_memory()[0]

    work(1)
    tracemalloc.start()
    try:
        before, after = work(200), work(1000)
    finally:
        tracemalloc.stop()
    assert after[0] == before[0]
    assert after[1] - before[1] < 32_000


def test_exit_with_calls_in_flight():
    source = """
        import jax, cupy_act as ca
        x = jax.numpy.ones((512, 1024))
        for _ in range(30):
            x = ca.silu(x)
        del x
        print("queued")
    """
    assert finish(start(source)) == "queued"


@pytest.mark.gpu
def test_a_bias_on_the_cpu_does_not_pull_x_off_the_gpu():
    bias = jax.device_put(np.zeros(8, F32), jax.devices("cpu")[0])
    with pytest.raises(ValueError, match=r"swiglu: bias must be on x's device, cuda:0, got .*(cpu|CPU)"):
        ca.swiglu(jnp.ones((4, 8)), bias=bias)


@pytest.mark.gpu
def test_command_buffers_replay_with_new_buffers_and_values(monkeypatch):
    from cupy_act._cuda.gpu import gpu
    from tests.emulator import config_at

    launches, launch = [], gpu(0).launch

    def spy(*arguments):
        launches.append(gpu(0).is_capturing(config_at(arguments[0]).stream))
        return launch(*arguments)

    monkeypatch.setattr(gpu(0), "launch", spy)
    options = {"xla_gpu_graph_min_graph_size": 1}
    step = jax.jit(lambda arrays: y_and_gradients(ca.swiglu, arrays), compiler_options=options)
    held = []
    for seed in range(24):
        arrays = inputs(SWIGLU, (700, 64), scale=F32) | {"x": normal((700, 128), seed=seed), "bias": normal((2, 128))}
        arrays["group_sizes"] = counts(10 * seed, 300)
        given = put(arrays)
        results = step(given)
        for name, expected in SWIGLU.expected(arrays).items():
            assert_matches(np.asarray(results[name]), expected, name)
        if seed < 8:
            held.append((given, results))  # these runs get new addresses, and the later ones old addresses again
    assert any(launches), "XLA recorded no command buffer"


@pytest.mark.parametrize("made", ["ca.Grads(x=1.0, y=2.0)", "ca.Quantized(1.0, 2.0, format=ca.FP8())"])
@pytest.mark.thorough(one_in=2)
def test_containers_are_pytrees_before_any_call(made):
    code = f"""
        import sys
        import cupy_act as ca

        {made}
        assert "jax" not in sys.modules
        import jax

        print(jax.tree.leaves({made}))
        ca.silu(jax.numpy.ones(2))  # loading the bridge does not register them again
    """
    assert finish(start(code)) == "[1.0, 2.0]"


@pytest.mark.parametrize("op", [ca.swiglu, ca.l2_norm], ids=repr)
def test_an_op_has_a_name_as_a_function_does(op):
    x = jnp.ones((2, 8))
    assert op.__name__ == op.name
    assert_same_bits(np.asarray(jax.named_call(op)(x)), np.asarray(op(x)))
