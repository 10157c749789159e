"""The convolution on the grid of x, and its histories on the grid [sequences, time, channels].

`taps[k]` is what the weight k multiplies: each token's predecessor from `reach - k` steps before.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ..._core.arrays import Spec, surely
from ..._core.dtypes import math_dtype
from ..._core.expressions.evaluate import curve
from ..._core.portable import Arrays, Block, Frame, Grid, Work
from .formula import MAX_TAPS, PER_SEQUENCE, Conv, sequence_count


class _Tap(NamedTuple):
    """What one weight multiplies: `values`, but `others` at the times where `counts` is false.

    When the code runs in blocks, `others` has entries for just those times.
    """

    values: Any
    counts: Any = None
    others: Any = 0


class _Convolution:
    def __init__(self, formula: Conv, work: Work) -> None:
        self.formula, self.work, self.xp, self.arrays = formula, work, work.xp, work.arrays
        xp, (shape, dtype, _) = work.xp, work.inputs["x"]
        self.math, self.tokens, self.reach = math_dtype(dtype), shape[1], int(work.inputs["weight"].shape[-1]) - 1
        weight = xp.convert(self.arrays["weight"], self.math).reshape((shape[2], self.reach + 1)).T
        self.weight = xp.dense(weight)
        self.bias = xp.convert(self.arrays["bias"], self.math) if "bias" in self.arrays else None
        self.offsets = None
        if "cu_seqlens" in work.inputs:
            ends = xp.counts(self.arrays["cu_seqlens"][1:], self.tokens)
            self.offsets = xp.running_max(xp.concatenate([xp.count(0, 1), ends]))
        self.pool, self.slots, self.has_slot, self.dropped = self.arrays.get("history"), None, None, None
        if not work.inputs.keys().isdisjoint(PER_SEQUENCE):
            self._select_histories()

    def _select_histories(self) -> None:
        """Replaces `history` with what each sequence sees of it, and notes how many entries each has dropped."""
        xp, arrays, (pool, length, width) = self.xp, self.arrays, self.work.inputs["history"].shape
        sequences = xp.count(0, sequence_count(self.work.inputs))
        dropped = xp.counts(arrays["rewind"], length) if "rewind" in arrays else 0 * sequences
        if "has_history" in arrays:
            dropped = xp.where(arrays["has_history"] != 0, dropped, length)
        if "slots" in arrays:
            self.has_slot = (arrays["slots"] >= 0) & (xp.counts(arrays["slots"], pool) < pool)
            self.slots = xp.where(self.has_slot, xp.counts(arrays["slots"], pool), 0)
            dropped = xp.where(self.has_slot, dropped, length)
        self.dropped = dropped[:, None]
        times = xp.count(0, length) - self.dropped
        if not self.formula.reads_history:
            del arrays["history"]
        elif self.slots is None:
            arrays["history"] = self.each_at(self.pool, times, times >= 0)
        else:
            arrays["history"] = self.picked(self.pool, self.slots[:, None], times, times >= 0, width)

    def only(self, where: Any, values: Any, is_spare: bool = True) -> Any:
        """`values` [sequences, time, channels], with 0 at the times outside `where`. Spare ones may be overwritten."""
        if where is None or self.xp.surely_all(where):
            return values
        if not self.xp.in_blocks:
            return self.xp.where(where, values, 0)
        values = values if is_spare else self.xp.copy(values)
        values[~where[..., 0]] = 0  # several times quicker than `where`
        return values

    def product(self, tap: _Tap, factor: Any, out: Any = None) -> Any:
        """A tap times `factor`, which is its weights or an array of its shape. `out` is used only in blocks."""
        xp, (values, counts, others) = self.xp, tap
        if not xp.in_blocks:
            return factor * (values if counts is None else xp.where(counts, values, others))
        out = xp.multiply(factor, values, out=out)
        if counts is not None:
            times = ~counts[..., 0]
            out[times] = (factor if factor.ndim == 1 else factor[times]) * others
        return out

    def plus(self, spare: Any, values: Any) -> Any:
        return self.xp.add(spare, values, out=spare) if self.xp.in_blocks else spare + values

    def zeros(self, block: Block, times: int) -> Any:
        return self.xp.full((block.shape[0], times, block.shape[2]), 0, self.math)

    def cut(self, name: str, block: Block, begin: int, end: int) -> Any:
        return self.xp.convert(self.arrays[name][block.box[0], begin:end, block.box[2]], self.math)

    def gathered(self, name: str, block: Block, first: Any, times: Any, where: Any) -> Any:
        """`array[first, times]` for the block's channels, or 0 outside `where`, where the indices may be anything."""
        array = self.arrays[name][:, :, block.box[2]] if name in self.arrays else None
        return self.picked(array, first, times, where, block.shape[2])

    def picked(self, array: Any, first: Any, times: Any, where: Any, width: int) -> Any:
        if array is None or surely(array.shape[0] == 0) or surely(array.shape[1] == 0):
            return self.xp.full((*where.shape, width), 0, self.math)
        values = array[self.xp.where(where, first, 0), self.xp.where(where, times, 0)]
        return self.only(where[..., None], self.xp.convert(values, self.math))

    def each_at(self, rows: Any, times: Any, where: Any) -> Any:
        """Each of `rows` at its own times, or 0 outside `where`. Unlike `picked`, this can be sharded by sequence."""
        if self.xp.in_blocks or surely(rows.shape[1] == 0):  # a block copies whole rows far quicker
            return self.picked(rows, self.xp.count(0, rows.shape[0])[:, None], times, where, rows.shape[2])
        values = self.xp.take_along_axis(rows, self.xp.where(where, times, 0)[..., None], 1)
        return self.only(where[..., None], self.xp.convert(values, self.math))

    def own(self, name: str, block: Block, times: Any, where: Any) -> Any:
        """`each_at` for the block's own sequences and channels of an array."""
        return self.each_at(self.arrays[name][block.box[0], :, block.box[2]], times, where)

    def respond(self, block: Block, taps: list[_Tap], dy: Any, live: Any) -> Arrays:
        """y, and the gradient at the activation's input, as far as they are needed."""
        weight, key = self.weight[:, block.box[2]], tuple(taps[0].values.shape) if self.xp.in_blocks else None
        z, term = block.scratch.get(key, (None, None))
        z = self.product(taps[0], weight[0], z)
        for k in range(1, len(taps)):
            z = self.plus(z, term := self.product(taps[k], weight[k], term))
        block.scratch[key] = z, term
        z = self.only(live, z if self.bias is None else self.plus(z, self.bias[block.box[2]]))
        wanted = ("value",) * ("y" in self.work.results) + ("slope",) * (dy is not None)
        into = {"value": block.into["y"]} if dy is None and "y" in block.into else {}
        f = curve(block, self.formula.function, self.formula.parameters, z, *wanted, into=into)
        terms = {"y": self.only(live, f["value"], is_spare=False)} if "value" in f else {}
        return terms if dy is None else terms | {"dz": self.only(live, f["slope"] * dy)}

    def spread(self, block: Block, dz: Any, counts: list[Any], times: int) -> Any:
        """The gradient of the first `times` tokens. `counts[k]` tells where tap k is a token of the same sequence."""
        xp, weight, total = self.xp, self.weight[:, block.box[2]], None
        for k in range(self.reach, -1, -1):
            terms, back = self.only(counts[k], weight[k] * dz), self.reach - k
            if total is None:
                total = terms[:, :times]
            elif xp.in_blocks:
                terms = terms[:, back : back + times]
                self.plus(total[:, : terms.shape[1]], terms)
            else:
                total = total + xp.concatenate([terms, self.zeros(block, back)], 1)[:, back : back + times]
        return total

    def _predecessors(self, block: Block, begin: int, end: int) -> list[Any]:
        """x, from `reach` steps before to none. Before its start comes an unpacked history, or zeros."""
        reach, tokens = self.reach, end - begin
        inputs = self.cut("x", block, max(begin - reach, 0), end)
        if begin < reach:
            if self.offsets is None and "history" in self.arrays:
                length = self.arrays["history"].shape[1]
                past = self.cut("history", block, length - reach + begin, length)
            else:
                past = self.zeros(block, reach - begin)
            if surely(end == 1):  # a decoding step needs no copy
                return [*[past[:, k : k + 1] for k in range(reach)], inputs]
            inputs = self.xp.concatenate([past, inputs], 1)
        return [inputs[:, k : k + tokens] for k in range(reach + 1)]

    def taps(self, block: Block, begin: int, end: int) -> list[_Tap]:
        """The taps of the tokens from `begin` to `end`. The last tap's `counts` is false for padding tokens."""
        xp, reach, offsets, shifted = self.xp, self.reach, self.offsets, self._predecessors(block, begin, end)
        if "sequence_ids" in self.arrays:
            return list(map(_Tap, shifted, self._same_ids(block, begin, end)))
        taps = list(map(_Tap, shifted))
        if offsets is None:
            return taps

        times = xp.count(begin, end).reshape((1, end - begin))
        sequence = xp.searchsorted(offsets[1:], times, side="right")
        since, live = times - offsets[sequence], times < offsets[-1]
        has_padding = not xp.surely_all(live)
        if not has_padding and xp.surely_all(since >= reach):
            return taps
        for k, values in enumerate(shifted[: reach + has_padding]):
            rows, past = since - (reach - k), 0
            is_own = live & (rows >= 0)
            if "history" in self.arrays and not has_padding:  # then the negative rows are the history's own indices
                early = rows < 0
                past = xp.convert(self.arrays["history"][sequence[early], rows[early], block.box[2]], self.math)
            elif "history" in self.arrays:
                place = [sequence, rows + self.arrays["history"].shape[1], live & ~is_own]
                past = self.gathered("history", block, *([part[~is_own] for part in place] if xp.in_blocks else place))
            taps[k] = _Tap(values, is_own[..., None], past)
        return taps

    def _same_ids(self, block: Block, begin: int, end: int) -> list[Any]:
        reach, tokens = self.reach, end - begin
        ids = self.arrays["sequence_ids"][block.box[0], max(begin - reach, 0) : end, None]
        if begin < reach:
            before = self.xp.full((block.shape[0], reach - begin, 1), -1, self.work.inputs["sequence_ids"].dtype)
            ids = self.xp.concatenate([before, ids], 1)
        return [(ids[:, k : k + tokens] == ids[:, reach:]) & (ids[:, reach:] >= 0) for k in range(reach + 1)]

    def _place_of_tokens(self, block: Block) -> tuple[Any, Any, Any]:
        """For each token: its sequence, its time counted from that sequence's end, and whether it has a sequence."""
        times = block.positions(1)[..., 0] + 0 * block.positions(0)[..., 0]
        if self.offsets is None:
            return block.positions(0)[..., 0] + 0 * times, times - self.tokens, times >= 0
        live = times < self.offsets[-1]
        sequence = self.xp.where(live, self.xp.searchsorted(self.offsets[1:], times, side="right"), -1)
        return sequence, times - self.offsets[sequence + 1], live

    def forward(self, block: Block) -> Any:
        taps = self.taps(block, block.box[1].start, block.box[1].stop)
        y = self.respond(block, taps, None, taps[-1].counts)["y"]
        if self.has_slot is not None and not surely(self.has_slot.shape[0] == 0):
            y = self.only(self.has_slot[self._place_of_tokens(block)[0]][..., None], y, is_spare=False)
        return y

    def backward(self, block: Block) -> Arrays:
        wanted, begin, end, own = self.work.results, block.box[1].start, block.box[1].stop, block.shape[1]
        if "dx" in wanted:  # which also takes the next few tokens' gradients
            end = end + self.reach if surely(end + self.reach < self.tokens) else self.tokens
        taps = self.taps(block, begin, end)
        counts = [tap.counts for tap in taps]
        dy = self.only(counts[-1], self.cut("dy", block, begin, end), is_spare=False)
        found = self.respond(block, taps, dy, counts[-1])
        terms = {"dbias" if name == "dz" else name: values[:, :own] for name, values in found.items()}
        if "dx" in wanted:
            terms["dx"] = self.spread(block, found["dz"], counts, own)
            if "dhistory_out" in self.arrays:
                sequence, from_end, live = self._place_of_tokens(block)
                rows = self.arrays["dhistory_out"].shape[1] + from_end
                terms["dx"] = terms["dx"] + self.gathered("dhistory_out", block, sequence, rows, live & (rows >= 0))
        if "dweight" in wanted:
            terms |= {f"dweight {k}": self.product(tap, found["dz"])[:, :own] for k, tap in enumerate(taps)}
        return terms

    def _sequences(self, block: Block) -> tuple[Any, Any]:
        """The first token and the length of each of the block's sequences."""
        number = block.positions(0)[..., 0]
        if self.offsets is None:
            return 0 * number, 0 * number + self.tokens
        return self.offsets[number], self.offsets[number + 1] - self.offsets[number]

    def _read(self, name: str, block: Block, times: Any) -> Any:
        """An array at `times`, which count from each sequence's start, or 0 outside the sequence."""
        start, length = self._sequences(block)
        times = times + 0 * length
        exists = (times >= 0) & (times < length)
        if self.offsets is None:
            return self.own(name, block, times, exists)
        return self.gathered(name, block, 0 * start, start + times, exists)

    def new_history(self, block: Block) -> Any:
        kept, tokens = block.shape[1], self.tokens
        if self.offsets is None and surely(tokens >= kept):
            return self.cut("x", block, tokens - kept, tokens)
        if self.offsets is None and surely(tokens < kept):
            has_past = "history" in self.arrays
            past = self.cut("history", block, tokens, kept) if has_past else self.zeros(block, kept - tokens)
            return self.xp.concatenate([past, self.cut("x", block, 0, tokens)], 1)
        times = self._sequences(block)[1] - kept + self.xp.count(0, kept)
        new, is_past = self._read("x", block, times), times < 0
        if "history" not in self.arrays or self.xp.surely_all(~is_past):
            return new
        if not self.xp.in_blocks:
            return self.xp.where(is_past[..., None], self.own("history", block, kept + times, is_past), new)
        sequences = block.positions(0)[..., 0] + 0 * times
        new[is_past] = self.xp.convert(self.arrays["history"][sequences[is_past], times[is_past]], self.math)
        return new

    def new_rows(self, block: Block) -> Any:
        """The rows to write into a pool.

        XLA copies the whole pool unless what is written depends on what was read, so padding sequences give their old
        rows.
        """
        new = self.new_history(block)
        if self.xp.in_blocks or self.has_slot is None or "history" not in self.arrays:
            return new
        old = self.cut("history", block, 0, block.shape[1])
        return self.xp.where(self.has_slot[block.box[0], None, None], new, old)

    def history_gradient(self, block: Block) -> Any:
        xp, reach, kept, lengths = self.xp, self.reach, block.shape[1], self._sequences(block)[1]
        times, rows = xp.count(0, reach), xp.count(0, kept)
        inputs = xp.concatenate([self.cut("history", block, kept - reach, kept), self._read("x", block, times)], 1)
        taps = [_Tap(inputs[:, k : k + reach]) for k in range(reach + 1)]
        live, weight = (times < lengths)[..., None], self.weight[:, block.box[2]]
        dz = self.respond(block, taps, self._read("dy", block, times), live)["dz"]
        gradient = self.zeros(block, kept)
        for k in range(reach):  # tap k of token t is the history's entry `first + t`
            first, terms = kept - reach + k, self.only(live[:, : reach - k], weight[k] * dz[:, : reach - k])
            if xp.in_blocks:
                self.plus(gradient[:, first:], terms)
            else:
                gradient = gradient + xp.concatenate([self.zeros(block, first), terms], 1)
        if "dhistory_out" in self.arrays:
            gradient = gradient + self.own("dhistory_out", block, rows - lengths, rows >= lengths)
        if self.dropped is not None:
            rows = rows + self.dropped[block.box[0]]
            gradient = self.each_at(gradient, rows, rows < kept)
        return gradient


def convolution(formula: Conv, work: Work) -> None:
    conv, like_x = _Convolution(formula, work), Frame(work.inputs["x"].shape)
    tokens = Grid(like_x.shape, conv.math, least_rows=2 * MAX_TAPS)

    def make_history(name: str, body: Callable[[Block], Any]) -> None:
        if name in work.results:
            _make(work, name, Grid(work.results[name].shape, conv.math, whole=(-2, -1)), body)

    if formula.is_gradient:
        dbias = Frame(like_x.shape[2:])
        dweight = Frame(dbias.shape, tuple([f"dweight {k}" for k in range(conv.reach + 1)]))
        work.map(tokens, {}, {"y": like_x, "dx": like_x, "dweight": dweight, "dbias": dbias}, conv.backward)
        make_history("dhistory", conv.history_gradient)
        return
    _make(work, "y", tokens, conv.forward)
    # Last, because the new history may overwrite the old one.
    if conv.slots is None:
        make_history("history_out", conv.new_history)
    elif pool := work.results.get("history_out"):
        work.add_result("new rows", Spec((sequence_count(work.inputs), *pool.shape[1:]), pool.dtype))
        make_history("new rows", conv.new_rows)
        work.update("history_out", conv.pool, conv.slots, work.arrays["new rows"], conv.has_slot)


def _make(work: Work, name: str, grid: Grid, body: Callable[[Block], Any]) -> None:
    """Makes one result that has the grid's shape. A small one bypasses `map`, which would cost more than the work."""
    xp = work.xp
    if xp.in_blocks and 0 < math.prod(grid.shape) <= xp.block_elements:
        block = Block(xp, grid, tuple(map(slice, (0, 0, 0), grid.shape)), {})
        work.put(name, xp.storable(body(block), work.results[name].dtype))
    else:
        work.map(grid, {}, {name: Frame(grid.shape, padding=0)}, lambda block: {name: body(block)})
