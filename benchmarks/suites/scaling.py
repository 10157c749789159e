"""Every family at ten times its usual size: at most 11 times the time, and a workspace that stays small."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch

import cupy_act as ca

from ..activation import ALIGNED_SHAPES, Arrays, Call, Run
from ..bench import Bench
from ..cases import Job, gpu_time, ours, workspace
from ..check import check_elements, sample_rows
from ..harness import Case, Contender, times_fastest_peer
from . import deltanet, experts, fp8, fp8_training, norms, parameters, routing

USUAL_TRAFFIC = 300e6  # Far more than the L2 cache holds.
WORKSPACE_MEGABYTES = 64  # As docs/limits.md promises.
WIDTH = 2048
# A workspace grows with the rows or with the width, so these have an extreme of each.
EXTREME_SHAPES = ((1 << 20, 64), (1 << 20, 257), (131072, 3420), (16384, 28671), (8192, 65536), (512, 131072))


@dataclass(frozen=True)
class Dequantize:
    rows: int
    name = "dequantize"

    @property
    def traffic(self) -> int:
        return self.rows * (5 * WIDTH + WIDTH // 32)

    def arrays(self, bench: Bench) -> Arrays:
        x = bench.random("x", bench.size(self.rows, WIDTH), torch.bfloat16)
        return {"q": ca.identity.quantize(x, format=ca.FP8())}

    def bind(self, arrays: Arrays) -> Run:
        return lambda: {"y": arrays["q"].dequantize()}

    def check(self, arrays: Arrays, results: Arrays, peer: bool = False) -> None:
        q, y = arrays["q"], results["y"]
        rows = sample_rows(len(y), y.device)
        scale = q.scale[rows].double().repeat_interleave(128, 1)[:, : y.shape[1]]
        check_elements("y", y[rows], fp8.of_rows(q.data, rows) * scale)


def _in_both_directions(backward: bool) -> dict[str, Callable[[int], Job]]:
    jobs = {
        "swiglu": lambda n: Call("swiglu", (n, WIDTH), backward),
        "quantize/both": lambda n: fp8_training.Job("swiglu", (n, WIDTH), "block128", both=True, backward=backward),
        "causal_conv1d": lambda n: deltanet.Call(deltanet.CONV, backward, tokens=n),
        "rms_norm": lambda n: norms.Call(norms.RMS, 4096, backward, rows=n),
        "gated_rms_norm": lambda n: deltanet.Call(deltanet.GATED, backward, tokens=n),
        "l2_norm": lambda n: deltanet.Call(deltanet.L2, backward, tokens=n),
        "decay_gate": lambda n: deltanet.Call(deltanet.DECAY, backward, tokens=n),
        "permute": lambda n: routing.Move("permute", 8, WIDTH, backward, tokens=n),
        "combine": lambda n: routing.Move("combine", 8, WIDTH, backward, tokens=n),
    }
    return {f"{name}/{'bwd' if backward else 'fwd'}": job for name, job in jobs.items()}


# From a number of rows or tokens to the job.
JOBS: dict[str, Callable[[int], Job]] = {
    **_in_both_directions(False),
    **_in_both_directions(True),
    "swiglu/bwd/bias": lambda n: Call("swiglu", (n, WIDTH), backward=True, bias=True),
    "swiglu/bwd/expert_bias": lambda n: experts.Grouped(32, skewed=False, backward=True, rows=n),
    "snake/bwd/parameters": lambda n: parameters.Learned("snake", per_column=True, rows=n),
    "quantize/block128": lambda n: fp8.Job((n, WIDTH), "block128"),
    "quantize/row": lambda n: fp8.Job((n, WIDTH), "row"),
    "quantize/tensor": lambda n: fp8.Job((n, WIDTH), "tensor"),
    "quantize/mxfp4": lambda n: fp8_training.Job("swiglu", (n, WIDTH), "mxfp4"),
    "quantize/bwd": lambda n: fp8_training.Job("swiglu", (n, WIDTH), "block128", backward=True),
    "dequantize": Dequantize,
    "route": routing.Route,
}


def usual_size(name: str) -> int:
    """A multiple of 128, as blocks in both directions need."""
    return routing.TOKENS if name == "route" else 128 * round(8 * USUAL_TRAFFIC / JOBS[name](1024).traffic)


def cases(bench: Bench) -> Iterator[Case]:
    def large(job: Job) -> Contender:
        return replace(ours(bench, job), compile_seconds=0.0)  # The warm-up's workers have no room for it.

    for name, job_of in JOBS.items():
        size = usual_size(name)
        job, usual = job_of(10 * size), replace(ours(bench, job_of(size)), name="a tenth", preload=None)
        yield gpu_time(bench, f"{name}/time", large(job), job.traffic, times_fastest_peer(11), rivals=[usual])
        yield workspace(bench, f"{name}/workspace", large(job), WORKSPACE_MEGABYTES)
    for call in (Call("swiglu", shape, backward=True, bias=True) for shape in EXTREME_SHAPES):
        yield workspace(bench, f"swiglu/{call.name}/workspace", large(call), WORKSPACE_MEGABYTES)


def memory_cases(bench: Bench) -> Iterator[Case]:
    """The workspace of the main job. Its forward needs none."""
    for backward, bias in ((False, True), (True, False), (True, True)):
        call = Call("swiglu", ALIGNED_SHAPES[0], backward, bias=bias)
        yield workspace(bench, call.name, ours(bench, call), WORKSPACE_MEGABYTES * backward)
