"""A sample of `python -m tests.patch.sweep`, with models whose formulas differ from what their names suggest."""

import pytest

from tests.patch import sweep
from tests.patch.tiny import shared_model, tiny_model

# For each, a text that its report must hold.
SAMPLE = {
    "llama": "swiglu",
    "deepseek_v4": "limit=1.0",
    "falcon_h1": "0.5",
    "phi3": "swiglu",
    "gemma3_text": "weight_offset=1.0",
    "mamba2": "gate_before_norm=True",
    "apertus": "p0",
    "gpt_oss": "interleave=1",
    "qwen3_moe": "moe with swiglu",
    "qwen3_next": "causal_conv1d",
    "nemotron_h": "moe with squared_relu",
    "lfm2": "causal_conv1d",
    "gpt2": "gelu_tanh",
}


def sampled(kind):
    """With four layers, rounding alone moves a gradient of DeepSeek-V4 by half the tolerance."""
    return shared_model(kind, layers=3) if kind == "deepseek_v4" else shared_model(kind)


@pytest.mark.parametrize("kind", SAMPLE)
def test_a_model_matches_and_is_all_fused(kind):
    outcome = sweep.check(sampled(kind))
    assert not outcome.differences and outcome.generates
    assert not any(outcome.left.values())
    assert SAMPLE[kind] in str(outcome.report)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", SAMPLE)
def test_a_model_matches_on_a_gpu(kind, without_tf32, device="cuda"):
    """In float32, Hugging Face's own way of decoding with experts stays, so not every call is fused."""
    outcome = sweep.check(sampled(kind).to(device))
    assert not outcome.differences and outcome.generates
    assert not any(left for part, left in outcome.left.items() if part != "experts")


def test_a_lost_clamp_would_be_noticed(monkeypatch):
    def swap(model):
        for module in model.modules():
            if hasattr(module, "limit"):
                module.limit = 1e9
        return patch(model)

    patch = sweep.ca.patch
    monkeypatch.setattr(sweep.ca, "patch", swap)
    assert {"logits", "generated"} <= set(sweep.check(tiny_model("deepseek_v4", layers=2)).differences)


def test_the_command(capsys):
    assert sweep.main(["llama", "musicgen"]) == 0
    printed = capsys.readouterr().out
    assert "musicgen: not made tiny" in printed and "| That differ | 0 |" in printed and "1 of 1 (100%)" in printed
