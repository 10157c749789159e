"""The convolution in NumPy, a stretch of one sequence at a time."""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from ..._core.dtypes import NUMPY, Array, math_dtype, name_of, rounded_once
from ..._core.functions import function_of
from ..host_rows import BLOCK_ELEMENTS, spans, store
from .formula import MAX_TAPS, Conv


def _sequences(arrays: Mapping[str, Array]) -> Iterator[dict[str, Array]]:
    """Each sequence's own views of the arrays, as [time, channels]. Zeroes the results' padding."""
    in_time = {name: arrays[name] for name in ("x", "dy", "y", "dx") if name in arrays}
    histories = {name: arrays[name] for name in ("history", "history_out", "dhistory") if name in arrays}
    bounds = [(batch, slice(None)) for batch in range(len(arrays["x"]))]
    if "cu_seqlens" in arrays:
        offsets = np.maximum.accumulate([0, *np.clip(arrays["cu_seqlens"][1:], 0, arrays["x"].shape[1]).tolist()])
        bounds = [(0, slice(start, stop)) for start, stop in itertools.pairwise(offsets)]
        for name in in_time.keys() & {"y", "dx"}:
            in_time[name][0, offsets[-1] :] = 0
    for number, where in enumerate(bounds):
        yield {name: array[where] for name, array in in_time.items()} | {n: a[number] for n, a in histories.items()}


def _put(sequence: Mapping[str, Array], name: str, times: slice, values: Array) -> None:
    if name in sequence:
        sequence[name][times] = rounded_once(values, sequence[name].dtype)


class _Convolution:
    def __init__(self, formula: Conv, arrays: Mapping[str, Array]) -> None:
        self.formula, self.math = formula, NUMPY[math_dtype(name_of(arrays["x"].dtype))]
        self.width, self.taps = arrays["x"].shape[2], arrays["weight"].shape[-1]
        self.weight = arrays["weight"].reshape(self.width, self.taps).T.astype(self.math, order="C")
        self.bias = arrays["bias"].astype(self.math) if "bias" in arrays else np.zeros(self.width, self.math)
        self.dweight, self.dbias = np.zeros((self.taps, self.width)), np.zeros(self.width)

    def read(self, sequence: Mapping[str, Array], begin: int, end: int) -> Array:
        """A copy of x from `begin` to `end`, where negative times are the history."""
        values = np.zeros((end - begin, self.width), self.math)
        values[max(-begin, 0) :] = sequence["x"][max(begin, 0) : end]
        if begin < 0 and "history" in sequence:
            values[:-begin] = sequence["history"][begin:]
        return values

    def run(self, sequence: Mapping[str, Array]) -> None:
        tokens = len(sequence["x"])
        if "dhistory" in sequence:
            sequence["dhistory"][...] = 0
        for times in spans(0, tokens, max(BLOCK_ELEMENTS // max(self.width, 1), 2 * MAX_TAPS)):
            self.stretch(sequence, times.start, times.stop)
        if "history_out" in sequence:
            _put(
                sequence, "history_out", slice(None), self.read(sequence, tokens - len(sequence["history_out"]), tokens)
            )

    def stretch(self, sequence: Mapping[str, Array], begin: int, end: int) -> None:
        reach, own = self.taps - 1, end - begin
        steps = min(end + reach, len(sequence["x"])) - begin if "dy" in sequence else own
        x = self.read(sequence, begin - reach, begin + steps)
        z = sum((self.weight[k] * x[k : k + steps] for k in range(self.taps)), self.bias)
        curve = function_of(self.formula.function).curve(z, *self.formula.parameters)
        _put(sequence, "y", slice(begin, end), next(curve)[:own])
        if "dy" not in sequence:
            return
        dz = next(curve) * sequence["dy"][begin : begin + steps].astype(self.math)
        dx = np.zeros_like(x)
        for k in range(self.taps):
            dx[k : k + steps] += self.weight[k] * dz
            self.dweight[k] += (dz[:own] * x[k : k + own]).sum(0, dtype=np.float64)
        self.dbias += dz[:own].sum(0, dtype=np.float64)
        _put(sequence, "dx", slice(begin, end), dx[reach : reach + own])
        if begin == 0 and reach:
            _put(sequence, "dhistory", slice(-reach, None), dx[:reach])


def convolution(formula: Conv, arrays: Mapping[str, Array]) -> None:
    work = _Convolution(formula, arrays)
    for sequence in _sequences(arrays):
        work.run(sequence)
    store(arrays, "dweight", work.dweight.T.reshape(arrays["weight"].shape))
    store(arrays, "dbias", work.dbias)
