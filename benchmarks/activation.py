"""One call of an activation op: its inputs, its traffic, and its check."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import cupy_act as ca

from . import reference
from .bench import Bench
from .check import compare, sample_rows

# Rows and H: wide experts, narrow experts, gpt-oss, a dense MLP.
ALIGNED_SHAPES = ((32768, 2048), (65536, 768), (32768, 2880), (8192, 14336))
ODD_SHAPE = (16384, 2731)
DECODING_SHAPE = (16, 14336)
STANDARD_SHAPES = (*ALIGNED_SHAPES, ODD_SHAPE, DECODING_SHAPE)

Arrays = dict[str, Any]
Run = Callable[[], Arrays]


def bind_op(op: Any, arrays: Arrays, **options: Any) -> Run:
    """Any op's forward call, which gives y; or with a dy its backward, which gives gradients by their inputs' names."""
    if "dy" not in arrays:
        return lambda: {"y": op(**arrays, **options)}

    def run() -> Arrays:
        grads = vars(op.backward(**arrays, **options))
        grads = grads | dict(grads.get("parameters") or {})
        return {name: grads[name] for name in arrays if grads.get(name) is not None}

    return run


def path(*parts: Any) -> str:
    """A case's name, from the parts that are not empty."""
    return "/".join(map(str, filter(None, parts)))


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
    view: str | None = None  # How x lies in memory: "sliced" from wider rows, at an odd "offset", or "transposed".

    @property
    def name(self) -> str:
        return path(
            "x".join(map(str, self.shape)),
            "bwd" if self.backward else "fwd",
            self.dtype != torch.bfloat16 and str(self.dtype).removeprefix("torch."),
            self.separate and "separate",
            self.interleave and f"interleave{self.interleave}",
            self.limit and "limit",
            not self.row_scale and "noscale",
            self.bias and "bias",
            self.view,
        )

    @property
    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("limit", "interleave") if getattr(self, name)}

    @property
    def traffic(self) -> int:
        rows, width = self.shape
        y_row = width * self.dtype.itemsize
        x_row = y_row * (2 if self.op in reference.GATED else 1)
        inputs = (rows + self.bias) * x_row + 4 * rows * self.row_scale
        return inputs * (2 if self.backward else 1) + rows * y_row

    def arrays(self, bench: Bench) -> Arrays:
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
        arrays = {name: bench.random(name, shape, dtype) for present, name, shape, dtype in wanted if present}
        buffer = partial(bench.random, "x", dtype=self.dtype)
        if self.view == "sliced":
            arrays["x"] = buffer((rows, x_width + 192))[:, 64 : 64 + x_width]
        elif self.view == "offset":
            arrays["x"] = buffer((rows * x_width + 1,))[1:].view(rows, x_width)
        elif self.view == "transposed":
            arrays["x"] = buffer((x_width, rows)).T
        return arrays

    def check(self, arrays: Arrays, results: Arrays, peer: bool = False) -> None:
        """Compare `results` (y, or gradients under their inputs' names) with float64 on a sample of rows."""
        rows = sample_rows(len(arrays["x"]), arrays["x"].device)
        for name, expected in reference.results(self.op, arrays, rows, **self.options).items():
            got = torch.as_tensor(results[name])
            if name == "bias":
                compare(name, got, reference.bias_gradient(self.op, arrays, **self.options), peer, self.dtype)
            else:
                compare(name, got[rows], expected, peer, self.dtype)

    def bind(self, arrays: Arrays) -> Run:
        op = getattr(ca, self.op.removesuffix(".gated"))
        return bind_op(op.gated() if self.op.endswith(".gated") else op, arrays, **self.options)
