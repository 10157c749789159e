"""The operands of a plan whose rows are all live: arrays shaped like x, and vectors along its last axis."""

import math
from collections.abc import Collection, Mapping, Sequence

from .._core.arrays import VECTOR_BYTES, View, Views
from .._core.dtypes import ITEMSIZE, math_dtype
from .._core.functions import Function
from .._core.plan import Launch, Plan, Target
from .._cuda import fields, tiling
from .._cuda.fields import C_TYPES, Field
from .._cuda.tiling import Columns, Tiling
from .._cuda.workspace import Workspace


def as_row(vector: View | None) -> View | None:
    return None if vector is None else vector.reshaped((1, *vector.shape), (0, *vector.strides)).with_columns()


class DenseRows:
    def __init__(self, views: Views, like_x: Collection[str], target: Target) -> None:
        x = views["x"]
        self.target, self.workspace, self.math = target, Workspace(), math_dtype(x.dtype)
        self.rows, self.rough_rows, self.width = math.prod(x.shape[:-1]), tiling.rough_rows(x.shape[:-1]), x.shape[-1]
        self._names, self._has_rows = like_x, len(x.shape) > 1
        by_row = {name: views[name].with_columns() for name in like_x if name in views}
        self._outer, self._views = tiling.merge_outer_axes(x.shape[:-1], by_row)

    def columns(self, vectors: int = 1) -> Columns:
        one_vector = VECTOR_BYTES // self._views["x"].itemsize
        return Columns.spread(self.width, tiling.common_chunk(self._views.values(), one_vector), one_vector * vectors)

    def prefetching(self, tiles: Tiling) -> Tiling:
        reads = [self._views[name] for name in ("x", "gate", "dy") if name in self._views]
        distance = self.target.prefetch_bytes if tiling.has_short_loads(tiles, reads) else 0
        return tiling.prefetching(tiles, self.rough_rows, reads, distance)

    def launch(
        self,
        name: str,
        tiles: Tiling,
        members: Mapping[str, Field],
        *,
        constants: Mapping[str, bool] | None = None,
        functions: Sequence[Function] = (),
        resident: int,
    ) -> Launch:
        arrays = {name: fields.matrix(self._views.get(name), tiles.columns.chunk) for name in self._names}
        sums_per_thread = tiles.columns.per_thread if self.workspace.sums and tiles.down > 1 else 0
        return tiling.launch_tiles(
            name,
            tiles,
            tiling.plain_bands(tiles),
            self._outer,
            types={"Math": C_TYPES[self.math], "Index": tiling.index_type(self.target, self.rough_rows, self.width)},
            members={**arrays, **members},
            constants=constants,
            functions=functions,
            shared_bytes=max(tiles.threads * sums_per_thread, 2 * tiling.WARP) * ITEMSIZE[self.math],
            resident=resident,
        )

    def plan(self, *launches: Launch) -> Plan:
        stretches = self._has_rows and not self.workspace.size
        return Plan((*launches, *self.workspace.add_up(self.target)), self.rows, self.workspace.size, stretches)
