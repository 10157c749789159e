"""`cupy_act::call`, the one operator behind every op. Exported programs store its schema, so it never changes.

`call` is a family's text. `names` names the tensors, joined by commas. A name that starts with "out:" is a caller's
buffer: it is checked, and lends its padding rows, but the results are always new tensors.
"""

import contextlib
import types
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from ..._core.arrays import Spec
from ..._core.family import Family, family_of
from ..foreign import run_mixed
from ..registry import Arrays
from .adapter import ADAPTER, device_number, spec_of
from .autograd import differentiate, route_of
from .direct import execute, launch

OUT = "out:"

LIBRARY = torch.library.Library("cupy_act", "DEF")
LIBRARY.define("call(str call, str names, Tensor[] tensors) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))
OPERATOR = torch.ops.cupy_act.call.default


def split(names: str, values: Any) -> tuple[Arrays, Arrays]:
    """The inputs and the caller's buffers."""
    named = dict(zip(names.split(","), values, strict=True))
    outs = {name.removeprefix(OUT): named.pop(name) for name in list(named) if name.startswith(OUT)}
    return named, outs


def checked(call: str, names: str, specs: list[Spec]) -> tuple[Family, dict[str, Spec], dict[str, Spec]]:
    """The family, its inputs and its results, in the operator's order."""
    family = family_of(call)
    inputs, outs = split(names, specs)
    results = family.results(inputs, outs)
    return family, inputs, {name: results[name] for name in family.result_names(inputs)}


def _new(spec: Spec, like: torch.Tensor) -> torch.Tensor:
    dtype = ADAPTER.native_dtype(spec.dtype)
    if spec.strides is None:
        return like.new_empty(spec.shape, dtype=dtype)
    return like.new_empty_strided(spec.shape, spec.strides, dtype=dtype)


def _kernel(call: str, names: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    arrays, outs = split(names, tensors)
    if outs:
        family, _, specs = checked(call, names, [spec_of(tensor) for tensor in tensors])
        outs = {name: _new(specs[name], tensors[0]).copy_(outs[name]) for name in family.kept(outs)}
    with torch.no_grad() if torch.is_grad_enabled() else contextlib.nullcontext():
        results = None if outs else launch(call, arrays)
        if results is None:
            results = run_mixed(ADAPTER, device_number, execute, call, arrays, outs)
    return [results[name] for name in route_of(call, tuple(arrays), False).results]


def _fake(call: str, names: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    family, _, results = checked(call, names, [spec_of(tensor) for tensor in tensors])
    x = tensors[0]
    for name, tensor in zip(names.split(","), tensors, strict=True):
        if tensor.device != x.device and not (name in family.counts and tensor.device.type == "cpu"):
            raise ValueError(f"{family.name}: {name} must be on x's device, {x.device}, got {tensor.device}")
    return [_new(spec, x) for spec in results.values()]


def _autograd(call: str, names: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    needs_gradient = torch.is_grad_enabled() and torch._C._any_requires_grad(tensors)
    if not needs_gradient and forward_ad._current_level < 0:
        with torch._C._AutoDispatchBelowAutograd():
            return OPERATOR(call, names, tensors)
    if OUT in names:
        raise ValueError(f"{family_of(call).name}: out cannot be used where a derivative is needed")
    # Under vmap, and in a graph that was traced without gradients, only this kernel learns that one is needed.
    keys = tuple(names.split(","))
    route = route_of(call, keys, needs_gradient)
    is_nested = torch._C._are_functorch_transforms_active()
    had_grad = torch.is_grad_enabled()

    def below(call: str, arrays: Arrays, outs: Arrays) -> Arrays:
        # A function's forward turns derivatives off, but torch.func's outer transforms still need theirs.
        with (
            torch.set_grad_enabled(is_nested and had_grad),
            forward_ad._set_fwd_grad_enabled(is_nested),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            return dict(zip(route.results, OPERATOR(call, names, list(arrays.values())), strict=True))

    with enable_single_level_autograd_function():
        results = differentiate(route, below, tensors)
    return [results[name] for name in route_of(call, keys, False).results]


def _vmap(info: Any, in_dims: Any, call: str, names: str, tensors: list[torch.Tensor]) -> Any:
    size, keys = info.batch_size, names.split(",")
    mapped = {key for key, dim in zip(keys, in_dims[2], strict=True) if dim is not None}
    tensors = [t if dim is None else t.movedim(dim, 0) for t, dim in zip(tensors, in_dims[2], strict=True)]
    named = dict(zip(keys, tensors, strict=True))
    examples = {key: Spec(tuple(t.shape[key in mapped :]), spec_of(t).dtype) for key, t in named.items()}
    family, inputs, results = checked(call, names, list(examples.values()))
    axes = family.axes(inputs)
    if mapped | results.keys() <= axes.batched and OUT not in names:
        for key in axes.batched.intersection(named):
            shape = axes.shapes.get(key, examples[key].shape)
            named[key] = named[key].reshape(size if key in mapped else 1, *shape).expand(size, *shape)
        values = OPERATOR(call, names, list(named.values()))
        values = [v.reshape(size, *spec.shape) for v, spec in zip(values, results.values(), strict=True)]
    elif size:
        each = [OPERATOR(call, names, [t[i] if k in mapped else t for k, t in named.items()]) for i in range(size)]
        values = [torch.stack(parts) for parts in zip(*each, strict=True)]
    else:
        values = [_new(Spec((0, *spec.shape), spec.dtype), tensors[0]) for spec in results.values()]
    return values, [0] * len(values)


def _batched_gradients(call: str, names: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """The older vmap, which `is_grads_batched` and `jacobian(vectorize=True)` still use."""
    dims = [0 if torch._C._functorch.is_legacy_batchedtensor(tensor) else None for tensor in tensors]
    tensors = [t if dim is None else torch._remove_batch_dim(t, 1, 1, 0) for t, dim in zip(tensors, dims, strict=True)]
    if any(map(torch._C._functorch.is_legacy_batchedtensor, tensors)):
        raise TypeError(f"{family_of(call).name}: nested batches of gradients need torch.func.vmap")
    info = types.SimpleNamespace(batch_size=len(tensors[dims.index(0)]))
    return [torch._add_batch_dim(value, 0, 1) for value in _vmap(info, (None, None, dims), call, names, tensors)[0]]


LIBRARY.impl("call", _batched_gradients, "Batched")
LIBRARY.impl("call", _kernel, "CPU")
LIBRARY.impl("call", _kernel, "CUDA")
LIBRARY.impl("call", _autograd, "Autograd")
torch.library.register_fake(OPERATOR, _fake, lib=LIBRARY)
torch.library.register_vmap(OPERATOR, _vmap, lib=LIBRARY)
