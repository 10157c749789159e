"""What the plans of the norms and the decay gate share: arrays shaped like x, without experts or padding rows."""

import math
from collections.abc import Collection, Mapping, Sequence

from .._core.arrays import VECTOR_BYTES, View, Views, ceil_div, memory_order, round_up
from .._core.dtypes import ITEMSIZE, math_dtype
from .._core.functions import Function
from .._core.plan import Launch, Plan, Target
from .._cuda import fields, tiling, transposing
from .._cuda.fields import C_TYPES, Field
from .._cuda.tiling import Columns, Tiling
from .._cuda.workspace import Workspace

# Where memory runs down the columns, a warp covers several rows, so that its loads share sectors.
TRANSPOSED_LANES = 2  # threads along a row
BACKWARD_TRANSPOSED_LANES = 4  # the same in an elementwise backward pass, which has more arrays that are not transposed
ODD_TRANSPOSED_LANES = 16  # the same where results are stored as single elements, so that a store fills a sector
TRANSPOSED_VECTORS = 2  # 16-byte vectors of columns for each thread, in an elementwise forward pass
_MOST_LANES_WITH_VECTORS = 4  # with more threads along a row, their chunks are single columns

# Short rows of a result share sectors. So they keep their order, if rows that are adjacent in x stay this close.
_SHORT_ROW_BYTES, _MOST_ROWS_BETWEEN = 128, 16


def _runs_down(view: View, outer_rank: int) -> bool:
    """Whether neighbours in some outer axis lie closer together than those in a row."""
    outer = zip(view.shape[:outer_rank], view.strides, strict=False)
    return any(size > 1 and 0 < abs(stride) < abs(view.strides[-1]) for size, stride in outer)


class DenseRows:
    """One call's arrays. If `is_grouped`, x is [..., groups, width], and `rows` counts the rows of one group."""

    def __init__(
        self,
        views: Views,
        like_x: Collection[str],
        target: Target,
        is_grouped: bool = False,
        *,
        workspace: Workspace | None = None,
        as_given: bool = False,
    ) -> None:
        """`as_given` keeps the rows' numbers, whatever their order in memory."""
        x = views["x"]
        self.target, self.workspace, self.math = target, workspace or Workspace(), math_dtype(x.dtype)
        outer, self.width = x.shape[: -1 - is_grouped], x.shape[-1]
        self.is_grouped, self.groups = is_grouped, max(x.shape[-2], 1) if is_grouped else 1
        self.rows = math.prod(outer) if math.prod(x.shape[:-1]) else 0
        self.rough_rows, self._names = tiling.rough_rows(outer), like_x
        by_row = {name: views[name].with_columns() for name in like_x if name in views}

        transposed = [view for view in by_row.values() if _runs_down(view, len(outer))]
        is_large = self.rough_rows * self.groups * self.width >= target.busy_blocks * tiling.BLOCK_THREADS
        self.is_transposed = bool(transposed) and is_large and self.rows > 0 and not as_given
        order = tuple(range(len(outer)))
        if self.is_transposed:
            stored = memory_order(outer, transposed[0].strides[: len(outer)])
            is_short = self.width * x.itemsize < _SHORT_ROW_BYTES
            if not (is_short and math.prod(outer[stored[-1] + 1 :]) <= _MOST_ROWS_BETWEEN):
                order = stored
        self._stretches = order[:1] == (0,)
        by_row = transposing.permuted(by_row, order)
        self._outer, self._views = tiling.merge_outer_axes(tuple(outer[axis] for axis in order), by_row)
        self.reads = [self._views[name] for name in ("x", "gate", "dy") if name in self._views]
        self.vector = VECTOR_BYTES // x.itemsize  # the columns in 16 bytes

    def columns(self, vectors: int = 1) -> Columns:
        return Columns.spread(self.width, tiling.common_chunk(self._views.values(), self.vector), self.vector * vectors)

    def transposed_tiles(self, vectors: int, lanes: int, chunk: int = 0) -> Tiling:
        """Tiles for transposed arrays: `lanes` threads across, each with up to `vectors` 16-byte vectors of columns."""
        chunk, down, strip = chunk or self.columns().chunk, tiling.BLOCK_THREADS // lanes, min(lanes, tiling.WARP)
        chunks = max(min(self.vector * vectors // chunk, ceil_div(self.width, lanes * chunk)), 1)
        threads = round_up(max(ceil_div(self.width, chunk * chunks), 1), lanes)
        return Tiling(Columns(self.width, chunk, chunks, strip, threads), lanes, down, down, strip)

    def filled_transposed_tiles(self, vectors: int, lanes: int) -> Tiling:
        """Like `transposed_tiles`, but with more threads across if the rows are too few to fill a block."""
        lanes = max(lanes, tiling.BLOCK_THREADS // tiling.rows_down(1, self.rough_rows))
        return self.transposed_tiles(vectors, lanes, chunk=int(lanes > _MOST_LANES_WITH_VECTORS))

    def pointwise_transposed_tiles(self) -> Tiling:
        vectors, lanes = (
            (1, BACKWARD_TRANSPOSED_LANES) if "dy" in self._views else (TRANSPOSED_VECTORS, TRANSPOSED_LANES)
        )
        is_odd = self.columns().chunk == 1 and self.width >= 2 * tiling.WARP
        return self.filled_transposed_tiles(vectors, ODD_TRANSPOSED_LANES if is_odd else lanes)

    def prefetching(self, tiles: Tiling) -> Tiling:
        """Adds a prefetch if a thread's loads are short."""
        return self.prefetching_always(tiles) if tiling.has_short_loads(tiles, self.reads) else tiles

    def prefetching_always(self, tiles: Tiling) -> Tiling:
        return tiling.prefetching(tiles, self.rough_rows, self.reads, self.target.prefetch_bytes // self.groups)

    def launch(
        self,
        name: str,
        tiles: Tiling,
        members: Mapping[str, Field],
        *,
        constants: Mapping[str, bool | int] | None = None,
        functions: Sequence[Function] = (),
        sums_columns: bool = False,
        resident: int,
    ) -> Launch:
        arrays = {name: fields.matrix(self._views.get(name), tiles.columns.chunk) for name in self._names}
        sums_per_thread = tiles.columns.per_thread if sums_columns and tiles.down > 1 else 0
        columns = tiles.columns.threads * tiles.columns.per_thread if self.is_grouped else self.width
        index = tiling.index_type(self.target, self.rough_rows * self.groups, self.width, columns)
        return tiling.launch_tiles(
            name,
            tiles,
            tiling.plain_bands(tiles),
            self._outer,
            types={"Math": C_TYPES[self.math], "Index": index},
            members={**arrays, **members},
            constants=constants,
            functions=functions,
            shared_bytes=max(tiles.threads * sums_per_thread, 2 * tiling.WARP) * ITEMSIZE[self.math],
            resident=resident,
        )

    def plan(self, *launches: Launch, sums_columns: bool) -> Plan:
        stretches = self._stretches and not sums_columns and not self.workspace.size
        return Plan((*launches, *self.workspace.add_up(self.target)), self.rows, self.workspace.size, stretches)
