"""The ops under the names and signatures of Megatron-LM, Primus-Turbo, TransformerEngine and causal-conv1d."""

from . import causal_conv1d, megatron, primus, transformer_engine

__all__ = ["causal_conv1d", "megatron", "primus", "transformer_engine"]
