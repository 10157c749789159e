"""Host time of the small calls that are not the plainest: into buffers, from CuPy, and inside a compiler's graph."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import cupy_act as ca

from .. import peers, xla
from ..bench import Bench
from ..check import check_norm
from ..harness import OURS, Case, Contender, Trial, times_fastest_peer

ROWS, WIDTH, LAYERS, TAPS = 16, 1024, 8, 4


def _halves(bench: Bench, dtype: torch.dtype = torch.bfloat16) -> list[torch.Tensor]:
    return [bench.random(role, (ROWS, WIDTH), dtype).clone() for role in ("x", "up")]


def _trial(run: Callable[[], Any], expected: torch.Tensor, dtype: torch.dtype = torch.bfloat16) -> Trial:
    """Only the first call is checked, since some write over their inputs."""
    return Trial(run, lambda result: check_norm("y", torch.from_dlpack(result), expected, dtype))


def _silu(bench: Bench) -> Trial:
    x, _ = _halves(bench)
    return _trial(partial(F.silu, x), F.silu(x.double()))


def _in_place(bench: Bench) -> Trial:
    a, u = _halves(bench)
    return _trial(partial(ca.swiglu, a, u, out=a), F.silu(a.double()) * u)


def _conv_step(bench: Bench) -> Trial:
    x, weight = _halves(bench)[0][:, None], bench.random("weight", (WIDTH, TAPS), torch.bfloat16)
    bias, history = bench.random("bias", (WIDTH,), x.dtype), bench.random("history", (ROWS, TAPS - 1, WIDTH), x.dtype)
    history, window = history.clone(), torch.cat((history, x), 1).double()
    expected = F.silu((window * weight.T).sum(1, keepdim=True) + bias)
    return _trial(partial(ca.causal_conv1d, x, weight, bias, history=history, history_out=history), expected)


def _in_cupy(bench: Bench, *, is_ours: bool) -> Trial:
    gate, up = _halves(bench, torch.float32)
    a, u = map(peers.load("numpy" if bench.smoke else "cupy").from_dlpack, (gate, up))
    if is_ours:
        return _trial(partial(ca.swiglu, a, u, out=a.copy()), F.silu(gate.double()) * up, gate.dtype)
    return _trial(partial(a.__mul__, u), gate.double() * up, gate.dtype)


def _products(activation: Callable[[Any], Any], x: Any, weights: list[Any]) -> Any:
    for weight in weights:
        x = activation(x @ weight)
    return x


def _expression(silu: Callable[[Any], Any], x: Any) -> Any:
    width = x.shape[-1] // 2
    return silu(x[:, :width]) * x[:, width:]


def _chain_arrays(bench: Bench) -> tuple[torch.Tensor, list[torch.Tensor], torch.Tensor]:
    """x, the weights, and the result. With random weights each layer would double the error of the one before.

    So every gate is a multiple of x's first column, and that column is held at 1, where its own formula is flat.
    """
    x, weights = _halves(bench)[0], []
    x[:, 0] = 1
    y = x.double()
    for layer in range(2 if bench.smoke else LAYERS):
        weight = bench.random(f"weight{layer}", (WIDTH, 2 * WIDTH), x.dtype) / (2 * WIDTH**0.5)
        weight[:, : WIDTH + 1] = 0
        weight[0, 0], weight[0, WIDTH], weight[0, 1:WIDTH] = -2.22, -4.59, 1.28
        weights.append(weight)
        y = _expression(F.silu, y @ weight.double())
    return x, weights, y


def _compiled(bench: Bench, activation: Callable[[Any], Any]) -> Trial:
    x, weights, expected = _chain_arrays(bench)
    function = peers.compiled(partial(_products, activation), bench.smoke)
    return _trial(partial(function, x, weights), expected)


def _jitted(bench: Bench, *, is_ours: bool) -> Trial:
    jax, (x, weights, expected) = xla.load_jax(), _chain_arrays(bench)
    bench.synchronize()
    function = jax.jit(partial(_products, ca.swiglu if is_ours else partial(_expression, jax.nn.silu)))
    x, *weights = map(jax.numpy.from_dlpack, (x, *weights))
    return _trial(lambda: function(x, weights).block_until_ready(), expected)


def cases(bench: Bench) -> Iterator[Case]:
    rounds, calls = (2, 2) if bench.smoke else (10, 200)

    def case(name: str, ours: Any, rival: str, theirs: Any, ratio: float, calls: int = calls) -> Case:
        contenders = Contender(OURS, partial(ours, bench)), Contender(rival, partial(theirs, bench))
        measure = partial(bench.host_time, calls=calls)
        return Case(name, contenders[0], measure, contenders[1:], (times_fastest_peer(ratio),), rounds=rounds)

    yield case("out/in_place", _in_place, "F.silu", _silu, 2.2)
    yield case("out/convolution_step", _conv_step, "F.silu", _silu, 3)
    yield case("out/cupy", partial(_in_cupy, is_ours=True), "a * u", partial(_in_cupy, is_ours=False), 1.4)
    ours, inductor = (partial(_compiled, activation=f) for f in (ca.swiglu, partial(_expression, F.silu)))
    yield case("eight_products/compiled", ours, "torch.compile", inductor, 1.25, max(calls // 8, 1))
    yield case("eight_products/jax.jit", partial(_jitted, is_ours=True), "xla", partial(_jitted, is_ours=False), 1.18)
