"""The launch of kernels/causal_conv1d.cuh, which takes any call and is quickest where the channels are adjacent."""

from ..._core.arrays import ceil_div, round_up
from ..._core.dtypes import ITEMSIZE
from ..._core.plan import Launch
from ..._cuda import fields, summing, tiling
from ..._cuda.tiling import Columns, Tiling
from . import tuning
from .formula import MAX_TAPS
from .operands import HISTORIES, LIKE_X, Operands


def walk(call: Operands, finishes_history: bool) -> Launch:
    channels = call.channels(tuning.CHANNELS)
    chunk = tiling.common_chunk(call.like_x, channels)
    columns = Columns.spread(call.width, chunk, channels)

    in_flight = tuning.BACKWARD_IN_FLIGHT if call.is_backward else tuning.FORWARD_IN_FLIGHT
    if chunk != channels or chunk * call.views["x"].itemsize > tuning.ROOMY_TOKEN_BYTES or "sequence_ids" in call.views:
        in_flight = tuning.CRAMPED_IN_FLIGHT
    length = _piece_length(call, columns)
    tiles = _tiling(call, columns, call.piece_count(length))
    if call.sums_per_channel and call.target.processors and length == tuning.BACKWARD_LENGTH:
        length = _fitted_length(call, tiles, in_flight)
    count = call.piece_count(length)
    bands = ceil_div(count, tiles.height)

    return tiling.launch_tiles(
        "causal_conv1d",
        tiles,
        tiling.even_bands(tiles.height)._replace(count=lambda _: bands),
        (1,),
        types=call.types,
        constants={
            **call.constants,
            "in_flight": in_flight if call.tokens > 1 else 1,
            "finishes_history": finishes_history,
        },
        members={
            **call.matrices(LIKE_X + HISTORIES, chunk),
            **call.filter(chunk),
            "ids": fields.values(call.views.get("sequence_ids")),
            "pieces": call.pieces(length),
            "piece_count": fields.integer(count),
            **call.past(),
            **call.sums(bands, chunk),
        },
        functions=[call.function],
        shared_bytes=tiles.threads * columns.per_thread * call.taps * ITEMSIZE[call.math] * bool(call.sums_per_channel),
        resident=tuning.BACKWARD_RESIDENT if call.is_backward else tuning.FORWARD_RESIDENT,
    )


def _piece_length(call: Operands, columns: Columns) -> int:
    """As long as leaves enough threads to fill the GPU, since each piece loads some of its neighbours' tokens again.

    It is never shorter than the taps: only a sequence's first piece may reach back into its history.
    """
    length = tuning.BACKWARD_LENGTH if call.is_backward else tuning.FORWARD_LENGTH
    steps = call.batch * call.tokens * columns.threads
    while length > MAX_TAPS and steps < length * call.target.busy_blocks * tiling.SMALL_BLOCK_THREADS:
        length //= 2
    return length


def _fitted_length(call: Operands, tiles: Tiling, in_flight: int) -> int:
    """The length at which backward ends soonest. Its blocks are few and slow, so a half-empty last wave shows.

    It tries only longer pieces, which need less workspace: JAX has reserved that without knowing the card.
    """
    per_wave = call.target.processors * tuning.BACKWARD_RESIDENT // tiling.SMALL_BLOCK_THREADS

    def steps(length: int) -> int:
        blocks = ceil_div(call.piece_count(length), tiles.height) * tiles.tiles
        return ceil_div(blocks, per_wave) * (length + tuning.STEPS_TO_START)

    shortest = tuning.BACKWARD_LENGTH
    if call.is_packed:
        return min(shortest, 2 * shortest, key=steps)
    return min(range(round_up(shortest, in_flight), tuning.MOST_FITTED_LENGTH, in_flight), key=steps)


def _tiling(call: Operands, columns: Columns, pieces: int) -> Tiling:
    band_bytes = call.width * call.sums_per_channel * ITEMSIZE[call.math]
    if not band_bytes:
        return tiling.independent(columns, tuning.PLAIN_THREADS)
    across = min(columns.threads, tiling.WARP)
    down = tiling.rows_down(across, tiling.SMALL_BLOCK_THREADS)
    return summing.within_budget(Tiling(columns, across, down, down), pieces, band_bytes, call.target)
