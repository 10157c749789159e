"""`route`, `permute` and `combine` for 16,384 tokens, beside the same indexing under torch.compile."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import torch

import cupy_act as ca

from ..activation import Arrays, Run
from ..bench import Bench
from ..cases import timed, torch_compile
from ..check import WrongResultError, check_norm, sample_rows
from ..harness import Case, at_most, share_of_limit

BF16 = torch.bfloat16
TOKENS, EXPERTS = 16384, 128


@cache
def _top_logits(tokens: int, top: int, experts: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(tokens, experts, generator=torch.Generator().manual_seed(0)).topk(top)


def chosen(bench: Bench, tokens: int, top: int, experts: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids and the probs that a random router gives."""
    logits, ids = _top_logits(tokens, top, experts)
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
    tokens: int = TOKENS

    @property
    def name(self) -> str:
        return f"{self.op}/top{self.top}/{self.width}/{'bwd' if self.backward else 'fwd'}"

    @property
    def traffic(self) -> int:
        passes_of_rows = 2 if self.op == "combine" and self.backward else 1
        return 2 * self.tokens * self.width * (1 + self.top * passes_of_rows)

    def arrays(self, bench: Bench) -> Arrays:
        tokens, width = bench.size(self.tokens, self.width)
        ids, probs = chosen(bench, tokens, self.top, EXPERTS)
        routing, counts = plain_route(ids), (tokens, tokens * self.top)[:: 1 if self.op == "permute" else -1]
        arrays = {name: routing[name].int() for name in ("rows", "choices")}
        for name, count in list(zip(("x", "dy"), counts, strict=True))[: 1 + self.backward]:
            arrays[name] = bench.random(name, (count, width), BF16)
        return arrays | ({"probs": probs} if self.op == "combine" else {})

    def bind(self, arrays: Arrays) -> Run:
        op, x, routing = getattr(ca, self.op), arrays["x"], ca.Routing(None, arrays["rows"], arrays["choices"])
        probs = {"probs": arrays["probs"]} if "probs" in arrays else {}
        if not self.backward:
            return lambda: {"y": op(x, routing, **probs)}

        def run() -> Arrays:
            grads = op.backward(arrays["dy"], x, routing, **probs)
            return {"x": grads.x, "probs": grads.probs}

        return run

    def check(self, arrays: Arrays, results: Arrays, peer: bool = False) -> None:
        """Some tokens with their rows, which are a routing of their own."""
        tokens = sample_rows(len(arrays["rows"]), arrays["rows"].device)
        rows = arrays["rows"][tokens].flatten()

        def part(array: torch.Tensor) -> torch.Tensor:
            return array[tokens if len(array) == len(arrays["rows"]) else rows]

        in_order = torch.arange(len(rows), device=rows.device)
        floats = {name: part(array).double() for name, array in arrays.items() if array.is_floating_point()}
        for name, expected in plain_move(self.op, rows=in_order.view(-1, self.top), choices=in_order, **floats).items():
            check_norm(name, part(results[name]), expected, BF16)


@dataclass(frozen=True)
class Route:
    tokens: int
    traffic = 0  # Too little to bound the time.

    @property
    def name(self) -> str:
        return f"route/{self.tokens}"

    def arrays(self, bench: Bench) -> Arrays:
        return {"ids": chosen(bench, bench.size(self.tokens, 1)[0], 8, EXPERTS)[0]}

    def bind(self, arrays: Arrays) -> Run:
        return lambda: vars(ca.route(arrays["ids"], EXPERTS))

    def check(self, arrays: Arrays, results: Arrays, peer: bool = False) -> None:
        if not all(torch.equal(results[name].long(), expected) for name, expected in plain_route(**arrays).items()):
            raise WrongResultError("the routing is not that of a stable sort")


def cases(bench: Bench) -> Iterator[Case]:
    yield from (timed(bench, Route(tokens), at_most(20)) for tokens in (8, TOKENS))
    for op, sizes, backward in itertools.product(("permute", "combine"), ((8, 2048), (4, 2880)), (False, True)):
        move, share = Move(op, *sizes, backward), 0.86 if (op == "permute") != backward else 0.96
        yield timed(bench, move, share_of_limit(share), rivals=[torch_compile(bench, move, plain_move, op)])
