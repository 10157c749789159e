"""The convolution on the grid of x, and its histories on the grid [sequences, time, channels].

`taps[k]` is what the weight k multiplies: each token's predecessor from `reach - k` steps before.
"""

from typing import Any

from ..._core.arrays import surely
from ..._core.dtypes import math_dtype
from ..._core.expressions.evaluate import curve
from ..._core.portable import Arrays, Block, Frame, Grid, Work
from .formula import MAX_TAPS, Conv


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
        array = self.arrays.get(name)
        if array is None or surely(array.shape[0] == 0) or surely(array.shape[1] == 0):
            return self.xp.full((*where.shape, block.shape[2]), 0, self.math)
        values = array[:, :, block.box[2]][self.xp.where(where, first, 0), self.xp.where(where, times, 0)]
        return self.only(where[..., None], self.xp.convert(values, self.math))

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
        if "dweight" in wanted:
            terms |= {f"d{name}": terms["dbias"] * tap[:, :own] for name, tap in zip(self.weights, taps, strict=True)}
        return terms

    def _sequences(self, block: Block) -> tuple[Any, Any, Any]:
        """The batch, the first token and the length of each."""
        number = block.positions(0)[..., 0]
        if self.offsets is None:
            return number, 0 * number, 0 * number + self.tokens
        return 0 * number, self.offsets[number], self.offsets[number + 1] - self.offsets[number]

    def _read(self, name: str, block: Block, times: Any) -> Any:
        """At times that count from each sequence's start. Before it, x goes on in the history."""
        batch, start, length = self._sequences(block)
        times = times + 0 * length
        values = self.gathered(name, block, batch, start + times, (times >= 0) & (times < length))
        if name != "x" or "history" not in self.arrays:
            return values
        past = self.gathered(
            "history", block, block.positions(0)[..., 0], self.arrays["history"].shape[1] + times, times < 0
        )
        return self.xp.where(times[..., None] < 0, past, values)

    def of_histories(self, block: Block) -> Arrays:
        xp, reach, kept, lengths = self.xp, self.reach, block.shape[1], self._sequences(block)[2]
        if "dy" not in self.arrays:
            return {"history_out": self._read("x", block, lengths - kept + xp.count(0, kept))}
        window, times = self._read("x", block, xp.count(-reach, reach)), xp.count(0, reach)
        taps, live = [window[:, k : k + reach] for k in range(reach + 1)], (times < lengths)[..., None]
        dz = xp.concatenate(
            [self.zeros(block, reach), self.respond(block, taps, self._read("dy", block, times), live)["dz"]], 1
        )
        times = xp.count(-reach, reach)
        newest = self.spread(block, dz, [((times >= 0) & (times < lengths))[..., None]] * len(taps), reach)
        return {"dhistory": xp.concatenate([self.zeros(block, kept - reach), newest], 1)}


def convolution(formula: Conv, work: Work) -> None:
    conv, like_x = _Convolution(formula, work), Frame(work.inputs["x"].shape)
    dweight = conv.reads["bias"]._replace(parts=tuple([f"d{name}" for name in conv.weights]))
    writes = {"y": like_x, "dx": like_x, "dweight": dweight, "dbias": conv.reads["bias"]}
    work.map(Grid(like_x.shape, conv.math, least_rows=2 * MAX_TAPS), conv.reads, writes, conv.of_tokens)
    # Last, because the new history may overwrite the old one.
    for name in work.results.keys() & {"history_out", "dhistory"}:
        shape = work.results[name].shape
        work.map(Grid(shape, conv.math, whole=(-2,)), conv.reads, {name: Frame(shape)}, conv.of_histories)
