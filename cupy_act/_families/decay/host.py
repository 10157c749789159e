"""The decay gate in NumPy, a few rows at a time."""

from collections.abc import Mapping

import numpy as np

from ..._core.catalogue import softplus
from ..._core.dtypes import Array
from ..host_rows import RowBlocks, store
from .plan import LIKE_X


def decay_gate(arrays: Mapping[str, Array]) -> None:
    blocks, heads = RowBlocks(arrays, LIKE_X), len(arrays["a_log"])
    head_width = blocks.width // max(heads, 1)
    rate = np.repeat(-np.exp(arrays["a_log"].astype(blocks.math)), head_width)
    bias = arrays["dt_bias"].astype(blocks.math) if "dt_bias" in arrays else 0.0
    dbias, drate = np.zeros((2, blocks.width))
    for rows in blocks:
        curve = softplus(blocks.read("x", rows) + bias)
        results = {"y": rate * next(curve)}
        if "dy" in arrays:
            dy = blocks.read("dy", rows)
            results["dx"] = rate * next(curve) * dy
            dbias += results["dx"].sum(0, dtype=np.float64)
            drate += (dy * results["y"]).sum(0, dtype=np.float64)
        blocks.write(results, rows)
    store(arrays, "ddt_bias", dbias)
    store(arrays, "da_log", drate.reshape(heads, head_width).sum(1))
