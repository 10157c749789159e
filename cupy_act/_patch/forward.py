"""The `forward` of a patched module. It tries its readings in turn, and makes a new one if none fits the call."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from .._frameworks.constants import is_dynamo
from .._nn.steps import is_exporting
from . import conv, experts, mlp, norm
from .calls import Call
from .source import STALE, UNFUSED, Reading, Source, reason_for

# The attribute by which a patched module is known, even where a later wrapper has hidden its `forward`.
MARK = "_cupy_act_forward"
REPLICATE = "_replicate_for_data_parallel"  # the method by which `DataParallel` copies a module

_READERS = {"mlp": mlp.read, "experts": experts.read, "norm": norm.read, "conv": conv.read}
_MOST_READINGS = 16  # an attribute that changes at every step would otherwise compile a kernel for each value

_is_compiling = torch.compiler.is_compiling
_is_jit_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]


def read(module: Module, kind: str, call: Call) -> Reading:
    """A failed reading has guards too, so that it is not repeated until something changes."""
    source = Source()
    if kind != "experts":  # after a graph break in the caller, Dynamo compiles the reading as a function of its own
        source.decline_if(f"{source.constant(is_dynamo)}()")
    try:
        source.require_same("type(m).forward", type(module).forward)
        steps, text = _READERS[kind](source, module, call)
        return Reading(source.function(steps), text, True)
    except Exception as error:  # the module's own code may raise anything when it meets a stand-in
        return Reading(source.function(["return UNFUSED"]), reason_for(error), False)


class PatchedForward:
    # No __dict__, which `functools.wraps` would copy into a wrapper.
    __slots__ = ("__weakref__", "is_active", "kind", "module", "readings")

    def __init__(self, module: Module, kind: str, readings: tuple[Reading, ...] = ()) -> None:
        self.module, self.kind, self.readings, self.is_active = module, kind, readings, True

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        # torch.compile gets our experts only: it fuses the rest by itself. Export and jit.trace get none of our ops.
        may_fuse = (self.kind == "experts" and not is_exporting()) if _is_compiling() else not _is_jit_tracing()
        if may_fuse and self.is_active:
            for reading in self.readings:
                if (result := reading.run(module, args, kwargs)) is not STALE:
                    break
            else:
                result = UNFUSED if is_dynamo() else self._read_and_run(args, kwargs)
            if result is not UNFUSED and result is not STALE:
                return result
        return type(module).forward(module, *args, **kwargs)

    def _read_and_run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_dynamo():  # after a graph break in the caller, it would compile this method and trace the reader
            from .._frameworks.dynamo import outside_the_graph

            return outside_the_graph(self._read_and_run, args, kwargs)
        if len(self.readings) >= _MOST_READINGS:
            return UNFUSED
        reading = read(self.module, self.kind, Call(args, kwargs))
        self.readings = (reading, *self.readings)
        return reading.run(self.module, args, kwargs)

    def replica(self) -> Module:
        """An unpatched copy for `DataParallel`. With this `forward`, every replica would use the original's weights.

        Pickles hold this method's name.
        """
        replica = getattr(type(self.module), REPLICATE)(self.module)
        for name in [name for name, value in vars(replica).items() if value is self or name == REPLICATE]:
            del vars(replica)[name]
        return replica

    @property
    def __code__(self) -> Any:
        """`torch.export` reads it."""
        return type(self.module).forward.__code__

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self.module).forward.__get__(self.module))

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds no readings. The loaded module is read again at its first call."""
        if not self.is_active:
            return functools.partial, (type(self.module).forward, self.module)
        return _patched_forward, (self.module, self.kind)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PatchedForward":
        """A reading finds all that it needs from the module that it is given, so the copy can share them."""
        memo[id(self)] = twin = PatchedForward(self.module, self.kind, self.readings)
        twin.module, twin.is_active = copy.deepcopy(self.module, memo), self.is_active
        return twin


def _patched_forward(module: Module, kind: str) -> PatchedForward:
    return PatchedForward(module, kind)


# Pickles hold its name and arguments, and must outlive any move of this module.
_patched_forward.__module__ = __name__.partition(".")[0]
