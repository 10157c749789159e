"""The CUDA plan of a norm, forward or backward."""

from ..._core.arrays import Views, ceil_div
from ..._core.dtypes import ITEMSIZE
from ..._core.functions import function_of
from ..._core.plan import Plan, Target
from ..._cuda import fields, summing, tiling
from ..dense_rows import DenseRows, as_row
from .formula import LIKE_X, Norm

_ROW_THREADS = 512


def norm(formula: Norm, views: Views, target: Target) -> Plan:
    rows = DenseRows(views, LIKE_X, target)
    is_backward, sums_columns = "dy" in views, "dweight" in views
    vectors = rows.columns().threads
    fits_a_block = vectors <= _ROW_THREADS * (2 if is_backward else 4)
    band_bytes = rows.width * ITEMSIZE[rows.math]
    if fits_a_block:
        per_thread = ceil_div(vectors, _ROW_THREADS if is_backward else _ROW_THREADS // 2)
        tiles = tiling.reducing_rows(rows.columns(min(per_thread, 4)), tiling.MAX_THREADS)
        if sums_columns:
            tiles = summing.in_interleaved_bands(tiles, rows.rows, band_bytes, target)
        else:
            tiles = rows.prefetching(tiles)
    elif sums_columns:
        tiles = summing.summing_columns(rows.columns(), rows.rows, band_bytes, target)
    else:
        tiles = tiling.independent(rows.columns())

    function, chunk = function_of(formula.function), tiles.columns.chunk
    members = {
        "weight": fields.matrix(as_row(views.get("weight")), chunk),
        "function": fields.functor(function, formula.parameters, rows.math),
        "weight_offset": fields.real(formula.weight_offset, rows.math),
        "row_sums": fields.values(None if fits_a_block else rows.workspace.take((rows.rows, 2), rows.math)),
    }
    launches = []
    if not fits_a_block:
        sweep = tiling.reducing_rows(rows.columns()._replace(threads=_ROW_THREADS))
        launches.append(rows.launch("norm_row_sums", sweep, members, functions=[function], resident=1024))
    partials = rows.workspace.partials_for(views.get("dweight"), tiles.bands(rows.rows), rows.math)
    members |= {
        "eps": fields.real(formula.eps, rows.math),
        "mean_factor": fields.real(formula.mean_factor(rows.width), rows.math),
        "dweight_of_band": fields.matrix(partials, chunk),
    }
    resident = 512 if sums_columns else 1280 if is_backward else 1536
    return rows.plan(*launches, rows.launch("norm", tiles, members, functions=[function], resident=resident))
