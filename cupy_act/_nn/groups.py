"""Two pieces of the experts' layers: where each expert's rows end, and the bias of the down projection."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._families.routing import Combine
from .._frameworks import run
from .._frameworks.torch.internals import is_watched
from .._ops.builtin import identity
from .._ops.routing import Routing, combine, permute
from .products import zero_rows
from .steps import Step, is_traced

_COMBINE = Combine(name="combine").text


def _sizes_and_ends(
    group_sizes: Tensor, rows: int, device: torch.device, layer: str = "GroupedMLP"
) -> tuple[Tensor, Tensor]:
    if group_sizes.is_cpu:
        sizes = group_sizes.tolist()
        if min(sizes) < 0:
            raise ValueError(f"{layer}: group_sizes must not be negative, got {min(sizes)}")
        if sum(sizes) > rows:
            raise ValueError(f"{layer}: group_sizes must add up to at most {rows}, x's rows, got {sum(sizes)}")
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise ValueError(f"{layer}: group_sizes must be on the GPU while a graph is captured")
    return _clamped(group_sizes, rows, device)


def _clamped(group_sizes: Tensor, rows: int, device: torch.device, *_: str) -> tuple[Tensor, Tensor]:
    clamped = group_sizes.clamp(0, rows).to(device, torch.int64, non_blocking=True)
    return clamped, clamped.cumsum(0).clamp(max=rows).int()


_groups = torch.library.custom_op("cupy_act::groups", _sizes_and_ends, mutates_args=())
_groups.register_fake(_clamped)


@_groups.register_vmap
def _(info: Any, in_dims: Any, group_sizes: Tensor, *rest: Any) -> Any:
    each = [_groups(sizes, *rest) for sizes in group_sizes.unbind(in_dims[0])]
    return tuple([torch.stack(parts) for parts in zip(*each, strict=True)]), (0, 0)


def sizes_and_ends(layer: str, group_sizes: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Each expert's number of rows and the row at which it ends, on x's device.

    Bad counts raise if they are on the CPU. On a GPU they are clamped, so that the ends never fall or pass x's rows.
    """
    needs_operator = is_traced(x) or is_traced(group_sizes) or is_watched()
    return (_groups if needs_operator else _sizes_and_ends)(group_sizes, x.shape[0], x.device, layer)


def with_bias(
    y: Tensor,
    bias: Tensor,
    scale: Tensor | None,
    sizes: Tensor,
    routing: Routing | None = None,
    ids: Tensor | None = None,
) -> Tensor:
    """Adds to each row of y its expert's bias, times the row's `scale`.

    With a routing, the same kernel then sums each token's rows. Without one, rows past the last expert's become 0.
    """
    indices = (None, None, None) if routing is None else (routing.rows, routing.choices, ids)
    return _WITH_BIAS(y, bias, scale, sizes, *indices)


def _run_with_bias(
    y: Tensor,
    bias: Tensor,
    scale: Tensor | None,
    sizes: Tensor,
    rows: Tensor | None,
    choices: Tensor | None,
    ids: Tensor | None,
) -> Tensor:
    if rows is None:  # `combine` adds the bias, so pretend that each row is a token with that one row
        choices = torch.arange(len(y), device=y.device)
        rows, ids = choices[:, None], torch.searchsorted(sizes.cumsum(0), choices[:, None], right=True)
    arrays = {"x": y, "rows": rows, "choices": choices, "bias": bias, "expert_ids": ids}
    return run(_COMBINE, arrays if scale is None else {**arrays, "row_scale": scale.reshape(-1)}, {})["y"]


def _plain_with_bias(y: Tensor, bias: Tensor, scale: Tensor | None, sizes: Tensor, *indices: Tensor | None) -> Tensor:
    total = identity(y, group_sizes=sizes) + identity(zero_rows(y), bias=bias, row_scale=scale, group_sizes=sizes)
    return total if indices[0] is None else combine(total, Routing(sizes, *indices[:2]))


def _gradients_with_bias(arguments: Sequence[Any], dy: Tensor, needed: Sequence[bool]) -> Sequence[Tensor | None]:
    """Without a routing, dy's padding rows are not zeroed: the backward of the product before does not read them."""
    _, bias, scale, sizes, rows, choices, _ = arguments
    dy = dy if rows is None else permute(dy, Routing(sizes, rows, choices))
    if not (wrt := tuple([name for name, at in (("bias", 1), ("row_scale", 2)) if needed[at]])):
        return [dy]
    sums = identity.backward(dy, zero_rows(dy), bias=bias, row_scale=scale, group_sizes=sizes, wrt=wrt)
    return dy, sums.bias, sums.row_scale


_WITH_BIAS = Step(
    "expert_bias",
    _run_with_bias,
    fake=lambda y, _bias, _scale, _sizes, rows, *_: y.new_empty(((y if rows is None else rows).shape[0], y.shape[1])),
    plain=_plain_with_bias,
    gradients=_gradients_with_bias,
    reads=lambda _: [False],
)
