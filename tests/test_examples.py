"""The examples, run as their users run them."""

import runpy
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.bridge
def test_the_three_frameworks_learn_the_same(monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    losses = {}
    for script in EXAMPLES.glob("train_*.py"):
        runpy.run_path(str(script), run_name="__main__")
        losses[script.stem] = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    explicit = losses.pop("train_cupy")
    assert explicit[-1] < explicit[0] / 10
    assert set(losses) == {"train_torch", "train_jax"}
    for name, automatic in losses.items():
        np.testing.assert_allclose(automatic, explicit, rtol=1e-4, atol=1e-6, err_msg=name)  # Printed to 6 decimals.
