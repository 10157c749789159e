"""A plan: the kernels to launch for one call, as plain data."""

from collections.abc import Callable
from typing import NamedTuple

WORKSPACE = "workspace"
ROWS = "#rows"

# A kernel's parameter struct: known bytes, and names where an array's address or ROWS goes at the launch.
Parts = tuple[bytes | str, ...]


class Target(NamedTuple):
    """What plans are sized for. It is the same on every card, so the order of sums is too. Tests shrink it."""

    busy_blocks: int = 1024  # enough blocks to fill a large GPU
    narrow_index_limit: int = 2**30  # rows and columns below this are counted in 32 bits
    partial_sum_bytes: int = 24 << 20  # for each kind of partial sum


class Kernel(NamedTuple):
    """One specialisation. Equal kernels are compiled once."""

    name: str  # of the function template, and of its header in kernels/
    members: str  # the body of its parameter struct
    size: int  # of that struct
    preamble: str  # the includes or definitions of its functors
    launch_bounds: tuple[int, int]  # threads per block, blocks per multiprocessor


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
