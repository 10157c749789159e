"""Builds a kernel's parameter struct: its C++ declaration and its bytes come from one description, so they agree.

A field's C++ type carries what is specialised on, and its bytes carry the run-time values. Every field is padded to
8 bytes. The struct templates named here are in cuda_src/common.
"""

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .._core.arrays import VECTOR_BYTES, Shape, View, round_up
from .._core.functions import Function
from .._core.plan import ROWS, Kernel, Parts

C_TYPES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "float",
    "float64": "double",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "float8_e8m0fnu": "e8m0",
    "float4_e2m1fn": "e2m1",
    "bool": "u8",
    "int8": "u8",  # the small integers are only ever masks, where the sign means nothing
    "int16": "u16",
    "int32": "i32",
    "int64": "i64",
    "uint8": "u8",
    "uint16": "u16",
    "uint32": "u32",
    "uint64": "u64",
}
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103  # from here on, a number rounds to infinity


class Field(NamedTuple):
    """A member of the parameter struct: its C++ type, and its bytes, with a name wherever an address will go."""

    type: str
    parts: Parts


ABSENT = Field("Absent", (bytes(8),))
SAME_COLUMN = Field("SameColumn", ())  # only ever a base class, which takes no room
ROW_COUNT = Field("i64", (ROWS,))


def _padded(data: bytes) -> bytes:
    return data.ljust(max(round_up(len(data), 8), 8), b"\0")


def integer(value: int) -> Field:
    return Field("i64", (struct.pack("q", value),))


def reals(type: str, math: str, values: Sequence[float]) -> Field:
    """A struct of floating-point members."""
    if math == "float32":
        values = [v if abs(v) < _FLOAT32_OVERFLOW else v * float("inf") for v in values]
    data = struct.pack(f"{len(values)}{'f' if math == 'float32' else 'd'}", *values)
    return Field(type, (_padded(data),))


def real(value: float, math: str) -> Field:
    return reals(C_TYPES[math], math, [value])


def constant(value: float, math: str) -> Field:
    """A number in the place of an array."""
    return reals(f"Constant<{C_TYPES[math]}>", math, [value])


def functor(function: Function, parameters: Sequence[float], math: str) -> Field:
    return reals(f"{function.functor}<{C_TYPES[math]}>", math, parameters)


def divisor(value: int) -> Field:
    """A Divisor of common/rows.cuh, with the multiplier and the shift that stand for a division by `value`."""
    value = max(value, 1)
    shift = (value - 1).bit_length()
    magic = ((1 << 32) * ((1 << shift) - value) // value + 1) & 0xFFFFFFFF
    return Field("Divisor", (struct.pack("IIq", magic, min(shift, 31), value),))


def literal(value: bool | int | str) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def record(template: str, arguments: Sequence[Field | bool | int | str], *members: Field) -> Field:
    """An instance of a struct template. A Field among the template's arguments stands for its type."""
    names = ", ".join(a.type if isinstance(a, Field) else literal(a) for a in arguments)
    return Field(f"{template}<{names}>" if names else template, tuple(part for m in members for part in m.parts))


def outer(shape: Shape) -> Field:
    return record("Outer", [len(shape)], *map(divisor, shape))


def widest_access(view: View, most: int) -> int:
    """How many elements, up to `most`, every row can move in one aligned instruction."""
    if view.strides[-1] != view.itemsize:
        return 1
    bits = VECTOR_BYTES | view.misalignment + view.offset | (most & -most) * view.itemsize
    for stride in view.strides[:-1]:
        bits |= stride
    return (bits & -bits) // view.itemsize


def matrix(view: View | None, chunk: int = 1) -> Field:
    """A Matrix of common/matrix.cuh, for a thread that moves up to `chunk` adjacent columns at once."""
    if view is None:
        return ABSENT
    is_strided = view.strides[-1] != view.itemsize
    numbers = view.offset, *view.strides[: None if is_strided else -1]
    stride, code = ("i32", "i") if max(map(abs, numbers)) < 2**31 else ("i64", "q")
    arguments = C_TYPES[view.dtype], len(view.shape) - 1, widest_access(view, chunk), is_strided, stride
    return record("Matrix", arguments, Field("", (view.name, _padded(struct.pack(f"{len(numbers)}{code}", *numbers)))))


def values(view: View | None) -> Field:
    """An array that is read one value at a time: every axis is an outer one."""
    if view is None:
        return ABSENT
    return matrix(view.reshaped((*view.shape, 1), (*view.strides, view.itemsize)))


def _is_unread(field: Field) -> bool:
    return field is ABSENT or field.type == "Outer<1>" or field.type.startswith("Identity<")


def specialise(
    name: str,
    *,
    types: Mapping[str, str],
    constants: Mapping[str, bool | int | str],
    fields: Mapping[str, Field],
    launch_bounds: tuple[int, int],
    functions: Sequence[Function] = (),
) -> tuple[Kernel, Parts]:
    """The kernel `name` for these parameters, and their bytes. Each field also gets a flag `has_<field>`."""
    # Each 64-byte line of parameters that a kernel reads costs it a wait, so the fields that it never reads go last.
    fields = dict(sorted(fields.items(), key=lambda item: _is_unread(item[1])))
    flags = {f"has_{key}": field is not ABSENT for key, field in fields.items()}
    lines = [f"using {key} = {value};" for key, value in types.items()]
    lines += [f"static constexpr auto {key} = {literal(value)};" for key, value in {**constants, **flags}.items()]
    lines += [f"alignas(8) {field.type} {key};" for key, field in fields.items()]
    parts: list[bytes | str] = []
    for field in fields.values():
        for part in field.parts:
            if isinstance(part, bytes) and parts and isinstance(parts[-1], bytes):
                parts[-1] += part
            else:
                parts.append(part)
    size = sum(len(part) if isinstance(part, bytes) else 8 for part in parts)
    preamble = "\n".join(function.cuda for function in functions)
    return Kernel(name, "\n  ".join(lines), size, preamble, launch_bounds), tuple(parts)
