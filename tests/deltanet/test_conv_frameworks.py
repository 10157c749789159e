"""Pools and chunks under the transformations of PyTorch and JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch._inductor.utils import run_and_get_code

import cupy_act as ca
from cupy_act._frameworks.torch import whole
from cupy_act._ops.conv import _conv_call
from tests.deltanet.cases import FIELDS, chunk, conv, packed, resumed
from tests.deltanet.test_conv_serving import POOLS, Pooled, time_last
from tests.emulator import SMALL_GPU
from tests.frameworks.test_jax_handler import lowered_as_for_a_gpu, partitioned_as_for_a_gpu
from tests.frameworks.torch_support import host, on_each_device, upload
from tests.support.backends import Jax, Torch
from tests.support.cases import F32, F64
from tests.support.compare import assert_same_bits

JAX = Jax()
REFUSAL = "causal_conv1d: slots cannot be used where a gradient is needed"


def carrying(**arrays):
    return ca.causal_conv1d(**arrays, return_history=True, detach_history=False)


def in_chunks(x, weight, bias, join, sizes=(5, 1, 8)):
    history, parts, start = None, [], 0
    for size in sizes:
        y, history = carrying(x=x[:, start : start + size], weight=weight, bias=bias, history=history)
        parts, start = [*parts, y], start + size
    return join(parts, 1)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@on_each_device
@pytest.mark.parametrize("route", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_training_in_chunks_equals_training_in_one_piece(device, route):
    case = conv((2, 14, 8), F64)
    given, dy = upload(case.arrays, device, FIELDS)
    y = route(in_chunks)(**given, join=torch.cat)
    gradients = torch.autograd.grad(y, list(given.values()), dy)
    case.assert_right({"y": host(y), **dict(zip(given, map(host, gradients), strict=True))})


@on_each_device
@pytest.mark.parametrize("route", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_autograd_keeps_the_order_of_x(device, route):
    case = conv((2, 19, 8)).stored(time_last)
    given, dy = upload(case.arrays, device, FIELDS)
    y = route(lambda given: ca.causal_conv1d(**given, order="K"))(given)
    (dx,) = torch.autograd.grad(y, given["x"], dy)
    case.assert_right({"y": host(y), "x": host(dx)})
    assert y.stride() == dx.stride() == (152, 1, 19)


def test_training_in_chunks_in_jax():
    case = conv((2, 14, 8), F32)

    def step(given, dy):
        y, back = jax.vjp(lambda given: in_chunks(**given, join=jnp.concatenate), given)
        return {"y": y, **back(dy)[0]}

    case.assert_right(jax.device_get(jax.jit(step)(JAX.put_all(case.inputs), case.arrays["dy"])))


@on_each_device
def test_a_returned_history_is_detached_unless_asked(device):
    given, _ = upload(conv().arrays, device, FIELDS)
    assert not ca.causal_conv1d(**given, return_history=True)[1].requires_grad


def small(dtype):
    return chunk(resumed(packed((0, 1, 1, 5), 6, 1, dtype, taps=3, history=3)))


@on_each_device
def test_a_carried_history_has_derivatives_of_any_order(device):
    given = {name: torch.tensor(np.nan_to_num(array), device=device) for name, array in small(F64).inputs.items()}
    names = ("x", "weight", "history")

    def function(*tensors):
        return carrying(**given | dict(zip(names, tensors, strict=True)))

    inputs = [given[name].requires_grad_() for name in names]
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True)


def test_jax_takes_both_gradients_to_one_backward_call_and_again():
    case = small(F32)
    given = JAX.put_all({name: np.nan_to_num(array) for name, array in case.inputs.items()})
    floats = {name: given.pop(name) for name in case.differentiable}

    def gradients(floats):
        return jax.vjp(lambda floats: carrying(**floats, **given), floats)[1](
            (case.arrays["dy"], case.arrays["dhistory_out"])
        )[0]

    case.assert_right(jax.device_get(jax.jit(gradients)(floats)))
    lowered = jax.jit(gradients).trace(floats).lower(lowering_platforms=("cuda",)).as_text()
    assert lowered.count("causal_conv1d_backward") == 1

    def loss(x):  # the new history is a part of x, so its Hessian is 2 there and 0 elsewhere
        return (carrying(**floats | {"x": x}, **given)[1] ** 2).sum()

    for hessian in (jax.hessian(loss), jax.jacrev(jax.grad(loss))):
        assert_same_bits(np.array(jax.jit(hessian)(floats["x"])).reshape(6, 6), np.diag([2, 0, 2, 2, 2, 0]).astype(F32))


def test_slots_refuse_a_gradient():
    case = Pooled(*POOLS["step"]()).case
    with pytest.raises(ValueError, match=REFUSAL):
        ca.causal_conv1d(**upload(case.arrays, "cpu", ["weight"])[0])
    given = JAX.put_all(case.inputs)
    with pytest.raises(ValueError, match=REFUSAL):
        jax.grad(lambda x: ca.causal_conv1d(**given | {"x": x}).sum())(given["x"])


class Step(torch.nn.Module):
    def forward(self, given):
        return ca.causal_conv1d(**given, history_out=given["history"])


class StepOfALayer(torch.nn.Module):
    def forward(self, given, pools, out=None):
        return ca.causal_conv1d(**given, history=pools[1].mT, history_out=pools[1].mT, out=out)


def in_layers(pooled, device, offset=0):
    """The other arguments, and the pools of three layers, which are stored [D, L] after `offset` others."""
    given = {name: tensor.clone() for name, tensor in Torch(device).put_all(pooled.case.inputs).items()}
    pool = given.pop("history").mT
    pools = pool.new_zeros(offset + 3, *pool.shape)[offset:]
    pools[1] = pool
    return given, pools


@on_each_device
@pytest.mark.bridge
def test_inductor_does_not_copy_the_pool_nor_a_view_of_one(device):
    pooled = Pooled(*POOLS["step"]())
    given = {name: tensor.clone() for name, tensor in Torch(device).put_all(pooled.case.inputs).items()}
    others, pools = in_layers(pooled, device)
    torch.compiler.reset()
    both = torch.compile(lambda: (Step()(given), StepOfALayer()(others, pools)), fullgraph=True)
    with torch.inference_mode():
        results, (code,) = run_and_get_code(both)
    for y, pool in zip(results, (given["history"], pools[1].mT), strict=True):
        pooled.assert_right(host(y), host(pool))
    call = code.partition("def call(")[2].partition("return (")[0]
    assert "cupy_act.write1" in call and "cupy_act.update" in call
    assert not any(word in call for word in ("empty_strided", "clone", "copy_", "fused"))


@on_each_device
@pytest.mark.parametrize("has_out", [False, True])
def test_a_compiled_step_finds_its_layer_at_any_offset(device, has_out):
    pooled, step = Pooled(*POOLS["step"]()), compiled(StepOfALayer())
    for offset in (0, 2):
        given, pools = in_layers(pooled, device, offset)
        y = step(given, pools, torch.empty_like(given["x"]) if has_out else None)
        pooled.assert_right(host(y), host(pools[1].mT))
        assert not pools[::2].any()


def test_an_exported_step_updates_its_pool():
    pooled = Pooled(*POOLS["step"]())
    example, given = ({n: t.clone() for n, t in Torch("cpu").put_all(pooled.case.inputs).items()} for _ in range(2))
    y = torch.export.export(Step(), (example,)).run_decompositions().module()(given)
    pooled.assert_right(host(y), host(given["history"]))


@pytest.mark.parametrize("slots", [[5, 0, -1, 3, 6], [-1, 2, -1, -1, 0], [-1] * 5])
def test_other_devices_write_the_pool_in_place(slots):
    pooled = Pooled(POOLS["step"]()[0], slots=np.array(slots))
    given = Torch("cpu").put_all(pooled.case.inputs)
    call = _conv_call("causal_conv1d", ca.silu._text, False, has_buffer=True, pool="history")
    results = whole.on_another_device(call, given, {"history_out": given["history"]})
    pooled.assert_right(host(results["y"]), host(given["history"]))


def jax_step(pool, given):
    return ca.causal_conv1d(**given, history=pool, return_history=True)


def test_vmap_gives_each_example_its_own_slots():
    examples = [Pooled(POOLS["step"]()[0], slots=np.array(s, np.int32)) for s in ([5, 0, -1, 3, 6], [0, 1, 2, -1, 4])]
    stacked = {name: np.stack([each.case.inputs[name] for each in examples]) for name in examples[0].case.inputs}
    for backend, vmap in ((JAX, jax.vmap), (Torch("cpu"), torch.vmap)):
        given = backend.put_all(stacked)
        y, pools = map(backend.get, vmap(jax_step)(given.pop("history"), given))
        for number, pooled in enumerate(examples):
            pooled.assert_right(y[number], pools[number])


@pytest.mark.bridge
@pytest.mark.parametrize("tokens", [1, 4], ids=["part of the history stays", "none stays"])
def test_jit_does_not_copy_a_donated_pool(tokens):
    pooled = Pooled(resumed(conv((5, tokens, 64), F32, history=3)))
    given = JAX.put_all(pooled.case.inputs)
    step, pool = jax.jit(jax_step, donate_argnums=0), given.pop("history")
    large = jax.ShapeDtypeStruct((4096, *pool.shape[1:]), pool.dtype)
    memory = step.lower(large, given).compile().memory_analysis()
    assert memory.alias_size_in_bytes == 4096 * 3 * 64 * 4 > 10 * memory.temp_size_in_bytes
    pooled.assert_right(*map(JAX.get, step(pool, given)))


@pytest.mark.parametrize("donated", [(), (0,)])
def test_the_custom_call_updates_the_pool_that_xla_gives_it(donated):
    pooled = Pooled(*POOLS["step"]())
    with jax.default_device(jax.devices("cpu")[0]), partitioned_as_for_a_gpu(), lowered_as_for_a_gpu(sizes=SMALL_GPU):
        given = {name: jnp.array(array) for name, array in pooled.case.inputs.items()}
        step, pool = jax.jit(jax_step, donate_argnums=donated), given.pop("history")
        assert "output_operand_alias" in step.lower(pool, given).as_text()
        pooled.assert_right(*map(np.array, step(pool, given)))
    if not donated:
        assert_same_bits(np.array(pool), pooled.pool)


def test_a_step_exports_with_symbolic_sizes():
    pooled = Pooled(*POOLS["step"]())
    given = JAX.put_all(pooled.case.inputs)
    pool, (sequences, slots) = given.pop("history"), jax.export.symbolic_shape("sequences, slots")
    shapes = {
        n: jax.ShapeDtypeStruct((sequences, *a.shape[1:]), a.dtype) if len(a) == 5 else a for n, a in given.items()
    }
    export = jax.export.export(
        jax.jit(jax_step), disabled_checks=[jax.export.DisabledSafetyCheck.custom_call("cupy_act")]
    )
    exported = export(jax.ShapeDtypeStruct((slots, *pool.shape[1:]), pool.dtype), shapes)
    pooled.assert_right(*map(JAX.get, exported.call(pool, given)))
