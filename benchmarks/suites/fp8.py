"""SwiGLU with `row_scale`, straight to FP8; and the forward pass that keeps its input as FP8."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

import cupy_act as ca

from .. import peers, reference
from ..activation import ALIGNED_SHAPES, DECODING_SHAPE, ODD_SHAPE, Arrays, Call
from ..bench import Bench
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
SHARES = dict.fromkeys(FORMATS, 0.93) | {"row": 0.88, "tensor": None}  # A computed tensor scale reads x twice.
# torch.compile takes seconds a case.
COMPILED = {(ALIGNED_SHAPES[0], "block128"), (ALIGNED_SHAPES[3], "block128"), (ALIGNED_SHAPES[0], "row")}
COMPILED |= {(DECODING_SHAPE, "block128"), (DECODING_SHAPE, "row")}


def _of_rows(codes: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return codes.view(torch.uint8)[rows].view(E4M3).float().double()


@dataclass(frozen=True)
class Job:
    shape: tuple[int, int]
    kind: str

    @property
    def call(self) -> Call:
        return Call("swiglu", self.shape)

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

    def quantize(self, op: ca.Op, **arrays: torch.Tensor) -> Arrays:
        given = GIVEN_SCALE if self.kind == "given_scale" else None
        q = op.quantize(**arrays, format=FORMATS[self.kind], quant_scale=given)
        return {"data": q.data, "scale": q.scale} | ({} if q.amax is None else {"amax": q.amax})

    def _scales(self, scale: torch.Tensor, rows: torch.Tensor, blocks: int) -> torch.Tensor:
        if self.is_per_tensor:
            return scale.double().expand(len(rows), 1)
        if self.kind.endswith("swizzled"):
            scale = scale.view(-1, math.ceil(blocks / 4), 32, 4, 4).permute(0, 3, 2, 1, 4).flatten(3).flatten(0, 2)
        scale = scale[rows, :blocks].double()
        return torch.exp2(scale - 127) if self.is_mx else scale

    def check(self, arrays: Arrays, results: Arrays, *, slack: float = 1e-4) -> None:
        """On a sample of rows: each scale follows from its amax, and each value is within half a step of float64."""
        rows = sample_rows(len(arrays["x"]), arrays["x"].device)
        y = reference.results("swiglu", arrays, rows)["y"]
        width, block = y.shape[1], self.block(y.shape[1])
        least = F.pad(y.abs(), (0, -width % block)).unflatten(1, (-1, block)).amax(2).clamp(min=1e-10) / LARGEST
        scale = self._scales(results["scale"], rows, least.shape[1])
        most = least * (math.inf if self.is_per_tensor else 2 if self.is_mx else 1)
        if not ((scale >= least * (1 - slack)) & (scale <= most * (1 + slack))).all():
            raise WrongResultError("a scale does not follow from its amax")
        scale = scale.repeat_interleave(block, 1)[:, :width]
        error = (_of_rows(results["data"], rows) * scale - y).abs()
        if not (error <= (2**-4 + slack) * y.abs() + (1 + slack) * 2**-10 * scale).all():
            raise WrongResultError("data * scale differs from float64 by more than FP8's rounding")


def swiglu_to_fp8(x, row_scale, block):
    a, u = x.float().chunk(2, -1)
    y, width = F.silu(a) * u * row_scale[:, None], a.shape[1]
    y = (F.pad(y, (0, -width % block)) if width % block else y).unflatten(1, (-1, block))
    scale = y.abs().amax(2, keepdim=True).clamp(min=1e-10) / LARGEST
    return {"data": (y / scale).clamp(-LARGEST, LARGEST).to(E4M3).flatten(1)[:, :width], "scale": scale[..., 0]}


def _contender(name: str, bench: Bench, job: Job, run: Callable[..., Arrays], slack: float, **warmup) -> Contender:
    def prepare() -> Trial:
        # Detached, as dynamo would guard on the shared buffer behind a view.
        arrays = {name: array.detach() for name, array in job.call.arrays(bench).items()}
        return Trial(partial(run, **arrays), partial(job.check, arrays, slack=slack))

    return Contender(name, prepare, **{"compile_seconds": 0.3, "compile_key": job} | warmup)


def ours(bench: Bench, job: Job) -> Contender:
    return _contender(OURS, bench, job, partial(job.quantize, ca.swiglu), 1e-4)


def torch_compile(bench: Bench, job: Job) -> Contender:
    def compiled(x: torch.Tensor, row_scale: torch.Tensor) -> Arrays:
        width = x.shape[1] // 2
        return peers.compiled(swiglu_to_fp8, bench.smoke)(x, row_scale, min(job.block(width), width))

    return _contender("torch.compile", bench, job, compiled, 1e-4, **peers.compiler_warmup(bench, job))


def _peers(bench: Bench, job: Job) -> Iterator[Contender]:
    def two_steps(**arrays: torch.Tensor) -> Arrays:
        return job.quantize(ca.identity, x=ca.swiglu(**arrays))

    yield _contender("two steps", bench, job, two_steps, 2**-7)  # y is rounded to bfloat16 between them.
    if (job.shape, job.kind) in COMPILED:
        yield torch_compile(bench, job)


def timed_case(bench: Bench, name: str, mine: Contender, traffic: int, *targets: Target, rivals=()) -> Case:
    measure = partial(bench.device_time, traffic=traffic)
    return Case(name, mine, measure, tuple(rivals), targets, traffic=traffic, rounds=bench.rounds)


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
            if not torch.equal(_of_rows(saved, rows), arrays["x"][rows].to(E4M3).float().double()):
                raise WrongResultError("the saved x is not x rounded to e4m3")

        return Trial(run, check)

    return Contender(OURS, prepare, compile_seconds=0.3, compile_key=(call, "save_input"))


def cases(bench: Bench) -> Iterator[Case]:
    def timed(job: Job, *targets: Target) -> Case:
        return timed_case(bench, job.name, ours(bench, job), job.traffic, *targets, rivals=_peers(bench, job))

    for kind, share in SHARES.items():
        for shape in ALIGNED_SHAPES if share else ALIGNED_SHAPES[:1]:
            yield timed(Job(shape, kind), *([share_of_limit(share)] if share else []))
    for kind in ("block128", "row"):
        yield timed(Job(ODD_SHAPE, kind))
    for kind in ("block128", "mxfp8", "given_scale", "row"):
        yield timed(Job(DECODING_SHAPE, kind), times_fastest_peer(1.0))

    for rows, width in ALIGNED_SHAPES:
        call = Call("swiglu", (rows, width))
        traffic = call.traffic + 2 * rows * width
        yield timed_case(bench, f"{rows}x{width}/save_input", _saving(bench, call), traffic, share_of_limit(0.93))

    rows, width = ALIGNED_SHAPES[0]
    saving, half_of_x = _saving(bench, Call("swiglu", (rows, width)), fresh_x=True), at_most(2 * rows * width / 1e6)
    yield Case(f"{rows}x{width}/save_input/kept", saving, bench.kept_memory, targets=(half_of_x,), unit="MB")
    for job in (Job((rows, width), kind) for kind in FORMATS):
        yield Case(f"{job.name}/memory", ours(bench, job), bench.device_memory, targets=(at_most(0),), unit="MB")
