"""A plan made ready to launch: its kernels loaded and its parameters packed but for the addresses."""

import ctypes
import operator
import struct
import threading
from collections.abc import Sequence
from typing import Any

from .._core.plan import ROWS, Launch, Plan
from .gpu import Device, import_cupy

_PARAMETER_BYTES = 4096  # CUDA's limit
_MOST_BLOCKS = 2**31 - 1  # likewise

# A CUlaunchConfig comes before the parameters. It has the number of blocks, the other sizes of the grid and the block
# with the bytes of shared memory, and the stream; then the attributes' address and number.
_CONFIG_UP_TO_ATTRIBUTES, _ATTRIBUTES = "I24s4xQ", "QI4x"
_CONFIG_BYTES = struct.calcsize(_CONFIG_UP_TO_ATTRIBUTES + _ATTRIBUTES)


class _Staging(threading.local):
    """Where a launch waits for the driver. One per thread, because the driver call releases the GIL."""

    def __init__(self) -> None:
        buffer = ctypes.create_string_buffer(_CONFIG_BYTES + _PARAMETER_BYTES)
        parameters = ctypes.c_void_p(ctypes.addressof(buffer) + _CONFIG_BYTES)
        self.all = memoryview(buffer), ctypes.byref(buffer), ctypes.byref(parameters)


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
        sizes = struct.pack("6I", 1, 1, *launch.threads, 1, launch.shared_bytes)
        layout, picks = _CONFIG_UP_TO_ATTRIBUTES, []
        for part in (struct.pack(_ATTRIBUTES, *self.device.attributes), *launch.parts):
            if isinstance(part, str):
                layout += "Q"
                picks.append(position[part])
            else:
                layout += f"{len(part)}s"
                picks.append(position[ROWS] + len(self._known))
                self._known.append(part)
        pack, pick = struct.Struct(layout).pack_into, operator.itemgetter(*picks)
        return ctypes.c_void_p.from_param(self.device.load(launch.kernel)), sizes, pack, pick

    def _set_grids(self, rows: int) -> None:
        self._steps: list[Any] = []
        for blocks_for, prepared in self._prepared:
            if (blocks := blocks_for(rows)) > _MOST_BLOCKS:
                raise ValueError(f"cupy_act: a launch has at most {_MOST_BLOCKS} blocks, but x needs {blocks}; split x")
            if blocks:
                self._steps.append((blocks, *prepared))

    def stretched(self, old_size: int, new_size: int) -> "Program":
        """The same program for another size of x's first axis."""
        other = object.__new__(Program)
        other.device, other._prepared, other._known = self.device, self._prepared, self._known.copy()
        other._known[0] = rows = self._known[0] // old_size * new_size
        other._set_grids(rows)
        return other

    def launch(self, addresses: list[Any], stream: int, is_current: bool = False) -> None:
        """Uses `addresses` up."""
        device = self.device
        if device.current_context() != device.context and not is_current:
            with device.current():
                return self.launch(addresses, stream, is_current=True)
        buffer, config, arguments = _staging.all
        addresses += self._known
        for blocks, function, sizes, pack, pick in self._steps:
            pack(buffer, 0, blocks, sizes, stream, *pick(addresses))
            if status := device.launch(config, function, arguments, None):
                raise import_cupy().cuda.driver.CUDADriverError(status)
