"""PyTorch's own operations, for the families' portable code."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._core.arrays import Shape, ceil_div, round_up
from ..._core.portable import Namespace

# How PyTorch divides an operation on the CPU, in elements.
_WIDEST_VECTORS = 64
_LEAST_PER_THREAD = 32768


class TorchNamespace(Namespace):
    library = torch
    in_blocks = False

    def __init__(self, device: torch.device, style: str) -> None:
        self.device, self.style = device, style

    def primitive(self, kind: str) -> Callable[..., Any]:
        return torch.eq if kind == "eq" else self.by_common_name(kind)  # torch.equal is something else

    def full(self, shape: Shape, value: float, dtype: str) -> Tensor:
        return torch.full(shape, value, dtype=getattr(torch, dtype), device=self.device)

    def count(self, start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, device=self.device)

    def counts(self, array: Tensor, most: int) -> Tensor:
        return array.long().clamp(0, most)

    def convert(self, array: Tensor, dtype: str) -> Tensor:
        return array.to(getattr(torch, dtype))

    def copy(self, array: Tensor) -> Tensor:
        return array.clone()

    def dense(self, array: Tensor) -> Tensor:
        return array.contiguous()

    def take_along_axis(self, array: Tensor, index: Tensor, axis: int) -> Tensor:
        return array.gather(axis, index.expand(*array.shape[:axis], -1, *array.shape[axis + 1 :]))

    def reinterpret(self, array: Tensor, dtype: str) -> Tensor:
        return array if array.dtype == getattr(torch, dtype) else array.view(getattr(torch, dtype))

    def total(self, array: Tensor, axes: Shape) -> Tensor:
        return array.sum(axes, keepdim=True)

    def running_max(self, vector: Tensor) -> Tensor:
        return vector.cummax(0).values

    def add_rows(self, table: Tensor, index: Tensor, rows: Tensor) -> Tensor:
        # For the same bits in every run: `index_put` adds in a fixed order on CUDA, and `index_add` on the CPU.
        return table.index_put((index,), rows, accumulate=True) if table.is_cuda else table.index_add(0, index, rows)

    def put_rows(self, table: Tensor, index: Tensor, rows: Tensor, wanted: Tensor) -> Tensor:
        """PyTorch cannot skip a write. So an unwanted row repeats a wanted one, or else stores what is there."""
        source = torch.where(wanted, self.count(0, len(index)), wanted.int().argmax())
        index, is_wanted = index[source], wanted[source].reshape(-1, *[1] * (rows.ndim - 1))
        return table.index_put_((index,), torch.where(is_wanted, rows[source], table[index]))

    def assign(self, buffer: Tensor, values: Tensor) -> None:
        buffer.copy_(values)


def _as_numbers(compare: Callable[..., Tensor], a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """A comparison that gives 1 or 0 in a's dtype."""
    return compare(a, b, out=a.new_empty(0) if out is None else out)


def _keep(condition: Tensor, values: Tensor, out: Tensor | None = None) -> Tensor:
    """where(condition, values, 0), by ReLU's backward, which is vectorised as `torch.where` is not."""
    keep = torch.ops.aten.threshold_backward
    return keep.default(values, condition, 0) if out is None else keep.grad_input(values, condition, 0, grad_input=out)


def _sigmoid(values: Tensor, out: Tensor | None = None) -> Tensor:
    """`torch.sigmoid`, padded to whole vectors for each thread.

    PyTorch rounds the elements that are left over differently, so a value's result would depend on its position.
    """
    count = values.numel()
    size = round_up(count, _WIDEST_VECTORS * min(torch.get_num_threads(), ceil_div(count, _LEAST_PER_THREAD) or 1))
    if size == count and values.is_contiguous() and (out is None or out.is_contiguous()):
        return torch.sigmoid(values, out=out)
    padded = values.new_empty(size)
    results = padded[:count].view(values.shape).copy_(values)
    padded.sigmoid_()
    return results if out is None else out.copy_(results)


# Conditions are 1 or 0 in the dtype of the arithmetic, because operations on booleans are not vectorised.
_CPU_PRIMITIVES: dict[str, Callable[..., Tensor]] = {
    **{kind: functools.partial(_as_numbers, getattr(torch, kind)) for kind in ("lt", "le", "gt", "ge", "eq", "ne")},
    "and": torch.mul,
    "or": torch.maximum,
    "not": lambda condition, out=None: torch.eq(condition, 0, out=condition.new_empty(0) if out is None else out),
    "keep": _keep,
    "sigmoid": _sigmoid,
    "clip": lambda values, low, high, out=None: torch.clamp(values, low.item(), high.item(), out=out),
}


class CpuNamespace(TorchNamespace):
    in_blocks = True

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), "torch")
        self.block_elements = Namespace.block_elements * torch.get_num_threads()  # each thread has its own cache

    def primitive(self, kind: str) -> Callable[..., Any]:
        return _CPU_PRIMITIVES.get(kind) or self.by_common_name(kind)

    def add_rows(self, table: Tensor, index: Tensor, rows: Tensor) -> Tensor:
        return table.index_add_(0, index, rows.to(table.dtype))
