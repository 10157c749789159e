"""The layers are what autograd, checkpoint policies, pipelines and torch.func expect."""

import functools

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import cupy_act as ca
from cupy_act.nn import MLP, GroupedMLP, MoE
from tests.nn.support import assert_same, problem, results
from tests.nn.test_moe import Products

close = torch.testing.assert_close
each_recompute = pytest.mark.parametrize("recompute", [False, True])
each_layer = pytest.mark.parametrize("kind", [GroupedMLP, MoE, MLP], ids=lambda kind: kind.__name__)


def small(kind, device, dtype=torch.float64, bias=True, **options):
    """A layer and its arguments. Some rows are padding, or some choices dropped."""
    layer = kind(*[3] * (kind is not MLP), 2, 2, bias=bias, dtype=dtype, device=device, **options)
    x = torch.randn(4, 2, dtype=dtype, device=device)
    if kind is MLP:
        return layer, (x,)
    integers = torch.tensor([2, 0, 1] if kind is GroupedMLP else [[2, 0], [3, -1], [0, 0], [7, 2]], device=device)
    return layer, (x, integers, torch.rand((4,) if kind is GroupedMLP else (4, 2), dtype=dtype, device=device))


def as_function(layer, arguments):
    """Of all its floats, and those."""
    names, count = list(dict(layer.named_parameters())), len(arguments[::2])

    def function(*floats):
        given = (floats[0], *arguments[1:2], *floats[1:count])
        return func.functional_call(layer, dict(zip(names, floats[count:], strict=True)), given)

    return function, tuple(tensor.detach().requires_grad_() for tensor in (*arguments[::2], *layer.parameters()))


@each_layer
@pytest.mark.parametrize(("bias", "recompute"), [(True, False), (False, True)])
@pytest.mark.thorough(cover=True)
def test_finite_differences(device, kind, bias, recompute):
    function, inputs = as_function(*small(kind, device, bias=bias, recompute=recompute))
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


@each_layer
@each_recompute
def test_a_gradient_penalty_in_float32_is_that_of_torch_func(device, kind, recompute):
    function, inputs = as_function(*small(kind, device, torch.float32, recompute=recompute))
    everything = tuple(range(len(inputs)))

    def penalty(gradients):
        return sum(gradient.square().sum() for gradient in gradients)

    first = torch.autograd.grad(function(*inputs).sin().sum(), inputs, create_graph=True)
    first_by_func = func.grad(lambda *inputs: function(*inputs).sin().sum(), everything)
    expected = func.grad(lambda *inputs: penalty(first_by_func(*inputs)), everything)(*inputs)
    close(torch.autograd.grad(penalty(first), inputs), expected)


@pytest.mark.parametrize("kind", [GroupedMLP, MoE])
def test_gradients_for_each_example_with_its_own_routing(device, kind):
    layer, (x, integers, probs) = small(kind, device)
    weights = dict(layer.named_parameters())
    gradients = func.grad(lambda weights, *given: func.functional_call(layer, weights, given).square().sum())
    batch = [torch.stack([tensor, tensor.flip(0)]) for tensor in (x, integers, probs)]
    got = torch.vmap(gradients, (None, 0, 0, 0))(weights, *batch)
    expected = torch.autograd.grad(layer(*(tensor[1] for tensor in batch)).square().sum(), list(weights.values()))
    close([gradient[1] for gradient in got.values()], list(expected))


@each_layer
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_layer_has_derivatives(device, kind, strict):
    layer, (x, *rest) = small(kind, device, torch.float32, recompute=True)
    program = torch.export.export(layer, (x, *rest), strict=strict).module()

    def derivatives(module):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(module(forward_ad.make_dual(x, x.cos()), *rest)).tangent
        weights = [weight for _, weight in sorted(module.named_parameters())]
        gradients = torch.autograd.grad(module(x, *rest).square().sum(), weights)
        return tangent, func.jvp(lambda x: module(x, *rest), (x,), (x,))[1], gradients

    close(derivatives(program), derivatives(layer))


@pytest.mark.parametrize("kind", [GroupedMLP, MoE])
def test_jit_trace_is_refused_by_name(kind):
    with pytest.raises(RuntimeError, match=f"^{kind.__name__}: torch.jit.trace is not supported"):
        torch.jit.trace(*small(kind, "cpu", torch.float32))


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [GroupedMLP, MoE])
def test_a_compiled_layer_drops_no_derivative(device, kind):
    layer, (x, *rest) = small(kind, device, torch.float32)

    def tangent(x):
        return func.jvp(lambda x: layer(x, *rest), (x,), (x.cos(),))[1]

    def second(module):
        leaf = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(module(leaf, *rest).square().sum(), leaf, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), leaf)

    torch.compiler.reset()
    close(torch.compile(tangent, backend="aot_eager")(x), tangent(x))
    close(second(torch.compile(layer, backend="eager", fullgraph=True)), second(layer))


@pytest.mark.parametrize("kind", [GroupedMLP, MoE])
@each_recompute
def test_only_the_products_that_are_asked_for(device, kind, recompute):
    layer, (x, *rest) = small(kind, device, torch.float32, recompute=recompute)
    for leaves, count in (([x.requires_grad_()], 2), ([layer.down_proj], 1 + recompute), (layer.parameters(), 3)):
        loss = layer(x, *rest).sum()
        with Products() as products:
            torch.autograd.grad(loss, list(leaves))
        assert len(products.operands) == count


@each_recompute
@pytest.mark.parametrize("bias", [False, True])
def test_a_checkpoint_policy_sees_the_products(device, bias, recompute):
    layer, *arguments = problem(device, bias=bias, recompute=recompute)
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten._grouped_mm.default])
    with Products() as products:
        got = results(layer, *arguments, functools.partial(checkpoint, layer, use_reentrant=False, context_fn=contexts))
    assert len(products.operands) == 6
    assert_same(got, results(layer, *arguments))


@each_recompute
def test_what_hooks_keep_is_not_overwritten(device, recompute):
    layer, *arguments = problem(device, (40, 0, 43), recompute=recompute)
    held = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: held.append((t, t.clone())) or t, lambda tensor: tensor):
        results(layer, *arguments)
    assert all(torch.equal(*pair) for pair in held)


@each_recompute
def test_second_derivatives_through_fp8_raise(device, recompute):
    saving = ca.swiglu.with_options(save_input="e4m3")
    layer, (x, *rest) = small(MoE, device, torch.float32, activation=saving, recompute=recompute)
    with pytest.raises(TypeError, match="need x itself"):
        (slope,) = torch.autograd.grad(layer(x.requires_grad_(), *rest).sum(), x, create_graph=True)
        slope.sum().backward()
