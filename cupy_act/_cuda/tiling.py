"""Rules that cut rows and columns into blocks: the host's half of common/tile.cuh.

The words are those of docs/architecture.md. `resident` is always a number of threads that should fit on one
multiprocessor together. It becomes the kernel's launch bounds, and so limits each thread's registers.
"""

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
SMALL_BLOCK_THREADS = 128  # for blocks that wait at barriers or take many rows
ROW_SUM_BYTES = 256  # at the start of shared memory, which a reduction along a row may overwrite at any time
REGISTERS = 1 << 16  # of a multiprocessor
RESIDENT = 1024  # unless a plan has a better number. It leaves a thread 64 registers
LEAST_PREFETCH_WIDTH = 2 * WARP  # narrower rows are not prefetched

_STRIP_CHUNKS = 5  # a strip is made wide enough that its threads need no more chunks than this, up to a warp
_LEAST_ACROSS = 8  # threads along a row, in a tile that is cut from a wider one
_LEAST_PREFETCH_DISTANCES = 8  # an array is prefetched only if it is longer than this many times the distance
_LOOPING_BLOCKS = 4  # threads take several rows only while the grid has this many times `Target.busy_blocks`
_MOST_WAVES = 8  # that `resident_bands` tries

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
    """The number of rows, with the first axis rounded up to just below a power of two.

    A plan that decides by this, and not by the true number, can be stretched to any size that rounds the same way.
    """
    return ((1 << shape[0].bit_length()) - 1) * math.prod(shape[1:]) if shape else 1


def common_chunk(views: Iterable[View], most: int) -> int:
    """The longest chunk, up to `most`, that each array can move in one instruction. Strided ones do not count."""
    return min((fields.widest_access(v, most) for v in views if v.strides[-1] == v.itemsize), default=most)


class Columns(NamedTuple):
    """How the threads of a row share its columns."""

    width: int
    chunk: int  # adjacent columns that a thread moves at once
    chunks: int  # of one thread
    strip: int  # adjacent threads whose chunks alternate
    threads: int  # along the whole row

    @classmethod
    def spread(cls, width: int, chunk: int, per_thread: int) -> "Columns":
        """About `per_thread` columns for each thread, and at least one chunk."""
        in_row = max(ceil_div(width, chunk), 1)
        chunks = max(per_thread // chunk, 1)
        if chunks == 1:
            return cls(width, chunk, 1, 1, in_row)
        if chunks == 8 and in_row <= WARP * 9:
            chunks = 9  # one more spares a second warp that would be nearly idle
        strip = min(WARP, next_power_of_two(ceil_div(in_row, min(chunks, _STRIP_CHUNKS))))
        strips = ceil_div(in_row, strip * chunks)
        return cls(width, chunk, ceil_div(in_row, strips * strip), strip, strips * strip)

    @property
    def per_thread(self) -> int:
        return self.chunk * self.chunks

    @property
    def is_scattered(self) -> bool:
        """Whether a thread moves its columns in many small accesses, each of which takes a whole register."""
        return self.chunks > 4


class Tiling(NamedTuple):
    """The shape of a launch's blocks, and of the tile and the band that each takes."""

    columns: Columns
    across: int  # a block's threads along a row
    down: int  # its rows of threads, and so the rows that it takes in one turn
    height: int  # rows of a band
    row_lanes: int = 1  # the threads of a warp that share a row, where rows are reduced
    interleaved: int = 0  # how many bands share a span of rows and take turns down it, or 0 if they share none
    ahead: int = 0  # how many rows further down a thread prefetches into the L2 cache, or 0
    window: int = 0  # the rows that a block takes through shared memory at a time, or 0
    stack: int = 1  # consecutive blocks go down this many bands in one tile, before the next tile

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
        """Threads per block, and the blocks per multiprocessor that make about `resident` threads."""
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
    count: Callable[[int], int]  # the number of bands, from the number of rows
    segments: int = 1  # experts whose bands are summed apart
    uneven_terms: Field | None = None  # tells sum_partials which bands are whose, if experts differ in size
    shared_bytes: int = 0


def even_bands(height: int, live_rows: Field = fields.ABSENT) -> Bands:
    base = () if live_rows is fields.ABSENT else (live_rows,)
    field = fields.record("EvenBands", [live_rows], *base, fields.integer(height))
    return Bands(field, lambda rows: (rows + height - 1) // height)


def plain_bands(tiles: Tiling) -> Bands:
    """Bands that ignore experts and counts."""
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
    resident: int = RESIDENT,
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
    """The width of each tile, if `threads` are cut into equal tiles of at most `most`."""
    return round_up(ceil_div(threads, ceil_div(threads, most)), multiple)


def rows_down(across: int, block_threads: int) -> int:
    """How many rows of `across` threads fit in `block_threads`: a power of two, and at least 1."""
    return 1 << max(block_threads // across, 1).bit_length() - 1


def independent(columns: Columns, block_threads: int = BLOCK_THREADS) -> Tiling:
    """For threads that share nothing. Each takes one row, and the hardware balances the many small blocks."""
    across = columns.threads
    if across > block_threads:
        across = _even_share(across, block_threads, max(columns.strip, _LEAST_ACROSS))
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
    """Tiles of at most `lanes` threads across, in blocks that are many rows deep.

    Each tile may leave a partial sum for each row, so the tiles are made wider if those would not fit the workspace.
    """
    across = min(lanes, next_power_of_two(columns.threads))
    while across > max(_LEAST_ACROSS, columns.strip) and round_up(columns.threads, across) * 7 > columns.threads * 8:
        across //= 2  # more than an eighth of the threads would be past the row's end
    while across < BLOCK_THREADS and 4 * rows * (ceil_div(columns.threads, across) - 1) > target.partial_sum_bytes:
        across *= 2
    down = BLOCK_THREADS // across
    return Tiling(columns, across, down, down, min(across, WARP))


def has_short_loads(tiles: Tiling, reads: Sequence[View]) -> bool:
    return tiles.columns.chunk * max(view.itemsize for view in reads) < VECTOR_BYTES


def prefetching(tiles: Tiling, rows: int, reads: Sequence[View], distance: int) -> Tiling:
    """Adds a prefetch, for threads whose own loads keep too few bytes in flight.

    A thread that loops prefetches its next row. One with a single row prefetches `distance` bytes of input further on.
    """
    width = tiles.columns.width
    if not distance or width < LEAST_PREFETCH_WIDTH or any(view.strides[-1] != view.itemsize for view in reads):
        return tiles
    if tiles.height > tiles.down:
        return tiles._replace(ahead=tiles.down)
    ahead = distance // (width * sum(view.itemsize for view in reads))
    return tiles._replace(ahead=ahead) if rows > _LEAST_PREFETCH_DISTANCES * ahead else tiles


def with_turns(tiles: Tiling, turns: int, rows: int, target: Target) -> Tiling:
    """Gives each thread up to `turns` rows, a power of two, as long as that leaves many blocks."""
    while turns > 1 and rows * tiles.tiles < _LOOPING_BLOCKS * turns * tiles.down * target.busy_blocks:
        turns //= 2
    return tiles._replace(height=tiles.down * turns)


def resident_bands(tiles: Tiling, blocks: int, rows: int) -> Tiling:
    """As many interleaved bands as give nearly whole waves, where a wave is the `blocks` that run at once."""
    # The fewest waves of which at most a tenth is lost to rounding down to whole bands.
    waves = next((n for n in range(1, _MOST_WAVES) if n * blocks % tiles.tiles * 10 <= n * blocks), _MOST_WAVES)
    together = max(min(waves * blocks // tiles.tiles, ceil_div(rows, tiles.down)), 1)
    return tiles._replace(height=2 * tiles.down, interleaved=together, ahead=0)  # any height that makes threads loop
