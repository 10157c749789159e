"""A training step of Llama-8B's MLP with every product in FP8, beside bfloat16 and torchao's float8 training."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, cached_property, partial

import torch
import torch.nn.functional as F

import cupy_act as ca

from .. import peers
from ..activation import Arrays
from ..autograd import differentiated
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
        return differentiated(forward(self.x), self.dy, {"x": self.x, **self.weights})

    def forward_alone(self, forward: Forward) -> Arrays:
        """On a copy of x, so that it counts against whoever keeps it."""
        return {"y": forward(self.x.clone())}

    @cached_property
    def _exact(self) -> Arrays:
        leaves = {name: each.detach().double().requires_grad_() for name, each in {"x": self.x, **self.weights}.items()}
        linears = {name: partial(F.linear, weight=leaves[name]) for name in self.weights}
        return differentiated(_plain(linears, leaves["x"]), self.dy.double(), leaves)

    def check(self, allowed: float | None, results: Arrays) -> None:
        for name, result in results.items():
            check_norm(name, result.detach(), self._exact[name], BF16, allowed)


def cases(bench: Bench) -> Iterator[Case]:
    layer = cache(partial(Layer, bench))

    def contender(name: str, forward: Callable[[Layer], Forward], key: str, run: Callable[..., Arrays]) -> Contender:
        def prepare() -> Trial:
            allowed = None if key == "bfloat16" else FP8_ERROR  # None: what bfloat16 explains.
            return Trial(partial(run, layer(), forward(layer())), partial(layer().check, allowed))

        if name == "eager" or run is not Layer.step:
            return Contender(name, prepare)
        preload = partial(peers.load, TORCHAO) if name == "torchao" else None
        return Contender(name, prepare, 10.0, ("fp8_layers", key), preload)

    def compared(kind: str, key: str, rivals: dict[str, Callable[[Layer], Forward]], **ratios: float) -> Iterator[Case]:
        for what, run, measure, options in (
            ("time", Layer.step, partial(bench.queued_time, steps=10), {"rounds": bench.rounds}),
            ("kept_memory", Layer.forward_alone, bench.kept_memory, {"unit": "MB"}),
            ("peak_memory", Layer.step, bench.peak_memory, {"unit": "MB"}),
        ):
            ours = contender(OURS, partial(Layer.ours, fp8=FORMATS[kind][0]), kind, run)
            theirs = tuple(contender(name, forward, key, run) for name, forward in rivals.items())
            target = (times_fastest_peer(ratios[what]),) if what in ratios else ()
            yield Case(f"{kind}/{key}/{what}", ours, measure, theirs, target, **options)

    for kind, (_, share) in FORMATS.items():
        rivals = {"eager": Layer.eager, "torch.compile": Layer.compiled}
        yield from compared(kind, "bfloat16", rivals, time=share, kept_memory=1)
    yield from compared("row", "rowwise", {"torchao": partial(Layer.torchao, recipe="rowwise")}, time=1)
    yield from compared("row", "tensorwise", {"torchao": partial(Layer.torchao, recipe="tensorwise")})
