"""The CUDA plans of an activation's forward and backward call."""

from typing import NamedTuple

from ..._core.arrays import View, Views
from ..._core.dtypes import ITEMSIZE
from ..._core.plan import Plan, Target
from ..._cuda import fields, summing, tiling
from ..._cuda.fields import ABSENT, Field
from ..._cuda.tiling import Bands, Columns, Tiling
from ..._cuda.workspace import Sum, Workspace, zeroing
from .formula import Formula
from .operands import Operands
from .parameters import Parameter

# Threads to fit on a multiprocessor. Scattered columns, a bias and a loop over rows each take more registers.
FORWARD_RESIDENT, SCATTERED_RESIDENT, BACKWARD_RESIDENT = 1536, 1024, 1280
LIVE_RESIDENT, LIVE_BIAS_RESIDENT, LIVE_SCATTERED_RESIDENT = 1280, 1024, 768  # going forward over the live rows alone
LOOPING_UNARY_RESIDENT, LOOPING_GATED_RESIDENT = 1024, 768  # going backward, with a loop or with sums
FEWER_IF_HEAVY = 256  # than those two, with scattered columns or a bias's sums
SHORT_ROWS_SUMMING_RESIDENT = 512  # going backward, where short rows are summed down their columns

# How many times the grid over the live rows fills the card. More waves even out slow multiprocessors, but each adds
# 0.5 us to a call without live rows.
LIVE_FORWARD_WAVES, LIVE_BACKWARD_WAVES = 16, 32

TURNS = 4  # rows for each thread, where a block with one turn would cost more than its work

# Limits on the threads of a forward pass:
TINY_CALL = 16  # for each of `Target.busy_blocks`. Below that, a thread takes a single access
BRIEF_CALL = 4096  # for each multiprocessor. Below that, blocks are small
LONG_SCATTERED_ROW = 4 * tiling.WARP  # along a row. From there on, a thread takes twice the columns


class Sums(NamedTuple):
    """What a backward call adds up."""

    each_row: bool  # dscale, where each row has a scale
    all_rows: bool  # dscale, where all rows share one
    biases: bool
    parameters: list[Parameter]  # those whose gradient is wanted
    per_expert: bool  # whether some sum down the columns is taken for each expert
    shared: bool  # whether some is taken over all rows

    @classmethod
    def of(cls, operands: Operands) -> "Sums":
        views = operands.given
        all_rows = "drow_scale" in views and not views["drow_scale"].shape and len(views["x"].shape) > 1
        learned = [parameter for parameter in operands.parameters.values() if parameter.gradient]
        of_biases = [len(views[name].shape) == 2 for name in ("dbias", "dup_bias") if name in views]
        per_expert = of_biases + [parameter.is_per_expert for parameter in learned]
        each_row = "drow_scale" in views and not all_rows
        return cls(each_row, all_rows, bool(of_biases), learned, any(per_expert), all_rows or not all(per_expert))

    @property
    def down(self) -> bool:
        """Whether anything is summed across rows."""
        return self.per_expert or self.shared


def forward(formula: Formula, views: Views, kept: frozenset[str], target: Target) -> Plan:
    operands = Operands(formula, views, kept, target)
    if operands.has_windows:
        tiles = operands.windowed()
        resident = operands.window_resident_threads(tiles)
    elif operands.skips_padding:
        resident = live_resident_threads(operands, operands.columns())
        tiles = operands.over_live_rows(tiling.independent(operands.columns()), resident, LIVE_FORWARD_WAVES)
    else:
        tiles, resident = _forward_tiling(operands, _turns(operands, kept))
        tiles = operands.prefetching(tiles)
    members = {
        "y": operands.matrix("y", tiles),
        "saved": operands.pair(operands.views.get("saved_x"), operands.views.get("saved_up"), tiles),
    }
    bands, constants = operands.bands(tiles, operands.take_offsets_for(tiles)), {"keep_y": "y" in kept}
    return operands.plan(operands.launch("activation_forward", tiles, bands, members, constants, resident=resident))


def live_resident_threads(operands: Operands, columns: Columns) -> int:
    """The threads to fit on a multiprocessor, going forward over the live rows. Each holds two rows at a time."""
    return LIVE_SCATTERED_RESIDENT if columns.is_scattered else LIVE_BIAS_RESIDENT if operands.biases else LIVE_RESIDENT


def _forward_tiling(operands: Operands, turns: int) -> tuple[Tiling, int]:
    """The tiles, and how many threads a multiprocessor should hold."""
    columns, resident, rows, target = operands.columns(), FORWARD_RESIDENT, operands.rough_rows, operands.target
    if rows * columns.threads < TINY_CALL * target.busy_blocks:
        columns = operands.columns(vectors=0)  # so little work that only the time of one thread counts
    elif columns.is_scattered and columns.threads >= LONG_SCATTERED_ROW:
        columns, resident = operands.columns(vectors=2), SCATTERED_RESIDENT  # single elements need more loads in flight
    is_small = rows * columns.threads < tiling.SMALL_BLOCK_THREADS * target.busy_blocks
    is_brief = columns.threads >= tiling.BLOCK_THREADS and rows * columns.threads < BRIEF_CALL * target.processors
    # Small blocks spread a small call over more multiprocessors.
    has_small_blocks = turns > 1 or columns.is_scattered or is_small or is_brief
    block_threads = tiling.SMALL_BLOCK_THREADS if has_small_blocks else tiling.BLOCK_THREADS
    return tiling.with_turns(tiling.independent(columns, block_threads), turns, rows, target), resident


class Results(NamedTuple):
    """What the Backward of kernels/activation_backward.cuh needs in order to store its results."""

    members: dict[str, Field]
    constants: dict[str, bool]
    shared_bytes: int
    partials: dict[str, View]


def results_of_backward(operands: Operands, tiles: Tiling, bands: Bands, kept: frozenset[str]) -> Results:
    """Also takes workspace for the partial sums, and registers them to be added up."""
    sums, dx = Sums.of(operands), [operands.views.get(name) for name in ("dx", "dup")]
    dbias = [_bias_sums(operands, name, bands) for name in ("dbias", "dup_bias")]
    members = {
        "dx": operands.pair(dx[0], dx[1], tiles),
        "padding_dx": operands.pair(None if "dx" in kept else dx[0], None if "dup" in kept else dx[1], tiles),
        "y": operands.matrix("y", tiles),
        "dbias_of_band": operands.pair(dbias[0], dbias[1], tiles),
        **_scale_sums(operands, tiles, bands, sums.all_rows, "drow_scale" in kept),
    }
    # Shared memory serves one sum after another.
    summed_together = 1 + operands.formula.gated if sums.biases else any(p.has_columns for p in sums.parameters)
    values_per_thread = tiles.columns.per_thread * summed_together or (sums.down or sums.each_row)
    shared_bytes = tiles.threads * values_per_thread * ITEMSIZE[operands.math]
    constants = {"keep_y": "y" in kept, "keep_dscale": "drow_scale" in kept}
    return Results(members, constants, shared_bytes, _parameter_sums(operands, tiles, bands))


def backward(
    formula: Formula, views: Views, kept: frozenset[str], target: Target, workspace: Workspace | None = None
) -> Plan:
    operands = Operands(formula, views, kept, target, workspace=workspace)
    sums = Sums.of(operands)
    tiles, resident = _backward_tiling(operands, sums, kept)
    bands = operands.bands(tiles, operands.take_offsets_for(tiles))
    results = results_of_backward(operands, tiles, bands, kept)
    launch = operands.launch(
        "activation_backward",
        tiles,
        bands,
        results.members,
        results.constants,
        shared_bytes=results.shared_bytes,
        resident=resident,
        partials=results.partials,
    )
    is_zeroed = operands.skips_padding and sums.each_row and "drow_scale" not in kept
    finish = operands.workspace.add_up(target)
    return operands.plan(launch, *finish, stretches=not (operands.workspace.sums or sums.down or is_zeroed))


def _turns(operands: Operands, kept: frozenset[str]) -> int:
    """Rows for each thread: several if each block must search for its expert, or if many blocks may have no work."""
    is_costly = (kept and operands.has_padding) or (operands.is_per_expert and "group_sizes" in operands.given)
    return TURNS if is_costly else 1


def _resident_threads(formula: Formula, columns: Columns, sums: Sums, *, loops: bool) -> int:
    """The threads to fit on a multiprocessor going backward: as many as leave each the registers that it needs."""
    if not (loops or sums.biases or sums.parameters):
        return SCATTERED_RESIDENT if columns.is_scattered else BACKWARD_RESIDENT
    looping = LOOPING_GATED_RESIDENT if formula.gated else LOOPING_UNARY_RESIDENT
    return looping - FEWER_IF_HEAVY * (columns.is_scattered or sums.biases)


def _backward_tiling(operands: Operands, sums: Sums, kept: frozenset[str]) -> tuple[Tiling, int]:
    """The tiles, and how many threads a multiprocessor should hold."""
    formula, target, columns = operands.formula, operands.target, operands.columns()
    if operands.has_windows:
        tiles = operands.windowed(sums_rows=sums.each_row, sums_down=sums.down)
        if not sums.down:
            return tiles, operands.window_resident_threads(tiles)
    elif sums.down:
        tiles = summing.narrow_tiles(columns, operands.rows, target)
    else:
        tiles = tiling.reducing_rows(columns) if sums.each_row else tiling.independent(columns)

    if operands.skips_padding and not sums.per_expert:
        resident = _resident_threads(formula, columns, sums, loops=True)
        return operands.over_live_rows(tiles, resident, 1 if sums.down else LIVE_BACKWARD_WAVES), resident
    if sums.down:
        tiles = _in_summing_bands(operands, tiles, sums)
    else:
        is_narrow = columns.is_scattered and tiles.row_lanes >= tiles.across
        turns = TURNS if is_narrow and target.prefetch_bytes else _turns(operands, kept)  # a short row is little work
        tiles = operands.prefetching(tiling.with_turns(tiles, turns, operands.rough_rows, target))
    if operands.short_rows:
        return tiles, SHORT_ROWS_SUMMING_RESIDENT
    return tiles, _resident_threads(formula, tiles.columns, sums, loops=tiles.height > tiles.down)


def summing_tiling(operands: Operands, columns: Columns, sums: Sums) -> tuple[Tiling, int]:
    """Like `_backward_tiling`, for given columns, in a call that has sums across rows and no windows."""
    tiles = summing.narrow_tiles(columns, operands.rows, operands.target)
    tiles = _in_summing_bands(operands, tiles, sums)
    return tiles, _resident_threads(operands.formula, columns, sums, loops=tiles.height > tiles.down)


def band_values(operands: Operands, tiles: Tiling, sums: Sums) -> int:
    """How many partial sums each band leaves."""
    of_biases = operands.width * (1 + operands.formula.gated) * (sums.biases or sums.all_rows)
    return of_biases + sum(operands.width if parameter.has_columns else tiles.tiles for parameter in sums.parameters)


def _in_summing_bands(operands: Operands, tiles: Tiling, sums: Sums) -> Tiling:
    """Makes the bands tall, for sums across rows. Each band leaves its partial sums in the workspace."""
    target = operands.target
    if sums.parameters:
        # The grid should be whole waves. `summing_blocks` assumes two blocks to a multiprocessor, but more may fit.
        resident = _resident_threads(operands.formula, tiles.columns, sums, loops=True)
        _, blocks = tiles.launch_bounds(operands.leaving_room_for_parameters(resident, tiles.columns))
        target = target._replace(summing_blocks=target.summing_blocks * blocks // 2)
    sizes = operands.rows, band_values(operands, tiles, sums) * ITEMSIZE[operands.math], target
    tall = summing.in_tall_bands(tiles, *sizes)
    if tiles.window:  # a band is whole windows
        tall = tiles._replace(height=max(tall.height, tiles.window), ahead=tall.ahead and tiles.window)
    is_masked = "row_mask" in operands.given or operands.crosses_slabs(tall)
    interleaves = (operands.has_plain_bands or operands.crosses_slabs(tall)) and not tiles.window
    tiles = summing.in_interleaved_bands(tiles, *sizes) if interleaves else tall
    return tiles._replace(ahead=0) if is_masked else tiles  # a prefetch would read masked rows


def _band_sums(operands: Operands, result: View, is_per_expert: bool, bands: Bands, per_band: int = 1) -> View:
    """Where the bands leave their sums for `result`, [experts, columns]. Each leaves `per_band` rows."""
    count = bands.count(operands.rows) * per_band
    segments, terms = (bands.segments, bands.uneven_terms) if is_per_expert else (1, None)
    if count == segments and terms is None:
        return result
    if terms and per_band > 1:
        terms = fields.record("TileTerms", [terms], terms, fields.integer(per_band))
    partials = operands.workspace.take((count, result.shape[-1]), operands.math)
    operands.workspace.sums.append(Sum(partials, result, segments, terms))
    return partials


def _bias_sums(operands: Operands, name: str, bands: Bands) -> View | None:
    result = operands.biases.get(name)
    return result and _band_sums(operands, result, len(operands.given[name].shape) == 2, bands)


def _parameter_sums(operands: Operands, tiles: Tiling, bands: Bands) -> dict[str, View]:
    return {
        name: _band_sums(operands, p.gradient, p.is_per_expert, bands, 1 if p.has_columns else tiles.tiles)
        for name, p in operands.parameters.items()
        if p.gradient
    }


def _scale_sums(
    operands: Operands, tiles: Tiling, bands: Bands, sums_all_rows: bool, is_kept: bool
) -> dict[str, Field]:
    """Where dscale goes: to its array if a block sees whole rows, else as partial sums to the workspace."""
    members = dict.fromkeys(("dscale", "dscale_of_tile", "dscale_of_block", "row_is_live"), ABSENT)
    result, workspace = operands.views.get("drow_scale"), operands.workspace
    if result is None:
        return members
    if sums_all_rows:
        partials = workspace.take((bands.count(operands.rows) * tiles.tiles, 1), operands.math)
        members["dscale_of_block"] = fields.matrix(partials)
        workspace.sums.append(Sum(partials, operands.given["drow_scale"]))
        return members
    is_live = None
    if tiles.tiles > 1:
        partials = workspace.take((tiles.tiles, operands.rows), operands.math)
        is_live = workspace.take((operands.rows,), "bool") if is_kept or operands.skips_padding else None
        members |= {"dscale_of_tile": fields.values(partials), "row_is_live": fields.values(is_live)}
        workspace.sums.append(Sum(partials, result, wanted=is_live))
    else:
        members["dscale"] = fields.values(result)
    if operands.skips_padding:  # the kernel never visits the padding rows, so they are zeroed before it
        unwritten = [view for view in (is_live, None if is_kept else result) if view]
        operands.preparation += zeroing(unwritten, operands.target)
    return members
