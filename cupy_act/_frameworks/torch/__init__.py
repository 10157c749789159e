"""The PyTorch bridge. Importing it registers the operators and the containers.

routes     chooses how a call runs: start here
adapter    tensors as plain memory, for a direct launch
autograd   the autograd function, and what it saves
traced     the way into the operators, for torch.compile and whatever else records or transforms calls
operators  their schemas, and how a call is packed into them
kernels    what the dispatcher calls for them, with `batching` for vmap and `sharding` for DTensor
buffers    when `out=` can be written in place under a tracer
whole      a call as PyTorch's own operations, which `portable` supplies
pytrees    the containers of results
internals  PyTorch's private names
"""

from . import kernels, pytrees
from .adapter import ADAPTER, lend
from .routes import run

__all__ = ["ADAPTER", "kernels", "lend", "pytrees", "run"]
