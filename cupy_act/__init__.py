"""Fused activation kernels for CuPy, NumPy, PyTorch and JAX."""

import importlib as _importlib
import typing as _typing

from ._core.results import Grads
from ._core.version import VERSION as _VERSION
from ._frameworks.imports import load_with as _load_with
from ._ops.builtin import (
    geglu,
    geglu_tanh,
    gelu,
    gelu_10,
    gelu_tanh,
    get,
    glu,
    hardswish,
    identity,
    laplace,
    leaky_relu,
    mish,
    quick_geglu,
    quick_gelu,
    reglu,
    relu,
    relu6,
    sigmoid,
    silu,
    situ_glu,
    snake,
    softplus,
    sqrtsoftplus,
    squared_reglu,
    squared_relu,
    swiglu,
    swiglu_oai,
    tanh,
    xielu,
)
from ._ops.conv import causal_conv1d
from ._ops.define import define
from ._ops.deltanet import decay_gate, gated_rms_norm, l2_norm, rms_norm
from ._ops.formats import FP8, MXFP4, MXFP8, NVFP4
from ._ops.op import Op
from ._ops.quantized import Quantized
from ._ops.routing import Routing, combine, permute, route
from ._patch import patch, unpatch

__version__ = _VERSION

if _typing.TYPE_CHECKING:
    # Not in __all__: `math` would hide Python's, and `nn` needs PyTorch.
    from . import compat as compat
    from . import math as math
    from . import nn as nn
else:

    def __getattr__(name: str) -> object:
        """The public submodules load on first use, and so does what the pickle of a patched model names."""
        if name in ("math", "nn", "compat"):
            return _importlib.import_module(f"{__name__}.{name}")
        if place := {"_patched_forward": "forward", "_patched_train": "model", "_patch_report": "report"}.get(name):
            return getattr(_importlib.import_module(f"{__name__}._patch.{place}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "FP8",
    "MXFP4",
    "MXFP8",
    "NVFP4",
    "Grads",
    "Op",
    "Quantized",
    "Routing",
    "causal_conv1d",
    "combine",
    "decay_gate",
    "define",
    "gated_rms_norm",
    "geglu",
    "geglu_tanh",
    "gelu",
    "gelu_10",
    "gelu_tanh",
    "get",
    "glu",
    "hardswish",
    "identity",
    "l2_norm",
    "laplace",
    "leaky_relu",
    "mish",
    "patch",
    "permute",
    "quick_geglu",
    "quick_gelu",
    "reglu",
    "relu",
    "relu6",
    "rms_norm",
    "route",
    "sigmoid",
    "silu",
    "situ_glu",
    "snake",
    "softplus",
    "sqrtsoftplus",
    "squared_reglu",
    "squared_relu",
    "swiglu",
    "swiglu_oai",
    "tanh",
    "unpatch",
    "xielu",
]

# Pickles name a class by its module, and must outlive any move of the private ones.
_layers = map(type, (causal_conv1d, combine, decay_gate, gated_rms_norm, l2_norm, permute, rms_norm))
_functions = (define, get, route, patch, unpatch)
for _public in (FP8, MXFP4, MXFP8, NVFP4, Grads, Op, Quantized, Routing, *_functions, *_layers):
    _public.__module__ = __name__

_load_with("torch", f"{__name__}._frameworks.torch")
_load_with("torch", f"{__name__}._nn.operators")
_load_with("torch.distributed.tensor", f"{__name__}._frameworks.torch.sharding")
_load_with("jax", f"{__name__}._frameworks.jax_pytrees")
