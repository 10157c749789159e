"""Activations in NumPy, block by block."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ..._core.catalogue import soft_cap
from ..._core.dtypes import NUMPY, Array, math_dtype, name_of, rounded_once, to_float8
from ..._core.functions import function_of
from ..host_rows import BLOCK_ELEMENTS, HostRows, row_spans, spans
from .formula import SAVED_DTYPE, Formula

Rows = slice | Array
Columns = tuple[slice, slice]  # runs, and columns within each run


class Segment(NamedTuple):
    """One expert's rows. Those from `live_end` on are padding."""

    expert: int
    begin: int
    live_end: int
    end: int


class Factors(NamedTuple):
    gate: Array
    up: Array | None
    gate_curve: Iterator[Array]  # each yields its slope next
    up_curve: Iterator[Array] | None
    gate_is_clamped: Array | None
    up_is_clamped: Array | None

    def product(self, out: Array | None = None) -> Array:
        """In `out` if that saves a pass."""
        return self.gate if self.up is None else np.multiply(self.gate, self.up, out=out)


class Sheets:
    """A call's arrays as rows of [runs, run]: the one shape in which every layout's gates and ups are views."""

    def __init__(self, formula: Formula, arrays: Mapping[str, Array], kept: frozenset[str]) -> None:
        self.formula, self.arrays, self.kept = formula, arrays, kept
        x = np.atleast_1d(arrays["x"])
        self.math = NUMPY[math_dtype(formula.x_dtype or name_of(x.dtype))]
        self.is_packed = formula.gated and "up" not in arrays
        self.width = x.shape[-1] // 2 if self.is_packed else x.shape[-1]
        self.run = formula.interleave or self.width
        self.runs = self.width // self.run if formula.interleave else 1
        self.rows = math.prod(x.shape[:-1])
        self.x = self.pair("x", "up")
        self.bias = self.pair("bias", "up_bias")
        self.scale, self.mask = self.per_row("row_scale"), self.per_row("row_mask")

    def sheet(self, name: str) -> HostRows | None:
        if name not in self.arrays:
            return None
        array = np.atleast_1d(self.arrays[name])
        return HostRows(array.reshape(*array.shape[:-1], self.runs, self.run), array.ndim - 1)

    def pair(self, first: str, second: str) -> tuple[HostRows | None, HostRows | None]:
        if not self.is_packed or first not in self.arrays:
            return self.sheet(first), self.sheet(second)
        array = self.arrays[first]
        both = array.reshape(*array.shape[:-1], self.runs, 2, self.run)
        gate = 0 if self.formula.gate_first else 1
        return HostRows(both[..., gate, :], array.ndim - 1), HostRows(both[..., 1 - gate, :], array.ndim - 1)

    def per_row(self, name: str) -> HostRows | None:
        return HostRows.per_row(self.arrays[name], self.rows) if name in self.arrays else None

    def segments(self) -> Iterator[Segment]:
        arrays = self.arrays
        if "group_sizes" in arrays:
            begin = 0
            for expert, size in enumerate(arrays["group_sizes"].tolist()):
                end = min(begin + max(size, 0), self.rows)
                yield Segment(expert, begin, end, end)
                begin = end
            yield Segment(-1, begin, begin, self.rows)
        elif "row_counts" in arrays or any(arrays[name].ndim == 2 for name in arrays.keys() & {"bias", "up_bias"}):
            *slabs, size, _ = arrays["x"].shape
            for slab in range(math.prod(slabs)):
                count = min(max(int(arrays["row_counts"].flat[slab]), 0), size) if "row_counts" in arrays else size
                yield Segment(slab, slab * size, slab * size + count, (slab + 1) * size)
        else:
            yield Segment(0, 0, self.rows, self.rows)

    def column_blocks(self) -> Iterator[Columns]:
        for runs in row_spans(0, self.runs, self.run):
            for columns in spans(0, self.run, BLOCK_ELEMENTS):
                yield runs, columns

    def live_rows(self, segment: Segment, width: int | None = None) -> Iterator[Rows]:
        for rows in row_spans(segment.begin, segment.live_end, self.width if width is None else width):
            yield rows if self.mask is None else rows.start + np.flatnonzero(self.mask.read(rows))

    def padding_rows(self, width: int = 1) -> Iterator[Rows]:
        for segment in self.segments():
            if self.mask is not None:
                for rows in row_spans(segment.begin, segment.live_end, width):
                    yield rows.start + np.flatnonzero(self.mask.read(rows) == 0)
            yield from row_spans(segment.live_end, segment.end, width)

    def fill_padding(self, results: Mapping[str, tuple[HostRows | None, ...]]) -> None:
        sheets = [sheet for name, some in results.items() if name not in self.kept for sheet in some if sheet]
        for rows in self.padding_rows():
            for sheet in sheets:
                sheet.write(np.zeros(1, np.float32), rows)

    def read(self, sheet: HostRows, rows: Rows, *columns: slice) -> Array:
        return sheet.read(rows, *columns).astype(self.math, copy=False)

    def scaled(self, values: Array, rows: Rows, out: Array | None = None) -> Array:
        scale = self.formula.scale if self.scale is None else self.read(self.scale, rows)[:, None, None]
        return values if scale is None else np.multiply(values, scale, out=out)

    def factors(self, expert: int, rows: Rows, columns: Columns, spare: Array | None = None) -> Factors:
        """The gate may be built in `spare`, which saves a temporary."""
        formula, limit = self.formula, self.formula.limit
        clamp_at = None if limit is None else formula.clamp_at
        gates, ups = self.x
        assert gates is not None
        gate_is_clamped = up_is_clamped = up_curve = None

        def biased(values: Array, bias: HostRows | None) -> Array:
            return values if bias is None else values + self.read(bias, _bias_row(bias, expert), *columns)

        a = self.read(gates, rows, *columns)
        if clamp_at != "before_bias":
            a = biased(a, self.bias[0])
        if limit is not None and clamp_at != "after_activation":
            gate_is_clamped, a = a > limit, np.minimum(a, limit)
        if clamp_at == "before_bias":
            a = biased(a, self.bias[0])
        function = function_of(formula.function)
        gate_curve = function.curve(a, *formula.parameters, **({"out": spare} if function.takes_out else {}))
        gate = next(gate_curve)
        if limit is not None and clamp_at == "after_activation":
            gate_is_clamped, gate = gate > limit, np.minimum(gate, limit)
        if ups is None:
            return Factors(gate, None, gate_curve, None, None, None)

        u = self.read(ups, rows, *columns)
        if clamp_at != "before_bias":
            u = biased(u, self.bias[1])
        if limit is not None:
            up_is_clamped, u = np.abs(u) > limit, np.clip(u, -limit, limit)
        if clamp_at == "before_bias":
            u = biased(u, self.bias[1])
        if formula.up_cap is not None:
            up_curve = soft_cap(u, formula.up_cap)
            u = next(up_curve)
        up = u + formula.offset if formula.offset else u
        return Factors(gate, up, gate_curve, up_curve, gate_is_clamped, up_is_clamped)

    def blocks(self) -> Iterator[tuple[int, Rows, Columns]]:
        """Of the live rows, each with its expert."""
        for segment in self.segments():
            for rows in self.live_rows(segment):
                for columns in self.column_blocks():
                    yield segment.expert, rows, columns


def _bias_row(bias: HostRows, expert: int) -> slice:
    return slice(0, 1) if len(bias.array) == 1 else slice(expert, expert + 1)


def forward(formula: Formula, arrays: Mapping[str, Array], kept: frozenset[str]) -> None:
    sheets = Sheets(formula, arrays, kept)
    y = sheets.sheet("y")
    assert y is not None
    saved = sheets.pair("saved_x", "saved_up")
    is_in_place = any(np.may_share_memory(arrays["y"], arrays[name]) for name in ("x", "up") if name in arrays)
    for expert, rows, columns in sheets.blocks():
        for source, copy in zip(sheets.x, saved, strict=True):
            if source is not None and copy is not None:
                copy.write(to_float8(sheets.read(source, rows, *columns), SAVED_DTYPE), rows, *columns)
        target = y.view(sheets.math, rows, *columns)
        factors = sheets.factors(expert, rows, columns, None if is_in_place else target)
        values = sheets.scaled(factors.product(target), rows, target)
        if values is not target:
            y.write(values, rows, *columns)
    sheets.fill_padding({"y": (y,), "saved_x": saved})


class _Backward(Sheets):
    def __init__(self, formula: Formula, arrays: Mapping[str, Array], kept: frozenset[str]) -> None:
        super().__init__(formula, arrays, kept)
        self.dy, self.y = self.sheet("dy"), self.sheet("y")
        self.dx, self.dbias = self.pair("dx", "dup"), self.pair("dbias", "dup_bias")
        self.wants_dscale = "drow_scale" in arrays
        sums_all_rows = self.wants_dscale and not arrays["drow_scale"].ndim and arrays["x"].ndim > 1
        self.dscale_total = np.zeros(()) if sums_all_rows else None
        self.dscale = None
        if self.wants_dscale and not sums_all_rows:
            dscale = np.atleast_1d(arrays["drow_scale"])
            self.dscale = HostRows(dscale, dscale.ndim)
        # Only rows that take several blocks need their sums kept between blocks, and there are few such rows.
        self.dscale_so_far = np.zeros(self.rows) if self.dscale and not 0 < self.width <= BLOCK_ELEMENTS else None

    def run_all(self) -> None:
        for columns in self.column_blocks():
            self._sum_columns(columns)
        if self.dscale is not None and self.dscale_so_far is not None:
            for segment in self.segments():
                for rows in self.live_rows(segment, 1):
                    self.dscale.write(self.dscale_so_far[rows], rows)
        if self.dscale_total is not None:
            dscale = self.arrays["drow_scale"]
            dscale[...] = rounded_once(self.dscale_total[None], dscale.dtype)[0]
        dx = {"dx": self.dx} if self.is_packed else {"dx": self.dx[:1], "dup": self.dx[1:]}
        self.fill_padding({**dx, "y": (self.y,), "drow_scale": (self.dscale,)})

    def _sum_columns(self, columns: Columns) -> None:
        shape = (1, *(span.stop - span.start for span in columns))
        totals = [np.zeros(shape), np.zeros(shape)]
        for segment in self.segments():
            for rows in self.live_rows(segment):
                for total, dbias, terms in zip(totals, self.dbias, self._block(segment, rows, columns), strict=False):
                    if dbias is not None:
                        total += terms.sum(0, dtype=np.float64)
            for total, dbias in zip(totals, self.dbias, strict=True):
                if dbias is not None and len(dbias.array) != 1 and segment.expert >= 0:
                    dbias.write(total, _bias_row(dbias, segment.expert), *columns)
                    total[...] = 0
        for total, dbias in zip(totals, self.dbias, strict=True):
            if dbias is not None and len(dbias.array) == 1:
                dbias.write(total, slice(0, 1), *columns)

    def _block(self, segment: Segment, rows: Rows, columns: Columns) -> list[Array]:
        """Stores what belongs to these elements alone, and returns the terms of the bias gradients."""
        assert self.dy is not None
        f = self.factors(segment.expert, rows, columns)
        dy = self.read(self.dy, rows, *columns)
        scaled_dy, slope = self.scaled(dy, rows), next(f.gate_curve)
        if f.up is None:
            unmasked = [slope * scaled_dy]
        else:
            at_up = f.gate if f.up_curve is None else f.gate * next(f.up_curve)
            unmasked = [slope * f.up * scaled_dy, at_up * scaled_dy]
        clamped = f.gate_is_clamped, f.up_is_clamped
        dx = [g if c is None else np.where(c, 0, g) for g, c in zip(unmasked, clamped, strict=False)]

        # In place, a store changes what was read: all that needs the inputs comes first.
        if self.wants_dscale:
            self._add_dscale((dy * f.product()).sum((1, 2), dtype=np.float64), rows)
        if self.y is not None:
            self.y.write(self.scaled(f.product(), rows), rows, *columns)
        for sheet, values in zip(self.dx, dx, strict=False):
            if sheet is not None:
                sheet.write(values, rows, *columns)
        return unmasked if self.formula.clamp_at == "before_bias" else dx

    def _add_dscale(self, sums: Array, rows: Rows) -> None:
        if self.dscale_total is not None:
            self.dscale_total += sums.sum()
        elif self.dscale_so_far is not None:
            self.dscale_so_far[rows] += sums
        elif self.dscale is not None:
            self.dscale.write(sums, rows)


def backward(formula: Formula, arrays: Mapping[str, Array], kept: frozenset[str]) -> None:
    _Backward(formula, arrays, kept).run_all()
