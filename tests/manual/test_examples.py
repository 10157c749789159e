"""The examples, run as their users run them."""

import runpy
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.bridge
def test_the_three_frameworks_learn_the_same(monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    losses = {}
    for name in ("train_cupy", "train_torch", "train_jax"):
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        losses[name] = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    explicit = losses.pop("train_cupy")
    assert explicit[-1] < explicit[0] / 10
    for name, automatic in losses.items():
        np.testing.assert_allclose(automatic, explicit, rtol=1e-4, atol=1e-6, err_msg=name)  # Printed to 6 decimals.
