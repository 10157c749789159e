"""The CUDA plans that quantise what a norm or `permute` gives."""

from ..._core.arrays import VECTOR_BYTES, ceil_div, next_power_of_two
from ..._core.plan import Launch, Plan
from ..._cuda import tiling
from ..._cuda.tiling import MAX_THREADS, Tiling
from ..dense_rows import DenseRows
from ..norm import plan as norm_plan
from ..norm.blocks import Blocks, Norms
from ..norm.formula import LIKE_X, Norm, is_grouped
from ..routing import plan as routing_plan
from .stores import Store, Stores, block_columns

# Where a block must hold a whole row, each thread takes more columns, up to MOST_COLUMNS, to keep to ROW_THREADS.
ROW_THREADS = 256
LEAST_COLUMNS, MOST_COLUMNS = 16, 32
NORM_RESIDENT = 1280  # threads on a multiprocessor


def _tiles(store: Store, chunk: int, needs_whole_rows: bool) -> Tiling:
    """One tile for each row, if that is needed and possible. Otherwise, tells the store to find its amaxes first."""
    format, per_thread = store.format, LEAST_COLUMNS
    if needs_whole_rows := needs_whole_rows or format.block == "row":
        per_thread = max(next_power_of_two(ceil_div(store.width, ROW_THREADS)), per_thread)
        per_thread = min(per_thread, MOST_COLUMNS, format.columns or MOST_COLUMNS)
    columns = block_columns(format, store.width, chunk, per_thread)
    tiles = tiling.reducing_rows(columns, MAX_THREADS if needs_whole_rows else tiling.BLOCK_THREADS)
    if tiles.tiles > 1 or format.block == "square":
        store.find_amaxes_first()
    return tiles


def norm(formula: Norm, stores: Stores) -> Plan:
    views, (store,) = stores.plain_views, stores.all
    rows = DenseRows(views, LIKE_X, stores.target, is_grouped(views), workspace=stores.workspace, as_given=True)
    norms = Norms(rows, tiling.as_rows(views.get("weight")), False, False)
    tiles = _tiles(store, rows.columns().chunk, True)
    blocks = Blocks(norms.side_by_side(tiles), NORM_RESIDENT, two_passes=tiles.tiles > 1)
    summing, members = norm_plan.row_sums(formula, norms, blocks)

    def of_pass(is_first: bool) -> list[Launch]:
        field = store.field(is_first, tiles.columns.chunk, tiles.columns.per_thread, tiles.row_lanes)
        return [norm_plan.launch("quantize_norm", formula, norms, blocks, {**members, "store": field})]

    return stores.finished(rows.plan(*summing, *stores.launches(of_pass), sums_columns=False))


def permute(stores: Stores) -> Plan:
    views, (store,) = stores.plain_views, stores.all
    x = views["x"].with_columns()
    tiles = _tiles(store, tiling.common_chunk([x], VECTOR_BYTES // max(x.itemsize, 2)), False)

    def of_pass(is_first: bool) -> list[Launch]:
        field = store.field(is_first, tiles.columns.chunk, tiles.columns.per_thread, tiles.row_lanes)
        return [routing_plan.traversal("spread_rows", views, "x", "", stores.target, (tiles, field))]

    return stores.finished(Plan(tuple(stores.launches(of_pass)), views["rows"].shape[0]))
