"""The sweep's hunt for cliffs: a seeded draw over families, shapes, orders of axes, strides and shares of live rows."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

import cupy_act as ca

from ..activation import Arrays, Run, path
from ..bench import Bench
from ..cases import contender, ours, torch_compile
from ..check import check_norm
from ..harness import Case, times_fastest_peer

SEED, COUNT = 0, 42
KINDS = ("ordinary", "tiny slabs", "huge")  # Of shape. Each op gets each in turn.
WIDTHS = (5, 17, 96, 130, 768, 2731, 4096, 20000)


def _live(y, row_counts):
    if row_counts is None:
        return y
    return torch.where(torch.arange(y.shape[1], device=y.device)[:, None] < row_counts[:, None, None], y, 0)


def _swiglu(x, up, bias, row_counts=None):
    return _live(F.silu(x + bias) * up, row_counts)


def _gelu(x, row_scale, row_counts=None):
    return _live(F.gelu(x) * row_scale[..., None], row_counts)


def _causal_conv1d(x, weight, history):
    both, tokens = torch.cat([history, x], 1), x.shape[1]
    first = history.shape[1] - 3
    return F.silu(sum(weight[:, k] * both[:, first + k : first + k + tokens] for k in range(4))), both[:, tokens:]


def _l2_norm(x):
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def _rms_norm(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


def _decay_gate(x, a_log):
    return -a_log.exp() * F.softplus(x)


def _quantize(x, row_counts=None):
    y = _live(x, row_counts)
    scale = y.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return (y / scale).to(torch.float8_e4m3fn, memory_format=torch.contiguous_format), scale


FORMULAS = {f.__name__[1:]: f for f in (_swiglu, _gelu, _causal_conv1d, _l2_norm, _rms_norm, _decay_gate, _quantize)}


def formula(op: str, dy: torch.Tensor | None = None, **arrays: torch.Tensor) -> list[torch.Tensor]:
    """The results that cupy_act gives, row-major and in its dtypes, from float32 arithmetic."""
    floats = {name: array.float() for name, array in arrays.items() if array.is_floating_point()}

    def forward(floats: Arrays) -> list[torch.Tensor]:
        results = FORMULAS[op](**arrays | floats)
        return list(results) if isinstance(results, tuple) else [results]

    if dy is not None:
        (grads,) = torch.func.vjp(lambda floats: forward(floats)[0], floats)[1](dy.float())
        return [grads[name].to(arrays[name].dtype).contiguous() for name in floats]
    keeps_dtype = op in ("decay_gate", "quantize")
    return [(result if keeps_dtype else result.to(arrays["x"].dtype)).contiguous() for result in forward(floats)]


@dataclass(frozen=True)
class Draw:
    op: str
    backward: bool
    shape: tuple[int, int, int]
    order: tuple[int, ...]  # Of the axes in memory, the outermost first.
    gap: int  # Unused elements after each run of the innermost one.
    live: float | None
    history: int

    @property
    def name(self) -> str:
        return path(
            f"draw/{self.op}/{'x'.join(map(str, self.shape))}/{'bwd' if self.backward else 'fwd'}",
            self.order != (0, 1, 2) and f"order{''.join(map(str, self.order))}",
            self.gap and f"gap{self.gap}",
            self.live is not None and f"live{self.live:.0%}",
            self.op == "causal_conv1d" and f"history{self.history}",
        )

    def arrays(self, bench: Bench) -> Arrays:
        slabs, rows, width = shape = tuple(min(size, 6) for size in self.shape) if bench.smoke else self.shape

        def like_x(role: str, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
            *outer, inner = (shape[axis] for axis in self.order)
            stored = bench.random(role, (*outer, inner + self.gap), dtype)[..., :inner]
            return stored.permute([self.order.index(axis) for axis in range(3)])

        def dense(role: str, *shape: int) -> torch.Tensor:
            return bench.random(role, shape, torch.bfloat16)

        others = {
            "swiglu": lambda: {"up": like_x("up"), "bias": dense("bias", width)},
            "gelu": lambda: {"row_scale": dense("row_scale", slabs, rows)},
            "causal_conv1d": lambda: {
                "weight": dense("weight", width, 4),
                "history": dense("history", slabs, min(self.history, 6) if bench.smoke else self.history, width),
            },
            "rms_norm": lambda: {"weight": dense("weight", width)},
            "decay_gate": lambda: {"a_log": dense("a_log", width)},
        }
        arrays = {"x": like_x("x"), **others.get(self.op, dict)()}
        if self.live is not None:
            shares = torch.rand(slabs, generator=torch.Generator().manual_seed(SEED)) * 2 * self.live
            arrays["row_counts"] = (shares * rows).round().clamp(max=rows).int().to(bench.device)
        if self.backward:
            arrays["dy"] = bench.random("dy", shape, torch.float32 if self.op == "decay_gate" else torch.bfloat16)
        return arrays

    def bind(self, arrays: Arrays) -> Run:
        return partial(self._run, arrays)

    def _run(self, arrays: Arrays) -> list[torch.Tensor]:
        if self.op == "quantize":
            quantized = ca.identity.quantize(**arrays, format=ca.FP8(block="row"))
            return [quantized.data, quantized.scale]
        op = getattr(ca, self.op)
        if self.backward:
            grads = op.backward(**arrays)
            return [getattr(grads, name) for name in arrays if name not in ("dy", "row_counts")]
        return list(op(**arrays, return_history=True)) if self.op == "causal_conv1d" else [op(**arrays)]

    def check(self, arrays: Arrays, results: list[torch.Tensor], peer: bool = False) -> None:
        for number, (got, expected) in enumerate(zip(results, formula(self.op, **arrays), strict=True)):
            if expected.float().any() or got.float().any():
                check_norm(f"result {number}", got.float(), expected.float(), torch.bfloat16)


def draws() -> Iterator[Draw]:
    generator = random.Random(SEED)
    for number in range(COUNT):
        op, elements = list(FORMULAS)[number % len(FORMULAS)], int(2 ** generator.uniform(23, 25.5))
        width, slabs = generator.choice(WIDTHS), generator.choice((1, 3, 32))
        rows, history = elements // (width * slabs), 3
        match KINDS[number // len(FORMULAS) % len(KINDS)]:
            case "tiny slabs":
                rows = generator.choice((1, 2, 7))
                slabs = elements // (width * rows)
            case "huge" if op == "causal_conv1d":
                rows, history = 1, rows
            case "huge":
                slabs, rows = 1, generator.choice((1, 3))
                width = elements // rows
        order = (0, 1, 2) if generator.random() < 0.4 else tuple(generator.sample(range(3), 3))
        live = generator.choice((None, 0.02, 0.3)) if op in ("swiglu", "gelu", "quantize") else None
        backward = op != "quantize" and generator.random() < 0.5
        shape = slabs, rows, width
        gap = min(generator.choice((0, 0, 0, 1, 64)), shape[order[-1]] // 4)
        yield Draw(op, backward, shape, order, gap, live, history)


def cases(bench: Bench) -> Iterator[Case]:
    for draw in draws():
        rival = torch_compile(bench, draw, formula, draw.op)
        if bench.smoke:  # Tracing every draw would be most of a smoke run.
            rival = contender(rival.name, bench, draw, lambda arrays, op=draw.op: partial(formula, op, **arrays))
        measure = partial(bench.device_time, traffic=4 * math.prod(draw.shape))
        targets = (times_fastest_peer(2),)
        yield Case(draw.name, ours(bench, draw), measure, (rival,), targets, rounds=bench.rounds, crew=True)
