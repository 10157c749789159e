"""The CPU: NumPy beside the plain expression, PyTorch beside its own eager operations, and JAX beside XLA's fusion."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import cupy_act as ca

from .. import xla
from ..activation import Arrays, Call
from ..autograd import differentiated, leaves_of
from ..bench import Bench
from ..check import check_norm
from ..harness import OURS, Case, Contender, Trial, at_most, times_fastest_peer
from ..measure import host_extra_megabytes
from . import deltanet

ROWS, WIDTH = SHAPE = (1024, 2048)
NUMPY_SHAPES = ((16, 14336), (512, 768), (4096, 2048))
# At each of these a single float32 temporary of y's size is over the bound.
MEMORY_SHAPES = ((8448, 2048), (1, 17 << 20), (17 << 18, 4))
EAGER: dict[str, Callable[..., torch.Tensor]] = {
    "swiglu": lambda x, up: F.silu(x) * up,
    "geglu": lambda x, up: F.gelu(x) * up,
    "reglu": lambda x, up: F.relu(x) * up,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    **{op: getattr(F, op) for op in ("silu", "gelu", "relu", "leaky_relu", "hardswish", "sigmoid", "softplus", "mish")},
}

cpu_case = partial(Case, needs_gpu=False)


def _expression(x: np.ndarray, row_scale: np.ndarray | None = None) -> Arrays:
    a, u = np.split(x, 2, axis=-1)
    y = a / (1 + np.exp(-a)) * u
    return {"y": y if row_scale is None else y * row_scale[:, None]}


def numpy_cases(bench: Bench) -> Iterator[Case]:
    host, swiglu = Bench(bench.smoke, "cpu"), partial(Call, "swiglu", dtype=torch.float32)

    def in_numpy(name: str, call: Call) -> Contender:
        def prepare() -> Trial:
            tensors = call.arrays(host)
            arrays = {key: tensor.numpy() for key, tensor in tensors.items()}
            run = call.bind(arrays) if name == OURS else partial(_expression, **arrays)
            return Trial(run, partial(call.check, tensors))

        return Contender(name, prepare)

    for call in (swiglu(shape, row_scale=row_scale) for shape in NUMPY_SHAPES for row_scale in (True, False)):
        ours, plain = in_numpy(OURS, call), in_numpy("expression", call)
        yield cpu_case(f"time/{call.name}", ours, bench.wall_time, (plain,), (times_fastest_peer(1),))
    for call in (*map(swiglu, MEMORY_SHAPES), swiglu(MEMORY_SHAPES[0], backward=True)):
        ours = in_numpy(OURS, call)
        yield cpu_case(f"temporaries/{call.name}", ours, host_extra_megabytes, targets=(at_most(64),), unit="MB")


def _step(function: Callable[..., torch.Tensor], arrays: Arrays) -> Arrays:
    leaves = leaves_of(arrays)
    return differentiated(function(*leaves.values()), arrays["dy"], leaves)


def _step_trial(bench: Bench, op: str, dtype: torch.dtype, function: Callable[..., torch.Tensor]) -> Trial:
    names = ("dy", "x", "up") if ca.get(op).is_gated else ("dy", "x")
    arrays = {name: bench.random(name, bench.size(*SHAPE), dtype) for name in names}

    def check(results: Arrays) -> None:
        for name, expected in _step(EAGER[op], {name: array.double() for name, array in arrays.items()}).items():
            check_norm(name, results[name], expected, dtype)

    return Trial(partial(_step, function, arrays), check)


def torch_cases(bench: Bench) -> Iterator[Case]:
    host = Bench(bench.smoke, "cpu")

    def with_one_thread(run: Callable[[], Any]) -> float:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return bench.wall_time(run)
        finally:
            torch.set_num_threads(threads)

    for op, (dtype, swiglu_target) in itertools.product(EAGER, ((torch.float32, 2), (torch.bfloat16, 3))):
        ours = Contender(OURS, partial(_step_trial, host, op, dtype, ca.get(op)))
        eager = Contender("eager", partial(_step_trial, host, op, dtype, EAGER[op]))
        name, target = f"{op}/{str(dtype).removeprefix('torch.')}", swiglu_target if op == "swiglu" else 5
        yield cpu_case(name, ours, with_one_thread, (eager,), (times_fastest_peer(target),), rounds=bench.rounds)
        if op == "swiglu":
            yield cpu_case(f"{name}/all_threads", ours, bench.wall_time, (eager,), rounds=bench.rounds)


def _conv(x: Any, weight: Any, bias: Any) -> Any:
    jax = xla.load_jax()
    padded = jax.numpy.pad(x.astype("float32"), ((0, 0), (deltanet.TAPS - 1, 0), (0, 0)))
    taps = (padded[:, tap : tap + x.shape[1]] * weight[:, tap] for tap in range(deltanet.TAPS))
    return jax.nn.silu(sum(taps) + bias).astype(x.dtype)


def _gated_norm(x: Any, gate: Any, weight: Any) -> Any:
    jax, wide = xla.load_jax(), x.astype("float32")
    normed = wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + deltanet.EPS)
    return (normed * weight * jax.nn.silu(gate.astype("float32"))).astype(x.dtype)


def jax_cases(bench: Bench) -> Iterator[Case]:
    host, either = Bench(bench.smoke, "cpu"), (False, True)

    def case(name: str, call: Any, plain: Callable[..., Any], with_y: bool) -> Case:
        jitted = partial(xla.jitted, bench=host, call=call, with_y=with_y)
        ours, fusion = jitted(OURS, forward=getattr(ca, call.op)), jitted("xla", forward=plain)
        return cpu_case(name, ours, bench.wall_time, (fusion,), (times_fastest_peer(1.5),), rounds=bench.rounds)

    ops = (("swiglu", False), ("swiglu", True), ("geglu", False))
    for (op, bias), dtype, backward in itertools.product(ops, (torch.float32, torch.bfloat16), either):
        call = Call(op, SHAPE, backward, dtype, row_scale=False, bias=bias)
        yield case(f"{op}/{call.name.replace('bwd', 'fwd+bwd')}", call, partial(xla.plain_gated, op), with_y=True)
    for (op, plain), backward in itertools.product(((deltanet.CONV, _conv), (deltanet.GATED, _gated_norm)), either):
        other = deltanet.Call(op, backward, tokens=ROWS // deltanet.BATCH, all_columns=WIDTH)
        yield case(other.name, other, plain, with_y=False)
