"""What the cases of a run share: the device, random inputs, the timer and the bandwidth."""

import contextlib
import gc
import math
import zlib
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import torch

from .harness import ROUNDS
from .measure import (
    GraphTimer,
    gpu_extra_megabytes,
    gpu_kept_megabytes,
    host_extra_megabytes,
    host_microseconds,
    kernel_microseconds,
    wall_microseconds,
)

# Below this traffic a kernel takes a few microseconds, and a graph needs many of them to hide its own launch.
SMALL_TRAFFIC = 32 << 20
# Each of the three arrays of the `add` that sets the limit. With less, its launch and its tail lower the figure.
LIMIT_BYTES = 3 << 29


class Bench:
    def __init__(self, smoke: bool, device: str = "cuda") -> None:
        self.smoke = smoke
        self.device = "cpu" if smoke else device
        self.rounds = 1 if smoke else ROUNDS
        self._pools: dict[tuple[str, torch.dtype], torch.Tensor] = {}
        self.rehearsing = False

    @property
    def card(self) -> str | None:
        return None if self.smoke else torch.cuda.get_device_name()

    def size(self, rows: int, width: int) -> tuple[int, int]:
        """The size to run at. A smoke run shrinks it, but keeps the width's remainder and so its alignment."""
        return (min(rows, 6), min(width, 64 + width % 32)) if self.smoke else (rows, width)

    def random(self, role: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Normal values with deviation 2, enough to reach the clamps. One buffer serves a role: never write to it."""
        key, count = (role, dtype), math.prod(shape)
        if key not in self._pools or self._pools[key].numel() < count:
            self._pools[key] = torch.empty(count, dtype=dtype, device=self.device)
            if not self.rehearsing:
                generator = torch.Generator(self.device).manual_seed(zlib.crc32(role.encode()))
                self._pools[key].normal_(0, 2, generator=generator)
        return self._pools[key][:count].view(shape)

    @contextlib.contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Inside, inputs are only allocated, which leaves the GPU idle."""
        pools, self._pools, self.rehearsing = self._pools, {}, True
        try:
            yield
        finally:
            self._pools, self.rehearsing = pools, False

    def release(self) -> None:
        """Give the inputs' and the graphs' memory back to the card."""
        self._pools.clear()
        vars(self).pop("_timer", None)
        if not self.smoke:
            gc.collect()  # Tracing leaves tensors in cycles.
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    @cached_property
    def _timer(self) -> GraphTimer:
        return GraphTimer()

    def device_time(self, run: Callable[[], Any], traffic: int) -> float:
        """Microseconds of GPU time per call."""
        if self.smoke:
            return self.wall_time(run)
        return self._timer.microseconds(run, calls=200 if traffic < SMALL_TRAFFIC else None)

    def kernel_time(self, run: Callable[[], Any]) -> float:
        """Microseconds of GPU time per call, for calls that a graph cannot capture."""
        return self.wall_time(run) if self.smoke else kernel_microseconds(run)

    def host_time(self, run: Callable[[], Any], calls: int) -> float:
        """Microseconds that a call takes of the host."""
        self.synchronize()
        return host_microseconds(run, calls)

    def queued_time(self, run: Callable[[], Any], steps: int = 5) -> float:
        """Microseconds per call of several in a row, until the GPU has finished: the slower of host and GPU counts."""

        def several() -> None:
            for _ in range(1 if self.smoke else steps):
                run()
            self.synchronize()

        return self.host_time(several, 1) / steps

    def synchronize(self) -> None:
        if not self.smoke:
            torch.cuda.synchronize()

    def wall_time(self, run: Callable[[], Any]) -> float:
        """Microseconds of wall-clock time per call."""
        return wall_microseconds(run, *((0.0, 1) if self.smoke else (0.05, 5)))

    def device_memory(self, run: Callable[[], Any]) -> float:
        """Megabytes that a call takes beyond its results."""
        return host_extra_megabytes(run) if self.smoke else gpu_extra_megabytes(run)

    def peak_memory(self, run: Callable[[], Any]) -> float:
        """Megabytes that a call takes, with its results."""
        return self.device_memory(run) + sum(array.nbytes for array in run().values()) / 1e6

    def kept_memory(self, run: Callable[[], Any]) -> float:
        """Megabytes that a call's results keep alive beside themselves."""
        return host_extra_megabytes(run) if self.smoke else gpu_kept_megabytes(run)

    def measure_bandwidth(self) -> float:
        """Bytes a second of a large `add`, in its faster dtype and its best round: the limit."""
        size = 1024 if self.smoke else LIMIT_BYTES
        buffers = [torch.empty(size, dtype=torch.uint8, device=self.device) for _ in range(3)]
        times = []
        for dtype in (torch.bfloat16, torch.float32):
            a, b, out = (buffer.view(dtype) for buffer in buffers)
            add = partial(torch.add, a.normal_(), b.normal_(), out=out)
            times += [self.device_time(add, 3 * size) for _ in range(self.rounds)]
        return 3 * size / min(times) * 1e6
