"""`MoE` and `moe`, against every expert on every token in float64."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import cupy_act as ca
from cupy_act._frameworks.torch import internals
from cupy_act.nn import Activation, GroupedMLP, MoE, moe
from tests.nn.support import (
    FORMULAS,
    LAYERS,
    assert_matches,
    assert_same,
    differentiate,
    no_synchronisation,
    results,
)

EXPERTS = 6


def problem(device, tokens=(37,), top=3, widths=(24, 40), dtype=torch.bfloat16, **options):
    """Expert 1 has no token and token 0 no expert. What belongs to a dropped choice is NaN."""
    layer = MoE(EXPERTS, *widths, dtype=dtype, **options).to(device)
    x, dy = torch.randn(2, *tokens, widths[0], dtype=dtype)
    ids, probs = torch.randint(-1, EXPERTS + 1, (*tokens, top)), torch.rand(*tokens, top, dtype=dtype)
    ids[ids == 1] = 0
    ids.view(-1, top)[:1] = EXPERTS
    is_dropped = (ids < 0) | (ids >= EXPERTS)
    probs[is_dropped] = x[is_dropped.all(-1)] = dy[is_dropped.all(-1)] = torch.nan
    x, ids, probs, dy = (tensor.to(device, copy=True) for tensor in (x, ids, probs, dy))
    return layer, x.requires_grad_(), ids, probs.requires_grad_(), dy


def reference(layer, x, ids, probs, dy):
    given = {"x": x, "probs": probs, **dict(layer.named_parameters())}
    arrays = {n: a.detach().cpu().double().requires_grad_(a.requires_grad) for n, a in given.items() if a is not None}

    def project(rows, name, expert):
        bias = arrays.get(f"{name}_bias")
        return F.linear(rows, arrays[name][expert], None if bias is None else bias[expert])

    y = torch.zeros(x.shape, dtype=torch.float64)
    for expert in range(EXPERTS):
        chose = ids.cpu() == expert
        rows = torch.where(chose.any(-1, keepdim=True), arrays["x"], 0)
        h = torch.cat([project(rows, n, expert) for n in ("gate_up_proj", "gate_proj", "up_proj") if n in arrays], -1)
        weight = torch.where(chose, arrays.get("probs", 1.0), 0).sum(-1, keepdim=True)
        y = y + weight * project(FORMULAS[layer.activation](h), "down_proj", expert)
    return differentiate(y, dy.cpu().double().nan_to_num(), arrays)


def check(layer, x, *rest, call=None):
    got = results(layer, x, *rest, call)
    assert_matches(got, reference(layer, x, *rest), x.dtype)
    return got


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("kind", LAYERS)
def test_values_and_gradients(device, kind, recompute):
    layer, x, ids, probs, dy = problem(device, recompute=recompute, **LAYERS[kind])
    got = check(layer, x, ids, probs, dy)
    check(layer, x, ids, None, dy)
    assert_same(results(layer, x, ids, probs, dy), got)
    with torch.inference_mode():
        assert_same(layer(x, ids, probs), got["y"])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_dtypes_and_odd_widths(device, dtype):
    check(*problem(device, widths=(13, 7), dtype=dtype, bias=True))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("tokens", [(0,), (1,), (2,), (2, 5), (3, 0), ()], ids=str)
def test_any_axes_and_no_tokens(device, tokens, bias):
    check(*problem(device, tokens, bias=bias))


@pytest.mark.parametrize("has_private_name", [False, True])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_hook_on_the_result_outlives_a_change_in_place(device, is_compiled, has_private_name, monkeypatch):
    if not has_private_name:
        monkeypatch.setattr(internals, "_untracked_view", None)
    torch.compiler.reset()
    layer, *arguments = problem(device, (2, 5))
    call, seen = torch.compile(layer, fullgraph=True, backend="aot_eager") if is_compiled else layer, []

    def changed(*given):
        y = call(*given)
        y.register_hook(seen.append)
        return y.add_(0)

    check(layer, *arguments, call=changed)
    assert len(seen) == 1


class Products(TorchDispatchMode):
    """Notes each grouped product's operands."""

    def __init__(self):
        super().__init__()
        self.operands = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator is torch.ops.aten._grouped_mm.default:
            self.operands.append(arguments[:2])
        return operator(*arguments, **(keywords or {}))


@pytest.mark.parametrize("recompute", [False, True])
def test_transposed_weights_are_not_copied_nor_are_their_gradients(device, recompute):
    layer, x, ids, probs, dy = problem(device, **LAYERS["gpt_oss"])
    expected = reference(layer, x, ids, probs, dy)
    stored = {
        name: getattr(layer, name).detach().mT.contiguous().requires_grad_() for name in ("gate_up_proj", "down_proj")
    }
    weights = dict(layer.named_parameters()) | {name: tensor.mT for name, tensor in stored.items()}
    with Products() as products:
        got = differentiate(moe(x, ids, probs, activation=layer.activation, recompute=recompute, **weights), dy, stored)
    assert {b.data_ptr() for _, b in products.operands if b.dim() == 3} == {t.data_ptr() for t in stored.values()}
    assert all(got[name].is_contiguous() for name in stored)
    assert_matches({name: got[name].mT for name in stored}, {name: expected[name] for name in stored}, x.dtype)


@pytest.mark.parametrize("bias", [False, True])
def test_the_rows_after_the_second_product_are_not_kept(device, bias):
    layer, x, ids, probs, _ = problem(device, bias=bias)
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: shapes.append(tensor.shape), lambda _: None):
        layer(x, ids, probs)
    assert sorted(shape[1] for shape in shapes if len(shape) == 2 and shape[0] == ids.numel() and shape[1] > 1) == [
        24,
        40,
        80,
    ]


def test_an_activation_learns_for_each_expert(device):
    slope = torch.nn.Parameter(torch.rand(EXPERTS, 1, dtype=torch.float64, device=device))
    layer, x, ids, probs, _ = problem(device, (4,), widths=(2, 2), dtype=torch.float64, activation="leaky_relu")
    for recompute in (False, True):

        def function(slope, recompute=recompute):
            activation = Activation("leaky_relu", slope=slope)
            return moe(x, ids, probs, activation=activation, recompute=recompute, **dict(layer.named_parameters()))

        assert torch.autograd.gradcheck(function, slope)


@pytest.mark.parametrize(("kind", "recompute"), [("gpt_oss", False), ("plain", True)])
def test_compile_as_one_graph_for_any_tokens(device, kind, recompute):
    torch.compiler.reset()
    layer, *arguments = problem(device, recompute=recompute, **LAYERS[kind])
    backend = "inductor" if device == "cuda" and not recompute else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    assert_same(results(layer, *arguments, compiled), results(layer, *arguments))
    with torch.compiler.set_stance("fail_on_recompile"):
        check(layer, *problem(device, (11,))[1:], call=compiled)


def test_autocast_and_anomaly_detection(device):
    layer, x, ids, probs, dy = problem(device, dtype=torch.float32)
    with torch.autograd.set_detect_anomaly(True):
        got = results(layer, x, ids, probs, dy.nan_to_num(), torch.autocast(device, torch.bfloat16)(layer.forward))
    assert got["y"].dtype == torch.bfloat16
    assert_matches(got, reference(layer, x, ids, probs, dy), torch.bfloat16)


def test_state_dict_copies_and_meta():
    layer, x, ids, probs, _ = problem("cpu", **LAYERS["separate"])
    GroupedMLP(EXPERTS, 24, 40, **LAYERS["separate"]).load_state_dict(layer.state_dict())
    for twin in (pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer)):
        assert_same(twin(x, ids.tolist(), probs), layer(x, ids, probs))
    assert layer.to("meta")(x.to("meta"), ids.to("meta"), probs.to("meta")).shape == x.shape


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": lambda x: x[:, :8]}, ValueError, r"x must have shape \(\.\.\., 24\), got \(37, 8\)"),
        ({"expert_ids": lambda ids: ids[1:]}, ValueError, r"expert_ids must have shape \(37, 3\)"),
        ({"expert_ids": lambda ids: ids[0]}, ValueError, "expert_ids must have x's axes"),
        ({"expert_ids": lambda ids: ids.float()}, TypeError, "expert_ids must be int32 or int64"),
        ({"probs": lambda probs: probs.T}, ValueError, r"probs must have shape \(37, 3\)"),
        ({"down_proj": None}, TypeError, "swiglu needs down_proj and gate_up_proj, or gate_proj and up_proj; got"),
        ({"up_proj_bias": torch.zeros(1)}, TypeError, "swiglu needs down_proj"),
        ({"down": torch.zeros(1)}, TypeError, "down is no argument"),
        ({"down_proj": lambda w: w[0]}, ValueError, r"down_proj must have shape \(experts, hidden, intermediate\)"),
        ({"gate_up_proj": lambda w: w.mT}, ValueError, r"gate_up_proj must have shape \(6, 80, 24\)"),
        ({"down_proj_bias": torch.zeros(24)}, ValueError, r"down_proj_bias must have shape \(6, 24\)"),
        ({"activation": ca.silu}, TypeError, "silu needs down_proj and up_proj"),
        ({"recompute": "yes"}, TypeError, "recompute must be"),
    ],
)
def test_bad_arguments_raise_before_any_product(monkeypatch, change, error, message):
    layer, x, ids, probs, _ = problem("cpu")
    arguments = {"x": x, "expert_ids": ids, "probs": probs, **dict(layer.named_parameters())}
    is_edit = {name: getattr(new, "__name__", "") == "<lambda>" for name, new in change.items()}
    arguments |= {name: new(arguments[name]) if is_edit[name] else new for name, new in change.items()}
    monkeypatch.delattr(F, "grouped_mm")
    with pytest.raises(error, match=f"^moe: {message}"):
        moe(**arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("bias", [False, True])
def test_one_graph_serves_any_routing_with_no_synchronisation(bias):
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("on this GPU PyTorch's grouped_mm reads the offsets on the host")
    layer, *arguments = problem("cuda", bias=bias)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), no_synchronisation():
        results(layer, *arguments)
    with torch.cuda.graph(graph, stream=stream):
        got = results(layer, *arguments)
    for _ in range(2):
        with torch.no_grad():
            for old, new in zip(arguments, problem("cuda")[1:], strict=True):
                old.copy_(new)
        graph.replay()
        assert_matches(got, reference(layer, *arguments), torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_compiler_keeps_a_host_read_out_of_its_cuda_graph(dtype):
    torch.compiler.reset()
    layer = problem("cuda", dtype=dtype)[0]
    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    with torch.no_grad():
        for _ in range(4):
            arguments = problem("cuda", dtype=dtype)[1:4]
            assert_same(compiled(*arguments), layer(*arguments))
