"""Whole models of Hugging Face: trained, generating with either cache, and compiled."""

import contextlib
import copy
import pickle
import time
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache, StaticCache

import cupy_act as ca
from tests.emulator.tensors import emulating_tensors
from tests.patch.support import differences, fused_calls, loss_of, trained, twins
from tests.patch.tiny import TOLERANCE, shared_model, tokens, without_optional_kernels

FAMILIES = ["llama", "qwen3_moe", "gpt_oss", "mamba2", "qwen3_next"]
WITH_EXPERTS = ["qwen3_moe", "gpt_oss", "qwen3_next"]
PROMPT = 5


def pair(kind, device, **changes):
    return twins(shared_model(kind, **changes).to(device))


def cache_for(model, is_static):
    cache = StaticCache(config=model.config, max_cache_len=16) if is_static else DynamicCache(config=model.config)
    return {"cache_params" if model.config.model_type == "mamba2" else "past_key_values": cache}


def next_logits(model, ids, cache):
    return model(ids, **cache, use_cache=True).logits[:, -1]


@torch.no_grad()
def decoded(model, is_static, step=next_logits):
    """The tokens are given, so that a near tie cannot send two models different ways."""
    ids, cache = tokens(model.device), cache_for(model, is_static)
    logits = [next_logits(model, ids[:, :PROMPT], cache)]
    logits += [step(model, token.clone(), cache).clone() for token in ids[:, PROMPT:].split(1, dim=1)]
    return {"logits": torch.stack(logits)}


@pytest.mark.parametrize("is_static", [False, True], ids=["dynamic", "static"])
@pytest.mark.parametrize("kind", FAMILIES)
def test_decoding(kind, is_static, device):
    patched, plain, report = pair(kind, device)
    with fused_calls(patched) as calls:
        got = decoded(patched, is_static)
    assert not differences(got, decoded(plain, is_static), TOLERANCE)
    assert set(calls) == set(report.fused) and all(map(all, calls.values()))


def error_of(got, exact):
    """Of all the tensors as one vector."""
    ours, theirs = (torch.cat([tensors[name].double().flatten() for name in exact]) for tensors in (got, exact))
    return float((ours - theirs).norm() / theirs.norm())


@pytest.mark.parametrize("by_autocast", [False, True], ids=["weights", "autocast"])
@pytest.mark.parametrize("kind", FAMILIES)
def test_bfloat16_is_as_accurate_as_the_stock_models(kind, by_autocast, device):
    """Each token takes all the experts, so that no rounding changes its choice."""
    changes = {"num_experts_per_tok": 4} if kind in WITH_EXPERTS else {}
    dtype, autocast = torch.bfloat16, contextlib.nullcontext()
    if by_autocast:
        dtype, autocast = torch.float32, torch.autocast(device, torch.bfloat16)
    patched, plain, _ = twins(shared_model(kind, layers=2, **changes).to(device, dtype))
    exact = copy.deepcopy(plain).float()
    for run in (trained, lambda model: decoded(model.eval(), is_static=False)):
        expected = run(exact)
        with autocast:
            assert error_of(run(patched), expected) < 2 * error_of(run(plain), expected) < 0.1


@pytest.mark.thorough
@pytest.mark.parametrize("kind", FAMILIES)
def test_on_the_emulated_kernels(kind):
    """They meet the strides of Hugging Face's views and caches."""
    patched, plain, _ = pair(kind, "cpu", layers=2)
    product = F.grouped_mm

    def admitted(*args, **kwargs):
        return card.admit(product(*args, **kwargs))

    for run in (trained, lambda model: decoded(model.eval(), is_static=False)):
        expected = run(plain)
        with emulating_tensors() as card, mock.patch.object(F, "grouped_mm", admitted):
            got = run(patched)
        assert card.launches and not differences(got, expected, TOLERANCE)


@pytest.fixture
def compiler(kind):
    torch.compiler.reset()
    # In PyTorch 2.11, "aot_eager" fails on the backward of the stock Qwen3-Next.
    yield CompileCounterWithBackend("eager" if kind == "qwen3_next" else "aot_eager")
    torch.compiler.reset()


def our_operators(compiler):
    return [node for graph in compiler.graphs for node in graph.graph.nodes if "cupy_act" in str(node.target)]


@pytest.mark.thorough(unless={"kind": ["llama", "gpt_oss"]})
@pytest.mark.parametrize("kind", FAMILIES)
def test_compiled_training(kind, compiler, device):
    patched, plain, _ = pair(kind, device, layers=2)
    step = torch.compile(loss_of, backend=compiler, fullgraph=True)
    for _ in range(2):
        got = trained(patched, step)
    assert not differences(got, trained(plain), TOLERANCE)
    assert compiler.frame_count == 1
    assert bool(our_operators(compiler)) == (kind in WITH_EXPERTS)


@pytest.mark.parametrize("change", ["pickled", "limit"])
@pytest.mark.parametrize("kind", ["gpt_oss"])
def test_patching_again_prepares_changed_experts_for_the_compiler(kind, change, compiler, device):
    patched, plain, _ = pair(kind, device, layers=2)
    if change == "pickled":
        patched = pickle.loads(pickle.dumps(patched))
    else:
        for layer in (*patched.model.layers, *plain.model.layers):
            layer.mlp.experts.limit = 0.25
    ca.patch(patched)
    got = trained(patched, torch.compile(loss_of, backend=compiler, fullgraph=True))
    assert our_operators(compiler) and not differences(got, trained(plain), TOLERANCE)


@pytest.mark.thorough(unless={"kind": ["qwen3_moe", "mamba2"]})
@pytest.mark.parametrize("kind", FAMILIES)
def test_compiled_decoding(kind, compiler, device):
    # Hugging Face's sliding cache counts in a Python number, so it compiles again for the second token, and when full.
    window = {"sliding_window": 16} if kind == "gpt_oss" else {}
    patched, plain, _ = pair(kind, device, layers=2, **window)
    got = decoded(patched, True, torch.compile(next_logits, backend=compiler, fullgraph=True))
    assert not differences(got, decoded(plain, True), TOLERANCE)
    assert compiler.frame_count <= 1 + bool(window)


@pytest.mark.parametrize("kind", FAMILIES)
def test_sixty_layers_without_memory(kind):
    with torch.device("meta"), without_optional_kernels():
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, num_hidden_layers=60), dtype=torch.bfloat16)
    start = time.process_time()
    report = ca.patch(model)
    assert time.process_time() - start < 2
    assert len(report.fused) > 180
