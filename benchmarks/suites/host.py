"""Host time of a small call. The contenders are lean closures: a microsecond counts here."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import cupy_act as ca

from .. import peers, xla
from ..activation import Arrays, Call
from ..autograd import step
from ..bench import Bench
from ..check import check_norm
from ..harness import OURS, Case, Contender, Trial, times_fastest_peer

ROWS, WIDTH, LAYERS, TAPS = 16, 1024, 8, 4
PLAIN = Call("swiglu", (ROWS, WIDTH), row_scale=False)
LOADED = replace(PLAIN, row_scale=True, bias=True, limit=3.3)
# Narrow, so that the GPU keeps up with the host at every row count from here on.
FIRST_ROWS, NARROW = 2049, 64

Function = Callable[..., torch.Tensor]


def _expression(x: torch.Tensor) -> torch.Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def _loaded(x: torch.Tensor, bias: torch.Tensor, row_scale: torch.Tensor) -> torch.Tensor:
    return ca.swiglu(x, bias=bias, row_scale=row_scale, limit=LOADED.limit)


def _liger_forward() -> Function:
    return peers.load(peers.LIGER).LigerSiLUMulFunction.apply


def _same_rows(name: str, bench: Bench, call: Call, load: Callable[[], Function]) -> Contender:
    def prepare() -> Trial:
        arrays = call.arrays(bench)
        return Trial(partial(load(), *arrays.values()), lambda y: call.check(arrays, {"y": y}, peer=name != OURS))

    return Contender(name, prepare)


def _new_rows(name: str, bench: Bench, call: Call, load: Callable[[], Function], calls: int) -> Contender:
    """Every call has a row count that none before it had, as an expert's input does."""

    def prepare() -> Trial:
        counts = range(FIRST_ROWS, FIRST_ROWS + calls + 1)
        whole = {
            "x": bench.random("x", (counts[-1], 2 * NARROW), call.dtype),
            "bias": bench.random("bias", (2 * NARROW,), call.dtype),
            "row_scale": bench.random("row_scale", (counts[-1],), torch.float32),
        }

        def cut(rows: int) -> Arrays:
            return {key: whole[key] if key == "bias" else whole[key][:rows] for key in names}

        names, function = list(call.arrays(bench)), load()
        arguments = iter([tuple(cut(rows).values()) for rows in counts])
        return Trial(lambda: function(*next(arguments)), lambda y: call.check(cut(len(y)), {"y": y}, peer=name != OURS))

    return Contender(name, prepare)


def _liger_step(bench: Bench, call: Call) -> Contender:
    """Its backward writes over the inputs, so it gets copies, and only its first call can be checked."""

    def load() -> Function:
        apply, copies = _liger_forward(), {}

        def forward(x: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
            if not copies:
                x.data, up.data = copies["x"], copies["up"] = x.detach().clone(), up.detach().clone()
            return apply(x, up)

        return forward

    return step("liger", bench, call, load, compile_seconds=1.0, compile_key="step")


def _halves(bench: Bench, dtype: torch.dtype = torch.bfloat16) -> list[torch.Tensor]:
    return [bench.random(role, (ROWS, WIDTH), dtype).clone() for role in ("x", "up")]


def _trial(run: Callable[[], Any], expected: torch.Tensor, dtype: torch.dtype = torch.bfloat16) -> Trial:
    """Only the first call is checked, since some write over their inputs."""
    return Trial(run, lambda result: check_norm("y", torch.from_dlpack(result), expected, dtype))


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


def _sliced(silu: Callable[[Any], Any], x: Any) -> Any:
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
        y = _sliced(F.silu, y @ weight.double())
    return x, weights, y


def _compiled(bench: Bench, activation: Callable[[Any], Any]) -> Trial:
    x, weights, expected = _chain_arrays(bench)
    function = peers.compiled(partial(_products, activation), bench.smoke)
    return _trial(partial(function, x, weights), expected)


def _jitted(bench: Bench, *, is_ours: bool) -> Trial:
    jax, (x, weights, expected) = xla.load_jax(), _chain_arrays(bench)
    bench.synchronize()
    function = jax.jit(partial(_products, ca.swiglu if is_ours else partial(_sliced, jax.nn.silu)))
    x, *weights = map(jax.numpy.from_dlpack, (x, *weights))
    return _trial(lambda: function(x, weights).block_until_ready(), expected)


def cases(bench: Bench) -> Iterator[Case]:
    rounds, calls = (2, 2) if bench.smoke else (10, 200)

    def case(name: str, ours: Contender, rivals: tuple[Contender, ...], ratio: float, calls: int = calls) -> Case:
        measure = partial(bench.host_time, calls=calls)
        return Case(name, ours, measure, rivals, (times_fastest_peer(ratio),), rounds=rounds)

    separate = replace(PLAIN, separate=True)
    silu = _same_rows("F.silu", bench, replace(PLAIN, op="silu"), lambda: F.silu)
    # The bar is always the bare expression, though cupy_act's call may do more.
    eager = _same_rows("eager", bench, PLAIN, lambda: _expression)
    liger = _same_rows("liger", bench, separate, _liger_forward)
    yield case("forward", _same_rows(OURS, bench, PLAIN, lambda: ca.swiglu), (silu, eager, liger), 1.75)
    yield case("forward/bias_scale_limit", _same_rows(OURS, bench, LOADED, lambda: _loaded), (eager,), 1)

    new_rows = partial(_new_rows, calls=rounds * calls)
    eager = new_rows("eager", bench, PLAIN, lambda: _expression)
    yield case("forward/new_rows", new_rows(OURS, bench, PLAIN, lambda: ca.swiglu), (eager,), 1)
    yield case("forward/new_rows/bias_scale_limit", new_rows(OURS, bench, LOADED, lambda: _loaded), (eager,), 1)

    compiled = partial(peers.compiled, _expression, bench.smoke)
    rivals = (
        step("eager", bench, PLAIN, lambda: _expression),
        _liger_step(bench, separate),
        step("torch.compile", bench, PLAIN, compiled, **peers.compiler_warmup(bench, "step")),
    )
    yield case("autograd", step(OURS, bench, PLAIN, lambda: ca.swiglu), rivals, 1, max(calls // 4, 1))

    def of(name: str, prepare: Callable[..., Trial], **options: Any) -> Contender:
        return Contender(name, partial(prepare, bench, **options))

    yield case("out/in_place", of(OURS, _in_place), (silu,), 2.2)
    yield case("out/convolution_step", of(OURS, _conv_step), (silu,), 3)
    yield case("out/cupy", of(OURS, _in_cupy, is_ours=True), (of("a * u", _in_cupy, is_ours=False),), 1.4)
    ours = of(OURS, _compiled, activation=ca.swiglu)
    inductor = of("torch.compile", _compiled, activation=partial(_sliced, F.silu))
    yield case("eight_products/compiled", ours, (inductor,), 1.25, max(calls // 8, 1))
    yield case("eight_products/jax.jit", of(OURS, _jitted, is_ours=True), (of("xla", _jitted, is_ours=False),), 1.18)
