"""The main job: SwiGLU with `row_scale`, on the standard shapes, beside the peers.

A peer that lacks a layout or an option runs the nearest call that it has. That moves the same bytes with less
arithmetic, so it can only raise the bar.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from .. import peers
from ..activation import ALIGNED_SHAPES, DECODING_SHAPE, ODD_SHAPE, STANDARD_SHAPES, Arrays, Call, Run
from ..bench import Bench
from ..cases import contender, timed, torch_compile
from ..harness import Case, Contender, Target, Trial, share_of_limit, times_fastest_peer

LAYOUTS = ({}, {"separate": True}, {"interleave": 1}, {"interleave": 32})
# No 16-bit value equals it, so it does not matter which way a peer's gradient goes at the bound.
LIMIT = 3.3
MEGATRON_FUSIONS = "megatron.core.fusions.fused_bias_swiglu"
MEGATRON_TRITON = "megatron.core.fusions.fused_swiglu_triton"


def liger(bench: Bench, call: Call) -> Contender:
    """Liger has no scale, bias or clamp."""
    call = replace(call, interleave=None, limit=None, row_scale=False, bias=False)

    def bind(arrays: Arrays) -> Run:
        ops = peers.load(peers.LIGER)
        dy, x, up = (arrays.get(name) for name in ("dy", "x", "up"))
        if not call.separate and call.backward:
            return lambda: {"x": ops.swiglu_fused_gate_up_backward(x, dy)}
        if not call.separate:
            return lambda: {"y": ops.swiglu_fused_gate_up_forward(x)[-1]}
        if not call.backward:
            return lambda: {"y": ops.swiglu_forward(x, up)[-1]}
        x, up = x.clone(), up.clone()  # This kernel writes the gradients over its inputs.
        return lambda: dict(zip(("x", "up"), ops.swiglu_backward(x, up, dy), strict=True))

    return contender("liger", bench, call, bind, compile_seconds=1.0, preload=partial(peers.load, peers.LIGER))


def _megatron_kernels(width: int, limit: float | None) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """What Megatron's weighted SwiGLU runs: Triton kernels in recent releases, torch.compile before them."""
    peers.configure_compiler()
    fusions = peers.load(MEGATRON_FUSIONS)
    try:
        forward, backward = peers.load(MEGATRON_TRITON)._kernels(width)
    except ModuleNotFoundError:
        if limit:  # Only the Triton kernels are timed with a clamp.
            raise
        return fusions.weighted_swiglu, fusions.weighted_swiglu_back
    return partial(forward, clamp=limit), partial(backward, clamp=limit)


def megatron(bench: Bench, call: Call) -> Contender:
    """Megatron's weighted SwiGLU has no bias."""
    call = replace(call, separate=False, interleave=None, bias=False)

    def bind(arrays: Arrays) -> Run:
        x, weights = arrays["x"], arrays["row_scale"][:, None]
        forward, backward = _megatron_kernels(x.shape[1] // 2, call.limit)
        if not call.backward:
            return lambda: {"y": forward(x, weights=weights)}

        def run() -> Arrays:
            dx, dscale = backward(arrays["dy"], x, weights=weights)
            return {"x": dx, "row_scale": dscale.view(-1)}

        return run

    return contender("megatron", bench, call, bind, compile_seconds=1.5, preload=partial(peers.load, MEGATRON_FUSIONS))


def with_column_sum(bench: Bench, peer: Contender, how: str) -> Contender:
    """A backward without a bias, then dbias from its dx: by a "sum", or by a "product" with a row of ones."""
    call = peer.compile_key  # The call that the peer makes, which has no bias.

    def prepare() -> Trial:
        trial, arrays = peer.prepare(), call.arrays(bench)
        x = arrays["x"]
        ones, zeros = x.new_ones((1, len(x))), x.new_zeros(x.shape[1])

        def run() -> Arrays:
            grads = trial.run()
            return grads | {"bias": grads["x"].sum(0) if how == "sum" else (ones @ grads["x"])[0]}

        return Trial(run, partial(call.check, arrays | {"bias": zeros}, peer=True))

    return Contender(f"{peer.name} + {how}", prepare)


def _peers(bench: Bench, call: Call) -> Iterator[Contender]:
    formula = peers.swiglu_backward if call.backward else peers.swiglu_forward
    # torch.compile takes seconds a shape and eager is never the fastest, so neither repeats for every option.
    if call.shape in (ALIGNED_SHAPES[0], DECODING_SHAPE) and not (call.separate or call.interleave or call.limit):
        yield contender("eager", bench, call, lambda arrays: partial(formula, **arrays))
    if call.shape == ALIGNED_SHAPES[0] or not call.bias:
        yield torch_compile(bench, replace(call, separate=False, interleave=None), formula, limit=call.limit)
    for peer in (liger(bench, call), megatron(bench, call)):
        yield from (with_column_sum(bench, peer, how) for how in ("sum", "product")) if call.bias else [peer]


def _behind_another_kernel(bench: Bench, contender: Contender) -> Contender:
    """cupy_act's launches overlap one another, which a kernel of PyTorch's between them prevents."""

    def prepare() -> Trial:
        trial, other = contender.prepare(), torch.zeros(4096, device=bench.device)
        return replace(trial, run=lambda: (other.add_(1), trial.run())[1])

    return replace(contender, prepare=prepare)


def cases(bench: Bench) -> Iterator[Case]:
    def case(call: Call, *targets: Target) -> Case:
        return timed(bench, call, *targets, rivals=_peers(bench, call))

    directions, tie = (False, True), times_fastest_peer(1.02)
    for backward, layout, limit in itertools.product(directions, LAYOUTS, (None, LIMIT)):
        yield case(Call("swiglu", ALIGNED_SHAPES[0], backward, limit=limit, **layout), share_of_limit(0.96), tie)
    for shape, backward, separate in itertools.product(ALIGNED_SHAPES[1:], directions, (False, True)):
        yield case(Call("swiglu", shape, backward, separate=separate), share_of_limit(0.96), tie)
    for backward in directions:
        yield case(Call("swiglu", ODD_SHAPE, backward), tie)
        # Decoding's inputs stay in the L2, as they do just after the projection that made them.
        yield (alone := case(Call("swiglu", DECODING_SHAPE, backward), times_fastest_peer(1.05)))
        mine, *others = (_behind_another_kernel(bench, each) for each in (alone.ours, *alone.peers))
        yield replace(alone, name=f"{alone.name}/behind_add", ours=mine, peers=tuple(others))
    for shape in STANDARD_SHAPES:
        targets = [share_of_limit(0.88)] if shape in ALIGNED_SHAPES else []
        yield case(Call("swiglu", shape, backward=True, bias=True), *targets)
    for dtype, backward in itertools.product((torch.float16, torch.float32), directions):
        yield timed(bench, Call("swiglu", ALIGNED_SHAPES[0], backward, dtype), share_of_limit(0.90))
