"""Where a module's own `forward` is held, so that ours can take its place beneath any wrapper.

Accelerate keeps it in `_old_forward`. Hugging Face's tensor and expert parallelism keep it in a closure, or in
attributes of objects that a closure calls.
"""

import functools
import inspect
import types
from typing import Any

from torch.nn import Module

from .forward import PatchedForward
from .rebinding import contents


class Place:
    """Something that holds a `forward`: an object's attribute, or a closure's cell if there is no name."""

    def __init__(self, holder: Any, name: str | None = None) -> None:
        self._holder, self._name = holder, name

    def get(self) -> Any:
        """What it holds. None if nothing, as for a module that uses its class's `forward`."""
        return contents(self._holder) if self._name is None else vars(self._holder).get(self._name)

    def set(self, forward: Any) -> None:
        if self._name is None:
            self._holder.cell_contents = forward
        elif forward is None:
            vars(self._holder).pop(self._name, None)
        else:
            vars(self._holder)[self._name] = forward

    def restore(self, module: Module) -> None:
        is_outermost = self._holder is module and self._name == "forward"
        self.set(None if is_outermost else types.MethodType(type(module).forward, module))


def _is_own(module: Module, forward: Any) -> bool:
    if isinstance(forward, PatchedForward):
        return forward.module is module
    return inspect.ismethod(forward) and forward.__self__ is module and forward.__func__ is type(module).forward


def _inside(module: Module, wrapper: Any) -> list[Place]:
    """The places in which a wrapper may keep the `forward` that it wraps."""
    if inspect.isfunction(wrapper):
        return [Place(cell) for cell in wrapper.__closure__ or ()]
    if isinstance(wrapper, functools.partial):
        return [Place(module, "_old_forward")]
    if callable(wrapper) and not isinstance(wrapper, Module | type) and not inspect.isroutine(wrapper):
        return [Place(wrapper, name) for name in getattr(wrapper, "__dict__", ())]
    return []


def places_of(module: Module) -> list[Place]:
    """The places that hold the module's own `forward`, or ours. Empty if another one has replaced it."""
    pending, found, seen = [Place(module, "forward")], [], set[int]()
    if "forward" not in vars(module):
        return pending
    while pending:
        place = pending.pop()
        forward = place.get()
        if _is_own(module, forward):
            found.append(place)
        elif id(forward) not in seen:
            seen.add(id(forward))
            pending += _inside(module, forward)
    return found
