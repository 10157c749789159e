"""The CUDA plans of an activation that is quantised along its rows."""

import math

from ..._core.arrays import VECTOR_BYTES, ceil_div
from ..._core.plan import Launch, Plan
from ..._cuda import fields, tiling
from ..._cuda.tiling import MAX_THREADS, Columns, Tiling
from ..activation.formula import Formula
from ..activation.operands import Operands
from ..activation.plan import live_resident_threads
from .stores import Store, Stores, block_columns

FP4_COLUMNS, FP4_RESIDENT = 16, 1280  # columns for each thread, and threads on a multiprocessor
# A wide row that is read element by element: each thread takes its columns in pieces.
PIECES, PIECE_COLUMNS = 4, 9
PIECES_RESIDENT = 1024  # threads on a multiprocessor, at most
LEAST_WIDTH_IN_PIECES = 16385
# Blocks of 128 columns over the live rows. More columns for a thread thin out the cost of finding each row.
LIVE_BLOCK_COLUMNS, LIVE_BLOCK_RESIDENT = 16, 768
LIVE_ROW_RESIDENT = 512  # with a scale for each live row
# Waves of blocks over wide live rows. They stay whole waves even if two or three times the planned blocks fit.
WIDE_ROW_WAVES = 6
_FEW_ROWS = 256  # below this, a block has a multiprocessor to itself, and so takes many threads
_FEW_HUGE_ROWS, _HUGE_ROW_VECTORS = 64, 16384  # so few rows that are so wide are each shared by many blocks
_MOST_HELD_VECTORS = 8 * 512  # of a row, in a block's registers
_MOST_HELD_TWICE = 16 << 10  # bytes of gates that a block has registers for while it loads its next rows too


def plan(formula: Formula, stores: Stores) -> Plan:
    (store,) = stores.all
    format, by_row = store.format, {"data": store.arrays["data"]}
    if format.has_row_scales:
        by_row["scale"] = store.arrays["scale"]
    views, may_flatten = stores.plain_views | by_row, format.block == "tensor"
    operands = Operands(formula, views, stores.kept, stores.target, workspace=stores.workspace, may_flatten=may_flatten)
    if format.block == "row":
        return stores.finished(_row_plan(operands, store))
    tiles, resident = _tensor_tiling(operands) if format.block == "tensor" else _block_tiling(operands, store)
    bands = operands.bands(tiles, operands.take_offsets_for(tiles))

    def of_pass(is_first: bool) -> list[Launch]:
        members = {"store": _field(operands, store, tiles, is_first)}
        return [operands.launch("quantize_blocks", tiles, bands, members, {}, resident=resident)]

    return stores.finished(operands.plan(*stores.launches(of_pass)))


def _field(operands: Operands, store: Store, tiles: Tiling, is_first_pass: bool = False) -> fields.Field:
    return store.field(is_first_pass, tiles.columns.chunk, tiles.columns.per_thread, tiles.row_lanes, operands.views)


def _row_plan(operands: Operands, store: Store) -> Plan:
    pieces, amaxes = 1, None
    if 0 < operands.rough_rows < _FEW_HUGE_ROWS and operands.columns().threads >= _HUGE_ROW_VECTORS:
        tiles, resident = _shared_row_tiling(operands), 1024
        amaxes = operands.workspace.take((operands.rows, tiles.tiles), "int32")
    elif _is_read_in_pieces(operands):
        pieces, tiles, resident = _piece_tiling(operands)
    else:
        tiles, resident = _row_tiling(operands)
    sweeps = tiles.tiles * tiles.across * tiles.columns.per_thread < operands.width
    if operands.skips_padding and not amaxes:
        tiles, resident = _over_live_rows(operands, tiles, resident, sweeps)
    elif not (sweeps or amaxes or tiles.ahead):
        tiles = operands.prefetching(tiles)
    members = {"store": _field(operands, store, tiles), "amaxes": fields.values(amaxes)}
    bands = operands.bands(tiles, operands.take_offsets_for(tiles))
    launches = [
        operands.launch(
            "quantize_rows",
            tiles,
            bands,
            members,
            {"sweeps": sweeps, "pieces": pieces, "finds_amax": finds_amax},
            shared_bytes=4 * tiling.WARP,
            resident=resident,
        )
        for finds_amax in ((True, False) if amaxes else (False,))
    ]
    return operands.plan(*launches, stretches=not amaxes)


def _tensor_tiling(operands: Operands) -> tuple[Tiling, int]:
    """The tiles, and how many threads a multiprocessor should hold."""
    if not operands.transposed:
        return operands.prefetching(tiling.reducing_rows(operands.columns(2), tiling.BLOCK_THREADS)), 1536
    tiles = operands.windowed()
    return tiles, operands.window_resident_threads(tiles)


def _block_tiling(operands: Operands, store: Store) -> tuple[Tiling, int]:
    format, chunk = store.format, operands.columns().chunk
    per_thread, resident = (FP4_COLUMNS, FP4_RESIDENT) if format.is_fp4 else (8 if operands.formula.gated else 16, 2048)
    columns = block_columns(format, operands.width, chunk, per_thread)
    if operands.transposed:
        tiles = operands.windowed(columns)
        return tiles, operands.window_resident_threads(tiles)
    # Swizzled scales have a filler, unless they are whole tiles. Every row takes part in zeroing it.
    scales = math.prod(store.arrays["scale"].shape)
    has_filler = format.layout == "swizzled" and scales != operands.rows * format.blocks(operands.width)
    if has_filler or not (operands.skips_padding and "scale" in store.kept):
        return operands.prefetching(tiling.reducing_rows(columns, tiling.BLOCK_THREADS)), resident
    resident = LIVE_BLOCK_RESIDENT if format.is_fp4 else live_resident_threads(operands, columns)
    if format.block == 128 and columns.per_thread == columns.chunk and not (operands.biases or operands.parameters):
        columns, resident = block_columns(format, operands.width, chunk, LIVE_BLOCK_COLUMNS), LIVE_BLOCK_RESIDENT
    return operands.over_live_rows(tiling.reducing_rows(columns, tiling.BLOCK_THREADS), resident), resident


def _shared_row_tiling(operands: Operands) -> Tiling:
    """Each block of a row takes several turns along it, and all rows together fill the card."""
    columns, across = operands.columns(2), tiling.BLOCK_THREADS
    blocks = min(ceil_div(columns.threads, 2 * across), ceil_div(operands.target.busy_blocks, operands.rows))
    return Tiling(columns._replace(threads=blocks * across), across, 1, 1, tiling.WARP)


def _is_read_in_pieces(operands: Operands) -> bool:
    """Whether a whole row would take too many registers. A loop over the live rows leaves fewer of them free."""
    columns = operands.columns()
    if operands.rough_rows < _FEW_ROWS or operands.transposed or columns.threads > _MOST_HELD_VECTORS:
        return False
    if operands.skips_padding and operands.width * _held_bytes(operands, columns) > _MOST_HELD_TWICE:
        return columns.is_scattered or columns.threads > 4 * 256
    return columns.is_scattered and operands.width >= LEAST_WIDTH_IN_PIECES


def _piece_tiling(operands: Operands) -> tuple[int, Tiling, int]:
    """The number of pieces, and so few threads that all pieces but the last lie within the row."""
    columns = operands.columns()
    if columns.is_scattered:
        pieces, chunks, resident = PIECES, PIECE_COLUMNS, PIECES_RESIDENT
    else:
        pieces, chunks, resident = 2, 4 * columns.chunks, LIVE_ROW_RESIDENT
    threads = ceil_div(operands.width, pieces * chunks * columns.chunk * tiling.WARP) * tiling.WARP
    tiles = tiling.reducing_rows(Columns(operands.width, columns.chunk, chunks, tiling.WARP, threads), MAX_THREADS)
    return pieces, operands.prefetching(tiles), resident - resident % tiles.launch_bounds(resident)[0]


def _held_bytes(operands: Operands, columns: Columns) -> int:
    """The bytes of registers that each loaded gate takes."""
    return max(operands.views["x"].itemsize, 4 // columns.chunk)


def _row_tiling(operands: Operands) -> tuple[Tiling, int]:
    """Small blocks overlap one another's waits, so threads take more columns before the block grows."""
    vectors = operands.columns().threads
    if operands.transposed and operands.rough_rows >= 2 * operands.target.busy_blocks:
        # A block sweeps along a window's rows. With few rows, so few blocks would be slower than strided reads.
        chunk, lanes = operands.columns().chunk, 8
        per_thread = 4 * VECTOR_BYTES // operands.views["x"].itemsize // (1 + operands.formula.gated)
        columns, down = Columns(operands.width, chunk, per_thread // chunk, lanes, lanes), tiling.BLOCK_THREADS // lanes
        return Tiling(columns, lanes, down, down, lanes, window=down), 512
    if vectors > _MOST_HELD_VECTORS:
        return tiling.reducing_rows(operands.columns()._replace(threads=MAX_THREADS), MAX_THREADS), 1024
    if operands.rough_rows < _FEW_ROWS:
        per_thread, resident = ceil_div(vectors, MAX_THREADS), 1024
    elif vectors > 8 * 256 and _cache_holds_a_wave(operands):
        # A block fills its multiprocessor, so only a prefetch of the next wave's rows can overlap its waits.
        return tiling.reducing_rows(operands.columns(4), MAX_THREADS)._replace(ahead=operands.target.processors), 1024
    elif vectors <= 4 * 256:
        per_thread, resident = min(ceil_div(vectors, 128), 4), 1536
    else:
        per_thread, resident = min(ceil_div(vectors, 256), 8), 512
    return tiling.reducing_rows(operands.columns(per_thread), MAX_THREADS), resident


def _over_live_rows(operands: Operands, tiles: Tiling, resident: int, sweeps: bool) -> tuple[Tiling, int]:
    """A block loads its next rows while it works, if it has the registers. Else it takes one row after another."""
    held = tiles.threads * tiles.columns.per_thread * _held_bytes(operands, tiles.columns)
    if tiles.down > 1 or (held <= _MOST_HELD_TWICE and not sweeps):
        return operands.over_live_rows(tiles, LIVE_ROW_RESIDENT), LIVE_ROW_RESIDENT
    return operands.over_live_rows(tiles, resident, WIDE_ROW_WAVES)._replace(height=1, ahead=0), resident


def _cache_holds_a_wave(operands: Operands) -> bool:
    """Whether the L2 cache can hold a row for each multiprocessor. FP8 results leave more room in it than usual."""
    row_bytes = operands.width * (1 + operands.formula.gated) * operands.views["x"].itemsize
    return not operands.has_padding and 0 < operands.target.processors * row_bytes <= 3 * operands.target.prefetch_bytes
