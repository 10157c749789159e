"""The peers' SwiGLU. Each is checked on what it computes, and is imported only when it runs.

A peer that lacks a layout or an option runs the nearest call that it has. That moves the same bytes with less
arithmetic, so it can only raise the bar.
"""

import importlib
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F

from .activation import Arrays, Call
from .bench import Bench
from .harness import Contender, Trial

LIGER = "liger_kernel.ops.swiglu"
MEGATRON_FUSIONS = "megatron.core.fusions.fused_bias_swiglu"
MEGATRON_TRITON = "megatron.core.fusions.fused_swiglu_triton"


def swiglu_forward(x, row_scale, bias=None, limit=None):
    a, u = (x if bias is None else x + bias).chunk(2, -1)
    if limit:
        a, u = a.float().clamp(max=limit), u.float().clamp(-limit, limit)
    return {"y": (F.silu(a) * u * row_scale[:, None]).to(x.dtype)}


def swiglu_backward(dy, x, row_scale, bias=None, limit=None):
    raw_a, raw_u = (x if bias is None else x + bias).float().chunk(2, -1)
    a, u = (raw_a.clamp(max=limit), raw_u.clamp(-limit, limit)) if limit else (raw_a, raw_u)
    s = torch.sigmoid(a)
    g = dy * row_scale[:, None]
    da, du = g * u * s * (1 + a * (1 - s)), g * a * s
    if limit:
        da, du = da * (raw_a <= limit), du * (raw_u.abs() <= limit)
    grads = {"x": torch.cat((da.to(x.dtype), du.to(x.dtype)), -1), "row_scale": (dy * (a * s * u)).sum(-1)}
    if bias is not None:
        grads["bias"] = grads["x"].sum(0, dtype=torch.float32).to(bias.dtype)
    return grads


@cache
def _configure_compiler() -> None:
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor

    # Every shape gets its own static kernel, in the peers that call torch.compile themselves too.
    dynamo.recompile_limit = dynamo.accumulated_recompile_limit = 4096
    dynamo.automatic_dynamic_shapes = False
    # What the warm-up's processes tune, they tune on a crowded GPU: keep their kernels but not their choices.
    inductor.autotune_local_cache = False
    inductor.compile_threads = 1  # A pool of compilers takes longer to start than these few kernels to compile.


@cache
def compiled(function: Callable[..., Any], smoke: bool, mode: str | None = None) -> Callable[..., Any]:
    _configure_compiler()
    return torch.compile(function, fullgraph=True, dynamic=False, **({"backend": "eager"} if smoke else {"mode": mode}))


@cache
def _import_once(name: str) -> ModuleType | Exception:
    try:
        with warnings.catch_warnings(action="ignore"):
            return importlib.import_module(name)
    except Exception as error:  # Remembered, as an import can take seconds to fail.
        return error


def load(name: str) -> ModuleType:
    module = _import_once(name)
    if isinstance(module, Exception):
        raise module.with_traceback(None)
    return module


def _peer(name: str, bench: Bench, call: Call, bind: Callable[[Arrays], Callable[[], Arrays]], **warmup) -> Contender:
    def prepare() -> Trial:
        arrays = call.arrays(bench)
        return Trial(bind(arrays), partial(call.check, arrays, peer=True))

    return Contender(name, prepare, **{"compile_key": call} | warmup)


def _packed(call: Call) -> Call:
    return replace(call, separate=False, interleave=None)


def eager(bench: Bench, call: Call) -> Contender:
    formula = swiglu_backward if call.backward else swiglu_forward
    return _peer("eager", bench, _packed(call), lambda arrays: partial(formula, **arrays, limit=call.limit))


def torch_compile(bench: Bench, call: Call) -> Contender:
    formula = swiglu_backward if call.backward else swiglu_forward

    def bind(arrays: Arrays) -> Callable[[], Arrays]:
        # Detached, as dynamo would guard on the shared buffer behind a view, whose size differs between processes.
        arrays = {name: array.detach() for name, array in arrays.items()}
        return partial(compiled(formula, bench.smoke), **arrays, limit=call.limit)

    return _peer("torch.compile", bench, _packed(call), bind, **compiler_warmup(bench, _packed(call)))


def compiler_warmup(bench: Bench, key: Any) -> dict[str, Any]:
    """The fields of a `Contender` that calls torch.compile."""

    def preload() -> None:
        compiled(_double, bench.smoke)(torch.ones(8, device=bench.device))

    return {"compile_seconds": 4.0, "compile_key": key, "preload": preload}


def _double(x):
    return x + x


def liger(bench: Bench, call: Call) -> Contender:
    """Liger has no scale, bias or clamp."""
    call = replace(call, interleave=None, limit=None, row_scale=False, bias=False)

    def bind(arrays: Arrays) -> Callable[[], Arrays]:
        ops = load(LIGER)
        dy, x, up = (arrays.get(name) for name in ("dy", "x", "up"))
        if not call.separate and call.backward:
            return lambda: {"x": ops.swiglu_fused_gate_up_backward(x, dy)}
        if not call.separate:
            return lambda: {"y": ops.swiglu_fused_gate_up_forward(x)[-1]}
        if not call.backward:
            return lambda: {"y": ops.swiglu_forward(x, up)[-1]}
        x, up = x.clone(), up.clone()  # This kernel writes the gradients over its inputs.
        return lambda: dict(zip(("x", "up"), ops.swiglu_backward(x, up, dy), strict=True))

    return _peer("liger", bench, call, bind, compile_seconds=1.0, preload=partial(load, LIGER))


def _megatron_kernels(width: int, limit: float | None) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """What Megatron's weighted SwiGLU runs: Triton kernels in recent releases, torch.compile before them."""
    _configure_compiler()
    fusions = load(MEGATRON_FUSIONS)
    try:
        forward, backward = load(MEGATRON_TRITON)._kernels(width)
    except ModuleNotFoundError:
        if limit and hasattr(fusions, "clamped_weighted_swiglu"):
            forward, backward = fusions.clamped_weighted_swiglu, fusions.clamped_weighted_swiglu_back
            return partial(forward, clamp_value=limit), partial(backward, clamp_value=limit)
        if limit:
            raise NotImplementedError("this release of megatron-core has no clamped SwiGLU") from None
        return fusions.weighted_swiglu, fusions.weighted_swiglu_back
    return partial(forward, clamp=limit), partial(backward, clamp=limit)


def megatron(bench: Bench, call: Call) -> Contender:
    """Megatron's weighted SwiGLU has no bias."""
    call = replace(_packed(call), bias=False)

    def bind(arrays: Arrays) -> Callable[[], Arrays]:
        x, weights = arrays["x"], arrays["row_scale"][:, None]
        forward, backward = _megatron_kernels(x.shape[1] // 2, call.limit)
        if not call.backward:
            return lambda: {"y": forward(x, weights=weights)}

        def run() -> Arrays:
            dx, dscale = backward(arrays["dy"], x, weights=weights)
            return {"x": dx, "row_scale": dscale.view(-1)}

        return run

    return _peer("megatron", bench, call, bind, compile_seconds=1.5, preload=partial(load, MEGATRON_FUSIONS))
