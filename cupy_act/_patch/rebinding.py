"""Copies a function with some of its globals replaced. Its Python module, which other models share, is untouched."""

import dis
import inspect
import types
from collections.abc import Callable
from typing import Any

from torch.nn import Module


class _Overlay(dict[str, Any]):
    """The copy's globals: the replaced names, and for any other the present value in the Python module."""

    def __init__(self, own: dict[str, Any], real: dict[str, Any]) -> None:
        super().__init__(own, __builtins__=real["__builtins__"], __name__=real["__name__"])
        self._real = real

    def __missing__(self, name: str) -> Any:
        return self._real[name]


def contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it is empty
        return None


def function_in(thing: Any) -> Any:
    """The function itself, or the one that the `kernels` package has wrapped in a module. Otherwise None."""
    if isinstance(thing, Module):
        inner = [each for each in map(contents, type(thing).forward.__closure__ or ()) if inspect.isfunction(each)]
        return inner[0] if len(inner) == 1 else None
    return thing if inspect.isfunction(thing) else None


def with_globals(function: Any, substitute: Callable[[dict[str, Any], str], Any]) -> Any:
    """A copy of the function, within copies of its decorators, in which `substitute(globals, name)` replaces globals.

    Where that gives None, the global stays. The result is None if all stay, or if no faithful copy can be made.
    """
    code, names, cells = function.__code__, function.__globals__, function.__closure__
    if (wrapped := getattr(function, "__wrapped__", None)) is not None:
        holds = [contents(cell) is wrapped for cell in cells or ()]
        if not any(holds) or not inspect.isfunction(wrapped) or (inner := with_globals(wrapped, substitute)) is None:
            return None
        cells = tuple(types.CellType(inner) if is_inner else cell for cell, is_inner in zip(cells, holds, strict=True))
    else:
        own = {name: new for name in code.co_names if name in names and (new := substitute(names, name)) is not None}
        # The copy's assignment to a global would not reach the Python module.
        if not own or any(each.opname == "STORE_GLOBAL" for each in dis.get_instructions(code)):
            return None
        code, names = code.replace(), _Overlay(own, names)  # new code: Python caches look-ups of globals in it
    copy = types.FunctionType(code, names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
