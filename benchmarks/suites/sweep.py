"""No slow corners: rows, widths, layouts, dtypes and kinds of call, each beside its own static torch.compile kernel."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F

from .. import peers, reference
from ..activation import Arrays, Call, ours
from ..bench import Bench
from ..harness import Case, Contender, Trial, at_most, share_of_limit, times_fastest_peer
from . import deltanet, draw, fp8

LARGE = 200e6  # From this traffic on, the limit is in reach.
MOST_ROWS = 1 << 20
WIDTHS = (8, 24, 64, 65, 100, 257, 768, 1023, 3420, 4096, 11008, 28671, 65536)
FORWARD, BACKWARD, WITH_BIAS = KINDS = ({}, {"backward": True}, {"backward": True, "bias": True})
FP8_JOBS = {
    "block128": ((1, 4096), (300, 3420), (MOST_ROWS, 128), (65536, 1023), (16384, 3420), (1024, 65536)),
    "row": ((64, 7168), (MOST_ROWS, 64), (16384, 3420), (3000, 17001), (2048, 28672)),
}
TENTH = "a tenth of the rows"

_aten = torch.ops.aten
# f, and g times its slope.
FUNCTIONS = {
    "swiglu": (F.silu, lambda g, a: g * a.sigmoid() * (1 + a * (1 - a.sigmoid()))),
    "geglu": (F.gelu, lambda g, a: _aten.gelu_backward(g, a)),
    "gelu": (F.gelu, lambda g, a: _aten.gelu_backward(g, a)),
    "squared_relu": (lambda a: a.relu().square(), lambda g, a: 2 * g * a.relu()),
}


@dataclass(frozen=True)
class Point(Call):
    view: str | None = None  # How x lies in memory: "sliced" from wider rows, at an odd "offset", or "transposed".

    @property
    def name(self) -> str:
        return "/".join(filter(None, (self.op, super().name, self.view)))

    def arrays(self, bench: Bench, device: str | None = None) -> Arrays:
        arrays = super().arrays(bench, device)
        rows, width = arrays["x"].shape
        buffer = partial(bench.random, "x", dtype=self.dtype, device=device)
        if self.view == "sliced":
            arrays["x"] = buffer((rows, width + 192))[:, 64 : 64 + width]
        elif self.view == "offset":
            arrays["x"] = buffer((rows * width + 1,))[1:].view(rows, width)
        elif self.view == "transposed":
            arrays["x"] = buffer((width, rows)).T
        # Detached, as dynamo would guard on the shared buffer behind a view.
        return {name: array.detach() for name, array in arrays.items()}

    def moving(self, traffic: float) -> "Point":
        """With the rows that move about that many bytes."""
        per_row = replace(self, shape=(1, self.shape[1]), bias=False).traffic
        return replace(self, shape=(min(round(traffic / per_row), MOST_ROWS), self.shape[1]))


def formula(op, interleave, x, up=None, dy=None, bias=None, row_scale=None):
    """Any point in plain PyTorch, with the backward pass written out so that Inductor can fuse all of it."""
    f, pull_back = FUNCTIONS[op]
    wide = torch.promote_types(x.dtype, torch.float32)
    a, u = x.to(wide) if bias is None else x.to(wide) + bias, 1
    packed = op in reference.GATED and up is None
    if up is not None:
        u = up.to(wide)
    elif interleave:
        a, u = (half.flatten(1) for half in a.unflatten(1, (-1, 2, interleave)).unbind(2))
    elif packed:
        a, u = a.chunk(2, 1)
    scale = 1 if row_scale is None else row_scale[:, None]
    if dy is None:
        return {"y": (f(a) * u * scale).to(x.dtype)}

    g = dy.to(wide) * scale
    grads = {"x": pull_back(g * u, a).to(x.dtype)}
    if up is not None:
        grads["up"] = (g * f(a)).to(x.dtype)
    elif packed:
        halves = (grads["x"], (g * f(a)).to(x.dtype))
        runs = [half.unflatten(1, (-1, interleave)) for half in halves] if interleave else halves
        grads["x"] = torch.cat(runs, -1).flatten(1)
    if row_scale is not None:
        grads["row_scale"] = (dy * f(a) * u).sum(1).to(row_scale.dtype)
    if bias is not None:
        grads["bias"] = grads["x"].sum(0, dtype=wide).to(bias.dtype)
    return grads


def _torch_compile(bench: Bench, point: Point) -> Contender:
    def prepare() -> Trial:
        # Tracing every point would be most of a smoke run.
        function = formula if bench.smoke and point.shape[0] > 1 else peers.compiled(formula, bench.smoke)
        arrays = point.arrays(bench)
        return Trial(partial(function, point.op, point.interleave, **arrays), partial(point.check, arrays, peer=True))

    return Contender("torch.compile", prepare, **peers.compiler_warmup(bench, point))


def _swiglu(rows: int, width: int, **fields) -> Point:
    return Point("swiglu", (rows, width), **fields)


def points() -> Iterator[Point]:
    def large(width: int, op: str = "swiglu", **fields) -> Point:
        return Point(op, (1, width), **fields).moving(400e6)

    for width, kind in itertools.product(WIDTHS, KINDS):
        yield large(width, **kind)
    few = (*itertools.product((1, 7, 128, 2048), (64, 3420, 65536)), (32768, 40), (32768, 201))
    for shape, kind in itertools.product(few, KINDS):
        yield _swiglu(*shape, **kind)
    views = [{"view": view} for view in ("sliced", "offset", "transposed")]
    for layout, kind in itertools.product(({"interleave": 1}, {"interleave": 32}, *views), KINDS):
        yield large(3072, **layout, **kind)
    for kind in (FORWARD, BACKWARD):
        yield from (large(width, separate=True, row_scale=False, **kind) for width in (1365, 3420, 14336))
        yield large(3420, interleave=1, **kind)
        yield large(2048, dtype=torch.float64, **kind)
    for dtype, width, kind in itertools.product((torch.float16, torch.float32), (2731, 3420), KINDS):
        yield large(width, dtype=dtype, **kind)
    for width, backward in itertools.product((1000, 4099, 16384), (False, True)):
        yield large(width, "gelu", backward=backward, bias=True, row_scale=False)
        yield large(width, "squared_relu", backward=backward)
    for width in (192, 2731, 3420, 8192):
        yield large(width, "geglu", bias=True)
    # From 4.5 to 7.9 GB, some past 2^31 elements.
    yield from (_swiglu(MOST_ROWS, 1056), _swiglu(MOST_ROWS, 736, **BACKWARD), _swiglu(131072, 3420, **WITH_BIAS))
    yield from (_swiglu(18000, 65536), _swiglu(12000, 65536, **BACKWARD))


def cases(bench: Bench) -> Iterator[Case]:
    def timed(name: str, mine: Contender, rival: Contender, traffic: int, *targets) -> Case:
        measure = partial(bench.device_time, traffic=traffic)
        return Case(name, mine, measure, (rival,), targets, traffic=traffic, rounds=bench.rounds, crew=True)

    def beside_compile(name: str, mine: Contender, rival: Contender, traffic: int, streams: bool = True) -> Case:
        share = [share_of_limit(0.85)] if streams and traffic >= LARGE else []
        return timed(name, mine, rival, traffic, *share, times_fastest_peer(1.05))

    for point in points():
        streams = point.dtype.itemsize <= 4
        yield beside_compile(point.name, ours(bench, point), _torch_compile(bench, point), point.traffic, streams)
    for job in (fp8.Job(shape, kind) for kind, shapes in FP8_JOBS.items() for shape in shapes):
        yield beside_compile(f"fp8/{job.name}", fp8.ours(bench, job), fp8.torch_compile(bench, job), job.traffic)
    for op, (backward, tokens) in itertools.product(deltanet.FORMULAS, ((False, 150), (True, 4201))):
        call = deltanet.Call(op, backward, width=96, tokens=tokens, all_columns=6144)
        mine, rival = deltanet.ours(bench, call), deltanet.torch_compile(bench, call)
        yield beside_compile(f"{call.name}/{tokens}tokens", mine, rival, call.traffic)

    for width, kind in itertools.product((768, 3420, 65536), KINDS):
        small = _swiglu(1, width, **kind).moving(1.05 * LARGE)
        point = replace(small, shape=(10 * small.shape[0], width))
        tenth = replace(ours(bench, small), name=TENTH)
        yield timed(f"scaling/{point.name}", ours(bench, point), tenth, point.traffic, times_fastest_peer(11))
    for shape in ((MOST_ROWS, 64), (MOST_ROWS, 257), (131072, 3420), (16384, 28671), (8192, 65536)):
        point = _swiglu(*shape, **WITH_BIAS)
        name, mine = f"workspace/{point.name}", ours(bench, point)
        yield Case(name, mine, bench.device_memory, targets=(at_most(64),), unit="MB", crew=True)
    yield from draw.cases(bench)
