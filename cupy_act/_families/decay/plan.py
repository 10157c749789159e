"""The CUDA plan of the decay gate, forward or backward."""

from ..._core.arrays import Views
from ..._core.dtypes import ITEMSIZE
from ..._core.plan import Plan, Target
from ..._cuda import fields, summing, tiling
from ..._cuda.workspace import Sum
from ..dense_rows import DenseRows

LIKE_X = ("x", "dy", "y", "dx")
RESIDENT, SUMMING_RESIDENT = 1280, 768  # threads on a multiprocessor, without and with sums down the columns


def decay_gate(views: Views, target: Target) -> Plan:
    rows = DenseRows(views, LIKE_X, target)
    heads, sums_columns = views["a_log"].shape[0], "da_log" in views or "ddt_bias" in views
    head_width = rows.width // max(heads, 1)
    band_bytes = 2 * rows.width * ITEMSIZE[rows.math]
    if rows.is_transposed:
        tiles = rows.pointwise_transposed_tiles()
    elif sums_columns:
        tiles = summing.narrow_tiles(rows.columns(), rows.rows, target)
    else:
        tiles = rows.prefetching(tiling.independent(rows.columns()))
    if sums_columns:
        tiles = summing.in_interleaved_bands(tiles, rows.rows, band_bytes, target)
    columns, bands = tiles.columns, tiles.bands(rows.rows)

    da_log = None
    if "da_log" in views:  # stored column after column, so that each head's terms follow one another
        terms = rows.workspace.take((rows.width * bands, 1), rows.math)
        rows.workspace.sums.append(Sum(terms, views["da_log"], segments=heads))
        da_log = terms.reshaped((bands, rows.width), (terms.itemsize, bands * terms.itemsize))
    members = {
        "a_log": fields.values(views["a_log"]),
        "head_width": fields.divisor(head_width),
        "dt_bias": fields.matrix(tiling.as_rows(views.get("dt_bias")), columns.chunk),
        "ddt_bias_of_band": fields.matrix(
            rows.workspace.partials_for(views.get("ddt_bias"), bands, rows.math), columns.chunk
        ),
        "da_log_of_band": fields.matrix(da_log),
    }
    constants = {"chunk_is_in_one_head": head_width % columns.chunk == 0}
    resident = SUMMING_RESIDENT if sums_columns else RESIDENT
    launch = rows.launch(
        "decay_gate", tiles, members, constants=constants, sums_columns=sums_columns, resident=resident
    )
    return rows.plan(launch, sums_columns=sums_columns)
