"""A training step of Llama-8B's MLP with every product in FP8, beside bfloat16 and torchao's float8 training."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F

import cupy_act as ca
from cupy_act._nn.fp8 import passes

from .. import peers
from ..activation import Arrays
from ..bench import Bench
from ..check import check_norm
from ..harness import OURS, Case, Contender, Trial, times_fastest_peer

BF16 = torch.bfloat16
TOKENS, HIDDEN, INTERMEDIATE = 8192, 4096, 14336
TORCHAO = "torchao.float8"
# Each with its target, as a share of the time in bfloat16.
FORMATS = {"block128": (ca.FP8(block=128), 0.73), "row": (ca.FP8(block="row"), 0.67)}
# Of a result's norm. A gradient has passed several roundings to e4m3 (2.7% each), or in torchao to e5m2 (5.3%).
FP8_ERROR = 0.15

Forward = Callable[[torch.Tensor], torch.Tensor]


def _plain(layer, x):
    return layer["down_proj"](F.silu(layer["gate_proj"](x)) * layer["up_proj"](x))


class Layer:
    """One set of weights and inputs, for every contender."""

    def __init__(self, bench: Bench) -> None:
        self.smoke = bench.smoke
        tokens, hidden, wide = (32, 64, 128) if bench.smoke else (TOKENS, HIDDEN, INTERMEDIATE)
        shapes = {"gate_proj": (wide, hidden), "up_proj": (wide, hidden), "down_proj": (hidden, wide)}
        self.weights = {
            name: torch.nn.Parameter(bench.random(name, shape, BF16) * (shape[1] ** -0.5 / 2))
            for name, shape in shapes.items()
        }
        self.x = (bench.random("x", (tokens, hidden), BF16) / 2).requires_grad_()
        self.dy = bench.random("dy", (tokens, hidden), BF16) / 2

    def _linears(self) -> torch.nn.ModuleDict:
        linears = torch.nn.ModuleDict()
        for name, weight in self.weights.items():
            linears[name] = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
            linears[name].weight = weight
        return linears

    def ours(self, fp8: ca.FP8) -> Forward:
        return partial(ca.nn.mlp, fp8=fp8, **self.weights)

    def eager(self) -> Forward:
        return partial(_plain, self._linears())

    def compiled(self) -> Forward:
        return partial(peers.compiled(_plain, self.smoke), self._linears())

    def torchao(self, recipe: str) -> Forward:
        float8 = peers.load(TORCHAO)
        config = replace(float8.Float8LinearConfig.from_recipe_name(recipe), emulate=self.smoke)
        linears = float8.convert_to_float8_training(self._linears(), config=config)
        return partial(peers.compiled(_plain, self.smoke), linears)

    def step(self, forward: Forward) -> Arrays:
        return _differentiated(forward(self.x), self.dy, {"x": self.x, **self.weights})

    def forward_alone(self, forward: Forward) -> Arrays:
        """On a copy of x, so that it counts against whoever keeps it."""
        return {"y": forward(self.x.clone())}

    def products_alone(self, fp8: ca.FP8) -> Trial:
        product, calls = passes.product, []

        def recording(*operands: Any, **options: Any) -> torch.Tensor:
            calls.append(partial(product, *operands, **options))
            return calls[-1]()

        with mock.patch.object(passes, "product", recording):
            results = self.step(self.ours(fp8))

        def run() -> Arrays:
            for call in calls:
                call()
            return results

        return Trial(run, partial(self.check, FP8_ERROR))

    @cached_property
    def _exact(self) -> Arrays:
        leaves = {name: each.detach().double().requires_grad_() for name, each in {"x": self.x, **self.weights}.items()}
        linears = {name: partial(F.linear, weight=leaves[name]) for name in self.weights}
        return _differentiated(_plain(linears, leaves["x"]), self.dy.double(), leaves)

    def check(self, allowed: float | None, results: Arrays) -> None:
        for name, result in results.items():
            check_norm(name, result.detach(), self._exact[name], BF16, allowed)


def _differentiated(y: torch.Tensor, dy: torch.Tensor, leaves: Arrays) -> Arrays:
    return {"y": y.detach(), **dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), dy), strict=True))}


class Way(NamedTuple):
    """To compute the layer."""

    name: str
    forward: Callable[[Layer], Forward]
    allowed: float | None  # None: what bfloat16 explains
    warmup: dict[str, Any]  # Fields of a `Contender`.

    def contender(self, layer: Callable[[], Layer], run: Callable[[Layer, Forward], Arrays]) -> Contender:
        def prepare() -> Trial:
            return Trial(partial(run, layer(), self.forward(layer())), partial(layer().check, self.allowed))

        return Contender(self.name, prepare, **self.warmup if run is Layer.step else {})


def cases(bench: Bench) -> Iterator[Case]:
    layer, time = cache(partial(Layer, bench)), partial(bench.queued_time, steps=10)

    def compared(name: str, ways: tuple[Way, ...], **targets: float) -> Iterator[Case]:
        for what, run, measure, options in (
            ("time", Layer.step, time, {"rounds": bench.rounds}),
            ("kept_memory", Layer.forward_alone, bench.kept_memory, {"unit": "MB"}),
            ("peak_memory", Layer.step, bench.peak_memory, {"unit": "MB"}),
        ):
            ours, *rivals = (way.contender(layer, run) for way in ways)
            target = (times_fastest_peer(targets[what]),) if what in targets else ()
            yield Case(f"{name}/{what}", ours, measure, tuple(rivals), target, **options)

    def warmup(key: str, **fields: Any) -> dict[str, Any]:
        """The same cost for all, which gives each a process of its own."""
        return fields | {"compile_seconds": 10.0, "compile_key": ("fp8_layers", key)}

    def torchao(recipe: str) -> Way:
        fields = warmup(recipe, preload=partial(peers.load, TORCHAO))
        return Way("torchao", partial(Layer.torchao, recipe=recipe), FP8_ERROR, fields)

    eager = Way("eager", Layer.eager, None, {})
    compiled = Way("torch.compile", Layer.compiled, None, warmup("bfloat16", **peers.compiler_warmup(bench, None)))
    for kind, (fp8, share) in FORMATS.items():
        ours = Way(OURS, partial(Layer.ours, fp8=fp8), FP8_ERROR, warmup(kind))
        yield from compared(f"{kind}/bfloat16", (ours, eager, compiled), time=share, kept_memory=1)
        products = Contender(OURS, lambda fp8=fp8: layer().products_alone(fp8))
        yield Case(f"{kind}/products", products, time, rounds=bench.rounds)
        if kind == "row":
            yield from compared("row/rowwise", (ours, torchao("rowwise")), time=1)
            yield from compared("row/tensorwise", (ours, torchao("tensorwise")))
