"""The dense MLP with all its products in FP8."""

from .layer import checked_format, fp8_mlp

__all__ = ["checked_format", "fp8_mlp"]
