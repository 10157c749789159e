"""The decay gate on the grid [*rows, heads, columns of a head]."""

from ..._core.arrays import surely
from ..._core.dtypes import math_dtype
from ..._core.expressions.evaluate import curve
from ..._core.portable import Arrays, Block, Frame, Grid, Work


def decay_gate(work: Work) -> None:
    (shape, dtype, _), (heads,) = work.inputs["x"], work.inputs["a_log"].shape
    # A last axis of size 1 would make XLA's sums on the CPU twenty times slower.
    columns = (heads,) if surely(heads == shape[-1]) else (heads, shape[-1] // heads)
    grid = Grid((*shape[:-1], *columns), math_dtype(dtype), columns=len(columns))

    def body(block: Block) -> Arrays:
        a, rate = block["x"] + block["dt_bias"] if "dt_bias" in block else block["x"], -work.xp.exp(block["a_log"])
        if "dy" not in block:
            return {"y": rate * curve(block, "softplus", (), a, "value")["value"]}
        softplus, dy = curve(block, "softplus", (), a, "value", "slope"), block["dy"]
        y, dx = rate * softplus["value"], rate * softplus["slope"] * dy
        return {"y": y, "dx": dx, "ddt_bias": dx, "da_log": dy * y}

    per_head = Frame((heads, 1)[: len(columns)])
    reads = {"x": Frame(grid.shape), "dy": Frame(grid.shape), "a_log": per_head, "dt_bias": Frame(columns)}
    work.map(grid, reads, {"y": reads["x"], **{f"d{name}": frame for name, frame in reads.items()}}, body)
