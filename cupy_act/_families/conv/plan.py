"""The CUDA plan of the convolution, forward or backward."""

from ..._core.arrays import View, Views, ceil_div
from ..._core.dtypes import ITEMSIZE, math_dtype
from ..._core.functions import function_of
from ..._core.plan import Launch, Plan, Target
from ..._cuda import fields, groups, tiling
from ..._cuda.fields import C_TYPES, Field
from ..._cuda.tiling import Columns, Tiling
from ..._cuda.workspace import Workspace
from ..dense_rows import as_row
from .formula import MAX_TAPS, Conv

CKNOBS = dict(cf=4, cb=4, batchf=8, batchb=4, lenf=32, lenb=64, resf=768, resb=512, cturns=1, cacross=64, cthreads=256)
_LIKE_X = ("x", "dy", "y", "dx")
_HISTORIES = ("history", "history_out", "dhistory")


def convolution(formula: Conv, views: Views, target: Target) -> Plan:
    (sequences, tokens, width), taps = views["x"].shape, views["weight"].shape[-1]
    math, is_backward = math_dtype(views["x"].dtype), "dy" in views
    arrays = {name: _with_strides(views[name]) for name in _LIKE_X + _HISTORIES if name in views}
    # Weights, windows and sums take several registers for each tap of each channel.
    channels = CKNOBS["cb" if is_backward else "cf"] // (2 if taps > 4 else 1) // (2 if math == "float64" else 1)
    chunk = tiling.common_chunk([arrays[name] for name in _LIKE_X if name in arrays], channels)
    columns = Columns.spread(width, chunk, channels)

    length = CKNOBS["lenb" if is_backward else "lenf"]
    while length > MAX_TAPS and sequences * tokens * columns.threads < length * target.busy_blocks * 128:
        length //= 2  # but only a sequence's first piece may reach back into its history
    workspace = Workspace()
    index = tiling.index_type(
        target, (sequences + 1) * (tokens + 1), width * taps, *(v.shape[0] for v in views.values())
    )
    preparation, pieces, count = _pieces(views, length, workspace, index)
    sums_per_channel = taps * ("dweight" in views) + ("dbias" in views)
    tiles = _tiling(columns, count, width * sums_per_channel * ITEMSIZE[math], target)
    bands = ceil_div(count, tiles.height)

    function, weight = function_of(formula.function), views["weight"]
    is_dense = (taps == 1 or weight.strides[-1] == weight.itemsize) and weight.strides[0] == taps * weight.itemsize
    if is_dense:
        weight = weight.reshaped((1, width * taps), (0, weight.itemsize))
    else:
        weight = weight.reshaped((taps, width), (weight.strides[-1], weight.strides[0]))
    launch = tiling.launch_tiles(
        "causal_conv1d",
        tiles,
        tiling.even_bands(tiles.height)._replace(count=lambda _: bands),
        (1,),
        types={"Math": C_TYPES[math], "Index": index},
        constants={
            "taps": taps,
            "batch": CKNOBS["batchb" if is_backward else "batchf"] if tokens > 1 else 1,
            "weight_is_dense": is_dense,
        },
        members={
            **{name: fields.matrix(arrays.get(name), chunk) for name in _LIKE_X + _HISTORIES},
            "weight": fields.matrix(weight, chunk * taps if is_dense else chunk),
            "bias": fields.matrix(as_row(views.get("bias")), chunk),
            "function": fields.functor(function, formula.parameters, math),
            "pieces": pieces,
            "piece_count": fields.integer(count),
            "history_length": fields.integer(max((views[n].shape[1] for n in _HISTORIES if n in views), default=0)),
            "dweight_of_band": fields.matrix(workspace.partials_for(views.get("dweight"), bands, math), chunk * taps),
            "dbias_of_band": fields.matrix(workspace.partials_for(views.get("dbias"), bands, math), chunk),
        },
        functions=[function],
        shared_bytes=tiles.threads * columns.per_thread * taps * ITEMSIZE[math] if sums_per_channel else 0,
        resident=CKNOBS["resb" if is_backward else "resf"],
    )
    return Plan((*preparation, launch, *workspace.add_up(target)), tokens, workspace.size)


def _with_strides(view: View) -> View:
    """The stride of an axis of one element is arbitrary, and must not spoil the alignment."""
    outer = tuple(stride if size > 1 else 0 for size, stride in zip(view.shape[:2], view.strides, strict=False))
    return view.reshaped(view.shape, (*outer, view.strides[2])).with_columns()


def _pieces(views: Views, length: int, workspace: Workspace, index: str) -> tuple[list[Launch], Field, int]:
    """The launches that must come first, the host's half of kernels/conv_pieces.cuh, and the number of pieces."""
    sequences, tokens, _ = views["x"].shape
    if "cu_seqlens" not in views:
        each = max(ceil_div(tokens, length), 1)
        sizes = fields.integer(length), fields.integer(tokens), fields.divisor(each)
        return [], fields.record("BatchPieces", [], *sizes), sequences * each
    launch, offsets = groups.offsets_of(views["cu_seqlens"], workspace, index, are_offsets=True)
    bands = groups.group_bands(offsets, length)
    return (
        [launch],
        fields.record("PackedPieces", [bands.field], bands.field, fields.integer(tokens)),
        bands.count(tokens),
    )


def _tiling(columns: Columns, pieces: int, band_bytes: int, target: Target) -> Tiling:
    if not band_bytes:
        return tiling.independent(columns)
    across = min(columns.threads, CKNOBS["cacross"])
    down = tiling.rows_down(across, CKNOBS["cthreads"])
    return tiling.within_budget(Tiling(columns, across, down, down * CKNOBS["cturns"]), pieces, band_bytes, target)
