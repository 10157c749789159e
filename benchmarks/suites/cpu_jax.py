"""`jax.jit` on the CPU, beside XLA's own fusion of the plain formula."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import cupy_act as ca

from .. import xla
from ..activation import Call
from ..bench import Bench
from ..harness import OURS, Case, times_fastest_peer

SHAPE = (1024, 2048)


def _plain(op: str, x: Any, bias: Any = None) -> Any:
    jax = xla.load_jax()
    a, u = jax.numpy.split(x.astype("float32") if bias is None else x.astype("float32") + bias, 2, -1)
    function: Callable[[Any], Any] = jax.nn.silu if op == "swiglu" else partial(jax.nn.gelu, approximate=False)
    return (function(a) * u).astype(x.dtype)


def cases(bench: Bench) -> Iterator[Case]:
    for op in ("swiglu", "geglu"):
        for dtype in (torch.float32, torch.bfloat16):
            for bias in (False, True):
                forward = Call(op, SHAPE, dtype=dtype, row_scale=False, bias=bias)
                for call in (forward, replace(forward, backward=True)):
                    jitted = partial(xla.jitted, bench=bench, call=call, device="cpu")
                    yield Case(
                        f"{op}/{call.name.replace('bwd', 'fwd+bwd')}",
                        jitted(OURS, forward=getattr(ca, op)),
                        bench.wall_time,
                        (jitted("xla", forward=partial(_plain, op)),),
                        (times_fastest_peer(1.5),),
                        needs_gpu=False,
                        rounds=bench.rounds,
                    )
