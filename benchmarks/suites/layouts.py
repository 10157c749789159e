"""What serving meets: mostly empty expert buffers, any order of axes, short odd rows and small calls."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F

import cupy_act as ca

from .. import reference
from ..activation import Arrays, Call, Run, bind_op
from ..bench import Bench
from ..cases import contender, gpu_time, timed, torch_compile
from ..check import WrongResultError, check_norm, compare, sample_rows
from ..harness import OURS, Case, Contender, Target, Trial, at_most, near, share_of_limit, times_fastest_peer
from . import fp8, sweep

BF16 = torch.bfloat16
SLABS, SLAB_WIDTH = 32, 4096
STREAMS = share_of_limit(0.85)
# The better of vLLM 0.35 and SGLang 1.0.1 on an H100, in microseconds. They are not timed here.
SERVING_PEERS = {
    (1024, "2%"): 4.4,
    (1024, "25%"): 33.0,
    (1024, "skewed"): 17.4,
    (4096, "0%"): 2.0,
    (4096, "2%"): 7.4,
    (4096, "25%"): 111,
    (4096, "skewed"): 56.0,
    (4096, "100%"): 433,
}
SMALL_PEERS = {(1024, 768): 1.57, (1024, 2048): 2.33, (128, 14336): 2.12}
IMAGES, CHANNELS_LAST = (64, 256, 56, 56), (0, 2, 3, 1)


@dataclass(frozen=True)
class Buffer:
    """SwiGLU on expert slabs with `padding="keep"`."""

    kind: str  # "fp8", "fp8/row", "fwd" or "bwd", which may have a "/bias" that is shared or an "/expert_bias"
    capacity: int
    live: str
    width: int = SLAB_WIDTH // 2

    def counts(self, capacity: int) -> list[int]:
        if self.live == "skewed":
            return [int(capacity / rank**1.2) for rank in range(1, SLABS + 1)]
        return [capacity * int(self.live[:-1]) // 100] * SLABS

    @property
    def traffic(self) -> int:
        per_column = {"fp8": 5 + 4 / 128, "fwd": 6, "bwd": 10}[self.kind[:3]]
        return round(sum(self.counts(self.capacity)) * self.width * per_column)

    def prepare(self, bench: Bench) -> Trial:
        capacity, width = (50, 128) if bench.smoke else (self.capacity, self.width)
        counts = torch.tensor(self.counts(capacity), dtype=torch.int32, device=bench.device)
        x, keywords = bench.random("x", (SLABS, capacity, 2 * width), BF16), {"row_counts": counts, "padding": "keep"}
        arrays, y_shape = {"x": x}, (SLABS, capacity, width)
        block, blocks = ("row", 1) if self.kind == "fp8/row" else (128, width // 128)
        if self.kind.startswith("fp8"):
            data, scale = x.new_zeros(y_shape, dtype=torch.uint8), x.new_zeros((*y_shape[:2], blocks)).float()
            buffers = {"data": data, "scale": scale}
            run = partial(ca.swiglu.quantize, x, format=ca.FP8(block=block), out=ca.Quantized(data, scale), **keywords)
        elif self.kind == "fwd":
            buffers = {"y": x.new_zeros(y_shape)}
            run = partial(ca.swiglu, x, out=buffers["y"], **keywords)
        else:
            arrays["dy"], buffers = bench.random("dy", y_shape, BF16), {"x": torch.zeros_like(x)}
            if self.kind.endswith("bias"):
                keywords["bias"] = x.new_zeros((SLABS, 2 * width) if "expert" in self.kind else 2 * width)
            run = partial(ca.swiglu.backward, **arrays, out=ca.Grads(**buffers), **keywords)

        def check(results: object) -> None:
            is_live = torch.arange(capacity, device=bench.device) < counts[:, None]
            if any(buffer.any(-1)[~is_live].any() for buffer in buffers.values()):
                raise WrongResultError("a padding row was written")
            if not is_live.any():
                return
            live = is_live.flatten().nonzero()[:, 0]
            rows = live[sample_rows(len(live), live.device)]
            given, got = ({name: a.flatten(0, 1)[rows] for name, a in some.items()} for some in (arrays, buffers))
            if self.kind.startswith("fp8"):
                fp8.Job((len(rows), width), "row" if block == "row" else "block128").check(given, got)
            else:
                Call("swiglu", (len(rows), width)).check(given, got)
            if isinstance(results, ca.Grads) and results.bias is not None:
                sums = buffers["x"].sum(1, dtype=torch.float32).double()
                check_norm("dbias", results.bias, sums if results.bias.ndim == 2 else sums.sum(0), BF16)

        return Trial(run, check)


def _buffers(bench: Bench) -> Iterator[Case]:
    def case(buffer: Buffer, *targets: Target) -> Case:
        mine = Contender(OURS, partial(buffer.prepare, bench), compile_seconds=0.4, compile_key=buffer.kind)
        return gpu_time(bench, f"slabs/{buffer.capacity}/{buffer.live}/{buffer.kind}", mine, buffer.traffic, *targets)

    for (capacity, live), peer in SERVING_PEERS.items():
        yield case(Buffer("fp8", capacity, live), at_most(peer) if live == "skewed" else near(peer))
    yield case(Buffer("fp8/row", 512, "2%", width=14336))
    yield case(Buffer("fp8/row", 512, "100%", width=14336), STREAMS)
    for kind in ("fwd", "bwd", "bwd/bias", "bwd/expert_bias"):
        yield case(Buffer(kind, 4096, "2%"))
        yield from (case(Buffer(kind, 4096, live), STREAMS) for live in ("skewed", "100%"))


def _tiny_slabs(bench: Bench) -> Case:
    call = Call("swiglu", (16384, 2048), backward=True, row_scale=False, bias=True)

    def bind(keyword: str, arrays: Arrays) -> Run:
        ones = torch.ones(len(arrays["x"]), dtype=torch.int32, device=bench.device)

        def run() -> Arrays:
            dy, x = arrays["dy"][:, None], arrays["x"][:, None]
            grads = ca.swiglu.backward(dy, x, bias=arrays["bias"], **{keyword: ones})
            return {"x": grads.x[:, 0], "bias": grads.bias}

        return run

    counted, masked = (contender(OURS, bench, call, partial(bind, keyword)) for keyword in ("row_counts", "row_mask"))
    rivals = [replace(masked, name="row_mask")]
    return gpu_time(bench, "slabs/16384x1/bwd/bias", counted, call.traffic, times_fastest_peer(1.05), rivals=rivals)


@dataclass(frozen=True)
class Silu:
    label: str
    shape: tuple[int, ...]
    stored: tuple[int, ...]  # The order of the axes in memory.
    order: str = "C"
    backward: bool = False
    bias: bool = False

    @property
    def name(self) -> str:
        return f"silu/{self.label}/{self.order}/{'bwd' if self.backward else 'fwd'}{'/bias' * self.bias}"

    @property
    def traffic(self) -> int:
        return (4 + 2 * self.backward) * math.prod(self.shape)

    def arrays(self, bench: Bench) -> Arrays:
        dense = tuple(min(self.shape[axis], 6) if bench.smoke else self.shape[axis] for axis in self.stored)
        axes = [self.stored.index(axis) for axis in range(len(dense))]
        arrays = {role: bench.random(role, dense, BF16).permute(axes) for role in ("dy", "x")[not self.backward :]}
        return arrays | ({"bias": bench.random("bias", arrays["x"].shape[-1:], BF16)} if self.bias else {})

    def bind(self, arrays: Arrays) -> Run:
        return bind_op(ca.silu, arrays, order=self.order)

    def check(self, arrays: Arrays, results: Arrays, peer: bool = False) -> None:
        x, name = arrays["x"], "x" if self.backward else "y"
        got = results[name]
        if not (got.stride() == x.stride() if self.order == "K" else got.is_contiguous()):
            raise WrongResultError(f"the result has strides {got.stride()}")
        ends = {role: array[[0, -1]].reshape(-1, x.shape[-1]) for role, array in arrays.items() if role != "bias"}
        expected = reference.results("silu", arrays | ends, slice(None))[name]
        compare(name, got[[0, -1]].reshape(expected.shape), expected, peer)


def _eager_silu(arrays: Arrays) -> Run:
    if "dy" in arrays:
        return lambda: {"x": torch.ops.aten.silu_backward(arrays["dy"], arrays["x"])}
    return lambda: {"y": F.silu(arrays["x"])}


class TransposedWeight(fp8.Job):
    """Quantised as it is, with no activation."""

    @property
    def traffic(self) -> int:
        return math.prod(self.shape) * (3 * 32 + 1) // 32

    def arrays(self, bench: Bench) -> Arrays:
        return Call("identity", self.shape, row_scale=False, view="transposed").arrays(bench)

    def bind(self, arrays: Arrays) -> Run:
        return partial(self.quantize, ca.identity, **arrays)

    def check(self, arrays: Arrays, results: Arrays, peer: bool = False) -> None:
        super().check(arrays, results, op="identity")


def _row_major_blocks(x: torch.Tensor) -> Arrays:
    return {name: array.contiguous() for name, array in fp8.in_blocks(x.float(), 128).items()}


def cases(bench: Bench) -> Iterator[Case]:
    yield from _buffers(bench)
    yield _tiny_slabs(bench)

    for backward in (False, True):
        job = Silu("channels_last", IMAGES, CHANNELS_LAST, "K", backward)
        yield timed(bench, job, times_fastest_peer(1.05), STREAMS, rivals=[contender("eager", bench, job, _eager_silu)])
        yield from (timed(bench, other, STREAMS) for other in (replace(job, bias=True), replace(job, order="C")))
    yield timed(bench, Silu("three_channels", (512, 3, 224, 224), CHANNELS_LAST), STREAMS)
    for stored in ((0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0)):
        yield timed(bench, Silu(f"stored{''.join(map(str, stored))}", (200, 520, 1000), stored), STREAMS)
    weight = TransposedWeight((8192, 28672), "block128")
    rivals = [torch_compile(bench, weight, _row_major_blocks)]
    yield timed(bench, weight, at_most(400), STREAMS, rivals=rivals, name="identity/8192x28672/fp8/transposed")

    for kind in sweep.KINDS:
        # Each column starts off a vector, or on one.
        calls = [Call("swiglu", (rows, 3072), view="transposed", **kind) for rows in (21697, 16384)]
        calls += [Call("swiglu", (40_000_000 // width, width), **kind) for width in (17, 33, 65)]
        yield from (timed(bench, call, STREAMS, name="swiglu/{}") for call in calls)
    yield timed(bench, fp8.Job((3000, 17001), "row"), STREAMS, name="fp8/{}")
    for shape, peer in SMALL_PEERS.items():
        yield timed(bench, Call("swiglu", shape, row_scale=False), near(peer), name="swiglu/{}")
