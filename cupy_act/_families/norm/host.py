"""Norms in NumPy, a few rows at a time."""

from collections.abc import Mapping

import numpy as np

from ..._core.dtypes import Array
from ..._core.functions import function_of
from ..host_rows import RowBlocks, store
from .formula import LIKE_X, Norm


def norm(formula: Norm, arrays: Mapping[str, Array]) -> None:
    blocks = RowBlocks(arrays, LIKE_X)
    mean_factor, dweight = formula.mean_factor(blocks.width), np.zeros(blocks.width)
    weight = arrays["weight"].astype(blocks.math) + formula.weight_offset if "weight" in arrays else 1.0
    for rows in blocks:
        x = blocks.read("x", rows)
        squares = np.square(x).sum(1, keepdims=True, dtype=np.float64).astype(blocks.math)
        r = 1 / np.sqrt(mean_factor * squares + formula.eps)
        n, gating, slope = x * r, np.ones((), blocks.math), np.zeros((), blocks.math)
        if "gate" in arrays:
            curve = function_of(formula.function).curve(blocks.read("gate", rows), *formula.parameters)
            gating, slope = next(curve), next(curve) if "dgate" in arrays else slope
        results = {"y": weight * n * gating} if "y" in arrays else {}
        if "dy" in arrays:
            dy = blocks.read("dy", rows)
            at_n = dy * weight * gating
            along_n = mean_factor * (at_n * n).sum(1, keepdims=True, dtype=np.float64).astype(blocks.math)
            results |= {"dx": r * (at_n - n * along_n), "dgate": dy * weight * slope * n}
            if "dweight" in arrays:
                dweight += (dy * gating * n).sum(0, dtype=np.float64)
        blocks.write(results, rows)
    store(arrays, "dweight", dweight)
