"""Arrays in, arrays out: one adapter for each framework."""

from .dispatch import constant, run

__all__ = ["constant", "run"]
