"""Runs a module's own code beside ours on tiny tensors, for the parts that a trace cannot show."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

_TOLERANCE = 1e-4  # of a row's largest value, in float32


def run_isolated(probe: Callable[[torch.Generator], None]) -> None:
    """Runs it in a new thread, where none of the caller's modes is on: autocast, fake tensors, checkpointing.

    It gets a generator of its own, so that the caller's random numbers stay as they are.
    """

    def run() -> None:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            probe(torch.Generator().manual_seed(0))

    with ThreadPoolExecutor(1) as thread:
        thread.submit(run).result()


def random(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32)


def of_many_magnitudes(width: int, generator: torch.Generator) -> Tensor:
    """Rows from about 0.01 to 100,000, so that any clamp acts."""
    return random(generator, 16, width) * torch.logspace(-2, 5, 16, dtype=torch.float32)[:, None]


def agree(ours: Any, theirs: Any) -> bool:
    if not (isinstance(ours, Tensor) and isinstance(theirs, Tensor) and ours.shape == theirs.shape):
        return False
    is_finite = theirs.isfinite().all(-1)
    error, size = (ours - theirs).abs().amax(-1), theirs.abs().amax(-1)
    return bool(is_finite.any() and (error <= _TOLERANCE * size)[is_finite].all())
