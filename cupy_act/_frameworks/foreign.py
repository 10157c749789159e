"""Brings the other arrays of a call into x's framework: lists, counts on the host, and other frameworks' arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._core.arrays import CPU, Spec
from .._core.dtypes import NUMPY, Array, name_of
from .._core.family import Family, family_of
from .._cuda.gpu import gpu
from .buffer import Buffer, borrow, dlpack_device
from .eager import Eager, host_values
from .programs import require_one_device
from .registry import Arrays, Runner, adapter_module, framework_of


def lendable(family: Family, name: str, value: Any) -> Any:
    """`value`, ready for DLPack. Raises if that would drop a gradient."""
    framework = framework_of(value)
    if framework in ("torch", "jax"):
        return adapter_module(framework).lend(value, f"{family.name}: {name}")
    return value


def on_host(family: Family, name: str, value: Any) -> Array | None:
    """The values of an array of any framework, if they are on the CPU."""
    if framework_of(value) == "numpy":
        return host_values(family, name, value)
    what, value = f"{family.name}: {name}", lendable(family, name, value)
    return borrow(value, None, what).to_numpy() if dlpack_device(value, what) == CPU else None


def check_host_arrays(family: Family, specs: dict[str, Spec], values: dict[str, Array]) -> None:
    """Checks the whole call, where `values` on the host take the place of some arrays, and then the counts."""
    specs = specs | {name: Spec(array.shape, name_of(array.dtype)) for name, array in values.items()}
    family.outputs(specs)
    for name in family.counts.intersection(values):
        family.check_counts(name, values[name], specs)


class Adoption:
    def __init__(self, adapter: Eager, family: Family, device: int, device_of: Callable[[Any], int]) -> None:
        self._adapter, self._family, self._device, self._device_of = adapter, family, device, device_of
        self._lenders: set[str] = set()

    def inputs(self, arrays: Arrays, *, are_saved: bool = False) -> Arrays:
        """Arrays that autograd saves are copied, not borrowed: it would not notice their owner reusing them."""
        adapter, family, device = self._adapter, self._family, self._device
        adopted, uploads = {}, {}
        for name, value in arrays.items():
            framework = framework_of(value)
            may_move = device != CPU and (name in family.counts or not hasattr(value, "__dlpack__"))
            if framework == adapter.framework and not (may_move and self._device_of(value) == CPU):
                adopted[name] = value
            elif may_move and (values := on_host(family, name, value)) is not None:
                uploads[name] = values
            else:
                if framework == "numpy":
                    borrowed = adapter.wrap(self._host_buffer(name, host_values(family, name, value)))
                else:
                    borrowed = adapter.wrap(self._borrow(name, value))
                adopted[name] = adapter.copy(borrowed) if are_saved else borrowed
        if uploads:
            check_host_arrays(family, {name: adapter.spec(array) for name, array in adopted.items()}, uploads)
            if gpu(device).is_capturing(adapter.stream(device)):
                raise ValueError(f"{family.name}: {next(iter(uploads))} must be on the GPU while a graph is captured")
            adopted |= {name: adapter.upload(np.array(values, order="C"), device) for name, values in uploads.items()}
        return {name: adopted[name] for name in arrays}

    def out(self, name: str, value: Any) -> Any:
        label, framework = self._family.out_label(name), framework_of(value)
        if framework == "jax" or not hasattr(value, "__dlpack__"):
            raise TypeError(f"{self._family.name}: {label} must be a mutable array, got {type(value).__name__}")
        if framework == self._adapter.framework:
            return value
        buffer = self._host_buffer(label, value) if framework == "numpy" else self._borrow(label, value)
        if not buffer.writable:
            raise ValueError(f"{self._family.name}: {label} must be writable, got a read-only array")
        if not self._adapter.strides_in_bytes and min(buffer.strides, default=0) < 0:
            raise ValueError(f"{self._family.name}: {label} must have no negative stride when x is a PyTorch tensor")
        if framework == "torch":
            adapter_module("torch").mark_written(value)
        return self._adapter.wrap(buffer)

    def finish(self) -> None:
        """The lenders may reuse or read their memory on their own streams, so those wait for the kernel."""
        for framework in self._lenders & {"cupy", "torch"}:
            theirs = adapter_module(framework).ADAPTER.stream(self._device)
            gpu(self._device).order(self._adapter.stream(self._device), theirs)

    def _host_buffer(self, name: str, values: Array) -> Buffer:
        require_one_device(self._family, {"x": self._device, name: CPU})
        if name_of(values.dtype) not in NUMPY or not values.dtype.isnative:
            raise TypeError(f"{self._family.name}: {name} has an unsupported dtype, {values.dtype}")
        return Buffer.of_numpy(values)

    def _borrow(self, name: str, value: Any) -> Buffer:
        what, device = f"{self._family.name}: {name}", self._device
        lent = lendable(self._family, name, value)
        require_one_device(self._family, {"x": device, name: dlpack_device(lent, what)})
        if device == CPU:
            return borrow(lent, None, what)
        self._lenders.add(framework_of(value))
        with gpu(device).current():
            return borrow(lent, self._adapter.stream(device), what)


def run_mixed(
    adapter: Eager,
    device_of: Callable[[Any], int],
    run: Runner,
    call: str,
    arrays: Arrays,
    outs: Arrays,
    *,
    are_saved: bool = False,
) -> Arrays:
    """`run`, on arrays that are all the adapter's. The caller gets back the very buffers that it gave."""
    adoption = Adoption(adapter, family_of(call), device_of(arrays["x"]), device_of)
    inputs = adoption.inputs(arrays, are_saved=are_saved)
    results = run(call, inputs, {name: adoption.out(name, value) for name, value in outs.items()})
    adoption.finish()
    return results | outs
