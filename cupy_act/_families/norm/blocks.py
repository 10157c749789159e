"""How a norm's rows are dealt out to thread blocks, and the numbers that tune this for an H100.

A block holds its rows in registers from their sums to their results, so that they are read once. Rows that it cannot
hold take two passes: the first leaves their sums, and the threads of the second share nothing.
"""

from typing import NamedTuple

from ..._core.arrays import View, ceil_div, round_up
from ..._core.dtypes import ITEMSIZE
from ..._core.plan import USUAL_SHARED_BYTES
from ..._cuda import fields, summing, tiling
from ..._cuda.tiling import MAX_THREADS, REGISTERS, WARP, Columns, Tiling
from ..dense_rows import TRANSPOSED_LANES, DenseRows

NARROW_VECTORS = 64  # a row of up to this many 16-byte vectors has a thread for each

# Threads on a multiprocessor, for narrow rows and for the second of two passes.
FORWARD_RESIDENT, BACKWARD_RESIDENT, SUMMING_RESIDENT = 1536, 1280, 512
MOST_TRANSPOSED_RESIDENT = 1024

# The threads of a wider row. Each takes more vectors, up to MOST_VECTORS, so that the row needs no more than these.
FORWARD_THREADS = 256
BACKWARD_THREADS = 512
SUMMING_THREADS = 256  # with sums down the columns; such a block takes several rows at a time if they fit
LEAST_VECTORS, MOST_VECTORS = 2, 4
SPARE_REGISTERS = 16  # that a thread needs beside the values it holds; going backward, for each input
PREFETCH_BELOW_BLOCKS = 3  # on a multiprocessor: fewer would leave memory idle while they wait at barriers

# Transposed rows, which a block cuts into slices of columns, as norm_tile.cuh describes.
SLICED_THREADS = 512  # of a block, which takes more rows if they fit; half as many going backward
FEW_SLICES = 16  # beyond that, each thread takes MOST_VECTORS
MOST_SLICES = 32

# The first of two passes.
FIRST_PASS_STEPS = 4  # that a block takes along its row, at the least
FIRST_PASS_BLOCKS = 4  # times `Target.busy_blocks`: the grid that it aims for


class Slices(NamedTuple):
    """The layout of blocks that cut transposed rows into slices of columns."""

    bands: int  # how many take turns down all rows, or 0 if each block makes a single turn
    warps_down: int  # how many warps share the rows of one slice


class Blocks(NamedTuple):
    """The layout that was chosen for a norm's launch."""

    tiles: Tiling
    resident: int = tiling.RESIDENT  # threads that should fit a multiprocessor
    per_processor: int = 0  # unless 0, exactly this many blocks should fit instead
    two_passes: bool = False
    recomputes: bool = False  # to save registers, a thread decodes its values again after the sums
    holds_one_row: bool = False  # a thread that loops does not load its next row early
    slices: Slices | None = None

    def partial_rows(self, rows: int) -> int:
        """How many partial sums are left for each column."""
        return self.slices.bands * self.slices.warps_down if self.slices else self.tiles.bands(rows)


def _blocks_that_fit(threads: int, registers: int) -> int:
    """How many blocks fit a multiprocessor's registers. Each quarter holds whole warps; threads get them in eights."""
    return REGISTERS // (4 * WARP * round_up(registers, 8)) * 4 * WARP // threads


class Norms:
    """Chooses the layout for one call's rows."""

    def __init__(self, rows: DenseRows, weight: View | None, is_backward: bool, sums_columns: bool) -> None:
        self.rows, self.weight, self.is_backward, self.sums_columns = rows, weight, is_backward, sums_columns
        self.band_bytes = rows.groups * rows.width * ITEMSIZE[rows.math]
        self.spare = SPARE_REGISTERS * (len(rows.reads) if is_backward else 1)

    def blocks(self) -> Blocks:
        rows = self.rows
        if rows.is_transposed:
            return self._sliced() or self._transposed_second_pass()
        if rows.columns().threads <= NARROW_VECTORS:
            return self._plain(tiling.reducing_rows(rows.columns()))
        return self._wide() or self._second_pass()

    def first_pass(self) -> tuple[Tiling, int]:
        """The tiles of the first of two passes, and how many share a row. Few rows get many, to fill the card."""
        rows, vectors = self.rows, max(MOST_VECTORS // len(self.rows.reads), 1)
        if rows.is_transposed:
            tiles = rows.filled_transposed_tiles(vectors, TRANSPOSED_LANES)
        else:
            tiles = Tiling(rows.columns(vectors), tiling.BLOCK_THREADS, 1, 1, WARP)
        affordable = rows.target.partial_sum_bytes // max(rows.rows * rows.groups * 2 * ITEMSIZE[rows.math], 1)
        wanted = ceil_div(FIRST_PASS_BLOCKS * rows.target.busy_blocks, max(tiles.bands(rows.rows) * rows.groups, 1))
        tiles_per_row = max(min(wanted, tiles.tiles // FIRST_PASS_STEPS, affordable), 1)
        return self.side_by_side(tiles, tiles_per_row), tiles_per_row

    def side_by_side(self, tiles: Tiling, tiles_per_group: int = 0) -> Tiling:
        """Lays the groups side by side as one long row, as norm_tile.cuh expects them."""
        threads = self.rows.groups * (tiles_per_group or tiles.tiles) * tiles.across
        return tiles._replace(columns=tiles.columns._replace(threads=threads))

    def _held(self, columns: Columns) -> int:
        """A thread's registers for its inputs and sums. Even the shortest load takes a whole one."""
        total = columns.per_thread * ITEMSIZE[self.rows.math] // 4 * self.sums_columns
        for view in self.rows.reads + ([self.weight] if self.weight else []):
            access = fields.widest_access(view, columns.chunk)
            total += columns.per_thread // access * ceil_div(access * view.itemsize, 4)
        return total

    def _plain(self, tiles: Tiling) -> Blocks:
        """The blocks for tiles whose threads hold so few columns that registers are no concern."""
        rows, tiles = self.rows, self.side_by_side(tiles)
        if self.sums_columns:
            return Blocks(
                summing.in_interleaved_bands(tiles, rows.rows, self.band_bytes, rows.target), SUMMING_RESIDENT
            )
        return Blocks(rows.prefetching(tiles), BACKWARD_RESIDENT if self.is_backward else FORWARD_RESIDENT)

    def _second_pass(self) -> Blocks:
        rows = self.rows
        if self.sums_columns and rows.rows >= summing.SUMMING_TURNS:
            tiles = summing.narrow_tiles(rows.columns(), rows.rows, rows.target)
        else:
            tiles = tiling.independent(rows.columns())._replace(row_lanes=WARP)
        return self._plain(tiles)._replace(two_passes=True)

    def _sliced(self) -> Blocks | None:
        """For transposed rows, as norm_tile.cuh describes. None if a block cannot hold a warp's rows."""
        rows, warp_rows = self.rows, WARP // TRANSPOSED_LANES
        tiles = rows.transposed_tiles(LEAST_VECTORS, TRANSPOSED_LANES)
        if tiles.tiles > FEW_SLICES:
            tiles = rows.transposed_tiles(MOST_VECTORS, TRANSPOSED_LANES)
        held, warp_row_threads = self._held(tiles.columns), tiles.tiles * WARP
        if tiles.tiles > MOST_SLICES or not _blocks_that_fit(warp_row_threads, held + SPARE_REGISTERS):
            return None
        warps_down = tiling.rows_down(warp_row_threads, SLICED_THREADS // (1 + self.is_backward))
        height, threads = warps_down * warp_rows, warps_down * warp_row_threads
        per_processor = max(_blocks_that_fit(threads, held + self.spare), 1)
        bands = self._bands_at_once(height, per_processor, warps_down) if self.sums_columns else 0
        row_bytes = rows.groups * rows.width * sum(view.itemsize for view in rows.reads)
        ahead = rows.target.prefetch_bytes // (row_bytes * height) * height
        if ahead and bands:
            ahead = bands * height  # the block's own next rows
        tiles = self.side_by_side(tiles._replace(down=threads // tiles.across, height=height, ahead=ahead), 1)
        return Blocks(
            tiles, per_processor=per_processor, recomputes=True, holds_one_row=True, slices=Slices(bands, warps_down)
        )

    def _transposed_second_pass(self) -> Blocks:
        blocks = self._plain(self.rows.pointwise_transposed_tiles())
        return blocks._replace(resident=min(blocks.resident, MOST_TRANSPOSED_RESIDENT), two_passes=True)

    def _wide(self) -> Blocks | None:
        """For rows that take several vectors from each thread. None if a block cannot hold a row."""
        rows, vectors = self.rows, self.rows.columns().threads
        threads = SUMMING_THREADS if self.sums_columns else BACKWARD_THREADS if self.is_backward else FORWARD_THREADS
        per_thread = ceil_div(vectors, threads)
        columns = rows.columns(min(max(per_thread, LEAST_VECTORS), MOST_VECTORS))
        across, held = round_up(columns.threads, WARP), self._held(columns)
        if across > MAX_THREADS or not _blocks_that_fit(across, held + SPARE_REGISTERS):
            return None

        down = tiling.rows_down(across, threads if self.sums_columns else tiling.SMALL_BLOCK_THREADS)
        while down > 1 and down * across * columns.per_thread * ITEMSIZE[rows.math] > USUAL_SHARED_BYTES:
            down //= 2  # the block adds up its rows' column sums in shared memory
        tiles = self.side_by_side(Tiling(columns, across, down, down, WARP))
        per_processor = max(_blocks_that_fit(tiles.threads, held + self.spare), 1)
        if self.sums_columns:
            tiles = self._in_one_span(tiles, per_processor)
        elif per_processor < PREFETCH_BELOW_BLOCKS:
            tiles = rows.prefetching_always(tiles)
        else:
            tiles = rows.prefetching(tiles)
        holds_one_row = tiles.height > down  # loading the next one early, to registers or the cache, is slower
        return Blocks(tiles, per_processor=per_processor, recomputes=columns.chunks > 1, holds_one_row=holds_one_row)

    def _bands_at_once(self, rows_at_a_time: int, per_processor: int, partials_each: int = 1) -> int:
        """How many bands share the rows. Each leaves partial sums, so there are only as many as run together."""
        rows, target = self.rows, self.rows.target
        at_once = target.summing_blocks // 2 * per_processor  # `summing_blocks` counts two to a multiprocessor
        affordable = target.partial_sum_bytes // (self.band_bytes * partials_each)
        most = max(min(at_once // rows.groups, affordable), 1)
        turns = max(ceil_div(rows.rows, rows_at_a_time), 1)
        return ceil_div(turns, ceil_div(turns, most))

    def _in_one_span(self, tiles: Tiling, per_processor: int) -> Tiling:
        """Interleaves as many bands as run together, down all the rows."""
        bands = self._bands_at_once(tiles.down, per_processor)
        turns = max(ceil_div(self.rows.rows, bands * tiles.down), 1)
        return tiles._replace(height=turns * tiles.down, interleaved=bands)
