"""A plan's scratch memory, and the launch that adds up the partial sums left there."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .._core.arrays import Shape, Spec, View, ceil_div, next_power_of_two, round_up
from .._core.dtypes import ITEMSIZE
from .._core.plan import WORKSPACE, Launch, Target
from . import fields
from .fields import C_TYPES, Field
from .tiling import WARP, index_type

_SUM_THREADS = 512  # of a block
_TERMS_PER_THREAD = 8
_LEAST_BLOCKS = 64  # a small result gets fewer elements to a block, so that it has up to this many blocks
_ALIGNMENT = 128  # of each array in the workspace, in bytes
_SUMS_PER_LAUNCH = 12  # so that they fit the 4 KB of a kernel's parameters


class Sum(NamedTuple):
    """A result that is to be added up from partial sums.

    The rows of `partials` are its terms, and fall into `segments` consecutive ranges. Each range is summed down its
    columns, and these sums, one range after another, are `result` in row-major order.
    """

    partials: View  # [terms, columns]
    result: View
    segments: int = 1
    uneven_terms: Field | None = None  # says where each segment begins, unless all are equally long
    wanted: View | None = None  # a flag for each element of the result; one without it is not written


class Workspace:
    def __init__(self) -> None:
        self.size = 0
        self.sums: list[Sum] = []

    def take(self, shape: Shape, dtype: str) -> View:
        view = View.of(WORKSPACE, Spec(shape, dtype), offset=self.size)
        self.size += round_up(max(math.prod(shape), 1) * ITEMSIZE[dtype], _ALIGNMENT)
        return view

    def partials_for(self, result: View | None, bands: int, dtype: str) -> View | None:
        """Takes a row of partial sums for each band, to be added up into `result`."""
        if result is None:
            return None
        partials = self.take((bands, math.prod(result.shape)), dtype)
        self.sums.append(Sum(partials, result))
        return partials

    def add_up(self, target: Target) -> list[Launch]:
        """The launches that add up all `sums`: one, unless there are none or very many."""
        starts = range(0, len(self.sums), _SUMS_PER_LAUNCH)
        return [launch for i in starts for launch in _sum_partials(self.sums[i : i + _SUMS_PER_LAUNCH], target)]


def zeroing(arrays: Sequence[View], target: Target) -> list[Launch]:
    """The launch that zeroes these arrays. It is sum_partials, given sums of no terms."""
    no_terms = [view.reshaped((0, math.prod(view.shape)), (0, 4))._replace(dtype="float32") for view in arrays]
    return _sum_partials([Sum(*job) for job in zip(no_terms, arrays, strict=True)], target)


def _depth(terms: int, elements: int, columns: int) -> int:
    """How many threads share an element's terms.

    The more do, the fewer adjacent elements a block has. That coalesces worse, but spreads a few long sums over the
    GPU.
    """
    wanted = next_power_of_two(ceil_div(terms, _TERMS_PER_THREAD))
    side_by_side = min(next_power_of_two(columns), WARP // 2)
    while side_by_side > 1 and elements < _LEAST_BLOCKS * side_by_side:
        side_by_side //= 2
    return min(wanted, _SUM_THREADS // side_by_side)


def _sum_partials(sums: Sequence[Sum], target: Target) -> list[Launch]:
    joined, blocks = None, 0
    for job in sums:
        terms, columns = job.partials.shape
        elements = job.segments * columns
        if not elements:
            continue
        depth = _depth(ceil_div(terms, job.segments), elements, columns)
        first, blocks = blocks, blocks + ceil_div(elements, _SUM_THREADS // depth)
        result = job.result if job.result.shape else job.result.reshaped((1,), (0,))
        parts = [
            job.uneven_terms or fields.record("EvenTerms", [], fields.integer(terms // job.segments)),
            fields.outer(result.shape),
            fields.values(result),
            fields.values(job.wanted),
        ]
        sizes = map(fields.integer, (elements, depth.bit_length() - 1, first, blocks))
        partials = fields.values(job.partials)
        arguments: list[Field | str] = [C_TYPES[job.partials.dtype], partials, *parts]
        one = fields.record("Sum", arguments, partials, fields.divisor(columns), *sizes, *parts)
        joined = fields.record("Sums", [one, joined], one, joined) if joined else one
    if joined is None:
        return []
    index = index_type(target, *(max(job.partials.shape[0], job.segments * job.partials.shape[1]) for job in sums))
    kernel, packed = fields.specialise(
        "sum_partials", types={"Index": index}, constants={}, fields={"sums": joined}, launch_bounds=(_SUM_THREADS, 1)
    )
    return [Launch(kernel, packed, lambda _: blocks, (_SUM_THREADS, 1), _SUM_THREADS * 8)]
