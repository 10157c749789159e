"""Runs of rows whose bounds are on the GPU: experts, and packed sequences."""

from .._core.arrays import View
from .._core.plan import Launch
from . import fields
from .tiling import WARP, Bands
from .workspace import Workspace


def offsets_of(counts: View, workspace: Workspace, index: str, *, are_offsets: bool = False) -> tuple[Launch, View]:
    """The launch that makes sound offsets from any sizes, or from any offsets, and where it leaves them."""
    groups = counts.shape[0] - are_offsets
    offsets = workspace.take((groups + 1,), "int32" if index == "i32" else "int64")
    kernel, parts = fields.specialise(
        "group_offsets",
        types={},
        constants={"are_ends": are_offsets},
        fields={
            "counts": fields.values(counts.from_column(are_offsets)),
            "offsets": fields.values(offsets),
            "groups": fields.integer(groups),
            "rows": fields.ROW_COUNT,
        },
        launch_bounds=(WARP, 1),
    )
    return Launch(kernel, parts, lambda _: 1, (WARP, 1)), offsets


def band_count(rows: int, groups: int, height: int) -> int:
    """Enough for any sizes: each group, and the padding, may cut one band in two."""
    return rows // height + groups + 1


def group_bands(offsets: View, height: int) -> Bands:
    """`height` must be a power of two."""
    groups, values = offsets.shape[0] - 1, fields.values(offsets)
    numbers = height.bit_length() - 1, groups, (1 << groups.bit_length()) >> 1
    field = fields.record("GroupBands", [values], *map(fields.integer, numbers), values)
    return Bands(field, lambda rows: band_count(rows, groups, height), groups, field)
