"""An activation's arrays as the kernels take them: the host's half of kernels/formula.cuh."""

import math
from collections.abc import Mapping

from ..._core.arrays import VECTOR_BYTES, Shape, View, Views, ceil_div, dense_strides
from ..._core.dtypes import math_dtype
from ..._core.plan import Launch, Plan, Target
from ..._cuda import fields, groups, tiling
from ..._cuda.fields import ABSENT, C_TYPES, Field
from ..._cuda.tiling import Bands, Columns, Tiling
from ..._cuda.workspace import Workspace
from .formula import Formula
from .parameters import Functors, parameters_in, per_expert

_LIKE_X = ("x", "up", "dx", "dup", "saved_x", "saved_up")
_LIKE_Y = ("y", "dy", "data")
_RESULTS = frozenset({"y", "dx", "dup", "saved_x", "saved_up", "data", "scale"})
_PER_ROW = ("row_scale", "row_mask", "drow_scale")
_BIASES = ("bias", "up_bias", "dbias", "dup_bias")
_REGISTERS = 1 << 16  # of a multiprocessor
_MOST_HELD = 64  # values of parameters and of their sums that a thread keeps, where it has a choice
LIVE_WAVES = 1  # of blocks that share the live rows. More would even out slow multiprocessors, but slow an empty call
LIVE_BYTES_IN_FLIGHT = 32 << 10  # a multiprocessor whose threads load less than this at a time prefetches too


class Operands:
    """Every array with rows is reduced to the same few outer axes, and every bias to [experts, W]."""

    def __init__(
        self, formula: Formula, views: Views, kept: frozenset[str], target: Target, *, may_flatten: bool = True
    ) -> None:
        self.formula, self.target = formula, target
        self.workspace = Workspace()
        self.preparation: list[Launch] = []
        x = views["x"]
        self.math = math_dtype(formula.x_dtype or x.dtype)
        self.is_packed = formula.gated and "up" not in views
        self.given = views
        outer = x.shape[:-1]
        self.rows, self.rough_rows = math.prod(outer), tiling.rough_rows(outer)
        self.x_width = x.shape[-1] if x.shape else 1
        self.width = self.x_width // 2 if self.is_packed else self.x_width
        self.stretches = bool(outer)
        self.has_padding = not Formula.integer_inputs.isdisjoint(views)

        by_row = {name: v.with_columns() for name, v in views.items() if name in _LIKE_X + _LIKE_Y + ("scale",)}
        by_row |= {name: _per_row(v, outer) for name, v in views.items() if name in _PER_ROW}
        self.outer, self.views = tiling.merge_outer_axes(outer, by_row)
        if may_flatten and len(by_row) == len(views):
            self._flatten()
        self.biases = {name: per_expert(v) for name, v in views.items() if name in _BIASES}
        self.parameters = parameters_in(formula, views)
        self.is_per_expert = any(len(views[name].shape) == 2 for name in (*self.biases, *self.parameters))
        self.held_per_column = sum(p.values_held for p in self.parameters.values() if p.has_columns)
        self.stretches = self.stretches and ("group_sizes" in views or self.has_plain_bands)
        self.counts = views.get("row_counts") or views.get("group_sizes")
        self.slab_rows = x.shape[-2] if "row_counts" in views else 0
        # Whether no padding row of a result with columns need be written.
        self.skips_padding = bool(self.counts and self.rows and kept) and kept >= views.keys() & _RESULTS

    def _flatten(self) -> None:
        """Dense rows that share nothing are one long row, which has no misaligned starts and only one tail."""
        is_dense = all(v.strides == (self.width * v.itemsize, v.itemsize) for v in self.views.values())
        if is_dense and not self.is_packed and self.width % 8:
            self.width = self.x_width = self.rows * self.width
            self.rows, self.rough_rows, self.outer, self.stretches = 1, 1, (1,), False
            self.views = {name: v.reshaped((1, self.width), (0, v.itemsize)) for name, v in self.views.items()}

    @property
    def is_transposed(self) -> bool:
        *_, row_stride, column_stride = (x := self.views["x"]).strides
        return abs(row_stride) == x.itemsize < abs(column_stride)

    def columns(self, vectors: int = 1) -> Columns:
        """Each thread takes `vectors` 16-byte vectors' worth of x, or with 0 a single access."""
        one_vector = VECTOR_BYTES // max(self.views["x"].itemsize, 2)
        while one_vector > 1 and one_vector * self.held_per_column > _MOST_HELD:
            one_vector //= 2
        like_x = [v for name, v in self.views.items() if name in _LIKE_X]
        chunk = tiling.common_chunk([v for name, v in self.views.items() if name in _LIKE_Y] or like_x, one_vector)
        run = self.formula.interleave
        woven = min(chunk, max(tiling.common_chunk(like_x, one_vector) // 2, 1))
        if run and woven % run == 0:
            chunk = woven
        else:
            halves = [half for v in like_x for half in self._halves(v)] if self.is_packed else like_x
            chunk = math.gcd(min(chunk, tiling.common_chunk(halves, one_vector)), run or 0)
        return Columns.spread(self.width, chunk, one_vector * vectors)

    def _halves(self, packed: View) -> tuple[View, View]:
        first, second = packed, packed.from_column(self.formula.interleave or self.width)
        return (first, second) if self.formula.gate_first else (second, first)

    def pair(self, first: View | None, second: View | None, chunk: int) -> Field:
        """Arrays laid out like x and up."""
        run, map = self.formula.interleave, fields.SAME_COLUMN
        if first is None and second is None:
            return ABSENT
        if self.is_packed and first is not None:
            if run and chunk % run == 0 and chunk * max(self.views["x"].itemsize, 2) < VECTOR_BYTES:
                packed = fields.matrix(first, 2 * chunk)
                return fields.record("Woven", [packed, run, self.formula.gate_first], packed)
            first, second = self._halves(first)
            if run:
                map = fields.record("Alternating", [], fields.divisor(run))
        members = fields.matrix(first, chunk), fields.matrix(second, chunk), map
        return fields.record("Pair", members, map, *members[:2])

    @property
    def _reads(self) -> list[View]:
        return [self.views[name] for name in ("x", "x" if self.is_packed else "up", "dy") if name in self.views]

    def prefetching(self, tiles: Tiling) -> Tiling:
        """Where a thread's loads are short, or it has just one."""
        if self.has_padding or self.formula.interleave:
            return tiles
        reads = self._reads
        if tiling.has_short_loads(tiles, reads):
            return tiling.prefetching(tiles, self.rough_rows, reads, self.target.prefetch_bytes)
        if len(reads) == tiles.columns.chunks == 1:
            return tiling.prefetching(tiles, self.rough_rows, reads, self.target.prefetch_bytes // 2)
        return tiles

    @property
    def has_plain_bands(self) -> bool:
        return not self.is_per_expert and self.given.keys().isdisjoint(("group_sizes", "row_counts"))

    def over_live_rows(self, tiles: Tiling, resident: int) -> Tiling:
        """For `skips_padding`: a grid that fills the card once, whatever the buffer's capacity."""
        target, resident = self.target, self.leaving_room_for_parameters(resident, tiles.columns)
        _, blocks = tiles.launch_bounds(resident // 2 if self.math == "float64" else resident)
        processors = target.processors or ceil_div(target.summing_blocks, 2)  # JAX has no `out`, and never gets here
        tiles = tiling.resident_bands(tiles, LIVE_WAVES * processors * blocks, self.rough_rows)
        in_flight = resident * tiles.columns.chunk * sum(view.itemsize for view in self._reads)
        if target.prefetch_bytes and in_flight < LIVE_BYTES_IN_FLIGHT and "row_mask" not in self.given:
            return tiles._replace(ahead=tiles.interleaved * tiles.down)
        return tiles

    def crosses_slabs(self, tiles: Tiling) -> bool:
        """Whether the bands run through several slabs, which are too short for a band each."""
        is_short = tiles.height > self.slab_rows > 0 or (self.slab_rows > 0 and tiles.interleaved > 0)
        return is_short and not self.is_per_expert and not (self.skips_padding and tiles.interleaved)

    def _slab_mask(self, tiles: Tiling) -> Field:
        return groups.slab_mask(self.given["row_counts"], self.slab_rows) if self.crosses_slabs(tiles) else ABSENT

    def bands(self, tiles: Tiling, *, sums_per_expert: bool = False) -> Bands:
        """Call once. Unless the bands are plain or interleaved, their height must be a power of two."""
        if self.has_plain_bands or self.crosses_slabs(tiles):
            return tiling.plain_bands(tiles)
        if self.counts and self.skips_padding:
            if tiles.interleaved:
                is_few = math.prod(self.counts.shape) <= groups.FEW_GROUPS and tiles.threads >= tiling.WARP
                offsets = None if is_few else self._offsets(self.counts)
                return groups.live_rows(self.counts, offsets, self.slab_rows, self.is_per_expert, tiles)
            if sums_per_expert and not 0 < self.slab_rows <= tiles.height:
                offsets = self._offsets(self.counts)
                return groups.live_group_bands(offsets, self.slab_rows, tiles, self.rows, self.target.busy_blocks)
        if "group_sizes" not in self.given:
            *slabs, slab_rows, _ = self.given["x"].shape
            return groups.slab_bands(self.counts, math.prod(slabs), slab_rows, tiles.height)
        offsets = self._offsets(self.given["group_sizes"])
        if self.is_per_expert:
            return groups.group_bands(offsets, tiles.height)
        return tiling.even_bands(tiles.height, fields.values(offsets.from_column(offsets.shape[0] - 1)))

    def _offsets(self, counts: View) -> View:
        launch, offsets = groups.offsets_of(counts, self.workspace, self.index_type, slab_rows=self.slab_rows)
        self.preparation.append(launch)
        return offsets

    @property
    def index_type(self) -> str:
        return tiling.index_type(self.target, self.rough_rows, self.x_width)

    def launch(
        self,
        name: str,
        tiles: Tiling,
        bands: Bands,
        members: Mapping[str, Field],
        constants: Mapping[str, bool | int | str],
        *,
        types: Mapping[str, str] | None = None,
        shared_bytes: int = 0,
        resident: int = 1024,
        partials: Mapping[str, View] = {},
    ) -> Launch:
        """The kernel `name`, with what the formula needs and its own `members` and `constants`.

        `resident` is for a call without parameter arrays. `partials` take the parts of those arrays' gradients.
        """
        formula, views, math, chunk = self.formula, self.views, self.math, tiles.columns.chunk
        functors = Functors(self.parameters, partials, math, chunk)
        (function, functor), (up_function, up_functor) = functors.of_gate(formula), functors.of_up(formula)
        scale = fields.values(views.get("row_scale"))
        if formula.scale is not None:
            scale = fields.constant(formula.scale, math)
        return tiling.launch_tiles(
            name,
            tiles,
            bands,
            self.outer,
            types={"Math": C_TYPES[math], "Index": self.index_type, **(types or {})},
            constants={
                "gated": formula.gated,
                "takes_up": function.takes_up,
                "clamp": f"Clamp::{'none' if formula.limit is None else formula.clamp_at}",
                "has_gate_bias": "bias" in self.biases,
                "has_up_bias": ("bias" if self.is_packed else "up_bias") in self.biases,
                "has_padding": self.has_padding,
                **constants,
            },
            members={
                "x": self.pair(views["x"], views.get("up"), chunk),
                "dy": fields.matrix(views.get("dy"), chunk),
                "bias": self.pair(self.biases.get("bias"), self.biases.get("up_bias"), chunk),
                "scale": scale,
                "mask": fields.values(views.get("row_mask")),
                "slab_mask": self._slab_mask(tiles),
                "function": functor,
                "up_function": up_functor,
                "limit": fields.real(formula.limit, math) if formula.limit else ABSENT,
                "offset": fields.real(formula.offset, math) if formula.offset else ABSENT,
                **members,
            },
            functions=(function, up_function),
            shared_bytes=shared_bytes,
            resident=self.leaving_room_for_parameters(resident, tiles.columns),
        )

    def leaving_room_for_parameters(self, resident: int, columns: Columns) -> int:
        """Fewer resident threads, so that each has a register more for every value that it holds for them."""
        held = sum(p.values_held * (columns.per_thread if p.has_columns else 1) for p in self.parameters.values())
        return _REGISTERS * resident // (_REGISTERS + held * resident)

    def plan(self, *launches: Launch, stretches: bool = True) -> Plan:
        return Plan((*self.preparation, *launches), self.rows, self.workspace.size, stretches and self.stretches)


def _per_row(view: View, outer: Shape) -> View:
    if view.shape[: len(outer)] == outer:
        return view.reshaped(outer, view.strides[: len(outer)])
    return view.reshaped(outer, dense_strides(outer, view.strides[0] if view.shape else 0))
