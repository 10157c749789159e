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
_STREAM, _STAGING = "#stream", "#staging"

# A CUlaunchConfig comes before the parameters. It has the number of blocks, the other sizes of the grid and the block
# with the bytes of shared memory, and the stream; then the attributes' address and number.
_CONFIG_UP_TO_ATTRIBUTES, _ATTRIBUTES = "I24s4xQ", "QI4x"
_CONFIG_BYTES = struct.calcsize(_CONFIG_UP_TO_ATTRIBUTES + _ATTRIBUTES)


class _Staging(threading.local):
    """The buffer from which the driver reads a launch. Each thread has its own, as the driver runs without the GIL."""

    def __init__(self) -> None:
        buffer = ctypes.create_string_buffer(_CONFIG_BYTES + _PARAMETER_BYTES)
        parameters = ctypes.c_void_p(ctypes.addressof(buffer) + _CONFIG_BYTES)
        self.all = memoryview(buffer), ctypes.byref(buffer), ctypes.byref(parameters)


_staging = _Staging()


class Program:
    """The launches of a plan, prepared so that each costs the host as little as possible.

    One `struct.pack_into` fills the driver's buffer, and one `itemgetter` picks its arguments from a list.
    That list has the arrays' addresses, the stream and the staging buffer, and then all that is known beforehand:
    the number of rows, each launch's number of blocks, and the fixed bytes.
    """

    __slots__ = ("_grids", "_known", "_prepared", "_steps", "device")

    def __init__(self, plan: Plan, names: Sequence[str], device: Device) -> None:
        """`names` is the order in which `launch` will get the arrays' addresses."""
        self.device, self._grids = device, [launch.blocks for launch in plan.launches]
        self._known: list[Any] = [0] * (1 + len(plan.launches))
        position = {name: i for i, name in enumerate([*names, _STREAM, _STAGING, ROWS])}
        self._prepared = [self._prepare(launch, number, position) for number, launch in enumerate(plan.launches)]
        self._set_rows(plan.rows)

    def _prepare(self, launch: Launch, number: int, position: dict[str, int]) -> tuple[Any, ...]:
        if launch.kernel.size > _PARAMETER_BYTES:
            raise ValueError("cupy_act: the arrays have too many axes with unrelated strides; make them contiguous")

        def known(value: Any) -> int:
            self._known.append(value)
            return position[ROWS] + len(self._known) - 1

        sizes = struct.pack("6I", 1, 1, *launch.threads, 1, launch.shared_bytes)
        layout = _CONFIG_UP_TO_ATTRIBUTES
        picks = [position[_STAGING], known(0), position[ROWS] + 1 + number, known(sizes), position[_STREAM]]
        for part in (struct.pack(_ATTRIBUTES, *self.device.attributes), *launch.parts):
            layout += "Q" if isinstance(part, str) else f"{len(part)}s"
            picks.append(position[part] if isinstance(part, str) else known(part))
        function = ctypes.c_void_p.from_param(self.device.load(launch.kernel))
        return function, struct.Struct(layout).pack_into, operator.itemgetter(*picks)

    def _set_rows(self, rows: int) -> None:
        self._known[0] = rows
        self._steps: list[Any] = []
        for number, blocks_for in enumerate(self._grids):
            blocks = self._known[1 + number] = blocks_for(rows)
            if blocks > _MOST_BLOCKS:
                raise ValueError(f"cupy_act: a launch has at most {_MOST_BLOCKS} blocks, but x needs {blocks}; split x")
            if blocks:
                self._steps.append(self._prepared[number])

    def stretched(self, old_size: int, new_size: int) -> "Program":
        """The same program for another size of x's first axis."""
        other = object.__new__(Program)
        other.device, other._grids, other._prepared = self.device, self._grids, self._prepared
        other._known = self._known.copy()
        other._set_rows(self._known[0] // old_size * new_size)
        return other

    def launch(self, addresses: list[Any], stream: int, is_current: bool = False) -> None:
        """`addresses` has the arrays' addresses, in the order of `names`. The list is used up: it is extended here."""
        device = self.device
        if device.current_context() != device.context and not is_current:
            with device.current():
                return self.launch(addresses, stream, is_current=True)
        buffer, config, arguments = _staging.all
        addresses += stream, buffer
        addresses += self._known
        for function, pack, pick in self._steps:
            pack(*pick(addresses))
            if status := device.launch(config, function, arguments, None):
                raise import_cupy().cuda.driver.CUDADriverError(status)
