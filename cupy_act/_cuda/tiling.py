"""Rules that cut rows and columns into blocks: the host's half of common/tile.cuh."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from .._core.arrays import VECTOR_BYTES, Shape, View, ceil_div, next_power_of_two, round_up
from .._core.functions import Function
from .._core.plan import USUAL_SHARED_BYTES, Launch, Target
from . import fields
from .fields import Field

WARP = 32
MAX_THREADS = 1024
BLOCK_THREADS = 256
SMALL_BLOCK_THREADS = 128  # where a block waits at a barrier, or lives long
ROW_SUM_BYTES = 256  # of shared memory, which reductions along a row may use at any time
REGISTERS = 1 << 16  # of a multiprocessor

_MaybeView = TypeVar("_MaybeView", View, View | None)


def merge_outer_axes(shape: Shape, views: Mapping[str, View]) -> tuple[Shape, dict[str, View]]:
    """Merge the outer axes that every view steps through evenly. All views begin with the axes of `shape`."""
    axes: list[int] = []
    sizes: list[int] = []
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        if axes and all(v.strides[axes[-1]] == v.strides[axis] * size for v in views.values()):
            axes[-1], sizes[-1] = axis, sizes[-1] * size
        else:
            axes.append(axis)
            sizes.append(size)
    merged, rank = tuple(sizes) or (1,), len(shape)
    return merged, {
        name: v.reshaped(merged + v.shape[rank:], (tuple(v.strides[a] for a in axes) or (0,)) + v.strides[rank:])
        for name, v in views.items()
    }


def as_rows(view: _MaybeView) -> _MaybeView:
    """A bias, weight or parameter as [rows, columns]. One with fewer axes is a single row, with a stride of 0."""
    if view is None:
        return None
    view = view.with_columns()
    return view if len(view.shape) == 2 else view.reshaped((1, *view.shape), (0, *view.strides))


def rough_rows(shape: Shape) -> int:
    """The row count that choices are made on: up to twice the true one, and the same for a plan that stretches."""
    return ((1 << shape[0].bit_length()) - 1) * math.prod(shape[1:]) if shape else 1


def common_chunk(views: Iterable[View], most: int) -> int:
    """The longest run of columns that each of these can move in one instruction. Strided ones do not count."""
    return min((fields.widest_access(v, most) for v in views if v.strides[-1] == v.itemsize), default=most)


class Columns(NamedTuple):
    """How the threads of a row share its columns."""

    width: int
    chunk: int
    chunks: int
    strip: int
    threads: int

    @classmethod
    def spread(cls, width: int, chunk: int, per_thread: int) -> "Columns":
        in_row = max(ceil_div(width, chunk), 1)
        chunks = max(per_thread // chunk, 1)
        if chunks == 1:
            return cls(width, chunk, 1, 1, in_row)
        if chunks == 8 and in_row <= WARP * 9:
            chunks = 9  # one more spares a second warp that would be nearly idle
        strip = min(WARP, next_power_of_two(ceil_div(in_row, min(chunks, 5))))  # longer strips coalesce better
        strips = ceil_div(in_row, strip * chunks)
        return cls(width, chunk, ceil_div(in_row, strips * strip), strip, strips * strip)

    @property
    def per_thread(self) -> int:
        return self.chunk * self.chunks

    @property
    def is_scattered(self) -> bool:
        """Whether a thread's columns take many small accesses, and so a register each."""
        return self.chunks > 4


class Tiling(NamedTuple):
    columns: Columns
    across: int  # threads along a row
    down: int
    height: int  # rows of a band
    row_lanes: int = 1  # the lanes of a warp that share a row, where rows are reduced
    interleaved: int = 0  # bands that take turns down one span of rows, or 0 if each has a span to itself
    ahead: int = 0  # with each row, a thread has the L2 cache fetch the one this far on; or 0
    window: int = 0  # the rows that a block takes through shared memory at a time, or 0
    stack: int = 1  # consecutive blocks take one tile of this many plain bands

    @property
    def tiles(self) -> int:
        return ceil_div(self.columns.threads, self.across)

    @property
    def threads(self) -> int:
        return self.across * self.down

    def bands(self, rows: int) -> int:
        together = max(self.interleaved, self.stack)
        return ceil_div(rows, self.height * together) * together

    def launch_bounds(self, resident: int) -> tuple[int, int]:
        """Asks the compiler to fit about `resident` threads on a multiprocessor."""
        threads = round_up(self.threads, SMALL_BLOCK_THREADS)
        return threads, max((resident + threads // 2) // threads, 1)

    def constants(self) -> dict[str, bool | int]:
        columns = self.columns
        return {
            "chunk": columns.chunk,
            "chunks": columns.chunks,
            "strip": columns.strip,
            "ragged": columns.width % columns.chunk != 0,
            "loops": self.height > self.down,
            "interleaves": self.interleaved > 0,
            "stack": self.stack,
            "unrolls_rows": False,
            "row_lanes": self.row_lanes,
            "row_spans_warps": self.row_lanes == WARP < self.across,
        }


class Bands(NamedTuple):
    """The host's half of common/bands.cuh."""

    field: Field
    count: Callable[[int], int]  # from the number of rows
    segments: int = 1  # experts whose bands are summed apart
    uneven_terms: Field | None = None
    shared_bytes: int = 0


def even_bands(height: int, live_rows: Field = fields.ABSENT) -> Bands:
    base = () if live_rows is fields.ABSENT else (live_rows,)
    field = fields.record("EvenBands", [live_rows], *base, fields.integer(height))
    return Bands(field, lambda rows: (rows + height - 1) // height)


def plain_bands(tiles: Tiling) -> Bands:
    """For rows that are all live, and all of one expert."""
    if tiles.stack > 1:
        return even_bands(tiles.height)._replace(count=tiles.bands)
    if not tiles.interleaved:
        return even_bands(tiles.height)
    members = fields.integer(tiles.height), fields.divisor(tiles.interleaved)
    return Bands(fields.record("InterleavedBands", [], *members), tiles.bands)


def resident_in(math_type: str | None, resident: int) -> int:
    """Threads that compute in double need twice the registers, so half as many are resident."""
    return resident // 2 if math_type == "double" else resident


def launch_tiles(
    name: str,
    tiles: Tiling,
    bands: Bands,
    outer: Shape,
    *,
    types: Mapping[str, str],
    members: Mapping[str, Field],
    constants: Mapping[str, bool | int | str] | None = None,
    functions: Sequence[Function] = (),
    shared_bytes: int = 0,
    resident: int = 1024,
) -> Launch:
    """A kernel that is built on Tile, with a block for each tile of each band."""
    kernel, parts = fields.specialise(
        name,
        types=types,
        constants={**tiles.constants(), **(constants or {})},
        fields={
            "rows": fields.ROW_COUNT,
            "width": fields.integer(tiles.columns.width),
            "tiles": fields.divisor(tiles.tiles),
            "bands": bands.field,
            "outer": fields.outer(outer),
            **members,
            "ahead": fields.integer(tiles.ahead) if tiles.ahead else fields.ABSENT,
        },
        launch_bounds=tiles.launch_bounds(resident_in(types.get("Math"), resident)),
        functions=functions,
    )
    count, across = bands.count, tiles.tiles
    shared_bytes = max(shared_bytes, bands.shared_bytes)
    kernel = kernel._replace(large_shared_memory=shared_bytes > USUAL_SHARED_BYTES)
    return Launch(kernel, parts, lambda rows: count(rows) * across, (tiles.across, tiles.down), shared_bytes)


def index_type(target: Target, *sizes: int) -> str:
    return "i32" if max(sizes) < target.narrow_index_limit else "i64"


def _even_share(threads: int, most: int, multiple: int) -> int:
    return round_up(ceil_div(threads, ceil_div(threads, most)), multiple)


def rows_down(across: int, block_threads: int) -> int:
    return 1 << max(block_threads // across, 1).bit_length() - 1


def independent(columns: Columns, block_threads: int = BLOCK_THREADS) -> Tiling:
    """For threads that share nothing. Each takes one row, and the hardware balances the many small blocks."""
    across = columns.threads
    if across > block_threads:
        across = _even_share(across, block_threads, max(columns.strip, 8))
    down = rows_down(across, block_threads)
    return Tiling(columns, across, down, down)


def reducing_rows(columns: Columns, most_across: int = MAX_THREADS // 2) -> Tiling:
    """For a reduction along each row: rows fill whole warps, or share one evenly."""
    threads = columns.threads
    if threads <= WARP:
        across = next_power_of_two(threads)
    else:
        across = _even_share(threads, most_across if threads <= most_across else BLOCK_THREADS, WARP)
    down = rows_down(across, SMALL_BLOCK_THREADS)
    return Tiling(columns, across, down, down, min(across, WARP))


def narrow(columns: Columns, lanes: int, rows: int, target: Target) -> Tiling:
    """Tiles of `lanes` threads across; wider if the partial sum that each may leave for every row would not fit."""
    across = min(lanes, next_power_of_two(columns.threads))
    while across > max(8, columns.strip) and round_up(columns.threads, across) * 7 > columns.threads * 8:
        across //= 2
    while across < BLOCK_THREADS and 4 * rows * (ceil_div(columns.threads, across) - 1) > target.partial_sum_bytes:
        across *= 2
    down = BLOCK_THREADS // across
    return Tiling(columns, across, down, down, min(across, WARP))


def has_short_loads(tiles: Tiling, reads: Sequence[View]) -> bool:
    return tiles.columns.chunk * max(view.itemsize for view in reads) < VECTOR_BYTES


def prefetching(tiles: Tiling, rows: int, reads: Sequence[View], distance: int) -> Tiling:
    """For threads that keep too few bytes in flight. One with a single row prefetches `distance` bytes on."""
    width = tiles.columns.width
    if not distance or width < 2 * WARP or any(view.strides[-1] != view.itemsize for view in reads):
        return tiles
    if tiles.height > tiles.down:
        return tiles._replace(ahead=tiles.down)
    ahead = distance // (width * sum(view.itemsize for view in reads))
    return tiles._replace(ahead=ahead) if rows > 8 * ahead else tiles


def with_turns(tiles: Tiling, turns: int, rows: int, target: Target) -> Tiling:
    """Gives each thread up to `turns` rows, a power of two, as long as that leaves many blocks."""
    while turns > 1 and rows * tiles.tiles < 4 * turns * tiles.down * target.busy_blocks:
        turns //= 2
    return tiles._replace(height=tiles.down * turns)


def resident_bands(tiles: Tiling, blocks: int, rows: int) -> Tiling:
    """Bands that take turns down all rows, in a grid of nearly whole waves of `blocks` blocks."""
    waves = next((n for n in range(1, 8) if n * blocks % tiles.tiles * 10 <= n * blocks), 8)
    together = max(min(waves * blocks // tiles.tiles, ceil_div(rows, tiles.down)), 1)
    return tiles._replace(height=2 * tiles.down, interleaved=together, ahead=0)  # any height that makes threads loop
