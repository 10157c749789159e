"""The convolution's options, checks and axes."""

import dataclasses
from typing import NoReturn

import numpy as np

from ..._core.arrays import Spec, Specs, Views, surely
from ..._core.dtypes import COUNTS, Array
from ..._core.family import Axes, Family, Labels

MAX_TAPS = 8
PER_SEQUENCE = ("slots", "has_history", "rewind")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conv(Family):
    integer_inputs = counts = frozenset({"cu_seqlens", "sequence_ids", *PER_SEQUENCE})
    row_ids = frozenset({"sequence_ids"})
    in_place = (frozenset({"history", "history_out"}),)

    function: str = "identity"
    parameters: tuple[float, ...] = ()
    reads_history: bool = True  # False where a pool is only written, and `history` is there to give its shape

    def y_spec(self, inputs: Specs) -> Spec:
        x, weight = inputs["x"], inputs["weight"]
        self.require_floats(inputs)
        if len(x.shape) != 3:
            raise ValueError(f"{self.name}: x must have shape [B, S, D], got {x.shape}")
        channels, taps = x.shape[2], weight.shape[-1] if weight.shape else 0
        if surely(taps < 1) or surely(taps > MAX_TAPS):
            raise ValueError(
                f"{self.name}: weight must have shape ({channels}, K), with K from 1 to {MAX_TAPS}, got {weight.shape}"
            )
        self.require_shape("weight", weight, (channels, taps), (channels, 1, taps))
        if "bias" in inputs:
            self.require_shape("bias", inputs["bias"], (channels,))
        if "cu_seqlens" in inputs:
            offsets = inputs["cu_seqlens"]
            self.require_dtype("cu_seqlens", offsets, *COUNTS)
            if len(offsets.shape) != 1 or surely(offsets.shape[0] < 1):
                raise ValueError(f"{self.name}: cu_seqlens must have shape (sequences + 1,), got {offsets.shape}")
            if surely(x.shape[0] != 1):
                raise ValueError(f"{self.name}: with cu_seqlens, x must have shape [1, S, D], got {x.shape}")
        if "history" in inputs:
            shape = inputs["history"].shape
            wanted = self.history_shape(inputs, shape[1] if shape[1:] else 0)
            self.require_shape(self._history_label, inputs["history"], wanted)
        if "sequence_ids" in inputs:
            self.require_dtype("sequence_ids", inputs["sequence_ids"], *COUNTS)
            self.require_shape("sequence_ids", inputs["sequence_ids"], x.shape[:2])
            for name in ("cu_seqlens", "history", "dhistory_out"):
                if name in inputs:
                    self.refuse_with_ids(name)
        for name in PER_SEQUENCE:
            if name in inputs:
                self._check_per_sequence(name, inputs)
        if "dhistory_out" in inputs:
            shape = inputs.get("history", inputs["dhistory_out"]).shape
            wanted = self.history_shape(inputs, shape[1] if shape[1:] else 0)
            self.require_shape("dhistory_out", inputs["dhistory_out"], wanted)
        return x

    @property
    def _history_label(self) -> str:
        return "history" if self.reads_history else "history_out"

    def _check_per_sequence(self, name: str, inputs: Specs) -> None:
        sequences = sequence_count(inputs)
        if name != "has_history":
            self.require_dtype(name, inputs[name], *COUNTS)
        elif not surely(sequences == 0):  # an empty list has no dtype
            self.require_dtype(name, inputs[name], "bool")
        self.require_shape(name, inputs[name], (sequences,))
        if name == "slots" and "history" not in inputs:
            raise ValueError(f"{self.name}: slots needs a pool, as history or history_out")
        if name != "slots" and not ("history" in inputs and self.reads_history):
            raise ValueError(f"{self.name}: {name} needs history")

    def refuse_with_ids(self, what: str) -> NoReturn:
        raise ValueError(f"{self.name}: sequence_ids cannot be used with {what}; for a history, pack with cu_seqlens")

    def history_shape(self, inputs: Specs, length: int) -> tuple[int, int, int]:
        """The shape that a history must have, with `length` entries, or K - 1 if that is more."""
        needed, given = inputs["weight"].shape[-1] - 1, inputs["history"].shape if "history" in inputs else ()
        rows = given[0] if "slots" in inputs and given else sequence_count(inputs)
        return rows, needed if surely(length < needed) else length, inputs["x"].shape[2]

    def check_counts(self, name: str, values: Array, inputs: Specs) -> None:
        if name == "cu_seqlens":
            tokens = inputs["x"].shape[1]
            if values[0] != 0 or (values[1:] < values[:-1]).any() or values[-1] > tokens:
                self._refuse(name, f"rise from 0 to at most {tokens}, x's tokens", values)
        elif name == "slots":
            pool, used = inputs["history"].shape[0], values[values >= 0]
            if (used >= pool).any():
                self._refuse(name, f"be below {pool}, the size of the pool", values)
            if len(np.unique(used)) < len(used):
                self._refuse(name, "name no slot twice", values)
        elif name == "rewind":
            length = inputs["history"].shape[1]
            if ((values < 0) | (values > length)).any():
                self._refuse(name, f"be from 0 to {length}, the history's length", values)

    def _refuse(self, name: str, rule: str, values: Array) -> NoReturn:
        raise ValueError(
            f"{self.name}: {name} must {rule}, got {np.array2string(values, separator=', ', threshold=16)}"
        )

    def input_axes(self, inputs: Specs) -> Axes:
        # Any sequence may use any row of a pool, so then only the channels can be split.
        batch = None if "cu_seqlens" in inputs or "slots" in inputs else "b"
        labels: dict[str, Labels] = dict.fromkeys(("x", "dy", "y", "history", "history_out"), (batch, None, "d"))
        labels |= dict.fromkeys(PER_SEQUENCE, (batch,))
        weight = ("d", None, None)[: len(inputs["weight"].shape)]
        return Axes({**labels, "weight": weight, "bias": ("d",), "cu_seqlens": (None,), "sequence_ids": (batch, None)})


def sequence_count(arrays: Specs | Views) -> int:
    return arrays["cu_seqlens"].shape[0] - 1 if "cu_seqlens" in arrays else arrays["x"].shape[0]
