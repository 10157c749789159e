"""PyTorch layers: an activation, the dense MLP and the experts, as modules and as functions."""

from ._nn.activation import Activation
from ._nn.functions import grouped_mlp, mlp, moe
from ._nn.modules import MLP, GroupedMLP, MoE

__all__ = ["MLP", "Activation", "GroupedMLP", "MoE", "grouped_mlp", "mlp", "moe"]

# Pickles name a class by its module, and must outlive any move of the private ones.
for _public in (MLP, Activation, GroupedMLP, MoE, grouped_mlp, mlp, moe):
    _public.__module__ = __name__
