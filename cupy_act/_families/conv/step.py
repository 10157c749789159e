"""The launch of kernels/conv_step.cuh: a decoding step."""

from ..._core.arrays import VECTOR_BYTES, View
from ..._core.plan import Launch
from ..._cuda import fields, tiling
from ..._cuda.tiling import Columns, Tiling
from . import tuning
from .operands import Operands, is_along_time


def is_step(call: Operands) -> bool:
    is_small = 1 <= call.tokens <= tuning.STEP_TOKENS and 1 <= call.history_length <= tuning.STEP_HISTORY
    return is_small and not call.is_backward and not call.is_packed


def _is_flat(view: View | None) -> bool:
    """Whether each sequence's history is stored as [D, length] without gaps."""
    return view is not None and is_along_time(view) and view.strides[2] == view.shape[1] * view.itemsize


def step(call: Operands) -> Launch:
    length, itemsize = call.history_length, call.views["x"].itemsize
    # A small step is quickest with many threads, and a wide one with fewer threads and longer accesses.
    is_wide = call.sequences * call.width >= tuning.STEP_WIDE_FROM and length + call.tokens <= tuning.STEP_WIDE_ENTRIES
    channels = call.channels(tuning.STEP_WIDE_CHANNELS if is_wide else tuning.STEP_CHANNELS)
    channels = min(channels, VECTOR_BYTES // itemsize)
    chunk = tiling.common_chunk(call.like_x, channels)
    columns = Columns.spread(call.width, chunk, channels)
    across = min(columns.threads, tuning.STEP_ACROSS)
    down = tiling.rows_down(across, tuning.STEP_WIDE_THREADS if is_wide else tuning.STEP_THREADS)

    constants = {**call.constants, "length": length, "tokens": call.tokens}
    members = call.matrices(("x", "y", "history", "history_out"), chunk)
    for name in ("history", "history_out"):
        constants[f"{name}_is_flat"] = _is_flat(view := call.arrays.get(name))
        if view is not None and _is_flat(view):
            rows = view.reshaped((view.shape[0], call.width * length), view.strides[:2])
            members[name] = fields.matrix(rows, chunk * length)
    return tiling.launch_tiles(
        "conv_step",
        Tiling(columns, across, down, down),
        tiling.even_bands(down),
        (1,),
        types=call.types,
        constants=constants,
        members={**members, **call.filter(chunk), **call.past()},
        functions=[call.function],
        resident=tuning.STEP_RESIDENT,
    )
