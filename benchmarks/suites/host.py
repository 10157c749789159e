"""Host time of a small call. The contenders are lean closures: a microsecond counts here."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

import cupy_act as ca

from .. import peers
from ..activation import Arrays, Call
from ..autograd import ours_step, peer_step
from ..bench import Bench
from ..harness import OURS, Case, Contender, Trial, times_fastest_peer
from . import host_routes

PLAIN = Call("swiglu", (16, 1024), row_scale=False)
LOADED = replace(PLAIN, row_scale=True, bias=True, limit=3.3)
# Narrow, so that the GPU keeps up with the host at every row count from here on.
FIRST_ROWS, NARROW = 2049, 64

Function = Callable[..., torch.Tensor]


def _expression(x: torch.Tensor) -> torch.Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def _loaded(x: torch.Tensor, bias: torch.Tensor, row_scale: torch.Tensor) -> torch.Tensor:
    return ca.swiglu(x, bias=bias, row_scale=row_scale, limit=LOADED.limit)


def _liger_forward() -> Function:
    return peers.load(peers.LIGER).LigerSiLUMulFunction.apply


def _same_rows(name: str, bench: Bench, call: Call, load: Callable[[], Function]) -> Contender:
    def prepare() -> Trial:
        arrays = call.arrays(bench)
        return Trial(partial(load(), *arrays.values()), lambda y: call.check(arrays, {"y": y}, peer=name != OURS))

    return Contender(name, prepare)


def _new_rows(name: str, bench: Bench, call: Call, load: Callable[[], Function], calls: int) -> Contender:
    """Every call has a row count that none before it had, as an expert's input does."""

    def prepare() -> Trial:
        counts = range(FIRST_ROWS, FIRST_ROWS + calls + 1)
        whole = {
            "x": bench.random("x", (counts[-1], 2 * NARROW), call.dtype),
            "bias": bench.random("bias", (2 * NARROW,), call.dtype),
            "row_scale": bench.random("row_scale", (counts[-1],), torch.float32),
        }

        def cut(rows: int) -> Arrays:
            return {key: whole[key] if key == "bias" else whole[key][:rows] for key in names}

        names, function = list(call.arrays(bench)), load()
        arguments = iter([tuple(cut(rows).values()) for rows in counts])
        return Trial(lambda: function(*next(arguments)), lambda y: call.check(cut(len(y)), {"y": y}, peer=name != OURS))

    return Contender(name, prepare)


def _liger_step(bench: Bench, call: Call) -> Contender:
    """Its backward writes over the inputs, so it gets copies, and only its first call can be checked."""

    def load() -> Function:
        apply, copies = _liger_forward(), {}

        def forward(x: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
            if not copies:
                x.data, up.data = copies["x"], copies["up"] = x.detach().clone(), up.detach().clone()
            return apply(x, up)

        return forward

    return peer_step("liger", bench, call, load, compile_seconds=1.0, compile_key="step")


def cases(bench: Bench) -> Iterator[Case]:
    rounds, calls = (2, 2) if bench.smoke else (10, 200)

    def case(name: str, ours: Contender, rivals: tuple[Contender, ...], ratio: float, calls: int = calls) -> Case:
        measure = partial(bench.host_time, calls=calls)
        return Case(name, ours, measure, rivals, (times_fastest_peer(ratio),), rounds=rounds)

    separate = replace(PLAIN, separate=True)
    silu = _same_rows("F.silu", bench, replace(PLAIN, op="silu"), lambda: F.silu)
    # The bar is always the bare expression, though cupy_act's call may do more.
    eager = _same_rows("eager", bench, PLAIN, lambda: _expression)
    liger = _same_rows("liger", bench, separate, _liger_forward)
    yield case("forward", _same_rows(OURS, bench, PLAIN, lambda: ca.swiglu), (silu, eager, liger), 1.75)
    yield case("forward/bias_scale_limit", _same_rows(OURS, bench, LOADED, lambda: _loaded), (eager,), 1)

    new_rows = partial(_new_rows, calls=rounds * calls)
    eager = new_rows("eager", bench, PLAIN, lambda: _expression)
    yield case("forward/new_rows", new_rows(OURS, bench, PLAIN, lambda: ca.swiglu), (eager,), 1)
    yield case("forward/new_rows/bias_scale_limit", new_rows(OURS, bench, LOADED, lambda: _loaded), (eager,), 1)

    compiled = partial(peers.compiled, _expression, bench.smoke)
    rivals = (
        peer_step("eager", bench, PLAIN, lambda: _expression),
        _liger_step(bench, separate),
        peer_step("torch.compile", bench, PLAIN, compiled, **peers.compiler_warmup(bench, "step")),
    )
    yield case("autograd", ours_step(OURS, bench, PLAIN, lambda: ca.swiglu), rivals, 1, max(calls // 4, 1))
    yield from host_routes.cases(bench)
