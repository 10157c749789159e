"""`route`, `permute` and `combine` for 16,384 tokens, beside the same indexing under torch.compile."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch

import cupy_act as ca

from .. import peers
from ..activation import Arrays
from ..bench import Bench
from ..check import WrongResultError, check_norm
from ..harness import OURS, Case, Contender, Trial, at_most, share_of_limit

BF16 = torch.bfloat16
TOKENS, EXPERTS = 16384, 128


def chosen(bench: Bench, tokens: int, top: int, experts: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids and the probs that a random router gives."""
    logits, ids = torch.randn(tokens, experts, generator=torch.Generator().manual_seed(0)).topk(top)
    return ids.to(bench.device), logits.softmax(-1).to(bench.device, BF16)


def plain_route(ids):
    sorted_ids, choices = ids.flatten().sort(stable=True)
    ends = torch.searchsorted(sorted_ids, torch.arange(EXPERTS + 1, device=ids.device))
    rows = torch.empty_like(choices).scatter_(0, choices, torch.arange(len(choices), device=ids.device))
    return {"group_sizes": ends.diff(), "rows": rows.view(ids.shape), "choices": choices}


def plain_move(op, x, rows, choices, probs=None, dy=None):
    """Each direction as a gather, which the compiler does without atomics."""
    source = x if dy is None else dy
    if (op == "permute") == (dy is not None):
        terms = source[rows].float()
        return {"y" if dy is None else "x": (terms if probs is None else terms * probs[..., None]).sum(1).to(x.dtype)}
    spread = source[choices // rows.shape[1]]
    if dy is None:
        return {"y": spread}
    dprobs = (spread.float() * x).sum(-1)[rows].to(probs.dtype)
    return {"x": spread * probs.flatten()[choices, None], "probs": dprobs}


@dataclass(frozen=True)
class Move:
    op: str
    top: int
    width: int
    backward: bool

    @property
    def traffic(self) -> int:
        passes_of_rows = 2 if self.op == "combine" and self.backward else 1
        return 2 * TOKENS * self.width * (1 + self.top * passes_of_rows)

    def arrays(self, bench: Bench) -> Arrays:
        tokens, width = bench.size(TOKENS, self.width)
        ids, probs = chosen(bench, tokens, self.top, EXPERTS)
        routing, counts = plain_route(ids), (tokens, tokens * self.top)[:: 1 if self.op == "permute" else -1]
        arrays = {name: routing[name].int() for name in ("rows", "choices")}
        for name, count in list(zip(("x", "dy"), counts, strict=True))[: 1 + self.backward]:
            arrays[name] = bench.random(name, (count, width), BF16).detach()
        return arrays | ({"probs": probs} if self.op == "combine" else {})

    def ours(self, x, rows, choices, dy=None, **probs) -> Arrays:
        op, routing = getattr(ca, self.op), ca.Routing(None, rows, choices)
        return {"y": op(x, routing, **probs)} if dy is None else vars(op.backward(dy, x, routing, **probs))

    def check(self, arrays: Arrays, results: Arrays) -> None:
        for name, expected in plain_move(self.op, **arrays).items():
            check_norm(name, results[name][::7], expected[::7].double(), BF16)


def _move_case(bench: Bench, move: Move) -> Case:
    def trial(is_ours: bool) -> Trial:
        arrays = move.arrays(bench)
        run = move.ours if is_ours else partial(peers.compiled(plain_move, bench.smoke), move.op)
        return Trial(partial(run, **arrays), partial(move.check, arrays))

    return Case(
        f"{move.op}/top{move.top}/{move.width}/{'bwd' if move.backward else 'fwd'}",
        Contender(OURS, partial(trial, True), compile_seconds=0.25, compile_key=move),
        partial(bench.device_time, traffic=move.traffic),
        (Contender("torch.compile", partial(trial, False), **peers.compiler_warmup(bench, move)),),
        (share_of_limit(0.86 if (move.op == "permute") != move.backward else 0.96),),
        traffic=move.traffic,
        rounds=bench.rounds,
    )


def _route_case(bench: Bench, tokens: int) -> Case:
    def trial(route) -> Trial:
        ids, _ = chosen(bench, bench.size(tokens, 1)[0], 8, EXPERTS)

        def check(results: Arrays) -> None:
            if not all(torch.equal(results[name].long(), expected) for name, expected in plain_route(ids).items()):
                raise WrongResultError("the routing is not that of a stable sort")

        return Trial(partial(route, ids), check)

    ours = Contender(OURS, partial(trial, lambda ids: vars(ca.route(ids, EXPERTS))))
    rival, targets = Contender("eager", partial(trial, plain_route)), (at_most(20),)
    return Case(f"route/{tokens}", ours, partial(bench.device_time, traffic=0), (rival,), targets, rounds=bench.rounds)


def cases(bench: Bench) -> Iterator[Case]:
    yield from (_route_case(bench, tokens) for tokens in (8, TOKENS))
    for op, sizes, backward in itertools.product(("permute", "combine"), ((8, 2048), (4, 2880)), (False, True)):
        yield _move_case(bench, Move(op, *sizes, backward))
