"""One call of an activation op: its inputs, its traffic, its check, and cupy_act as its contender."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

import cupy_act as ca

from . import reference
from .bench import Bench
from .check import check_elements, check_norm, sample_rows
from .harness import OURS, Case, Contender, Target, Trial

# Rows and H: wide experts, narrow experts, gpt-oss, a dense MLP.
ALIGNED_SHAPES = ((32768, 2048), (65536, 768), (32768, 2880), (8192, 14336))
ODD_SHAPE = (16384, 2731)
DECODING_SHAPE = (16, 14336)
STANDARD_SHAPES = (*ALIGNED_SHAPES, ODD_SHAPE, DECODING_SHAPE)

Arrays = dict[str, Any]


@dataclass(frozen=True)
class Call:
    op: str
    shape: tuple[int, int]  # Of y.
    backward: bool = False
    dtype: torch.dtype = torch.bfloat16
    separate: bool = False
    interleave: int | None = None
    limit: float | None = None
    row_scale: bool = True
    bias: bool = False

    @property
    def name(self) -> str:
        parts = (
            "x".join(map(str, self.shape)),
            "bwd" if self.backward else "fwd",
            self.dtype != torch.bfloat16 and str(self.dtype).removeprefix("torch."),
            self.separate and "separate",
            self.interleave and f"interleave{self.interleave}",
            self.limit and "limit",
            not self.row_scale and "noscale",
            self.bias and "bias",
        )
        return "/".join(filter(None, parts))

    @property
    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("limit", "interleave") if getattr(self, name)}

    @property
    def traffic(self) -> int:
        """Each input read once and each output written once."""
        rows, width = self.shape
        y_row = width * self.dtype.itemsize
        x_row = y_row * (2 if self.op in reference.GATED else 1)
        inputs = (rows + self.bias) * x_row + 4 * rows * self.row_scale
        return inputs * (2 if self.backward else 1) + rows * y_row

    def arrays(self, bench: Bench, device: str | None = None) -> Arrays:
        """The inputs, under the names and in the order of the op's arguments."""
        rows, width = bench.size(*self.shape)
        x_width = 2 * width if self.op in reference.GATED and not self.separate else width
        wanted = (
            (self.backward, "dy", (rows, width), self.dtype),
            (True, "x", (rows, x_width), self.dtype),
            (self.separate, "up", (rows, width), self.dtype),
            (self.bias, "bias", (x_width,), self.dtype),
            (self.row_scale, "row_scale", (rows,), torch.float32),
        )
        return {name: bench.random(name, shape, dtype, device) for present, name, shape, dtype in wanted if present}

    def check(self, arrays: Arrays, results: Arrays, *, peer: bool = False) -> None:
        """Compare `results` (y, or gradients under their inputs' names) with float64 on a sample of rows."""
        rows = sample_rows(len(arrays["x"]), arrays["x"].device)
        compare = partial(check_norm, dtype=self.dtype) if peer else check_elements
        for name, expected in reference.results(self.op, arrays, rows, **self.options).items():
            got = torch.as_tensor(results[name])
            if name == "bias":
                compare("dbias", got, reference.bias_gradient(self.op, arrays, **self.options))
            else:
                compare(name if name == "y" else f"d{name}", got[rows], expected)

    def bind(self, arrays: Arrays) -> Callable[[], Arrays]:
        """This call of cupy_act, on those arrays."""
        op = getattr(ca, self.op.removesuffix(".gated"))
        op = op.gated() if self.op.endswith(".gated") else op
        keywords = {**arrays, **self.options}
        positional = [keywords.pop(name) for name in ("dy", "x", "up") if name in keywords]
        if not self.backward:
            return lambda: {"y": op(*positional, **keywords)}

        def run() -> Arrays:
            grads = op.backward(*positional, **keywords)
            return {name: getattr(grads, name) for name in arrays if name != "dy"}

        return run


def ours(bench: Bench, call: Call) -> Contender:
    def prepare() -> Trial:
        arrays = call.arrays(bench)
        return Trial(call.bind(arrays), partial(call.check, arrays))

    def preload() -> None:
        # Makes the context, imports CuPy, and loads the kernels that the checks run.
        tiny = replace(call, shape=(8, 64))
        arrays = tiny.arrays(bench)
        tiny.check(arrays, tiny.bind(arrays)())

    return Contender(OURS, prepare, compile_seconds=0.25, compile_key=call, preload=preload)


def timed_case(
    bench: Bench, call: Call, targets: tuple[Target, ...], peers: tuple[Contender, ...] = (), prefix: str = ""
) -> Case:
    measure = partial(bench.device_time, traffic=call.traffic)
    return Case(
        prefix + call.name, ours(bench, call), measure, peers, targets, traffic=call.traffic, rounds=bench.rounds
    )
