"""Memory that is borrowed through DLPack or the CUDA array interface.

We read those descriptions ourselves: the `from_dlpack` of NumPy and of CuPy each refuse some dtypes and strides, and
CuPy's takes longer than a launch.
"""

import ctypes
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from .._core.arrays import CPU, Shape, dense_strides
from .._core.dtypes import ITEMSIZE, NUMPY, Array, name_of
from .._cuda.gpu import LEGACY_STREAM, PER_THREAD_STREAM, device_of_address

# The numbers and structs below are those of dlpack.h.
_HOST_TYPES = (1, 3)  # plain and pinned
_GPU_TYPES = (2, 13)  # plain and managed
_BFLOAT = 4
_KINDS = {0: "int", 1: "uint", 2: "float", _BFLOAT: "bfloat"}
_SPECIAL_DTYPES = {(6, 8): "bool", (10, 8): "float8_e4m3fn", (12, 8): "float8_e5m2", (14, 8): "float8_e8m0fnu"}
_READ_ONLY, _IS_COPIED = 1, 2


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Buffer(NamedTuple):
    shape: Shape
    strides: Shape  # in bytes
    dtype: str
    device: int
    address: int
    owner: Any = None  # keeps the memory alive
    writable: bool = True

    @classmethod
    def of_numpy(cls, array: Array) -> "Buffer":
        address = array.__array_interface__["data"][0]
        return cls(array.shape, array.strides, name_of(array.dtype), CPU, address, array, array.flags.writeable)

    def span(self) -> tuple[int, int]:
        """The lowest address, and the one past the highest."""
        if 0 in self.shape:
            return self.address, self.address
        steps = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        low = self.address + sum(step for step in steps if step < 0)
        return low, low + sum(map(abs, steps)) + ITEMSIZE[self.dtype]

    def as_integers(self, protocol: str) -> Any:
        """An object that offers this memory, as integers of the same size, through an array interface."""
        offer = SimpleNamespace(owner=self.owner)  # whoever takes the memory keeps this object, and so its owner
        interface = {"shape": self.shape, "strides": self.strides, "typestr": f"<i{ITEMSIZE[self.dtype]}"}
        setattr(offer, protocol, {**interface, "data": (self.address, not self.writable), "version": 3})
        return offer

    def to_numpy(self) -> Array:
        if 0 in self.shape:
            return np.empty(self.shape, NUMPY[self.dtype])
        return np.asarray(self.as_integers("__array_interface__")).view(NUMPY[self.dtype])


def dlpack_device(value: Any, what: str) -> int:
    kind, number = value.__dlpack_device__()
    if kind not in _HOST_TYPES + _GPU_TYPES:
        raise ValueError(f"{what} must be on the CPU or a CUDA GPU, got DLPack device type {int(kind)}")
    return CPU if kind in _HOST_TYPES else number


def _open(capsule: Any) -> tuple[_Tensor, int]:
    """The tensor in a DLPack capsule, and its flags. The capsule is not consumed."""
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_capsule_pointer(capsule, name)), 0
    if (
        name == b"dltensor_versioned"
        and (managed := _Versioned.from_address(_capsule_pointer(capsule, name))).major == 1
    ):
        return managed.tensor, managed.flags
    raise TypeError(f"cupy_act: expected an unused capsule of DLPack 0 or 1, got {name!r}")


def borrow(value: Any, stream: int | None, what: str, *, may_copy: bool = True) -> Buffer:
    """The memory of an object with `__dlpack__`. Its library makes `stream` wait for any work on it.

    The buffer owns the capsule without consuming it, so dropping the buffer gives the memory back.
    """
    # DLPack forbids 0, and many producers refuse the per-thread stream, which waits for the legacy one by itself.
    request = {} if stream is None else {"stream": LEGACY_STREAM if stream in (0, PER_THREAD_STREAM) else stream}
    try:
        try:
            capsule = value.__dlpack__(**request, max_version=(1, 1), **({} if may_copy else {"copy": False}))
        except TypeError:
            capsule = value.__dlpack__(**request)
    except BufferError as error:
        raise TypeError(f"{what} cannot be read through DLPack: {error}") from error
    tensor, flags = _open(capsule)
    if flags & _IS_COPIED and not may_copy:
        raise TypeError(f"{what} must lend its own memory, but it gave a copy")
    dtype = _SPECIAL_DTYPES.get((tensor.code, tensor.bits), f"{_KINDS.get(tensor.code)}{tensor.bits}")
    if dtype not in NUMPY or tensor.lanes != 1:
        raise TypeError(
            f"{what} has an unsupported DLPack dtype: code {tensor.code}, {tensor.bits} bits, {tensor.lanes} lanes"
        )
    shape, itemsize = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else (), ITEMSIZE[dtype]
    strides = dense_strides(shape, itemsize)
    if tensor.strides:
        # CuPy has divided negative byte strides as unsigned numbers. Multiplying modulo 2^64 undoes that.
        strides = tuple(ctypes.c_int64(stride * itemsize).value for stride in tensor.strides[: tensor.ndim])
    device = CPU if tensor.device_type in _HOST_TYPES else tensor.device_id
    address = (tensor.data or 0) + tensor.byte_offset
    return Buffer(shape, strides, dtype, device, address, (capsule, value), not flags & _READ_ONLY)


def borrow_cuda_array(value: Any, what: str) -> tuple[Buffer, int | None]:
    """The memory of an object with `__cuda_array_interface__`, and the stream that works on it, if it names one."""
    interface = value.__cuda_array_interface__
    dtype, shape, (address, is_read_only) = np.dtype(interface["typestr"]), tuple(interface["shape"]), interface["data"]
    if dtype.name not in NUMPY or not dtype.isnative:
        raise TypeError(f"{what} has an unsupported dtype, {dtype}")
    if interface.get("mask") is not None:
        raise TypeError(f"{what} must have no masked values, which would be read")
    strides = tuple(interface.get("strides") or dense_strides(shape, dtype.itemsize))
    buffer = Buffer(shape, strides, dtype.name, device_of_address(address), address, value, not is_read_only)
    return buffer, interface.get("stream")


class Relabelled:
    """Exports an array of integers through DLPack as `dtype`, which its own library cannot export."""

    def __init__(self, integers: Any, dtype: str) -> None:
        self._integers = integers
        self._code = {name: code for (code, _), name in _SPECIAL_DTYPES.items()}.get(dtype, _BFLOAT)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._integers.__dlpack_device__()

    def __dlpack__(self, **request: Any) -> Any:
        capsule = self._integers.__dlpack__(**request)
        _open(capsule)[0].code = self._code
        return capsule
