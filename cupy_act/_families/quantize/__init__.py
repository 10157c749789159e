"""Results stored as FP8 or FP4, and the way back."""

from .family import Dequantize, Quantize, QuantizeBackward, QuantizeNorm, QuantizePermute
from .format import Format

__all__ = ["Dequantize", "Format", "Quantize", "QuantizeBackward", "QuantizeNorm", "QuantizePermute"]
