"""Routing by sorting, searching and indexing: nothing is scattered, so every result has one order of operations."""

from typing import Any

from ..._core.arrays import round_up, surely
from ..._core.dtypes import math_dtype, name_of
from ..._core.portable import Arrays, Block, Frame, Grid, Work
from .plan import Moves


def route(work: Work, align: int) -> None:
    xp, (tokens, top) = work.xp, work.inputs["x"].shape
    (experts,), (rows,) = work.results["group_sizes"].shape, work.results["choices"].shape
    ids = work.arrays["x"].reshape((tokens * top,))
    is_kept = (ids >= 0) & (ids < experts)
    keys = xp.where(is_kept, xp.counts(ids, experts), experts)  # dropped choices sort last
    order = xp.argsort(keys, stable=True)
    firsts = xp.searchsorted(keys[order], xp.count(0, experts + 1), side="left")  # of each expert, in that order
    counts = firsts[1:] - firsts[:-1]
    sizes = round_up(counts, align)
    ends = xp.cumsum(sizes, 0)
    fillers_before = ends - sizes - firsts[:-1]

    row_of = xp.argsort(order, stable=True) + fillers_before[xp.counts(keys, experts - 1)]
    expert = xp.counts(xp.searchsorted(ends, xp.count(0, rows), side="right"), experts - 1)
    place = xp.count(0, rows) - fillers_before[expert]
    has_choice = place < firsts[1:][expert]
    results = {
        "group_sizes": sizes,
        "rows": xp.where(is_kept, row_of, -1).reshape((tokens, top)),
        "choices": xp.where(has_choice, _picked(work, order, xp.where(has_choice, place, -1)), -1),
        "ends": ends,
    }
    for name in work.results:
        work.put(name, xp.convert(results[name], "int32"))


def _picked(work: Work, array: Any, *index: Any) -> Any:
    """`array[index]`, and 0 where the first index is out of range. No gradient flows through such an index."""
    xp, first, dtype = work.xp, index[0], name_of(array.dtype)
    if any(surely(size == 0) for size in array.shape[: len(index)]):
        return xp.full((*first.shape, *array.shape[len(index) :]), 0, dtype)
    is_inside = (first >= 0) & (first < array.shape[0])
    values = array[(xp.where(is_inside, first, 0), *index[1:])]
    if xp.surely_all(is_inside):
        return values
    return xp.where(is_inside.reshape((*first.shape, *[1] * (values.ndim - first.ndim))), values, xp.full((), 0, dtype))


def move(work: Work, moves: Moves) -> None:
    xp, (tokens, top), (rows,) = work.xp, work.inputs["rows"].shape, work.inputs["choices"].shape
    width, math = work.inputs["x"].shape[-1], math_dtype(work.inputs["x"].dtype)
    by_choice = Frame((tokens, top, 1))

    def taken(block: Block, name: str, *index: Any) -> Any:
        array = work.arrays[name]
        return xp.convert(_picked(work, array[..., block.box[-1]] if xp.in_blocks else array, *index), math)

    def values_of(name: str, *index: Any) -> Any:
        return xp.convert(_picked(work, work.arrays[name], *index), math)[..., None]

    def weighed(values: Any, weights: Any, row: Any) -> Any:
        is_live, zero = ((row >= 0) & (row < rows))[..., None], xp.full((), 0, math)
        return values * xp.where(is_live, weights, zero)

    def spread(block: Block) -> Arrays:
        choice = block.raw("choices")[:, 0]
        per_token = 1 if surely(top == 0) else top
        index = choice // per_token, choice % per_token
        values = taken(block, source, *index[: work.arrays[source].ndim - 1])
        if "probs" in work.arrays:
            values = values * values_of("probs", *index)
        return {result: values}

    def products(block: Block) -> Arrays:
        row = block.raw("rows")[..., 0]
        return {"dprobs": weighed(taken(block, "x", row), block["dy"], row)}

    def gather(block: Block) -> Arrays:
        row = block.raw("rows")[..., 0]
        if "bias" in work.arrays:
            expert = block.raw("expert_ids")[..., 0]
            row = xp.where((expert >= 0) & (expert < work.inputs["bias"].shape[0]), row, -1)
        terms = taken(block, source, row)
        if "bias" in work.arrays:
            bias = taken(block, "bias", xp.where(row < 0, -1, expert))
            has_scale = "row_scale" in work.arrays
            terms = terms + (bias * values_of("row_scale", row) if has_scale else bias)
        terms = weighed(terms, block["probs"], row) if "probs" in block else terms
        if len(work.results[result].shape) == 3:
            return {result: terms}
        total = xp.full((terms.shape[0], 1, terms.shape[2]), 0, math)
        for choice in range(top):
            total = total + terms[:, choice : choice + 1]
        return {result: total}

    source, result = moves.spread
    work.map(Grid((rows, width), math), {"choices": Frame((rows, 1))}, {result: Frame((rows, width))}, spread)
    grid, by_token = Grid((tokens, top, width), math, whole=(-2,)), Frame((tokens, 1, width))
    if "dprobs" in work.results:
        work.map(grid, {"rows": by_choice, "dy": by_token}, {"dprobs": by_choice}, products)
    source, result = moves.gather
    if result in work.results:
        frame = Frame(grid.shape) if len(work.results[result].shape) == 3 else by_token
        work.map(grid, dict.fromkeys(("rows", "probs", "expert_ids"), by_choice), {result: frame}, gather)
