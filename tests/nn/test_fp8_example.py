"""examples/train_fp8.py: a language model learns as well in FP8 as in bfloat16."""

import runpy
from pathlib import Path

import pytest
import torch

from tests.nn.support import skip_without_product

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_fp8.py"
# Nats per byte, in Python's standard library, of the best model that sees no earlier byte, and of one that sees one.
WITHOUT_CONTEXT, WITH_ONE_BYTE = 3.1, 2.4


def final_losses(*arguments):
    curves = runpy.run_path(str(EXAMPLE))["main"](["--fp8", "blocks", "rows", *arguments])
    return [curve[max(curve)] for curve in curves.values()]


@pytest.mark.gpu
def test_the_final_losses_agree():
    skip_without_product(128)
    baseline, *in_fp8 = final_losses()
    assert baseline < 0.8 * WITH_ONE_BYTE
    assert in_fp8 == pytest.approx([baseline] * 2, rel=0.01)
    assert baseline not in in_fp8


def test_a_tiny_run_on_the_cpu(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    sizes = ["--width=128", "--depth=1", "--batch=64", "--steps=60", "--evaluations=2"]
    baseline, *in_fp8 = final_losses(*sizes, f"--plot={tmp_path / 'curves.png'}")
    assert baseline < WITHOUT_CONTEXT
    assert in_fp8 == pytest.approx([baseline] * 2, rel=0.01)
    assert baseline not in in_fp8
    assert f"{in_fp8[-1]:.4f}" in capsys.readouterr().out
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
