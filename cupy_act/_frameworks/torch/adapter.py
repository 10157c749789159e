"""PyTorch tensors as plain memory, on torch's current stream and from its allocator."""

from typing import Any

import torch

from ..._core.arrays import CPU, Shape, Spec
from ..._core.dtypes import ITEMSIZE, Array, name_of
from ..buffer import Buffer
from ..eager import Eager

# Public torch.cuda.current_stream() takes longer than a launch. Inductor's generated code calls this one too.
raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)


def device_number(tensor: torch.Tensor) -> int:
    return tensor.get_device() if tensor.is_cuda else CPU


def _device(number: int) -> torch.device:
    return torch.device("cpu") if number == CPU else torch.device("cuda", number)


class TorchAdapter(Eager):
    framework = "torch"
    strides_in_bytes = False

    def describe(self, array: torch.Tensor) -> tuple[Any, Any, Any, int, int]:
        return array.shape, array.stride(), array.dtype, array.get_device(), array.data_ptr()

    def spec(self, array: torch.Tensor) -> Spec:
        return spec_of(array)

    def dtype_name(self, dtype: torch.dtype) -> str:
        return name_of(dtype)

    def native_dtype(self, name: str) -> torch.dtype:
        return getattr(torch, name)

    def empty(self, shape: Shape, strides: Shape, dtype: Any, device: int) -> tuple[Any, int]:
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=_device(device))
        return tensor, tensor.data_ptr()

    def copy(self, array: torch.Tensor) -> torch.Tensor:
        return array.detach().clone()

    def wrap(self, buffer: Buffer) -> torch.Tensor:
        dtype = self.native_dtype(buffer.dtype)
        if 0 in buffer.shape:
            return torch.empty(buffer.shape, dtype=dtype, device=_device(buffer.device))
        # Torch has no negative strides, and warns of read-only memory, which is only ever an input here.
        rising = buffer._replace(address=buffer.span()[0], strides=tuple(map(abs, buffer.strides)), writable=True)
        if buffer.device == CPU:
            tensor = torch.from_numpy(rising.to_numpy().view(f"i{ITEMSIZE[buffer.dtype]}"))
        else:
            tensor = torch.as_tensor(rising.as_integers("__cuda_array_interface__"), device=_device(buffer.device))
        reversed_axes = [axis for axis, stride in enumerate(buffer.strides) if stride < 0]
        return (tensor.flip(reversed_axes) if reversed_axes else tensor).view(dtype)

    def upload(self, values: Array, device: int) -> torch.Tensor:
        return super().upload(values, CPU).to(_device(device), non_blocking=True)

    def stream(self, device: int) -> int:
        return raw_stream(device)


def spec_of(tensor: torch.Tensor) -> Spec:
    return Spec(tuple(tensor.shape), name_of(tensor.dtype))


ADAPTER = TorchAdapter()
