"""The first call of a specialisation in a new process: with an empty cache, then from the disk cache."""

import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

from ..activation import Arrays, Call
from ..bench import Bench
from ..harness import OURS, Case, Contender, Trial, at_most

CALLS = {
    "forward": Call("swiglu", (256, 2048)),
    "backward": Call("swiglu", (256, 2048), backward=True),
    "backward_bias": Call("swiglu", (256, 2048), backward=True, bias=True),
    "defined": Call("gelu_tanh", (256, 4096), row_scale=False),
}
MILLISECONDS = {"empty_cache": 1000, "disk_cache": 50}


def _until_ready(process: subprocess.Popen[str]) -> str:
    return "".join(itertools.takewhile(lambda line: line != "ready\n", process.stdout))


def first_calls(bench: Bench, labels: list[str], states: list[str]) -> tuple[Arrays, dict[str, Arrays]]:
    """The inputs, and for each state of the cache what a new process computed from them and how long it took."""
    inputs = CALLS["backward_bias"].arrays(Bench(bench.smoke, "cpu"))
    outputs = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        np.savez(f"{folder}/inputs.npz", **{name: array.float().numpy() for name, array in inputs.items()})
        # The driver keeps a cache of NVRTC's output too.
        caches = {"CUPY_CACHE_DIR": f"{folder}/cupy", "CUDA_CACHE_PATH": f"{folder}/driver"}
        # Both start at once, as imports take far longer than the calls, and then take turns.
        processes = {}
        for state in states:
            process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.first_call", folder, "numpy" if bench.smoke else "cupy", *labels],
                cwd=Path(__file__).parents[2],
                env=os.environ | caches,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            processes[state] = stack.enter_context(process)
            stack.callback(process.kill)
        before = {state: _until_ready(process) for state, process in processes.items()}
        for state, process in processes.items():
            printed = before[state] + process.communicate(timeout=120)[0]
            if process.returncode:
                last_line = printed.strip().rpartition("\n")[2]
                raise RuntimeError(f"the new process exited with {process.returncode}: {last_line}\n{printed}")
            with np.load(f"{folder}/outputs.npz") as saved:
                outputs[state] = dict(saved)
    return inputs, outputs


def case(name: str, outcome: Callable[[], tuple[Arrays, Arrays]], state: str, label: str, milliseconds: float) -> Case:
    """`outcome` calls `first_calls`."""

    def prepare() -> Trial:
        (inputs, outputs), call = outcome(), CALLS[label]
        wanted = {"x": True, "dy": call.backward, "bias": call.bias, "row_scale": call.row_scale}
        arrays = {name: array for name, array in inputs.items() if wanted[name]}
        mine = {key.partition(".")[2]: value for key, value in outputs[state].items() if key.startswith(f"{label}.")}

        def check(results: Arrays) -> None:
            dtypes = {"y": call.dtype} | {name: array.dtype for name, array in arrays.items()}
            call.check(arrays, {name: torch.tensor(results[name], dtype=dtypes[name]) for name in dtypes & mine.keys()})

        return Trial(lambda: mine, check)

    targets = (at_most(milliseconds),)
    return Case(name, Contender(OURS, prepare), lambda run: float(run()["ms"]), targets=targets, unit="ms")


def cases(bench: Bench) -> Iterator[Case]:
    labels = ["forward", "backward", "backward_bias"]  # The first also pays for loading NVRTC and the lazy imports.
    outcome = cache(partial(first_calls, bench, labels, list(MILLISECONDS)))  # Two processes serve all the cases.
    for state, label in itertools.product(MILLISECONDS, labels):
        yield case(f"{state}/{label}", outcome, state, label, MILLISECONDS[state])
