"""`MLP` and `mlp`."""

import contextlib
import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

import cupy_act as ca
from cupy_act.nn import MLP, Activation, mlp
from tests.nn.support import FORMULAS, GPT_OSS, assert_matches, assert_same, differentiate

KINDS = {
    "llama": {},
    "packed": {"activation": GPT_OSS, "packed": True, "bias": True},
    "unary": {"activation": "squared_relu", "bias": True},
}


def problem(device, tokens=(2, 9), dtype=torch.bfloat16, **options):
    x, dy = torch.randn(2, *tokens, 24, dtype=dtype).to(device)
    return MLP(24, 40, dtype=dtype, **options).to(device), x.clone().requires_grad_(), dy


def results(layer, x, dy, call=None):
    return differentiate((layer if call is None else call)(x), dy, {"x": x, **dict(layer.named_parameters())})


def reference(layer, x, dy):
    twin = copy.deepcopy(layer).cpu().double()
    *first, down = twin.children()
    x = x.detach().cpu().double().requires_grad_()
    return results(
        twin, x, dy.cpu().double(), lambda x: down(FORMULAS[twin.activation](torch.cat([p(x) for p in first], -1)))
    )


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tokens", [(2, 9), (), (0,)], ids=str)
def test_values_and_gradients(device, kind, recompute, tokens):
    layer, x, dy = problem(device, tokens, recompute=recompute, **KINDS[kind])
    got = results(layer, x, dy)
    assert_matches(got, reference(layer, x, dy), x.dtype)
    weights = {name.replace(".weight", "").replace(".", "_"): tensor for name, tensor in layer.named_parameters()}
    assert_same(
        results(layer, x, dy, lambda x: mlp(x, activation=layer.activation, recompute=recompute, **weights)), got
    )


@pytest.mark.parametrize("model", ["llama", "phi3"])
def test_checkpoints_of_hugging_face_load(model):
    import transformers

    settings = transformers.AutoConfig.for_model(model, hidden_size=32, intermediate_size=40)
    theirs = getattr(getattr(getattr(transformers.models, model), f"modeling_{model}"), f"{model.title()}MLP")(settings)
    ours, x = MLP(32, 40, packed=model == "phi3"), torch.randn(3, 32)
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours(x), theirs(x))


def test_recompute_makes_no_new_array_of_the_activation(device, monkeypatch):
    layer, x, dy = problem(device, recompute=True)
    addresses, backward, seen = [], ca.Op.backward, []
    for projection in (layer.gate_proj, layer.up_proj):
        projection.register_forward_hook(lambda _module, _inputs, y: addresses.append(y.data_ptr()))

    def spy(op, dhidden, **arguments):
        grads = backward(op, dhidden, **arguments)
        seen.extend([grads.x.data_ptr(), grads.up.data_ptr(), grads.y.data_ptr() == dhidden.data_ptr()])
        return grads

    monkeypatch.setattr(ca.Op, "backward", spy)
    results(layer, x, dy)
    assert seen == [*addresses, True]


@pytest.mark.parametrize("holder", ["forward hook", "saved-tensor hook", "retained graph"])
def test_recompute_overwrites_nothing_that_another_holds(device, holder):
    layer, x, dy = problem(device, recompute=True)
    expected, held = results(layer, x, dy), []

    def keep(tensor):
        held.append((tensor, tensor.clone()))
        return tensor

    if holder == "forward hook":
        layer.gate_proj.register_forward_hook(lambda _module, _inputs, y: keep(y))
    hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
    with hooks if holder == "saved-tensor hook" else contextlib.nullcontext():
        y = layer(x)
    arrays = {"x": x, **dict(layer.named_parameters())}
    if holder == "retained graph":
        assert_same(differentiate(y, dy, arrays, retain_graph=True), expected)
    assert_same(differentiate(y, dy, arrays), expected)
    assert all(torch.equal(*pair) for pair in held)


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda tensor: tensor.detach().numpy(), torch.from_numpy),
        (
            lambda tensor: (tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()),
            lambda parts: torch.empty(0).set_(*parts),
        ),
    ],
    ids=["array", "storage"],
)
def test_recompute_overwrites_nothing_that_a_hook_keeps_as_no_tensor(pack, unpack):
    layer, x, dy = problem("cpu", dtype=torch.float32, recompute=True)
    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        y = layer(x)
    assert_same(*[torch.autograd.grad(y, x, dy, retain_graph=True) for _ in range(2)])


def test_a_hook_or_an_adapter_on_the_second_projection_runs():
    layer, x, _ = problem("cpu", recompute=True)
    y, hook = layer(x), layer.down_proj.register_forward_hook(lambda _module, _inputs, y: -y)
    assert_same(layer(x), -y)
    hook.remove()
    layer.down_proj.forward = lambda hidden: -F.linear(hidden, layer.down_proj.weight)
    assert_same(layer(x), -y)
    del layer.down_proj.forward
    layer.down_proj = torch.nn.Sequential(layer.down_proj, torch.nn.ReLU())
    assert_same(layer(x), y.relu())


@pytest.mark.parametrize("recompute", [False, True])
def test_autocast_compile_and_copies(device, recompute):
    torch.compiler.reset()
    layer, x, dy = problem(device, dtype=torch.float32, recompute=recompute, bias=True)
    expected, compiled = reference(layer, x, dy), torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_matches(
        results(layer, x, dy, torch.autocast(device, torch.bfloat16)(layer.forward)), expected, torch.bfloat16
    )
    assert_matches(results(layer, x, dy, compiled), expected, torch.float32)
    assert_same(pickle.loads(pickle.dumps(layer))(x), layer(x))


def test_recompute_where_autocast_covers_only_a_part(device):
    layer, x, dy = problem(device, dtype=torch.float32, recompute=True, packed=True)
    expected, y = reference(layer, x, dy), layer(x)
    with torch.autocast(device, torch.bfloat16):
        got = results(layer, x, dy, lambda _: y)
    assert_matches(got, expected, torch.bfloat16)

    layer.gate_up_proj.register_forward_hook(lambda _module, _inputs, y: y.float())  # as an adapter may
    got = results(layer, x, dy, torch.autocast(device, torch.bfloat16)(layer.forward))
    assert_matches(got, expected, torch.bfloat16)


@pytest.mark.parametrize("recompute", [False, True])
def test_an_activation_trains_with_the_layer(device, recompute):
    activation = Activation("leaky_relu", slope=torch.nn.Parameter(torch.rand(40)))
    layer, x, dy = problem(device, (5,), torch.float32, activation=activation, recompute=recompute)
    expected = results(layer, x, dy, lambda x: layer.down_proj(F.prelu(layer.up_proj(x), layer.activation.slope)))
    torch.testing.assert_close(results(layer, x, dy), expected)
    assert "activation.slope" in expected


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace.*:DeprecationWarning")
def test_jit_trace_with_recompute():
    layer, x, _ = problem("cpu", recompute=True)
    assert_same(torch.jit.trace(layer, x)(x), layer(x))


def test_bad_arguments():
    layer, x, _ = problem("cpu")
    with pytest.raises(ValueError, match=r"MLP: x must have shape \(\.\.\., 24\)"):
        layer(x[..., 1:])
    with pytest.raises(ValueError, match="MLP: intermediate_size must be at least 1"):
        MLP(8, 0)
    with pytest.raises(ValueError, match=r"mlp: up_proj must have shape \(40, 24\)"):
        mlp(x, activation="relu", up_proj=layer.down_proj.weight, down_proj=layer.down_proj.weight)
