"""Brings the arrays of a call into JAX, and makes the checks that need their values or their devices."""

from typing import Any

import jax
import numpy as np

from ..._core.arrays import CPU, device_name
from ..._core.dtypes import Array
from ..._core.family import Family
from ..foreign import Adoption, check_host_arrays, device_of, on_host
from ..registry import Arrays, adapter_module, framework_of
from .custom_call import specs_of


def is_traced(array: Any) -> bool:
    return isinstance(array, jax.core.Tracer)


def adopted(family: Family, arrays: Arrays) -> Arrays:
    """The inputs as JAX arrays. Those on the host become NumPy arrays, which `jit` then places."""
    x = arrays["x"]
    native, host = {}, {}
    for name, value in arrays.items():
        if not isinstance(value, jax.Array):
            if framework_of(value) != "numpy":
                _check_foreign_device(family, name, value, x)
            if (values := on_host(family, name, value)) is None:
                native[name] = _copy_on_gpu(family, name, value)
            else:
                host[name] = values
        elif value is x or is_traced(value):
            native[name] = value
        elif name in family.counts and _device_number(value) == CPU and value.is_fully_addressable:
            host[name] = np.asarray(value)
        else:
            _check_device(family, name, value, x)
            native[name] = value
    if not host:
        return native
    check_host_arrays(family, specs_of(native), host)
    return native | {name: _snapshot(values) for name, values in host.items()}


def _is_concrete(x: Any) -> bool:
    return isinstance(x, jax.Array) and not is_traced(x)


def _device_number(array: Any) -> int:
    device = next(iter(array.sharding.addressable_devices))
    return CPU if device.platform == "cpu" else device.local_hardware_id


def _device_names(array: Any) -> str:
    return ", ".join(map(str, sorted(array.sharding.device_set, key=lambda device: device.id)))


def _check_device(family: Family, name: str, array: Any, x: Any) -> None:
    """Refuses an array on other devices than x. JAX would move an uncommitted x there, even off the GPU."""
    if array.committed and _is_concrete(x):
        ours, theirs = x.sharding.device_set, array.sharding.device_set
        if ours != theirs and (x.committed or not ours < theirs):
            raise ValueError(
                f"{family.name}: {name} must be on x's device, {_device_names(x)}, got {_device_names(array)}"
            )


def _check_foreign_device(family: Family, name: str, value: Any, x: Any) -> None:
    device = device_of(family, name, value)
    if _is_concrete(x) and device != _device_number(x) and not (device == CPU and name in family.counts):
        raise ValueError(f"{family.name}: {name} must be on x's device, {_device_names(x)}, got {device_name(device)}")


def _snapshot(values: Array) -> Array:
    """A copy, since JAX runs later and may share the memory. Its dtype is 32-bit unless x64 is on."""
    dtype = jax.dtypes.canonicalize_dtype(values.dtype.newbyteorder("="))
    if dtype.kind in "iu" and dtype.itemsize < values.itemsize:
        values = np.clip(values, np.iinfo(dtype).min, np.iinfo(dtype).max)  # wrapping could turn a mask off
    return np.array(values, dtype, order="C")


def _copy_on_gpu(family: Family, name: str, value: Any) -> Any:
    """Another framework's GPU array as JAX's. It is a copy: JAX takes only dense arrays that never change."""
    adapter = adapter_module("cupy").ADAPTER
    device = device_of(family, name, value)
    adoption = Adoption(adapter, family, device)
    copy = adapter.copy(adoption.inputs({name: value})[name])
    adoption.finish()
    with copy.device:
        return jax.dlpack.from_dlpack(copy)
