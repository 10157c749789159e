"""Where a module's own `forward` is held, so that ours can take its place beneath any wrapper.

Accelerate keeps it in `_old_forward`, and Hugging Face's tensor and expert parallelism in a closure.
"""

import functools
import inspect
import types
from typing import Any

from torch.nn import Module

from .forward import PatchedForward


class Place:
    """An entry of the module's `__dict__`, or a closure's cell."""

    def __init__(self, module: Module, holder: str | types.CellType) -> None:
        self.module, self._holder = module, holder

    def get(self) -> Any:
        """None where the module has no `forward` but its class's."""
        if isinstance(self._holder, str):
            return vars(self.module).get(self._holder)
        try:
            return self._holder.cell_contents
        except ValueError:  # the cell is empty
            return None

    def set(self, forward: Any) -> None:
        if not isinstance(self._holder, str):
            self._holder.cell_contents = forward
        elif forward is None:
            vars(self.module).pop(self._holder, None)
        else:
            vars(self.module)[self._holder] = forward

    def restore(self) -> None:
        self.set(None if self._holder == "forward" else types.MethodType(type(self.module).forward, self.module))


def _is_own(module: Module, forward: Any) -> bool:
    if isinstance(forward, PatchedForward):
        return forward.module is module
    return inspect.ismethod(forward) and forward.__self__ is module and forward.__func__ is type(module).forward


def place_of(module: Module) -> Place | None:
    """None if the `forward` has been replaced, and not just wrapped."""
    if "forward" not in vars(module):
        return Place(module, "forward")
    pending, seen = [Place(module, "forward")], set[int]()
    while pending:
        place = pending.pop()
        forward = place.get()
        if _is_own(module, forward):
            return place
        if id(forward) not in seen:
            seen.add(id(forward))
            if inspect.isfunction(forward):
                pending += [Place(module, cell) for cell in forward.__closure__ or ()]
            elif isinstance(forward, functools.partial):
                pending.append(Place(module, "_old_forward"))
    return None
