"""The cache that lets a warm call skip the checks and the planning."""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any

from .._core.arrays import Shape, Spec, View, dense_strides, device_name
from .._core.family import Family, family_of
from .._core.plan import WORKSPACE
from .._cuda.gpu import Device
from .._cuda.program import Program

CAPACITY = 2048

# One array of a call: its name, shape, strides, dtype, device and misalignment, as its framework gives them.
Signature = tuple[str, Any, Any, Any, int, int]
# The call's text, the number of inputs, then the signatures of the inputs and of the caller's buffers.
Key = tuple[Any, ...]


# A program, and what to allocate for it: each array's name, shape, strides in elements and the framework's dtype.
Prepared = tuple[Program, list[tuple[str, Shape, Shape, Any]]]


def require_one_device(family: Family, devices: dict[str, int]) -> None:
    for name, device in devices.items():
        if device != devices["x"]:
            raise ValueError(
                f"{family.name}: {name} must be on x's device, {device_name(devices['x'])}, got {device_name(device)}"
            )


class Programs:
    def __init__(
        self, view: Callable[[Signature], View], dtype: Callable[[str], Any], device: Callable[[int], Device]
    ) -> None:
        self._view, self._dtype, self._device = view, dtype, device
        self.ready: dict[Key, Prepared] = {}
        # MoE row counts change at every step. These serve every row count of one bit length.
        self._stretching: dict[Hashable, tuple[Prepared, int]] = {}

    def prepare(self, key: Key) -> Prepared:
        """For a key that is not in `ready`. The first array is x."""
        x_shape = key[2][1]
        size = x_shape[0] if x_shape else 0
        loose = [key[0], key[1], size.bit_length()]
        for name, shape, strides, dtype, device, misalignment in key[2:]:
            sizes = [*shape]
            if sizes and sizes[0] == size:
                sizes[0] = None
            loose += name, *sizes, strides, dtype, device, misalignment
        if known := self._stretching.get(loose_key := tuple(loose)):
            (program, allocations), old_size = known
            resized = [(a[0], a[1] if a[0] == WORKSPACE else (size, *a[1][1:]), a[2], a[3]) for a in allocations]
            prepared = program.stretched(old_size, size), resized
        else:
            prepared, stretches = self._plan(key, size)
            if stretches:
                _remember(self._stretching, loose_key, (prepared, size))
        _remember(self.ready, key, prepared)
        return prepared

    def _plan(self, key: Key, size: int) -> tuple[Prepared, bool]:
        family, input_count, signatures = family_of(key[0]), key[1], key[2:]
        given = [self._view(signature) for signature in signatures]
        inputs = {view.name: Spec(view.shape, view.dtype) for view in given[:input_count]}
        outs = {view.name: Spec(view.shape, view.dtype) for view in given[input_count:]}
        results = family.results(inputs, outs)
        label = {name: family.out_label(name) for name in outs}
        require_one_device(family, {label.get(s[0], s[0]): s[4] for s in signatures})
        for view in given:
            if any(offset % view.itemsize for offset in (view.misalignment, *view.strides)):
                raise ValueError(f"{family.name}: {label.get(view.name, view.name)} must be aligned to its elements")

        new = {name: spec for name, spec in results.items() if name not in outs}
        views = {view.name: view for view in given} | {name: View.of(name, spec) for name, spec in new.items()}
        device = self._device(signatures[0][4])
        plan = family.plan(views, family.kept(outs), device.target)
        if plan.workspace_bytes:
            new[WORKSPACE] = Spec((plan.workspace_bytes,), "uint8")
        allocations = [(n, s.shape, s.strides or dense_strides(s.shape), self._dtype(s.dtype)) for n, s in new.items()]
        prepared = Program(plan, [*(view.name for view in given), *new], device), allocations
        return prepared, plan.stretches and size > 1 and _sizes_follow_labels(family, inputs, views, size)


def _sizes_follow_labels(family: Family, inputs: dict[str, Spec], views: dict[str, View], size: int) -> bool:
    """Whether the arrays that start with x's first size are just those that must, and none does by chance."""
    labels = family.axes(inputs).labels
    first = labels["x"][:1]
    return all(
        (view.shape[:1] == (size,)) == (labels[name][:1] == first) and (name in inputs or labels[name][:1] == first)
        for name, view in views.items()
    )


def _remember(cache: dict[Any, Any], key: Hashable, value: Any) -> None:
    if len(cache) >= CAPACITY:
        with contextlib.suppress(KeyError, RuntimeError):  # another thread got there first
            for old in list(cache)[: CAPACITY // 4]:
                del cache[old]
    cache[key] = value
