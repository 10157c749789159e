"""PyTorch tensors as plain memory, on torch's current stream and from its allocator."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.autograd.graph import increment_version

from ..._core.arrays import CPU, Spec, memory_order
from ..._core.dtypes import ITEMSIZE, Array, name_of
from ..._core.family import Family, family_of
from ..._core.portable import Namespace
from ..adapter import Allocator
from ..buffer import Buffer
from ..eager import Eager
from ..registry import Arrays
from . import internals
from .portable import CpuNamespace

# The devices on which we work on a tensor's memory. In a build for AMD, "cuda" means GPUs that our kernels cannot use.
OWN_DEVICES = ("cpu",) if torch.version.hip else ("cpu", "cuda")


def _device(number: int) -> torch.device:
    return torch.device("cpu") if number == CPU else torch.device("cuda", number)


def spec_of(tensor: torch.Tensor) -> Spec:
    return Spec(tuple(tensor.shape), name_of(tensor.dtype))


def specs_of(tensors: Arrays) -> dict[str, Spec]:
    return {name: spec_of(tensor) for name, tensor in tensors.items()}


def result_specs(family: Family, arrays: Arrays, outs: Arrays) -> dict[str, Spec]:
    """Checks shapes and dtypes, and describes the results. Only x's strides count, for order="K"."""
    inputs = specs_of(arrays)
    return family.results(inputs | {"x": inputs["x"]._replace(strides=arrays["x"].stride())}, specs_of(outs))


class NoMemory(TypeError):
    """A tensor that looks plain is meta, sparse, nested, wrapped by a transform, or on another kind of device."""


def _address_if_empty(tensor: torch.Tensor) -> int:
    """For a tensor whose address is 0, which only an empty one may have."""
    if tensor.is_meta or tensor.numel():
        raise NoMemory("cupy_act: a tensor has no memory")
    return 0


class TorchAdapter(Eager):
    framework = "torch"
    strides_in_bytes = False

    def __init__(self) -> None:
        super().__init__()
        self.address, self.stream = torch.Tensor.data_ptr, self._stream_on_first_use

    def describe(self, array: torch.Tensor) -> tuple[Any, Any, Any, Any, int]:
        try:
            return array.shape, array.stride(), array.dtype, array.device, array.data_ptr() or _address_if_empty(array)
        except RuntimeError as error:
            raise NoMemory(str(error)) from error

    def spec(self, array: torch.Tensor) -> Spec:
        return spec_of(array)

    def native_dtype(self, name: str) -> torch.dtype:
        return getattr(torch, name)

    def device_number(self, device: torch.device) -> int:
        if device.type not in OWN_DEVICES:
            raise NoMemory(f"cupy_act: a tensor on {device} cannot be mixed with another framework's arrays")
        return CPU if device.type == "cpu" else device.index

    def device_of(self, array: torch.Tensor) -> int:
        return self.device_number(array.device)  # a tensor that is being traced has no address to describe

    def has_host_values(self, array: torch.Tensor) -> bool:
        return array.is_cpu and has_memory(array)

    def allocator(self, device: int) -> Allocator:
        return internals.allocator(_device(device))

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

    def mark_written(self, arrays: Iterable[torch.Tensor]) -> None:
        """Raises their versions, so that autograd notices if it had saved one."""
        increment_version(tuple(arrays))

    @contextlib.contextmanager
    def computing(self, arrays: Arrays) -> Iterator[tuple[Namespace, Arrays]]:
        with torch.inference_mode():  # which spares each operation autograd's bookkeeping
            yield CpuNamespace(), arrays

    def _stream_on_first_use(self, device: int) -> int:
        """Finds the quickest way to get the stream, which then replaces this. Doing so at import would start CUDA."""
        self.stream = internals.stream_reader(device)
        return self.stream(device)


ADAPTER = TorchAdapter()


def new_like(x: torch.Tensor, spec: Spec) -> torch.Tensor:
    """An empty result on x's device, and of x's kind: fake, if x is."""
    dtype = ADAPTER.native_dtype(spec.dtype)
    if spec.strides is None:
        return x.new_empty(spec.shape, dtype=dtype)
    return x.new_empty_strided(spec.shape, spec.strides, dtype=dtype)


def laid_out(tensor: torch.Tensor, like: Spec) -> torch.Tensor:
    """The tensor, dense and with its axes in memory in the order of `like`. Autograd can follow this."""
    if like.strides is None:
        return tensor.contiguous()
    order = memory_order(like.shape, like.strides)
    return tensor.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])


def checked_results(call: str, arrays: Arrays, outs: Arrays) -> dict[str, Spec]:
    """`result_specs`, with a check of the devices: all that can be checked of tensors without memory."""
    family, x = family_of(call), arrays["x"]
    results = result_specs(family, arrays, outs)
    for name, tensor in (*arrays.items(), *((family.out_label(name), out) for name, out in outs.items())):
        if tensor.device != x.device and not (name in family.counts and tensor.device.type == "cpu"):
            raise ValueError(f"{family.name}: {name} must be on x's device, {x.device}, got {tensor.device}")
    return results


def has_memory(tensor: torch.Tensor) -> bool:
    """False for fake, sparse, sharded and transformed tensors, and on other devices."""
    with contextlib.suppress(NoMemory):
        is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        return is_plain and tensor.device.type in OWN_DEVICES and bool(ADAPTER.describe(tensor))
    return False


def lend(tensor: torch.Tensor, what: str) -> torch.Tensor:
    """The tensor, ready to be read as memory by a call whose x belongs to another framework."""
    if tensor.requires_grad and torch.is_grad_enabled():
        raise TypeError(f"{what} needs a gradient, which would be dropped because x is no tensor; detach it")
    if not has_memory(tensor):
        raise TypeError(f"{what} must be a dense tensor with memory of its own, because x is no tensor")
    return tensor.detach().resolve_neg()
