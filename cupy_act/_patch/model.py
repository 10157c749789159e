"""Goes through a model: reads every module first, and only then changes any."""

import functools
from collections.abc import Container
from typing import Any

from torch.nn import Module

from . import conv, experts
from .calls import Call, likely_calls
from .forward import MARK, REPLICATE, PatchedForward, read
from .nodes import projects
from .places import Place, places_of
from .report import Report
from .source import Reading, reason_for

Change = tuple[Place, PatchedForward]


def _require_module(function: str, model: Any) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"{function}: model must be a torch.nn.Module, got {type(model).__name__}")


def _kind_of(module: Module) -> tuple[str | None, bool]:
    """What to read it as, if anything, and whether the report should list it if that fails.

    The class's name decides only the second: an attention module, say, is tried as an MLP, and fails silently.
    """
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
    failures: dict[int, Reading] = {}
    for call in calls:
        if (reading := read(module, kind, call)).is_fused:
            return reading
        failures.setdefault(len(call.args), reading)
    return failures[min(failures)]  # the reason that fits best: that of a call with the required arguments alone


def _examine(name: str, module: Module, kinds: Container[Any], report: Report) -> list[Change]:
    """Reads a module and enters the outcome in the report. Gives the changes that would patch it."""
    kind, is_reported = _kind_of(module)
    if kind is None or kind not in kinds:
        return []
    is_patched, places = MARK in vars(module), places_of(module)
    if not (places or is_patched):
        reason = "its forward has been replaced"
    elif (reading := _first_reading(module, kind)).is_fused:
        report.fused[name], forward = reading.text, PatchedForward(module, kind, (reading,))
        if is_patched:  # its readings may be stale, and under torch.compile it cannot make a new one
            vars(module)[MARK].readings = forward.readings
            return []
        return [(place, forward) for place in places]
    else:
        reason = reading.text
    if is_reported:
        report.skipped[name] = reason
    return []


def patch_model(model: Module, kinds: Container[Any]) -> Report:
    _require_module("patch", model)
    report, changes = Report({}, {}), list[Change]()
    for name, module in model.named_modules():
        try:
            changes += _examine(name, module, kinds, report)
        except Exception as error:  # a lazy or a scripted module raises when asked for its weights or its forward
            report.skipped[name] = reason_for(error)
    kernelized = [each for each in model.modules() if changes and _uses_hub_kernels(each)]
    _install(changes)
    _reinstate(model)
    for module in kernelized:
        vars(module).setdefault("train", functools.partial(_patched_train, module))
    return report


def _uses_hub_kernels(module: Module) -> bool:
    """Such a Hugging Face model resets its modules' `forward` at each `train` and `eval`, which would unpatch it."""
    return hasattr(type(module), "use_kernels") and bool(module.use_kernels)


def _reinstate(model: Module) -> None:
    """Puts our `forward` back into each patched module in which another library has reset it."""
    for module in model.modules():
        for place in places_of(module) if MARK in vars(module) else ():
            place.set(vars(module)[MARK])


def _patched_train(model: Module, /, *args: Any, **kwargs: Any) -> Module:
    result = type(model).train(model, *args, **kwargs)
    _reinstate(model)
    return result


# Pickles hold its name and arguments, and must outlive any move of this module.
_patched_train.__module__ = __name__.partition(".")[0]


def _unmark(attributes: dict[str, Any]) -> Any:
    if MARK in attributes:
        attributes.pop(REPLICATE, None)
    return attributes.pop(MARK, None)


def _install(changes: list[Change]) -> None:
    """Makes all the changes, or none if it is interrupted."""
    before = [place.get() for place, _ in changes]
    try:
        for place, forward in changes:
            place.set(forward)
            vars(forward.module).update({MARK: forward, REPLICATE: forward.replica})
    except BaseException:
        for (place, forward), previous in zip(changes, before, strict=True):
            if place.get() is forward:
                place.set(previous)
            _unmark(vars(forward.module))
        raise


def unpatch_model(model: Module) -> None:
    _require_module("unpatch", model)
    for module in model.modules():
        if getattr(vars(module).get("train"), "func", None) is _patched_train:
            del vars(module)["train"]
        if (forward := _unmark(vars(module))) is not None:
            forward.is_active = False  # in case a wrapper holds it where `places_of` does not look
            for place in places_of(module):
                if place.get() is forward:
                    place.restore(module)
