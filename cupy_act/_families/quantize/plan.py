"""The CUDA plans of quantising and dequantising."""

import math

from ..._core.arrays import VECTOR_BYTES, View, Views, ceil_div
from ..._core.plan import Launch, Plan, Target
from ..._cuda import fields, tiling
from ..._cuda.fields import ABSENT, C_TYPES, Field
from ..._cuda.tiling import MAX_THREADS, Columns, Tiling
from ..activation.formula import Formula
from ..activation.operands import Operands
from ..activation.plan import live_resident_threads
from .scaling import Scaling

# A wide row that is read element by element: each thread takes its columns in pieces.
PIECES, PIECE_COLUMNS = 4, 9
PIECES_RESIDENT = 1024  # threads on a multiprocessor, at most
LEAST_WIDTH_IN_PIECES = 16385
# Blocks of 128 columns over the live rows. More columns for a thread thin out the cost of finding each row.
LIVE_BLOCK_COLUMNS, LIVE_BLOCK_RESIDENT = 16, 768
LIVE_ROW_RESIDENT = 512  # with a scale for each live row
WIDE_ROW_WAVES = 6  # over wide live rows: one to three times as many blocks as planned for may fit, all in whole waves
_FEW_ROWS = 256  # below this, a block has a multiprocessor to itself, and so takes many threads
_FEW_HUGE_ROWS, _HUGE_ROW_VECTORS = 64, 16384  # so few rows that are so wide are each shared by many blocks
_MOST_HELD_VECTORS = 8 * 512  # of a row, in a block's registers
_MOST_HELD_TWICE = 16 << 10  # bytes of gates that a block has registers for while it loads its next rows too


def quantize(
    formula: Formula, scaling: Scaling, quant_scale: float | None, views: Views, kept: frozenset[str], target: Target
) -> Plan:
    with_rows = {**views, "data": views["data"]._replace(dtype=scaling.code)}
    for name in ("amax", "quant_scale", *(() if scaling.is_per_row else ("scale",))):
        with_rows.pop(name, None)
    operands = Operands(formula, with_rows, kept, target, may_flatten=scaling.block == "tensor")
    if scaling.block == "tensor":
        return _tensor_plan(operands, scaling, quant_scale, views)

    name, pieces, amaxes = "quantize_rows", 1, None
    if isinstance(scaling.block, int):
        # Swizzled scales have a filler, unless they are whole tiles. Every row takes part in zeroing it.
        name, has_filler = (
            "quantize_blocks",
            math.prod(views["scale"].shape) != operands.rows * scaling.blocks(operands.width),
        )
        follows_live_rows = operands.skips_padding and "scale" in kept and not has_filler
        tiles, resident = _block_tiling(operands, scaling.block, follows_live_rows)
    elif 0 < operands.rough_rows < _FEW_HUGE_ROWS and operands.columns().threads >= _HUGE_ROW_VECTORS:
        tiles, resident = _shared_row_tiling(operands), 1024
        amaxes = operands.workspace.take((operands.rows, tiles.tiles), "int32")
    elif _is_read_in_pieces(operands):
        pieces, tiles, resident = _piece_tiling(operands)
    else:
        tiles, resident = _row_tiling(operands)
    sweeps = tiles.tiles * tiles.across * tiles.columns.per_thread < operands.width
    if name == "quantize_rows" and operands.skips_padding and not amaxes:
        tiles, resident = _over_live_rows(operands, tiles, resident, sweeps)
    elif name == "quantize_rows" and not (sweeps or amaxes or tiles.ahead):
        tiles = operands.prefetching(tiles)
    members = {
        "data": fields.matrix(operands.views["data"], tiles.columns.chunk),
        "scales": _scales(scaling, operands.views.get("scale", views["scale"]), operands.width),
        "amax_floor": fields.real(scaling.amax_floor, "float32"),
        "amaxes": fields.values(amaxes),
    }
    keeps = {"keep_data": "data" in kept, "keep_scale": "scale" in kept}
    bands = operands.bands(tiles)
    launches = [
        operands.launch(
            name,
            tiles,
            bands,
            members,
            {"pow2": scaling.pow2, "sweeps": sweeps, "pieces": pieces, "finds_amax": finds_amax, **keeps},
            types={"Code": C_TYPES[scaling.code]},
            shared_bytes=4 * tiling.WARP * (name == "quantize_rows"),
            resident=resident,
        )
        for finds_amax in ((True, False) if amaxes else (False,))
    ]
    return operands.plan(*launches, stretches=scaling.scale_layout == "row_major" and not amaxes)


def _block_columns(operands: Operands, block: int, per_thread: int) -> Columns:
    """Each block is one strip."""
    chunk, strip = operands.columns().chunk, block // per_thread
    return Columns(operands.width, chunk, per_thread // chunk, strip, max(ceil_div(operands.width, block), 1) * strip)


def _block_tiling(operands: Operands, block: int, follows_live_rows: bool) -> tuple[Tiling, int]:
    """The tiles, and how many threads a multiprocessor should hold."""
    columns = _block_columns(operands, block, 8 if operands.formula.gated else 16)
    if operands.transposed:
        tiles = operands.windowed(columns)
        return tiles, operands.window_resident_threads(tiles)
    if not follows_live_rows:
        return operands.prefetching(tiling.reducing_rows(columns, tiling.BLOCK_THREADS)), 2048
    resident = live_resident_threads(operands, columns)
    if block == 128 and columns.per_thread == columns.chunk and not (operands.biases or operands.parameters):
        columns, resident = _block_columns(operands, block, LIVE_BLOCK_COLUMNS), LIVE_BLOCK_RESIDENT
    return operands.over_live_rows(tiling.reducing_rows(columns, tiling.BLOCK_THREADS), resident), resident


def _shared_row_tiling(operands: Operands) -> Tiling:
    """Each block of a row takes several turns along it, and all rows together fill the card."""
    columns, across = operands.columns(2), tiling.BLOCK_THREADS
    blocks = min(ceil_div(columns.threads, 2 * across), ceil_div(operands.target.busy_blocks, operands.rows))
    return Tiling(columns._replace(threads=blocks * across), across, 1, 1, tiling.WARP)


def _is_read_in_pieces(operands: Operands) -> bool:
    """Where the loads of a whole row would take too many registers. A loop over the live rows leaves fewer."""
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
    """Of registers, for each gate that is loaded."""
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
    """Of one row for each multiprocessor. So little is written meanwhile that it holds more than usual."""
    row_bytes = operands.width * (1 + operands.formula.gated) * operands.views["x"].itemsize
    return not operands.has_padding and 0 < operands.target.processors * row_bytes <= 3 * operands.target.prefetch_bytes


def _scales(scaling: Scaling, view: View, width: int) -> Field:
    if scaling.scale_layout == "swizzled":
        flat = fields.values(view)
        return fields.record("SwizzledScales", [flat], flat, fields.integer(scaling.blocks(width)))
    matrix = fields.matrix(view)
    return fields.record("RowScales", [matrix, scaling.exponents], matrix)


def _one_value(view: View) -> Field:
    return fields.values(view.reshaped((1,), (0,)))


def _tensor_plan(operands: Operands, scaling: Scaling, quant_scale: float | None, views: Views) -> Plan:
    given = ABSENT if quant_scale is None else fields.constant(quant_scale, "float32")
    given = _one_value(views["quant_scale"]) if "quant_scale" in views else given
    shared = {
        "given_scale": given if given is ABSENT else fields.record("GivenScale", [given], given),
        "amax": _one_value(views["amax"]),
        "tensor_scale": _one_value(views["scale"]),
        "amax_floor": fields.real(scaling.amax_floor, "float32"),
    }
    types = {"Code": C_TYPES[scaling.code]}
    kernel, parts = fields.specialise(
        "reset_amax", types=types, constants={"pow2": scaling.pow2}, fields=shared, launch_bounds=(1, 1)
    )
    tiles = operands.prefetching(tiling.reducing_rows(operands.columns(2), tiling.BLOCK_THREADS))
    resident = 1536
    if operands.transposed:
        tiles = operands.windowed()
        resident = operands.window_resident_threads(tiles)
    bands, data = operands.bands(tiles), fields.matrix(operands.views["data"], tiles.columns.chunk)
    passes = [(True, ABSENT), (False, data)] if shared["given_scale"] is ABSENT else [(True, data)]
    launches = [
        operands.launch(
            "quantize_tensor",
            tiles,
            bands,
            {**shared, "data": data},
            {"pow2": scaling.pow2, "finds_amax": finds_amax},
            types=types,
            resident=resident,
        )
        for finds_amax, data in passes
    ]
    return operands.plan(Launch(kernel, parts, lambda _: 1, (1, 1)), *launches, stretches=False)


def dequantize(scaling: Scaling, views: Views, target: Target) -> Plan:
    data, scale = views["x"]._replace(dtype=scaling.code), views["scale"]
    outer = data.shape[:-1]
    if scaling.block == "tensor":
        scale = scale.reshaped((*outer, 1), (0,) * len(outer) + (scale.itemsize,))
    by_row = {"data": data, "y": views["y"], **({} if scaling.scale_layout == "swizzled" else {"scale": scale})}
    merged, by_row = tiling.merge_outer_axes(outer, {name: view.with_columns() for name, view in by_row.items()})
    width = by_row["data"].shape[-1]
    tiles = tiling.independent(Columns.spread(width, tiling.common_chunk([by_row["data"], by_row["y"]], 4), 8))
    launch = tiling.launch_tiles(
        "dequantize",
        tiles,
        tiling.even_bands(tiles.height),
        merged,
        types={"Index": tiling.index_type(target, math.prod(outer), width)},
        members={
            "data": fields.matrix(by_row["data"], tiles.columns.chunk),
            "y": fields.matrix(by_row["y"], tiles.columns.chunk),
            "scales": _scales(scaling, by_row.get("scale", scale), width),
            "block": fields.divisor(scaling.block if isinstance(scaling.block, int) else width),
        },
    )
    return Plan((launch,), math.prod(outer))
