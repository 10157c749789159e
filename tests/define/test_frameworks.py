"""A defined op has all that a built-in one has."""

import io

import jax
import numpy as np
import pytest
import torch

import cupy_act as ca
from tests.fp8 import checks as fp8
from tests.frameworks.torch_support import check_autograd, on_each_device, upload
from tests.support.backends import Jax
from tests.support.cases import BF16, F32, GATED_STAR_RELU, inputs, normal
from tests.support.checks import assert_results, check

STAR = GATED_STAR_RELU.op


def example():
    return inputs(GATED_STAR_RELU, (6, 16), bias=F32, scale=F32)


class Layer(torch.nn.Module):
    def forward(self, x, bias, row_scale):
        return STAR(x, bias=bias, row_scale=row_scale, s=1.5)


def test_experts(backend):
    arrays = inputs(GATED_STAR_RELU, (9, 40), BF16, scale=F32)
    arrays |= {"bias": normal((3, 80)), "group_sizes": np.array([3, 0, 4])}
    arrays["x"][7:] = np.nan
    check(backend, GATED_STAR_RELU, arrays, limit=2, b=0.25)


@pytest.mark.parametrize("format", [ca.FP8(), ca.MXFP8()], ids=["fp8", "mxfp8"])
def test_quantize(backend, format):
    fp8.check(backend, GATED_STAR_RELU, inputs(GATED_STAR_RELU, (5, 160), BF16, scale=F32), format, s=1.5)


@on_each_device
def test_autograd(device):
    check_autograd(Layer(), example(), device, GATED_STAR_RELU, s=1.5)


@on_each_device
def test_compile_follows_a_changing_parameter(device):
    torch.compiler.reset()
    compiled = torch.compile(lambda s, **tensors: STAR(**tensors, s=s), fullgraph=True, backend="aot_eager")
    for s in (0.5, 2.0, 0.5):
        check_autograd(lambda s=s, **tensors: compiled(s, **tensors), example(), device, GATED_STAR_RELU, s=s)


def test_inductor_carries_the_formula_into_its_code():
    # Unlike a built-in op's, the call's text has quotes within quotes.
    torch.compiler.reset()
    check_autograd(torch.compile(Layer(), fullgraph=True), example(), "cpu", GATED_STAR_RELU, s=1.5)


@on_each_device
def test_export_save_and_load(device):
    file = io.BytesIO()
    torch.export.save(torch.export.export(Layer(), (), upload(example(), device)[0]), file)
    file.seek(0)
    check_autograd(torch.export.load(file).module(), example(), device, GATED_STAR_RELU, s=1.5)


@pytest.mark.bridge
def test_jax_jit_and_grad():
    @jax.jit
    def both(dy, **given):
        y, pull_back = jax.vjp(lambda given: STAR(**given, s=1.5), given)
        return {"y": y, **pull_back(dy)[0]}

    backend, arrays = Jax(), example()
    results = {name: backend.get(result) for name, result in both(**backend.put_all(arrays)).items()}
    assert len(results) == 4
    assert_results(results, GATED_STAR_RELU.expected(arrays, s=1.5), arrays)


@pytest.mark.parametrize("recompute", [False, True])
def test_grouped_mlp(recompute):
    torch.manual_seed(0)
    mlp = ca.nn.GroupedMLP(3, 8, 6, activation=STAR.with_options(b=0.5), recompute=recompute, dtype=torch.float64)
    x, dy = torch.randn(7, 8, dtype=torch.float64, requires_grad=True), torch.randn(7, 8, dtype=torch.float64)
    expert = torch.tensor([0, 0, 0, 2, 2, 2, 2])
    gate, up = torch.einsum("roi,ri->ro", mlp.gate_up_proj[expert], x).chunk(2, -1)
    expected = torch.einsum("roi,ri->ro", mlp.down_proj[expert], (0.8944 * gate.relu() ** 2 + 0.5) * up)
    y, leaves = mlp(x, [3, 0, 4]), [x, *mlp.parameters()]
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(torch.autograd.grad(y, leaves, dy), torch.autograd.grad(expected, leaves, dy))
