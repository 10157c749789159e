"""`moe` on a few tokens without gradients, where the host would spend longer on checks than the GPU on the layer.

Once a call has passed the checks, later calls with the same op and layouts skip them, and only launch the kernels.
"""

import math
from collections.abc import Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.arrays import CPU, VECTOR_BYTES
from .._core.results import PARAMETER
from .._frameworks.eager import Repeated
from .._frameworks.programs import remember
from .._frameworks.torch import internals
from .._frameworks.torch.adapter import ADAPTER, OWN_DEVICES, NoMemory
from .._frameworks.torch.routes import PLAIN_TYPES
from .._ops.op import Op
from .._ops.routing import combine, permute, route_call
from .arguments import BIAS_OF, Tensors, working_dtype
from .products import fits_grouped_mm
from .steps import is_transformed

MOST_TOKENS = 512

KNOWN: dict[Hashable, "Decoding"] = {}


def key_of(op: Op, x: Any, *others: dict[str, Any]) -> Hashable | None:
    """All that the checks and the launches depend on. None if autograd, a tracer or a subclass must see the call."""
    if internals.is_watched() or is_transformed() or type(x) not in PLAIN_TYPES:
        return None
    is_recording = torch.is_grad_enabled()
    key: list[Any] = [ADAPTER.programs, op._text, working_dtype(x)]
    try:
        for tensors in ({"x": x}, *others):
            key.append(len(tensors))
            for name, tensor in tensors.items():
                if tensor is None:
                    continue
                if type(tensor) not in PLAIN_TYPES or (is_recording and tensor.requires_grad) or tensor.is_neg():
                    return None
                shape, strides, dtype, device, address = ADAPTER.describe(tensor)
                key.append((name, shape, strides, dtype, device, address % VECTOR_BYTES))
    except NoMemory:
        return None
    return tuple(key)


def learn(key: Hashable, op: Op, first: tuple[str, ...], x: Tensor, ids: Tensor, weights: dict[str, Any]) -> None:
    """Keeps a `Decoding` for a call that has passed its checks, if it is small, on a GPU, and needs no cast or copy."""
    matrices = [weights[name] for name in (*first, "down_proj")]
    is_plain = all(matrix.dtype == x.dtype == working_dtype(x) and fits_grouped_mm(matrix) for matrix in matrices)
    is_small = ids.numel() > 0 and math.prod(ids.shape[:-1]) <= MOST_TOKENS
    if is_plain and is_small and x.device.type in OWN_DEVICES and ADAPTER.device_of(x) != CPU:
        remember(KNOWN, key, Decoding(op, first, len(matrices[0])))


class Decoding:
    """The kernel launches of `functions.routed_experts` without its checks. The result has the same bits."""

    def __init__(self, op: Op, first: tuple[str, ...], experts: int) -> None:
        self._first = [(name, own, BIAS_OF[own]) for name, own in zip(first, BIAS_OF, strict=False)]
        self._route = Repeated(ADAPTER, route_call("route", experts, with_ends=True))
        self._permute, self._permute_probs = Repeated(ADAPTER, permute._call), Repeated(ADAPTER, permute._call)
        self._activate, self._combine = Repeated(ADAPTER, op._plain_call), Repeated(ADAPTER, combine._call)

    def __call__(
        self, x: Tensor, ids: Tensor, probs: Tensor | None, weights: dict[str, Any], parameters: Tensors
    ) -> Tensor:
        tokens, ids = (x, ids) if x.dim() == 2 else (x.reshape(-1, x.shape[-1]), ids.reshape(-1, ids.shape[-1]))
        sizes, rows, choices, ends = self._route(x=ids)
        (sorted_rows,) = self._permute(x=tokens, rows=rows, choices=choices)
        arrays = {}
        for name, own, own_bias in self._first:
            arrays[own] = F.grouped_mm(sorted_rows, weights[name].mT, offs=ends)
            if (bias := weights.get(f"{name}_bias")) is not None:
                arrays[own_bias] = bias
        if probs is not None:
            (arrays["row_scale"],) = self._permute_probs(x=probs.reshape(*ids.shape, 1), rows=rows, choices=choices)
        for name, tensor in parameters.items():
            arrays[PARAMETER + name] = tensor
        (hidden,) = self._activate(**arrays, group_sizes=sizes)
        second = {"x": F.grouped_mm(hidden, weights["down_proj"].mT, offs=ends), "rows": rows, "choices": choices}
        if (bias := weights.get("down_proj_bias")) is not None:
            second |= {"bias": bias, "expert_ids": ids}
            if probs is not None:
                second["row_scale"] = arrays["row_scale"].view(-1)
        (y,) = self._combine(**second)
        return y if x is tokens else y.view(x.shape)
