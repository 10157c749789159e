"""The mixture-of-experts examples learn, and follow their plain twins."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.nn import plain

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.bridge
@pytest.mark.parametrize("name", ["moe_torch", "moe_jax"])
def test_the_loss_follows_the_plain_version(name, capsys):
    fused, twin = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]()
    np.testing.assert_allclose(fused, twin, rtol=1e-3)
    assert fused[-1] < fused[0] / 2
    assert f"{fused[-1]:.6f}" in capsys.readouterr().out


@pytest.mark.bridge
def test_explicit_gradients_follow_autograd(monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    example = runpy.run_path(str(EXAMPLES / "moe_cupy.py"), run_name="__main__")
    x, target, *weights = map(torch.tensor, example["problem"]())
    router, gate_up, down = (weight.requires_grad_() for weight in weights)
    optimizer, expected = torch.optim.SGD(weights, example["LEARNING_RATE"]), []
    for _ in range(example["STEPS"]):
        logits, ids = (x @ router).topk(example["TOP_K"])
        y = plain.experts({"gate_up_proj": gate_up.mT, "down_proj": down.mT}, x, ids, logits.sigmoid())
        loss = (y - target).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    np.testing.assert_allclose(example["losses"], expected, rtol=1e-4)
    assert expected[-1] < expected[0] / 2
    assert f"{example['losses'][-1]:.6f}" in capsys.readouterr().out
