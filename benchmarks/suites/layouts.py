"""What serving meets: mostly empty expert buffers, any order of axes, short odd rows and small calls."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

import cupy_act as ca

from .. import peers, reference
from ..activation import Arrays, Call, ours
from ..bench import Bench
from ..check import WrongResultError, check_elements, check_norm, sample_rows
from ..harness import OURS, Case, Contender, Target, Trial, at_most, share_of_limit, times_fastest_peer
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

Prepare = Callable[[], Trial]


def near(microseconds: float) -> Target:
    return at_most(round(max(1.05 * microseconds, microseconds + 0.2), 2))


def _case(bench: Bench, name: str, mine: Prepare | Contender, traffic: int, *targets: Target, rivals=()) -> Case:
    mine = mine if isinstance(mine, Contender) else Contender(OURS, mine, compile_seconds=0.4, compile_key=name)
    measure = partial(bench.device_time, traffic=traffic)
    return Case(name, mine, measure, tuple(rivals), targets, traffic=traffic or None, rounds=bench.rounds)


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
    def timed(buffer: Buffer, *targets: Target) -> Case:
        mine = Contender(OURS, partial(buffer.prepare, bench), compile_seconds=0.4, compile_key=buffer.kind)
        return _case(bench, f"slabs/{buffer.capacity}/{buffer.live}/{buffer.kind}", mine, buffer.traffic, *targets)

    for (capacity, live), peer in SERVING_PEERS.items():
        yield timed(Buffer("fp8", capacity, live), at_most(peer) if live == "skewed" else near(peer))
    yield timed(Buffer("fp8/row", 512, "2%", width=14336))
    yield timed(Buffer("fp8/row", 512, "100%", width=14336), STREAMS)
    for kind in ("fwd", "bwd", "bwd/bias", "bwd/expert_bias"):
        yield timed(Buffer(kind, 4096, "2%"))
        yield from (timed(Buffer(kind, 4096, live), STREAMS) for live in ("skewed", "100%"))


def _tiny_slabs(bench: Bench) -> Case:
    call = Call("swiglu", (16384, 2048), backward=True, row_scale=False, bias=True)

    def prepare(keyword: str) -> Trial:
        arrays = call.arrays(bench)
        ones = torch.ones(len(arrays["x"]), dtype=torch.int32, device=bench.device)

        def run() -> Arrays:
            dy, x = arrays["dy"][:, None], arrays["x"][:, None]
            grads = ca.swiglu.backward(dy, x, bias=arrays["bias"], **{keyword: ones})
            return {"x": grads.x[:, 0], "bias": grads.bias}

        return Trial(run, partial(call.check, arrays))

    counted, masked = partial(prepare, "row_counts"), Contender("row_mask", partial(prepare, "row_mask"))
    return _case(bench, "slabs/16384x1/bwd/bias", counted, call.traffic, times_fastest_peer(1.05), rivals=[masked])


def _stored(bench: Bench, role: str, shape: tuple[int, ...], order: tuple[int, ...]) -> torch.Tensor:
    """With the axes in that order in memory."""
    dense = bench.random(role, tuple(min(shape[axis], 6) if bench.smoke else shape[axis] for axis in order), BF16)
    return dense.permute([order.index(axis) for axis in range(len(order))]).detach()


def _silu_gradient(**keywords: object) -> torch.Tensor:
    return ca.silu.backward(**keywords).x


def _silu(bench: Bench, name: str, shape, stored, order: str, backward: bool, *targets: Target, bias=False) -> Case:
    def prepare(is_ours: bool) -> Trial:
        arrays = {role: _stored(bench, role, shape, stored) for role in ("dy", "x")[not backward :]}
        x, more = arrays["x"], {"bias": bench.random("bias", arrays["x"].shape[-1:], BF16)} if bias else {}
        if not is_ours:
            run = partial(torch.ops.aten.silu_backward if backward else F.silu, *arrays.values())
        elif backward:
            run = partial(_silu_gradient, **arrays, **more, order=order)
        else:
            run = partial(ca.silu, x, **more, order=order)

        def check(got: torch.Tensor) -> None:
            if not (got.stride() == x.stride() if order == "K" else got.is_contiguous()):
                raise WrongResultError(f"the result has strides {got.stride()}")
            ends = {role: array[[0, -1]].reshape(-1, x.shape[-1]) for role, array in arrays.items()}
            expected = reference.results("silu", ends | more, slice(None))["x" if backward else "y"]
            compare = check_elements if is_ours else partial(check_norm, dtype=BF16)
            compare("the result", got[[0, -1]].reshape(expected.shape), expected)

        return Trial(run, check)

    rivals = [Contender("eager", partial(prepare, False))] if order == "K" and not bias else []
    name = f"silu/{name}/{order}/{'bwd' if backward else 'fwd'}{'/bias' * bias}"
    return _case(bench, name, partial(prepare, True), (4 + 2 * backward) * math.prod(shape), *targets, rivals=rivals)


def _blocks_of(x: torch.Tensor) -> Arrays:
    y = x.float().unflatten(1, (-1, 128))
    scale = y.abs().amax(2, keepdim=True).clamp(min=1e-10) / fp8.LARGEST
    return {"data": (y / scale).to(fp8.E4M3).flatten(1).contiguous(), "scale": scale[..., 0].contiguous()}


def _transposed_weight(bench: Bench) -> Case:
    rows, width = 8192, 28672

    def prepare(function: Callable[[], Callable[[torch.Tensor], Arrays]]) -> Trial:
        x = bench.random("x", (256, 6) if bench.smoke else (width, rows), BF16).T.detach()

        def check(results: Arrays) -> None:
            some = sample_rows(len(x), x.device)
            y, scale = x[some].double().unflatten(1, (-1, 128)), results["scale"][some].double()[..., None]
            codes = results["data"].view(torch.uint8)[some].view(fp8.E4M3).float().view(y.shape)
            is_close = (codes * scale - y).abs() <= 1.001 * (2**-4 * y.abs() + 2**-10 * scale)
            if not (is_close.all() and torch.allclose(scale * fp8.LARGEST, y.abs().amax(2, keepdim=True), rtol=1e-4)):
                raise WrongResultError("data and scale do not stand for x")

        return Trial(partial(function(), x), check)

    def quantize(x: torch.Tensor) -> Arrays:
        return vars(ca.identity.quantize(x, format=ca.FP8()))

    name, compiled = f"identity/{rows}x{width}/fp8/transposed", partial(peers.compiled, _blocks_of, bench.smoke)
    rival = Contender("torch.compile", partial(prepare, compiled), **peers.compiler_warmup(bench, name))
    traffic = rows * (3 * width + width // 32)
    return _case(bench, name, partial(prepare, lambda: quantize), traffic, at_most(400), STREAMS, rivals=[rival])


def cases(bench: Bench) -> Iterator[Case]:
    yield from _buffers(bench)
    yield _tiny_slabs(bench)

    for backward in (False, True):
        yield _silu(bench, "channels_last", IMAGES, CHANNELS_LAST, "K", backward, times_fastest_peer(1.05), STREAMS)
        yield _silu(bench, "channels_last", IMAGES, CHANNELS_LAST, "K", backward, STREAMS, bias=True)
        yield _silu(bench, "channels_last", IMAGES, CHANNELS_LAST, "C", backward, STREAMS)
    yield _silu(bench, "three_channels", (512, 3, 224, 224), CHANNELS_LAST, "C", False, STREAMS)
    for stored in ((0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0)):
        yield _silu(bench, f"stored{''.join(map(str, stored))}", (200, 520, 1000), stored, "C", False, STREAMS)
    yield _transposed_weight(bench)

    points = []
    for rows in (21697, 16384):  # each column starts off a vector, or on one
        points += [sweep.Point("swiglu", (rows, 3072), view="transposed", **kind) for kind in sweep.KINDS]
    for width in (17, 33, 65):
        points += [sweep.Point("swiglu", (40_000_000 // width, width), **kind) for kind in sweep.KINDS]
    for point in points:
        yield _case(bench, point.name, ours(bench, point), point.traffic, STREAMS)
    job = fp8.Job((3000, 17001), "row")
    yield _case(bench, f"fp8/{job.name}", fp8.ours(bench, job), job.traffic, STREAMS)
    for shape, peer in SMALL_PEERS.items():
        call = Call("swiglu", shape, row_scale=False)
        yield _case(bench, f"swiglu/{call.name}", ours(bench, call), call.traffic, near(peer))
