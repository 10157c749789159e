"""Runs a module's own code beside ours on tiny tensors, for the parts that a trace cannot show."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_TOLERANCE = 1e-4  # of a row's largest value, in float32


@contextlib.contextmanager
def apart() -> Iterator[torch.Generator]:
    """On the CPU in float32, whatever the caller has set, and without drawing the caller's random numbers."""
    with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False), torch.random.fork_rng(devices=[]):
        yield torch.Generator().manual_seed(0)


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
