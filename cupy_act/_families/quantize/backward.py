"""The CUDA plan of an activation's backward call with dx quantised."""

from ..._core.dtypes import ITEMSIZE
from ..._core.plan import Launch, Plan
from ..._cuda import tiling
from ..activation import plan as plain
from ..activation.formula import Formula
from ..activation.operands import Operands
from . import parts, squares
from .parts import PART_SIZE
from .stores import Stores

RESIDENT = 1280  # threads on a multiprocessor, where each takes one row


def plan(formula: Formula, stores: Stores) -> Plan:
    if not stores.all:  # `wrt` leaves dx out
        return plain.backward(formula, stores.plain_views, stores.kept, stores.target)
    # The results that are not quantised. A first pass never makes them, and the last one does if it can.
    others = frozenset(name for name in stores.plain_views if name == "y" or (name[0] == "d" and name != "dy"))
    with_all, with_dx_alone = squares.operands_of(formula, stores), squares.operands_of(formula, stores, without=others)
    in_squares = not parts.has_whole_runs(with_all, stores)
    in_squares |= any(store.copy.is_transposed or store.format.block == "square" for store in stores.all)
    is_fused = not in_squares or _squares_can_sum(with_all, stores)
    last = with_all if is_fused else with_dx_alone
    if in_squares or plain.Sums.of(with_all).down or with_all.width > PART_SIZE * tiling.MAX_THREADS:
        squares.find_row_amaxes_first(stores)

    def of_pass(is_first: bool) -> list[Launch]:
        return [(_in_squares if in_squares else _by_rows)(with_dx_alone if is_first else last, stores, is_first)]

    launches = stores.launches(of_pass)
    launches = [*with_dx_alone.preparation, *with_all.preparation, *launches]
    if others and not is_fused:  # last, because y may take the place of an input
        rest = plain.backward(formula, stores.plain_views, stores.kept, stores.target, stores.workspace)
        return stores.finished(rest._replace(stretches=False), [*launches, *rest.launches])
    stretches = not (in_squares or stores.workspace.sums or plain.Sums.of(last).down)
    launches += stores.workspace.add_up(stores.target)
    return stores.finished(last.plan(stretches=stretches), launches)


def _squares_can_sum(operands: Operands, stores: Stores) -> bool:
    """Whether quantize_squares can take the sums too. A square's must belong to one expert, and fit the workspace."""
    sums, layout = plain.Sums.of(operands), squares.Squares(operands, stores, False)
    if not parts.has_whole_runs(operands, stores) or (sums.per_expert and "group_sizes" in operands.given):
        return False
    down = layout.bands.count(operands.rows) * plain.band_values(operands, layout.tiles, sums)
    along = sums.each_row * layout.tiles.tiles * operands.rows
    return max(down, along) * ITEMSIZE[operands.math] <= operands.target.partial_sum_bytes


def _in_squares(operands: Operands, stores: Stores, is_first_pass: bool) -> Launch:
    layout = squares.Squares(operands, stores, is_first_pass)
    results = plain.results_of_backward(operands, layout.tiles, layout.bands, stores.kept)
    sum_bytes = results.shared_bytes * plain.Sums.of(operands).down
    return layout.launch(results.members, results.constants, sum_bytes, results.partials)


def _by_rows(operands: Operands, stores: Stores, is_first_pass: bool) -> Launch:
    sums, store = plain.Sums.of(operands), stores.all[0]
    columns = parts.part_columns(operands, max(store.format.columns // PART_SIZE, 1))
    if sums.down:
        tiles, resident = plain.summing_tiling(operands, columns, sums)
    else:
        holds_rows = store.format.block == "row" and not store.needs_first_pass
        most_across = tiling.MAX_THREADS if holds_rows else tiling.BLOCK_THREADS
        tiles, resident = tiling.reducing_rows(columns, most_across), RESIDENT
    bands = operands.bands(tiles, operands.take_offsets_for(tiles))
    results = plain.results_of_backward(operands, tiles, bands, stores.kept)
    return operands.launch(
        "quantize_gradients",
        tiles,
        bands,
        {**parts.members(operands, stores, is_first_pass, tiles.row_lanes), **results.members},
        {**parts.constants(operands, stores), **results.constants},
        shared_bytes=max(results.shared_bytes, tiling.ROW_SUM_BYTES),
        resident=resident,
        partials=results.partials,
    )
