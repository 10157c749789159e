"""The families of kernels: checks, CUDA plans and NumPy code. Importing one registers it."""

from . import activation, conv, decay, norm, quantize

__all__ = ["activation", "conv", "decay", "norm", "quantize"]
