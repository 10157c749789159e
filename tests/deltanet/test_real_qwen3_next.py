"""Hugging Face's Qwen3-Next with the four ops swapped in, and the example's GDN against its layer."""

import copy
import importlib
import sys
from collections import Counter

import pytest
import torch

import cupy_act as ca
from examples.gated_deltanet import GDN
from tests.compat.support import assert_same_results, logits_and_gradients

HIDDEN, KEY_HEADS, VALUE_HEADS, K, V, TAPS = 32, 2, 4, 8, 16, 4
LAYERS = ["linear_attention", "full_attention", "linear_attention"]
LINEAR_LAYERS = LAYERS.count("linear_attention")
SHARE = 1e-4

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture(scope="module")
def qwen():
    """The model's module on its PyTorch code. On import it would bind these packages' kernels, even for the CPU."""
    with pytest.MonkeyPatch.context() as patch:
        for package in ("fla", "causal_conv1d"):
            patch.setitem(sys.modules, package, None)
        return importlib.import_module("transformers.models.qwen3_next.modeling_qwen3_next")


@pytest.fixture
def model(qwen, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # Its float32 convolutions may round to TF32.
    torch.manual_seed(0)
    config = qwen.Qwen3NextConfig(
        vocab_size=64,
        hidden_size=HIDDEN,
        intermediate_size=48,
        num_hidden_layers=len(LAYERS),
        layer_types=LAYERS,
        mlp_only_layers=list(range(len(LAYERS))),
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=16,
        linear_num_key_heads=KEY_HEADS,
        linear_num_value_heads=VALUE_HEADS,
        linear_key_head_dim=K,
        linear_value_head_dim=V,
        linear_conv_kernel_dim=TAPS,
        initializer_range=0.2,
        attn_implementation="eager",
    )
    model = qwen.Qwen3NextForCausalLM(config)
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, qwen.Qwen3NextGatedDeltaNet):
                # As initialised, the state is forgotten within a token, and constant weights hide a mix-up.
                layer.A_log.uniform_(-2, 0)
                layer.dt_bias.uniform_(-2, 0)
                layer.norm.weight.uniform_(0.5, 1.5)
    return model.to(device)


def swap_in_our_ops(qwen, monkeypatch):
    """Returns the count of the calls, by name."""
    calls, decays = Counter(), []
    split = qwen.Qwen3NextGatedDeltaNet.fix_query_key_value_ordering

    def convolve(x, weight, bias=None, activation=None, **_):
        calls["convolve"] += 1
        return ca.causal_conv1d(x.mT, weight, bias, activation=ca.get(activation)).mT

    def step(x, state, weight, bias=None, activation=None):
        calls["step"] += 1
        history = state.mT
        return ca.causal_conv1d(
            x.mT, weight, bias, activation=ca.get(activation), history=history, history_out=history
        ).mT

    def l2_norm(x, dim, eps):
        calls["l2_norm"] += 1
        return ca.l2_norm(x, eps=eps)

    def gated_norm(norm, x, gate):
        calls["gated_norm"] += 1
        return ca.gated_rms_norm(x, gate, norm.weight, eps=norm.variance_epsilon)

    # The layer computes its decay inline, so ours is made from the projection and handed to the recurrence instead.
    def split_and_decay(layer, *projections):
        parts = split(layer, *projections)
        decays.append(ca.decay_gate(parts[-1], layer.A_log, layer.dt_bias))
        return parts

    def with_our_decay(recurrence):
        def run(*arrays, g, **rest):
            calls["decay"] += 1
            return recurrence(*arrays, g=decays.pop(), **rest)

        return run

    monkeypatch.setattr(qwen, "causal_conv1d_fn", convolve)
    monkeypatch.setattr(qwen, "causal_conv1d_update", step)
    monkeypatch.setattr(qwen, "l2norm", l2_norm)
    monkeypatch.setattr(qwen.Qwen3NextRMSNormGated, "forward", gated_norm)
    monkeypatch.setattr(qwen.Qwen3NextGatedDeltaNet, "fix_query_key_value_ordering", split_and_decay)
    for name in ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"):
        monkeypatch.setattr(qwen, name, with_our_decay(getattr(qwen, name)))
    return calls


def expected_calls(passes, steps):
    each = Counter(convolve=passes - steps, step=steps, l2_norm=2 * passes, gated_norm=passes, decay=passes)
    return Counter({name: count * LINEAR_LAYERS for name, count in each.items()})


def test_logits_and_gradients_stay_the_same(qwen, model, device, monkeypatch):
    tokens = torch.randint(model.config.vocab_size, (2, 70)).to(device)  # More than one chunk of the recurrence.
    theirs = logits_and_gradients(copy.deepcopy(model), tokens)
    calls = swap_in_our_ops(qwen, monkeypatch)
    assert_same_results(logits_and_gradients(model, tokens), theirs, SHARE)
    assert calls == expected_calls(passes=1, steps=0)


@torch.no_grad()
def decode(model, tokens, prompt):
    cache, logits = None, []
    for piece in (tokens[:, :prompt], *tokens[:, prompt:].split(1, 1)):
        output = model(piece, past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        logits.append(output.logits)
    return {"logits": torch.cat(logits, 1), "history": cache.layers[0].conv_states[0]}


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # 5.17 knows no other name.
@pytest.mark.parametrize("prompt", [2, 6], ids=["prompt shorter than the taps", "longer"])
def test_decoding_with_a_cache_stays_the_same(qwen, model, device, prompt, monkeypatch):
    tokens = torch.randint(model.config.vocab_size, (2, prompt + 5)).to(device)
    theirs = decode(model.eval(), tokens, prompt)
    calls = swap_in_our_ops(qwen, monkeypatch)
    assert_same_results(decode(model, tokens, prompt), theirs, SHARE)
    assert calls == expected_calls(passes=6, steps=5)


def in_the_examples_layout(layer, tensors):
    """Of the parameters of Hugging Face's layer, or their gradients. It groups its projections by key head."""
    qkvz, ba = (tensors[f"in_proj_{name}.weight"].T[None] for name in ("qkvz", "ba"))
    q, k, v, z, b, a = (part[0].flatten(1) for part in layer.fix_query_key_value_ordering(qkvz.contiguous(), ba))
    return {
        "in_proj.weight": torch.cat((q, k, v, z, a, b), 1).T,
        "conv_weight": tensors["conv1d.weight"][:, 0],
        "a_log": tensors["A_log"],
        "dt_bias": tensors["dt_bias"],
        "norm_weight": tensors["norm.weight"],
        "out_proj.weight": tensors["out_proj.weight"],
    }


def test_the_examples_gdn_is_its_layer(model, device):
    theirs = model.model.layers[0].linear_attn
    ours = GDN(HIDDEN, KEY_HEADS, VALUE_HEADS, K, V, TAPS, eps=model.config.rms_norm_eps).to(device)
    ours.load_state_dict(in_the_examples_layout(theirs, theirs.state_dict()))
    x, dy = torch.randn(2, 2, 20, HIDDEN).to(device)
    our_x, their_x = x.clone().requires_grad_(), x.clone().requires_grad_()
    our_y, their_y = ours(our_x)[0], theirs(their_x)
    torch.autograd.backward((our_y, their_y), (dy, dy))

    our_grads, their_grads = ({name: p.grad for name, p in layer.named_parameters()} for layer in (ours, theirs))
    assert_same_results(
        {"y": our_y, "x": our_x.grad, **our_grads},
        {"y": their_y, "x": their_x.grad, **in_the_examples_layout(theirs, their_grads)},
        SHARE,
    )
