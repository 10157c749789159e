"""Writes that a tracer could drop, misplace, or hide from autograd."""

import io

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

import cupy_act as ca
from tests.frameworks.test_torch_buffers import inductor, under_a_mode
from tests.frameworks.torch_support import on_each_device

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")


def compiled(function, *examples, backend="aot_eager", **keywords):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **keywords)


def dynamic(function, *examples):
    return compiled(function, dynamic=True)


def by_inductor(function, *examples):
    return inductor(function)


def decomposed(function, *examples):
    class Module(torch.nn.Module):
        def forward(self, *tensors):
            return function(*tensors)

    return torch.export.export(Module(), examples).run_decompositions().module()


def jit_traced(function, *examples):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(function, examples, check_trace=False), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def functionalized(function, *examples):
    return torch.func.functionalize(function)


def each(*routes):
    return pytest.mark.parametrize("route", routes, ids=lambda route: route.__name__)


def same_bytes(a, b):
    return torch.equal(a.view(torch.uint8), b.view(torch.uint8))


VIEWS = [
    lambda t: t,
    lambda t: t[:],
    lambda t: t[1:3],
    lambda t: t[:, 2:6],
    lambda t: t[1:3, 4:],
    lambda t: t.view(3, 2, 8)[1],
    lambda t: t.view(-1)[4:28].view(3, 8),
    lambda t: t[1:3].detach(),
    lambda t: t[1:3].view(torch.float16),
    lambda t: t.detach(),
    lambda t: t.t().detach(),
    lambda t: t.view(torch.float16),
]


def fill_views(*tensors):
    """The first row of each view is written, and the others are kept."""
    for view, tensor in zip(VIEWS, tensors, strict=True):
        out = view(tensor)
        ca.silu(torch.ones_like(out), row_mask=torch.arange(len(out), device=out.device) == 0, out=out, padding="keep")


def fill_views_and_keep_the_old(*tensors):
    old = [tensor.clone() for tensor in tensors]
    fill_views(*tensors)
    return [torch.cat(pair) for pair in zip(old, tensors, strict=True)]


@on_each_device
@each(compiled, dynamic, by_inductor, decomposed)
@pytest.mark.parametrize("offsets", [(0, 2), (2, 0, 3)], ids=str)
@pytest.mark.parametrize("function", [fill_views, fill_views_and_keep_the_old], ids=lambda function: function.__name__)
@pytest.mark.thorough(unless={"offsets": [(0, 2)], "function": [fill_views]})
def test_views_of_an_input_at_any_offset(device, route, offsets, function):
    # NaNs with payloads, except under Inductor, whose own assignment to a view may change those.
    first_bits = 0x3F81 if route is by_inductor else 0x7F81

    def pools(offset):
        bits = torch.arange(first_bits, first_bits + 80, dtype=torch.int16, device=device)
        whole = [bits.view(torch.bfloat16).view(10, 8)[: 6 + offset].clone() for _ in VIEWS]
        return whole, [pool[offset : offset + 6] for pool in whole]

    graph = route(function, *pools(offsets[0])[1])
    for offset in offsets:
        (expected, eager), (got, given) = pools(offset), pools(offset)
        expected, got = expected + (function(*eager) or []), got + (graph(*given) or [])
        assert [i for i, pair in enumerate(zip(expected, got, strict=True)) if not same_bytes(*pair)] == [], offset


@on_each_device
@each(compiled, decomposed)
def test_a_view_in_inference_mode(device, route):
    with torch.inference_mode():
        x, pool = torch.ones(2, 8, device=device), torch.zeros(8, 8, device=device)
        route(lambda x, t: ca.silu(x, out=t[1:3]) + 1, x, pool[2:])(x, pool[2:])
        assert pool.any(1).nonzero().flatten().tolist() == [3, 4]


@on_each_device
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_an_input_and_its_plain_slice_are_written_in_place(device, is_dynamic):
    def function(x, whole, pool):
        ca.silu(x, out=whole)
        ca.silu(x[:2], out=pool[1:3])

    x, whole, pool = (torch.ones(rows, 8, device=device) for rows in (4, 4, 6))
    _, (code,) = run_and_get_code(compiled(function, backend="inductor", dynamic=is_dynamic), x, whole, pool)
    assert "cupy_act.call" not in code and "cpp_fused" not in code and "triton_poi" not in code
    assert torch.equal(pool[1:3], whole[:2])


@on_each_device
@each(compiled, dynamic, decomposed, jit_traced, functionalized)
def test_copies_do_not_hide_a_mistake(device, route):
    def run(first, second):
        def function(x, t):
            ca.swiglu.backward(x, x, x, out=ca.Grads(x=first(t), up=second(t)))
            return x + 1

        route(function, x, torch.zeros_like(pool)[2:])(x, pool[2:])

    x, pool = torch.ones(2, 4, device=device), torch.zeros(8, 8, device=device)
    for second, message in (
        (lambda t: t[2:4, 2:6], r"out\.x and out\.up must not overlap"),
        (lambda t: t[4, :4].expand(2, 4), r"out\.up must not overlap itself"),
        (lambda t: t[3:6, :4], r"out\.up must have shape"),
    ):
        with pytest.raises((ValueError, RuntimeError), match=message):
            run(lambda t: t[1:3, :4], second)
    assert not pool.any()
    run(lambda t: t[1:3, :4], lambda t: t[1:3, 4:])  # these interleave, and share no byte
    grads = ca.swiglu.backward(x, x, x)
    assert torch.equal(pool[3:5], torch.cat([grads.x, grads.up], 1))


@on_each_device
@each(compiled, by_inductor, decomposed, functionalized)
def test_codes_into_a_view_of_another_dtype(device, route):
    def function(x, data, scale):
        ca.silu.quantize(x, format=ca.FP8(), out=ca.Quantized(data[1:3].view(torch.float8_e4m3fn), scale[1:3]))
        return x + 1

    def arguments():
        return x, torch.full((4, 128), 0xFF, dtype=torch.uint8, device=device), torch.zeros(4, 1, device=device)

    x = torch.linspace(-3, 3, 256, device=device).view(2, 128)
    eager, given = arguments(), arguments()
    function(*eager)
    route(function, *arguments())(*given)
    assert all(map(same_bytes, eager, given))


@on_each_device
@pytest.mark.parametrize(
    ("route", "is_viewed_inside"),  # Inductor cannot write a graph's input of this dtype, even by copy_
    [(compiled, False), (under_a_mode, False), (compiled, True), (by_inductor, True)],
)
def test_scales_into_a_buffer_of_e8m0(device, route, is_viewed_inside):
    def view(scale):
        return scale[1:3].view(torch.float8_e8m0fnu)

    def function(x, data, scale):
        ca.silu.quantize(x, format=ca.MXFP8(), out=ca.Quantized(data, view(scale) if is_viewed_inside else scale))

    x = torch.linspace(-30, 300, 256, device=device).view(2, 128)
    expected = ca.silu.quantize(x, format=ca.MXFP8())
    data, scale = torch.zeros_like(expected.data), torch.zeros(5, 4, dtype=torch.uint8, device=device)
    route(function)(x, data, scale[1:] if is_viewed_inside else view(scale[1:]))
    assert same_bytes(data, expected.data) and same_bytes(scale[2:4], expected.scale)
    assert not scale[:2].any() and not scale[4].any()


@on_each_device
@each(jit_traced, functionalized)
@pytest.mark.parametrize("is_graph", [False, True])
@pytest.mark.parametrize("returned", [lambda x, out: x + 1, lambda x, out: out], ids=["another", "the buffer"])
def test_a_write_whose_result_is_unused(device, route, is_graph, returned):
    def function(x, out):
        ca.silu(x, out=out)
        return returned(x, out)

    examples = [torch.zeros(4, 8, dtype=torch.bfloat16, device=device) for _ in range(2)]
    traced = route(make_fx(function)(*examples) if is_graph else function, *examples)
    for _ in range(3):  # a trace is optimised after the first runs
        x, out = torch.randn_like(examples[0]), torch.zeros_like(examples[0])
        assert torch.equal(traced(x, out), returned(x, ca.silu(x)))
        assert torch.equal(out, ca.silu(x))


@on_each_device
def test_functionalize_with_vmap(device):
    def function(x, out):
        return ca.silu(x, out=out)

    x, functionalize = torch.randn(4, 3, 8, device=device).bfloat16(), torch.func.functionalize
    out = torch.zeros_like(x)
    assert torch.equal(functionalize(torch.vmap(function))(x, out), ca.silu(x))
    assert torch.equal(out, ca.silu(x))


def overwrite_what_is_saved(x, write=lambda x, out: ca.silu(x, out=out)):
    saved = x.exp()
    with torch.no_grad():
        write(x, saved)
    return saved.sum()


def in_a_subclass(x, **keywords):
    overwrite_what_is_saved(TwoTensor(x, x.clone()).requires_grad_(), **keywords).backward()


def in_a_graph(x):
    in_a_subclass(x, write=make_fx(lambda x, out: ca.silu(x, out=out))(x, x.clone()))


def under_grad(x):
    torch.func.grad(overwrite_what_is_saved)(x)


def under_grad_of_vmap(x):
    torch.func.grad(lambda x: torch.vmap(overwrite_what_is_saved)(x).sum())(x)


@on_each_device
@each(in_a_subclass, in_a_graph, under_grad, under_grad_of_vmap)
def test_backward_notices_the_write(device, route):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        route(torch.ones(4, 8, device=device))
