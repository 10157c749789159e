"""Groups of rows whose sizes only the GPU knows: experts, and packed sequences."""

import math

from .._core.arrays import View, ceil_div, next_power_of_two
from .._core.plan import Launch
from . import fields
from .fields import Field
from .tiling import MAX_THREADS, ROW_SUM_BYTES, WARP, Bands, Tiling, merge_outer_axes
from .workspace import Workspace

FEW_GROUPS = 512  # up to here, each block adding up the counts for itself is quicker than a launch that does it once
_BATCH = 8  # counts that a thread adds up at a time


def flat_counts(counts: View) -> Field:
    """Counts of any rank, which a kernel reads as if they were one-dimensional."""
    sizes, merged = merge_outer_axes(counts.shape, {"counts": counts})
    members = fields.outer(sizes), fields.values(merged["counts"])
    return fields.record("Flattened", members, *members) if len(sizes) > 1 else members[1]


def offsets_of(
    counts: View, workspace: Workspace, index: str, *, are_offsets: bool = False, slab_rows: int = 0
) -> tuple[Launch, View]:
    """A launch that turns sizes, or a user's offsets, into offsets within bounds; and the array that it fills.

    No size counts for more than `slab_rows`, unless that is 0.
    """
    groups = math.prod(counts.shape) - are_offsets
    offsets = workspace.take((groups + 1,), "int32" if index == "i32" else "int64")
    warps = 1 if groups <= FEW_GROUPS else min(ceil_div(groups, WARP * _BATCH), MAX_THREADS // WARP)
    kernel, parts = fields.specialise(
        "group_offsets",
        types={},
        constants={"are_ends": are_offsets, "several_warps": warps > 1},
        fields={
            "counts": flat_counts(counts.from_column(1) if are_offsets else counts),
            "offsets": fields.values(offsets),
            "groups": fields.integer(groups),
            "per_warp": fields.integer(ceil_div(groups, warps)),
            "most": fields.integer(slab_rows) if slab_rows else fields.ROW_COUNT,
            "rows": fields.ROW_COUNT,
        },
        launch_bounds=(MAX_THREADS if warps > 1 else WARP, 1),
    )
    return Launch(kernel, parts, lambda _: 1, (WARP * warps, 1), 8 * warps * (warps > 1)), offsets


def band_count(rows: int, groups: int, height: int) -> int:
    """Enough bands for any sizes: each group, and the padding, may cut one band in two."""
    return rows // height + groups + 1


def group_bands(offsets: View, height: int) -> Bands:
    """`height` must be a power of two."""
    groups, values = offsets.shape[0] - 1, fields.values(offsets)
    numbers = height.bit_length() - 1, groups, (1 << groups.bit_length()) >> 1
    field = fields.record("GroupBands", [values], *map(fields.integer, numbers), values)
    return Bands(field, lambda rows: band_count(rows, groups, height), groups, field)


def slab_bands(counts: View | None, slabs: int, slab_rows: int, height: int, least: int = 0) -> Bands:
    """Bands within each slab, at least `least` of them."""
    per_slab, values = max(ceil_div(slab_rows, height), least), fields.ABSENT if counts is None else flat_counts(counts)
    sizes = fields.integer(height), fields.integer(slab_rows), fields.divisor(per_slab)
    return Bands(fields.record("SlabBands", [values], *sizes, values), lambda _: slabs * per_slab, slabs)


def slab_mask(counts: View, slab_rows: int) -> Field:
    values = flat_counts(counts)
    return fields.record("SlabMask", [values], fields.divisor(slab_rows), values)


def live_rows(counts: View, offsets: View | None, slab_rows: int, per_expert: bool, tiles: Tiling) -> Bands:
    """For `tiling.resident_bands`. Without `offsets`, each block makes its own. Packed groups have 0 `slab_rows`."""
    groups = math.prod(counts.shape)
    if offsets is None:
        values, batch = flat_counts(counts), min(next_power_of_two(ceil_div(groups, WARP)), _BATCH)
        source, shared_bytes = fields.record("OwnOffsets", [values, batch], values), ROW_SUM_BYTES + 8 * (groups + 1)
    else:
        values = fields.values(offsets)
        source, shared_bytes = fields.record("PreparedOffsets", [values], values), 0
    numbers = map(fields.integer, (groups, next_power_of_two(groups) // 2, slab_rows))
    members = fields.divisor(tiles.interleaved), *numbers, source
    field = fields.record("LiveRows", [source, slab_rows > 0, per_expert], *members)
    return Bands(field, lambda _: tiles.interleaved, shared_bytes=shared_bytes)
