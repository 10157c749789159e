"""Activations stored as FP8, and the way back."""

from .family import Dequantize, Quantize

__all__ = ["Dequantize", "Quantize"]
