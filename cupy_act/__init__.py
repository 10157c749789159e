"""Fused activation kernels for CuPy, NumPy, PyTorch and JAX."""

from ._core.results import Grads
from ._ops.builtin import (
    geglu,
    geglu_tanh,
    gelu,
    gelu_tanh,
    get,
    glu,
    identity,
    mish,
    quick_geglu,
    quick_gelu,
    reglu,
    relu,
    sigmoid,
    silu,
    situ_glu,
    softplus,
    squared_reglu,
    squared_relu,
    swiglu,
    swiglu_oai,
    tanh,
)
from ._ops.fp8 import FP8, MXFP8, Quantized
from ._ops.op import Op

__all__ = [
    "FP8",
    "MXFP8",
    "Grads",
    "Op",
    "Quantized",
    "geglu",
    "geglu_tanh",
    "gelu",
    "gelu_tanh",
    "get",
    "glu",
    "identity",
    "mish",
    "quick_geglu",
    "quick_gelu",
    "reglu",
    "relu",
    "sigmoid",
    "silu",
    "situ_glu",
    "softplus",
    "squared_reglu",
    "squared_relu",
    "swiglu",
    "swiglu_oai",
    "tanh",
]

# Pickles name a class by its module, and must outlive any move of the private ones.
for _public in (FP8, MXFP8, Grads, Op, Quantized):
    _public.__module__ = __name__
