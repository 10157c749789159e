"""Quantising and dequantising in NumPy, a few rows at a time."""

import math
from collections.abc import Iterator, Mapping

import ml_dtypes
import numpy as np

from ..._core.arrays import round_up
from ..._core.dtypes import NUMPY, Array, to_float8
from ..activation.formula import Formula
from ..activation.host import Rows, Sheets
from ..host_rows import HostRows, row_spans
from .scaling import Scaling

# In float64: 2^-127 is subnormal in float32, and a thread may be set to read those as 0, as XLA's are.
_E8M0_VALUES = np.append(np.ldexp(1.0, np.arange(-127, 128)), np.nan)


def _scale_for(scaling: Scaling, amax: Array) -> Array:
    largest = float(ml_dtypes.finfo(NUMPY[scaling.code]).max)
    floored = np.maximum(amax, np.float32(scaling.amax_floor)).astype(np.float64)
    scale = np.maximum(floored / largest, 2.0**-126)
    if scaling.pow2:
        mantissa, exponent = np.frexp(scale)
        scale = np.where(np.isfinite(scale), np.ldexp(1.0, exponent - (mantissa == 0.5)), np.inf)
    return scale.astype(np.float32)


def _invertible(given: Array | float) -> Array:
    """A caller's scale, moved to where it and its reciprocal are normal numbers, as `GivenScale` does on a GPU."""
    scale = np.asarray(given, np.float32)
    return np.where(np.isfinite(scale), np.copysign(np.clip(np.abs(scale), 2.0**-126, 2.0**126), scale), scale)


def _per_column(scaling: Scaling, scales: Array, width: int) -> Array:
    return np.repeat(scales, scaling.block, -1)[:, :width] if isinstance(scaling.block, int) else scales


class _Scales:
    """Reads and writes the scales of some rows as floats [rows, blocks], whatever their layout."""

    def __init__(self, scaling: Scaling, array: Array, width: int) -> None:
        array = array.view(np.uint8) if scaling.exponents else array
        self._scaling, self._array, self.blocks = scaling, array, scaling.blocks(width)
        self._rows = HostRows(array, array.ndim - 1) if scaling.is_per_row else None

    def _swizzled(self, rows: Rows, blocks: slice) -> Array:
        i, j = np.r_[rows][:, None], np.r_[blocks]
        return 512 * (i // 128 * (round_up(self.blocks, 4) // 4) + j // 4) + 16 * (i % 32) + 4 * (i % 128 // 32) + j % 4

    def read(self, rows: Rows) -> Array:
        if self._scaling.block == "tensor":
            return self._array
        stored = self._rows.read(rows) if self._rows else self._array[self._swizzled(rows, slice(self.blocks))]
        return _E8M0_VALUES[stored] if self._scaling.exponents else stored

    def write(self, scales: Array, rows: Rows) -> None:
        stored = (scales.view(np.uint32) >> 23).astype(np.uint8) if self._scaling.exponents else scales
        if self._rows:
            self._rows.write(stored, rows)
        else:
            self._array[self._swizzled(rows, slice(self.blocks))] = stored

    def zero_swizzle_padding(self, rows: int) -> None:
        padded = round_up(self.blocks, 4)
        self._array[self._swizzled(slice(rows, round_up(rows, 128)), slice(padded))] = 0
        for some in row_spans(0, rows, padded):
            self._array[self._swizzled(some, slice(self.blocks, padded))] = 0


def _whole_rows(sheets: Sheets) -> Iterator[tuple[Rows, Array]]:
    for segment in sheets.segments():
        for rows in sheets.live_rows(segment):
            y = np.empty((len(np.r_[rows]), sheets.runs, sheets.run), np.float32)
            for columns in sheets.column_blocks():
                y[:, *columns] = sheets.scaled(sheets.factors(segment.expert, rows, columns).product(), rows)
            yield rows, y.reshape(len(y), sheets.width)


def _amax(scaling: Scaling, y: Array) -> Array:
    if isinstance(scaling.block, int):
        return np.maximum.reduceat(np.abs(y), np.arange(0, y.shape[1], scaling.block), axis=1)
    return np.abs(y).max(1, keepdims=True, initial=0)


def quantize(
    formula: Formula, scaling: Scaling, quant_scale: float | None, arrays: Mapping[str, Array], kept: frozenset[str]
) -> None:
    sheets = Sheets(formula, arrays, kept)
    codes = np.atleast_1d(arrays["data"].view(NUMPY[scaling.code]))
    data, scales = HostRows(codes, codes.ndim - 1), _Scales(scaling, arrays["scale"], sheets.width)
    if scaling.block == "tensor":
        amax = np.zeros((), np.float32)
        for _, y in _whole_rows(sheets):
            amax = np.maximum(amax, np.abs(y).max(initial=0))
        given = arrays["quant_scale"].reshape(()) if "quant_scale" in arrays else quant_scale
        scale = _scale_for(scaling, amax) if given is None else _invertible(given)
        arrays["amax"][...], arrays["scale"][...] = amax, scale
    for rows, y in _whole_rows(sheets):
        scale = arrays["scale"] if scaling.block == "tensor" else _scale_for(scaling, _amax(scaling, y))
        data.write(to_float8(y / _per_column(scaling, scale, sheets.width), scaling.code), rows)
        if scaling.block != "tensor":
            scales.write(scale, rows)

    sheets.fill_padding({"data": (data,)})
    if scaling.block != "tensor" and "scale" not in kept:
        for rows in sheets.padding_rows(scales.blocks):
            scales.write(_scale_for(scaling, np.zeros(1, np.float32)), rows)
    if scaling.scale_layout == "swizzled":
        scales.zero_swizzle_padding(sheets.rows)


def dequantize(scaling: Scaling, arrays: Mapping[str, Array]) -> None:
    codes, result = np.atleast_1d(arrays["x"].view(NUMPY[scaling.code]), arrays["y"])
    width = codes.shape[-1]
    data, y = HostRows(codes, codes.ndim - 1), HostRows(result, codes.ndim - 1)
    scales = _Scales(scaling, arrays["scale"], width)
    for rows in row_spans(0, math.prod(codes.shape[:-1]), width):
        y.write(data.read(rows).astype(np.float32) * _per_column(scaling, scales.read(rows), width), rows)
