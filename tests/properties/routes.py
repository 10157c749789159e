"""The routes of a PyTorch call. Each gives a job's outcome: the bytes of its results and buffers, or its error."""

import contextlib
import dataclasses
import pickle
import sys
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

import cupy_act as ca
from tests.emulator.tensors import emulating_tensors
from tests.support.backends import Torch


@dataclasses.dataclass
class Job:
    """A call, apart from any process. An array is the number of a block of memory, and the view of it."""

    op: Any
    method: str  # "forward", "backward", "quantize", or "autograd" for forward and then the gradients
    options: dict
    memory: list
    arrays: dict  # under the op's keywords; a buffer under "out_" and its field

    @classmethod
    def of(cls, op, method, options, arrays):
        backend = Torch("cpu")
        tensors = backend.put_all(arrays)
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors.values()}
        views = {
            name: ([*storages].index(t.untyped_storage().data_ptr()), t.dtype, t.shape, t.stride(), t.storage_offset())
            for name, t in tensors.items()
        }
        memory = [torch.empty(0, dtype=torch.uint8).set_(storage).numpy() for storage in storages.values()]
        return cls(op, method, options, memory, views)

    def tensors(self, device):
        """Fresh ones, and the blocks under them. Arrays that are one view are one tensor."""
        blocks = [torch.from_numpy(block).to(device, copy=True) for block in self.memory]
        made = {
            view: torch.empty(0, dtype=view[1], device=device).set_(
                blocks[view[0]].untyped_storage(), view[4], *view[2:4]
            )
            for view in self.arrays.values()
        }
        return {name: made[view] for name, view in self.arrays.items()}, blocks


def _parts(q):
    if q is None:
        return []
    own = q.data.view(torch.uint8), q.scale, q.amax, q.tensor_scale, q.dequantize()
    return [part for part in own if part is not None] + _parts(q.transposed)


def _quantized_out(outs):
    transposed = ca.Quantized(outs["transposed"], None) if "transposed" in outs else None
    return ca.Quantized(outs.get("data"), outs.get("scale"), transposed=transposed) if outs else None


class Call(torch.nn.Module):
    def __init__(self, job):
        super().__init__()
        self.op, self.method, self.options = job.op, job.method, job.options

    def forward(self, tensors):
        outs = {name[4:]: tensor for name, tensor in tensors.items() if name.startswith("out_")}
        given = {name: tensor for name, tensor in tensors.items() if not name.startswith("out_")}
        if self.method == "backward" and "format" in self.options:
            grads = self.op.backward(**given, **self.options, out=ca.Grads(x=_quantized_out(outs)) if outs else None)
            sums = grads.bias, grads.row_scale, *grads.parameters.values()
            return _parts(grads.x) + _parts(grads.up) + [value for value in sums if value is not None]
        if self.method == "backward":
            grads = self.op.backward(**given, **self.options, out=ca.Grads(**outs) if outs else None)
            fields = grads.x, grads.y, grads.bias, grads.row_scale, grads.weight, grads.probs
            return [value for value in (*fields, *grads.parameters.values()) if value is not None]
        if self.method == "quantize":
            return _parts(self.op.quantize(**given, **self.options, out=_quantized_out(outs)))
        results = self.op(**given, **self.options, out=outs.get("y"))
        return list(results) if isinstance(results, tuple) else [results]


class CutByData(torch.nn.Module):
    """The same call, where each array's first size is read from a tensor."""

    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, tensors, sizes):
        cut = dict(tensors)
        for name, size in sizes.items():
            rows = size.item()
            torch._check(rows >= 0)
            tensor = tensors[name]
            cut[name] = tensor.as_strided((rows, *tensor.shape[1:]), tensor.stride())
        return self.call(cut)


class CutInside(torch.nn.Module):
    """The same call, where each buffer is a slice of an input that has an offset and more rows."""

    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, tensors, pools):
        return self.call(tensors | {name: pool[1:-1] for name, pool in pools.items()})


def _compile(function, **keywords):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager", **keywords)


def under_a_mode(call, tensors):
    with FlopCounterMode(display=False):
        return call(tensors)


def with_sizes_from_data(call, tensors):
    # Torch itself cannot write through a view of such a size, nor take the gradient of this view.
    written = {t.untyped_storage().data_ptr() for n, t in tensors.items() if "out" in n}
    sizes = {
        name: torch.tensor(len(tensor))
        for name, tensor in tensors.items()
        if tensor.ndim and not tensor.requires_grad and tensor.untyped_storage().data_ptr() not in written
    }
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        return _compile(CutByData(call))(tensors, sizes)


def with_buffers_cut_inside(call, tensors):
    storages = [tensor.untyped_storage().data_ptr() for tensor in tensors.values()]
    pools = {
        name: torch.cat([tensor.new_zeros(3, *tensor.shape[1:]), tensor, tensor.new_zeros(1, *tensor.shape[1:])])
        for (name, tensor), storage in zip(tensors.items(), storages, strict=True)
        if name.startswith("out_") or name == "history_out"
        if tensor.ndim and storages.count(storage) == 1
    }
    results = _compile(CutInside(call))(tensors, {name: pool[2:] for name, pool in pools.items()})
    for name, pool in pools.items():
        assert not pool[:3].any() and not pool[-1].any()
        tensors[name].copy_(pool[3:-1])
    return results


def exported(call, tensors):
    examples = {name: tensor.detach() for name, tensor in tensors.items()}
    return torch.export.export(call, (examples,)).module()(tensors)


ROUTES = {
    "eager": lambda call, tensors: call(tensors),
    "under a mode": under_a_mode,
    "compiled": lambda call, tensors: _compile(call, dynamic=False)(tensors),
    "dynamic": lambda call, tensors: _compile(call, dynamic=True)(tensors),
    "sizes from data": with_sizes_from_data,
    "buffers cut inside": with_buffers_cut_inside,
    "exported": exported,
}


def _bytes(tensor):
    # Not `contiguous`, which leaves any stride on an axis of size 1.
    flat = tensor.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
    return tensor.dtype, tuple(tensor.shape), flat.view(torch.uint8).numpy().tobytes()


def _our_error(error, op):
    """The compiler wraps an error that it meets while tracing, and keeps it as the cause."""
    found = error
    while found is not None:
        if isinstance(found, TypeError | ValueError) and str(found).startswith(f"{op.name}: "):
            return type(found), str(found)
        found = found.__cause__ or found.__context__
    raise error


def outcome(job, route, device):
    tensors, blocks = job.tensors("cuda" if device == "cuda" else "cpu")
    dy = tensors.pop("dy") if job.method == "autograd" else None
    leaves = [t.requires_grad_() for t in tensors.values() if dy is not None and t.is_floating_point()]
    try:
        results = ROUTES[route](Call(job), tensors)
        if dy is not None:
            results += torch.autograd.grad(results[0], leaves, dy.to(results[0].dtype))
    except Exception as error:
        assert all(np.array_equal(block.cpu(), before) for block, before in zip(blocks, job.memory, strict=True))
        return _our_error(error, job.op)
    return [_bytes(tensor) for tensor in (*results, *blocks)]


def on(device):
    return emulating_tensors() if device == "emulated" else contextlib.nullcontext()


def serve():
    """Answers pickled jobs on the standard streams."""
    with contextlib.suppress(EOFError):
        while True:
            job, route, device = pickle.load(sys.stdin.buffer)
            with on(device):
                pickle.dump(outcome(job, route, device), sys.stdout.buffer)
            sys.stdout.buffer.flush()
