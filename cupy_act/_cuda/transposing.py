"""Planning by the order of axes in memory, and the host's half of common/transposed.cuh."""

from collections.abc import Mapping, Sequence

from .._core.arrays import Shape, View, ceil_div, memory_order, next_power_of_two, round_up
from .._core.plan import USUAL_SHARED_BYTES
from . import fields
from .fields import C_TYPES, Field
from .tiling import BLOCK_THREADS, ROW_SUM_BYTES, WARP, Columns, Tiling, merge_outer_axes

WINDOW_ROWS = 64  # so a window of 16-bit values has 128 adjacent bytes along each axis
WINDOW_COLUMNS = 64
STACKED_WINDOWS = 8  # consecutive blocks take this many windows below one another
_WINDOW_BYTES = USUAL_SHARED_BYTES - ROW_SUM_BYTES  # for the windows of all arrays together
_MOST_VALUES, _MOST_TURNS = 32, 8  # that one thread takes of a window


def adjacent_axis(view: View) -> int | None:
    """The outer axis along which the elements are adjacent, if they are not along the columns."""
    if abs(view.strides[-1]) == view.itemsize:
        return None
    axes = (axis for axis, stride in enumerate(view.strides[:-1]) if abs(stride) == view.itemsize)
    return max((axis for axis in axes if view.shape[axis] > 1), default=None)


def permuted(views: Mapping[str, View], order: Sequence[int]) -> dict[str, View]:
    """The views, with their first axes in that order."""

    def moved(sizes: Shape) -> Shape:
        return tuple(sizes[axis] for axis in order) + sizes[len(order) :]

    return {name: view.reshaped(moved(view.shape), moved(view.strides)) for name, view in views.items()}


def sorted_elements(views: Mapping[str, View], lead: str) -> dict[str, View]:
    """For an elementwise call: all axes in `lead`'s memory order, so that its adjacent axis becomes the columns."""
    views = permuted(views, memory_order(views[lead].shape, views[lead].strides))
    if any(adjacent_axis(view.with_columns()) is not None for view in views.values()):
        _, views = merge_outer_axes(views[lead].shape, views)  # the longest rows fill the windows best
    return {name: view.with_columns() for name, view in views.items()}


def sorted_rows(views: Mapping[str, View], lead: str, wide: Sequence[str]) -> tuple[Shape, dict[str, View]]:
    """The outer axes, sorted into `lead`'s memory order and merged, and the views with those axes.

    If an array in `wide` is transposed, its adjacent axis comes last, so that a window's rows are adjacent in it.
    """
    views = permuted(views, memory_order(views[lead].shape[:-1], views[lead].strides[:-1]))
    outer, views = merge_outer_axes(views[lead].shape[:-1], views)
    last = next((axis for name in wide if (axis := adjacent_axis(views[name])) is not None), len(outer) - 1)
    views = permuted(views, sorted(range(len(outer)), key=lambda axis: axis == last))
    return merge_outer_axes(views[lead].shape[:-1], views)


def window_columns(width: int, chunk: int) -> Columns:
    """Each thread takes one chunk of a row, or two where chunks are single elements."""
    if chunk == 1 and width > WARP:
        return Columns(width, 1, 2, WARP, ceil_div(width, 2 * WARP) * WARP)
    return Columns.spread(width, chunk, 0)


def windowed(columns: Columns, views: Sequence[View], least_across: int, *, is_alone: bool) -> Tiling:
    """Tiles in which each band is one window of `views`. Where few rows are adjacent, the window is wider instead.

    An input that `is_alone` gets twice the area, so that as many bytes are in flight as with two inputs.
    """
    height = min(WINDOW_ROWS, next_power_of_two(views[0].shape[-2]))
    area = WINDOW_ROWS * WINDOW_COLUMNS * (1 + is_alone)
    across = max(area // height // columns.per_thread, columns.strip, least_across)
    across = min(next_power_of_two(min(across, columns.threads)), BLOCK_THREADS)
    down = BLOCK_THREADS // across
    height = max(height, area // next_power_of_two(across * columns.per_thread), down)
    height = min(height, down * min(max(_MOST_VALUES // next_power_of_two(columns.per_thread), 1), _MOST_TURNS))
    tiles = Tiling(columns, across, down, height, min(across, WARP), window=height)
    while tiles.window > down and sum(_bytes(view, tiles) for view in views) > _WINDOW_BYTES:
        tiles = tiles._replace(height=tiles.window // 2, window=tiles.window // 2)
    return tiles


def stacked(tiles: Tiling, rows: int) -> Tiling:
    """Has consecutive blocks take windows below one another.

    One window reads few adjacent bytes of a transposed array, and memory is faster if the next ones are read with them.
    """
    bands, stack = tiles.bands(rows), STACKED_WINDOWS if tiles.tiles > 1 else 1
    while round_up(bands, stack) * 8 > bands * 9:  # filling up the last stack may add an eighth at most
        stack //= 2
    return tiles._replace(stack=stack)


def _skew(view: View, tiles: Tiling) -> int:
    """The spare bytes after each chunk in shared memory, which spread a row's threads over the banks."""
    return min(16 if tiles.across <= 8 else 8, tiles.window * view.itemsize)


def _bytes(view: View, tiles: Tiling) -> int:
    of_chunk = tiles.columns.chunk * tiles.window * view.itemsize + _skew(view, tiles)
    return round_up(tiles.across * tiles.columns.chunks * of_chunk, 16)


class Windows:
    """The places of one launch's transposed arrays in shared memory. One that finds no room is accessed in place."""

    def __init__(self, views: Sequence[View], tiles: Tiling, band_starts: int) -> None:
        """An access must not cross a band's first row, so its length must divide `band_starts`, unless that is 0."""
        self._tiles, self._band_starts, self._places, used = tiles, band_starts, {}, 0
        for view in views if tiles.window else ():
            if used + _bytes(view, tiles) <= _WINDOW_BYTES:
                self._places[view], used = used, used + _bytes(view, tiles)
        self.shared_bytes = used and ROW_SUM_BYTES + used

    def __contains__(self, view: View) -> bool:
        return view in self._places

    def access(self, view: View) -> int:
        """How many rows of a column one instruction moves."""
        *others, down, along = view.strides
        lengths = view.shape[-2] | self._band_starts | _skew(view, self._tiles) // view.itemsize  # it must divide each
        return fields.widest_access(view._replace(strides=(*others, along, down)), lengths & -lengths)

    def matrix(self, view: View | None) -> Field:
        """Like `fields.matrix`, but an array that has a window becomes a Transposed."""
        tiles, columns = self._tiles, self._tiles.columns
        values = fields.matrix(view, columns.chunk)
        if view is None or view not in self._places:
            return values
        window = tiles.window, tiles.across * columns.per_thread, columns.chunk, _skew(view, tiles), self._places[view]
        arguments = C_TYPES[view.dtype], values, self.access(view), *window, tiles.threads
        return fields.record("Transposed", arguments, values)
