"""Second, higher and forward-mode derivatives in PyTorch, for every family."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import cupy_act as ca
from tests.frameworks.torch_support import Recorder, on_each_device
from tests.support.calls import CALLS, tensors_of

pytestmark = on_each_device
each_call = pytest.mark.parametrize("name", CALLS)
close = torch.testing.assert_close


def function_of(name, device):
    """The call as a function of its float64 tensors, and those."""
    op, arrays, options = CALLS[name]
    given = tensors_of(arrays, device)
    names = [key for key, tensor in given.items() if tensor.is_floating_point()]
    inputs = tuple(given[key].requires_grad_() for key in names)
    return lambda *tensors: op(**given | dict(zip(names, tensors, strict=True)), **options), inputs


def random(*shape, device):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(len(shape))).to(device)


@each_call
@pytest.mark.thorough(
    unless={
        "name": [
            "masked",
            "two inputs",
            "decay gate",
            "resumed convolution",
            "gated norm",
            "combine",
            "parameters",
            "permute",
            "l2 norm",
            "slabs",
        ]
    }
)
def test_finite_differences(device, name):
    function, inputs = function_of(name, device)
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, check_batched_forward_grad=True)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, check_batched_grad=True)


@each_call
@pytest.mark.thorough(one_in=2)
def test_every_order_of_the_modes_gives_one_hessian(device, name):
    function, inputs = function_of(name, device)
    inputs, everything = [tensor.detach() for tensor in inputs], tuple(range(len(inputs)))

    def loss(*tensors):
        return function(*tensors).sin().sum()

    expected = torch.autograd.functional.hessian(loss, tuple(inputs))
    assert expected[0][0].any()
    for outer, inner in ((func.jacfwd, func.jacrev), (func.jacrev, func.jacrev), (func.jacrev, func.jacfwd)):
        close(outer(inner(loss, everything), everything)(*inputs), expected)


TWINS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "softplus": lambda x: torch.log(1 + torch.exp(x)),
    "mish": lambda x: x * torch.tanh(torch.log(1 + torch.exp(x))),
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "relu": torch.relu,
    "squared_relu": lambda x: torch.relu(x) ** 2,
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    "hardswish": lambda x: x * F.relu6(x + 3) / 6,
}


@pytest.mark.parametrize("name", TWINS)
def test_four_orders_are_those_of_torch_at_the_kinks_too(device, name):
    def derivatives(function):
        x = torch.cat([3 * random(9, device=device), torch.tensor([0.0, 6.0], device=device)]).requires_grad_()
        found = [function(x)]
        for _ in range(4):
            found += torch.autograd.grad((found[-1] + x**6 / 720).sum(), x, create_graph=True)
        return found, func.jvp(function, (x.detach(),), (torch.ones_like(x),))

    close(derivatives(ca.get(name)), derivatives(TWINS[name]))


def test_a_branch_that_is_not_taken_spoils_no_derivative(device):
    op = ca.define("root", lambda x, a: ca.math.where(x > 0, a * ca.math.sqrt(x) * ca.math.log(x), a * x**3), a=2)
    x = torch.tensor([-2.0, 0.0, 1.0], dtype=torch.float64, device=device)
    expected = torch.diag(torch.tensor([-24.0, 0.0, 0.0], dtype=torch.float64, device=device))
    for outer in (func.jacrev, func.jacfwd):
        for inner in (func.jacrev, func.jacfwd):
            close(outer(inner(lambda x: op(x).sum()))(x), expected)


def test_a_root_has_derivatives_where_its_argument_is_0(device):
    x, root = torch.tensor([-100.0, 4.0], device=device), ca.define("root", lambda x: ca.math.sqrt(ca.math.relu(x)))
    for outer in (func.jacrev, func.jacfwd):
        assert outer(root)(x).diag().tolist() == [0, 0.25]
        for inner in (func.jacrev, func.jacfwd):
            tail = outer(inner(ca.sqrtsoftplus))(x[0])
            assert tail.item() == pytest.approx(np.exp(-50) / 4, rel=1e-5, abs=0)


def test_forward_mode_checks_counts_on_the_host(device):
    x, sizes = random(4, 2, device=device), torch.tensor([3, 2])
    with pytest.raises(ValueError, match="group_sizes must add up"):
        func.jvp(lambda x: ca.silu(x, group_sizes=sizes), (x,), (x,))
    with forward_ad.dual_level(), pytest.raises(ValueError, match="group_sizes must add up"):
        ca.silu(forward_ad.make_dual(x, x), group_sizes=sizes)


@pytest.mark.parametrize("name", ["masked", "groups", "slabs", "parameters", "packed convolution"])
def test_nan_in_padding_reaches_no_derivative(device, name):
    function, (x, *others) = function_of(name, device)
    is_padding = (function(x, *others) == 0).all(-1, keepdim=True)
    assert is_padding.any()

    def derivatives(filler):
        inputs = (x.detach().masked_fill(is_padding, filler).requires_grad_(), *others)
        dy = torch.ones_like(function(*inputs)).masked_fill(is_padding, filler)
        first = torch.autograd.grad(function(*inputs), inputs, dy, create_graph=True)
        second = torch.autograd.grad(sum(gradient.square().sum() for gradient in first), inputs)
        return (
            second,
            func.jvp(function, inputs, inputs),
            func.grad(lambda *t: func.jvp(function, t, t)[1].sum(), 1)(*inputs),
        )

    close(derivatives(np.nan), derivatives(1.0))


def penalty(function, x, weight):
    (dx,) = torch.autograd.grad(function(x @ weight).sum(), x, create_graph=True)
    return torch.autograd.grad(dx.square().sum(), weight)[0]


def plain_swiglu(x):
    return F.silu(x[..., :4]) * x[..., 4:]


def test_a_gradient_penalty(device):
    x, weight = random(5, 3, device=device).requires_grad_(), random(3, 8, device=device).requires_grad_()
    expected = penalty(plain_swiglu, x, weight)
    with Recorder() as recorder:
        close(penalty(ca.swiglu, x, weight), expected)
    assert len(recorder.calls) == 2  # the forward call, and the first derivative as one call
    close(penalty(lambda x: checkpoint(ca.swiglu, x, use_reentrant=False), x, weight), expected)
    with torch.autograd.graph.save_on_cpu():
        close(penalty(ca.swiglu, x, weight), expected)
    close(penalty(ca.swiglu, x.bfloat16(), weight.bfloat16()).double(), expected, rtol=0.1, atol=0.1)
    close(penalty(lambda x: ca.swiglu(x, x), x, weight), penalty(lambda x: F.silu(x) * x, x, weight))


def test_the_explicit_backward_has_derivatives(device):
    def grads(dy, x, bias):
        found = ca.swiglu.backward(dy, x, bias=bias, return_output=True)
        return found.x, found.bias, found.y

    inputs = [random(*shape, device=device).requires_grad_() for shape in ((3, 2), (3, 4), (4,))]
    assert torch.autograd.gradcheck(grads, inputs, check_forward_ad=True)


def test_compiled_and_exported(device):
    x = random(8, device=device)
    expected = func.hessian(lambda x: plain_swiglu(x).sum())(x)
    torch.compiler.reset()
    close(torch.compile(func.hessian(lambda x: ca.swiglu(x).sum()), fullgraph=True, backend="aot_eager")(x), expected)
    program = torch.export.export(ca.nn.Activation("swiglu"), (x,)).module()
    close(torch.autograd.functional.hessian(lambda x: program(x).sum(), x), expected)
    close(func.jacfwd(program)(x), func.jacfwd(plain_swiglu)(x))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_forward_mode_drops_no_tangent(device, backend):
    def by_duals(function, x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent

    x = random(8, device=device)
    for derive in (by_duals, lambda function, x: func.jvp(function, (x,), (x.cos(),))[1]):
        torch.compiler.reset()
        close(torch.compile(derive, fullgraph=True, backend=backend)(ca.swiglu, x), derive(plain_swiglu, x))


def test_the_returned_history_has_no_tangent(device):
    x, weight = random(1, 4, 2, device=device), random(2, 3, device=device)
    with forward_ad.dual_level():
        results = ca.causal_conv1d(forward_ad.make_dual(x, x), weight, return_history=True)
        assert [forward_ad.unpack_dual(result).tangent is None for result in results] == [False, True]


def test_what_is_refused_raises(device):
    x, saving = random(2, 32, device=device).float(), ca.swiglu.with_options(save_input="e4m3")
    for outer in (func.jacfwd, func.jacrev):
        with pytest.raises(TypeError, match="swiglu: forward-mode and second derivatives need x itself"):
            outer(func.grad(lambda x: saving(x).sum()))(x)
    with pytest.raises(TypeError, match="swiglu: quantize has no gradient"):
        func.jvp(lambda x: ca.swiglu.quantize(x, format=ca.FP8()).scale, (x,), (x,))
    with pytest.raises(ValueError, match="silu: out cannot be used"):
        func.jvp(lambda x: ca.silu(x, out=torch.empty_like(x)), (x,), (x,))
