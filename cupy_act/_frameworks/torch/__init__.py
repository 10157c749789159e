"""The PyTorch bridge. Importing it registers the operators and the containers.

`routes` chooses how a call runs. From the top down, the other modules are `kernels` (what the dispatcher calls),
`traced` (the way into the operators), `autograd`, `whole`, `operators`, `buffers`, `adapter`, `portable` and
`internals`.
"""

from . import kernels, pytrees
from .adapter import ADAPTER, lend
from .routes import run

__all__ = ["ADAPTER", "kernels", "lend", "pytrees", "run"]
