"""Layers, random arguments, and a loop over the experts in float64 as their reference."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import cupy_act as ca
from cupy_act.nn import GroupedMLP

SIZES, ROWS = (5, 0, 70, 1, 0), 83


def swiglu(h):
    gate, up = h.chunk(2, -1)
    return F.silu(gate) * up


def gpt_oss(h):
    gate, up = h[..., ::2].clamp(max=7), h[..., 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


GPT_OSS = ca.swiglu_oai.with_options(interleave=1)
FORMULAS = {ca.swiglu: swiglu, GPT_OSS: gpt_oss, ca.squared_relu: lambda h: F.relu(h) ** 2}
LAYERS = {
    "plain": {},
    "gpt_oss": {"activation": GPT_OSS, "bias": True},
    "separate": {"packed": False, "bias": True},
    "unary": {"activation": "squared_relu"},
}


def problem(device, sizes=SIZES, rows=ROWS, widths=(24, 40), dtype=torch.bfloat16, **options):
    """A layer, then x, group_sizes, probs and dy, with NaN in their padding. The values are the same on any device."""
    layer = GroupedMLP(len(sizes), *widths, dtype=dtype, **options).to(device)
    x, dy = torch.randn(2, rows, widths[0], dtype=dtype).to(device)
    probs = torch.rand(rows, dtype=torch.promote_types(dtype, torch.float32)).to(device)
    for array in (x, dy, probs):
        array[sum(sizes) :] = torch.nan
    return layer, x.clone().requires_grad_(), torch.tensor(sizes, device=device), probs.requires_grad_(), dy


def differentiate(y, dy, arrays, **options):
    leaves = {name: array for name, array in arrays.items() if array is not None and array.requires_grad}
    gradients = torch.autograd.grad(y, list(leaves.values()), dy, **options)
    return {"y": y.detach(), **dict(zip(leaves, gradients, strict=True))}


def results(layer, x, sizes, probs, dy, call=None):
    y = (layer if call is None else call)(x, sizes, probs)
    return differentiate(y, dy, {"x": x, "probs": probs, **dict(layer.named_parameters())})


def reference(layer, x, sizes, probs, dy):
    given = {"x": x, "probs": probs, **dict(layer.named_parameters())}
    arrays = {n: a.detach().cpu().double().requires_grad_(a.requires_grad) for n, a in given.items() if a is not None}
    each = {name: array.unbind() for name, array in arrays.items() if "proj" in name}

    def project(rows, name, expert):
        return F.linear(rows, each[name][expert], each[f"{name}_bias"][expert] if f"{name}_bias" in each else None)

    sizes = sizes.tolist()
    live, parts = sum(sizes), []
    for expert, rows in enumerate(arrays["x"][:live].split(sizes)):
        h = torch.cat([project(rows, n, expert) for n in ("gate_up_proj", "gate_proj", "up_proj") if n in each], 1)
        parts.append(project(FORMULAS[layer.activation](h), "down_proj", expert))
    y = torch.cat(parts) * (1 if probs is None else arrays["probs"][:live].reshape(-1, 1))
    return differentiate(F.pad(y, (0, 0, 0, len(x) - live)), dy.cpu().double(), arrays)


def assert_matches(got, expected, dtype):
    """Within a few roundings of the largest value, and exactly 0 for padding and for experts with no rows."""
    assert got.keys() == expected.keys()
    for name, exact in expected.items():
        value = got[name].cpu().double()
        assert value.shape == exact.shape, name
        if exact.numel():
            tolerance = (3 if dtype.itemsize == 2 else 20) * torch.finfo(dtype).eps * exact.abs().max()
            assert (value - exact).abs().max() <= tolerance, name
            assert not value[~exact.reshape(len(exact), -1).any(1)].any(), name


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def check(layer, x, *rest, call=None):
    # Leaves NaN where the allocator will put the intermediates.
    junk = [torch.full((1 << n,), torch.nan, device=x.device) for n in (8, 10, 12, 14) for _ in range(8)]
    del junk
    got = results(layer, x, *rest, call)
    assert got["y"].dtype == x.dtype
    like = dict(layer.named_parameters())
    assert all(v.stride() == like[n].stride() if n in like else v.is_contiguous() for n, v in got.items())
    assert_matches(got, reference(layer, x, *rest), x.dtype)
    return got


@contextlib.contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def skip_without_product(block):
    """Skips the test where PyTorch has no scaled FP8 product for that `block`."""
    capability, cuda = torch.cuda.get_device_capability(), tuple(map(int, torch.version.cuda.split(".")))
    if capability < (8, 9) or (block != "row" and (capability[0] != 9 or cuda < (12, 9))):
        pytest.skip("PyTorch lacks this product on this card or CUDA release")
