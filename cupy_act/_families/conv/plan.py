"""The CUDA plan of the convolution, forward or backward."""

from ..._core.arrays import View, Views, ceil_div, round_up
from ..._core.dtypes import ITEMSIZE, math_dtype
from ..._core.functions import function_of
from ..._core.plan import Launch, Plan, Target
from ..._cuda import fields, groups, summing, tiling
from ..._cuda.fields import C_TYPES, Field
from ..._cuda.tiling import Columns, Tiling
from ..._cuda.workspace import Workspace
from ..dense_rows import as_row
from .formula import MAX_TAPS, Conv

_LIKE_X = ("x", "dy", "y", "dx")
_HISTORIES = ("history", "history_out", "dhistory")
_BACKWARD_LENGTH = 64
_BACKWARD_THREADS = 384  # resident on a multiprocessor
_STEPS_TO_START = 8  # what a piece costs beyond its tokens


def convolution(formula: Conv, views: Views, target: Target) -> Plan:
    (sequences, tokens, width), taps = views["x"].shape, views["weight"].shape[-1]
    math, is_backward = math_dtype(views["x"].dtype), "dy" in views
    arrays = {name: _with_strides(views[name]) for name in _LIKE_X + _HISTORIES if name in views}
    # Weights, windows and sums take several registers for each tap of each channel.
    channels = 4 >> (taps > 4) + (math == "float64")
    chunk = tiling.common_chunk([arrays[name] for name in _LIKE_X if name in arrays], channels)
    columns = Columns.spread(width, chunk, channels)

    # Tokens in flight, as registers allow.
    batch = (6 if is_backward else 8) if chunk == channels and chunk * views["x"].itemsize <= 8 else 4
    length = _piece_length(sequences * tokens * columns.threads, is_backward, target)
    sums_per_channel = taps * ("dweight" in views) + ("dbias" in views)
    tiles = _tiling(columns, _piece_count(views, length), width * sums_per_channel * ITEMSIZE[math], target)
    if sums_per_channel and target.processors and length == _BACKWARD_LENGTH:
        length = _fitted_length(views, tiles, batch, target)
    count = _piece_count(views, length)
    bands = ceil_div(count, tiles.height)

    workspace = Workspace()
    index = tiling.index_type(
        target, (sequences + 1) * (tokens + 1), width * taps, *(v.shape[0] for v in views.values())
    )
    preparation, pieces = _pieces(views, length, workspace, index)
    function, (weight, is_dense) = function_of(formula.function), _weight_rows(views["weight"])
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
        resident=_BACKWARD_THREADS if is_backward else 768,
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
    length = _BACKWARD_LENGTH if is_backward else 32
    while length > MAX_TAPS and steps < length * target.busy_blocks * tiling.SMALL_BLOCK_THREADS:
        length //= 2
    return length


def _fitted_length(views: Views, tiles: Tiling, batch: int, target: Target) -> int:
    """Backward's blocks are few and slow, so their last wave should be full. Longer pieces need less workspace."""
    per_wave = target.processors * _BACKWARD_THREADS // tiling.SMALL_BLOCK_THREADS

    def steps(length: int) -> int:
        blocks = ceil_div(_piece_count(views, length), tiles.height) * tiles.tiles
        return ceil_div(blocks, per_wave) * (length + _STEPS_TO_START)

    if "cu_seqlens" in views:
        return min(_BACKWARD_LENGTH, 2 * _BACKWARD_LENGTH, key=steps)
    return min(range(round_up(_BACKWARD_LENGTH, batch), 6 * _BACKWARD_LENGTH, batch), key=steps)


def _piece_count(views: Views, length: int) -> int:
    sequences, tokens, _ = views["x"].shape
    if "cu_seqlens" in views:
        return groups.band_count(tokens, views["cu_seqlens"].shape[0] - 1, length)
    return sequences * max(ceil_div(tokens, length), 1)


def _pieces(views: Views, length: int, workspace: Workspace, index: str) -> tuple[list[Launch], Field]:
    """The launches that must come first, and the host's half of kernels/conv_pieces.cuh."""
    tokens = views["x"].shape[1]
    if "cu_seqlens" not in views:
        sizes = fields.integer(length), fields.integer(tokens), fields.divisor(ceil_div(tokens, length))
        return [], fields.record("BatchPieces", [], *sizes)
    launch, offsets = groups.offsets_of(views["cu_seqlens"], workspace, index, are_offsets=True)
    bands = groups.group_bands(offsets, length).field
    return [launch], fields.record("PackedPieces", [bands], bands, fields.integer(tokens))


def _tiling(columns: Columns, pieces: int, band_bytes: int, target: Target) -> Tiling:
    if not band_bytes:
        return tiling.independent(columns, 2 * tiling.WARP)
    across = min(columns.threads, tiling.WARP)
    down = tiling.rows_down(across, tiling.SMALL_BLOCK_THREADS)
    return summing.within_budget(Tiling(columns, across, down, down), pieces, band_bytes, target)
