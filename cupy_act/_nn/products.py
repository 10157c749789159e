"""PyTorch's grouped matrix product, for any width, dtype and number of experts.

These are operators, so that torch.compile need not trace what depends on addresses and counts, and so that the pass
after a product can work in place under it too.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from .._frameworks.torch import internals
from .._ops.builtin import identity

_MAX_GROUPS = 1023  # of one call
_ALIGNMENT = 16  # bytes, of addresses and strides


@torch.library.custom_op("cupy_act::groups", mutates_args=())
def groups(group_sizes: Tensor, rows: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each expert's size and end, on `device`. Whatever the counts, the ends rise and stay within the rows."""
    if group_sizes.is_cpu:
        sizes = group_sizes.tolist()
        if min(sizes) < 0:
            raise ValueError(f"GroupedMLP: group_sizes must not be negative, got {min(sizes)}")
        if sum(sizes) > rows:
            raise ValueError(f"GroupedMLP: group_sizes must add up to at most {rows}, x's rows, got {sum(sizes)}")
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise ValueError("GroupedMLP: group_sizes must be on the GPU while a graph is captured")
    clamped = group_sizes.clamp(0, rows).to(device, torch.int64, non_blocking=True)
    return clamped, clamped.cumsum(0).clamp_(max=rows).int()


@groups.register_fake
def _(group_sizes: Tensor, rows: int, device: torch.device) -> tuple[Tensor, Tensor]:
    sizes = torch.empty(group_sizes.shape, dtype=torch.int64, device=device)
    return sizes, torch.empty_like(sizes, dtype=torch.int32)


@torch.library.custom_op("cupy_act::grouped_linear", mutates_args=())
def grouped_linear(x: Tensor, weight: Tensor, ends: Tensor, *, zero_padding: bool) -> Tensor:
    """Each row times its expert's `[out, in]` weight. Rows past the last end are unwritten, unless `zero_padding`."""
    y = _linear(x, weight, ends)
    if zero_padding:
        # With the mask inverted, this writes the padding and touches no live row.
        identity(zero_rows(y), row_mask=_row_numbers(y) >= ends[-1], out=y, padding="keep")
    return y


@torch.library.custom_op("cupy_act::grouped_affine", mutates_args=())
def grouped_affine(
    x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor | None, sizes: Tensor, ends: Tensor
) -> Tensor:
    """`scale * (grouped_linear + bias)`, and 0 in the padding."""
    y = _linear(x, weight, ends)
    return identity(y, bias=bias, row_scale=scale, group_sizes=sizes, out=y)


def _fake_rows(x: Tensor, weight: Tensor, *rest: object, **options: object) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[1]))


grouped_linear.register_fake(_fake_rows)
grouped_affine.register_fake(_fake_rows)


@torch.library.custom_op("cupy_act::grouped_weight_gradient", mutates_args=())
def weight_gradient(dy: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    """dy^T x over each expert's rows: `[experts, out, in]`."""
    shape = len(ends), dy.shape[1], x.shape[1]
    if not len(x):
        return x.new_zeros(shape)
    if x.dtype == torch.float64:
        result = x.new_empty(shape)
        for expert, rows in enumerate(_slices(ends)):
            torch.mm(dy[rows].T, x[rows], out=result[expert])
        return result
    dy, x = _aligned(dy, 1), _aligned(x, 1)
    # Of all layouts, only this one takes groups of any size, empty ones too.
    parts = [F.grouped_mm(dy.T, x, offs=ends[:_MAX_GROUPS])]
    for _, start, own_ends in _later_calls(ends):
        parts.append(F.grouped_mm(_shifted(dy, start).T, _shifted(x, start), offs=own_ends))
    result = (torch.cat(parts) if len(parts) > 1 else parts[0])[:, : shape[1], : shape[2]].contiguous()
    if x.is_cuda and torch.cuda.get_device_capability(x.device)[0] > 9:
        # Blackwell's kernel in some releases leaves garbage for an expert with no rows.
        result.masked_fill_((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None], 0)
    return result


@weight_gradient.register_fake
def _(dy: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    return x.new_empty((ends.shape[0], dy.shape[1], x.shape[1]))


def refuse_tangents(values: Iterable[Any]) -> None:
    """The operators would drop them. TorchDynamo traces this."""
    if not internals.may_have_tangents():
        return
    # Neither a compiler's tangents nor those of an outer transform can be seen.
    may_be_hidden = internals.is_in_torch_func() or (torch.compiler.is_compiling() and internals.is_in_forward_mode())
    if may_be_hidden or any(isinstance(t, Tensor) and forward_ad.unpack_dual(t).tangent is not None for t in values):
        raise TypeError("GroupedMLP: forward-mode derivatives are not supported")


def _refusing_tangents(dispatch: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """An exported program calls the operators without the layer."""

    def checked(*arguments: Any, **keywords: Any) -> Tensor:
        refuse_tangents(arguments)
        return dispatch(*arguments, **keywords)

    return checked


internals.intercept(torch.ops.cupy_act.grouped_linear.default, _refusing_tangents)
internals.intercept(torch.ops.cupy_act.grouped_affine.default, _refusing_tangents)


def zero_rows(like: Tensor) -> Tensor:
    """Zeros that cost no memory traffic. A whole row of them, so that kernels can still load vectors."""
    return like.new_zeros(like.shape[1]).expand(like.shape)


def _linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    width = weight.shape[1]
    if not len(x) or x.dtype == torch.float64:  # both refused by grouped_mm
        y = x.new_empty((len(x), width))
        for expert, rows in enumerate(_slices(ends) if len(x) else ()):
            torch.mm(x[rows], weight[expert].T, out=y[rows])
        return y
    x = _aligned(x, 1)
    columns = _aligned(weight.mT, 2) if weight.stride(1) == 1 else _aligned(weight, 2).mT
    y = F.grouped_mm(x, columns[:_MAX_GROUPS], offs=ends[:_MAX_GROUPS])
    for experts, start, own_ends in _later_calls(ends):
        later = F.grouped_mm(_shifted(x, start), columns[experts], offs=own_ends)
        y = torch.where((_row_numbers(y) < start)[:, None], y, _shifted(later, -start))
    # Never a view: autograd forbids changing one in place once an autograd function has returned it.
    return y.contiguous() if y.shape[1] == width else y[:, :width].clone(memory_format=torch.contiguous_format)


def _aligned(array: Tensor, axes: int) -> Tensor:
    """`array` as grouped_mm takes it, with its last `axes` axes padded with zeros. Copied only if it must be."""
    step = _ALIGNMENT // array.element_size()
    shape = (*array.shape[:-axes], *(size + -size % step for size in array.shape[-axes:]))
    if shape != array.shape:
        padded = array.new_zeros(shape)
        padded[tuple(map(slice, array.shape))] = array
        return padded
    if not array.is_contiguous() or array.data_ptr() % _ALIGNMENT:
        array = array.clone(memory_format=torch.contiguous_format)
    return array.view(-1).view(shape)  # "contiguous" allows any stride on an axis of size 1


def _later_calls(ends: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For the experts that one call cannot take: which they are, their first row, and their ends from there."""
    for first in range(_MAX_GROUPS, len(ends), _MAX_GROUPS):
        experts, start = slice(first, first + _MAX_GROUPS), ends[first - 1]
        yield experts, start, ends[experts] - start


def _shifted(array: Tensor, start: Tensor) -> Tensor:
    """The rows from `start` on, moved to the top. A slice would need `start` on the host."""
    return array.index_select(0, (_row_numbers(array) + start).clamp_(0, len(array) - 1))


def _row_numbers(array: Tensor) -> Tensor:
    return torch.arange(len(array), device=array.device)


def _slices(ends: Tensor) -> Iterator[slice]:
    return itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()]))
