"""`python -m cupy_act`, as a user runs it."""

import os
import subprocess
import sys
from pathlib import Path

import cupy_act as ca
from cupy_act import __main__ as demo
from cupy_act._cuda import install

ROOT = Path(__file__).parents[2]


def run_demo(*hidden_modules, **environment):
    hide = f"import runpy, sys; sys.modules.update(dict.fromkeys({hidden_modules!r}))"
    command = [sys.executable, "-c", f"{hide}; runpy.run_module('cupy_act', run_name='__main__')"]
    process = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, check=False
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def test_reports_checks_and_times_without_torch_or_jax():
    output = run_demo("torch", "jax")
    for expected in ("CuPy", "NVRTC", "GPU", "y matches float64", "dx matches float64", "dscale matches float64"):
        assert expected in output
    assert output.count("times as long") == 2


def test_says_why_it_runs_on_numpy_without_cupy():
    output = run_demo("cupy")
    assert "Running on NumPy, at a smaller size, because CuPy is not installed" in output
    assert install.advice() in output


def test_says_why_it_runs_on_numpy_without_a_gpu():
    output = run_demo(CUDA_VISIBLE_DEVICES="")
    assert "Running on NumPy, at a smaller size, because" in output
    assert "dscale matches float64" in output


def test_a_wrong_result_fails_before_any_timing(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(ca, "swiglu", ca.geglu)
    assert demo._main() == 1
    output = capsys.readouterr().out
    assert "y DIFFERS from float64" in output
    assert "times as long" not in output
