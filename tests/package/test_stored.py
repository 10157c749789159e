"""What users have saved must always load, and give the same values. Never write the files of data/stored again."""

import copy
import json
import pickle
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import cupy_act as ca
from cupy_act._core.family import _KINDS
from cupy_act.nn import MLP, Activation, GroupedMLP, MoE
from tests.fp8 import checks as fp8
from tests.frameworks.torch_support import Recorder, registered_operators
from tests.support import processes
from tests.support.backends import Torch
from tests.support.cases import SWIGLU

STORED = Path(__file__).parents[1] / "data" / "stored"
GPT_OSS = ca.swiglu_oai.with_options(interleave=1, limit=1.5)
STAR = ca.define("star_relu", lambda x, s, b: s * ca.math.relu(x) ** 2 + b, s=0.8944, b=-0.4472)


def ramp(*shape):
    """Values that no version of a random generator changes."""
    return 3 * torch.sin(1.7 * torch.arange(np.prod(shape), dtype=torch.float64)).reshape(shape)


def gpt_oss(h):
    gate, up = h[..., ::2].clamp(max=1.5), h[..., 1::2].clamp(-1.5, 1.5)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


def unpickled(name):
    return pickle.loads((STORED / name).read_bytes())


def test_pickled_ops():
    stored, x = unpickled("objects.pickle"), ramp(3, 8)
    assert (stored["built_in"], stored["defined"]) == (GPT_OSS, STAR.with_options(s=2).gated())
    torch.testing.assert_close(stored["built_in"](x), gpt_oss(x))
    torch.testing.assert_close(stored["defined"](x, x), (2 * F.relu(x) ** 2 - 0.4472) * x)
    assert stored["layers"] == [ca.causal_conv1d, ca.l2_norm, ca.decay_gate, ca.gated_rms_norm]
    torch.testing.assert_close(stored["layers"][1](x, eps=0), F.normalize(x, dim=-1))


def test_pickled_routing_ops_and_methods():
    stored, x = unpickled("methods.pickle"), ramp(3, 8)
    assert stored["ops"] == [ca.rms_norm, ca.route, ca.permute, ca.combine]
    torch.testing.assert_close(stored["backward"](x, x).x, x * (x > 0))
    assert stored["quantize"](torch.tensor([[448.0, -2]]), format=ca.FP8()).dequantize().tolist() == [[448, 0]]


def test_pickled_formats_and_results():
    stored = unpickled("objects.pickle")
    assert stored["formats"] == [ca.FP8("e5m2", 64, True, 1e-4, "column_major"), ca.MXFP8("e5m2", "swizzled")]
    assert stored["quantized"].dequantize().tolist() == [[1, -2, 0.5, 288]]
    assert (stored["quantized"].tensor_scale, stored["quantized"].transposed) == (None, None)
    assert (stored["grads"].x, stored["grads"].bias) == (1.5, None)
    assert stored["grads"].parameters == {}


def test_pickled_formats_and_results_for_training():
    stored = unpickled("quantizers.pickle")
    blocks = [ca.FP8(block=(128, 128)), ca.FP8(pow2=True, scale_layout="packed")]
    assert stored["formats"] == [*blocks, ca.MXFP4("swizzled", "down"), ca.NVFP4("swizzled")]
    q = stored["quantized"]
    assert (q.format, q.transposed.format, q.tensor_scale) == (ca.NVFP4(), ca.MXFP4(), 0.5)
    assert q.dequantize().tolist() == q.transposed.dequantize().T.tolist() == [[6, -2], [0.5, 3]]


def test_exported_quantizers():
    """Of dy and x with up to 128 rows, it returns swiglu's y and its Grads, each quantised in both directions."""
    x, dy = ramp(10, 64).float(), ramp(32, 10).float().T.contiguous()
    q, grads = torch.export.load(STORED / "quantizers.pt2").module()(dy, x)
    formats = [each.format for each in (q, q.transposed, grads.x, grads.x.transposed)]
    assert formats == [ca.NVFP4(), ca.FP8(block=(128, 128)), ca.MXFP4(), ca.FP8(scale_layout="column_major")]
    fp8.assert_right(Torch("cpu"), q, SWIGLU, arrays := {"x": x.numpy(), "dy": dy.numpy()})
    fp8.assert_gradients(Torch("cpu"), grads, SWIGLU, arrays)


def test_pickled_formula_of_two_inputs_and_parameters():
    stored, x, up = unpickled("parameters.pickle"), ramp(3, 8), ramp(8, 3).T
    blend = ca.define("blend", lambda x, up, t: ca.math.tanh(x * up) + t * x, t=0.5)
    assert stored["two_inputs"] == blend.with_options(offset=1)
    torch.testing.assert_close(stored["two_inputs"](x, up), torch.tanh(x * (up + 1)) + x / 2)
    assert (stored["grads"].x, stored["grads"].parameters) == (1.5, {"t": 2.5})


def test_pickled_activation_with_tensors():
    module, x = torch.load(STORED / "activation.pt", weights_only=False), ramp(3, 8)
    assert (list(dict(module.named_parameters())), list(module.state_dict())) == (["alpha"], ["alpha", "beta"])
    torch.testing.assert_close(module(x), x + torch.sin(ramp(8) * x) ** 2 / 2)


def check_experts(layer, weights):
    x, probs, expert = ramp(5, 4), ramp(5), [0, 0, 2, 2, 2]
    first, first_bias, down, down_bias = (
        weights[name][expert] for name in ("gate_up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias")
    )
    hidden = gpt_oss(torch.einsum("roi,ri->ro", first, x) + first_bias)
    expected = probs[:, None] * (torch.einsum("roi,ri->ro", down, hidden) + down_bias)
    torch.testing.assert_close(layer(x, [2, 0, 3], probs), expected)


def test_state_dict():
    weights = torch.load(STORED / "grouped_mlp_state.pt")
    layer = GroupedMLP(3, 4, 6, activation=GPT_OSS, bias=True, dtype=torch.float64)
    layer.load_state_dict(weights)
    check_experts(layer, weights)


def test_state_dicts_of_dense_layers():
    states, x, double = torch.load(STORED / "layer_states.pt"), ramp(3, 4), {"dtype": torch.float64}
    snake = Activation("snake", alpha=torch.nn.Parameter(torch.zeros(6, **double)), beta=torch.zeros(6, **double))

    def project(state, name, x):
        return F.linear(x, states[state][f"{name}_proj.weight"], states[state].get(f"{name}_proj.bias"))

    (gate, up), a = project("packed", "gate_up", x).chunk(2, -1), project("learned", "up", x)
    alpha, beta = (states["learned"][f"activation.{name}"] for name in ("alpha", "beta"))
    for state, options, hidden in [
        ("split", {"bias": True}, F.silu(project("split", "gate", x)) * project("split", "up", x)),
        ("packed", {"bias": True, "packed": True}, F.silu(gate) * up),
        ("learned", {"activation": snake}, a + torch.sin(alpha * a) ** 2 / beta),
    ]:
        layer = MLP(4, 6, **options, **double)
        layer.load_state_dict(states[state])
        torch.testing.assert_close(layer(x), project(state, "down", hidden))


def test_state_dict_of_experts_that_are_not_packed():
    state, x, ids = torch.load(STORED / "layer_states.pt")["experts"], ramp(3, 4), torch.tensor([2, 0, 1])
    layer = MoE(3, 4, 6, bias=True, packed=False, dtype=torch.float64)
    layer.load_state_dict(state)

    def project(name, x):
        return torch.einsum("roi,ri->ro", state[f"{name}_proj"][ids], x) + state[f"{name}_proj_bias"][ids]

    expected = project("down", F.silu(project("gate", x)) * project("up", x))
    torch.testing.assert_close(layer(x, ids[:, None], None), expected)


def test_pickled_modules():
    activation, layer = torch.load(STORED / "modules.pt", weights_only=False)
    torch.testing.assert_close(activation(ramp(3, 8)), gpt_oss(ramp(3, 8)))
    check_experts(layer, torch.load(STORED / "grouped_mlp_state.pt"))


def test_exported_grouped_mlp():
    """It holds the operators of the first release, and takes any number of rows."""
    program, weights = torch.export.load(STORED / "grouped_mlp.pt2"), torch.load(STORED / "grouped_mlp_state.pt")
    assert any("cupy_act.grouped_" in str(node.target) for node in program.graph.nodes)
    for module in (program.module(), program.run_decompositions().module()):
        check_experts(lambda x, sizes, probs, module=module: module(x, torch.tensor(sizes), probs), weights)


def test_exported_experts_and_routing():
    """Of x, counts, ids and probs with up to 1024 rows, it returns a GroupedMLP's y, an MoE's, and route(ids, 3)."""
    program, weights = torch.export.load(STORED / "experts.pt2").module(), torch.load(STORED / "grouped_mlp_state.pt")
    sizes, ids = torch.tensor([2, 0, 3]), torch.tensor([[0], [0], [2], [2], [2]])
    for index in (0, 1):
        check_experts(lambda x, _, probs, index=index: program(x, sizes, ids, probs)[index], weights)
    routing = program(ramp(5, 4), sizes, ids.flip(0), ramp(5))[2]
    assert routing.group_sizes.tolist() == [2, 0, 3]
    assert (routing.rows[:, 0].tolist(), routing.choices.tolist()) == ([2, 3, 4, 0, 1], [3, 4, 0, 1, 2])


def test_pickled_layers_and_routing():
    moe, mlp, routing, combine = torch.load(STORED / "layers.pt", weights_only=False)
    weights, x = torch.load(STORED / "grouped_mlp_state.pt"), ramp(2, 4)
    check_experts(lambda x, _, probs: moe(x, torch.tensor([[0], [0], [2], [2], [2]]), probs[:, None]), weights)
    gate, up, down = (mlp.state_dict()[f"{name}_proj.weight"] for name in ("gate", "up", "down"))
    torch.testing.assert_close(mlp(x), (F.silu(x @ gate.T) * (x @ up.T)) @ down.T)
    assert torch.equal(combine(x, routing), x.flip(0))


def test_pickled_patched_model():
    """An MLP and a norm, with the `train` of a model that has Hugging Face's kernels."""
    model, x = torch.load(STORED / "patched.pt", weights_only=False).train(), ramp(3, 4)
    (first, _, second), norm = model
    expected = F.rms_norm(second(F.gelu(first(x))), (4,), norm.weight, 0.5)
    with Recorder() as recorder:
        torch.testing.assert_close(model(x), expected)
    assert len(recorder.calls) == 2
    ca.unpatch(model)
    assert b"cupy_act" not in pickle.dumps(model)


def test_a_pickled_report():
    report = pickle.loads((STORED / "report.pickle").read_bytes())
    assert (report.fused, report.skipped) == ({"": "rms_norm(eps=0.5)"}, {})
    assert str(report).startswith("Fused 1 module")


@pytest.mark.parametrize("kind", ["experts", "conv"])
def test_pickled_attributes_of_patched_modules(kind):
    """The file has what `patch` adds to each module, but not the modules, whose pickles are not ours to keep."""
    from tests.patch.support import assert_same
    from tests.patch.test_experts_and_conv import Mixer, experts, routed

    modules = {"experts": experts("grouped_mm"), "conv": Mixer()}
    module, plain = modules[kind], copy.deepcopy(modules[kind])
    with (STORED / "patched_attributes.pickle").open("rb") as file:
        unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": staticmethod(modules.get)})(file)
        vars(module).update(unpickler.load()[kind])
    assert_same(module, plain, *(routed() if kind == "experts" else [ramp(2, 6, 7).float()]))
    ca.unpatch(module)
    assert vars(module).keys() == vars(plain).keys()


def every_call():
    """Each kind of call, with each of its fields set somewhere."""
    x, row, probs, sizes = ramp(2, 4, 64).float(), ramp(64).float(), ramp(2, 4).float(), torch.tensor([3, 4])
    half, weight = x[..., :32], ramp(64, 3).float()
    options = {"limit": 2, "clamp_at": "before_bias", "offset": 0.5, "interleave": 2, "gate_first": False}
    ca.situ_glu(x, bias=row, row_scale=0.5, group_sizes=sizes, out_dtype="float64", **options)
    ca.silu(x, row_counts=sizes, out=torch.ones_like(x), padding="keep")
    GPT_OSS.backward(half, x, bias=row, row_scale=probs, wrt=("bias", "row_scale"), return_output=True)
    ca.swiglu(x.clone().requires_grad_(), save_input="e4m3").backward(half)
    STAR.gated().backward(x, x, x, s=2)
    ca.swiglu.quantize(x, format=ca.FP8("e5m2", 32, True, 1e-4, "column_major")).dequantize()
    ca.gelu.quantize(x[0], format=ca.MXFP8(scale_layout="swizzled")).dequantize()
    ca.relu.quantize(x, format=ca.FP8(block="tensor"), quant_scale=0.25).dequantize()
    ca.causal_conv1d(x, weight, row, return_history=True)
    ca.causal_conv1d.backward(x[:1], x[:1], weight, cu_seqlens=torch.tensor([0, 1, 4]), activation=STAR)
    ca.l2_norm(x, eps=0.5)
    ca.gated_rms_norm.backward(x, x, x.flip(0), row, activation=ca.quick_gelu, weight_offset=1)
    ca.decay_gate(x, row[:4], row)
    ca.decay_gate.backward(x, x, row[:4], row, wrt=("a_log",))


def serving_and_routing_calls():
    x, weight, pool, slots = ramp(2, 4, 8).float(), ramp(8, 3).float(), ramp(3, 2, 8).float(), torch.tensor([2, 0])
    ca.silu(x.mT, order="K")
    ca.snake.backward(x, x, alpha=x[0, 0])
    ca.causal_conv1d(x, weight, history=pool, slots=slots, has_history=slots > 0, rewind=slots // 2)
    ca.causal_conv1d.backward(x, x, weight, sequence_ids=(x[..., 0] > 0).int(), order="K")
    ca.rms_norm(x, x[0], weight_offset=1)
    ca.gated_rms_norm.backward(x, x, x.flip(0), gate_before_norm=True)
    routing, probs = ca.route(torch.tensor([[2, 0], [5, 2], [2, 1], [0, 0]]), 3, 2), ramp(4, 2)
    rows = ca.permute(x[0], routing)
    ca.permute.backward(rows, x[0], routing)
    ca.combine(rows, routing, probs)
    ca.combine.backward(x[1], rows, routing, probs)


def quantizing_calls():
    x, square, packed = ramp(6, 64).float(), ca.FP8(block=(128, 128)), ca.FP8(pow2=True, scale_layout="packed")
    ca.swiglu.quantize(x, format=packed, transposed=ca.MXFP4("swizzled", "down")).transposed.dequantize()
    ca.gelu.quantize(x, format=ca.NVFP4(), transposed=square, quant_scale=0.25).dequantize()
    ca.swiglu.backward(x[:, :32], x, bias=x[0], format=square, return_output=True).x.dequantize()
    STAR.gated().backward(x, x, x.flip(0), format=packed, transposed=ca.NVFP4(), wrt=("up",)).up.dequantize()
    ca.rms_norm.quantize(x, x[0], format=ca.MXFP4(), eps=0.5, weight_offset=1)
    ca.gated_rms_norm.quantize(x, x.flip(0), format=ca.FP8(block="tensor"), quant_scale=x[0, 1], gate_before_norm=True)
    routing = ca.Routing(None, torch.tensor([[2], [0]]).int(), torch.tensor([1, -1, 0]).int())
    ca.permute.quantize(x[:2], routing, format=ca.FP8("e5m2", "row"))


CALLS = {
    "calls.json": every_call,
    "serving_and_routing_calls.json": serving_and_routing_calls,
    "quantizing_calls.json": quantizing_calls,
}


def test_every_kind_of_call_is_stored():
    stored = {json.loads(text)["kind"] for name in CALLS for text, _ in json.loads((STORED / name).read_text())}
    kinds = {kind for kind, family in _KINDS.items() if family.__module__.startswith("cupy_act.")}
    assert stored == kinds, "add a file with calls of the new family"


@pytest.mark.parametrize("name", CALLS)
def test_call_texts(name):
    """The file has the text and the names that an exported program holds for each of its calls, in order."""
    stored = json.loads((STORED / name).read_text())
    with Recorder() as recorder:
        CALLS[name]()
    for (text, names), (_, (_, names_now, tensors, *buffers), expected) in zip(stored, recorder.calls, strict=True):
        if buffers:  # stored programs give them to `call`, which leaves them as they are, so they start as they did
            tensors, expected = [*tensors, *map(torch.ones_like, buffers[0])], buffers[0]
        by_name = dict(zip(names_now.split(","), tensors, strict=True))
        with torch.no_grad():
            results = torch.ops.cupy_act.call(text, names, [by_name[each] for each in names.split(",")])
        for got, now in zip(results, expected, strict=True):
            assert (got.dtype, got.stride()) == (now.dtype, now.stride()), text
            assert torch.equal(got.double(), now.double()), text


@pytest.mark.parametrize("imports", ["import torch, cupy_act", "import cupy_act.nn, torch"])
@pytest.mark.thorough(unless={"imports": ["import cupy_act.nn, torch"]})
def test_exported_program_in_a_new_process(imports):
    """It returns swiglu(x, limit=10), its Grads under dy = 1 and its Quantized, for any number of rows."""
    code = f"""
        program = torch.export.load({str(STORED / "program.pt2")!r}).module()
        y, grads, quantized = program(torch.tensor([[1.0, 2.0], [20.0, 20.0], [0.0, 0.0]]))
        assert quantized.format == cupy_act.FP8(block="row")
        print(*y[:2, 0].tolist(), *grads.x[0].tolist(), quantized.dequantize()[1].item())
    """
    printed = [float(word) for word in processes.finish(processes.start(imports, code)).split()]
    assert printed == pytest.approx([1.46212, 99.9955, 1.85534, 0.73106, 99.9955], rel=1e-5)


def test_exported_program_with_buffers():
    """Of x, a weight, a history and a pool, it returns the convolution of x, and moves the history on.

    It also writes silu of that into pool[1:3]. So it holds `write1` and `write0`.
    """
    program = torch.export.load(STORED / "program_with_buffers.pt2")
    assert {"cupy_act.write0.default", "cupy_act.write1.default"} <= {str(node.target) for node in program.graph.nodes}
    for module in (program.module(), program.run_decompositions().module()):
        x, weight, history, pool = ramp(2, 1, 4), ramp(4, 3), ramp(2, 2, 4), torch.zeros(6, 1, 4, dtype=torch.float64)
        window = torch.cat([history, x], 1)
        expected = torch.einsum("btc,ct->bc", window, weight)[:, None]
        torch.testing.assert_close(module(x, weight, history, pool[2:]), expected)
        assert torch.equal(history, window[:, 1:])
        torch.testing.assert_close(pool, F.pad(F.silu(expected), (0, 0, 0, 0, 3, 1)))


def test_exported_gradients_with_buffers():
    """Three of swiglu.backward, with ever more results, each of which writes its dx into one of three buffers."""
    program = torch.export.load(STORED / "gradients_with_buffers.pt2").module()
    dy, x, up, bias, scale, dx = ramp(3, 4).cos(), ramp(3, 4), ramp(3, 4).flip(0), ramp(4), ramp(3), ramp(3, 3, 4)
    results = program(dy, x, up, bias, scale, dx)
    for index, grads in enumerate(results):
        arrays = {"x": x, "up": up, "bias": bias} | ({"up_bias": bias, "row_scale": scale} if index else {})
        given = {name: array.clone().requires_grad_() for name, array in arrays.items()}
        y = F.silu(given["x"] + given["bias"]) * (given["up"] + given.get("up_bias", 0))
        y = y * given["row_scale"][:, None] if index else y
        y.backward(dy)
        torch.testing.assert_close(dx[index], given["x"].grad)
        for name, leaf in given.items():
            torch.testing.assert_close(getattr(grads, name), leaf.grad)
    torch.testing.assert_close(results[2].y, y)


def test_exported_step_on_a_view_of_a_pool():
    """It is decomposed. Of x, a weight, two layers' pools and slots, it moves on the histories in pools[1].mT."""
    x, weight, pools, slots = ramp(2, 1, 4), ramp(4, 3), ramp(2, 3, 4, 2), torch.tensor([1, 2])
    window, expected = torch.cat([pools[1, slots].mT, x], 1), pools.clone()
    expected[1, slots] = window[:, 1:].mT
    y = torch.export.load(STORED / "pool.pt2").module()(x, weight, pools, slots)
    torch.testing.assert_close(y, F.silu(torch.einsum("btc,ct->bc", window, weight))[:, None])
    assert torch.equal(pools, expected)


def test_exported_operators_of_gradients_and_other_devices():
    """It calls by name those that no layer's forward pass holds on the CPU: a product, three outer ones, and silu."""
    dy, x, weight, ends = ramp(5, 6), ramp(5, 4), ramp(3, 6, 4), torch.tensor([1, 1, 5]).int()
    product, *outers, silu = torch.export.load(STORED / "operators.pt2").module()(dy, x, weight, ends)
    torch.testing.assert_close(product, torch.einsum("roi,ri->ro", weight[[0, 2, 2, 2, 2]], x))
    expected = torch.stack([dy[rows].T @ x[rows] for rows in (slice(1), slice(0), slice(1, 5))])
    torch.testing.assert_close(outers, [expected] * 3)
    torch.testing.assert_close(silu, F.silu(x))


def test_every_operator_is_stored():
    stored = set()
    for path in STORED.glob("*.pt2"):
        with zipfile.ZipFile(path) as archive:
            (graph,) = [name for name in archive.namelist() if name.endswith("models/model.json")]
            stored.update(re.findall(r"cupy_act\.(\w+)\.default", archive.read(graph).decode()))
    assert stored == registered_operators(), "add a program that holds the new operator"


def test_exported_fp8_gradients():
    """Of dy, x and the parameters of the pickled layer, it returns their gradients, with gate's and up's joined."""
    layer = torch.load(STORED / "fp8_mlp.pt", weights_only=False)
    x, dy = torch.randn(2, 19, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    with torch.no_grad():
        got = torch.export.load(STORED / "fp8_backward.pt2").module()(dy, x, list(layer.parameters()))
    leaves = [x.requires_grad_(), *layer.parameters()]
    dx, gate, gate_bias, up, up_bias, *down = torch.autograd.grad(layer(x), leaves, dy)
    expected = [dx, torch.cat([gate, up]), torch.cat([gate_bias, up_bias]), *down]
    torch.testing.assert_close(list(got), expected, rtol=0, atol=0)


def test_pickled_and_exported_fp8_layer():
    """The program holds the layer's weights, takes any number of rows, and has every gradient."""
    layer = torch.load(STORED / "fp8_mlp.pt", weights_only=False)
    program = torch.export.load(STORED / "fp8_mlp.pt2")
    assert layer.fp8 == ca.FP8(block=128, pow2=True, amax_floor=1e-4)
    assert "cupy_act.fp8_mlp.default" in {str(node.target) for node in program.graph.nodes}

    # Not ramps, whose sums over the rows cancel and leave mostly rounding.
    x, dy = torch.randn(2, 19, 16, generator=torch.Generator().manual_seed(0)).bfloat16()

    def results(module, call):
        leaves = [x.requires_grad_(), *(module.get_parameter(name) for name in layer.state_dict())]
        y = call(x)
        return [y, *torch.autograd.grad(y, leaves, dy)]

    got, exported = results(layer, layer), program.module()
    assert all(map(torch.equal, results(exported, exported), got))
    exact = results(layer, lambda x: layer.down_proj(F.silu(layer.gate_proj(x)) * layer.up_proj(x)))
    for ours, theirs in zip(got, exact, strict=True):
        assert (ours - theirs).norm() < 0.09 * theirs.norm()  # up to six roundings to e4m3, of 2.7% each
