"""SwiGLU with `row_scale`, straight to FP8; and the forward pass that keeps its input as FP8."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F

import cupy_act as ca

from .. import reference
from ..activation import ALIGNED_SHAPES, DECODING_SHAPE, ODD_SHAPE, Arrays, Call, Run
from ..bench import Bench
from ..cases import contender, gpu_time, ours, timed, torch_compile, workspace
from ..check import WrongResultError, sample_rows
from ..harness import OURS, Case, Contender, Target, Trial, at_most, share_of_limit, times_fastest_peer

E4M3, LARGEST = torch.float8_e4m3fn, 448
GIVEN_SCALE = 4.0  # Nothing in the random data saturates under it.
FORMATS = {
    "block128": ca.FP8(),
    "block128/column_major": ca.FP8(scale_layout="column_major"),
    "mxfp8": ca.MXFP8(),
    "mxfp8/swizzled": ca.MXFP8(scale_layout="swizzled"),
    "given_scale": ca.FP8(block="tensor"),
    "row": ca.FP8(block="row"),
    "tensor": ca.FP8(block="tensor"),
}
# torch.compile takes seconds a case.
COMPILED = {(ALIGNED_SHAPES[0], "block128"), (ALIGNED_SHAPES[3], "block128"), (ALIGNED_SHAPES[0], "row")}
COMPILED |= {(DECODING_SHAPE, "block128"), (DECODING_SHAPE, "row")}


def of_rows(codes: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return codes.view(torch.uint8)[rows].view(E4M3).float().double()


@dataclass(frozen=True)
class Job:
    shape: tuple[int, int]
    kind: str
    slack: float = 1e-4  # Of the check, for the arithmetic before the rounding.

    @property
    def name(self) -> str:
        return f"{self.shape[0]}x{self.shape[1]}/{self.kind}"

    @property
    def is_mx(self) -> bool:
        return self.kind.startswith("mxfp8")

    @property
    def is_per_tensor(self) -> bool:
        return self.kind in ("tensor", "given_scale")

    def block(self, width: int) -> int:
        return 32 if self.is_mx else 128 if self.kind.startswith("block128") else width

    @property
    def traffic(self) -> int:
        rows, width = self.shape
        scales = 0 if self.is_per_tensor else math.ceil(width / self.block(width)) * (1 if self.is_mx else 4)
        return rows * (4 * width + 4 + width + scales)

    def arrays(self, bench: Bench) -> Arrays:
        return Call("swiglu", self.shape).arrays(bench)

    def bind(self, arrays: Arrays) -> Run:
        return partial(self.quantize, ca.swiglu, **arrays)

    def quantize(self, op: ca.Op, **arrays: torch.Tensor) -> Arrays:
        given = GIVEN_SCALE if self.kind == "given_scale" else None
        q = op.quantize(**arrays, format=FORMATS[self.kind], quant_scale=given)
        return {"data": q.data, "scale": q.scale, "amax": q.amax}

    def _scales(self, scale: torch.Tensor, rows: torch.Tensor, blocks: int) -> torch.Tensor:
        if self.is_per_tensor:
            return scale.double().expand(len(rows), 1)
        if self.kind.endswith("swizzled"):
            scale = scale.view(-1, math.ceil(blocks / 4), 32, 4, 4).permute(0, 3, 2, 1, 4).flatten(3).flatten(0, 2)
        scale = scale[rows, :blocks].double()
        return torch.exp2(scale - 127) if self.is_mx else scale

    def check(self, arrays: Arrays, results: Arrays, peer: bool = False, op: str = "swiglu") -> None:
        """On a sample of rows: each scale follows from its amax, and each value is within half a step of float64."""
        rows = sample_rows(len(arrays["x"]), arrays["x"].device)
        y, slack = reference.results(op, arrays, rows)["y"], self.slack
        width, block = y.shape[1], self.block(y.shape[1])
        least = F.pad(y.abs(), (0, -width % block)).unflatten(1, (-1, block)).amax(2).clamp(min=1e-10) / LARGEST
        scale = self._scales(results["scale"], rows, least.shape[1])
        most = least * (math.inf if self.is_per_tensor else 2 if self.is_mx else 1)
        if not ((scale >= least * (1 - slack)) & (scale <= most * (1 + slack))).all():
            raise WrongResultError("a scale does not follow from its amax")
        scale = scale.repeat_interleave(block, 1)[:, :width]
        error = (of_rows(results["data"], rows) * scale - y).abs()
        if not (error <= (2**-4 + slack) * y.abs() + (1 + slack) * 2**-10 * scale).all():
            raise WrongResultError("data * scale differs from float64 by more than FP8's rounding")


def in_blocks(y, block):
    """The quantiser in plain PyTorch."""
    width = y.shape[1]
    block = min(block, width)
    y = (F.pad(y, (0, -width % block)) if width % block else y).unflatten(1, (-1, block))
    scale = y.abs().amax(2, keepdim=True).clamp(min=1e-10) / LARGEST
    return {"data": (y / scale).clamp(-LARGEST, LARGEST).to(E4M3).flatten(1)[:, :width], "scale": scale[..., 0]}


def _swiglu_to_fp8(block, x, row_scale):
    a, u = x.float().chunk(2, -1)
    return in_blocks(F.silu(a) * u * row_scale[:, None], block)


def compiled_peer(bench: Bench, job: Job) -> Contender:
    return torch_compile(bench, job, _swiglu_to_fp8, job.block(job.shape[1]))


def _peers(bench: Bench, job: Job) -> Iterator[Contender]:
    def bind(arrays: Arrays) -> Run:
        return lambda: job.quantize(ca.identity, x=ca.swiglu(**arrays))

    # y is rounded to bfloat16 between the steps.
    yield contender("two steps", bench, replace(job, slack=2**-7), bind, compile_seconds=0.5)
    if (job.shape, job.kind) in COMPILED:
        yield compiled_peer(bench, job)


def _saving(bench: Bench, call: Call, fresh_x: bool = False) -> Contender:
    """With `fresh_x`, x is a temporary, so that it stays alive only if autograd keeps it."""

    def prepare() -> Trial:
        arrays = call.arrays(bench)
        x = arrays["x"].detach().requires_grad_()

        def run() -> Arrays:
            return {"y": ca.swiglu(x.clone() if fresh_x else x, row_scale=arrays["row_scale"], save_input="e4m3")}

        def check(results: Arrays) -> None:
            call.check(arrays, {"y": results["y"].detach()})
            rows, saved = sample_rows(len(x), x.device), results["y"].grad_fn.saved_tensors[0]
            if not torch.equal(of_rows(saved, rows), arrays["x"][rows].to(E4M3).float().double()):
                raise WrongResultError("the saved x is not x rounded to e4m3")

        return Trial(run, check)

    return Contender(OURS, prepare, compile_seconds=0.3, compile_key=(call, "save_input"))


def cases(bench: Bench) -> Iterator[Case]:
    def case(job: Job, *targets: Target) -> Case:
        return timed(bench, job, *targets, rivals=_peers(bench, job))

    rows, width = shape = ALIGNED_SHAPES[0]
    for kind in FORMATS:
        yield workspace(bench, f"{rows}x{width}/{kind}/memory", ours(bench, Job(shape, kind)), 0)
        if kind == "tensor":  # A computed tensor scale reads x twice.
            yield case(Job(shape, kind))
            continue
        for each in ALIGNED_SHAPES if kind in ("block128", "row") else [shape]:
            yield case(Job(each, kind), share_of_limit(0.88 if kind == "row" else 0.93))
    for kind in ("block128", "row"):
        yield case(Job(ODD_SHAPE, kind))
    for kind in ("block128", "mxfp8", "given_scale", "row"):
        yield case(Job(DECODING_SHAPE, kind), times_fastest_peer(1.0))

    call, name, saved = Call("swiglu", shape), f"{rows}x{width}/save_input", 2 * rows * width
    yield gpu_time(bench, name, _saving(bench, call), call.traffic + saved, share_of_limit(0.93))
    saving = _saving(bench, call, fresh_x=True)
    yield Case(f"{name}/kept", saving, bench.kept_memory, targets=(at_most(saved / 1e6),), unit="MB")
