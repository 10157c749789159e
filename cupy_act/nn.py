"""PyTorch modules: an activation, and the MLPs of a mixture of experts."""

from ._frameworks import register_with_torch as _register_with_torch
from ._nn.modules import Activation, GroupedMLP

__all__ = ["Activation", "GroupedMLP"]

# Pickles name a class by its module, and must outlive any move of the private ones.
Activation.__module__ = GroupedMLP.__module__ = __name__

_register_with_torch()
