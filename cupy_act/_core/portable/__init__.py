"""Runs a family's portable code with a framework's own operations, wherever no kernel of ours does.

The code is a function from one block of the inputs to the same block of the results. `InBlocks` calls it on pieces
that fit the CPU's cache, and `Whole` once, so that a framework can trace, fuse and differentiate it.
"""

from .blocked import InBlocks
from .grid import Arrays, Block, Frame, Grid, Work
from .namespace import NUMPY_NAMESPACE, Namespace
from .whole import Whole

__all__ = ["NUMPY_NAMESPACE", "Arrays", "Block", "Frame", "Grid", "InBlocks", "Namespace", "Whole", "Work"]
