"""The families of kernels: checks, CUDA plans and portable code. Importing one registers it."""

from . import activation, conv, decay, norm, quantize, routing

__all__ = ["activation", "conv", "decay", "norm", "quantize", "routing"]
