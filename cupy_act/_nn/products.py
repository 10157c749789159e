"""PyTorch's grouped matrix product, for any width, dtype and number of experts, with derivatives of any order.

Expert e has the rows up to `ends[e]`. Those past the last end are padding: no product reads them.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._frameworks import constant
from .._frameworks.constants import is_dynamo
from .._frameworks.torch.adapter import has_memory
from .._ops.builtin import identity
from .steps import Step

_MAX_GROUPS = 1023  # the most that one call of grouped_mm takes
_ALIGNMENT = 16  # grouped_mm needs addresses and strides that are multiples of this many bytes


def linear(x: Tensor, weight: Tensor, ends: Tensor, *, zero_y: bool = False, zero_dx: bool = False) -> Tensor:
    """Each row times its expert's `[out, in]` weight.

    The padding rows of the result hold garbage unless `zero_y`, and those of x's gradient unless `zero_dx`.
    """
    return (_SYNCED_LINEAR if waits_for_gpu(x) else _LINEAR)(x, weight, ends, zero_y, zero_dx)


def outer(dy: Tensor, x: Tensor, ends: Tensor, as_transposed: bool = False) -> Tensor:
    """The weights' gradient, dy^T x over each expert's rows: `[experts, out, in]`. See `is_transposed` for the flag."""
    step = _SYNCED_OUTER if waits_for_gpu(x) else _OUTER
    return step(x, dy, ends).mT if as_transposed else step(dy, x, ends)


def is_transposed(weight: Tensor) -> bool:
    """Whether it lies in memory as `[in, out]`. Its gradient must then lie so too, or autograd would copy that."""
    return weight.stride(-2) == 1 and weight.stride(-1) != 1


def fits_grouped_mm(weight: Tensor) -> bool:
    """Whether one call of `grouped_mm` takes `weight.mT` as it is."""
    stored = weight.mT if is_transposed(weight) else weight
    is_whole = len(weight) <= _MAX_GROUPS and weight.dtype != torch.float64
    is_aligned = not any(size * weight.itemsize % _ALIGNMENT for size in weight.shape[1:])
    return is_whole and is_aligned and _aligned(stored, 2) is stored


def zero_rows(like: Tensor) -> Tensor:
    """Zeros of `like`'s shape, as one row that is expanded. With a single element, kernels could load no vectors."""
    return like.new_zeros(like.shape[1]).expand(like.shape)


def _has_grouped_kernel(_: str, /, device: int) -> bool:
    return not torch.cuda.is_available() or torch.cuda.get_device_capability(device)[0] in (9, 10)


def waits_for_gpu(x: Tensor) -> bool:
    """Whether `grouped_mm` reads the ends on the host, so that the compiler must keep it out of a CUDA graph."""
    return x.is_cuda and not (
        x.dtype == torch.bfloat16 and constant(_has_grouped_kernel, "", {"device": x.device.index})
    )


def _run_linear(x: Tensor, weight: Tensor, ends: Tensor, zero_y: bool, zero_dx: bool) -> Tensor:
    y = _linear(x, weight, ends)
    if zero_y or torch.is_anomaly_enabled():
        # Anomaly mode would report NaN in the padding. The mask selects the padding, so only that is written.
        # `y.data` leaves y's version as it is: a selective checkpoint that has kept y would refuse a changed one.
        identity(zero_rows(y), row_mask=_row_numbers(y) >= ends[-1], out=y.data, padding="keep")
    return y


def _linear_gradients(arguments: Sequence[Any], dy: Tensor, needed: Sequence[bool]) -> Sequence[Tensor | None]:
    x, weight, ends, _, zero_dx = arguments
    dx = linear(dy, weight.mT, ends, zero_y=zero_dx, zero_dx=True) if needed[0] else None
    return dx, outer(dy, x, ends, is_transposed(weight)) if needed[1] else None


def _run_outer(dy: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    shape = len(ends), dy.shape[1], x.shape[1]
    if not len(x):
        return x.new_zeros(shape)
    if x.dtype == torch.float64:
        result = x.new_empty(shape)
        for expert, rows in enumerate(_slices(ends)):
            torch.mm(dy[rows].T, x[rows], out=result[expert])
        return result
    dy, x = _aligned(dy, 1), _aligned(x, 1)
    # Only with dy and x row-major does grouped_mm take groups of any size, empty ones too.
    parts = [F.grouped_mm(dy.T, x, offs=ends[:_MAX_GROUPS])]
    for _, start, own_ends in _later_calls(ends):
        parts.append(F.grouped_mm(_shifted(dy, start).T, _shifted(x, start), offs=own_ends))
    result = (torch.cat(parts) if len(parts) > 1 else parts[0])[:, : shape[1], : shape[2]].contiguous()
    if x.is_cuda and torch.cuda.get_device_capability(x.device)[0] > 9:
        # Blackwell's kernel in some releases leaves garbage for an expert with no rows.
        result.masked_fill_((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None], 0)
    return result


def _outer_gradients(arguments: Sequence[Any], grad: Tensor, needed: Sequence[bool]) -> Sequence[Tensor | None]:
    dy, x, ends = arguments
    zeroed = functools.partial(linear, ends=ends, zero_y=True, zero_dx=True)
    return zeroed(x, grad) if needed[0] else None, zeroed(dy, grad.mT) if needed[1] else None


def _split_by_expert(ends: Tensor, *arrays: Tensor) -> Iterator[tuple[Any, list[Tensor]]]:
    """For each expert, a slice that selects its rows, and those rows of each array.

    Where a tracer or a transform hides the ends' values: a mask instead, and the whole arrays with other rows zeroed.
    """
    known = None if is_dynamo() else torch.func.debug_unwrap(ends)
    if known is not None and has_memory(known) and known.shape == ends.shape:
        for rows in _slices(known):
            yield rows, [array[rows] for array in arrays]
        return
    expert_of_row = (_row_numbers(arrays[0])[:, None] >= ends).sum(1, keepdim=True)
    for expert in range(len(ends)):
        yield expert_of_row == expert, [torch.where(expert_of_row == expert, array, 0) for array in arrays]


def _plain_linear(x: Tensor, weight: Tensor, ends: Tensor, *_: bool) -> Tensor:
    parts = [(rows, own @ w.mT) for (rows, (own,)), w in zip(_split_by_expert(ends, x), weight.unbind(), strict=True)]
    if isinstance(last := parts[-1][0], slice):
        return F.pad(torch.cat([y for _, y in parts]), (0, 0, 0, len(x) - last.stop))
    return functools.reduce(torch.add, [torch.where(rows, y, 0) for rows, y in parts])


def _plain_outer(dy: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    return torch.stack([own_dy.mT @ own_x for _, (own_dy, own_x) in _split_by_expert(ends, dy, x)])


def _linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    width = weight.shape[1]
    if not len(x) or x.dtype == torch.float64:  # both refused by grouped_mm
        y = x.new_empty((len(x), width))
        for expert, rows in enumerate(_slices(ends) if len(x) else ()):
            torch.mm(x[rows], weight[expert].T, out=y[rows])
        return y
    x = _aligned(x, 1)
    columns = _aligned(weight.mT, 2) if is_transposed(weight) else _aligned(weight, 2).mT
    are_few = len(ends) <= _MAX_GROUPS  # the usual case, which skips the slicing and its microseconds
    y = F.grouped_mm(x, columns if are_few else columns[:_MAX_GROUPS], offs=ends if are_few else ends[:_MAX_GROUPS])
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
    # A contiguous tensor may have any stride on an axis of size 1, and grouped_mm checks it. The views reset it.
    return array.view(-1).view(shape) if 1 in shape else array


def _later_calls(ends: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For each batch of experts after the first _MAX_GROUPS: their slice, their first row, and their ends from it."""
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


_linear_step = functools.partial(
    Step,
    run=_run_linear,
    fake=lambda x, weight, *_: x.new_empty((x.shape[0], weight.shape[1])),
    plain=_plain_linear,
    gradients=_linear_gradients,
    reads=lambda have_gradients: have_gradients[1:2],  # x is kept only for the weight's gradient
)
_outer_step = functools.partial(
    Step,
    run=_run_outer,
    fake=lambda dy, x, ends: x.new_empty((ends.shape[0], dy.shape[1], x.shape[1])),
    plain=_plain_outer,
    gradients=_outer_gradients,
    reads=lambda _: (),
)
_LINEAR, _SYNCED_LINEAR = _linear_step("expert_linear"), _linear_step("synced_expert_linear", synchronizes=True)
_OUTER, _SYNCED_OUTER = _outer_step("expert_outer"), _outer_step("synced_expert_outer", synchronizes=True)
