"""The ops under the names and signatures that Megatron-LM, Primus-Turbo and TransformerEngine give them."""

from . import megatron, primus, transformer_engine

__all__ = ["megatron", "primus", "transformer_engine"]
