"""`GroupedMLP` and `grouped_mlp`."""

import copy
import io
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import cupy_act as ca
from cupy_act.nn import Activation, GroupedMLP, grouped_mlp
from tests.nn.support import (
    GPT_OSS,
    LAYERS,
    ROWS,
    SIZES,
    assert_matches,
    assert_same,
    check,
    differentiate,
    no_synchronisation,
    problem,
    reference,
    results,
)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("kind", LAYERS)
def test_values_and_gradients(device, kind, recompute):
    layer, x, sizes, probs, dy = problem(device, recompute=recompute, **LAYERS[kind])
    got = check(layer, x, sizes, probs, dy)
    check(layer, x, sizes, None, dy)
    with torch.inference_mode():
        assert_same(layer(x, sizes, probs), got["y"])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_dtypes(device, dtype):
    check(*problem(device, dtype=dtype, bias=True))


@pytest.mark.parametrize("widths", [(13, 7), (1, 1), (24, 5), (360, 200)], ids=str)
def test_any_width(device, widths):
    check(*problem(device, widths=widths, bias=True))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("sizes", "rows"), [((0, 9, 0), 9), ((0, 0), 4), ((0, 0), 0), ((1,), 1)], ids=str)
def test_extreme_routings(device, sizes, rows, bias):
    check(*problem(device, sizes, rows, bias=bias))


@pytest.mark.parametrize("experts", [1024, 2050])
def test_more_experts_than_one_product_takes(device, experts):
    sizes = [(0, 2, 1, 0, 3)[expert % 5] for expert in range(experts - 1)] + [4]
    check(*problem(device, sizes, sum(sizes) + 3, (8, 8), bias=True))


def test_the_function_is_the_module(device):
    layer, *arguments = problem(device, **LAYERS["gpt_oss"])
    function = partial(grouped_mlp, activation=GPT_OSS, **dict(layer.named_parameters()))
    assert_same(results(layer, *arguments, function), results(layer, *arguments))


def test_strided_and_misaligned_arguments(device):
    layer, x, sizes, probs, dy = problem(device, bias=True)
    expected = results(layer, x, sizes, probs, dy)
    shifted = F.pad(x.detach().flatten(), (1, 0))[1:].view_as(x)
    sizes = sizes.int().repeat_interleave(2)[::2]
    layer.down_proj.data = layer.down_proj.data.mT.contiguous().mT
    for view in (shifted, x.detach().T.contiguous().T):
        got = check(layer, view.requires_grad_(), sizes, probs.detach()[:, None].requires_grad_(), dy[:1].expand_as(dy))
        assert_matches({"y": got["y"]}, {"y": expected["y"].cpu().double()}, x.dtype)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("only", ["x", "probs", "up_proj", "gate_proj_bias", "down_proj", "down_proj_bias"])
def test_one_gradient_alone(only, recompute):
    layer, x, sizes, probs, dy = problem("cpu", dtype=torch.float32, recompute=recompute, **LAYERS["separate"])
    for name, array in (("x", x), ("probs", probs), *layer.named_parameters()):
        array.requires_grad_(name == only)
    assert set(check(layer, x, sizes, probs, dy)) == {"y", only}


def test_a_retained_graph_gives_the_same_bits_again(device):
    layer, x, sizes, probs, dy = problem(device, (700, 0, 1300), 2048, bias=True)
    y, arrays = layer(x, sizes, probs), {"x": x, "probs": probs, **dict(layer.named_parameters())}
    first = differentiate(y, dy, arrays, retain_graph=True)
    assert_same(differentiate(y, dy, arrays), first)
    assert_same(results(layer, x, sizes, probs, dy), first)


@pytest.mark.parametrize("bias", [False, True])
def test_recompute_keeps_one_array_less(device, bias):
    def saved_shapes(recompute):
        layer, x, sizes, probs, _ = problem(device, bias=bias, recompute=recompute)
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: shapes.append(tensor.shape), lambda _: None):
            layer(x, sizes, probs)
        return shapes

    assert sorted(saved_shapes(False)) == sorted([*saved_shapes(True), (ROWS, 40)])


@pytest.mark.parametrize("packed", [False, True])
def test_the_activation_input_can_be_saved_as_fp8(device, packed):
    layer, x, sizes, probs, dy = problem(device, packed=packed, bias=True, recompute=True)
    exact = results(layer, x, sizes, probs, dy)
    layer.activation, saved = ca.swiglu.with_options(save_input="e4m3"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        got = results(layer, x, sizes, probs, dy)
    assert {tensor.element_size() for tensor in saved if tensor.shape in ((ROWS, 40), (ROWS, 80))} == {1}
    assert_same(got["y"], exact["y"])
    for name, value in exact.items():
        assert (got[name] - value).norm() <= 2**-4 * value.norm(), name  # half a step of e4m3


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("sizes", "width"), [((1, 1), 8), ((1, 1), 5), ((1, 0), 5)], ids=str)
def test_the_result_can_be_changed_in_place(device, sizes, width, bias):
    layer, *arguments = problem(device, sizes, sum(sizes), (width, 8), bias=bias)
    got = results(layer, *arguments, lambda x, *rest: layer(x, *rest).add_(x))
    assert_same(got, results(layer, *arguments, lambda x, *rest: layer(x, *rest) + x))


def test_checkpointing(device):
    layer, *arguments = problem(device, bias=True)
    got = results(layer, *arguments, lambda *given: checkpoint(layer, *given, use_reentrant=False))
    assert_same(got, results(layer, *arguments))


def test_group_sizes_as_a_reversed_array_or_a_bad_list():
    layer, x, sizes, *_ = problem("cpu")
    assert torch.equal(layer(x, sizes.flip(0).numpy()[::-1]), layer(x, sizes))
    for bad in (["a", *SIZES[1:]], [[5], *SIZES[1:]], [None, *SIZES[1:]], [2**70, *SIZES[1:]]):
        with pytest.raises(TypeError, match="GroupedMLP: group_sizes must hold integers"):
            layer(x, bad)


def test_autocast(device):
    layer, *arguments = problem(device, dtype=torch.float32, bias=True)
    got = results(layer, *arguments, torch.autocast(device, torch.bfloat16)(layer.forward))
    assert {name for name, value in got.items() if value.dtype != torch.float32} == {"y"}
    assert got["y"].dtype == torch.bfloat16
    assert_matches(got, reference(layer, *arguments), torch.bfloat16)


@pytest.mark.parametrize(("kind", "recompute"), [("gpt_oss", False), ("separate", True)])
def test_compile_as_one_graph_for_any_rows(device, kind, recompute):
    torch.compiler.reset()
    layer, *arguments = problem(device, recompute=recompute, **LAYERS[kind])
    # Inductor's code for the CPU takes a C++ compiler many seconds, and is nothing of ours.
    backend = "inductor" if device == "cuda" and not recompute else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    assert_same(results(layer, *arguments, compiled), results(layer, *arguments))
    _, *arguments = problem(device, (0, 9, 3, 0, 30), 50)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(layer, *arguments, call=compiled)


def test_compile_under_autocast_checks_host_counts_at_each_call():
    torch.compiler.reset()
    layer, x, sizes, probs, _ = problem("cpu", dtype=torch.float32)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(compiled(x, sizes, probs), layer(x, sizes, probs))
        with pytest.raises(ValueError, match="group_sizes must not be negative"):
            compiled(x, -sizes, probs)


def test_counts_on_the_host(device):
    layer, x, sizes, probs, _ = problem(device)
    for counts in (SIZES, list(SIZES), sizes.cpu(), sizes.cpu().numpy()):
        assert_same(layer(x, counts, probs), layer(x, sizes, probs))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"group_sizes": [5, -1, 0, 0, 0]}, ValueError, "group_sizes must not be negative, got -1"),
        ({"group_sizes": [80, 4, 0, 0, 0]}, ValueError, "at most 83, x's rows, got 84"),
        ({"group_sizes": [1 << 62] * 4 + [0]}, ValueError, "at most 83"),
        ({"group_sizes": [1, 2]}, ValueError, r"group_sizes must have shape \(5,\), got \(2,\)"),
        ({"group_sizes": [1.0] * 5}, TypeError, "group_sizes must be int32 or int64"),
        ({"group_sizes": None}, TypeError, "group_sizes must be a tensor or a list"),
        ({"x": lambda x: x[:, :8]}, ValueError, r"x must have shape \(rows, 24\), got \(83, 8\)"),
        ({"x": lambda x: x.float()}, TypeError, "x must have gate_up_proj's dtype"),
        ({"probs": lambda p: p[1:]}, ValueError, r"probs must have shape \(83,\)"),
        ({"probs": lambda p: p.long()}, TypeError, "probs must be a tensor of float16"),
        ({"probs": lambda p: p.to("meta")}, ValueError, "probs must be on x's device"),
    ],
)
def test_bad_arguments_raise_before_any_product(device, monkeypatch, change, error, message):
    layer, x, sizes, probs, _ = problem(device)
    arguments = {"x": x, "group_sizes": sizes, "probs": probs}
    arguments |= {name: new(arguments[name]) if callable(new) else new for name, new in change.items()}
    monkeypatch.delattr(F, "grouped_mm")
    with pytest.raises(error, match=f"GroupedMLP: .*{message}"):
        layer(**arguments)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_experts": 0}, ValueError, "num_experts must be at least 1"),
        ({"hidden_size": 8.0}, TypeError, "hidden_size must be an integer"),
        ({"dtype": torch.int32}, TypeError, "dtype must be one of"),
        ({"activation": F.silu}, TypeError, "activation must be a cupy_act op or its name"),
        ({"activation": ca.swiglu.with_options(out_dtype="float32")}, ValueError, "must not set out_dtype"),
        ({"activation": ca.swiglu.with_options(interleave=3)}, ValueError, "interleave must divide"),
        ({"activation": GPT_OSS, "packed": False}, ValueError, "interleave applies to a packed x only"),
    ],
)
def test_bad_settings(options, error, message):
    with pytest.raises(error, match=message):
        GroupedMLP(**{"num_experts": 2, "hidden_size": 8, "intermediate_size": 8, **options})


@pytest.mark.parametrize(
    ("kind", "first"),
    [
        ("plain", {"gate_up_proj": (3, 14, 5)}),
        ("unary", {"up_proj": (3, 7, 5)}),
        ("separate", {"gate_proj": (3, 7, 5), "up_proj": (3, 7, 5)}),
    ],
)
def test_parameter_names_and_shapes(kind, first):
    shapes = first | {"down_proj": (3, 5, 7)}
    if LAYERS[kind].get("bias"):
        shapes |= {f"{name}_bias": shape[:2] for name, shape in shapes.items()}
    assert {name: value.shape for name, value in GroupedMLP(3, 5, 7, **LAYERS[kind]).state_dict().items()} == shapes


def test_meta_initialisation():
    with torch.device("meta"):
        layer = GroupedMLP(3, 16, 64, bias=True)
        layer(torch.empty(9, 16), torch.empty(3, dtype=torch.int64), torch.empty(9)).sum().backward()
        assert layer(torch.empty(9, 16), [1, 2, 3]).shape == (9, 16)
    assert layer.down_proj.grad.is_meta
    layer.to_empty(device="cpu").reset_parameters()
    for name, value in layer.named_parameters():
        bound = 1 / 8 if name.startswith("down") else 1 / 4
        assert bound / 2 < value.abs().max() <= bound


def test_saving_and_copying():
    layer, x, sizes, probs, _ = problem("cpu", **LAYERS["gpt_oss"])
    torch.save(layer.state_dict(), file := io.BytesIO())
    loaded = GroupedMLP(5, 24, 40, device="meta", **LAYERS["gpt_oss"])
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=True)
    for twin in (loaded, pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer)):
        assert repr(twin) == repr(layer)
        assert_same(twin(x, sizes, probs), layer(x, sizes, probs))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("experts", "widths", "bias"), [(5, (24, 40), True), (5, (13, 7), False), (1024, (8, 8), True)]
)
def test_one_graph_serves_any_routing_with_no_synchronisation(experts, widths, bias):
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("on this GPU PyTorch's grouped_mm reads the offsets on the host")
    layer, *arguments = problem("cuda", [ROWS] + [0] * (experts - 1), ROWS, widths, bias=bias)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), no_synchronisation():
        results(layer, *arguments)
    with torch.cuda.graph(graph, stream=stream):
        got = results(layer, *arguments)
        with pytest.raises(ValueError, match="group_sizes must be on the GPU while a graph is captured"):
            layer(arguments[0], [0] * experts)
    for tail in (SIZES, (0, 11, 0, 0, 40)):
        arguments[1].copy_(torch.tensor([0] * (experts - 5) + list(tail)))
        graph.replay()
        assert_matches(got, reference(layer, *arguments), torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("wrong", "acts_as"),
    [((-7, 30, -1, 9, 0), (0, 30, 0, 9, 0)), ((3, 2**63 - 1, 2**63 - 1, 5, -(2**63)), (3, 80, 0, 0, 0))],
)
def test_wrong_counts_on_the_gpu_are_clamped(wrong, acts_as):
    layer, x, sizes, probs, dy = problem("cuda", acts_as, bias=True)
    assert_same(results(layer, x, torch.tensor(wrong, device="cuda"), probs, dy), check(layer, x, sizes, probs, dy))


def test_activation_module(device):
    x, up, dy = torch.randn(3, 6, 16, device=device).mul(3).unbind()
    scale = torch.rand(6, device=device)
    module = pickle.loads(pickle.dumps(Activation("swiglu", offset=1)))
    assert module.op == ca.swiglu.with_options(offset=1) == Activation(ca.swiglu, offset=1).op
    assert not module.state_dict()
    assert repr(module) == f"Activation({module.op!r})"
    arrays = {"x": x.requires_grad_(), "up": up.requires_grad_()}
    expected = differentiate(F.silu(x) * (up + 1) * scale[:, None], dy, arrays)
    for call in (module, torch.compile(module, fullgraph=True, backend="aot_eager")):
        torch.testing.assert_close(differentiate(call(x, up, row_scale=scale), dy, arrays), expected)
    with pytest.raises(TypeError, match="limit is not an option"):
        Activation("silu", limit=3)
