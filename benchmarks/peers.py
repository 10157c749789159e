"""What the peers share: late imports, torch.compile's settings, and SwiGLU in plain PyTorch."""

import importlib
import os
import warnings
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F

from .bench import Bench

LIGER = "liger_kernel.ops.swiglu"
LIGER_TUNING = "LIGER_FUSED_MOE_AUTOTUNE"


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
def configure_compiler() -> None:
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
    configure_compiler()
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


def liger_experts_are_tuned(setting: str | None) -> bool:
    """By the value of LIGER_TUNING, as Liger reads it."""
    return (setting or "1").lower() not in ("0", "false", "no")


def load_fla() -> None:
    os.environ["FLA_CACHE_RESULTS"] = "0"  # So it tunes in the process that is timed, and reads no earlier choice.
    load("fla.modules")


def compiler_warmup(bench: Bench, key: Any) -> dict[str, Any]:
    """The fields of a `Contender` that calls torch.compile."""

    def preload() -> None:
        compiled(_double, bench.smoke)(torch.ones(8, device=bench.device))

    return {"compile_seconds": 4.0, "compile_key": key, "preload": preload}


def _double(x):
    return x + x
