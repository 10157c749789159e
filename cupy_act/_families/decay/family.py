"""The decay gate's checks and axes, and its forward and backward call."""

import dataclasses

from ..._core.arrays import Spec, Specs, Views, surely
from ..._core.dtypes import math_dtype
from ..._core.family import Axes, Family
from ..._core.plan import Plan, Target
from ..._core.portable import Work
from ..gradients import Backward, Forward
from . import plan


class _Decay(Family):
    in_place = (frozenset(plan.LIKE_X),)

    def y_spec(self, inputs: Specs) -> Spec:
        x, heads = inputs["x"], inputs["a_log"].shape
        self.require_floats(inputs)
        if not x.shape:
            raise ValueError(f"{self.name}: x must have at least one axis, got shape ()")
        width = x.shape[-1]
        if len(heads) != 1 or surely(width != 0 if surely(heads[0] == 0) else width % heads[0] != 0):
            raise ValueError(f"{self.name}: a_log must have shape (heads,), with heads dividing {width}, got {heads}")
        if "dt_bias" in inputs:
            self.require_shape("dt_bias", inputs["dt_bias"], (width,))
        return Spec(x.shape, math_dtype(x.dtype))

    def input_axes(self, inputs: Specs) -> Axes:
        shape = inputs["x"].shape
        column = ("w" if inputs["a_log"].shape == shape[-1:] else None,)  # a cut could fall inside a wider head
        batched = frozenset(("x", "dy", "y"))
        like_x = (*(f"r{axis}" for axis in range(len(shape) - 1)), *column)
        return Axes({**dict.fromkeys(batched, like_x), "a_log": column, "dt_bias": column}, batched=batched)

    def plan(self, views: Views, kept: frozenset[str], target: Target) -> Plan:
        return plan.decay_gate(views, target)

    def compute(self, work: Work) -> None:
        from . import portable

        portable.decay_gate(work)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecayForward(_Decay, Forward):
    kind = "decay_gate"

    def backward(self, wrt: tuple[str, ...], x_dtype: str) -> Family:
        return DecayBackward.of(self, wrt=wrt)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecayBackward(_Decay, Backward):
    kind = "decay_gate_backward"
    differentiable = ("x", "a_log", "dt_bias")
