"""The launch of kernels/conv_history.cuh, which moves a long history."""

from ..._core.arrays import VECTOR_BYTES, Views, ceil_div, next_power_of_two
from ..._core.plan import Launch, Target
from ..._cuda import fields, tiling
from . import tuning
from .formula import Conv
from .operands import Operands, is_along_time


def move_history(call: Operands, may_be_in_place: bool) -> Launch:
    *sources, result = ("dhistory_out", "dhistory") if call.is_backward else ("x", "history", "history_out")
    views = [call.arrays[name] for name in (*sources, result) if name in call.arrays]
    length, itemsize, threads = call.history_length, views[-1].itemsize, tuning.HISTORY_THREADS
    if along_time := is_along_time(views[-1]):
        chunk, depth = 1, min(next_power_of_two(length), threads)
        columns = threads // depth
    else:
        chunk = tiling.common_chunk(views, VECTOR_BYTES // itemsize)
        row_bytes = tuning.HISTORY_IN_PLACE_BYTES if may_be_in_place else tuning.HISTORY_BYTES
        wanted = max(row_bytes // (chunk * itemsize), threads // next_power_of_two(length))
        columns = min(wanted, threads, next_power_of_two(ceil_div(call.width, chunk)))
        depth = threads // columns
    in_flight = tuning.HISTORY_IN_FLIGHT * (2 if chunk * itemsize <= 4 else 1)
    height = max(length, 1) if may_be_in_place else in_flight * depth
    tiles, bands = ceil_div(call.width, columns * chunk), ceil_div(length, height)

    kernel, parts = fields.specialise(
        "conv_history",
        types=call.types,
        constants={
            "taps": call.taps,
            "chunk": chunk,
            "ragged": call.width % chunk != 0,
            "along_time": along_time,
            "in_flight": in_flight,
            "may_be_in_place": may_be_in_place,
        },
        fields={
            "width": fields.integer(call.width),
            "tiles": fields.divisor(tiles),
            "bands_per_sequence": fields.divisor(bands),
            "height": fields.integer(height),
            "pieces": call.pieces(1),
            **dict.fromkeys(("x", "history", "history_out", "dhistory_out", "dhistory"), fields.ABSENT),
            **call.matrices((*sources, result), chunk),
            **call.past(),
        },
        launch_bounds=(threads, tuning.HISTORY_BLOCKS),
    )
    blocks = call.sequences * bands * tiles
    return Launch(kernel, parts, lambda _: blocks, (depth, columns) if along_time else (columns, depth))


def pool_copy(formula: Conv, views: Views, target: Target) -> Launch:
    """The launch that copies the old pool into a new one, as the new history of sequences that have no tokens."""
    pool, _, width = views["history"].shape
    nothing = views["history"].reshaped((pool, 0, width), views["history"].strides)
    copied = {name: views[name] for name in ("weight", "history", "history_out")}
    return move_history(Operands(formula, {"x": nothing, **copied}, target), may_be_in_place=False)
