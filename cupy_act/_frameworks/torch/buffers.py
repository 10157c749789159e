"""Which buffers a tracer can be trusted to write, and what it takes to fill the others by a copy."""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.arrays import View
from ..._core.dtypes import name_of
from ..._core.family import family_of
from ..constants import is_dynamo
from ..overlap import Overlaps
from ..registry import Arrays
from . import internals
from .adapter import has_memory

_GAP_BETWEEN_STORAGES = 1 << 56  # traced tensors have no addresses, so `refuse_overlaps` makes some up
# Before this release, Inductor counts an input's offset twice when it clones the input to keep its old values.
_CLONE_KEEPS_OFFSET = torch.__version__ >= "2.13"
_is_jit_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined,unused-ignore]


def need_copies(outs: Sequence[Tensor]) -> bool:
    """Whether what traces the call would drop or refuse a write, or might. TorchDynamo traces this."""
    if is_dynamo():
        # One tensor given twice is an error, which `write<N>` reports and copies would hide.
        has_twins = any([a is b for i, a in enumerate(outs) for b in outs[:i]])
        return not (internals.SEES_FUNCTIONALIZATION or has_twins)
    if _is_jit_tracing():
        return True  # it sees no write to a tensor in a list
    if internals.SEES_FUNCTIONALIZATION:
        return internals.is_in_functionalize()
    return not all(map(has_memory, outs))


def compiler_finds(out: Tensor) -> bool:
    """Whether compiled code will hand the operator this buffer's own memory.

    The compiler rebuilds a view from its base, by the view's offset in the storage. That goes wrong if the base has an
    offset too, now or when the graph is run again. Only two kinds of view are rebuilt relative to their base: all of
    it, and a plain slice of a base that starts its storage.
    """
    from torch.fx.experimental.symbolic_shapes import statically_known_true as known
    from torch.fx.experimental.symbolic_shapes import sym_eq

    base = internals.base_in_graph(out)
    if base is None or not (_CLONE_KEEPS_OFFSET or known(base.storage_offset() == 0)):
        return False
    if base is out:
        return True
    if base.dtype != out.dtype or base.ndim != out.ndim or not known(sym_eq(base.stride(), out.stride())):
        return False
    offset = out.storage_offset()
    cut = [axis for axis in range(out.ndim) if not known(out.shape[axis] == base.shape[axis])]
    if not cut:
        return known(offset == base.storage_offset())
    axis, step = cut[0], out.stride(cut[0])
    return (
        len(cut) == 1
        and known(base.storage_offset() == 0)
        and known(step > 0)
        and known(offset % step == 0)
        and known(offset // step + out.shape[axis] <= base.shape[axis])
    )


def as_view_of_its_base(out: Tensor) -> tuple[Any, ...] | None:
    """A base that the compiler finds, and the size, strides and offset in it that give `out`; or None."""
    base = internals.base_in_graph(out)
    if base is None or base.dtype != out.dtype or out.is_neg() or not compiler_finds(base):
        return None
    return base, list(out.shape), list(out.stride()), out.storage_offset() - base.storage_offset()


def _example(size: Any) -> int | None:
    return internals.example_of(size) if isinstance(size, torch.SymInt) else operator.index(size)


def _storage(tensor: Tensor) -> Hashable:
    try:
        return tensor.untyped_storage()
    except RuntimeError:  # torch.func hides it
        return id(tensor)


def refuse_overlaps(call: str, outs: Arrays) -> None:
    """Raises if buffers overlap, as an eager call does. Filling them by copies would not notice.

    Symbolic sizes are taken from the example that is being traced.
    """
    storages: dict[Hashable, int] = {}
    views, addresses = [], []
    for name, out in outs.items():
        numbers: list[Any] = [_example(number) for number in (out.storage_offset(), *out.shape, *out.stride())]
        if None not in numbers:
            shape, strides = numbers[1 : 1 + out.ndim], [out.itemsize * step for step in numbers[1 + out.ndim :]]
            views.append(View(name, tuple(shape), name_of(out.dtype), tuple(strides)))
            start = storages.setdefault(_storage(out), len(storages) * _GAP_BETWEEN_STORAGES)
            addresses.append(start + out.itemsize * numbers[0])
    Overlaps(family_of(call), views, 0).spoiled_inputs(addresses)  # with no inputs, this can only raise
