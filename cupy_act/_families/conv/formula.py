"""The convolution's options, checks and axes."""

import dataclasses

import numpy as np

from ..._core.arrays import Spec, Specs, surely
from ..._core.dtypes import COUNTS, Array
from ..._core.family import Axes, Family, Labels

MAX_TAPS = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conv(Family):
    integer_inputs = counts = frozenset({"cu_seqlens"})
    in_place = (frozenset({"history", "history_out"}),)

    function: str = "identity"
    parameters: tuple[float, ...] = ()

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
            self.require_shape("history", inputs["history"], self.history_shape(inputs, shape[1] if shape[1:] else 0))
        return x

    def history_shape(self, inputs: Specs, length: int) -> tuple[int, int, int]:
        """The shape that a history must have: of this length, if that is enough."""
        x, needed = inputs["x"].shape, inputs["weight"].shape[-1] - 1
        sequences = inputs["cu_seqlens"].shape[0] - 1 if "cu_seqlens" in inputs else x[0]
        return sequences, needed if surely(length < needed) else length, x[2]

    def check_counts(self, name: str, values: Array, inputs: Specs) -> None:
        tokens = inputs["x"].shape[1]
        if values[0] != 0 or (values[1:] < values[:-1]).any() or values[-1] > tokens:
            shown = np.array2string(values, separator=", ", threshold=16)
            raise ValueError(f"{self.name}: cu_seqlens must rise from 0 to at most {tokens}, x's tokens, got {shown}")

    def input_axes(self, inputs: Specs) -> Axes:
        like_x: Labels = (None if "cu_seqlens" in inputs else "b", None, "d")
        labels = dict.fromkeys(("x", "dy", "y", "history", "history_out"), like_x)
        weight = ("d", None, None)[: len(inputs["weight"].shape)]
        return Axes({**labels, "weight": weight, "bias": ("d",), "cu_seqlens": (None,)})
