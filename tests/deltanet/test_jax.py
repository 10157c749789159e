"""The four ops under JAX's transformations."""

import re

import jax
import numpy as np
import pytest
from jax import P

import cupy_act as ca
from tests.deltanet.cases import (
    FIELDS,
    conv,
    decay,
    grouped,
    l2,
    named,
    on_each_kind,
    packed,
    resumed,
    rms,
    ungated,
    with_ids,
)
from tests.deltanet.reference import new_history
from tests.deltanet.test_conv_serving import Pooled
from tests.frameworks.test_jax_handler import partitioned_as_for_a_gpu
from tests.support.backends import Jax
from tests.support.cases import STAR_RELU, normal
from tests.support.compare import assert_same_bits
from tests.support.processes import finish, start
from tests.support.sampling import sample
from tests.support.thrift import quick_xla_flags

JAX = Jax()
bridge = pytest.mark.bridge


def y_and_gradients(op, given, **options):
    floats = {name: array for name, array in given.items() if name in FIELDS}
    rest = {name: array for name, array in given.items() if name not in (*FIELDS, "dy")}
    y, back = jax.vjp(lambda floats: op(**floats, **rest, **options), floats)
    return {"y": y, **back(given["dy"])[0]}


def run_jitted(case):
    return jax.device_get(jax.jit(lambda a: y_and_gradients(case.op, a, **case.keywords))(JAX.put_all(case.arrays)))


@bridge
@on_each_kind
def test_jit_of_grad(make):
    case = make()
    case.assert_right(run_jitted(case))


@on_each_kind
def test_the_residuals_are_the_inputs(make):
    case = make()
    given = JAX.put_all(case.inputs)
    floats = {name: given.pop(name) for name in case.differentiable}
    _, back = jax.vjp(lambda floats: case.op(**floats, **given), floats)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(back)) == sum(array.nbytes for array in case.inputs.values())


def test_options_are_never_stale():
    for value in (0.5, 2.0, 0.5):
        case = rms().using(eps=value, weight_offset=value, activation=STAR_RELU if value > 1 else None)
        case.assert_right(run_jitted(case))


def test_grads_are_a_pytree():
    case = packed()
    grads = jax.jit(lambda given: ca.causal_conv1d.backward(**given, return_output=True))(JAX.put_all(case.arrays))
    case.assert_right({name: JAX.get(getattr(grads, name)) for name in (*case.differentiable, "y")})


@named(conv, packed, l2, rms, grouped, decay)
@pytest.mark.parametrize("mapped", [pytest.param("x", marks=bridge), "all"])
@pytest.mark.thorough(cover=True)
def test_vmap_of_grad(make, mapped):
    first = make()
    names = ["x", "dy"] if mapped == "x" else [*first.differentiable, "dy"]
    changed = {name: normal(first.arrays[name].shape, first.arrays[name].dtype, 9 + i) for i, name in enumerate(names)}
    if make is packed and mapped == "all":
        changed["cu_seqlens"] = np.array([0, 9, 9, 9, 30, 37], np.int32)
    cases, shared = [first, first.having(**changed)], JAX.put_all(first.arrays)
    stacked = {name: JAX.put(np.stack([case.arrays[name] for case in cases])) for name in changed}
    results = jax.device_get(
        jax.jit(jax.vmap(lambda own: y_and_gradients(first.op, shared | own, **first.keywords)))(stacked)
    )
    for number, case in enumerate(cases):
        case.assert_right({name: result[number] for name, result in results.items()})


@bridge
def test_decoding_in_a_scan():
    case = conv((3, 9, 64), history=4)
    given = JAX.put_all(case.inputs)

    def step(state, x):
        return ca.causal_conv1d(x, given["weight"], given["bias"], history=state, return_history=True)[::-1]

    state, y = jax.lax.scan(step, given["history"], JAX.put(case.arrays["x"].swapaxes(0, 1)[:, :, None]))
    case.assert_right({"y": JAX.get(y)[:, :, 0].swapaxes(0, 1)})
    assert_same_bits(JAX.get(state), new_history(case.arrays["x"], case.arrays["history"]))


def test_the_returned_history_carries_no_gradient():
    case = conv(history=4)
    given = JAX.put_all(case.inputs)
    (y, history), back = jax.vjp(lambda given: ca.causal_conv1d(**given, return_history=True), given)
    case.assert_right(jax.device_get({"y": y, **back((JAX.put(case.arrays["dy"]), history))[0]}))


@bridge
def test_wrong_traced_offsets_leave_nothing_unwritten():
    results = run_jitted(conv((1, 37, 64), history=5, offsets=(3, 20, -5, 2**31 - 1, 4, 30)))
    assert all(np.isfinite(result).all() for result in results.values())


@pytest.mark.parametrize("name", ["out", "history_out"])
def test_buffers_are_refused(name):
    case = conv((2, 3, 64))
    with pytest.raises(TypeError, match=f"causal_conv1d: {name}"):
        case.forward(JAX, **{name: JAX.put(case.arrays["x"])})


def along(spec, *names):
    return dict.fromkeys(names, spec)


def sharded_cases():
    """A case, how its arrays are split, and whether the shards stay where they are."""
    like_x, shape, channels = ("x", "gate", "dy"), (4, 6, 8), along(P("b"), "weight", "bias", "a_log", "dt_bias")
    yield conv(shape, history=3), along(P("a", None, "b"), *like_x, "history") | channels, True
    yield packed(width=8), along(P(None, None, "b"), *like_x, "history") | channels, True
    yield conv(shape, history=3), along(P("a", "b"), *like_x), False
    yield packed(tokens=36, width=8), along(P(None, "a"), *like_x), False
    yield resumed(conv(shape, history=3)), along(P("a"), *like_x, "history", "has_history", "rewind"), True
    yield with_ids(conv(shape)), along(P("a"), *like_x, "sequence_ids"), True
    yield l2(shape), along(P("a", "b"), *like_x), True
    yield rms(shape), along(P("a", "b"), *like_x), True
    yield rms(shape), along(P("a", None, "b"), *like_x) | channels, False
    yield ungated(shape), along(P("a", "b"), *like_x), True
    yield grouped(shape), along(P("a", "b"), *like_x) | channels, True
    yield decay(shape, heads=8), along(P("a", None, "b"), *like_x) | channels, True
    yield decay(shape, heads=1), along(P("a", None, "b"), *like_x), False


def check_a_sharded_pool():
    """Sequences on different devices write to one pool, whose shards must not be added up."""
    pooled = Pooled(conv((4, 1, 8), history=3), slots=np.array([5, -1, 0, 2], np.int32))
    specs = {"x": P("a", None, "b"), "history": P(None, None, "b"), "slots": P("a")}
    given = {name: jax.device_put(array, specs.get(name, P())) for name, array in pooled.case.inputs.items()}
    with partitioned_as_for_a_gpu():
        pooled.assert_right(*jax.device_get(ca.causal_conv1d(**given, return_history=True)))


def on_four_devices():
    for turn, kind in enumerate([jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit]):
        for case, specs, stays in sample(sharded_cases(), 2, turn):

            def step(given, op=case.op, keywords=case.keywords):
                y = jax.eval_shape(lambda: op(**{name: a for name, a in given.items() if name != "dy"}))
                if y.sharding is not None and y.sharding.mesh.explicit_axes:
                    given = given | {"dy": jax.sharding.reshard(given["dy"], y.sharding)}  # as vjp demands
                return y_and_gradients(op, given, **keywords)

            with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (kind, kind))):
                given = {name: jax.device_put(array, specs.get(name, P())) for name, array in case.arrays.items()}
                program = jax.jit(step).lower(given).compile()
                case.assert_right(jax.device_get(program(given)))
            collectives = set(re.findall(r" (all-[a-z-]+|collective-[a-z]+)\(", program.as_text()))
            assert not stays or collectives <= {"all-reduce"}, (case.op, specs, collectives)
        with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (kind, kind))):
            check_a_sharded_pool()
    print(jax.device_count())


@pytest.mark.thorough
@bridge
def test_sharding_changes_no_result():
    # JAX fixes its devices when it starts. Its CPU collectives can deadlock with no more threads than devices.
    source = f"from {__name__} import on_four_devices; on_four_devices()"
    assert (
        finish(start(source, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=4, PJRT_NPROC=16, XLA_FLAGS=quick_xla_flags()))
        == "4"
    )
