"""The shape and dtype of a step's result, as far as they follow from what is known of its operands."""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any

import torch

from .nodes import Node
from .pointwise import CONDITIONS, FORMULAS

Shape = tuple[Any, ...]


def inferred_shape(node: Node) -> Shape | None:
    shapes = [operand.shape for operand in node.operands if operand.kind != "fact"]
    if not shapes or None in shapes:
        return None
    if node.name in FORMULAS and node.name != "prelu":
        axes = itertools.zip_longest(*(reversed(shape or ()) for shape in shapes), fillvalue=1)
        return tuple(_broadcast(set(sizes) - {1}) for sizes in axes)[::-1]
    if node.name in ("to", "contiguous", "rms_norm", "prelu", "dropout"):
        return shapes[0]
    try:
        return _RULES[node.name](shapes[0], *node.args[1:], **node.kwargs)
    except (LookupError, TypeError, ZeroDivisionError):  # no rule, or arguments that it does not know
        return None


def _broadcast(sizes: set[Any]) -> Any:
    return 1 if not sizes else sizes.pop() if len(sizes) == 1 else None


def _view(shape: Shape, *sizes: Any) -> Shape | None:
    new = sizes[0] if isinstance(sizes[0], tuple | list) else sizes
    if isinstance(new[0], torch.dtype) or (isinstance(new[0], Node) and sizes == new and len(new) == 1):
        return None
    missing = None
    if None not in shape and [s for s in shape if type(s) is not int] == [s for s in new if type(s) is not int]:
        missing = math.prod(s for s in shape if type(s) is int) // abs(math.prod(s for s in new if type(s) is int))
    return tuple(missing if size == -1 else size for size in new)


def _flatten(shape: Shape, start_dim: int = 0, end_dim: int = -1) -> Shape:
    start, end = start_dim % len(shape), end_dim % len(shape) + 1
    are_known = all(type(size) is int for size in shape[start:end])
    return (*shape[:start], math.prod(shape[start:end]) if are_known else None, *shape[end:])


def _unflatten(shape: Shape, dim: int, sizes: Shape) -> Shape:
    dim %= len(shape)
    return (*shape[:dim], *(_view(shape[dim : dim + 1], sizes) or ()), *shape[dim + 1 :])


def _squeeze(shape: Shape, dim: int) -> Shape | None:
    dim %= len(shape)
    return (*shape[:dim], *shape[dim + 1 :]) if shape[dim] == 1 else None


def _mean(shape: Shape, dim: Any, keepdim: bool = False) -> Shape | None:
    (axis,) = dim if isinstance(dim, tuple | list) and len(dim) == 1 else (dim,)
    return (*shape[:-1], 1) if keepdim and axis in (-1, len(shape) - 1) else None


# These keep the order of the elements.
RESHAPES: dict[str, Any] = {
    "view": _view,
    "reshape": _view,
    "flatten": _flatten,
    "unflatten": _unflatten,
    "squeeze": _squeeze,
}
_RULES: dict[str, Any] = {**RESHAPES, "mean": _mean}


def known_dtype(node: Node) -> torch.dtype | None:
    """The dtype of a cast's result. That of any other step may depend on autocast, so it is None."""
    is_cast = node.name == "to" and len(node.args) == 2 and isinstance(node.args[1], torch.dtype)
    return node.args[1] if is_cast else None


_CAST_BY_AUTOCAST = (
    "pow",
    "square",
    "rsqrt",
    "reciprocal",
    "exp",
    "expm1",
    "log",
    "log1p",
    "softplus",
    "prelu",
    "rms_norm",
)


def autocast_may_change(step: Node) -> bool:
    """Whether autocast may give the step's result another dtype. PyTorch runs `1 / x` as a `reciprocal`."""
    return step.name in _CAST_BY_AUTOCAST or (step.name == "truediv" and not isinstance(step.args[0], Node))


def is_autocast(x: torch.Tensor) -> bool:
    return torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type)


def promoted_dtype(steps: Iterable[Node], given: dict[Node, torch.dtype]) -> torch.dtype:
    """The dtype of the last step's result without autocast. `given` overrides the dtypes of the steps' inputs."""
    dtypes = dict(given)

    def dtype_of(thing: Any) -> Any:
        return thing if isinstance(thing, torch.dtype) else dtypes.get(thing) or thing.dtype

    for step in steps:
        tensors = [operand for operand in step.operands if operand.kind != "fact"]
        if step.name == "to":
            dtype = dtype_of(step.args[1])
        elif step.name in CONDITIONS:
            dtype = torch.bool
        elif step.name == "rms_norm":
            dtype = dtype_of(tensors[0])
        else:  # in PyTorch's promotion, a tensor of rank 0 counts only if all have rank 0
            ranked = [each for each in tensors if each.shape != () and dtype_of(each) != torch.bool]
            dtype = functools.reduce(torch.promote_types, map(dtype_of, ranked or tensors))
        dtypes[step] = dtype
    return dtype
