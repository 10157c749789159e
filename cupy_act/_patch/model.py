"""Goes through a model: reads every module first, and only then changes any."""

from collections.abc import Iterable
from typing import Any

from torch.nn import Module

from . import conv, experts
from .calls import Call, likely_calls
from .forward import MARK, REPLICATE, PatchedForward, read
from .nodes import projects
from .places import Place, place_of
from .report import Report
from .source import Reading


def _require_module(function: str, model: Any) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"{function}: model must be a torch.nn.Module, got {type(model).__name__}")


def _kind_of(module: Module) -> tuple[str | None, bool]:
    """What to read it as, and whether a failure is worth a line of the report. Only that depends on its name."""
    name = type(module).__name__.lower()
    if type(module).forward is Module.forward or type(module).__module__ == "cupy_act.nn":
        return None, False
    if experts.has_interface(module):
        return "experts", True
    if conv.depthwise_children(module):
        return "conv", True
    projections = sum(map(projects, module.children()))
    matrices = sum(weight.dim() > 1 for weight in module.parameters(recurse=False))
    if projections + matrices > 1 or (projections and not projects(module)):
        is_other = any(word in name for word in ("attention", "embedding", "model", "forcausal", "router"))
        is_other = is_other or hasattr(module, "base_layer") or any(map(experts.has_interface, module.children()))
        return "mlp", projections + matrices > 1 and not is_other
    if projections or any(map(projects, module.modules())):
        return None, False
    return "norm", "norm" in name


def _first_reading(module: Module, kind: str) -> Reading:
    calls = [Call((), {})] if kind in ("experts", "conv") else likely_calls(module)
    failures = []
    for call in calls:
        if (reading := read(module, kind, call)).is_fused:
            return reading
        failures.append(reading)
    return failures[len(calls) // 2 - 1]  # that of the first call with the required arguments alone


def patch_model(model: Module, kinds: Iterable[Any]) -> Report:
    _require_module("patch", model)
    report, changes = Report({}, {}), list[tuple[Place, PatchedForward]]()
    for name, module in model.named_modules():
        kind, is_reported = _kind_of(module)
        if kind is None or kind not in kinds:
            continue
        is_patched, place = MARK in vars(module), place_of(module)
        if place is None and not is_patched:
            reason = "its forward has been replaced"
        elif (reading := _first_reading(module, kind)).is_fused:
            report.fused[name] = reading.text
            if place is not None and not is_patched:
                changes.append((place, PatchedForward(module, kind, (reading,))))
            continue
        else:
            reason = reading.text
        if is_reported:
            report.skipped[name] = reason
    _install(changes)
    return report


def _unmark(attributes: dict[str, Any]) -> Any:
    if MARK in attributes:
        attributes.pop(REPLICATE, None)
    return attributes.pop(MARK, None)


def _install(changes: list[tuple[Place, PatchedForward]]) -> None:
    before = [place.get() for place, _ in changes]
    try:
        for place, forward in changes:
            place.set(forward)
            vars(place.module).update({MARK: forward, REPLICATE: forward.replica})
    except BaseException:
        for (place, _), previous in zip(changes, before, strict=True):
            if isinstance(place.get(), PatchedForward):
                place.set(previous)
            _unmark(vars(place.module))
        raise


def unpatch_model(model: Module) -> None:
    _require_module("unpatch", model)
    for module in model.modules():
        if (forward := _unmark(vars(module))) is not None:
            forward.is_active = False  # a wrapper may hold it where it cannot be found
            if (place := place_of(module)) is not None and place.get() is forward:
                place.restore()
