"""Loads a module of ours as soon as a framework has been imported, whichever of the two the user imports first.

A saved program or a result may reach its framework before any op is called, and must find our operators and
containers registered. wrapt has such hooks too, but importing it takes longer than importing this package.
"""

import copy
import importlib
import sys
import warnings
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_WAITING: dict[str, list[str]] = {}  # from a module that is not imported yet, to ours that are loaded after it


def load_with(theirs: str, ours: str) -> None:
    """Imports the module `ours` now if `theirs` is imported already, and otherwise right after it is."""
    if sys.modules.get(theirs) is not None:
        _load(theirs, ours)
        return
    _WAITING.setdefault(theirs, []).append(ours)
    if _Watcher not in sys.meta_path:
        sys.meta_path.insert(0, _Watcher)


def load_missed() -> None:
    """Loads our modules for the frameworks whose import we missed, because another finder came before ours."""
    for theirs in tuple(_WAITING):
        if sys.modules.get(theirs) is not None:
            _load_waiting(theirs)


def _load_waiting(theirs: str) -> None:
    for ours in _WAITING.pop(theirs, ()):
        _load(theirs, ours)


def _load(theirs: str, ours: str) -> None:
    try:
        importlib.import_module(ours)
    except Exception as error:  # a release that we cannot work with must not fail an import, theirs or ours
        warnings.warn(f"cupy_act cannot work with this release of {theirs}: {error!r}", stacklevel=2)


class _Watcher:
    """A finder on `sys.meta_path` that notices the imports that we are waiting for."""

    @classmethod
    def find_spec(cls, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        """The spec that the finders after this one give, with a loader that then loads our modules too."""
        if name not in _WAITING:
            return None
        later = [finder for finder in sys.meta_path[sys.meta_path.index(cls) + 1 :] if hasattr(finder, "find_spec")]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None or spec.loader is None:
            return spec
        loader = spec.loader

        def exec_module(module: ModuleType) -> None:
            spec.loader = module.__loader__ = loader
            loader.exec_module(module)
            _load_waiting(name)

        spec.loader = copy.copy(loader)
        spec.loader.exec_module = exec_module
        return spec
