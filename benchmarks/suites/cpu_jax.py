"""`jax.jit` on the CPU at 1024 x 2048, beside XLA's own fusion of the plain formula."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import cupy_act as ca

from .. import xla
from ..activation import Call
from ..bench import Bench
from ..harness import OURS, Case, times_fastest_peer
from . import deltanet

ROWS, WIDTH = 1024, 2048


def _gated(op: str, x: Any, bias: Any = None) -> Any:
    jax = xla.load_jax()
    a, u = jax.numpy.split(x.astype("float32") if bias is None else x.astype("float32") + bias, 2, -1)
    return ((jax.nn.silu(a) if op == "swiglu" else jax.nn.gelu(a, approximate=False)) * u).astype(x.dtype)


def _conv(x: Any, weight: Any, bias: Any) -> Any:
    jax = xla.load_jax()
    padded = jax.numpy.pad(x.astype("float32"), ((0, 0), (deltanet.TAPS - 1, 0), (0, 0)))
    taps = (padded[:, tap : tap + x.shape[1]] * weight[:, tap] for tap in range(deltanet.TAPS))
    return jax.nn.silu(sum(taps) + bias).astype(x.dtype)


def _gated_norm(x: Any, gate: Any, weight: Any) -> Any:
    jax, wide = xla.load_jax(), x.astype("float32")
    normed = wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + deltanet.EPS)
    return (normed * weight * jax.nn.silu(gate.astype("float32"))).astype(x.dtype)


def cases(bench: Bench) -> Iterator[Case]:
    host = Bench(bench.smoke)
    host.device = "cpu"

    def case(name: str, call: Any, plain: Callable[..., Any], with_y: bool) -> Case:
        jitted = partial(xla.jitted, bench=host, call=call, with_y=with_y)
        ours, fusion = jitted(OURS, forward=getattr(ca, call.op)), jitted("xla", forward=plain)
        targets = (times_fastest_peer(1.5),)
        return Case(name, ours, bench.wall_time, (fusion,), targets, needs_gpu=False, rounds=bench.rounds)

    either = (False, True)
    for op, dtype, bias, backward in itertools.product(
        ("swiglu", "geglu"), (torch.float32, torch.bfloat16), either, either
    ):
        call = Call(op, (ROWS, WIDTH), backward, dtype, row_scale=False, bias=bias)
        yield case(f"{op}/{call.name.replace('bwd', 'fwd+bwd')}", call, partial(_gated, op), with_y=True)
    for (op, plain), backward in itertools.product(((deltanet.CONV, _conv), (deltanet.GATED, _gated_norm)), either):
        other = deltanet.Call(op, backward, tokens=ROWS // deltanet.BATCH, all_columns=WIDTH)
        yield case(other.name, other, plain, with_y=False)
