"""The warm path of `moe` on a few tokens gives the bits of the first call, and takes no call that needs more."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from cupy_act._nn import decoding, functions
from cupy_act.nn import Activation, MoE, moe
from tests.emulator.tensors import emulating_tensors
from tests.nn.support import LAYERS, assert_matches, assert_same
from tests.nn.test_moe import EXPERTS, problem, reference


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    decoding.KNOWN.clear()
    with contextlib.ExitStack() as stack:
        if request.param == "emulated":
            card, product = stack.enter_context(emulating_tensors()), F.grouped_mm
            stack.enter_context(mock.patch.object(F, "grouped_mm", lambda *a, **k: card.admit(product(*a, **k))))
        yield "cuda" if request.param == "cuda" else "cpu"


def is_checked(call):
    with mock.patch.object(functions, "checked_weights", wraps=functions.checked_weights) as checks:
        call()
    return checks.called


@pytest.mark.parametrize(("kind", "tokens"), list(zip(LAYERS, [(5,), (3, 1), (2,), (4,)], strict=True)))
@pytest.mark.parametrize("has_probs", [True, False])
def test_warm_calls_follow_new_values(device, kind, tokens, has_probs):
    for _ in range(3):
        layer, x, ids, probs, dy = problem(device, tokens, **LAYERS[kind])
        inputs = x, ids, probs if has_probs else None
        with torch.no_grad():
            y = layer(*inputs)
        assert_same(y, layer(*inputs).detach())
        assert_matches({"y": y}, {"y": reference(layer, *inputs, dy)["y"]}, x.dtype)
    with torch.no_grad():
        assert not is_checked(lambda: layer(*inputs))


@torch.inference_mode()
def test_transposed_weights_strided_inputs_and_parameters(device):
    activation = Activation("snake", alpha=torch.rand(EXPERTS, 1) + 0.5).to(device)
    shapes = {"up_proj": (EXPERTS, 16, 8), "down_proj": (EXPERTS, 8, 16)}
    weights = {name: torch.randn(shape, dtype=torch.bfloat16, device=device).mT for name, shape in shapes.items()}
    x = torch.randn(2, 3, 17, dtype=torch.bfloat16, device=device)[:, -1:, 1:]
    ids, probs = torch.randint(EXPERTS, (2, 1, 4), device=device)[..., ::2], torch.rand(2, 2, 1, device=device).mT

    def call():
        return moe(x, ids, probs, activation=activation, **weights)

    first = call()
    assert not is_checked(call)
    assert_same(call(), first)


@torch.no_grad()
def test_a_bad_call_after_a_good_one_is_refused(device):
    layer, x, ids, probs, _ = problem(device, (4,))
    layer(x, ids, probs)
    with pytest.raises(ValueError, match="probs must have shape"):
        layer(x, ids, probs[:, :2])
    with pytest.raises(TypeError, match="expert_ids must be int32 or int64"):
        layer(x, ids.double(), probs)


def test_calls_that_need_more_than_the_launches(device):
    layer, x, ids, probs, _ = problem(device, (4,))
    odd, single = MoE(EXPERTS, 24, 5, dtype=x.dtype).to(device), MoE(EXPERTS, 24, 8).to(device)
    with torch.no_grad():
        for _ in range(2):
            layer(x, ids, probs)
            assert is_checked(lambda: odd(x, ids, probs))
            single(x.float(), ids, probs)
            with torch.autocast(device, torch.bfloat16):
                assert single(x.float(), ids, probs).dtype == torch.bfloat16
        with FlopCounterMode(display=False):
            assert is_checked(lambda: layer(x, ids, probs))
    assert layer(x, ids, probs).requires_grad
