"""What the cases of a run share: the device, random inputs, the timer and the bandwidth."""

import math
import zlib
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from .measure import GraphTimer, gpu_extra_megabytes, host_extra_megabytes, wall_microseconds

# Below this traffic a kernel takes a few microseconds, and a graph needs many of them to hide its own launch.
SMALL_TRAFFIC = 32 << 20


class Bench:
    def __init__(self, smoke: bool) -> None:
        self.smoke = smoke
        self.device = "cpu" if smoke else "cuda"
        self._pools: dict[tuple[str, torch.dtype, str], torch.Tensor] = {}

    def size(self, rows: int, width: int) -> tuple[int, int]:
        """The size to run at. A smoke run shrinks it, but keeps the width's remainder and so its alignment."""
        return (min(rows, 6), min(width, 64 + width % 32)) if self.smoke else (rows, width)

    def random(self, role: str, shape: tuple[int, ...], dtype: torch.dtype, device: str | None = None) -> torch.Tensor:
        """Normal values with deviation 2, enough to reach the clamps. One buffer serves a role: never write to it."""
        device = device or self.device
        key, count = (role, dtype, device), math.prod(shape)
        if key not in self._pools or self._pools[key].numel() < count:
            generator = torch.Generator(device).manual_seed(zlib.crc32(role.encode()))
            self._pools[key] = torch.empty(count, dtype=dtype, device=device).normal_(0, 2, generator=generator)
        return self._pools[key][:count].view(shape)

    @cached_property
    def _timer(self) -> GraphTimer:
        return GraphTimer()

    def device_time(self, run: Callable[[], Any], traffic: int) -> float:
        """Microseconds of GPU time per call."""
        if self.smoke:
            return self.wall_time(run)
        return self._timer.microseconds(run, calls=200 if traffic < SMALL_TRAFFIC else None)

    def wall_time(self, run: Callable[[], Any]) -> float:
        """Microseconds of wall-clock time per call."""
        return wall_microseconds(run, *((0.0, 1) if self.smoke else (0.05, 5)))

    def device_memory(self, run: Callable[[], Any]) -> float:
        """Megabytes that a call takes beyond its results."""
        return host_extra_megabytes(run) if self.smoke else gpu_extra_megabytes(run)

    def measure_bandwidth(self) -> float:
        """Bytes a second of a large `add`: the limit. The best of three timings, as the first wakes the clocks."""
        shape = self.size(1 << 14, 1 << 14)
        a, b = (self.random(role, shape, torch.float32) for role in ("x", "dy"))
        out = torch.empty_like(a)
        traffic = 3 * a.nbytes
        best = min(self.device_time(lambda: torch.add(a, b, out=out), traffic) for _ in range(3))
        return traffic / best * 1e6
