"""A norm on the grid of x, in whole rows."""

from typing import Any

from ..._core.dtypes import math_dtype
from ..._core.expressions.evaluate import curve
from ..._core.portable import Arrays, Block, Frame, Grid, Work
from .formula import Norm, is_grouped


def norm(formula: Norm, work: Work) -> None:
    xp, (shape, dtype, _), wanted = work.xp, work.inputs["x"], work.results
    grid = Grid(shape, math_dtype(dtype), whole=(-1,))

    def mean(terms: Any) -> Any:
        total = xp.convert(xp.total(terms, (len(shape) - 1,)), grid.math)
        return total / shape[-1] if formula.takes_mean else total

    def times(first: Any, *factors: Any) -> Any:
        for factor in factors:
            first = first if factor is None else first * factor
        return first

    def body(block: Block) -> Arrays:
        x, gate, terms = block["x"], {}, {}
        weight = block["weight"] + formula.weight_offset if "weight" in block else None
        if "gate" in block:
            names = ("value", "slope") if "dgate" in wanted else ("value",)
            gate = curve(block, formula.function, formula.parameters, block["gate"], *names)
        before, after = (gate.get("value"), None) if formula.gate_before_norm else (None, gate.get("value"))
        u = times(x, before)
        r = 1 / xp.sqrt(mean(u * u) + formula.eps)
        n = u * r
        if "y" in wanted:
            terms["y"] = times(n, weight, after)
        if "dy" in block:
            dy = block["dy"]
            weighted = times(dy, weight)
        if "dx" in wanted or ("dgate" in wanted and formula.gate_before_norm):
            at_n = times(weighted, after)
            du = r * (at_n - n * mean(at_n * n))
        if "dx" in wanted:
            terms["dx"] = times(du, before)
        if "dgate" in wanted:
            terms["dgate"] = du * x * gate["slope"] if formula.gate_before_norm else weighted * gate["slope"] * n
        if "dweight" in wanted:
            terms["dweight"] = times(dy, after, n)
        return terms

    reads = {**dict.fromkeys(("x", "gate", "dy"), Frame(shape)), "weight": Frame(shape[-1 - is_grouped(work.inputs) :])}
    work.map(grid, reads, {"y": reads["x"], **{f"d{name}": frame for name, frame in reads.items()}}, body)
