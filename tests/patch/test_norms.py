"""RMS norms, and what only looks like one."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.patch.support import assert_same, twins


class Norm(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.weight, self.eps = body, nn.Parameter(torch.randn(12)), 0.25

    def forward(self, x, gate=None):
        return self.body(self, x) if gate is None else self.body(self, x, gate)


def normed(x, eps):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def llama(m, x):
    return m.weight * normed(x.float(), m.eps).to(x.dtype)


def grouped(m, x, gate):
    h = (x * F.silu(gate)).reshape(*x.shape[:-1], -1, 4)
    return normed(h, m.eps).flatten(-2) * m.weight


NORMS = {
    "rms_norm(eps=0.25)": llama,
    "rms_norm(eps=0.25, weight_offset=1.0)": lambda m, x: (normed(x.float(), m.eps) * (1 + m.weight)).type_as(x),
    "rms_norm(eps=0.5)": lambda m, x: x / (0.5 + (x * x).mean(dim=-1, keepdim=True)).sqrt(),
    "rms_norm(eps=0.125)": lambda m, x: F.rms_norm(x, (12,), m.weight, 0.125),
    "gated_rms_norm(eps=0.25, activation=sigmoid)": lambda m, x, gate: llama(m, x) * gate.sigmoid(),
    "gated_rms_norm(eps=0.25, activation=silu, gate_before_norm=True) in 3 groups": grouped,
}


@pytest.mark.parametrize("text", NORMS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-5)], ids=["32", "16"])
def test_a_norm(text, dtype, tolerance, device):
    patched, plain, report = twins(Norm(NORMS[text]).to(device, dtype))
    assert report.fused == {"": text}
    for shape in [(2, 5, 12), (3, 12), (2, 3, 4, 12)]:
        tensors = torch.randn(1 + text.startswith("gated"), *shape, device=device, dtype=dtype)
        assert_same(patched, plain, *tensors, tolerance=tolerance)


def test_the_result_keeps_its_dtype_and_order(device):
    patched, plain, _ = twins(Norm(llama).to(device))
    x = torch.randn(2, 3, 4, 12, device=device)
    assert_same(patched, plain, x.bfloat16(), tolerance=2**-5)  # the weight makes it float32
    assert_same(patched, plain, x.permute(2, 0, 1, 3))
    assert_same(patched, plain, torch.randn(12, 5, device=device).T, is_fused=False)


def test_the_order_where_it_is_not_that_of_x():
    x, swapped = torch.randn(2, 5, 12), torch.randn(5, 2, 12).transpose(0, 1)
    assert_same(*twins(nn.RMSNorm(12, 0.5))[:2], swapped, is_fused=False)
    assert_same(*twins(Norm(llama))[:2], x[:1].expand(3, 5, 12), is_fused=False)
    patched, plain, _ = twins(Norm(lambda m, x, gate: F.silu(gate) * llama(m, x)))
    assert_same(patched, plain, x, swapped, is_fused=False)
    assert_same(patched, plain, swapped, x, is_fused=False)
    assert_same(patched, plain, swapped, 2 * swapped)
    assert_same(patched, plain, x, torch.randn(2, 5, 24)[..., :12])


def test_a_changed_eps_counts():
    patched, plain, _ = twins(Norm(llama))
    patched.eps = plain.eps = 3.0
    assert_same(patched, plain, torch.randn(3, 12))


def test_a_gate_that_broadcasts():
    patched, plain, _ = twins(Norm(lambda m, x, gate: llama(m, x) * F.silu(gate)))
    assert_same(patched, plain, torch.randn(3, 12), torch.randn(3, 1), is_fused=False)
    assert_same(patched, plain, torch.randn(3, 12), gate=torch.randn(3, 12))


@pytest.mark.parametrize("options", [{}, {"eps": 0.5, "elementwise_affine": False}])
def test_pytorchs_own(options):
    assert_same(*twins(nn.RMSNorm(12, **options))[:2], 1e-4 * torch.randn(3, 12))


LOOKALIKES = {
    "eps outside the root": lambda m, x: m.weight * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + m.eps),
    "centred": lambda m, x: m.weight * normed(x - x.mean(-1, keepdim=True), m.eps),
    "another axis": lambda m, x: m.weight * x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + m.eps),
    "no axis kept": lambda m, x: m.weight * x * torch.rsqrt(x.pow(2).mean(-1) + m.eps),
    "a sum": lambda m, x: m.weight * x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + m.eps),
    "a distant clamp": lambda m, x: llama(m, x).clamp(max=1e4),
    "nearly 1": lambda m, x: llama(m, x) * 1.00001,
    "no gradient by the scale": lambda m, x: m.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True).detach()),
    "the weight first": lambda m, x: normed(x * m.weight, m.eps),
    "rounded": lambda m, x: m.weight * normed(x, m.eps).half(),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalike_is_left(name):
    patched, plain, report = twins(Norm(LOOKALIKES[name]))
    assert not report.fused and "" in report.skipped
    assert_same(patched, plain, torch.randn(12, 12, 12), is_fused=False)


OF_MATRICES_ONLY = {
    "axis 1": lambda m, x: m.weight * x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + m.eps),
    "all but axis 0": lambda m, x: normed(x.reshape(x.shape[0], -1), m.eps).view(x.shape) * m.weight,
}


@pytest.mark.parametrize("name", OF_MATRICES_ONLY)
def test_a_formula_that_is_a_norm_at_one_rank(name):
    patched, plain, _ = twins(Norm(OF_MATRICES_ONLY[name]))
    assert_same(patched, plain, torch.randn(12, 12))
    assert_same(patched, plain, torch.randn(12, 12, 12), is_fused=False)
