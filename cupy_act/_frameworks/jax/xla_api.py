"""The part of XLA's C interface for custom calls (xla/ffi/api/c_api.h) that a handler in Python needs."""

import contextlib
import ctypes
import sys
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

import jax

VERSION = (0, 3)
DTYPES = {
    1: "bool", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "uint8", 7: "uint16", 8: "uint32", 9: "uint64",
    10: "float16", 11: "float32", 12: "float64", 16: "bfloat16", 19: "float8_e5m2", 20: "float8_e4m3fn",
    33: "float8_e8m0fnu",
}  # fmt: skip

_METADATA_EXTENSION = 1
_COMMAND_BUFFER_COMPATIBLE = 1
_STRING_ATTRIBUTE = 4
_INVALID_ARGUMENT, _INTERNAL = 3, 13

_HEADER = (("struct_size", c_size_t), ("extension", c_void_p))
_Handler = ctypes.CFUNCTYPE(c_void_p, c_void_p)
_Function = ctypes.PYFUNCTYPE(c_void_p, c_void_p)  # XLA's getters return at once, so they keep the GIL


class _Version(ctypes.Structure):
    _fields_ = (*_HEADER, ("major", c_int), ("minor", c_int))


class _Metadata(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("version", _Version), ("traits", c_uint32))


class _Extension(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("type", c_int), ("next", c_void_p), ("metadata", POINTER(_Metadata)))


class _Api(ctypes.Structure):
    _fields_ = (
        *_HEADER,
        ("version", _Version),
        ("internal", c_void_p),
        ("create_error", _Function),
        ("unused", c_void_p * 3),
        ("get_stream", _Function),
        ("more_unused", c_void_p * 12),
        ("get_device", _Function),
    )


class _NewError(ctypes.Structure):
    _fields_ = (*_HEADER, ("message", c_char_p), ("code", c_int))


class _StreamQuery(ctypes.Structure):
    _fields_ = (*_HEADER, ("context", c_void_p), ("answer", c_size_t))


class _DeviceQuery(ctypes.Structure):
    _fields_ = (*_HEADER, ("context", c_void_p), ("answer", c_int))


class _Buffer(ctypes.Structure):
    _fields_ = (*_HEADER, ("dtype", c_int), ("address", c_size_t), ("rank", c_int64), ("shape", POINTER(c_int64)))


class _Buffers(ctypes.Structure):
    _fields_ = (*_HEADER, ("size", c_int64), ("types", c_void_p), ("items", POINTER(c_void_p)))


class _Bytes(ctypes.Structure):
    _fields_ = (("data", POINTER(ctypes.c_char)), ("size", c_size_t))


class _Attributes(ctypes.Structure):
    _fields_ = (
        *_HEADER,
        ("size", c_int64),
        ("types", POINTER(c_int)),
        ("names", c_void_p),
        ("items", POINTER(c_void_p)),
    )


def _require_size(what: str, size: int, needed: int, *, exactly: bool = False) -> None:
    """Each of XLA's structs begins with its size, and grows only at its end."""
    if size < needed or (exactly and size != needed):
        raise RuntimeError(
            f"cupy_act does not support JAX {jax.__version__}: XLA's {what} has {size} bytes, expected {needed}. "
            "Install a release of JAX that cupy_act's docs/jax.md names"
        )


def _end_of(field: Any) -> int:
    return field.offset + field.size


class Frame(ctypes.Structure):
    """One run of a custom call."""

    _fields_ = (
        *_HEADER,
        ("api", c_void_p),
        ("context", c_void_p),
        ("stage", c_int),
        ("operands", _Buffers),
        ("results", _Buffers),
        ("attributes", _Attributes),
    )

    def check_layout(self) -> None:
        """Raises if this XLA's structs are not laid out as ours are."""
        _require_size("call frame", self.struct_size, ctypes.sizeof(Frame))
        _require_size("table of functions", _Api.from_address(self.api).struct_size, ctypes.sizeof(_Api))
        for name in ("operands", "results", "attributes"):  # they lie in the frame, so a longer one moves the next
            part = getattr(self, name)
            _require_size(f"list of {name}", part.struct_size, ctypes.sizeof(part), exactly=name != "attributes")
        for address in self.operands.items[: self.operands.size]:
            _require_size("buffer", _Buffer.from_address(address).struct_size, ctypes.sizeof(_Buffer))

    def text(self) -> bytes:
        """The call's only attribute."""
        attributes = self.attributes
        if attributes.size != 1 or attributes.types[0] != _STRING_ATTRIBUTE:
            raise ValueError("cupy_act: its custom call takes one attribute, a string")
        span = _Bytes.from_address(attributes.items[0])
        return span.data[: span.size]

    def buffers(self) -> list[tuple[int, tuple[int, ...], int]]:
        """The dtype's code, the shape and the address of each operand, and then of each result. All are row-major."""
        operands, results = self.operands, self.results
        buffers = map(_Buffer.from_address, operands.items[: operands.size] + results.items[: results.size])
        return [(buffer.dtype, tuple(buffer.shape[: buffer.rank]), buffer.address) for buffer in buffers]

    def stream(self) -> int:
        return self._ask(_Api.from_address(self.api).get_stream, _StreamQuery)

    def device(self) -> int:
        return self._ask(_Api.from_address(self.api).get_device, _DeviceQuery)

    def _ask(self, getter: Any, kind: type[ctypes.Structure]) -> int:
        query = kind(ctypes.sizeof(kind), None, self.context)
        if getter(ctypes.addressof(query)):
            raise RuntimeError("cupy_act: XLA gave its custom call no GPU stream")
        return query.answer

    def can_report(self) -> bool:
        """Whether this XLA's structs reach as far as the function that creates an error."""
        has_api = self.struct_size >= _end_of(Frame.api)
        return has_api and _Api.from_address(self.api).struct_size >= _end_of(_Api.create_error)

    def describe_handler(self, traits: int) -> None:
        """Answers XLA's query at a handler's registration. It refuses a handler that leaves the version blank."""
        query = _Extension.from_address(self.extension)
        if not self.can_report():
            self.check_layout()
        _require_size("query", query.struct_size, _end_of(_Extension.next))
        metadata = query.metadata.contents
        _require_size("metadata", metadata.struct_size, _end_of(_Metadata.traits))
        metadata.version = _Version(ctypes.sizeof(_Version), None, *VERSION)
        metadata.traits = traits

    def error(self, exception: BaseException) -> int | None:
        """The address of a new XLA error for the exception. If XLA cannot take one, it is printed."""
        message = type(exception).__name__
        with contextlib.suppress(Exception):
            message += f": {exception}"
        if not self.can_report():
            print(message, file=sys.stderr)
            return None
        code = _INVALID_ARGUMENT if isinstance(exception, TypeError | ValueError) else _INTERNAL
        request = _NewError(ctypes.sizeof(_NewError), None, message.encode(errors="replace"), code)
        return _Api.from_address(self.api).create_error(ctypes.addressof(request))


_callbacks: list[object] = []  # XLA keeps bare pointers to them


def handler_for(execute: Callable[[Frame], None], traits: int = 0) -> Callable[[int], int | None]:
    """What XLA calls with a frame's address. It returns an error's address, or None."""
    is_checked = False

    def handle(address: int) -> int | None:
        nonlocal is_checked
        frame = Frame.from_address(address)
        try:
            if frame.extension and _Extension.from_address(frame.extension).type == _METADATA_EXTENSION:
                frame.describe_handler(traits)
                return None
            if not is_checked:  # all of one XLA's frames are laid out alike
                frame.check_layout()
                is_checked = True
            execute(frame)
        except BaseException as exception:  # ctypes would only print it, and XLA would use the unwritten results
            return frame.error(exception)
        return None

    return handle


def register(target: str, platform: str, execute: Callable[[Frame], None], *, capturable: bool = False) -> None:
    """Makes `execute` the handler of a custom call.

    `capturable` promises that it only launches kernels on the frame's stream, so that XLA may record and replay it.
    """
    _callbacks.append(callback := _Handler(handler_for(execute, _COMMAND_BUFFER_COMPATIBLE if capturable else 0)))
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(callback), platform=platform)
