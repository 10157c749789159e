"""The decay gate of Gated DeltaNet."""

from .family import DecayBackward, DecayForward

__all__ = ["DecayBackward", "DecayForward"]
