"""`ca.get` against Hugging Face's activations."""

import pytest
import torch
from transformers.activations import ACT2CLS, ACT2FN

import cupy_act as ca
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
