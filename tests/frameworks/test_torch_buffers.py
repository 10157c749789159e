"""Calls that write into their arguments: warm, in place under the compiler, and checked on every route."""

import numpy as np
import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.utils.flop_counter import FlopCounterMode

import cupy_act as ca
from cupy_act._frameworks import overlap
from tests.emulator.tensors import emulating_tensors
from tests.frameworks.torch_support import on_each_device


def under_a_mode(function):
    def run(*tensors):
        with FlopCounterMode(display=False):
            return function(*tensors)

    return run


def exported(function):
    class Module(torch.nn.Module):
        def forward(self, *tensors):
            return function(*tensors)

    return lambda *tensors: torch.export.export(Module(), tensors).run_decompositions().module()(*tensors)


def inductor(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True)


ROUTES = pytest.mark.parametrize("route", [under_a_mode, inductor, exported], ids=lambda route: route.__name__)


@on_each_device
@ROUTES
def test_codes_are_not_converted_for_a_buffer_of_bytes(device, route):
    x, format = torch.linspace(-1, 1, 128, device=device)[None], ca.FP8()
    data, scale = torch.zeros(1, 128, dtype=torch.uint8, device=device), torch.zeros(1, 1, device=device)
    values = route(lambda x, *out: ca.identity.quantize(x, format=format, out=ca.Quantized(*out)).dequantize())
    assert values(x, data, scale)[0, 0].item() == pytest.approx(-1)
    assert torch.equal(data, ca.identity.quantize(x, format=format).data.view(torch.uint8))


@on_each_device
@pytest.mark.parametrize("route", [under_a_mode, inductor, torch.vmap], ids=lambda route: route.__name__)
def test_one_buffer_for_two_results_is_refused(device, route):
    x, out = torch.randn(4, 8, device=device), torch.zeros(4, 8, device=device)
    with pytest.raises(ValueError, match=r"swiglu: out\.x and out\.up must not overlap"):
        route(lambda x, out: ca.swiglu.backward(x, x, x, out=ca.Grads(x=out, up=out)).x)(x, out)
    assert not out.any()


def step(x, weight, history):
    return ca.causal_conv1d(x, weight, history=history, history_out=history)


def in_place(x, weight, history):
    return ca.swiglu(history, history + 1, out=history) * 2


def some_buffers(x, weight, history):
    grads = ca.gated_rms_norm.backward(history, history, x.expand_as(history), weight[:, 0], out=ca.Grads(x=history))
    return grads.weight + grads.gate


def conv_arrays(device):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device) for shape in ((2, 1, 16), (16, 4), (2, 3, 16))]


@pytest.mark.thorough
@on_each_device
@pytest.mark.parametrize("function", [step, in_place, some_buffers], ids=lambda function: function.__name__)
def test_the_compiler_hands_over_the_buffer_itself(device, function):
    eager, given = conv_arrays(device), conv_arrays(device)
    result, (code,) = run_and_get_code(inductor(function), *given)
    torch.testing.assert_close(result, function(*eager))
    assert torch.equal(given[2], eager[2])
    code = "\n".join(line for line in code.splitlines() if not line.strip().startswith("#"))
    (line,) = [
        line
        for line in code.splitlines()
        if "= torch.ops.cupy_act.write" in line or line.strip().startswith("torch.ops.cupy_act.write")
    ]
    assert line.rpartition("[")[2].startswith("arg"), line  # the graph's input, and no copy of it
    assert "copy_" not in code.replace("copy_misaligned", "").replace("copy_if_misaligned", "")


@on_each_device
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_jit_trace_keeps_the_write(device):
    def fresh(x, weight, history):
        return ca.causal_conv1d(x, weight, history_out=history)

    for function in (step, fresh):
        eager, given = conv_arrays(device), conv_arrays(device)
        traced = torch.jit.trace(function, [torch.zeros_like(t) for t in given], check_trace=False)
        for _ in range(3):  # it is optimised after the first runs
            assert torch.equal(traced(*given), function(*eager))
            assert torch.equal(given[2], eager[2])


@on_each_device
def test_buffers_under_vmap(device):
    x = torch.randn(4, 3, 8, device=device)
    expected, mapped = ca.silu(x[:-1]), torch.vmap(lambda x, out: ca.silu(x, out=out))
    assert torch.equal(mapped(x[:-1], x[1:]), expected)  # each example writes the next one's input
    assert torch.equal(x[1:], expected)
    with pytest.raises(ValueError, match="silu: under vmap, out must be batched"):
        torch.vmap(lambda a: ca.silu(a, out=x[0]))(x)

    weight, dx = torch.randn(8, device=device), torch.zeros_like(x)
    partly = torch.vmap(
        lambda x, out: ca.gated_rms_norm.backward(x, x, x, weight, return_output=True, out=ca.Grads(x=out))
    )
    grads, wanted = partly(x, dx), ca.gated_rms_norm.backward(x[2], x[2], x[2], weight)
    assert torch.equal(dx[2], wanted.x)
    assert torch.equal(grads.weight[2], wanted.weight)


@on_each_device
def test_a_buffer_that_is_lazily_negated(device):
    x, memory = torch.randn(4, 8, device=device), torch.zeros(4, 8, device=device)
    ca.silu(x, out=memory._neg_view())
    assert torch.equal(-memory, ca.silu(x))


def test_a_negated_tensor_is_no_buffer_for_another_framework():
    with pytest.raises(TypeError, match="silu: out must lend its own memory"):
        ca.silu(np.ones(4, np.float32), out=torch.zeros(4)._neg_view())


@on_each_device
def test_a_traced_write_refuses_to_drop_a_derivative(device):
    x, out = torch.randn(4, 8, device=device), torch.zeros(4, 8, device=device)
    graph = torch.fx.experimental.proxy_tensor.make_fx(lambda x, out: ca.silu(x, out=out))(x, out)
    for derive in (
        lambda: graph(x.clone().requires_grad_(), out),
        lambda: torch.func.grad(lambda x: graph(x, out).sum())(x),
        lambda: torch.func.jvp(lambda x: graph(x, out), (x,), (x,)),
    ):
        with pytest.raises(ValueError, match="silu: out cannot be used where a gradient is needed"):
            derive()


def test_calls_with_buffers_are_warm(monkeypatch):
    """Nothing is planned or searched again, though the halves of x interleave."""
    x, weight, history = conv_arrays("cpu")
    gate, up = torch.randn(4, 32).chunk(2, -1)

    def calls():
        step(x, weight, history)
        ca.swiglu(gate, up, out=gate)

    with emulating_tensors() as card:
        calls()
        monkeypatch.setattr(overlap, "_share_memory", None)
        monkeypatch.setattr(overlap.Buffer, "span", None)
        calls()
    assert (card.plans, card.launches) == (2, 4)


def test_a_warm_call_still_sees_a_new_overlap():
    memory = torch.randn(64)
    with emulating_tensors() as card:
        for start in (32, 0, 4, 32, 4):
            expected = ca.silu(memory[:16].clone())
            assert torch.equal(ca.silu(memory[:16], out=memory[start : start + 16]), expected)
    assert card.plans == 2


def test_a_stretched_call_has_its_own_bounds():
    """The buffer starts past the shorter x, but inside the longer one."""
    memory = torch.randn(32, 8)
    with emulating_tensors():
        for rows in (8, 15):
            expected = ca.silu(memory[:rows].clone())
            assert torch.equal(ca.silu(memory[:rows], out=memory[8 : 8 + rows]), expected)
