"""Which of the caller's arrays share memory with the ones that will be written."""

import itertools
from collections.abc import Mapping

import numpy as np

from .._core.dtypes import ITEMSIZE, Array
from .._core.family import Family
from .buffer import Buffer

_SEARCH_STEPS = 10_000


def inputs_to_copy(family: Family, inputs: Mapping[str, Buffer], outs: Mapping[str, Buffer]) -> set[str]:
    """The inputs that writing `outs` would spoil. Raises for buffers that cannot be written."""
    for name, out in outs.items():
        if not out.writable:
            raise ValueError(f"{family.name}: {family.out_label(name)} must be writable, got a read-only array")
        if _overlaps_itself(out):
            raise ValueError(
                f"{family.name}: {family.out_label(name)} must not overlap itself, got strides {out.strides} (bytes)"
            )
    for first, second in itertools.combinations(outs, 2):
        if _overlap(outs[first], outs[second]):
            raise ValueError(
                f"{family.name}: {family.out_label(first)} and {family.out_label(second)} must not overlap"
            )
    return {
        name
        for (name, array), (result, out) in itertools.product(inputs.items(), outs.items())
        if not (any({name, result} <= group for group in family.in_place) and _identical(array, out))
        and _overlap(array, out)
    }


def _identical(a: Buffer, b: Buffer) -> bool:
    if (a.address, a.shape, ITEMSIZE[a.dtype]) != (b.address, b.shape, ITEMSIZE[b.dtype]):
        return False
    return all(size == 1 or s == t for size, s, t in zip(a.shape, a.strides, b.strides, strict=True))


def _share_memory(a: Array, b: Array) -> bool:
    """NumPy solves this from addresses and strides and reads nothing, so the memory may be a GPU's."""
    try:
        return np.shares_memory(a, b, _SEARCH_STEPS)  # type: ignore[arg-type,call-overload,unused-ignore]
    except np.exceptions.TooHardError:
        return True


def _overlap(a: Buffer, b: Buffer) -> bool:
    (a_low, a_high), (b_low, b_high) = a.span(), b.span()
    return a_low < b_high and b_low < a_high and _share_memory(a.to_numpy(), b.to_numpy())


def _overlaps_itself(buffer: Buffer) -> bool:
    reach = ITEMSIZE[buffer.dtype]
    for stride, size in sorted(zip(map(abs, buffer.strides), buffer.shape, strict=True)):
        if size > 1 and stride < reach:
            break
        reach += stride * (size - 1)
    else:
        return False
    array = buffer.to_numpy()
    while array.ndim and array.size:
        if _share_memory(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False
