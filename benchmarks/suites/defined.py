"""Ops from `define` beside the built-in ones, and the time from `define` to a first result with an empty cache."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import cupy_act as ca

from ..activation import ALIGNED_SHAPES, Arrays, Call, Run, bind_op
from ..bench import Bench
from ..cases import contender, gpu_time, ours
from ..first_call import FORMULAS
from ..harness import OURS, Case, times_fastest_peer
from . import startup


def beside_built_in(bench: Bench, prefix: str, op: str, backward: bool) -> Case:
    # Unscaled, a call moves the fewest bytes for each f, so slower arithmetic shows most.
    call = Call(op, ALIGNED_SHAPES[0], backward, row_scale=False)

    def bind(arrays: Arrays) -> Run:
        return bind_op(ca.define(op, FORMULAS[op]), arrays)

    defined = contender(OURS, bench, call, bind, compile_seconds=0.5, compile_key=("defined", call))
    rivals = [replace(ours(bench, call), name="built-in")]
    return gpu_time(bench, f"{prefix}/{call.name}", defined, call.traffic, times_fastest_peer(1.03), rivals=rivals)


def cases(bench: Bench) -> Iterator[Case]:
    for op, backward in itertools.product(("silu", "squared_relu", "gelu_tanh"), (False, True)):
        yield beside_built_in(bench, op, op, backward)
    first_calls = partial(startup.first_calls, bench, ["defined"], ["empty_cache"])
    yield startup.case("first_result", first_calls, "empty_cache", "defined", 1500)
