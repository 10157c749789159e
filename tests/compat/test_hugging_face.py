"""`ca.get` against Hugging Face's activations, and our ops inside its models."""

import copy

import pytest
import torch
from transformers.activations import ACT2CLS, ACT2FN

import cupy_act as ca
from examples import hugging_face as example
from tests.compat.support import assert_same_results
from tests.support.cases import SUBJECTS


@pytest.mark.parametrize("name", [name for name in SUBJECTS if not name.startswith("defined.")])
def test_get_finds_every_op_by_its_name(name):
    op = SUBJECTS[name].op
    assert ca.get(op.name) == op


@pytest.mark.parametrize("name", ACT2CLS)
def test_get_gives_hugging_faces_function_and_slope(name):
    x = torch.linspace(-12, 12, 480, dtype=torch.float64)
    x = torch.cat([x, x.new_tensor([-3, 0, 3, 6, 10])]).requires_grad_()  # the kinks
    # xIELU would round its initial values to bfloat16.
    module = ACT2CLS[name](dtype=x.dtype) if name == "xielu" else ACT2FN[name].double()
    ours, theirs = ((y, *torch.autograd.grad(y.sum(), x)) for y in (ca.get(name)(x), module(x)))
    # gelu_fast has ten digits of sqrt(2 / pi). The exact and tanh forms of GELU are 5e-4 apart.
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-10)


@pytest.mark.parametrize("name", ["", "SiLU", "gated_swiglu", "get"])
def test_get_refuses_other_names(name):
    with pytest.raises(ValueError, match=f"get: name must be one of .*swiglu.*; got '{name}'"):
        ca.get(name)


@pytest.mark.parametrize("name", [None, ["silu"], ca.silu], ids=["None", "list", "Op"])
def test_get_refuses_what_is_no_string(name):
    with pytest.raises(TypeError, match=f"get: name must be a string, got {type(name).__name__}"):
        ca.get(name)


@pytest.mark.parametrize("kind", example.MODELS)
def test_a_model_keeps_its_logits_and_gradients(kind, device, monkeypatch):
    original = example.random_model(kind).to(device)
    fused = copy.deepcopy(original)
    example.fuse_activations(fused)
    assert list(fused.state_dict()) == list(original.state_dict())

    inputs, call = [], ca.Op.__call__
    monkeypatch.setattr(ca.Op, "__call__", lambda op, x, *up: inputs.append(x.detach()) or call(op, x, *up))
    tokens = torch.randint(original.config.vocab_size, (2, 12), device=device)
    ours, theirs = example.logits_and_gradients(fused, tokens), example.logits_and_gradients(original, tokens)
    assert len(inputs) == original.config.num_hidden_layers
    assert inputs[0].max() > 7, "gpt-oss's clamp must act"
    assert_same_results(ours, theirs, 1e-4)


def test_the_example_runs(capsys):
    example.main()
    lines = capsys.readouterr().out.splitlines()
    assert [line.split(":")[0] for line in lines] == ["llama", "gpt_oss", "qwen3_moe"]
    assert all(float(line.split("at most ")[1].split()[0]) < 1e-4 for line in lines)
