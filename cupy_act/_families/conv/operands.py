"""A call's arrays as the convolution's kernels take them: the host's half of conv_pieces.cuh and conv_common.cuh."""

from ..._core.arrays import View, Views, ceil_div
from ..._core.dtypes import math_dtype
from ..._core.functions import function_of
from ..._core.plan import Launch, Target
from ..._cuda import fields, groups, tiling
from ..._cuda.fields import C_TYPES, Field
from ..._cuda.workspace import Workspace
from . import tuning
from .formula import Conv, sequence_count

LIKE_X = ("x", "dy", "y", "dx")
HISTORIES = ("history", "history_out", "dhistory", "dhistory_out")


def is_along_time(view: View) -> bool:
    """Of an array [B, time, D]: whether time is adjacent in memory, and the channels are not."""
    return view.strides[1] == view.itemsize != view.strides[2]


class Operands:
    def __init__(self, formula: Conv, views: Views, target: Target) -> None:
        self.formula, self.views, self.target, self.workspace = formula, views, target, Workspace()
        (self.batch, self.tokens, self.width), self.taps = views["x"].shape, views["weight"].shape[-1]
        self.math, self.is_backward, self.is_packed = math_dtype(views["x"].dtype), "dy" in views, "cu_seqlens" in views
        self.sequences, self.function = sequence_count(views), function_of(formula.function)
        self.arrays = {name: _with_strides(views[name]) for name in LIKE_X + HISTORIES if name in views}
        self.history_length = max((views[name].shape[1] for name in HISTORIES if name in views), default=0)
        if not formula.reads_history:
            del self.arrays["history"]
        self.like_x = [self.arrays[name] for name in LIKE_X if name in views]
        self.sums_per_channel = self.taps * ("dweight" in views) + ("dbias" in views)

        sizes = (self.batch + 1) * (self.tokens + 1), self.width * max(self.taps, 8), self.tokens + self.history_length
        self.index = tiling.index_type(target, *sizes, *(view.shape[0] for view in views.values()))
        ids = views["sequence_ids"].dtype if "sequence_ids" in views else "int32"
        self.types = {"Math": C_TYPES[self.math], "Index": self.index, "Id": C_TYPES[ids]}
        self._weight, is_dense = _weight_rows(views["weight"])
        self.constants: dict[str, bool | int] = {"taps": self.taps, "weight_is_dense": is_dense}
        self.preparation: list[Launch] = []
        if self.is_packed:
            launch, self._offsets = groups.offsets_of(views["cu_seqlens"], self.workspace, self.index, are_offsets=True)
            self.preparation.append(launch)

    def channels(self, most: int) -> int:
        """How many channels a thread takes: fewer with many taps or in float64, as each tap takes several registers."""
        return max(most >> (self.taps > tuning.MOST_FEW_TAPS) + (self.math == "float64"), 1)

    def matrices(self, names: tuple[str, ...], chunk: int) -> dict[str, Field]:
        return {name: fields.matrix(self.arrays.get(name), chunk) for name in names}

    def filter(self, chunk: int) -> dict[str, Field]:
        return {
            "weight": fields.matrix(self._weight, chunk * self.taps if self.constants["weight_is_dense"] else chunk),
            "bias": fields.matrix(tiling.as_rows(self.views.get("bias")), chunk),
            "function": fields.functor(self.function, self.formula.parameters, self.math),
        }

    def past(self) -> dict[str, Field]:
        """The fields that Past reads, in conv_common.cuh."""
        views = self.views
        return {
            "slots": fields.values(views.get("slots")),
            "pool_size": fields.integer(views["history"].shape[0]) if "slots" in views else fields.ABSENT,
            "remembers": fields.values(views.get("has_history")),
            "rewind": fields.values(views.get("rewind")),
            "history_length": fields.integer(self.history_length),
        }

    def sums(self, bands: int, chunk: int) -> dict[str, Field]:
        """Takes workspace for each band's partial sums of dweight and dbias."""
        dweight, dbias = (
            self.workspace.partials_for(self.views.get(n), bands, self.math) for n in ("dweight", "dbias")
        )
        return {
            "dweight_of_band": fields.matrix(dweight, chunk * self.taps),
            "dbias_of_band": fields.matrix(dbias, chunk),
        }

    def piece_count(self, length: int) -> int:
        if self.is_packed:
            return groups.band_count(self.tokens, self.sequences, length)
        return self.batch * max(ceil_div(self.tokens, length), 1)

    def pieces(self, length: int) -> Field:
        """For packed sequences, `length` must be a power of two."""
        tokens = fields.integer(self.tokens)
        if not self.is_packed:
            per_sequence = fields.divisor(ceil_div(self.tokens, length))
            return fields.record("BatchPieces", [], fields.integer(length), tokens, per_sequence)
        bands = groups.group_bands(self._offsets, length).field
        return fields.record("PackedPieces", [bands], bands, tokens)


def _with_strides(view: View) -> View:
    """The stride of an axis of one element is arbitrary, and must not spoil the alignment."""
    outer = tuple(stride if size > 1 else 0 for size, stride in zip(view.shape[:2], view.strides, strict=False))
    return view.reshaped(view.shape, (*outer, view.strides[2])).with_columns()


def _weight_rows(weight: View) -> tuple[View, bool]:
    """One long row if the weights are dense, which then load as vectors; else a row for each tap."""
    width, taps, size = weight.shape[0], weight.shape[-1], weight.itemsize
    if (taps == 1 or weight.strides[-1] == size) and weight.strides[0] == taps * size:
        return weight.reshaped((1, width * taps), (0, size)), True
    return weight.reshaped((taps, width), (weight.strides[-1], weight.strides[0])), False
