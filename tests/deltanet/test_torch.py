"""The four ops under PyTorch's autograd and transformations."""

import dataclasses

import numpy as np
import pytest
import torch

import cupy_act as ca
from tests.deltanet.cases import FIELDS, conv, decay, grouped, l2, named, on_each_kind, on_each_op, packed, rms
from tests.deltanet.reference import new_history
from tests.frameworks.torch_support import gradients, host, on_each_device, upload
from tests.support.backends import Torch
from tests.support.cases import F32, F64, SILU, STAR_RELU, blank, normal
from tests.support.compare import assert_same_bits


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **keywords):
    return torch.compile(function, fullgraph=True, backend=backend, **keywords)


def assert_right(case, results):
    case.assert_right({name: host(tensor) for name, tensor in results.items()})


def check_autograd(case, function, device="cpu", wrt=FIELDS):
    given, dy = upload(case.arrays, device, wrt)
    y = function(**given)
    assert_right(case, {"y": y, **gradients(y, given, dy)})


@on_each_device
@on_each_kind
def test_autograd_keeps_the_inputs_alone(device, make):
    case, kept = make(), []
    given, dy = upload(case.arrays, device, FIELDS)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        y = case.op(**given)
    assert sorted(tensor.data_ptr() for tensor in kept) == sorted(tensor.data_ptr() for tensor in given.values())
    for _ in range(2):
        assert_right(case, {"y": y, **gradients(y, given, dy, retain_graph=True)})


@pytest.mark.parametrize(("make", "name"), [(packed, "history"), (conv, "weight"), (rms, "gate"), (decay, "a_log")])
def test_one_leaf(make, name):
    case = make()
    check_autograd(case, case.op, wrt=[name])


@pytest.mark.parametrize(
    "case",
    [conv((1, 6, 2), F64, 3, 3, (0, 1, 1, 5)), l2((2, 3), F64), rms((2, 3), F64), decay((2, 4), F64, heads=2)],
    ids=lambda case: case.op.name,
)
def test_gradients_are_those_of_finite_differences(case):
    given, _ = upload(case.arrays, "cpu", FIELDS)
    assert torch.autograd.gradcheck(lambda *all: case.op(**dict(zip(given, all, strict=True))), tuple(given.values()))


@named(conv, rms, decay)
def test_autocast_changes_no_dtype(make):
    case = make()
    case = case.having(**{name: array.astype(F32) for name, array in case.arrays.items() if array.ndim < 3})
    check_autograd(case, torch.autocast("cpu", torch.bfloat16)(lambda **given: case.op(**given)))


@on_each_kind
def test_meta_tensors(make):
    case = make()
    given, dy = upload(case.arrays, "cpu", FIELDS)
    y = case.op(**{name: tensor.to("meta") for name, tensor in given.items()})
    assert (y.device.type, y.shape, y.dtype) == ("meta", dy.shape, dy.dtype)


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_the_returned_history_carries_no_gradient(wrap):
    case = packed()
    given, dy = upload(case.arrays, "cpu", FIELDS)
    y, history = wrap(lambda: ca.causal_conv1d(**given, return_history=True))()
    assert not history.requires_grad
    assert_same_bits(host(history), new_history(*(case.arrays[name] for name in ("x", "history", "cu_seqlens"))))
    assert_right(case, {"y": y, **gradients(y, given, dy)})


def test_history_out_is_refused_where_a_gradient_is_needed():
    case = conv(history=3)
    given, _ = upload(case.arrays, "cpu", ["weight"])
    with pytest.raises((TypeError, ValueError), match="causal_conv1d: history_out"):
        ca.causal_conv1d(**given, history_out=given["history"])
    assert_same_bits(host(given["history"]), case.arrays["history"])


def test_overwriting_a_saved_history_is_noticed():
    given, dy = upload(conv(history=3).arrays, "cpu", ["weight"])
    y = ca.causal_conv1d(**given)
    with torch.no_grad():
        ca.causal_conv1d(**given, history_out=given["history"])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(dy)


@on_each_device
@on_each_kind
def test_one_compiled_graph_serves_every_size(device, make):
    cases = [packed(history=3), packed((0, 4, 9), 45, history=3)] if make is packed else [make(), make((3, 10, 64))]
    op = cases[0].op
    function = compiled(lambda **given: op(**given), dynamic=True)
    check_autograd(cases[0], function, device)
    with torch.compiler.set_stance("fail_on_recompile"):
        check_autograd(cases[1], function, device)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_options_are_never_stale(dynamic):
    function = compiled(lambda options, **given: ca.gated_rms_norm(**given, **options), dynamic=dynamic)
    for value, subject in [(0.5, SILU), (2.0, STAR_RELU), (3.0, dataclasses.replace(SILU, defaults={"alpha": 2.0}))]:
        case = rms().using(eps=value, weight_offset=value, activation=subject)
        check_autograd(case, lambda options=case.keywords, **given: function(options, **given))


@on_each_op
def test_the_explicit_backward_compiles(make):
    case = make()
    grads = compiled(lambda given: case.op.backward(**given, return_output=True))(Torch("cpu").put_all(case.arrays))
    assert_right(case, {name: getattr(grads, name) for name in (*case.differentiable, "y")})


@on_each_device
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_decoding_step_updates_its_state(device, dynamic):
    case = conv((3, 5, 64), history=4)
    given, _ = upload(case.arrays, device, ())
    x, state = given.pop("x"), given.pop("history")
    step = compiled(lambda x, state: ca.causal_conv1d(x, **given, history=state, history_out=state), dynamic=dynamic)
    assert_right(case, {"y": torch.cat([step(x[:, t : t + 1], state) for t in range(5)], 1)})
    assert_same_bits(host(state), new_history(case.arrays["x"], case.arrays["history"]))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_prefill_fills_a_state_of_any_length(dynamic):
    case, cpu = conv(), Torch("cpu")
    given = cpu.put_all(case.inputs)
    prefill = compiled(lambda state: ca.causal_conv1d(**given, history_out=state), dynamic=dynamic)
    for length in (4, 6):
        state = cpu.put(blank((2, length, 64), case.dtype_of("y")))
        assert_right(case, {"y": prefill(state)})
        assert_same_bits(host(state), case.arrays["x"][:, -length:])


@on_each_op
@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_length(make, strict):
    op, tokens = make().op, {1: torch.export.Dim("tokens")}

    class Layer(torch.nn.Module):
        def forward(self, given):
            return op(**given)

    given, _ = upload(make().arrays, "cpu", ())
    shapes = ({name: tokens if tensor.ndim == 3 else None for name, tensor in given.items()},)
    module = torch.export.export(Layer(), (given,), dynamic_shapes=shapes, strict=strict).module()
    check_autograd(make((2, 9, 64)), lambda **given: module(given))


@named(conv, packed, l2, rms, grouped, decay)
@pytest.mark.parametrize("mapped", ["x", "all"])
def test_vmap_of_grad(make, mapped):
    first = make()
    names = ["x", "dy"] if mapped == "x" else [*first.differentiable, "dy"]
    changed = {name: normal(first.arrays[name].shape, first.arrays[name].dtype, 9 + i) for i, name in enumerate(names)}
    if make is packed and mapped == "all":
        changed["cu_seqlens"] = np.array([0, 9, 9, 9, 30, 37], np.int32)
    cases, cpu = [first, first.having(**changed)], Torch("cpu")

    def both(own):
        given = cpu_arrays | own
        dy, floats = given.pop("dy"), {name: given.pop(name) for name in first.differentiable}
        y, back = torch.func.vjp(lambda floats: first.op(**floats, **given, **first.keywords), floats)
        return {"y": y, **back(dy)[0]}

    cpu_arrays = cpu.put_all(first.arrays)
    results = torch.func.vmap(both)({name: cpu.put(np.stack([c.arrays[name] for c in cases])) for name in changed})
    for number, case in enumerate(cases):
        assert_right(case, {name: result[number] for name, result in results.items()})
