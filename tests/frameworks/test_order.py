"""order="K" on every route of PyTorch and JAX."""

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import cupy_act as ca

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def channels_last(device, seed=0):
    values = torch.randn(2, 8, 3, 6, generator=torch.Generator().manual_seed(seed))
    return values.to(device).contiguous(memory_format=torch.channels_last)


class Layer(torch.nn.Module):
    def forward(self, x):
        return ca.swiglu(x, order="K")


def plain(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def assert_right(got, expected):
    torch.testing.assert_close(got, expected)
    assert got.is_contiguous(memory_format=torch.channels_last)


def mapped_over(argument):
    """A mapped bias makes vmap loop."""

    def route(x):
        if argument == "x":
            return torch.vmap(Layer())(torch.stack([x.movedim(1, -1)] * 2).movedim(-1, 2))[1]
        return torch.vmap(lambda bias: ca.swiglu(x, bias=bias, order="K"))(x.new_zeros(2, 6))[1]

    return route


ROUTES = {
    "eager": Layer(),
    "compiled": lambda x: torch.compile(Layer(), fullgraph=True)(x),
    "symbolic": lambda x: torch.compile(Layer(), fullgraph=True, dynamic=True, backend="aot_eager")(x),
    "exported": lambda x: torch.export.export(Layer(), (x,)).module()(x),
    "vmap": mapped_over("x"),
    "looping vmap": mapped_over("bias"),
    "forward mode": lambda x: torch.func.jvp(Layer(), (x,), (x,))[0],
}


@pytest.mark.parametrize("route", ROUTES)
def test_y_and_dx(device, route):
    torch.compiler.reset()
    x, dy = channels_last(device).requires_grad_(), channels_last(device, 1)[..., :3].contiguous()
    y, expected = ROUTES[route](x), plain(x)
    assert_right(y, expected)
    (dx,), (expected_dx,) = (torch.autograd.grad(result, x, dy) for result in (y, expected))
    torch.testing.assert_close(dx, expected_dx)
    if route in ("eager", "compiled", "symbolic", "exported"):  # elsewhere PyTorch's own operations come last
        assert_right(dx, expected_dx)


def test_a_saved_fp8_input_keeps_the_order(device):
    x = channels_last(device).to(torch.float8_e4m3fn).float().requires_grad_()
    dy = channels_last(device, 1)[..., :3]
    (dx,) = torch.autograd.grad(ca.swiglu(x, order="K", save_input="e4m3"), x, dy)
    assert_right(dx, torch.autograd.grad(plain(x), x, dy)[0])


def test_jax_ignores_it(device):
    x = jax.device_put(channels_last("cpu").numpy(), jax.devices(device)[0])

    def step(order):
        return jax.jit(jax.value_and_grad(lambda x: (ca.swiglu(x, order=order) ** 2).sum()))(x)

    for kept, row_major in zip(step("K"), step("C"), strict=True):
        np.testing.assert_array_equal(kept, row_major)
