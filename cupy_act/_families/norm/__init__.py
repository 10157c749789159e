"""The L2 norm and the RMS norms, with a gate or without, which are one formula."""

from .family import NormBackward, NormForward

__all__ = ["NormBackward", "NormForward"]
