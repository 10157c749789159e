"""The ops against fla's, and the example's layers with either recurrence. fla is imported late: it needs a GPU."""

import copy

import pytest
import torch

import cupy_act as ca
from examples import gated_deltanet as example
from tests.compat.support import assert_same_results

DEVICE = "cuda"
SHARE = 2e-5  # Both sides work in float32.

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def without_autotuning(monkeypatch):
    """Takes each kernel's first configuration. To try them all would compile for minutes."""
    from triton.runtime.autotuner import Autotuner

    prune = Autotuner.prune_configs
    monkeypatch.setattr(Autotuner, "prune_configs", lambda tuner, arguments: list(prune(tuner, arguments))[:1])
    monkeypatch.setattr(Autotuner, "_bench", lambda *_, **__: [0.0, 0.0, 0.0])
    torch.manual_seed(0)


def with_gradients(y, leaves):
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).half().to(y)
    return {"y": y, **dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), dy), strict=True))}


def assert_same_op(ours, theirs, **shapes):
    leaves = {name: torch.randn(shape).to(DEVICE).requires_grad_() for name, shape in shapes.items()}
    assert_same_results(with_gradients(ours(**leaves), leaves), with_gradients(theirs(**leaves), leaves), SHARE)


@pytest.mark.parametrize("offsets", [None, [0, 1, 3, 80, 150]], ids=["plain", "packed"])
def test_causal_conv1d(offsets):
    from fla.modules.causal_conv1d import causal_conv1d

    packing = {"cu_seqlens": torch.tensor(offsets, dtype=torch.int32, device=DEVICE)} if offsets else {}
    assert_same_op(
        lambda **arrays: ca.causal_conv1d(**arrays, **packing),
        lambda **arrays: causal_conv1d(**arrays, activation="silu", **packing)[0],
        x=(1 if offsets else 2, 150, 96),
        weight=(96, 4),
        bias=(96,),
    )


def test_a_decoding_step():
    from fla.modules.causal_conv1d import causal_conv1d_update

    x, history, weight, bias = (torch.randn(shape).to(DEVICE) for shape in ((3, 1, 96), (3, 4, 96), (96, 4), (96,)))
    theirs, cache = causal_conv1d_update(x, history.mT.contiguous(), weight=weight, bias=bias, activation="silu")
    ours = ca.causal_conv1d(x, weight, bias, history=history, history_out=history)
    assert_same_results({"y": ours}, {"y": theirs}, SHARE)
    assert torch.equal(history, cache.mT)


def test_l2_norm():
    from fla.modules.norm.l2norm import l2norm

    assert_same_op(ca.l2_norm, l2norm, x=(2, 50, 3, 128))


def test_gated_rms_norm():
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    def theirs(x, gate, weight):
        return rms_norm_gated(x, gate, weight, None, activation="silu", eps=1e-6)

    assert_same_op(ca.gated_rms_norm, theirs, x=(2, 50, 3, 128), gate=(2, 50, 3, 128), weight=(128,))


def test_decay_gate():
    from fla.ops.kda.gate import fused_kda_gate

    def theirs(x, a_log, dt_bias):
        return fused_kda_gate(x.unflatten(-1, (4, 64)), a_log, dt_bias).flatten(-2)

    assert_same_op(ca.decay_gate, theirs, x=(2, 50, 256), a_log=(4,), dt_bias=(256,))


def fla_has_a_backward(variant):
    from fla.utils import IS_NVIDIA_HOPPER, TRITON_ABOVE_3_4_0, TRITON_ABOVE_3_7_1

    # fla raises for GDN there, as those releases of Triton miscompile one of its kernels.
    return variant is example.GDN2 or not (IS_NVIDIA_HOPPER and TRITON_ABOVE_3_4_0 and not TRITON_ABOVE_3_7_1)


@pytest.mark.parametrize("variant", [example.GDN, example.GDN2])
def test_the_example_with_either_recurrence(variant):
    fast = variant(32, 2, 4, 64, 64, recurrence=example.fla_recurrence).to(DEVICE, torch.float16)
    plain = copy.deepcopy(fast).float()
    plain.recurrence = example.plain_recurrence
    tokens = torch.randn(2, 80, 32).to(DEVICE, torch.float16)  # More than one of fla's chunks.

    def results(layer):
        x = tokens.to(layer.a_log.dtype, copy=True).requires_grad_()
        y, state = layer(x)
        found = {"y": y, "memory": state.memory}
        if fla_has_a_backward(variant):
            found |= with_gradients(y, {"x": x, **dict(layer.named_parameters())})
        return {name: result.float() for name, result in found.items()}

    assert_same_results(results(fast), results(plain), 1e-2)  # One side rounds to float16 after every step.
