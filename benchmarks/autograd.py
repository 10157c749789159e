"""A forward and a backward pass through PyTorch's autograd, as a contender."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

import cupy_act as ca

from .activation import Arrays, Call
from .bench import Bench
from .harness import OURS, Contender, Trial

Forward = Callable[..., torch.Tensor]


def swiglu(**arrays: torch.Tensor) -> torch.Tensor:
    """A function of its own, for torch.compile to trace."""
    return ca.swiglu(**arrays)


def leaves_of(arrays: Arrays) -> Arrays:
    return {name: array.detach().requires_grad_() for name, array in arrays.items() if name != "dy"}


def differentiated(y: torch.Tensor, dy: torch.Tensor, leaves: Arrays) -> Arrays:
    """y, and each leaf's gradient under its name."""
    return {"y": y.detach(), **dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), dy), strict=True))}


def check_step(call: Call, arrays: Arrays, results: Arrays, *, peer: bool = False) -> None:
    """`results` has y and, if `arrays` has dy, the gradients."""
    call.check({name: array for name, array in arrays.items() if name != "dy"}, results, peer=peer)
    if "dy" in arrays:
        call.check(arrays, results, peer=peer)


def step(name: str, bench: Bench, call: Call, load: Callable[[], Forward], **warmup: Any) -> Contender:
    """`load()` gives the forward function, which takes the arrays by name."""
    call = replace(call, backward=True)

    def prepare() -> Trial:
        arrays, forward = call.arrays(bench), load()
        leaves, dy = leaves_of(arrays), arrays["dy"]
        inputs = tuple(leaves.values())

        def run() -> tuple[torch.Tensor, ...]:
            y = forward(**leaves)
            return y, *torch.autograd.grad(y, inputs, dy)

        def check(results: tuple[torch.Tensor, ...]) -> None:
            named = dict(zip(("y", *leaves), map(torch.detach, results), strict=True))
            check_step(call, arrays, named, peer=name != OURS)

        return Trial(run, check)

    return Contender(name, prepare, **warmup)
