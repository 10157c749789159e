"""Every op, forward and backward, with and without `row_scale`."""

import itertools
from collections.abc import Iterator
from functools import partial

from .. import reference
from ..activation import ALIGNED_SHAPES, Call, timed_case
from ..bench import Bench
from ..harness import Case, Contender, Trial, share_of_limit


def _eager(bench: Bench, call: Call) -> Contender:
    def prepare() -> Trial:
        arrays = call.arrays(bench)
        return Trial(lambda: {"y": reference.UNARY[call.op](arrays["x"])}, partial(call.check, arrays, peer=True))

    return Contender("eager", prepare)


def cases(bench: Bench) -> Iterator[Case]:
    ops = [*reference.UNARY, *reference.GATED]
    for op, backward, row_scale in itertools.product(ops, (False, True), (True, False)):
        call = Call(op, ALIGNED_SHAPES[0], backward, row_scale=row_scale)
        # Only here is eager PyTorch mostly a single kernel, and so worth a comparison.
        peers = (_eager(bench, call),) if op in reference.UNARY and not backward and not row_scale else ()
        yield timed_case(bench, call, (share_of_limit(0.90),), peers, prefix=f"{op}/")
