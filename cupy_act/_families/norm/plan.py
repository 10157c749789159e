"""The CUDA plan of a norm, forward or backward."""

from collections.abc import Mapping

from ..._core.arrays import View, Views
from ..._core.dtypes import ITEMSIZE
from ..._core.functions import function_of
from ..._core.plan import Launch, Plan, Target
from ..._cuda import fields
from ..._cuda.fields import ABSENT, Field
from ..._cuda.tiling import as_rows
from ..._cuda.workspace import Sum, Workspace
from ..dense_rows import DenseRows
from .blocks import Blocks, Norms
from .formula import LIKE_X, Norm, is_grouped


def _dweight_of_band(rows: DenseRows, dweight: View | None, blocks: Blocks) -> View | None:
    """Where the bands leave dweight's partial sums: a row for each group of each. A single band writes the result."""
    bands = blocks.partial_rows(rows.rows)
    if dweight is None or bands == 1:
        return as_rows(dweight)
    partials = rows.workspace.partials_for(dweight, bands, rows.math)
    assert partials is not None
    return partials.reshaped((bands * rows.groups, rows.width), (rows.width * partials.itemsize, partials.itemsize))


def launch(name: str, formula: Norm, norms: Norms, blocks: Blocks, members: Mapping[str, Field]) -> Launch:
    rows, tiles, function = norms.rows, blocks.tiles, function_of(formula.function)
    shared = {
        "weight": fields.matrix(norms.weight, tiles.columns.chunk),
        "function": fields.functor(function, formula.parameters, rows.math),
        "weight_offset": fields.real(formula.weight_offset, rows.math),
        "groups": fields.integer(rows.groups) if rows.is_grouped else ABSENT,
        "tiles_per_group": fields.divisor(tiles.tiles // rows.groups) if rows.is_grouped else ABSENT,
    }
    constants: dict[str, bool | int] = {
        "gate_before_norm": formula.gate_before_norm,
        "holds_one_row": blocks.holds_one_row,
        "slice_rows": tiles.height if blocks.slices else 0,
    }
    if blocks.slices:
        constants["loops"] = blocks.slices.bands > 0
        shared["step"] = fields.integer(blocks.slices.bands * tiles.height)
    made = rows.launch(
        name,
        tiles,
        {**shared, **members},
        constants=constants,
        functions=[function],
        sums_columns=norms.sums_columns and name == "norm" and not blocks.slices,
        resident=blocks.resident,
    )
    if blocks.slices:
        made = made._replace(shared_bytes=2 * tiles.down * ITEMSIZE[rows.math])
        if count := blocks.slices.bands * rows.groups:
            made = made._replace(blocks=lambda _: count)
    if not blocks.per_processor:
        return made
    return made._replace(kernel=made.kernel._replace(launch_bounds=(tiles.threads, blocks.per_processor)))


def _first_pass(formula: Norm, norms: Norms, row_sums: View) -> list[Launch]:
    rows, (tiles, tiles_per_row), count = norms.rows, norms.first_pass(), row_sums.shape[0]
    sums_of_tile, between = row_sums, Workspace()
    if tiles_per_row > 1:
        sums_of_tile = rows.workspace.take((count * tiles_per_row, 2), rows.math)
        between.sums.append(Sum(sums_of_tile, row_sums, segments=count))
    members = {"tiles_per_row": fields.integer(tiles_per_row), "sums_of_tile": fields.values(sums_of_tile)}
    return [launch("norm_row_sums", formula, norms, Blocks(tiles), members), *between.add_up(rows.target)]


def row_sums(formula: Norm, norms: Norms, blocks: Blocks) -> tuple[list[Launch], dict[str, Field]]:
    """The first of two passes, if there are two, and the members that a kernel needs to normalise a row."""
    rows = norms.rows
    sums = rows.workspace.take((rows.rows * rows.groups, 2), rows.math) if blocks.two_passes else None
    members = {
        "row_sums": fields.values(sums),
        "eps": fields.real(formula.eps, rows.math),
        "mean_factor": fields.real(formula.mean_factor(rows.width), rows.math),
    }
    return _first_pass(formula, norms, sums) if sums else [], members


def norm(formula: Norm, views: Views, target: Target) -> Plan:
    rows = DenseRows(views, LIKE_X, target, is_grouped(views))
    norms = Norms(rows, as_rows(views.get("weight")), "dy" in views, "dweight" in views)
    blocks = norms.blocks()
    launches, members = row_sums(formula, norms, blocks)
    # Going forward with the gate before the norm, a thread keeps x f(gate), so decoding again saves no registers.
    recomputes = blocks.recomputes and (norms.is_backward or not formula.gate_before_norm)
    dweight = _dweight_of_band(rows, views.get("dweight"), blocks)
    members["dweight_of_band"] = fields.matrix(dweight, blocks.tiles.columns.chunk)
    members["zero"] = fields.integer(0) if recomputes else ABSENT  # for forget_decoded in norm_terms.cuh
    return rows.plan(*launches, launch("norm", formula, norms, blocks, members), sums_columns=norms.sums_columns)
