"""The convolution in bfloat16 on the layouts and the states that serving uses.

causal-conv1d, vLLM and SGLang are not timed here. The best of their times on an H100 80GB HBM3 are the bounds.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F

import cupy_act as ca

from ..activation import Arrays, Run, bind_op
from ..bench import Bench
from ..cases import gpu_time, timed
from ..check import WrongResultError, check_elements
from ..harness import OURS, Case, Contender, Trial, near, share_of_limit, times_fastest_peer
from .deltanet import evaluate, some_channels

BATCH, TOKENS, CHANNELS, TAPS = 4, 4096, 8192, 4
LAYERS = 48  # Steps rotate over their states, so that a state is not still in the cache.
DTYPE = torch.bfloat16
# Microseconds of the best peer. For a step: by the state's layout, for each of STEP_BATCHES.
PEERS = {"BSD/fwd": 204, "BSD/bwd": 428, "BDS/fwd": 184, "BDS/bwd": 274}
STEP_BATCHES = (1, 64, 256)
STEP_PEERS = {"B3D": (1.32, 4.30, 13.3), "BD3": (1.53, 5.2, 15.6), "BD4": (1.80, 8.2, 26.7)}


def _stored(bench: Bench, role: str, shape: tuple[int, ...], time_last: bool) -> torch.Tensor:
    """[..., time, channels]"""
    if not time_last:
        return bench.random(role, shape, DTYPE)
    return bench.random(role, (*shape[:-2], shape[-1], shape[-2]), DTYPE).mT


def _filter(bench: Bench, channels: int) -> Arrays:
    shapes = {"weight": (channels, TAPS), "bias": (channels,)}
    return {name: bench.random(name, shape, DTYPE) / 4 for name, shape in shapes.items()}


def _formula(x, weight, bias, history=None):
    line = F.pad(x, (0, 0, TAPS - 1, 0)) if history is None else torch.cat([history[:, 1 - TAPS :], x], 1)
    return F.silu(sum(line[:, tap : tap + x.shape[1]] * weight[:, tap] for tap in range(TAPS)) + bias)


def _check(arrays: Arrays, results: Arrays, peer: bool = False) -> None:
    """`arrays` has a history as it was before the call."""
    part = {name: some_channels(name, array).double() for name, array in arrays.items()}
    for name, expected in evaluate(_formula, **part).items():
        check_elements(name, some_channels(name, results[name]), expected)
    if "history_out" in results:
        line = torch.cat([arrays["history"], arrays["x"]], 1)
        if not torch.equal(results["history_out"], line[:, -results["history_out"].shape[1] :]):
            raise WrongResultError("the new history is not the last inputs")


@dataclass(frozen=True)
class Training:
    """Each layout is "BSD" or "BDS". The result has x's, unless `order` is "C"."""

    name: str
    x: str
    dy: str | None = None
    order: str = "K"
    tokens: int = TOKENS

    check = staticmethod(_check)

    @property
    def traffic(self) -> int:
        return BATCH * self.tokens * CHANNELS * DTYPE.itemsize * (3 if self.dy else 2)

    def arrays(self, bench: Bench) -> Arrays:
        shape = (2, 19, 24) if bench.smoke else (BATCH, self.tokens, CHANNELS)
        layouts = {"x": self.x} | ({"dy": self.dy} if self.dy else {})
        arrays = {name: _stored(bench, name, shape, layout == "BDS") for name, layout in layouts.items()}
        return arrays | _filter(bench, shape[2])

    def bind(self, arrays: Arrays) -> Run:
        return bind_op(ca.causal_conv1d, arrays, order=self.order)


def step(bench: Bench, layout: str, batch: int, with_slots: bool) -> Trial:
    layers, batch, channels = (2, min(batch, 3), 24) if bench.smoke else (LAYERS, batch, CHANNELS)
    length = 4 if layout == "BD4" else 3
    states = _stored(bench, "states", (layers, batch, length, channels), layout != "B3D").clone().unbind()
    arrays = {"x": bench.random("x", (batch, 1, channels), DTYPE), **_filter(bench, channels)}
    rows = torch.randperm(batch, generator=torch.Generator().manual_seed(0)).to(bench.device, torch.int32)
    slots, turns = rows if with_slots else None, itertools.cycle(states)

    def used(state: torch.Tensor) -> torch.Tensor:
        return state[rows] if with_slots else state.clone()

    def run() -> Arrays:
        state = next(turns)
        return {"y": ca.causal_conv1d(**arrays, history=state, history_out=state, slots=slots)}

    before = used(states[0])  # The check is of the first call.
    return Trial(run, lambda results: _check(arrays | {"history": before}, results | {"history_out": used(states[0])}))


def _long_inputs(bench: Bench) -> Arrays:
    """A chunk of 16 tokens after a history of 4096."""
    length, channels = (40, 24) if bench.smoke else (TOKENS, CHANNELS)
    shapes = {"x": (1, 16, channels), "history": (1, length, channels)}
    return {name: bench.random(name, shape, DTYPE) for name, shape in shapes.items()} | _filter(bench, channels)


def long_history(bench: Bench, in_place: bool) -> Trial:
    arrays = _long_inputs(bench)
    before = arrays.pop("history")
    state = before.clone()

    def run() -> Arrays:
        y, after = ca.causal_conv1d(
            **arrays, history=state, history_out=state if in_place else None, return_history=True
        )
        return {"y": y, "history_out": after}

    return Trial(run, partial(_check, arrays | {"history": before}))


def _concatenation(bench: Bench) -> Trial:
    """The new history alone."""
    arrays = _long_inputs(bench)

    def check(after: torch.Tensor) -> None:
        if not (after.shape == arrays["history"].shape and torch.equal(after[:, -16:], arrays["x"])):
            raise WrongResultError("the new history does not end with x")

    return Trial(lambda: torch.cat([arrays["history"][:, 16:], arrays["x"]], 1), check)


def _steps(bench: Bench, layout: str, batch: int, peer: float) -> Iterator[Case]:
    name, traffic = f"step/{layout}/{batch}", batch * CHANNELS * DTYPE.itemsize * (10 if layout == "BD4" else 8)
    plain, pooled = (
        Contender(OURS, partial(step, bench, layout, batch, slots), 1.0, (name, slots)) for slots in (False, True)
    )
    # Few calls would keep their states in the cache, so every step is timed as a small call.
    case = partial(Case, measure=partial(bench.device_time, traffic=0), traffic=traffic, rounds=bench.rounds)
    yield case(name, plain, targets=(near(peer),))
    rival = replace(plain, name="no slots", compile_seconds=0.0)
    yield case(f"{name}/slots", pooled, peers=(rival,), targets=(times_fastest_peer(1.05),))


def cases(bench: Bench) -> Iterator[Case]:
    for name, peer in PEERS.items():
        layout, direction = name.split("/")
        shares = [share_of_limit(0.92 if direction == "fwd" else 0.88)] if layout == "BDS" else []
        yield timed(bench, Training(name, layout, layout if direction == "bwd" else None), near(peer), *shares)
    for job in (
        Training("BDS/fwd/4095_tokens", "BDS", tokens=4095),
        Training("BDS/bwd/4095_tokens", "BDS", "BDS", tokens=4095),
        Training("BDS/fwd/order_C", "BDS", order="C"),
        Training("BDS/bwd/order_C", "BDS", "BSD", order="C"),
        Training("BDS/bwd/dy_BSD", "BDS", "BSD"),
        Training("BSD/bwd/dy_BDS", "BSD", "BDS"),
    ):
        yield timed(bench, job, share_of_limit(0.85))
    for layout, times in STEP_PEERS.items():
        for batch, peer in zip(STEP_BATCHES, times, strict=True):
            yield from _steps(bench, layout, batch, peer)
    rivals, traffic = [Contender("cat alone", partial(_concatenation, bench))], 2 * TOKENS * CHANNELS * DTYPE.itemsize
    for name, in_place in (("history_4096", False), ("history_4096/in_place", True)):
        mine = Contender(OURS, partial(long_history, bench, in_place), 1.0, name)
        yield gpu_time(bench, name, mine, traffic, times_fastest_peer(1.05), rivals=rivals)
