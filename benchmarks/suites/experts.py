"""Mixture of experts: a bias per expert, padded slabs, and the whole GroupedMLP at gpt-oss's sizes."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import torch
import torch.nn.functional as F

import cupy_act as ca
from cupy_act.nn import GroupedMLP

from .. import peers, reference
from ..activation import Arrays, Run, bind_op
from ..autograd import differentiated
from ..bench import Bench
from ..cases import contender, timed, torch_compile
from ..check import check_norm, compare, sample_rows
from ..harness import OURS, Case, Contender, Trial, share_of_limit, times_fastest_peer

BF16 = torch.bfloat16
ROWS, WIDTH = 32768, 2880
SLABS = (32, 4096, 4096)  # Of x.
LAYER_EXPERTS = 32


def split(total: int, weights: list[float]) -> list[int]:
    ends = [round(total * part / sum(weights)) for part in itertools.accumulate(weights, initial=0)]
    return [end - start for start, end in itertools.pairwise(ends)]


def about_even(total: int, experts: int) -> list[int]:
    """As a balanced router leaves them: within a fifth of the mean, and at no tile's edge."""
    return split(total, [1 + 0.2 * math.sin(7 * expert) for expert in range(experts)])


def experts_of_rows(group_sizes: torch.Tensor, rows: int) -> torch.Tensor:
    return torch.bucketize(torch.arange(rows, device=group_sizes.device), group_sizes.cumsum(0), right=True)


def one_hot(expert: torch.Tensor, experts: int) -> torch.Tensor:
    """A product with it sums by expert, far faster than PyTorch's scatters do."""
    return (expert[:, None] == torch.arange(experts, device=expert.device)).to(BF16)


def live_rows(row_counts: torch.Tensor, slab_rows: int) -> torch.Tensor:
    return (torch.arange(slab_rows, device=row_counts.device) < row_counts[:, None]).flatten()


def _plain_swiglu(x, row_scale, dy):
    return peers.swiglu_forward(x, row_scale) if dy is None else peers.swiglu_backward(dy, x, row_scale)


def plain_grouped(x, bias, row_scale, group_sizes, dy=None):
    expert = experts_of_rows(group_sizes, len(x))
    results = _plain_swiglu(x + bias[expert], row_scale, dy)
    return results if dy is None else results | {"bias": one_hot(expert, len(bias)).T @ results["x"]}


def plain_slabs(x, row_scale, row_counts, dy=None):
    """PyTorch cannot skip the padding without reading the counts on the host, so it always writes zeros."""
    live = live_rows(row_counts, x.shape[1])
    results = _plain_swiglu(x.flatten(0, 1), row_scale, None if dy is None else dy.flatten(0, 1))
    return {name: torch.where(live if name == "row_scale" else live[:, None], a, 0) for name, a in results.items()}


@dataclass(frozen=True)
class Grouped:
    experts: int
    skewed: bool
    backward: bool
    rows: int = ROWS

    @property
    def name(self) -> str:
        return f"grouped/{self.experts}/{'skewed' if self.skewed else 'even'}/{'bwd' if self.backward else 'fwd'}"

    @property
    def traffic(self) -> int:
        inputs = (self.rows + self.experts) * 4 * WIDTH + 4 * self.rows
        return inputs * (1 + self.backward) + self.rows * 2 * WIDTH

    def arrays(self, bench: Bench) -> Arrays:
        rows, width, experts = (40, 16, 4) if bench.smoke else (self.rows, WIDTH, self.experts)
        sizes = split(rows, [1 / (1 + rank) for rank in range(experts)]) if self.skewed else about_even(rows, experts)
        arrays = {
            "x": bench.random("x", (rows, 2 * width), BF16),
            "bias": bench.random("bias", (experts, 2 * width), BF16),
            "row_scale": bench.random("row_scale", (rows,), torch.float32),
            "group_sizes": torch.tensor(sizes, device=bench.device),
        }
        return arrays | ({"dy": bench.random("dy", (rows, width), BF16)} if self.backward else {})

    def bind(self, arrays: Arrays) -> Run:
        return bind_op(ca.swiglu, arrays)

    def check(self, arrays: Arrays, results: Arrays, peer: bool = False) -> None:
        x, bias, sizes = arrays["x"], arrays["bias"], arrays["group_sizes"]
        by_row = {name: arrays[name] for name in ("x", "dy", "row_scale") if name in arrays}
        rows = sample_rows(len(x), x.device)
        sample = {name: array[rows] for name, array in by_row.items()}
        sample["x"] = sample["x"].double() + bias[experts_of_rows(sizes, len(x))[rows]]
        for name, expected in reference.results("swiglu", sample, slice(None)).items():
            compare(name, results[name][rows], expected, peer)
        for expert in (0, len(bias) // 2, len(bias) - 1) if self.backward else ():
            own = {name: array.split(sizes.tolist())[expert] for name, array in by_row.items()}
            expected = reference.bias_gradient("swiglu", own | {"bias": bias[expert]})
            compare("bias", results["bias"][expert], expected, peer)


@dataclass(frozen=True)
class Slabs:
    """A quarter of the rows are live."""

    padding: str
    backward: bool

    @property
    def name(self) -> str:
        return f"slabs/{self.padding}/{'bwd' if self.backward else 'fwd'}"

    @property
    def traffic(self) -> int:
        rows, y_row = SLABS[0] * SLABS[1], SLABS[2]
        x_row = 2 * y_row + 4  # With its scale.
        read, written = (x_row + y_row, x_row) if self.backward else (x_row, y_row)
        return rows // 4 * read + (rows // 4 if self.padding == "keep" else rows) * written

    def arrays(self, bench: Bench) -> Arrays:
        experts, rows, width = (3, 16, 32) if bench.smoke else SLABS
        arrays = {
            "x": bench.random("x", (experts, rows, width), BF16),
            "row_scale": bench.random("row_scale", (experts * rows,), torch.float32),
            "row_counts": torch.tensor(about_even(experts * rows // 4, experts), device=bench.device),
        }
        return arrays | ({"dy": bench.random("dy", (experts, rows, width // 2), BF16)} if self.backward else {})

    def bind(self, arrays: Arrays) -> Run:
        if self.padding == "zero":
            return bind_op(ca.swiglu, arrays)
        x, scale = arrays["x"], arrays["row_scale"]
        if self.backward:
            out = ca.Grads(x=torch.zeros_like(x), row_scale=torch.zeros_like(scale))
        else:
            out = x.new_zeros((*x.shape[:2], x.shape[2] // 2))
        return bind_op(ca.swiglu, arrays, out=out, padding="keep")

    def check(self, arrays: Arrays, results: Arrays, peer: bool = False) -> None:
        live = live_rows(arrays["row_counts"], arrays["x"].shape[1])
        rows = sample_rows(len(live), live.device)
        by_row = {name: arrays[name].flatten(0, 1) for name in ("x", "dy") if name in arrays}
        for name, expected in reference.results("swiglu", by_row | {"row_scale": arrays["row_scale"]}, rows).items():
            got = results[name].view(len(live), -1)[rows]
            compare(name, got, expected.view(got.shape) * live[rows, None], peer)


def plain_layer(x, group_sizes, probs, gate_up_proj, gate_up_proj_bias, down_proj, down_proj_bias):
    ends = group_sizes.cumsum(0).int()
    choice = one_hot(experts_of_rows(group_sizes, len(x)), len(group_sizes))
    gate, up = torch.addmm(F.grouped_mm(x, gate_up_proj.mT, offs=ends), choice, gate_up_proj_bias).chunk(2, -1)
    gate = gate.clamp(max=7)
    hidden = gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)
    y = torch.addmm(F.grouped_mm(hidden, down_proj.mT, offs=ends), choice, down_proj_bias)
    return y * probs.to(y.dtype)[:, None]


class Layer:
    """One set of inputs and weights, for every contender."""

    def __init__(self, bench: Bench) -> None:
        rows, width, experts = (40, 16, 4) if bench.smoke else (ROWS, WIDTH, LAYER_EXPERTS)
        self.sizes = about_even(rows, experts)
        self.module = GroupedMLP(
            experts, width, width, activation=ca.swiglu_oai, bias=True, device=bench.device, dtype=BF16
        )
        self.weights = dict(self.module.named_parameters())
        self.dy = bench.random("dy", (rows, width), BF16)
        self.inputs = {
            "x": bench.random("x", (rows, width), BF16).detach().requires_grad_(),
            "probs": bench.random("row_scale", (rows,), torch.float32).sigmoid().requires_grad_(),
        }
        self.group_sizes = torch.tensor(self.sizes, device=bench.device)

    def ours(self, recompute: bool) -> torch.Tensor:
        self.module.recompute = recompute
        return self.module(group_sizes=self.group_sizes, **self.inputs)

    def plain(self, function: Callable[..., torch.Tensor]) -> torch.Tensor:
        return function(group_sizes=self.group_sizes, **self.inputs, **self.weights)

    def with_gradients(self, y: torch.Tensor) -> Arrays:
        return differentiated(y, self.dy, self.inputs | self.weights)

    def check(self, results: Arrays) -> None:
        """The first and the last expert, in float64."""
        for expert in (0, -1):

            def own(name: str, array: torch.Tensor, expert: int = expert) -> torch.Tensor:
                return (array if name in self.weights else array.split(self.sizes))[expert].detach()

            leaves = {name: own(name, a).double().requires_grad_() for name, a in (self.inputs | self.weights).items()}
            first = F.linear(leaves["x"], leaves["gate_up_proj"], leaves["gate_up_proj_bias"])
            y = F.linear(reference.forward("swiglu_oai", first), leaves["down_proj"], leaves["down_proj_bias"])
            y = y * leaves["probs"][:, None]
            y.backward(own("dy", self.dy).double())
            for name, got in results.items():
                check_norm(name, own(name, got), y.detach() if name == "y" else leaves[name].grad, BF16)


def _layer_cases(bench: Bench) -> Iterator[Case]:
    layer = cache(partial(Layer, bench))

    def way(name: str, forward: Callable[[Layer], torch.Tensor], backward: bool = True, **warmup) -> Contender:
        def run() -> Arrays:
            return layer().with_gradients(forward(layer())) if backward else {"y": forward(layer())}

        return Contender(name, lambda: Trial(run, layer().check), **warmup)

    def compiled(layer: Layer) -> torch.Tensor:
        return layer.plain(peers.compiled(plain_layer, bench.smoke))

    rivals = (
        way("eager", partial(Layer.plain, function=plain_layer)),
        way("torch.compile", compiled, **peers.compiler_warmup(bench, "GroupedMLP")),
    )
    keeping, recomputing = (partial(Layer.ours, recompute=recompute) for recompute in (False, True))
    ours, better = way(OURS, keeping, compile_seconds=1.0, compile_key="GroupedMLP"), (times_fastest_peer(0.99),)
    yield Case("layer/time", ours, bench.queued_time, rivals, better, rounds=bench.rounds)
    yield Case("layer/peak_memory", ours, bench.device_memory, rivals, better, unit="MB")
    yield Case("layer/recompute/time", way(OURS, recomputing), bench.queued_time, rounds=bench.rounds)
    # The activation's input is twice as wide as its output, so two thirds stay.
    ours, rival = way(OURS, recomputing, backward=False), way("recompute=False", keeping, backward=False)
    yield Case("layer/recompute/kept_memory", ours, bench.kept_memory, (rival,), (times_fastest_peer(0.67),), unit="MB")


def cases(bench: Bench) -> Iterator[Case]:
    def case(job: Grouped | Slabs, plain: Callable[..., Arrays], share: float) -> Case:
        eager = contender("eager", bench, job, lambda arrays: partial(plain, **arrays))
        return timed(bench, job, share_of_limit(share), rivals=(eager, torch_compile(bench, job, plain)))

    for (experts, skewed), backward in itertools.product(((32, True), (256, False)), (False, True)):
        yield case(Grouped(experts, skewed, backward), plain_grouped, 0.83 if backward else 0.94)
    for padding, backward in itertools.product(("keep", "zero"), (False, True)):
        yield case(Slabs(padding, backward), plain_slabs, 0.85 if padding == "keep" else 0.90)
    yield from _layer_cases(bench)
