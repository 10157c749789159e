"""Ops from `define` beside the built-in ones, and the time from `define` to a first result with an empty cache."""

import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

import cupy_act as ca

from ..activation import ALIGNED_SHAPES, Call, timed_case
from ..bench import Bench
from ..formulas import FORMULAS
from ..harness import OURS, Case, Contender, Trial, at_most, times_fastest_peer

FIRST_CALL = Call("gelu_tanh", (256, 2048), row_scale=False)  # The longest of the formulas.


def _defined(bench: Bench, call: Call) -> Trial:
    op, arrays = ca.define(call.op, FORMULAS[call.op]), call.arrays(bench)

    def backward() -> dict[str, torch.Tensor]:
        return {"x": op.backward(arrays["dy"], arrays["x"]).x}

    return Trial(backward if call.backward else lambda: {"y": op(arrays["x"])}, partial(call.check, arrays))


def _first_result(bench: Bench) -> Trial:
    arrays = FIRST_CALL.arrays(bench, "cpu")
    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/x.npy", arrays["x"].float().numpy())
        process = subprocess.run(
            [sys.executable, "-m", "benchmarks.formulas", folder, "numpy" if bench.smoke else "cupy", FIRST_CALL.op],
            cwd=Path(__file__).parents[2],
            # The driver keeps a cache of NVRTC's output too.
            env=os.environ | {"CUPY_CACHE_DIR": f"{folder}/cupy", "CUDA_CACHE_PATH": f"{folder}/driver"},
            capture_output=True,
            text=True,
            timeout=120,
        )
        if process.returncode:
            last_line = process.stderr.strip().rpartition("\n")[2]
            raise RuntimeError(f"the new process exited with {process.returncode}: {last_line}\n{process.stderr}")
        with np.load(f"{folder}/outputs.npz") as saved:
            results = {"ms": float(saved["ms"]), "y": torch.tensor(saved["y"], dtype=FIRST_CALL.dtype)}
    return Trial(lambda: results, partial(FIRST_CALL.check, arrays))


def cases(bench: Bench) -> Iterator[Case]:
    for op, backward in itertools.product(FORMULAS, (False, True)):
        # Unary and unscaled, a call moves the fewest bytes for each f, so slower arithmetic shows most.
        call = Call(op, ALIGNED_SHAPES[0], backward, row_scale=False)
        case = timed_case(bench, call, (times_fastest_peer(1.03),), prefix=f"{op}/")
        defined = replace(case.ours, prepare=partial(_defined, bench, call), compile_key=("defined", call))
        yield replace(case, ours=defined, peers=(replace(case.ours, name="built-in", preload=None),))
    first = Contender(OURS, partial(_first_result, bench))
    yield Case("first_result", first, lambda run: run()["ms"], targets=(at_most(1500),), unit="ms")
