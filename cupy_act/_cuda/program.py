"""A plan made ready to launch: its kernels loaded and its parameters packed but for the addresses."""

import ctypes
import operator
import struct
import threading
from collections.abc import Sequence
from typing import Any

from .._core.plan import ROWS, Launch, Plan
from .gpu import Device

_PARAMETER_BYTES = 4096  # CUDA's limit
_MOST_BLOCKS = 2**31 - 1  # likewise


class _Staging(threading.local):
    """Where parameters wait for the driver. One per thread, because a launch releases the GIL."""

    def __init__(self) -> None:
        buffer = ctypes.create_string_buffer(_PARAMETER_BYTES)
        self.arguments = ctypes.c_void_p(ctypes.addressof(buffer))
        self.both = memoryview(buffer), ctypes.addressof(self.arguments)


_staging = _Staging()


class Program:
    __slots__ = ("_known", "_prepared", "_steps", "device")

    def __init__(self, plan: Plan, names: Sequence[str], device: Device) -> None:
        """`names` is the order in which `launch` will get the arrays' addresses."""
        self.device = device
        self._known: list[Any] = [plan.rows]
        position = {name: i for i, name in enumerate([*names, ROWS])}
        self._prepared = [(launch.blocks, self._prepare(launch, position)) for launch in plan.launches]
        self._set_grids(plan.rows)

    def _prepare(self, launch: Launch, position: dict[str, int]) -> tuple[Any, ...]:
        if launch.kernel.size > _PARAMETER_BYTES:
            raise ValueError("cupy_act: the arrays have too many axes with unrelated strides; make them contiguous")
        layout, picks = "", []
        for part in launch.parts:
            if isinstance(part, str):
                layout += "Q"
                picks.append(position[part])
            else:
                layout += f"{len(part)}s"
                picks.append(position[ROWS] + len(self._known))
                self._known.append(part)
        pack, pick = struct.Struct(layout).pack_into, operator.itemgetter(*picks)
        return self.device.load(launch.kernel), *launch.threads, launch.shared_bytes, pack, pick

    def _set_grids(self, rows: int) -> None:
        self._steps: list[Any] = []
        for blocks_for, prepared in self._prepared:
            if (blocks := blocks_for(rows)) > _MOST_BLOCKS:
                raise ValueError(f"cupy_act: a launch has at most {_MOST_BLOCKS} blocks, but x needs {blocks}; split x")
            if blocks:
                self._steps.append((blocks, prepared))

    def stretched(self, old_size: int, new_size: int) -> "Program":
        """The same program for another size of x's first axis."""
        other = object.__new__(Program)
        other.device, other._prepared, other._known = self.device, self._prepared, self._known.copy()
        other._known[0] = rows = self._known[0] // old_size * new_size
        other._set_grids(rows)
        return other

    def launch(self, addresses: list[Any], stream: int) -> None:
        """The device's context must be current."""
        buffer, arguments = _staging.both
        values = addresses + self._known
        for blocks, (function, across, down, shared_bytes, pack, pick) in self._steps:
            pack(buffer, 0, *pick(values))
            self.device.launch(function, blocks, 1, 1, across, down, 1, shared_bytes, stream, arguments, 0)
