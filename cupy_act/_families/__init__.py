"""The families of kernels: checks, CUDA plans and portable code. Importing one registers it."""

from . import activation, conv, decay, norm, quantize

__all__ = ["activation", "conv", "decay", "norm", "quantize"]
