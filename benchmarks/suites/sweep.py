"""No slow corners: rows, widths, layouts, dtypes and kinds of call, each beside its own static torch.compile kernel."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

from .. import reference
from ..activation import Call
from ..bench import Bench
from ..cases import Job, contender, timed, torch_compile
from ..harness import Case, Contender, share_of_limit, times_fastest_peer
from . import deltanet, draw, fp8

LARGE = 200e6  # From this traffic on, the limit is in reach.
MOST_ROWS = 1 << 20
WIDTHS = (8, 65, 100, 257, 1023, 3420, 28671, 65536)
SMALL_SHAPES = ((1, 64), (1, 65536), (7, 3420), (128, 65536), (2048, 3420), (32768, 40), (32768, 201))
FORWARD, BACKWARD, WITH_BIAS = KINDS = ({}, {"backward": True}, {"backward": True, "bias": True})
FP8_JOBS = {
    "block128": ((300, 3420), (MOST_ROWS, 128), (65536, 1023), (1024, 65536)),
    "row": ((64, 7168), (MOST_ROWS, 64), (3000, 17001)),
}

_aten = torch.ops.aten
# f, and g times its slope.
FUNCTIONS = {
    "swiglu": (F.silu, lambda g, a: g * a.sigmoid() * (1 + a * (1 - a.sigmoid()))),
    "geglu": (F.gelu, lambda g, a: _aten.gelu_backward(g, a)),
    "gelu": (F.gelu, lambda g, a: _aten.gelu_backward(g, a)),
    "squared_relu": (lambda a: a.relu().square(), lambda g, a: 2 * g * a.relu()),
}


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


def _large(width: int, op: str = "swiglu", **fields) -> Call:
    """With the rows that move about 400 MB."""
    row = Call(op, (1, width), **fields)
    return replace(row, shape=(min(round(400e6 / replace(row, bias=False).traffic), MOST_ROWS), width))


def points() -> Iterator[Call]:
    for kind in KINDS:
        yield from (_large(width, **kind) for width in WIDTHS)
        yield from (Call("swiglu", shape, **kind) for shape in SMALL_SHAPES)
        yield from (_large(3072, view=view, **kind) for view in ("sliced", "offset", "transposed"))
        yield _large(3072, interleave=1, **kind)
        yield from (_large(2731, dtype=torch.float16, **kind), _large(3420, dtype=torch.float32, **kind))
    for kind in (FORWARD, BACKWARD):
        yield _large(1365, separate=True, row_scale=False, **kind)
        yield _large(2048, dtype=torch.float64, **kind)
        yield _large(4099, "gelu", bias=True, row_scale=False, **kind)
        yield _large(1000, "squared_relu", **kind)
    yield _large(2731, "geglu", bias=True)
    # From 4.5 to 7.9 GB, some past 2^31 elements.
    for shape, kind in (((MOST_ROWS, 1056), FORWARD), ((12000, 65536), BACKWARD), ((131072, 3420), WITH_BIAS)):
        yield Call("swiglu", shape, **kind)


def cases(bench: Bench) -> Iterator[Case]:
    def case(job: Job, rival: Contender, name: str, streams: bool = True) -> Case:
        share = [share_of_limit(0.85)] if streams and job.traffic >= LARGE else []
        return replace(timed(bench, job, *share, times_fastest_peer(1.05), rivals=[rival], name=name), crew=True)

    for call in points():
        rival = torch_compile(bench, call, formula, call.op, call.interleave)
        if bench.smoke and call.shape[0] > 1:  # Tracing every point would be most of a smoke run.
            plain = partial(formula, call.op, call.interleave)
            rival = contender(rival.name, bench, call, lambda arrays, plain=plain: partial(plain, **arrays))
        yield case(call, rival, f"{call.op}/{{}}", streams=call.dtype.itemsize <= 4)
    for job in (fp8.Job(shape, kind) for kind, shapes in FP8_JOBS.items() for shape in shapes):
        yield case(job, fp8.compiled_peer(bench, job), "fp8/{}")
    for op, (backward, tokens) in itertools.product(deltanet.FORMULAS, ((False, 150), (True, 4201))):
        job = deltanet.Call(op, backward, width=96, tokens=tokens, all_columns=6144)
        yield case(job, deltanet.compiled_peer(bench, job), f"{{}}/{tokens}tokens")
    yield from draw.cases(bench)
