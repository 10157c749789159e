"""The CUDA plan of dequantising."""

import math

from ..._core.arrays import Views
from ..._core.plan import Plan, Target
from ..._cuda import fields, tiling
from ..._cuda.tiling import Columns
from .format import Format
from .stores import merged_rows, one_value, scales_field

MOST_CHUNK = 4  # one 16-byte store of float32
THREAD_COLUMNS = 8


def plan(format: Format, views: Views, target: Target) -> Plan:
    data, scale = views["x"]._replace(dtype=format.data_dtype), views["scale"]
    outer, rows = data.shape[:-1], math.prod(data.shape[:-1])
    if format.block == "tensor":
        scale = scale.reshaped((*outer, 1), (0,) * len(outer) + (scale.itemsize,))
    by_row = {"data": data, "y": views["y"], **({} if format.layout == "swizzled" else {"scale": scale})}
    merged, by_row = merged_rows(format, outer, by_row)
    data, y = by_row["data"], by_row["y"]
    width, per_byte = y.shape[-1], 1 + format.is_fp4
    chunk = max(tiling.common_chunk([y] if format.is_fp4 else [data, y], MOST_CHUNK), per_byte)
    tiles = tiling.independent(Columns.spread(width, chunk, THREAD_COLUMNS))
    launch = tiling.launch_tiles(
        "dequantize",
        tiles,
        tiling.even_bands(tiles.height),
        merged,
        types={"Index": tiling.index_type(target, rows, width)},
        constants={"in_pairs": format.is_fp4},
        members={
            "data": fields.matrix(data, chunk // per_byte),
            "y": fields.matrix(y, chunk),
            "scales": scales_field(format, by_row.get("scale", scale), rows, width),
            "tensor_scale": one_value(views.get("tensor_scale")),
            "block": fields.divisor(format.columns or width),
        },
    )
    return Plan((launch,), rows)
