"""What a framework says of its arrays, so that shared code can run a call on their memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from .._core.arrays import CPU, Shape, Spec
from .._core.dtypes import ITEMSIZE, NUMPY, Array, name_of
from .._cuda.gpu import Device, gpu
from .buffer import Buffer

# From a shape, strides in elements and the framework's dtype, to a new array.
Allocator = Callable[[Shape, Shape, Any], Any]


class Notation:
    """How a framework writes dtypes, strides and devices. The defaults are this package's own."""

    strides_in_bytes: ClassVar[bool] = True

    def dtype_name(self, dtype: Any) -> str:
        """Our name for the framework's dtype."""
        return name_of(dtype)

    def native_dtype(self, name: str) -> Any:
        """The framework's dtype for our name."""
        return NUMPY[name]

    def byte_strides(self, strides: Any, dtype: str) -> Shape:
        unit = 1 if self.strides_in_bytes else ITEMSIZE.get(dtype, 1)  # the checks refuse an unknown dtype
        return tuple([stride * unit for stride in strides])

    def device_number(self, device: Any) -> int:
        """CPU, or the number of the GPU."""
        return device

    def gpu(self, number: int) -> Device:
        return gpu(number)


class Adapter(Notation, ABC):
    """How to describe, allocate and copy one framework's arrays."""

    framework: ClassVar[str]
    # Attributes and not methods, so that a warm call reaches the framework's own function with nothing in between.
    address: Callable[[Any], int]  # of an array
    stream: Callable[[int], int]  # from a GPU's number to the handle of the framework's current stream on it

    @abstractmethod
    def describe(self, array: Any) -> tuple[Any, Any, Any, Any, int]:
        """Shape, strides, dtype and device, in whatever hashable form is quickest to get; and the address."""

    @abstractmethod
    def allocator(self, device: int) -> Allocator: ...

    @abstractmethod
    def copy(self, array: Any) -> Any: ...

    @abstractmethod
    def wrap(self, buffer: Buffer) -> Any:
        """An array of this framework over the buffer's memory."""

    def upload(self, values: Array, device: int) -> Any:
        """An array with these values. On the CPU it may share their memory."""
        return self.wrap(Buffer.of_numpy(values))

    def release(self, temporary: Any, device: int) -> None:
        """Called before a temporary is dropped, while a kernel may still use it.

        Usually there is nothing to do: an allocator reuses the memory only for later work on the same stream.
        """

    def mark_written(self, arrays: Iterable[Any]) -> None:
        """Tells a framework that keeps track of writes that a kernel has changed these arrays."""

    def device_of(self, array: Any) -> int:
        return self.device_number(self.describe(array)[3])

    def has_host_values(self, array: Any) -> bool:
        return self.device_of(array) == CPU

    def spec(self, array: Any) -> Spec:
        shape, _, dtype, _, _ = self.describe(array)
        return Spec(tuple(shape), self.dtype_name(dtype))

    def buffer(self, array: Any) -> Buffer:
        shape, strides, native_dtype, device, address = self.describe(array)
        dtype = self.dtype_name(native_dtype)
        return Buffer(
            tuple(shape), self.byte_strides(strides, dtype), dtype, self.device_number(device), address, array
        )

    def to_numpy(self, array: Any) -> Array:
        """A view of an array on the CPU."""
        return self.buffer(array).to_numpy()
