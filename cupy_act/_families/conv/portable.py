"""The convolution on the grid of x, and its histories on the grid [sequences, time, channels].

`taps[k]` is what the weight k multiplies: each token's predecessor from `reach - k` steps before.
"""

from typing import Any

from ..._core.arrays import Spec, surely
from ..._core.dtypes import math_dtype
from ..._core.expressions.evaluate import curve
from ..._core.portable import Arrays, Block, Frame, Grid, Work
from .formula import MAX_TAPS, PER_SEQUENCE, Conv, sequence_count


class _Convolution:
    def __init__(self, formula: Conv, work: Work) -> None:
        self.formula, self.work, self.xp, self.arrays = formula, work, work.xp, work.arrays
        xp, (shape, dtype, _) = work.xp, work.inputs["x"]
        self.math, self.tokens, self.reach = math_dtype(dtype), shape[1], int(work.inputs["weight"].shape[-1]) - 1
        self.weights = [f"weight {k}" for k in range(self.reach + 1)]
        self.reads = dict.fromkeys((*self.weights, "bias"), Frame(shape[2:]))
        weight = xp.convert(self.arrays["weight"], self.math).reshape((shape[2], self.reach + 1))
        self.arrays |= {name: 1 * weight[:, k] for k, name in enumerate(self.weights)}  # dense copies multiply faster
        self.offsets = None
        if "cu_seqlens" in work.inputs:
            ends = xp.counts(self.arrays["cu_seqlens"][1:], self.tokens)
            self.offsets = xp.running_max(xp.concatenate([xp.count(0, 1), ends]))
        self.pool, self.slots, self.has_slot, self.dropped = self.arrays.get("history"), None, None, None
        if any(name in work.inputs for name in PER_SEQUENCE):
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

    def only(self, where: Any, values: Any) -> Any:
        """`values` [sequences, time, channels], with 0 at the times outside `where`."""
        if where is None or self.xp.surely_all(where):
            return values
        if not self.xp.in_blocks:
            return self.xp.where(where, values, 0)
        values = 1 * values
        values[~where[..., 0]] = 0  # several times quicker than `where`
        return values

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
        if surely(rows.shape[1] == 0):
            return self.xp.full((*where.shape, rows.shape[2]), 0, self.math)
        values = self.xp.take_along_axis(rows, self.xp.where(where, times, 0)[..., None], 1)
        return self.only(where[..., None], self.xp.convert(values, self.math))

    def own(self, name: str, block: Block, times: Any, where: Any) -> Any:
        """Of an array whose first axis is the block's."""
        return self.each_at(self.arrays[name][block.box[0], :, block.box[2]], times, where)

    def respond(self, block: Block, taps: list[Any], dy: Any, live: Any) -> Arrays:
        """y, and the gradient at the activation's input, as far as they are needed."""
        z = block[self.weights[0]] * taps[0]
        for name, tap in zip(self.weights[1:], taps[1:], strict=True):
            z = z + block[name] * tap
        z = self.only(live, z + block["bias"] if "bias" in block else z)
        wanted = ("value",) * ("y" in self.work.results) + ("slope",) * (dy is not None)
        f = curve(block, self.formula.function, self.formula.parameters, z, *wanted)
        terms = {"y": self.only(live, f["value"])} if "value" in f else {}
        return terms if dy is None else terms | {"dz": self.only(live, f["slope"] * dy)}

    def spread(self, block: Block, dz: Any, counts: list[Any], times: int) -> Any:
        """The gradient of the first `times` tokens. `counts[k]` tells where tap k is a token of the same sequence."""
        total = None
        for k, name in enumerate(self.weights):
            terms, back = self.only(counts[k], block[name] * dz), self.reach - k
            if not surely(terms.shape[1] >= back + times):
                terms = self.xp.concatenate([terms, self.zeros(block, back)], 1)
            total = terms[:, back : back + times] if total is None else total + terms[:, back : back + times]
        return total

    def taps(self, block: Block, begin: int, end: int) -> tuple[list[Any], list[Any]]:
        """And the `counts` of `spread`. The last of them tells the tokens from the padding."""
        xp, reach, offsets = self.xp, self.reach, self.offsets
        window = self.cut("x", block, max(begin - reach, 0), end)
        length = self.arrays["history"].shape[1] if "history" in self.arrays else 0
        if begin < reach:
            has_past = offsets is None and "history" in self.arrays
            past = self.cut("history", block, length - reach, length) if has_past else self.zeros(block, reach)
            window = xp.concatenate([past[:, begin:], window], 1)
        taps = [window[:, k : k + end - begin] for k in range(reach + 1)]
        if "sequence_ids" in self.arrays:
            masks = self._same_ids(block, begin, end)
            return [self.only(mask, tap) for mask, tap in zip(masks, taps, strict=True)], masks
        if offsets is None:
            return taps, [None] * len(taps)

        times = xp.count(begin, end).reshape((1, end - begin))
        sequence = xp.searchsorted(offsets[1:], times, side="right")
        since, live = times - offsets[sequence], times < offsets[-1]
        counts: list[Any] = [None] * len(taps)
        for k, tap in enumerate(taps):
            if not xp.surely_all(is_own := live & (since >= reach - k)):
                counts[k] = is_own[..., None]
                if length:
                    past = self.gathered("history", block, sequence, length + since - (reach - k), live & ~is_own)
                taps[k] = xp.where(counts[k], tap, past) if length else self.only(counts[k], tap)
        return taps, counts

    def _same_ids(self, block: Block, begin: int, end: int) -> list[Any]:
        reach, tokens = self.reach, end - begin
        ids = self.arrays["sequence_ids"][block.box[0], max(begin - reach, 0) : end, None]
        if begin < reach:
            before = self.xp.full((block.shape[0], reach - begin, 1), -1, self.work.inputs["sequence_ids"].dtype)
            ids = self.xp.concatenate([before, ids], 1)
        return [(ids[:, k : k + tokens] == ids[:, reach:]) & (ids[:, reach:] >= 0) for k in range(reach + 1)]

    def _place_of_tokens(self, block: Block) -> tuple[Any, Any, Any]:
        """Each one's sequence, its time counted from that one's end, and whether it belongs to any."""
        times = block.positions(1)[..., 0] + 0 * block.positions(0)[..., 0]
        if self.offsets is None:
            return block.positions(0)[..., 0] + 0 * times, times - self.tokens, times >= 0
        live = times < self.offsets[-1]
        sequence = self.xp.where(live, self.xp.searchsorted(self.offsets[1:], times, side="right"), -1)
        return sequence, times - self.offsets[sequence + 1], live

    def of_tokens(self, block: Block) -> Arrays:
        wanted, begin, end, own = self.work.results, block.box[1].start, block.box[1].stop, block.shape[1]
        if "dx" in wanted:  # which also takes the next few tokens' gradients
            end = end + self.reach if surely(end + self.reach < self.tokens) else self.tokens
        taps, counts = self.taps(block, begin, end)
        dy = self.only(counts[-1], self.cut("dy", block, begin, end)) if "dy" in self.arrays else None
        found = self.respond(block, taps, dy, counts[-1])
        terms = {"dbias" if name == "dz" else name: values[:, :own] for name, values in found.items()}
        if "dx" in wanted:
            terms["dx"] = self.spread(block, found["dz"], counts, own)
            if "dhistory_out" in self.arrays:
                sequence, from_end, live = self._place_of_tokens(block)
                rows = self.arrays["dhistory_out"].shape[1] + from_end
                terms["dx"] = terms["dx"] + self.gathered("dhistory_out", block, sequence, rows, live & (rows >= 0))
        if self.has_slot is not None and not surely(self.has_slot.shape[0] == 0):
            terms["y"] = self.only(self.has_slot[self._place_of_tokens(block)[0]][..., None], terms["y"])
        if "dweight" in wanted:
            terms |= {f"d{name}": terms["dbias"] * tap[:, :own] for name, tap in zip(self.weights, taps, strict=True)}
        return terms

    def _sequences(self, block: Block) -> tuple[Any, Any]:
        """The first token and the length of each."""
        number = block.positions(0)[..., 0]
        if self.offsets is None:
            return 0 * number, 0 * number + self.tokens
        return self.offsets[number], self.offsets[number + 1] - self.offsets[number]

    def _read(self, name: str, block: Block, times: Any) -> Any:
        """At times that count from each sequence's start. Before it, x goes on in the history."""
        start, length = self._sequences(block)
        times = times + 0 * length
        exists = (times >= 0) & (times < length)
        if self.offsets is None:
            values = self.own(name, block, times, exists)
        else:
            values = self.gathered(name, block, 0 * start, start + times, exists)
        if name != "x" or "history" not in self.arrays:
            return values
        past = self.own("history", block, self.arrays["history"].shape[1] + times, times < 0)
        return self.xp.where(times[..., None] < 0, past, values)

    def of_histories(self, block: Block) -> Arrays:
        xp, reach, kept, lengths = self.xp, self.reach, block.shape[1], self._sequences(block)[1]
        if "dy" not in self.arrays:
            new = self._read("x", block, lengths - kept + xp.count(0, kept))
            return {"history_out": new, "new rows": new}
        window, times = self._read("x", block, xp.count(-reach, reach)), xp.count(0, reach)
        taps, live = [window[:, k : k + reach] for k in range(reach + 1)], (times < lengths)[..., None]
        dz = xp.concatenate(
            [self.zeros(block, reach), self.respond(block, taps, self._read("dy", block, times), live)["dz"]], 1
        )
        times = xp.count(-reach, reach)
        newest = self.spread(block, dz, [((times >= 0) & (times < lengths))[..., None]] * len(taps), reach)
        gradient, rows = xp.concatenate([self.zeros(block, kept - reach), newest], 1), xp.count(0, kept)
        if "dhistory_out" in self.arrays:
            gradient = gradient + self.own("dhistory_out", block, rows - lengths, rows >= lengths)
        if self.dropped is not None:
            rows = rows + self.dropped[block.box[0]]
            gradient = self.each_at(gradient, rows, rows < kept)
        return {"dhistory": gradient}


def convolution(formula: Conv, work: Work) -> None:
    conv, like_x = _Convolution(formula, work), Frame(work.inputs["x"].shape)
    dweight = conv.reads["bias"]._replace(parts=tuple([f"d{name}" for name in conv.weights]))
    writes = {"y": like_x, "dx": like_x, "dweight": dweight, "dbias": conv.reads["bias"]}
    work.map(Grid(like_x.shape, conv.math, least_rows=2 * MAX_TAPS), conv.reads, writes, conv.of_tokens)
    # Last, because the new history may overwrite the old one.
    for name in work.results.keys() & {"history_out", "dhistory"}:
        shape, dtype, _ = work.results[name]
        if conv.slots is not None:
            name, shape = "new rows", (sequence_count(work.inputs), *shape[1:])
            work.add_result(name, Spec(shape, dtype))
        work.map(Grid(shape, conv.math, whole=(-2,)), conv.reads, {name: Frame(shape)}, conv.of_histories)
        if conv.slots is not None:
            work.update("history_out", conv.pool, conv.slots, work.arrays[name], conv.has_slot)
