"""Arrays in, arrays out: one adapter for each framework."""

from .constants import constant
from .dispatch import run

__all__ = ["constant", "run"]
