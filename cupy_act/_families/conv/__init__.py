"""The causal depthwise convolution."""

from .family import ConvBackward, ConvForward

__all__ = ["ConvBackward", "ConvForward"]
