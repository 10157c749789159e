"""Routing tokens to experts: where each choice goes, the way there, and the way back."""

from .family import Combine, Permute, Route

__all__ = ["Combine", "Permute", "Route"]
