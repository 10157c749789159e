"""A call as PyTorch's own operations: for devices without our kernels, for ONNX, and for further derivatives."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..._core.dtypes import FLOATS
from ..._core.family import family_of
from ..._core.portable import Whole
from ..registry import Arrays
from . import internals
from .adapter import checked_results, has_memory, laid_out, new_like, spec_of, specs_of
from .buffers import refuse_overlaps
from .portable import TorchNamespace


def results_of(call: str, arrays: Arrays, outs: Arrays, style: str = "whole") -> Arrays:
    """The portable code, as one block. It writes to no buffer but a pool, and results may be views of each other."""
    family, x = family_of(call), arrays["x"]
    results, inputs = checked_results(call, arrays, outs), specs_of(arrays)
    on_device = {name: tensor.to(x.device) if name in family.counts else tensor for name, tensor in arrays.items()}
    work = Whole(TorchNamespace(x.device, style), on_device, inputs, results, {n: outs[n] for n in family.kept(outs)})
    family.compute(work)
    return {name: work.arrays[name] for name in results}


def _check_counts_on_host(call: str, arrays: Arrays) -> None:
    family = family_of(call)
    for name in family.counts.intersection(arrays):
        counts = torch.func.debug_unwrap(arrays[name])  # it has more axes if vmap maps it
        if counts.is_cpu and has_memory(counts) and counts.shape == arrays[name].shape:
            family.check_counts(name, np.from_dlpack(counts), specs_of(arrays))


def on_another_device(call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    """A whole call, with its checks and its buffers, on a device without our kernels."""
    specs = checked_results(call, arrays, outs)
    _check_counts_on_host(call, arrays)
    refuse_overlaps(call, outs)
    # Copies, because an operator's results must have the strides that it declares, and memory of their own.
    made = {name: t for name, t in results_of(call, arrays, outs).items() if t is not outs.get(name)}
    results = {name: new_like(arrays["x"], specs[name]).copy_(t) for name, t in made.items()}
    for name in outs.keys() & results.keys():
        outs[name].copy_(results[name].view(outs[name].dtype))
    return results | outs


def differentiable(call: str, arrays: Arrays) -> Arrays:
    """Results that autograd and forward mode can follow, to any order."""
    family = family_of(call)
    family.require_derivatives()
    if "saved_x" in family.result_names(arrays) or spec_of(arrays["x"]).dtype not in FLOATS:
        raise TypeError(f"{family.name}: forward-mode and second derivatives need x itself; drop save_input")
    if any(hasattr(tensor, "placements") for tensor in arrays.values()):
        from .sharding import on_shards  # DTensor is slow to import

        return on_shards(lambda call, shards, _: differentiable(call, shards), call, arrays, {})
    specs = checked_results(call, arrays, {})
    _check_counts_on_host(call, arrays)
    results = results_of(call, arrays, {}, "differentiated")
    carriers = results if family.is_gradient else family.carriers()
    return {name: laid_out(t if name in carriers else t.detach(), specs[name]) for name, t in results.items()}


def pulled_back(call: str, arrays: Arrays, wrt: Sequence[str], incoming: Arrays) -> Sequence[Tensor | None]:
    """The gradients of the inputs in `wrt`, from the `incoming` ones of some results, by the portable code."""

    def function(*inputs: Tensor) -> list[Tensor]:
        results = differentiable(call, arrays | dict(zip(wrt, inputs, strict=True)))
        return [results[name] for name in incoming]

    creates_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, so that the gradient of one input takes no path through another.
        inputs = [arrays[name].view_as(arrays[name]) for name in wrt]
        if internals.is_in_torch_func() or not all(tensor.requires_grad for tensor in inputs):
            with torch.set_grad_enabled(creates_graph):  # this serves all cases but saved-tensor hooks
                return torch.func.vjp(function, *(arrays[name] for name in wrt))[1](list(incoming.values()))
        pairs = [pair for pair in zip(function(*inputs), incoming.values(), strict=True) if pair[0].requires_grad]
    if not pairs:
        return [None] * len(wrt)
    results, weights = zip(*pairs, strict=True)
    return torch.autograd.grad(results, inputs, weights, create_graph=creates_graph, allow_unused=True)
