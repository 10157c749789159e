"""Brings the other arrays of a call into x's framework: lists, counts on the host, and other frameworks' arrays."""

import contextlib
import sys
from typing import Any

import numpy as np

from .._core.arrays import CPU, Spec
from .._core.dtypes import NUMPY, Array, name_of
from .._core.family import Family, family_of
from .._cuda.gpu import gpu
from .adapter import Adapter
from .buffer import Buffer, borrow, borrow_cuda_array, dlpack_device
from .host_values import host_values, in_plain_bytes
from .programs import require_one_device
from .registry import Arrays, Runner, adapter_module, framework_of, lends_memory


def lendable(family: Family, name: str, value: Any) -> Any:
    """`value`, ready to be read as memory. Raises if that would drop a gradient."""
    framework = framework_of(value)
    if framework in ("torch", "jax"):
        return adapter_module(framework).lend(value, f"{family.name}: {name}")
    return value


def device_of(family: Family, name: str, value: Any) -> int:
    """The device of any object with `__dlpack__` or `__cuda_array_interface__`."""
    what = f"{family.name}: {name}"
    if hasattr(value, "__dlpack__"):
        return dlpack_device(lendable(family, name, value), what)
    return borrow_cuda_array(value, what)[0].device


def on_host(family: Family, name: str, value: Any) -> Array | None:
    """An array of any framework as a NumPy array, or None if it is not on the CPU."""
    if framework_of(value) == "numpy":
        return host_values(family, name, value)
    if device_of(family, name, value) != CPU:
        return None
    return borrow(lendable(family, name, value), None, f"{family.name}: {name}").to_numpy()


def check_host_arrays(family: Family, specs: dict[str, Spec], values: dict[str, Array]) -> None:
    """Checks a call whose inputs are `specs` and the host arrays `values`, and then the counts among those."""
    specs = specs | {name: Spec(array.shape, name_of(array.dtype)) for name, array in values.items()}
    family.outputs(specs)
    for name in family.counts.intersection(values):
        family.check_counts(name, values[name], specs)


class Adoption:
    """Turns the arrays of one call into the adapter's. The call runs on `device`, on the adapter's stream there."""

    def __init__(self, adapter: Adapter, family: Family, device: int) -> None:
        self._adapter, self._family, self._device = adapter, family, device
        self._lending_streams: set[int] = set()

    def inputs(self, arrays: Arrays, *, are_saved: bool = False) -> Arrays:
        """The inputs as the adapter's arrays. Lists and counts on the host are uploaded, and others are borrowed.

        With `are_saved` they are copied and not borrowed, since autograd would not notice their owner reusing the
        memory.
        """
        adapter, family, device = self._adapter, self._family, self._device
        adopted, uploads = {}, {}
        for name, value in arrays.items():
            framework = framework_of(value)
            may_move = device != CPU and (name in family.counts or not lends_memory(value))
            if framework == adapter.framework and not (may_move and adapter.has_host_values(value)):
                adopted[name] = value
            elif may_move and (values := on_host(family, name, value)) is not None:
                uploads[name] = np.array(in_plain_bytes(values), order="C")
            else:
                if framework == "numpy":
                    buffer = self._host_buffer(name, in_plain_bytes(host_values(family, name, value)))
                else:
                    buffer = self._borrow(name, value)
                adopted[name] = adapter.copy(adapter.wrap(buffer)) if are_saved else adapter.wrap(buffer)
        if uploads:
            check_host_arrays(family, {name: adapter.spec(array) for name, array in adopted.items()}, uploads)
            if adapter.gpu(device).is_capturing(adapter.stream(device)):
                raise ValueError(f"{family.name}: {next(iter(uploads))} must be on the GPU while a graph is captured")
            adopted |= {name: adapter.upload(values, device) for name, values in uploads.items()}
        return {name: adopted[name] for name in arrays}

    def out(self, name: str, value: Any) -> Any:
        """The caller's buffer for a result, as an array of the adapter's over the same memory."""
        label, framework = self._family.out_label(name), framework_of(value)
        what = f"{self._family.name}: {label}"
        if framework == "jax" or not lends_memory(value):
            raise TypeError(f"{what} must be a mutable array, got {type(value).__name__}")
        if framework == self._adapter.framework:
            if framework == "numpy" and not value.flags.writeable:
                raise ValueError(f"{what} must be writable, got a read-only array")
            return value
        buffer = self._host_buffer(label, value) if framework == "numpy" else self._borrow_to_write(label, value)
        if not buffer.writable:
            raise ValueError(f"{what} must be writable, got a read-only array")
        if not self._adapter.strides_in_bytes and any(
            s < 0 or s % NUMPY[buffer.dtype].itemsize for s in buffer.strides
        ):
            raise ValueError(f"{what} must have no negative stride, nor one inside an element, when x is a tensor")
        if framework == "torch":
            adapter_module("torch").ADAPTER.mark_written([value])
        return self._adapter.wrap(buffer)

    def finish(self) -> None:
        """Call it after the launch. The lenders' streams then wait for the kernel before they touch their memory."""
        for theirs in self._lending_streams:
            gpu(self._device).order(self._adapter.stream(self._device), theirs)

    def _host_buffer(self, name: str, values: Array) -> Buffer:
        require_one_device(self._family, {"x": self._device, name: CPU})
        if name_of(values.dtype) not in NUMPY or not values.dtype.isnative:
            raise TypeError(f"{self._family.name}: {name} has an unsupported dtype, {values.dtype}")
        return Buffer.of_numpy(values)

    def _borrow_to_write(self, name: str, value: Any) -> Buffer:
        """Refuses an object that lends a copy, where the result would be lost.

        Not every library says that it has copied. So this borrows twice: two live copies have two addresses.
        """
        first, second = (self._borrow(name, value, may_copy=False) for _ in range(2))
        if first.address != second.address and 0 not in first.shape:
            raise TypeError(f"{self._family.name}: {name} must lend its own memory, but it gave a copy")
        return first

    def _borrow(self, name: str, value: Any, *, may_copy: bool = True) -> Buffer:
        """Also makes our stream wait for the lender's work on the memory."""
        what, device, framework = f"{self._family.name}: {name}", self._device, framework_of(value)
        lent = lendable(self._family, name, value)
        require_one_device(self._family, {"x": device, name: device_of(self._family, name, lent)})
        if device == CPU:
            return borrow(lent, None, what, may_copy=may_copy)
        ours = self._adapter.stream(device)
        if framework in ("cupy", "torch"):  # their `__dlpack__` refuses some streams, and any device but the current
            lender = adapter_module(framework).ADAPTER
            buffer, theirs = lender.buffer(lent), lender.stream(device)
            if buffer.dtype not in NUMPY:
                raise TypeError(f"{what} has an unsupported dtype, {buffer.dtype}")
        elif not hasattr(lent, "__dlpack__"):
            buffer, theirs = borrow_cuda_array(lent, what)
        else:
            with _current_for_torch(device), gpu(device).current():
                return borrow(lent, ours, what, may_copy=may_copy)
        if theirs is not None and theirs not in self._lending_streams:
            self._lending_streams.add(theirs)
            gpu(device).order(theirs, ours)
        return buffer


def _current_for_torch(device: int) -> contextlib.AbstractContextManager[Any]:
    """Makes the device current for torch, which keeps its own beside the driver's. The lender may wrap a tensor."""
    torch = sys.modules.get("torch")
    return torch.cuda.device(device) if torch and torch.cuda.is_initialized() else contextlib.nullcontext()


def run_mixed(
    adapter: Adapter, run: Runner, call: str, arrays: Arrays, outs: Arrays, *, are_saved: bool = False
) -> Arrays:
    """Turns every array into the adapter's, and calls `run`. The caller gets back the very buffers that it gave."""
    adoption = Adoption(adapter, family_of(call), adapter.device_of(arrays["x"]))
    inputs = adoption.inputs(arrays, are_saved=are_saved)
    results = run(call, inputs, {name: adoption.out(name, value) for name, value in outs.items()})
    adoption.finish()
    return results | outs
