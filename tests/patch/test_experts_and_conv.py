"""Hugging Face's experts and convolutions, where a module's own code departs from what its interface suggests."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import Qwen3MoeConfig
from transformers.integrations.moe import use_experts_implementation
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import cupy_act as ca
from tests.patch.support import assert_same, counted_ops, twins


def experts(implementation="eager", kind=Qwen3MoeExperts):
    config = Qwen3MoeConfig(hidden_size=16, moe_intermediate_size=24, num_experts=4)
    config._experts_implementation_internal = implementation
    module = kind(config)
    for weight in module.parameters():
        nn.init.normal_(weight, std=0.4)
    return module


def routed(device="cpu", dtype=torch.float32):
    probs, ids = torch.rand(9, 4, device=device).topk(2)
    return torch.randn(9, 16, device=device, dtype=dtype), ids, probs


def test_experts_with_their_own_loop_are_read_again_once_patched():
    patched, plain, _ = twins(experts("eager"))
    vars(patched)["forward"].readings = ()  # as after loading a pickle
    assert_same(patched, plain, *routed())


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-5)], ids=["32", "16"])
def test_each_implementation(implementation, dtype, tolerance, device):
    patched, plain, report = twins(experts(implementation).to(device, dtype))
    assert report.fused == {"": "moe with swiglu"}
    x, ids, probs = routed(device, dtype)
    assert_same(patched, plain, x, ids, probs, tolerance=tolerance)
    assert_same(patched, plain, x, top_k_weights=probs, top_k_index=ids, tolerance=tolerance)


def test_another_ranks_choices_are_dropped(device):
    patched, plain, _ = twins(experts().to(device))
    x, ids, probs = routed(device)
    with torch.no_grad():  # some releases' own loop refuses id 4, so the twin gets a weight of 0 instead
        torch.testing.assert_close(patched(x, ids.masked_fill(ids == 1, 4), probs), plain(x, ids, probs * (ids != 1)))


def clamped_gate(gate_up):
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate.clamp(max=300)) * up


def test_a_gate_that_the_loop_does_not_call_is_not_believed():
    module = experts()
    module._apply_gate = clamped_gate
    assert "something other than its gate" in ca.patch(module).skipped[""]


def test_a_gate_that_is_replaced_later_counts():
    patched, plain, _ = twins(experts("batched_mm"))
    patched._apply_gate = plain._apply_gate = clamped_gate
    x, ids, probs = routed()
    assert_same(patched, plain, 500 * x, ids, probs)


class Scaled(Qwen3MoeExperts):
    def __init__(self, config):
        super().__init__(config)
        self.scale = 1.0

    def forward(self, x, ids, probs):
        return self.scale * super().forward(x, ids, probs)


def test_a_factor_around_the_experts_counts():
    patched, plain, _ = twins(experts("batched_mm", Scaled))
    assert_same(patched, plain, *routed())
    patched.scale = plain.scale = 2.0
    patched(*routed())  # reading it again runs our ops, which must not be counted below
    assert_same(patched, plain, *routed(), is_fused=False)


class Extended(Qwen3MoeExperts):
    def __init__(self, config):
        super().__init__(config)
        self.drop, self.calls, self.log, config.factor = nn.Dropout(0.5), 0, [], 1.0


class Dropping(Extended):
    def forward(self, x, ids, probs):
        return self.drop(super().forward(x, ids, probs))


class RarelyDropping(Extended):
    def forward(self, x, ids, probs):
        return F.dropout(super().forward(x, ids, probs), 1e-6)


class Counting(Extended):
    def count(self):
        self.calls += 1

    def forward(self, x, ids, probs):
        self.count()
        return super().forward(x, ids, probs)


class Logging(Extended):
    def forward(self, x, ids, probs):
        self.log.append(ids)
        return super().forward(x, ids, probs)


class Detaching(Extended):
    def forward(self, x, ids, probs):
        return super().forward(x, ids, probs.detach())


@pytest.mark.parametrize("kind", [Dropping, RarelyDropping, Counting, Logging, Detaching])
def test_a_subclass_whose_values_hide_what_it_does_is_left(kind):
    patched, plain, report = twins(experts("batched_mm", kind).eval())
    assert "" in report.skipped
    assert_same(patched.train(), plain.train(), *routed(), is_fused=False)
    assert (patched.calls, len(patched.log)) == (plain.calls, len(plain.log))


class Configured(Extended):
    @torch.autocast("cpu", enabled=False)
    def forward(self, x, ids, probs):
        return self.config.factor * super().forward(x, ids, probs)


def test_a_factor_in_the_config_counts():
    patched, plain, report = twins(experts("batched_mm", Configured))
    patched.config.factor = plain.config.factor = 2.0
    inputs = routed()
    assert report.fused and torch.equal(patched(*inputs), plain(*inputs))


@use_experts_implementation
class Learning(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.num_experts, self.slope = 4, nn.Parameter(torch.empty(24))
        self.gate_up_proj, self.down_proj = nn.Parameter(torch.empty(4, 48, 16)), nn.Parameter(torch.empty(4, 16, 24))

    def _apply_gate(self, h):
        half = h.shape[-1] // 2
        return torch.tanh(self.slope * h[:, half:]) * h[:, :half]


def test_a_gate_with_a_parameter(device):
    assert_same(*twins(experts("batched_mm", Learning).to(device))[:2], *routed(device))


def test_other_kernels_are_left():
    assert "sonicmoe" in ca.patch(experts("sonicmoe")).skipped[""]


def convolve(x, weight, bias=None, activation="silu", dilation=1, **kwargs):
    padding = (weight.shape[-1] - 1) * dilation
    y = F.conv1d(x, weight.unsqueeze(1), bias, padding=padding, groups=x.shape[1], dilation=dilation)[..., : x.shape[2]]
    if kwargs.get("mask") is not None:
        y = y * kwargs["mask"]
    return y if activation is None else getattr(F, activation)(y)


def look_ahead(x, weight, bias=None, activation=None):
    return F.conv1d(x, weight.unsqueeze(1), bias, padding=weight.shape[-1] - 1, groups=x.shape[1])[..., -x.shape[2] :]


def clamp_first(x, weight, bias=None, activation=None):
    return F.conv1d(F.pad(x.clamp(max=1e3), (3, 0)), weight.unsqueeze(1), bias, groups=x.shape[1])


class Mixer(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.conv = nn.Conv1d(6, 6, 4, groups=6, **options)

    def forward(self, x, **keywords):
        return convolve(x, self.conv.weight.squeeze(1), self.conv.bias, **keywords).contiguous()


CALLS = [
    ({}, True),
    ({"activation": None}, True),
    ({"activation": "gelu", "dilation": 1}, True),
    ({"dilation": 2}, False),
    ({"mask": torch.arange(7.0)}, False),
    ({"seq_idx": torch.zeros(2, 7)}, False),
]


@pytest.mark.parametrize(("keywords", "is_fused"), CALLS, ids=lambda each: str(each)[:24])
def test_what_the_models_convolution_honours(keywords, is_fused, device):
    patched, plain, report = twins(Mixer().to(device))
    assert report.fused == {"": "causal_conv1d"}
    keywords = {name: each.to(device) if isinstance(each, torch.Tensor) else each for name, each in keywords.items()}
    assert_same(patched, plain, torch.randn(2, 6, 7, device=device), is_fused=is_fused, **keywords)


@pytest.mark.parametrize("function", [look_ahead, clamp_first])
def test_another_function_under_the_same_name(function, monkeypatch):
    patched, plain, _ = twins(Mixer())
    monkeypatch.setitem(globals(), "convolve", function)
    assert function.__name__ in ca.patch(copy.deepcopy(plain)).skipped[""]
    x = 1e4 * torch.randn(2, 6, 7)
    assert torch.equal(patched(x), plain(x))


def test_a_convolution_whose_dtype_autocast_picks(device):
    with torch.autocast(device, torch.bfloat16):
        assert_same(*twins(Mixer().to(device))[:2], torch.randn(2, 6, 7, device=device), is_fused=False)


STEPS = 0


class CountingMixer(Mixer):
    def forward(self, x):
        global STEPS
        STEPS += 1
        return convolve(x, self.conv.weight.squeeze(1))


def test_a_forward_that_assigns_to_a_global_is_left():
    patched, _, report = twins(CountingMixer())
    before = STEPS
    patched(torch.randn(2, 6, 7))
    assert "" in report.skipped and before + 1 == STEPS


def test_other_modules_keep_the_function():
    _, plain, _ = twins(Mixer())
    with counted_ops() as count:
        plain(torch.randn(2, 6, 7))
    assert not count()


def test_a_dilated_convolution_is_reported():
    assert "dilation" in ca.patch(Mixer(dilation=2)).skipped[""]
