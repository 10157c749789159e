"""Backward with the gradients of learnable parameters, and a formula of two inputs."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

import cupy_act as ca

from .. import peers
from ..activation import ALIGNED_SHAPES, Arrays, Call, timed_case
from ..bench import Bench
from ..check import check_elements, check_norm, sample_rows
from ..harness import OURS, Case, Contender, Trial, share_of_limit, times_fastest_peer

SHAPE = ALIGNED_SHAPES[0]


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


def _backward_case(bench: Bench, op: str, per_column: bool) -> Case:
    def arrays() -> Arrays:
        rows, width = bench.size(*SHAPE)
        shape = (width,) if per_column else (1,)
        parameters = {name: 0.5 + bench.random(name, shape, torch.float32).abs() / 4 for name in BACKWARDS[op][1]}
        return {name: bench.random(name, (rows, width), torch.bfloat16) for name in ("dy", "x")} | parameters

    def check(given: Arrays, results: Arrays) -> None:
        rows = sample_rows(len(given["x"]), given["x"].device)
        for name, expected in gradients(op, torch.float64, **given).items():
            if name == "x":
                check_elements("dx", results[name][rows], expected[rows])
            else:
                check_norm(f"d{name}", results[name], expected, torch.float16)  # One sum may cancel almost wholly.

    def ours() -> Trial:
        given, backward = arrays(), ca.get(op).backward
        return Trial(lambda: backward(**given), lambda grads: check(given, {"x": grads.x, **grads.parameters}))

    def compiled() -> Trial:
        given = arrays()
        return Trial(partial(peers.compiled(gradients, bench.smoke), op, torch.float32, **given), partial(check, given))

    traffic, key = 3 * 2 * SHAPE[0] * SHAPE[1], (op, per_column)
    return Case(
        f"{op}/{'per_column' if per_column else 'one_value'}/bwd",
        Contender(OURS, ours, compile_seconds=0.5, compile_key=key),
        partial(bench.device_time, traffic=traffic),
        (Contender("torch.compile", compiled, **peers.compiler_warmup(bench, key)),),
        (share_of_limit(0.88), times_fastest_peer(1)),
        traffic=traffic,
        rounds=bench.rounds,
    )


def _spelled_out(bench: Bench, call: Call) -> Trial:
    op, arrays = ca.define("spelled_out", lambda x, up: x * ca.math.sigmoid(x) * up), call.arrays(bench)

    def backward() -> Arrays:
        return {"x": op.backward(arrays["dy"], arrays["x"]).x}

    return Trial(backward if call.backward else lambda: {"y": op(arrays["x"])}, partial(call.check, arrays))


def cases(bench: Bench) -> Iterator[Case]:
    for op, per_column in itertools.product(BACKWARDS, (False, True)):
        yield _backward_case(bench, op, per_column)
    for call in (Call("swiglu", SHAPE, backward, row_scale=False) for backward in (False, True)):
        case = timed_case(bench, call, (times_fastest_peer(1.03),), prefix="two_inputs/")
        defined = replace(case.ours, prepare=partial(_spelled_out, bench, call), compile_key=("two inputs", call))
        yield replace(case, ours=defined, peers=(replace(case.ours, name="built-in", preload=None),))
