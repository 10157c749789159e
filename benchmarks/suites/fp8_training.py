"""What a low-precision training step quantises: both directions at once, gradients, weights; and FP4."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F

import cupy_act as ca

from .. import peers, reference
from ..activation import ALIGNED_SHAPES, Arrays, Run, path
from ..bench import Bench
from ..cases import contender, ours, timed, workspace
from ..check import WrongResultError, check_norm
from ..harness import Case, Contender, share_of_limit
from .fp8 import E4M3, LARGEST, in_blocks
from .routing import BF16, EXPERTS, chosen, plain_route

SHAPES = NARROW, WIDE = ALIGNED_SHAPES[0], ALIGNED_SHAPES[3]
TILE, TOP = 128, 8
TENSOR_SCALE = 0.5  # Nothing in the random data saturates under it.
TORCHAO = "torchao.prototype.mx_formats"
# The format, the columns that share a scale, and the bytes of an element with its part of the scale.
FORMATS = {
    "block128": (ca.FP8(scale_layout="column_major"), 128, 1 + 4 / 128),
    "mxfp8": (ca.MXFP8(), 32, 1 + 1 / 32),
    "row": (ca.FP8(block="row"), None, 1),
    "128x128": (ca.FP8(block=(128, 128)), 128, 1),
    "mxfp4": (ca.MXFP4(), 32, 1 / 2 + 1 / 32),
    "nvfp4": (ca.NVFP4(), 16, 1 / 2 + 1 / 16),
}


@dataclass(frozen=True)
class Job:
    op: str
    shape: tuple[int, int]  # Of y.
    kind: str
    both: bool = False
    backward: bool = False
    bias: bool = False

    @property
    def name(self) -> str:
        parts = "x".join(map(str, self.shape)), self.op, "bwd" if self.backward else "fwd", self.bias and "bias"
        return path(*parts, self.kind, self.both and "both")

    @property
    def options(self) -> dict[str, int]:
        return {"interleave": 1} if self.op == "swiglu_oai" else {}

    def shapes(self, rows: int, width: int) -> dict[str, tuple[int, ...]]:
        """Of the float inputs, in the order of the op's arguments."""
        gated = self.op in reference.GATED
        wanted = (
            (self.backward, "dy", (rows, width)),
            (True, "x", (rows // TOP if self.op == "permute" else rows, 2 * width if gated else width)),
            (self.bias, "bias", (2 * width,)),
            (gated, "row_scale", (rows,)),
            (self.op == "rms_norm", "weight", (width,)),
        )
        return {name: shape for present, name, shape in wanted if present}

    @property
    def traffic(self) -> int:
        sizes = {name: math.prod(shape) for name, shape in self.shapes(*self.shape).items()}
        stored = (sizes["x"] if self.backward else math.prod(self.shape)) * FORMATS[self.kind][2] * (1 + self.both)
        return round(2 * sum(sizes.values()) + stored)

    def arrays(self, bench: Bench) -> Arrays:
        rows, width = (TILE, TILE) if bench.smoke else self.shape  # The peers take whole blocks only.
        arrays = {
            name: bench.random(name, shape, torch.float32 if name == "row_scale" else BF16)
            for name, shape in self.shapes(rows, width).items()
        }
        if self.op == "permute":
            routing = plain_route(chosen(bench, rows // TOP, TOP, EXPERTS)[0])
            arrays["routing"] = ca.Routing(None, routing["rows"].int(), routing["choices"].int())
        return arrays

    def bind(self, arrays: Arrays, fused: bool = True) -> Run:
        return partial(self._run, arrays, fused)

    def _run(self, arrays: Arrays, fused: bool) -> Arrays:
        op, format, given = getattr(ca, self.op), FORMATS[self.kind][0], {**arrays, **self.options}
        formats = {"format": format} | ({"transposed": format} if self.both else {})
        formats |= {"quant_scale": TENSOR_SCALE} if self.kind == "nvfp4" else {}
        leading = [given.pop(name) for name in ("dy", "x", "routing") if name in given]
        if self.backward:
            grads = op.backward(*leading, **given, **(formats if fused else {}))
            q = grads.x if fused else ca.identity.quantize(grads.x, **formats)
            results = {name: getattr(grads, name) for name in ("row_scale", "bias") if name in arrays}
        elif fused:
            q, results = op.quantize(*leading, **given, **formats), {}
        else:
            q, results = ca.identity.quantize(op(*leading, **given), **formats), {}
        results |= {"data": q.data, "scale": q.scale}
        return results | ({"t_data": q.transposed.data, "t_scale": q.transposed.scale} if self.both else {})

    def exact(self, arrays: Arrays, rows: slice) -> Arrays:
        if self.op == "permute":
            return {"y": arrays["x"][arrays["routing"].choices[rows] // TOP].double()}
        if self.op == "rms_norm":
            weight = arrays["weight"].double()
            return {"y": F.rms_norm(arrays["x"][rows].double(), weight.shape, weight, 1e-6)}
        return reference.results(self.op, arrays, rows, **self.options)

    def check(self, arrays: Arrays, results: Arrays, peer: bool = False) -> None:
        """On the last tile of rows, which holds whole blocks of either direction."""
        rows, format = slice(-TILE, None), FORMATS[self.kind][0]
        exact = self.exact(arrays, rows)
        y = exact["x" if self.backward else "y"]
        given = {"tensor_scale": y.new_tensor(TENSOR_SCALE).float()} if self.kind == "nvfp4" else {}

        def values(prefix: str) -> torch.Tensor:
            return ca.Quantized(
                results[f"{prefix}data"], results[f"{prefix}scale"], format=format, **given
            ).dequantize()

        self._check_values("data", values("")[rows], y)
        if self.both:
            self._check_values("the transposed data", values("t_")[:, rows], y.t())
        if self.backward:
            check_norm("drow_scale", results["row_scale"][rows], exact["row_scale"], BF16)
        if self.backward and self.bias:
            check_norm("dbias", results["bias"], reference.bias_gradient(self.op, arrays, **self.options), BF16)

    def _check_values(self, name: str, got: torch.Tensor, y: torch.Tensor) -> None:
        """Half a step, which is relative but for the smallest codes. y may have passed through bfloat16."""
        if self.kind.endswith("fp4"):
            block = FORMATS[self.kind][1]
            amax = y.abs().unflatten(1, (-1, block)).amax(2).repeat_interleave(block, 1)
            allowed = (1 / 5 + 2**-7) * y.abs() + amax / 12 + TENSOR_SCALE * 2**-8 * (self.kind == "nvfp4")
        else:
            allowed = (2**-4 + 2**-7) * y.abs() + 2**-8 * y.abs().max() / LARGEST
        if not ((got - y).abs() <= allowed).all():
            raise WrongResultError(f"{name} differs from float64 by more than the format's rounding")


def _plain_blocks(y):
    results = in_blocks(y.float(), TILE)
    return results["scale"], results["data"]


def _quantizer(kind: str, device: str) -> Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]:
    """From y to its scales and its data."""
    if kind == "block128":
        return _plain_blocks
    if kind == "nvfp4":
        given = torch.tensor(TENSOR_SCALE, device=device)
        return partial(peers.load(f"{TORCHAO}.nvfp4_tensor").nvfp4_quantize, per_tensor_scale=given)
    mx, dtype = peers.load(f"{TORCHAO}.mx_tensor"), E4M3 if kind == "mxfp8" else torch.float4_e2m1fn_x2
    return partial(mx.to_mx, elem_dtype=dtype, block_size=32, scaling_mode=mx.ScaleCalculationMode.RCEIL)


def _plain_step(quantizer, both, x, dy=None, row_scale=None):
    if dy is not None:
        results = peers.swiglu_backward(dy, x, row_scale)
    else:
        results = {"x": x if row_scale is None else peers.swiglu_forward(x, row_scale)["y"]}
    y = results.pop("x")
    results["scale"], results["data"] = quantizer(y)
    if both:
        results["t_scale"], results["t_data"] = quantizer(y.t().contiguous())
    return results


def _compiled(bench: Bench, job: Job) -> Contender:
    """Both are under torch.compile: plain PyTorch for blocks of 128, and torchao's quantisers for the others."""

    def bind(arrays: Arrays) -> Run:
        step = peers.compiled(_plain_step, bench.smoke)
        return partial(step, _quantizer(job.kind, bench.device), job.both, **arrays)

    name = "torch.compile" if job.kind == "block128" else "torchao"
    return contender(name, bench, job, bind, **peers.compiler_warmup(bench, job))


def cases(bench: Bench) -> Iterator[Case]:
    def case(job: Job, share: float | None = None, compiled: bool = False) -> Case:
        two_steps = contender("two steps", bench, job, partial(job.bind, fused=False), compile_seconds=0.6)
        rivals = [two_steps] if job.op != "identity" and job.shape != WIDE else []
        rivals += [_compiled(bench, job)] if compiled and job.shape == NARROW else []  # It takes seconds a case.
        return timed(bench, job, *([share_of_limit(share)] if share else []), rivals=rivals)

    for shape in SHAPES:
        for kind in ("block128", "mxfp8"):
            job = Job("swiglu", shape, kind, both=True)
            yield case(job, 0.92, compiled=True)
            yield case(replace(job, backward=True), 0.90, compiled=True)
            yield case(replace(job, op="identity"), 0.90, compiled=True)
            yield case(replace(job, backward=True, both=False), 0.95, compiled=kind == "block128")
        for kind in ("mxfp4", "nvfp4"):
            yield case(Job("swiglu", shape, kind), 0.88, compiled=True)

    for backward in (False, True):
        yield case(Job("swiglu", WIDE, "row", both=True, backward=backward))
        yield case(Job("swiglu_oai", ALIGNED_SHAPES[2], "mxfp8", both=True, backward=backward, bias=True))
    yield case(Job("identity", (14336, 4096), "128x128", both=True))
    for both in (False, True):
        yield case(Job("swiglu", NARROW, "block128", both, backward=True, bias=True))
    yield case(Job("permute", (131072, 2048), "block128"))
    yield case(Job("rms_norm", (16384, 4096), "block128"))

    # A 16-bit y would take 134 MB, and dx twice that. Backward may keep partial sums.
    for backward in (False, True):
        job = Job("swiglu", NARROW, "block128", True, backward)
        yield workspace(bench, f"{job.name}/memory", ours(bench, job), 8 if backward else 0)
