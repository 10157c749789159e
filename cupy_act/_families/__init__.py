"""The families of kernels: checks, CUDA plans and NumPy code. Importing one registers it."""

from . import activation, quantize

__all__ = ["activation", "quantize"]
