"""Hugging Face's Mamba-2 with our ops swapped in."""

import copy
import importlib
import sys
from collections import Counter

import pytest
import torch

import cupy_act as ca
from cupy_act.compat.causal_conv1d import causal_conv1d_fn, causal_conv1d_update
from tests.compat.support import assert_same_results, logits_and_gradients

LAYERS = 2
SHARE = 1e-4

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture(scope="module")
def mamba():
    """The model's module on its PyTorch code. On import it would bind these packages' kernels, even for the CPU."""
    with pytest.MonkeyPatch.context() as patch:
        for package in ("mamba_ssm", "causal_conv1d"):
            patch.setitem(sys.modules, package, None)
        return importlib.import_module("transformers.models.mamba2.modeling_mamba2")


@pytest.fixture
def model(mamba, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # Its float32 convolutions may round to TF32.
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_heads": 4, "head_dim": 16, "n_groups": 2, "state_size": 8, "chunk_size": 16}
    model = mamba.Mamba2ForCausalLM(mamba.Mamba2Config(vocab_size=64, num_hidden_layers=LAYERS, **sizes))
    with torch.no_grad():
        for block in model.backbone.layers:  # As initialised they are constant, which hides a mix-up.
            block.mixer.conv1d.bias.uniform_(-1, 1)
            block.mixer.norm.weight.uniform_(0.5, 1.5)
            block.norm.weight.uniform_(0.5, 1.5)
    return model.to(device)


def swap_in_our_ops(mamba, model, monkeypatch):
    """Returns the count of the calls, by name."""
    calls = Counter()

    def swap(owner, attribute, name, function):
        def counted(*arguments, **keywords):
            calls[name] += 1
            return function(*arguments, **keywords)

        monkeypatch.setattr(owner, attribute, counted)

    def convolve(x, weight, bias=None, activation=None, seq_idx=None, **_):
        return causal_conv1d_fn(x, weight, bias, seq_idx, activation=activation)

    def norm(module, x):
        return ca.rms_norm(x, module.weight, eps=module.variance_epsilon)

    def gated_norm(module, x, gate):
        width = getattr(module, "group_size", x.shape[-1])  # 5.17 takes all groups as one.
        arrays = (array.unflatten(-1, (-1, width)) for array in (x, gate, module.weight))
        return ca.gated_rms_norm(*arrays, eps=module.variance_epsilon, gate_before_norm=True).flatten(-2)

    block = model.backbone.layers[0]
    swap(type(block.norm), "forward", "norm", norm)
    swap(type(block.mixer.norm), "forward", "gated_norm", gated_norm)
    swap(mamba, "causal_conv1d_fn", "convolve", convolve)
    swap(mamba, "causal_conv1d_update", "step", causal_conv1d_update)
    return calls


def expected_calls(passes, steps):
    each = Counter(convolve=passes - steps, step=steps, norm=passes, gated_norm=passes)
    return Counter({name: count * LAYERS for name, count in each.items()}) + Counter(norm=passes)  # and the final one


def test_logits_and_gradients_stay_the_same(mamba, model, device, monkeypatch):
    tokens = torch.randint(model.config.vocab_size, (2, 37)).to(device)  # More than one chunk of the scan.
    theirs = logits_and_gradients(copy.deepcopy(model.train()), tokens)
    calls = swap_in_our_ops(mamba, model, monkeypatch)
    assert_same_results(logits_and_gradients(model, tokens), theirs, SHARE)
    assert calls == expected_calls(passes=1, steps=0)


@torch.no_grad()
def decode(model, tokens, prompt):
    cache, logits = None, []
    for piece in (tokens[:, :prompt], *tokens[:, prompt:].split(1, 1)):
        output = model(piece, cache_params=cache, use_cache=True)
        cache = output.cache_params
        logits.append(output.logits)
    return {"logits": torch.cat(logits, 1), "history": cache.layers[0].conv_states[0]}


@pytest.mark.filterwarnings("ignore:`cache_params` is deprecated")  # 5.17 knows no other name.
@pytest.mark.parametrize("prompt", [2, 18], ids=["prompt shorter than the taps", "longer"])
def test_decoding_with_a_cache_stays_the_same(mamba, model, device, prompt, monkeypatch):
    tokens = torch.randint(model.config.vocab_size, (2, prompt + 5)).to(device)
    theirs = decode(model.eval(), tokens, prompt)
    calls = swap_in_our_ops(mamba, model, monkeypatch)
    assert_same_results(decode(model, tokens, prompt), theirs, SHARE)
    assert calls == expected_calls(passes=6, steps=5)
