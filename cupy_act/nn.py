"""PyTorch modules: an activation, and the MLPs of a mixture of experts."""

from ._nn.modules import Activation, GroupedMLP

__all__ = ["Activation", "GroupedMLP"]

# Pickles name a class by its module, and must outlive any move of the private ones.
Activation.__module__ = GroupedMLP.__module__ = __name__
