"""The mixture-of-experts examples learn, and follow their plain twins."""

import runpy
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.bridge
@pytest.mark.parametrize("name", ["moe_torch", "moe_jax"])
def test_the_loss_follows_the_plain_version(name, capsys):
    fused, plain = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]()
    np.testing.assert_allclose(fused, plain, rtol=1e-3)
    assert fused[-1] < fused[0] / 2
    assert f"{fused[-1]:.6f}" in capsys.readouterr().out
