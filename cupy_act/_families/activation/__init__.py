"""Unary and gated activations."""

from .family import ActivationBackward, ActivationForward

__all__ = ["ActivationBackward", "ActivationForward"]
