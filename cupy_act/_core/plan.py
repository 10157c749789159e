"""A plan: the kernels to launch for one call, as plain data."""

from collections.abc import Callable
from typing import NamedTuple

WORKSPACE = "workspace"
ROWS = "#rows"
# Of a block, on every card: what it gets as it is, and what its kernel can ask for.
USUAL_SHARED_BYTES, MOST_SHARED_BYTES = 48 << 10, 64 << 10

# A kernel's parameter struct: known bytes, and names where an array's address or ROWS goes at the launch.
Parts = tuple[bytes | str, ...]


class Target(NamedTuple):
    """What plans are sized for. Tests shrink it."""

    busy_blocks: int = 1024  # enough blocks to fill a large GPU
    narrow_index_limit: int = 2**30  # rows and columns below this are counted in 32 bits
    partial_sum_bytes: int = 24 << 20  # for each kind of partial sum
    summing_blocks: int = 264  # how many blocks that sum columns an H100 runs at once
    # Of the card at hand, or 0. They must never enlarge a workspace: JAX sizes it before the card is known.
    processors: int = 0
    prefetch_bytes: int = 0  # how much may wait in the L2 cache without being pushed out before its use


class Kernel(NamedTuple):
    """One specialisation. Equal kernels are compiled once."""

    name: str  # of the function template, and of its header in kernels/
    members: str  # the body of its parameter struct
    size: int  # of that struct
    preamble: str  # the includes or definitions of its functors
    launch_bounds: tuple[int, int]  # threads per block, blocks per multiprocessor
    large_shared_memory: bool = False


class Launch(NamedTuple):
    kernel: Kernel
    parts: Parts
    blocks: Callable[[int], int]  # from the number of rows
    threads: tuple[int, int]
    shared_bytes: int = 0


class Plan(NamedTuple):
    launches: tuple[Launch, ...]
    rows: int
    workspace_bytes: int = 0
    # True if the same plan, but for `rows`, would be made for any size of x's first axis with this one's bit length.
    stretches: bool = False
