"""GPU memory that SwiGLU takes beyond its results."""

from collections.abc import Iterator

from ..activation import STANDARD_SHAPES, Call
from ..bench import Bench
from ..cases import ours
from ..harness import Case, at_most

# Workspaces grow with the rows or with the width, so try an extreme of each too.
SHAPES = (*STANDARD_SHAPES, (1 << 20, 64), (512, 131072))


def cases(bench: Bench) -> Iterator[Case]:
    for shape in SHAPES:
        for backward, bias in ((False, True), (True, False), (True, True)):
            call = Call("swiglu", shape, backward, bias=bias)
            target = at_most(64 if backward else 0)
            yield Case(call.name, ours(bench, call), bench.device_memory, targets=(target,), unit="MB")
