"""The cache that lets a warm call skip the checks and the planning."""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from .._core.arrays import CPU, Shape, Spec, View, dense_strides, device_name, memory_order
from .._core.family import Family, family_of
from .._core.plan import WORKSPACE
from .._cuda.log import log_plan
from .._cuda.program import Program
from .adapter import Allocator, Notation
from .overlap import Overlaps

CAPACITY = 2048


class Signature(NamedTuple):
    """One array of a call, as its adapter describes it."""

    name: str
    shape: Any
    strides: Any
    dtype: Any
    device: Any
    misalignment: int


class Key(NamedTuple):
    """All that the checks and the plan depend on. The cache has it as one flat tuple, which is quicker to build."""

    call: str
    input_count: int
    arrays: tuple[Signature, ...]  # x, the other inputs, then the caller's buffers


# A call that has passed its checks. It is a plain tuple, which a warm call unpacks faster than a named one.
Prepared = tuple[
    Program | None,  # None on the CPU
    int,  # the device
    Allocator,
    list[tuple[str, Shape, Shape, Any]],  # each new result, then the workspace: its name and the allocator's arguments
    Overlaps | None,  # None without buffers
]


class CountsOnHost(Exception):
    """The call is sound, but its counts must be copied to x's GPU first."""


def require_one_device(family: Family, devices: dict[str, int]) -> None:
    for name, device in devices.items():
        if device != devices["x"]:
            raise ValueError(
                f"{family.name}: {name} must be on x's device, {device_name(devices['x'])}, got {device_name(device)}"
            )


class Programs:
    def __init__(self, notation: Notation, allocator: Callable[[int], Any] = lambda device: None) -> None:
        self._notation, self._allocator = notation, allocator
        self.ready: dict[tuple[Any, ...], Prepared] = {}
        # MoE row counts change at every step. Each of these serves every size of x's first axis with one bit length.
        self._stretching: dict[Hashable, tuple[Prepared, int]] = {}

    def prepare(self, call: str, input_count: int, *arrays: tuple[Any, ...]) -> Prepared:
        """For a key that is not in `ready`."""
        size, loose_key = _without_first_size(call, input_count, arrays)
        if known := self._stretching.get(loose_key):
            (program, device, allocate, allocations, overlaps), old_size = known
            assert program is not None
            resized = [(n, shape if n == WORKSPACE else (size, *shape[1:]), s, t) for n, shape, s, t in allocations]
            overlaps = overlaps and self._overlaps(_named(call, input_count, arrays))
            prepared: Prepared = program.stretched(old_size, size), device, allocate, resized, overlaps
        else:
            prepared, stretches = self._plan(_named(call, input_count, arrays), size)
            if stretches:
                remember(self._stretching, loose_key, (prepared, size))
        remember(self.ready, (call, input_count, *arrays), prepared)
        return prepared

    def _views(self, key: Key) -> list[View]:
        notation = self._notation
        dtypes = [notation.dtype_name(array.dtype) for array in key.arrays]
        return [
            View(array.name, tuple(array.shape), dtype, notation.byte_strides(array.strides, dtype), array.misalignment)
            for array, dtype in zip(key.arrays, dtypes, strict=True)
        ]

    def _overlaps(self, key: Key) -> Overlaps | None:
        has_buffers = len(key.arrays) > key.input_count
        return Overlaps(family_of(key.call), self._views(key), key.input_count) if has_buffers else None

    def _device(self, key: Key) -> int:
        """The one that all arrays are on."""
        family, devices = family_of(key.call), {}
        for position, array in enumerate(key.arrays):
            label = array.name if position < key.input_count else family.out_label(array.name)
            devices[label] = self._notation.device_number(array.device)
        if any(devices.get(name) == CPU != devices["x"] for name in family.counts):
            raise CountsOnHost
        require_one_device(family, devices)
        return devices["x"]

    def _plan(self, key: Key, size: int) -> tuple[Prepared, bool]:
        notation, family, given = self._notation, family_of(key.call), self._views(key)
        inputs = {view.name: Spec(view.shape, view.dtype) for view in given[: key.input_count]}
        outs = {view.name: Spec(view.shape, view.dtype) for view in given[key.input_count :]}
        ordered = inputs["x"]._replace(strides=given[0].strides)  # only their order counts, so bytes will do
        new = {name: spec for name, spec in family.results(inputs | {"x": ordered}, outs).items() if name not in outs}
        device, overlaps = self._device(key), self._overlaps(key)

        program, stretches = None, False
        if device != CPU:
            for view in given:
                if any(offset % view.itemsize for offset in (view.misalignment, *view.strides)):
                    label = family.out_label(view.name) if view.name in outs else view.name
                    raise ValueError(f"{family.name}: {label} must be aligned to its elements")
            views = {view.name: view for view in given} | {name: View.of(name, spec) for name, spec in new.items()}
            card = notation.gpu(device)
            plan = family.plan(views, family.kept(outs), card.target)
            log_plan(family.name, views.values(), plan)
            if plan.workspace_bytes:
                new[WORKSPACE] = Spec((plan.workspace_bytes,), "uint8")
            program = Program(plan, [*(view.name for view in given), *new], card)
            is_outermost = family.order == "C" or memory_order(given[0].shape, given[0].strides)[:1] == (0,)
            stretches = (
                plan.stretches and size > 1 and is_outermost and _sizes_follow_labels(family, inputs, views, size)
            )
        allocations = [
            (name, spec.shape, spec.strides or dense_strides(spec.shape), notation.native_dtype(spec.dtype))
            for name, spec in new.items()
        ]
        return (program, device, self._allocator(device), allocations, overlaps), stretches


def _named(call: str, input_count: int, arrays: tuple[tuple[Any, ...], ...]) -> Key:
    return Key(call, input_count, tuple(map(Signature._make, arrays)))


def _without_first_size(call: str, input_count: int, arrays: tuple[tuple[Any, ...], ...]) -> tuple[int, Hashable]:
    """The size of x's first axis, and the key with only its bit length."""
    _, x_shape, _, _, _, _ = arrays[0]
    size = x_shape[0] if x_shape else 0
    loose = [call, input_count, size.bit_length()]
    for name, shape, strides, dtype, device, misalignment in arrays:
        sizes = [*shape]
        if sizes and sizes[0] == size:
            sizes[0] = None
        loose += name, *sizes, strides, dtype, device, misalignment
    return size, tuple(loose)


def _sizes_follow_labels(family: Family, inputs: dict[str, Spec], views: dict[str, View], size: int) -> bool:
    """Whether the arrays that start with x's first size are just those that must, and none does by chance."""
    labels = family.axes(inputs).labels
    first = labels["x"][:1]
    return all(
        (view.shape[:1] == (size,)) == (labels[name][:1] == first) and (name in inputs or labels[name][:1] == first)
        for name, view in views.items()
    )


def remember(cache: dict[Any, Any], key: Hashable, value: Any) -> None:
    if len(cache) >= CAPACITY:
        with contextlib.suppress(KeyError, RuntimeError):  # another thread got there first
            for old in list(cache)[: CAPACITY // 4]:
                del cache[old]
    cache[key] = value
