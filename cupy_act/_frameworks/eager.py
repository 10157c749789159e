"""Runs a call at once, on arrays that have memory. NumPy, CuPy and PyTorch each fill in how their arrays work."""

import functools
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from .._core.arrays import CPU, VECTOR_BYTES, Shape, Spec, View, dense_strides
from .._core.dtypes import ITEMSIZE, NUMPY, Array, name_of
from .._core.family import Family, family_of
from .._core.plan import WORKSPACE
from .._cuda.gpu import Device, gpu
from .buffer import Buffer
from .overlap import inputs_to_copy
from .programs import Prepared, Programs, Signature, require_one_device
from .registry import Arrays, framework_of


class Eager(ABC):
    framework: str
    strides_in_bytes = True

    def __init__(self) -> None:
        self.programs = Programs(self._view, self.native_dtype, self.device)

    @abstractmethod
    def describe(self, array: Any) -> tuple[Any, Any, Any, int, int]:
        """Shape, strides and dtype as the framework gives them, then the device and the address."""

    @abstractmethod
    def dtype_name(self, dtype: Any) -> str: ...

    @abstractmethod
    def native_dtype(self, name: str) -> Any: ...

    @abstractmethod
    def empty(self, shape: Shape, strides: Shape, dtype: Any, device: int) -> tuple[Any, int]:
        """A new array, with strides in elements, and its address."""

    @abstractmethod
    def copy(self, array: Any) -> Any: ...

    @abstractmethod
    def wrap(self, buffer: Buffer) -> Any:
        """An array over the same memory."""

    def upload(self, values: Array, device: int) -> Any:
        """An array with these values. On the CPU it may share their memory."""
        return self.wrap(Buffer.of_numpy(values))

    def release(self, temporary: Any, device: int) -> None:  # noqa: B027
        """Before a temporary is dropped. That is safe: allocators reuse it only behind the launch, on its stream."""

    def stream(self, device: int) -> int:
        return 0

    def device(self, number: int) -> Device:
        return gpu(number)

    def buffer(self, array: Any) -> Buffer:
        shape, strides, dtype, device, address = self.describe(array)
        view = self._view(("", shape, strides, dtype, device, 0))
        return Buffer(view.shape, view.strides, view.dtype, device, address, array)

    def to_numpy(self, array: Any) -> Array:
        """A view of an array on the CPU."""
        return self.buffer(array).to_numpy()

    def spec(self, array: Any) -> Spec:
        shape, _, dtype, _, _ = self.describe(array)
        return Spec(tuple(shape), self.dtype_name(dtype))

    def _view(self, signature: Signature) -> View:
        name, shape, strides, native_dtype, _, misalignment = signature
        dtype = self.dtype_name(native_dtype)
        unit = 1 if self.strides_in_bytes else ITEMSIZE.get(dtype, 1)
        return View(name, tuple(shape), dtype, tuple(stride * unit for stride in strides), misalignment)

    def execute(self, call: str, arrays: Arrays, outs: Arrays) -> Arrays:
        """Every array is this framework's, and x is the first."""
        key: list[Any] = [call, len(arrays)]
        addresses = []
        for name, array in (*arrays.items(), *outs.items()):
            shape, strides, dtype, device, address = self.describe(array)
            key.append((name, shape, strides, dtype, device, address % VECTOR_BYTES))
            addresses.append(address)
        device = key[2][4]
        if device == CPU:
            return self._compute(call, tuple(key[2:]), arrays, outs)
        prepared = self.programs.ready.get(whole_key := tuple(key)) or self.programs.prepare(whole_key)
        if outs and (apart := self._apart_from_outs(family_of(call), arrays, outs)) is not arrays:
            return self.execute(call, apart, outs)
        card = prepared[0].device
        if card.current_context() == card.context:
            return self._launch(prepared, addresses, device, outs)
        with card.current():
            return self._launch(prepared, addresses, device, outs)

    def _launch(self, prepared: Prepared, addresses: list[int], device: int, outs: Arrays) -> Arrays:
        results, (program, allocations) = dict(outs), prepared
        for name, shape, strides, dtype in allocations:
            results[name], address = self.empty(shape, strides, dtype, device)
            addresses.append(address)
        program.launch(addresses, self.stream(device))
        if WORKSPACE in results:
            self.release(results.pop(WORKSPACE), device)
        return results

    def _apart_from_outs(self, family: Family, arrays: Arrays, outs: Arrays) -> Arrays:
        inputs, targets = ({name: self.buffer(array) for name, array in some.items()} for some in (arrays, outs))
        spoiled = inputs_to_copy(family, inputs, targets)
        return {**arrays, **{name: self.copy(arrays[name]) for name in spoiled}} if spoiled else arrays

    def _compute(self, call: str, signatures: tuple[Signature, ...], arrays: Arrays, outs: Arrays) -> Arrays:
        family = family_of(call)
        specs = tuple((s[0], Spec(tuple(s[1]), self.dtype_name(s[3]))) for s in signatures)
        wanted = _checked_results(call, specs, len(arrays))
        require_one_device(family, {family.out_label(s[0]) if s[0] in outs else s[0]: s[4] for s in signatures})
        for name in family.counts.intersection(arrays):
            family.check_counts(name, self.to_numpy(arrays[name]), dict(specs[: len(arrays)]))
        if outs:
            arrays = self._apart_from_outs(family, arrays, outs)
        results = dict(outs)
        for name, spec in wanted.items():
            if name not in outs:
                strides = spec.strides or dense_strides(spec.shape)
                results[name], _ = self.empty(spec.shape, strides, self.native_dtype(spec.dtype), CPU)
        on_host = {name: self.to_numpy(array) for name, array in (arrays | results).items()}
        compute_on_host(family, on_host, family.kept(outs))
        return results


def compute_on_host(family: Family, arrays: dict[str, Array], kept: frozenset[str]) -> None:
    with np.errstate(all="ignore"):  # NaN and overflow are results, as on the GPU
        family.compute(arrays, kept)


@functools.lru_cache(maxsize=256)
def _checked_results(call: str, specs: tuple[tuple[str, Spec], ...], input_count: int) -> dict[str, Spec]:
    return family_of(call).results(dict(specs[:input_count]), dict(specs[input_count:]))


def require_unmasked(family: Family, name: str, value: Any) -> None:
    if type(value) is not np.ndarray and isinstance(value, np.ndarray) and np.ma.is_masked(value):
        raise TypeError(f"{family.name}: {name} must have no masked values, which would be read; use .filled()")


def _foreign_item(value: Any) -> Any:
    """An array that is not NumPy's, from anywhere in nested lists, or None."""
    if not isinstance(value, list | tuple) or set(map(type, value)) <= {float, int, bool}:
        return None
    for item in value:
        found = _foreign_item(item) if framework_of(item) == "numpy" else item
        if found is not None:
            return found
    return None


def host_values(family: Family, name: str, value: Any) -> Array:
    """A number, a list or a NumPy array as an array with a dtype that its slot can take."""
    require_unmasked(family, name, value)
    try:
        if name == "x" and (item := _foreign_item(value)) is not None:  # the result would silently be NumPy's
            raise TypeError(
                f"got a {type(value).__name__} of {type(item).__name__}; pass the arrays one by one, or stack them"
            )
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise TypeError(f"{family.name}: {name} must be an array or a list of numbers: {error}") from error
    if family.takes_integers(name, name_of(array.dtype)):
        return array.astype(np.int64) if not array.size and not isinstance(value, np.ndarray) else array
    if array.dtype.kind in "iu" or (array.dtype.kind == "b" and not isinstance(value, np.ndarray)):
        return array.astype(NUMPY["float64"])
    if array.dtype.kind in "OSU":
        raise TypeError(f"{family.name}: {name} must be an array of numbers, got {type(value).__name__}")
    return array
