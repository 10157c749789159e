"""Dense, short rows of an odd width, which move through shared memory: the host's half of common/short_rows.cuh."""

import struct
from collections.abc import Sequence

from .._core.arrays import VECTOR_BYTES, View, ceil_div, next_power_of_two, round_up
from . import fields
from .fields import C_TYPES, Field
from .tiling import BLOCK_THREADS, ROW_SUM_BYTES, Columns, Tiling

MOST_COLUMNS = 40  # longer rows coalesce well enough as they are
TURNS = 2  # a thread's rows in each window
SUMMING_TURNS = 1  # the same, for a thread that also holds the sums of its columns


def are_short(columns: Columns, views: Sequence[View]) -> bool:
    """Whether these arrays' rows are best moved a window at a time."""
    is_short = columns.chunk == 1 and 0 < columns.width <= MOST_COLUMNS
    return is_short and all(
        view.itemsize == 2 and view.strides == (2 * view.shape[-1], 2) and not (view.misalignment or view.offset)
        for view in views
    )


def windowed(columns: Columns, sums_down: bool) -> Tiling:
    """Each band is one window, of a multiple of 8 rows, so that it starts on a vector."""
    across = next_power_of_two(columns.threads)
    down = BLOCK_THREADS // across
    height = down * (SUMMING_TURNS if sums_down else TURNS)
    return Tiling(columns, across, down, height, across, window=height)


class Windows:
    """The places of one launch's arrays in shared memory."""

    def __init__(self, views: Sequence[View], tiles: Tiling) -> None:
        self._tiles, self._places, used = tiles, {}, 0
        past_the_end = tiles.across * tiles.columns.per_thread  # a thread reads all its columns, even in the last row
        for view in views:
            self._places[view.name] = used
            used += round_up(tiles.window * view.strides[0] + past_the_end * view.itemsize, VECTOR_BYTES)
        self.shared_bytes = ROW_SUM_BYTES + used

    def __contains__(self, view: View) -> bool:
        return view.name in self._places

    def matrix(self, view: View | None) -> Field:
        """Like `fields.matrix`, but an array that has a window becomes a ShortRows."""
        tiles = self._tiles
        if view is None or view not in self:
            return fields.matrix(view, tiles.columns.chunk)
        moves = 0 if view.offset else ceil_div(tiles.window * view.strides[0], tiles.threads * VECTOR_BYTES)
        sure = tiles.columns.width // tiles.across if tiles.columns.strip == tiles.across else 0
        arguments = C_TYPES[view.dtype], tiles.window, moves, sure, self._places[view.name], tiles.threads
        return fields.record(
            "ShortRows", arguments, Field("", (view.name, struct.pack("ii", view.strides[0], view.offset)))
        )
