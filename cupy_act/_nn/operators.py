"""Importing this registers all the layers' operators. The three here serve programs that earlier releases exported."""

import torch
from torch import Tensor

from .._ops.builtin import identity
from . import fp8 as fp8
from . import groups as groups
from .products import linear, outer

_LIBRARY = torch.library.Library("cupy_act", "FRAGMENT")


def _grouped_linear(x: Tensor, weight: Tensor, ends: Tensor, *, zero_padding: bool) -> Tensor:
    return linear(x, weight, ends, zero_y=zero_padding, zero_dx=True)


def _grouped_affine(
    x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor | None, sizes: Tensor, ends: Tensor
) -> Tensor:
    return identity(linear(x, weight, ends), bias=bias, row_scale=scale, group_sizes=sizes)


def _grouped_weight_gradient(dy: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    return outer(dy, x, ends)


for _function in (_grouped_linear, _grouped_affine, _grouped_weight_gradient):
    _name = _function.__name__.removeprefix("_")
    _LIBRARY.define(_name + torch.library.infer_schema(_function, mutates_args=()))
    _LIBRARY.impl(_name, _function, "CompositeImplicitAutograd")
