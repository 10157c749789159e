"""The launch of kernels/conv_along_time.cuh, for calls in which some array has time adjacent in memory."""

import math
from collections.abc import Sequence

from ..._core.arrays import VECTOR_BYTES, View, ceil_div, next_power_of_two
from ..._core.dtypes import ITEMSIZE
from ..._core.plan import Launch
from ..._cuda import fields
from ..._cuda.fields import C_TYPES, Field
from ..._cuda.tiling import WARP, resident_in
from . import tuning
from .operands import LIKE_X, Operands, is_along_time

_NO_PATCHES = Field("NoPatches", fields.ABSENT.parts)


def _phase(view: View) -> tuple[int, ...]:
    """By how many elements the first token is misaligned, and what each sequence and each channel adds to that."""
    steps = view.misalignment + view.offset, view.strides[0], view.strides[2]
    return tuple(step % VECTOR_BYTES // view.itemsize for step in steps)


def _common_phase(views: Sequence[View]) -> tuple[int, ...] | None:
    """The phase that all these arrays have, if any. Then runs can start at aligned addresses in all of them."""
    return _phase(views[0]) if len({(view.itemsize, _phase(view)) for view in views}) == 1 else None


def _patches(view: View | None, channels: int, run: int, is_in_phase: bool) -> Field:
    if view is None:
        return _NO_PATCHES
    if not is_along_time(view):
        access = fields.widest_access(view, channels)
    elif is_in_phase:
        access = min(VECTOR_BYTES // view.itemsize, run)
    else:
        access = fields.widest_access(view._replace(strides=(view.strides[0], view.strides[2], view.itemsize)), run)
    members = Field("", (view.name,)), *map(fields.integer, (view.offset, *view.strides))
    return fields.record("Patches", [C_TYPES[view.dtype], is_along_time(view), access], *members)


def along_time(call: Operands) -> Launch:
    if any(view.strides[2] == view.itemsize for view in call.like_x):
        choices = tuning.MIXED_BACKWARD if call.is_backward else tuning.MIXED_FORWARD
    elif call.is_backward and not (call.is_packed or call.tokens % 8):
        choices = tuning.WHOLE_RUNS_BACKWARD
    else:
        choices = tuning.TIME_BACKWARD if call.is_backward else tuning.TIME_FORWARD
    channels, lanes, warps, threads, in_flight, length, resident = choices
    channels = math.gcd(call.channels(channels), call.width)
    halo = next_power_of_two(call.taps - 1)
    run = max(VECTOR_BYTES // call.views["x"].itemsize, tuning.LEAST_RUN, halo)
    if run * call.views["x"].itemsize > VECTOR_BYTES or halo > 4 or "sequence_ids" in call.views:
        in_flight, resident = max(in_flight // 2, 1), min(resident, tuning.CRAMPED_RESIDENT)

    # Short sequences leave the spare threads to more channels.
    runs = next_power_of_two(ceil_div(call.tokens // max(call.sequences if call.is_packed else 1, 1), run))
    lanes = min(lanes, runs)
    warps = min(warps, runs // lanes)
    in_flight = min(in_flight, runs // (lanes * warps))
    across = max(threads // warps, WARP)
    tiles = ceil_div(call.width, across // lanes * channels)
    while length > lanes * warps * run * in_flight and call.piece_count(length) * tiles < call.target.busy_blocks:
        length //= 2
    count, sum_bytes = call.piece_count(length), call.sums_per_channel * ITEMSIZE[call.math]
    most_bands = call.target.partial_sum_bytes // (call.width * sum_bytes) if call.width * sum_bytes else count
    height = max(ceil_div(count, max(most_bands, 1)), 1)
    bands = ceil_div(count, height)

    phase = _common_phase([view for view in call.like_x if is_along_time(view)]) if channels == 1 else None
    is_ragged = call.is_packed or call.tokens % run != 0 or any(phase or ())
    kernel, parts = fields.specialise(
        "conv_along_time",
        types=call.types,
        constants={
            **call.constants,
            "channels": channels,
            "run": run,
            "halo": halo,
            "lanes": lanes,
            "in_flight": in_flight,
            "ragged": is_ragged,
            "stores_dx": "dx" in call.arrays,
        },
        fields={
            "width": fields.integer(call.width),
            "tiles": fields.divisor(tiles),
            "height": fields.integer(height),
            "pieces": call.pieces(length),
            "piece_count": fields.integer(count),
            **call.filter(channels),
            **{name: _patches(call.arrays.get(name), channels, run, phase is not None) for name in LIKE_X},
            "phase": fields.record("Phase", [], *map(fields.integer, phase or (0, 0, 0))),
            "ids": fields.values(call.views.get("sequence_ids")),
            **call.matrices(("history", "dhistory", "dhistory_out"), 1),
            **call.past(),
            **call.sums(bands, channels),
        },
        launch_bounds=(across * warps, max(resident_in(call.types["Math"], resident) // (across * warps), 1)),
        functions=[call.function],
    )
    shared_bytes = across * warps * channels * call.taps * ITEMSIZE[call.math] if sum_bytes and warps > 1 else 0
    return Launch(kernel, parts, lambda _: bands * tiles, (across, warps), shared_bytes)
