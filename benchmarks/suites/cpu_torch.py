"""Forward and backward on CPU tensors, beside PyTorch's own operations in eager mode. Both have one thread."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import cupy_act as ca

from ..bench import Bench
from ..check import check_norm
from ..harness import OURS, Case, Contender, Trial, times_fastest_peer

SHAPE = (1024, 2048)
THEIRS: dict[str, Callable[..., torch.Tensor]] = {
    "swiglu": lambda x, up: F.silu(x) * up,
    "geglu": lambda x, up: F.gelu(x) * up,
    "reglu": lambda x, up: F.relu(x) * up,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "leaky_relu": F.leaky_relu,
    "hardswish": F.hardswish,
    "sigmoid": torch.sigmoid,
    "softplus": F.softplus,
    "mish": F.mish,
}
SWIGLU_TARGETS = {torch.float32: 2, torch.bfloat16: 3}


def _step(function: Callable[..., torch.Tensor], dy: torch.Tensor, *inputs: torch.Tensor) -> list[torch.Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    y = function(*leaves)
    return [y.detach(), *torch.autograd.grad(y, leaves, dy)]


def _trial(bench: Bench, op: str, dtype: torch.dtype, function: Callable[..., torch.Tensor]) -> Trial:
    names = ("dy", "x", "up") if ca.get(op).is_gated else ("dy", "x")
    arrays = [bench.random(name, bench.size(*SHAPE), dtype, "cpu") for name in names]

    def check(results: list[torch.Tensor]) -> None:
        expected = _step(THEIRS[op], *(array.double() for array in arrays))
        for name, got, wanted in zip(("y", "dx", "dup"), results, expected, strict=False):
            check_norm(name, got, wanted, dtype)

    return Trial(partial(_step, function, *arrays), check)


def cases(bench: Bench) -> Iterator[Case]:
    def with_one_thread(run: Callable[[], Any]) -> float:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return bench.wall_time(run)
        finally:
            torch.set_num_threads(threads)

    for op, dtype in itertools.product(THEIRS, SWIGLU_TARGETS):
        ours = Contender(OURS, partial(_trial, bench, op, dtype, ca.get(op)))
        eager = Contender("eager", partial(_trial, bench, op, dtype, THEIRS[op]))
        target = times_fastest_peer(SWIGLU_TARGETS[dtype] if op == "swiglu" else 5)
        name = f"{op}/{str(dtype).removeprefix('torch.')}"
        yield Case(name, ours, with_one_thread, (eager,), (target,), needs_gpu=False, rounds=bench.rounds)
        if op == "swiglu":
            yield Case(f"{name}/all_threads", ours, bench.wall_time, (eager,), needs_gpu=False, rounds=bench.rounds)
