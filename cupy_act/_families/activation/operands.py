"""An activation's arrays as the kernels take them: the host's half of kernels/formula.cuh."""

import math
from collections.abc import Mapping

from ..._core.arrays import VECTOR_BYTES, Shape, View, Views, ceil_div, dense_strides
from ..._core.dtypes import math_dtype
from ..._core.plan import Launch, Plan, Target
from ..._cuda import fields, groups, short_rows, tiling, transposing
from ..._cuda.fields import ABSENT, C_TYPES, Field
from ..._cuda.tiling import Bands, Columns, Tiling
from ..._cuda.workspace import Workspace
from .formula import SAVED_DTYPE, Formula
from .parameters import Functors, parameters_in

_LIKE_X = ("x", "up", "dx", "dup", "saved_x", "saved_up")
_LIKE_Y = ("y", "dy", "data")
_RESULTS = frozenset({"y", "dx", "dup", "saved_x", "saved_up", "data", "scale"})
_PER_ROW = ("row_scale", "row_mask", "drow_scale")
_BIASES = ("bias", "up_bias", "dbias", "dup_bias")
_MOST_HELD = 64  # a thread takes fewer columns rather than keep more values of parameters and of their sums
_SHORT_ROWS_FROM = 4  # times `Target.busy_blocks`: smaller calls gain nothing from windows of short rows

# Threads on a multiprocessor, in a kernel with windows. Those of a transposed array go by the registers of its loads.
SHORT_ROWS_RESIDENT, SHORT_ROWS_BACKWARD_RESIDENT = 1280, 1024
LIGHT_WINDOW_REGISTERS, LIGHT_WINDOW_RESIDENT = 16, 1536  # up to this many registers, and only going forward
WINDOW_REGISTERS, WINDOW_RESIDENT = 32, 1024
HEAVY_WINDOW_RESIDENT = 768


class Operands:
    """One call's arrays, arranged for a kernel, and the workspace and the launches that must come before it.

    `given` has the arrays as they came. `views` has those with rows, all reduced to the same few outer axes, and
    `biases` has each bias as [experts, W].
    """

    def __init__(
        self,
        formula: Formula,
        views: Views,
        kept: frozenset[str],
        target: Target,
        *,
        workspace: Workspace | None = None,
        may_flatten: bool = True,
        as_given: bool = False,
    ) -> None:
        """With `as_given`, rows keep their numbers, every row is visited, and no array goes through shared memory."""
        self.formula, self.target, self.workspace = formula, target, workspace or Workspace()
        self.preparation: list[Launch] = []
        self._offsets: View | None = None
        if "dy" in views:  # an x of one byte was saved as FP8
            codes = [name for name in ("x", "up") if name in views and views[name].itemsize == 1]
            views = {**views, **{name: views[name]._replace(dtype=SAVED_DTYPE) for name in codes}}
        x = views["x"]
        self.math = math_dtype(formula.x_dtype or x.dtype)
        self.is_packed = formula.gated and "up" not in views
        self.given = views
        self.biases = {name: tiling.as_rows(v) for name, v in views.items() if name in _BIASES}
        self.parameters = parameters_in(formula, views)
        self.is_per_expert = any(len(views[name].shape) == 2 for name in (*self.biases, *self.parameters))
        self.held_per_column = sum(p.values_held for p in self.parameters.values() if p.has_columns)
        self.has_padding = not Formula.integer_inputs.isdisjoint(views)
        self.counts = views.get("row_counts") or views.get("group_sizes")
        self.slab_rows = x.shape[-2] if "row_counts" in views else 0

        by_row = {name: v.with_columns() for name, v in views.items() if name in _LIKE_X + _LIKE_Y + ("scale",)}
        by_row |= {name: _per_row(v, x.shape[:-1]) for name, v in views.items() if name in _PER_ROW}
        may_flatten &= not as_given
        self._arrange(by_row, may_flatten, as_given)
        if may_flatten and len(by_row) == len(views):
            self._flatten()
        self.transposed = [] if as_given else self._transposed(kept)
        self.short_rows = [] if as_given else self._short_rows()
        self.has_windows = bool(self.transposed or self.short_rows)
        # The kernel can skip the padding rows if all results keep theirs, unless it has windows, which cover all rows.
        writes_no_padding = bool(kept) and not as_given and kept >= views.keys() & _RESULTS
        self.skips_padding = bool(self.counts and self.rows) and writes_no_padding and not self.transposed

    def _arrange(self, by_row: dict[str, View], may_flatten: bool, as_given: bool) -> None:
        """Puts the axes in the first result's order in memory, as far as their meaning allows."""
        lead = next(name for name in ("dx", "dup", "y", "data", "x") if name in by_row)
        wide, given = [name for name in by_row if name in _LIKE_X + _LIKE_Y], by_row[lead]
        has_axes = self.is_packed or self.biases or self.held_per_column or self.is_per_expert or self.counts
        if may_flatten and not has_axes and len(wide) == len(by_row):
            by_row = transposing.sorted_elements(by_row, lead)
        *outer, self.x_width = by_row["x"].shape
        self.width = self.x_width // 2 if self.is_packed else self.x_width
        self.rows, self.rough_rows = math.prod(outer), tiling.rough_rows(tuple(outer))
        self.outer, self.views = tiling.merge_outer_axes(tuple(outer), by_row)
        in_given_order = self.views
        if not (self.counts or self.is_per_expert or as_given):  # these depend on a row's number
            self.outer, self.views = transposing.sorted_rows(by_row, lead, wide)
        is_unmoved = by_row[lead] == given and self.views == in_given_order
        self.stretches = bool(outer) and is_unmoved and ("group_sizes" in self.given or self.has_plain_bands)

    def _transposed(self, kept: frozenset[str]) -> list[View]:
        """The transposed arrays, which go through windows. A window is stored whole, so none is used for kept rows."""
        found: list[View] = []
        for name, view in self.views.items():
            can_pass = name in (*_LIKE_X, "y", "dy") and not (name in kept and self.has_padding)
            if can_pass and transposing.adjacent_axis(view) == len(self.outer) - 1 and self.rows * self.width:
                found += self._halves(view) if self.is_packed and name in _LIKE_X else [view]
        self.stretches &= not found
        return found

    def _short_rows(self) -> list[View]:
        """The arrays that go through windows because their rows are short: all that have columns, or none."""
        if self.has_padding or self.is_per_expert or self.formula.interleave or "data" in self.views:
            return []
        wide, columns = [view for name, view in self.views.items() if name in _LIKE_X + _LIKE_Y], self.columns()
        is_large = (
            self.rough_rows * columns.threads >= _SHORT_ROWS_FROM * tiling.BLOCK_THREADS * self.target.busy_blocks
        )
        return wide if is_large and not self.held_per_column and short_rows.are_short(columns, wide) else []

    def _flatten(self) -> None:
        """Makes dense, unaligned rows of an elementwise call one long row, which has an aligned start and one tail."""
        is_dense = all(v.strides == (self.width * v.itemsize, v.itemsize) for v in self.views.values())
        if is_dense and not self.is_packed and self.width % 8:
            self.width = self.x_width = self.rows * self.width
            self.rows, self.rough_rows, self.outer, self.stretches = 1, 1, (1,), False
            self.views = {name: v.reshaped((1, self.width), (0, v.itemsize)) for name, v in self.views.items()}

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

    def windowed(self, columns: Columns | None = None, *, sums_rows: bool = False, sums_down: bool = False) -> Tiling:
        """The tiles of a call that `has_windows`, with sums along each row or down the columns if it has those."""
        if self.short_rows:
            return short_rows.windowed(self.columns(), sums_down)
        columns = columns or transposing.window_columns(self.width, self.columns().chunk)
        least_across = tiling.narrow(columns, 1, self.rows, self.target).across if sums_rows else 1
        tiles = transposing.windowed(columns, self.transposed, least_across, is_alone=len(self._reads) == 1)
        return transposing.stacked(tiles, self.rows) if self.has_plain_bands and not sums_down else tiles

    def _windows(self, tiles: Tiling) -> transposing.Windows | short_rows.Windows:
        if self.short_rows:
            return short_rows.Windows(self.short_rows, tiles)
        band_starts = self.slab_rows or (self.given["x"].shape[-2] if self.is_per_expert else 0)
        is_cut_anywhere = self.is_per_expert and "group_sizes" in self.given
        return transposing.Windows(self.transposed, tiles, 1 if is_cut_anywhere else band_starts)

    def matrix(self, name: str, tiles: Tiling) -> Field:
        """The field for an array that is shaped like y."""
        return self._windows(tiles).matrix(self.views.get(name))

    def pair(self, first: View | None, second: View | None, tiles: Tiling) -> Field:
        """The field for a gate and an up that are laid out like x and up. If x is packed, `first` holds both."""
        run, map, chunk = self.formula.interleave, fields.SAME_COLUMN, tiles.columns.chunk
        windows = self._windows(tiles)
        if first is None and second is None:
            return ABSENT
        if self.is_packed and first is not None:
            whole, (first, second) = first, self._halves(first)
            is_short = chunk * max(self.views["x"].itemsize, 2) < VECTOR_BYTES
            if run and chunk % run == 0 and is_short and first not in windows:
                packed = fields.matrix(whole, 2 * chunk)
                return fields.record("Woven", [packed, run, self.formula.gate_first], packed)
            if run:
                map = fields.record("Alternating", [], fields.divisor(run))
        members = windows.matrix(first), windows.matrix(second), map
        return fields.record("Pair", members, map, *members[:2])

    @property
    def _reads(self) -> list[View]:
        return [self.views[name] for name in ("x", "x" if self.is_packed else "up", "dy") if name in self.views]

    def prefetching(self, tiles: Tiling) -> Tiling:
        """Adds a prefetch where a thread's loads are short, or it has just one."""
        if self.has_padding or self.formula.interleave or tiles.window:
            return tiles
        reads = self._reads
        if tiling.has_short_loads(tiles, reads):
            return tiling.prefetching(tiles, self.rough_rows, reads, self.target.prefetch_bytes)
        if len(reads) == tiles.columns.chunks == 1:
            return tiling.prefetching(tiles, self.rough_rows, reads, self.target.prefetch_bytes // 2)
        return tiles

    @property
    def has_plain_bands(self) -> bool:
        """Whether bands may begin at any row, since the call has neither counts nor anything per expert."""
        return not self.is_per_expert and self.given.keys().isdisjoint(("group_sizes", "row_counts"))

    def over_live_rows(self, tiles: Tiling, resident: int, waves: int = 1) -> Tiling:
        """For `skips_padding`: a grid that fills the card a fixed number of times, whatever the buffer's capacity."""
        target, resident = self.target, self.leaving_room_for_parameters(resident, tiles.columns)
        _, blocks = tiles.launch_bounds(tiling.resident_in(C_TYPES[self.math], resident))
        processors = target.processors or ceil_div(target.summing_blocks, 2)  # JAX has no `out`, and never gets here
        return tiling.resident_bands(tiles, waves * processors * blocks, self.rough_rows)

    def crosses_slabs(self, tiles: Tiling) -> bool:
        """Whether the bands run through several slabs, which are too short for a band each."""
        is_short = tiles.height > self.slab_rows > 0 or (self.slab_rows > 0 and tiles.interleaved > 0)
        return is_short and not self.is_per_expert and not (self.skips_padding and tiles.interleaved)

    def _slab_mask(self, tiles: Tiling) -> Field:
        return groups.slab_mask(self.given["row_counts"], self.slab_rows) if self.crosses_slabs(tiles) else ABSENT

    def take_offsets_for(self, tiles: Tiling) -> View | None:
        """The groups' offsets, if the bands of these tiles read them from the workspace."""
        if not self.counts or self.crosses_slabs(tiles):
            return None
        if self.skips_padding and tiles.interleaved:  # each block adds up a few counts for itself
            are_read = math.prod(self.counts.shape) > groups.FEW_GROUPS or tiles.threads < tiling.WARP
        else:
            are_read = "group_sizes" in self.given
        return self.take_offsets(self.counts) if are_read else None

    def bands(self, tiles: Tiling, offsets: View | None) -> Bands:
        """The bands for these tiles. Unless they are plain or interleaved, their height must be a power of two."""
        if self.has_plain_bands or self.crosses_slabs(tiles):
            return tiling.plain_bands(tiles)
        if self.counts and self.skips_padding and tiles.interleaved:
            return groups.live_rows(self.counts, offsets, self.slab_rows, self.is_per_expert, tiles)
        if offsets is None:
            *slabs, slab_rows, _ = self.given["x"].shape
            return groups.slab_bands(self.counts, math.prod(slabs), slab_rows, tiles.height)
        if self.is_per_expert:
            return groups.group_bands(offsets, tiles.height)
        return tiling.even_bands(tiles.height, fields.values(offsets.from_column(offsets.shape[0] - 1)))

    def take_offsets(self, counts: View) -> View:
        """Each group's first row. The first call takes workspace for them, and adds their launch to `preparation`."""
        if self._offsets is None:
            launch, self._offsets = groups.offsets_of(counts, self.workspace, self.index_type, slab_rows=self.slab_rows)
            self.preparation.append(launch)
        return self._offsets

    @property
    def index_type(self) -> str:
        return tiling.index_type(self.target, self.rough_rows, self.x_width)

    def window_resident_threads(self, tiles: Tiling) -> int:
        """The threads to fit on a multiprocessor. Each loads its share of the windows at once, into registers."""
        windows, values = self._windows(tiles), tiles.columns.per_thread * tiles.window // tiles.down
        if isinstance(windows, short_rows.Windows):
            return SHORT_ROWS_BACKWARD_RESIDENT if "dy" in self.views else SHORT_ROWS_RESIDENT
        accesses = [windows.access(view) for view in self.transposed if view.name in ("x", "up", "dy")]
        direct = len(self._reads) - len(accesses)
        registers = sum(values // min(n, 2) for n in accesses + [tiles.columns.chunk] * direct)
        registers *= max(self.views["x"].itemsize // 2, 1)
        if registers <= LIGHT_WINDOW_REGISTERS and "dy" not in self.views:
            return LIGHT_WINDOW_RESIDENT
        return WINDOW_RESIDENT if registers <= WINDOW_REGISTERS else HEAVY_WINDOW_RESIDENT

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
        resident: int = tiling.RESIDENT,
        partials: Mapping[str, View] = {},
    ) -> Launch:
        """The kernel `name`, with what the formula needs and its own `members` and `constants`.

        `resident` is for a call without parameter arrays. `partials` take the partial sums of those arrays' gradients.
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
                "window": tiles.window,
                "window_columns": tiles.window and tiles.across * tiles.columns.per_thread,
                "turns": tiles.window // tiles.down,
                "is_tall": tiles.height > tiles.window > 0,
                **constants,
            },
            members={
                "x": self.pair(views["x"], views.get("up"), tiles),
                "dy": self.matrix("dy", tiles),
                "bias": self.pair(self.biases.get("bias"), self.biases.get("up_bias"), tiles),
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
            shared_bytes=max(shared_bytes, self._windows(tiles).shared_bytes),
            resident=self.leaving_room_for_parameters(resident, tiles.columns),
        )

    def leaving_room_for_parameters(self, resident: int, columns: Columns) -> int:
        """Lowers `resident`, so that each thread has one more register for each parameter or sum that it holds."""
        held = sum(p.values_held * (columns.per_thread if p.has_columns else 1) for p in self.parameters.values())
        return tiling.REGISTERS * resident // (tiling.REGISTERS + held * resident)

    def plan(self, *launches: Launch, stretches: bool = True) -> Plan:
        return Plan((*self.preparation, *launches), self.rows, self.workspace.size, stretches and self.stretches)


def _per_row(view: View, outer: Shape) -> View:
    """An array with a value for each row, or one for all, in the shape of the outer axes."""
    if view.shape[: len(outer)] == outer:
        return view.reshaped(outer, view.strides[: len(outer)])
    return view.reshaped(outer, dense_strides(outer, view.strides[0] if view.shape else 0))
