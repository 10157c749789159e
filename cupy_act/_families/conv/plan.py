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

_LIKE_X = ("x", "dy", "y", "dx")
_HISTORIES = ("history", "history_out", "dhistory")


def convolution(formula: Conv, views: Views, target: Target) -> Plan:
    (sequences, tokens, width), taps = views["x"].shape, views["weight"].shape[-1]
    math, is_backward = math_dtype(views["x"].dtype), "dy" in views
    arrays = {name: _with_strides(views[name]) for name in _LIKE_X + _HISTORIES if name in views}
    # Weights, windows and sums take several registers for each tap of each channel.
    channels = 4 >> (taps > 4) + (math == "float64")
    chunk = tiling.common_chunk([arrays[name] for name in _LIKE_X if name in arrays], channels)
    columns = Columns.spread(width, chunk, channels)

    length = _piece_length(sequences * tokens * columns.threads, is_backward, target)
    workspace = Workspace()
    index = tiling.index_type(
        target, (sequences + 1) * (tokens + 1), width * taps, *(v.shape[0] for v in views.values())
    )
    preparation, pieces, count = _pieces(views, length, workspace, index)
    sums_per_channel = taps * ("dweight" in views) + ("dbias" in views)
    tiles = _tiling(columns, count, width * sums_per_channel * ITEMSIZE[math], target)
    bands = ceil_div(count, tiles.height)

    function, (weight, is_dense) = function_of(formula.function), _weight_rows(views["weight"])
    batch = 8 if chunk == channels and chunk * views["x"].itemsize <= 8 else 4  # tokens in flight, as registers allow
    launch = tiling.launch_tiles(
        "causal_conv1d",
        tiles,
        tiling.even_bands(tiles.height)._replace(count=lambda _: bands),
        (1,),
        types={"Math": C_TYPES[math], "Index": index},
        constants={"taps": taps, "batch": batch if tokens > 1 else 1, "weight_is_dense": is_dense},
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
        resident=384 if is_backward else 768,
    )
    return Plan((*preparation, launch, *workspace.add_up(target)), tokens, workspace.size)


def _with_strides(view: View) -> View:
    """The stride of an axis of one element is arbitrary, and must not spoil the alignment."""
    outer = tuple(stride if size > 1 else 0 for size, stride in zip(view.shape[:2], view.strides, strict=False))
    return view.reshaped(view.shape, (*outer, view.strides[2])).with_columns()


def _weight_rows(weight: View) -> tuple[View, bool]:
    """One long row if the weights are dense, which then load as vectors; else a row for each tap."""
    width, taps, size = weight.shape[0], weight.shape[-1], weight.itemsize
    if (taps == 1 or weight.strides[-1] == size) and weight.strides[0] == taps * size:
        return weight.reshaped((1, width * taps), (0, size)), True
    return weight.reshaped((taps, width), (weight.strides[-1], weight.strides[0])), False


def _piece_length(steps: int, is_backward: bool, target: Target) -> int:
    """Long, since each piece reads its neighbours' edges again, while the threads' `steps` fill the GPU.

    Never below the taps: only a sequence's first piece may reach back into its history.
    """
    length = 64 if is_backward else 32
    while length > MAX_TAPS and steps < length * target.busy_blocks * tiling.SMALL_BLOCK_THREADS:
        length //= 2
    return length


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
        return tiling.independent(columns, 2 * tiling.WARP)
    across = min(columns.threads, tiling.WARP)
    down = tiling.rows_down(across, tiling.SMALL_BLOCK_THREADS)
    return tiling.within_budget(Tiling(columns, across, down, down), pieces, band_bytes, target)
