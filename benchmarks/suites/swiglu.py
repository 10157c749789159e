"""The main job: SwiGLU with `row_scale`, on the standard shapes, beside the peers."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch

from .. import peers
from ..activation import ALIGNED_SHAPES, DECODING_SHAPE, ODD_SHAPE, STANDARD_SHAPES, Call, timed_case
from ..bench import Bench
from ..harness import Case, Contender, Trial, share_of_limit, times_fastest_peer

LAYOUTS = ({}, {"separate": True}, {"interleave": 1}, {"interleave": 32})
# No 16-bit value equals it, so it does not matter which way a peer's gradient goes at the bound.
LIMIT = 3.3


def _peers(bench: Bench, call: Call) -> tuple[Contender, ...]:
    # torch.compile takes seconds a shape and eager is never the fastest, so neither repeats for every option.
    plain = not (call.separate or call.interleave or call.limit)
    makers = [peers.eager] if plain else []
    if call.shape == ALIGNED_SHAPES[0] or not (call.limit or call.bias):
        makers.append(peers.torch_compile)
    if not call.bias:
        makers += [peers.liger, peers.megatron]
    return tuple(make(bench, call) for make in makers)


def _behind_another_kernel(bench: Bench, contender: Contender) -> Contender:
    """cupy_act's launches overlap one another, which a kernel of PyTorch's between them prevents."""

    def prepare() -> Trial:
        trial, other = contender.prepare(), torch.zeros(4096, device=bench.device)
        return replace(trial, run=lambda: (other.add_(1), trial.run())[1])

    return replace(contender, prepare=prepare)


def cases(bench: Bench) -> Iterator[Case]:
    def case(call: Call, *targets) -> Case:
        return timed_case(bench, call, targets, _peers(bench, call))

    directions = (False, True)
    for shape, backward, layout, limit in itertools.product(ALIGNED_SHAPES, directions, LAYOUTS, (None, LIMIT)):
        call = Call("swiglu", shape, backward, limit=limit, **layout)
        yield case(call, share_of_limit(0.96), times_fastest_peer(1.02))
    for backward in directions:
        yield case(Call("swiglu", ODD_SHAPE, backward), times_fastest_peer(1.02))
    # Decoding's inputs stay in the L2, as they do just after the projection that made them.
    for backward in directions:
        yield (alone := case(Call("swiglu", DECODING_SHAPE, backward), times_fastest_peer(1.05)))
        mine, *others = (_behind_another_kernel(bench, contender) for contender in (alone.ours, *alone.peers))
        yield replace(alone, name=f"{alone.name}/behind_add", ours=mine, peers=tuple(others))
    for shape in STANDARD_SHAPES:
        targets = [share_of_limit(0.88)] if shape in ALIGNED_SHAPES else []
        yield case(Call("swiglu", shape, backward=True, bias=True), *targets)
    for dtype, backward in itertools.product((torch.float16, torch.float32), directions):
        yield timed_case(bench, Call("swiglu", ALIGNED_SHAPES[0], backward, dtype), (share_of_limit(0.90),))
