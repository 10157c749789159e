"""Backward with the gradients of learnable parameters, and a formula of two inputs."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

import cupy_act as ca

from ..activation import ALIGNED_SHAPES, Arrays, Run, bind_op
from ..bench import Bench
from ..cases import timed, torch_compile
from ..check import check_elements, check_norm, pieces, sample_rows
from ..harness import Case, share_of_limit, times_fastest_peer
from .defined import beside_built_in

ROWS, WIDTH = ALIGNED_SHAPES[0]


# The peers: each backward written out, so that the compiler sees dx and the sums together and saves nothing.


def _leaky_relu(dy, x, slope):
    return torch.where(x > 0, dy, dy * slope), torch.where(x > 0, 0, dy * x)


def _xielu(dy, x, alpha_p, alpha_n):
    grown = torch.expm1(x.clamp(max=-1e-6))
    slope = torch.where(x > 0, 2 * alpha_p * x, alpha_n * torch.where(x <= -1e-6, grown, -1))
    return dy * (0.5 + slope), torch.where(x > 0, dy * x * x, 0), torch.where(x > 0, 0, dy * (grown - x))


def _snake(dy, x, alpha, beta):
    r, double = 1 / (beta + 1e-9), torch.sin(2 * alpha * x)
    return dy * (1 + alpha * r * double), dy * x * r * double, -dy * (r * torch.sin(alpha * x)) ** 2


BACKWARDS = {
    "leaky_relu": (_leaky_relu, ("slope",)),
    "xielu": (_xielu, ("alpha_p", "alpha_n")),
    "snake": (_snake, ("alpha", "beta")),
}


def gradients(op: str, math: torch.dtype, dy: torch.Tensor, x: torch.Tensor, **parameters: torch.Tensor) -> Arrays:
    dx, *terms = BACKWARDS[op][0](dy.to(math), x.to(math), **{name: p.to(math) for name, p in parameters.items()})
    sums = {name: each.sum_to_size(p.shape) for (name, p), each in zip(parameters.items(), terms, strict=True)}
    return {"x": dx if math == torch.float64 else dx.to(x.dtype), **sums}


@dataclass(frozen=True)
class Learned:
    op: str
    per_column: bool
    rows: int = ROWS

    @property
    def name(self) -> str:
        return f"{self.op}/{'per_column' if self.per_column else 'one_value'}/bwd"

    @property
    def traffic(self) -> int:
        return 3 * 2 * self.rows * WIDTH

    def arrays(self, bench: Bench) -> Arrays:
        rows, width = bench.size(self.rows, WIDTH)
        shape = (width,) if self.per_column else (1,)
        parameters = {name: 0.5 + bench.random(name, shape, torch.float32).abs() / 4 for name in BACKWARDS[self.op][1]}
        return {name: bench.random(name, (rows, width), torch.bfloat16) for name in ("dy", "x")} | parameters

    def bind(self, arrays: Arrays) -> Run:
        return bind_op(ca.get(self.op), arrays)

    def check(self, arrays: Arrays, results: Arrays, peer: bool = False) -> None:
        def exact(rows: torch.Tensor | slice) -> Arrays:
            return gradients(self.op, torch.float64, **arrays | {name: arrays[name][rows] for name in ("dy", "x")})

        sample = sample_rows(len(arrays["x"]), arrays["x"].device)
        check_elements("dx", results["x"][sample], exact(sample)["x"])
        for name in BACKWARDS[self.op][1]:
            expected = sum(exact(rows)[name] for rows in pieces(arrays["x"]))
            check_norm(f"d{name}", results[name], expected, torch.float16)  # One sum may cancel almost wholly.


def cases(bench: Bench) -> Iterator[Case]:
    for job in itertools.starmap(Learned, itertools.product(BACKWARDS, (False, True))):
        rival = torch_compile(bench, job, gradients, job.op, torch.float32)
        yield timed(bench, job, share_of_limit(0.88), times_fastest_peer(1), rivals=[rival])
    yield from (beside_built_in(bench, "two_inputs", "swiglu", backward) for backward in (False, True))
