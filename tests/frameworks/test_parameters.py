"""Parameter arrays under autograd and the compilers, in `Grads` as a tree, and in the modules."""

import copy
import pickle

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_flatten, tree_unflatten

import cupy_act as ca
from cupy_act.nn import Activation, GroupedMLP
from tests.emulator.tensors import emulating_tensors
from tests.fp8.reference import rounded
from tests.frameworks.torch_support import assert_right, check_autograd, gradients, upload
from tests.support.cases import BLEND, SUBJECTS, inputs, parameter
from tests.support.checks import assert_results, by_name, without_dy

SNAKE = SUBJECTS["snake"]
ARRAYS = inputs(SNAKE, (70, 40)) | {"alpha": parameter(40), "beta": parameter(1, seed=1)}


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    torch.compiler.reset()
    if request.param == "emulated":
        with emulating_tensors():
            yield "cpu"
    else:
        yield request.param


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


each_route = pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])


@each_route
@pytest.mark.parametrize("wrt", [("x", "alpha", "beta"), ("alpha",)], ids=["all", "one"])
def test_autograd(device, wrap, wrt):
    check_autograd(wrap(lambda **given: ca.snake(**given)), ARRAYS, device, SNAKE, wrt)


def test_compiled_backward_and_quantize(device):
    def step(dy, x, alpha, beta, buffer):
        grads = ca.snake.backward(dy, x, alpha=alpha, beta=beta, out=ca.Grads(parameters={"beta": buffer}))
        return grads, ca.snake.quantize(x, alpha=alpha, beta=2.0, format=ca.FP8()).scale

    (given, dy), buffer = upload(ARRAYS, device, ()), torch.empty(1, device=device)
    grads, scale = compiled(step)(dy, **given, buffer=buffer)
    assert set(grads.parameters) == {"alpha", "beta"}
    assert_right(by_name(grads) | {"beta": buffer}, ARRAYS, SNAKE)
    assert torch.equal(scale, step(dy, **given, buffer=buffer)[1])


def test_two_inputs_with_a_saved_input(device):
    arrays = inputs(BLEND, (5, 40)) | {"t": parameter(40)}
    given, dy = upload(arrays, device, ("x", "t"))
    y = BLEND.op(**given, save_input="e4m3")
    assert_right({"y": y}, arrays, BLEND)
    assert_right(gradients(y, given, dy), arrays | {"x": rounded(arrays["x"]).astype(np.float32)}, BLEND)


@pytest.mark.bridge
def test_jax():
    given = {name: jax.numpy.asarray(array) for name, array in without_dy(ARRAYS).items()}

    @jax.jit
    def step(given):
        y, pull_back = jax.vjp(lambda given: ca.snake(**given), given)
        return pull_back(jax.numpy.asarray(ARRAYS["dy"]))[0] | {"y": y}, ca.snake.backward(ARRAYS["dy"], **given)

    results, grads = jax.tree.map(np.asarray, step(given))
    assert set(by_name(grads)) == set(given)
    for each in (results, by_name(grads)):
        assert_results(each, SNAKE.expected(ARRAYS), ARRAYS)


def test_grads_as_a_tree():
    assert tree_flatten(ca.Grads(x=1))[0] == jax.tree.leaves(ca.Grads(x=1)) == [1]
    assert tree_unflatten(*tree_flatten(ca.Grads(x=1))).parameters == {}
    grads = ca.Grads(x=1, parameters={"a": 2, "b": 3})
    assert tree_flatten(grads)[0] == jax.tree.leaves(grads) == [1, 2, 3]
    assert vars(tree_unflatten(*tree_flatten(grads))) == vars(jax.tree.map(int, grads)) == vars(grads)


@each_route
def test_activation_holds_parameters_and_buffers(device, wrap):
    given, dy = upload(ARRAYS, "cpu", ("x",))
    module = Activation("snake", alpha=torch.nn.Parameter(given["alpha"]), beta=given["beta"])
    module = copy.deepcopy(pickle.loads(pickle.dumps(module))).to(device)
    assert (list(dict(module.named_parameters())), list(module.state_dict())) == (["alpha"], ["alpha", "beta"])
    assert repr(module) == f"Activation({ca.snake!r}, alpha=[40], beta=[1])"
    y = wrap(module)(given["x"].to(device))
    y.backward(dy.to(device))
    assert_right({"y": y, "x": given["x"].grad, "alpha": module.alpha.grad}, ARRAYS, SNAKE)
    assert_right({"y": module(given["x"].to(device), beta=2)}, ARRAYS | {"beta": np.float32([2])}, SNAKE)


@pytest.mark.parametrize("name", ["training", "forward", "float", "_buffers", "_tensor_names"])
def test_activation_refuses_the_name_of_an_attribute(name):
    op = ca.define("own", lambda x, **given: given[name] * x, **{name: 1})
    with pytest.raises(ValueError, match=f"^Activation: {name} is an attribute of the module; rename"):
        Activation(op, **{name: torch.nn.Parameter(torch.ones(1))})
    assert Activation(op, **{name: 2}).op == op.with_options(**{name: 2})


def test_a_parameter_may_be_assigned_later():
    module, x = Activation("leaky_relu"), torch.tensor([-2.0, 3.0])
    assert not module.state_dict()
    module.slope = torch.nn.Parameter(torch.tensor(0.25))
    module(x).sum().backward()
    assert module(x).tolist() == [-0.5, 3] and module.slope.grad == -2


def test_the_layer_refuses_an_activation_whose_forward_it_would_skip():
    class Doubled(Activation):
        def forward(self, x):
            return 2 * super().forward(x)

    with pytest.raises(TypeError, match="the forward of Doubled would not be called"):
        GroupedMLP(2, 4, 4, activation=Doubled("swiglu"))


def test_bad_tensors_for_the_modules():
    with pytest.raises(TypeError, match=r"^Activation: alpha must be float16"):
        Activation("snake", alpha=torch.ones(1, dtype=torch.int32))
    with pytest.raises(TypeError, match=r"^swiglu: limit must be a Python or NumPy number"):
        Activation("swiglu", limit=torch.ones(1))
    with pytest.raises(ValueError, match=r"^snake: .*alpha must have shape .*\(3, 8\), got \(2, 8\)"):
        GroupedMLP(3, 4, 8, activation=Activation("snake", alpha=torch.ones(2, 8)))
    layer = GroupedMLP(3, 4, 8, activation=Activation("snake", alpha=torch.ones(8, device="meta")))
    with pytest.raises(ValueError, match=r"^GroupedMLP: activation.alpha must be on x's device"):
        layer(torch.ones(3, 4), [1, 1, 1])


def plain_layer(layer, x, expert, probs):
    def project(name, rows):
        bias = getattr(layer, f"{name}_bias")
        return torch.einsum("roi,ri->ro", getattr(layer, name)[expert], rows) + (0 if bias is None else bias[expert])

    gate, up = project("gate_up_proj", x[: len(expert)]).chunk(2, -1)
    hidden = (gate + torch.sin(layer.activation.alpha[expert] * gate) ** 2 / (layer.activation.beta + 1e-9)) * up
    return F.pad(probs[: len(expert), None] * project("down_proj", hidden), (0, 0, 0, len(x) - len(expert)))


@pytest.mark.parametrize(
    ("recompute", "bias", "only", "wrap"),
    [
        (False, False, "", None),
        (True, True, "", None),
        (True, False, "activation.alpha", None),
        (False, True, "", compiled),
    ],
    ids=["plain", "recompute", "frozen but for one", "compiled"],
)
def test_an_activation_trains_with_its_layer(device, recompute, bias, only, wrap):
    alpha, beta = (torch.nn.Parameter(torch.rand(shape) + 0.5) for shape in [(3, 8), ()])
    activation = Activation(ca.snake.gated(), alpha=alpha, beta=beta)
    layer = GroupedMLP(3, 4, 8, activation=activation, bias=bias, recompute=recompute)
    layer = pickle.loads(pickle.dumps(layer)).to(device, torch.float64)
    assert {"activation.alpha", "activation.beta"} <= set(layer.state_dict())
    leaves = [tensor for name, tensor in layer.named_parameters() if tensor.requires_grad_(only in name).requires_grad]
    x, dy = torch.randn(2, 9, 4, dtype=torch.float64, device=device)
    probs, sizes = torch.rand(9, dtype=torch.float64, device=device), torch.tensor([2, 0, 5], device=device)
    ours, theirs = (wrap(layer) if wrap else layer)(x, sizes, probs), plain_layer(layer, x, [0] * 2 + [2] * 5, probs)
    torch.testing.assert_close(*((y, torch.autograd.grad(y, leaves, dy)) for y in (ours, theirs)))
