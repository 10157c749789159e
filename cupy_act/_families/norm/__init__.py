"""The L2 norm and the gated RMS norm, which are one formula."""

from .family import NormBackward, NormForward

__all__ = ["NormBackward", "NormForward"]
