"""Every op, forward and backward. The gated ones have a `row_scale`."""

import itertools
from collections.abc import Iterator

from ..activation import ALIGNED_SHAPES, Call
from ..bench import Bench
from ..cases import contender, timed
from ..harness import Case, share_of_limit
from ..reference import GATED, UNARY

ONE_EAGER_KERNEL = UNARY.keys() - {"quick_gelu", "squared_relu"}  # Only these are worth a comparison.


def cases(bench: Bench) -> Iterator[Case]:
    for op, backward in itertools.product((*UNARY, *GATED), (False, True)):
        call = Call(op, ALIGNED_SHAPES[0], backward, row_scale=op in GATED)
        eager = contender("eager", bench, call, lambda arrays, op=op: lambda: {"y": UNARY[op](arrays["x"])})
        rivals = [eager] if op in ONE_EAGER_KERNEL and not backward else []
        yield timed(bench, call, share_of_limit(0.90), rivals=rivals, name=f"{op}/{{}}")
