"""The forward and the backward call of the convolution."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from ..._core.arrays import Spec, Specs, Views
from ..._core.family import Family
from ..._core.plan import Plan, Target
from ..._core.portable import Work
from ..gradients import Backward, Forward
from . import plan
from .formula import Conv


class _Kernels(Conv):
    def plan(self, views: Views, kept: frozenset[str], target: Target) -> Plan:
        return plan.convolution(self, views, kept, target)

    def compute(self, work: Work) -> None:
        from . import portable

        portable.convolution(self, work)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvForward(_Kernels, Forward):
    kind = "causal_conv1d"

    # None if no new history is wanted. Otherwise its least length, where neither `history` nor a buffer sets one.
    history_length: int | None = None
    detach_history: bool = True
    pooled: bool = False  # the call has slots

    def result_names(self, inputs: Collection[str]) -> tuple[str, ...]:
        return ("y",) if self.history_length is None else ("y", "history_out")

    def outputs(self, inputs: Specs) -> dict[str, Spec]:
        y = self.y_spec(inputs)
        if self.history_length is None:
            return {"y": y}
        if "sequence_ids" in inputs:
            self.refuse_with_ids("history_out or return_history")
        fresh = Spec(self.history_shape(inputs, self.history_length), y.dtype)
        return {"y": y, "history_out": inputs.get("history", fresh)}

    def results(self, inputs: Specs, outs: Specs) -> dict[str, Spec]:
        if "history_out" in outs and len(shape := outs["history_out"].shape) == 3:
            return Family.results(self.replace(history_length=shape[1]), inputs, outs)
        return super().results(inputs, outs)

    def out_label(self, result: str) -> str:
        return "out" if result == "y" else result

    def kept(self, outs: Any) -> frozenset[str]:
        """A pool's rows that no slot names must stay as they are."""
        return frozenset({"history_out"}.intersection(outs))

    def updates(self) -> Mapping[str, str]:
        return {"history_out": "history"} if self.pooled and self.history_length is not None else {}

    def carriers(self) -> tuple[str, ...]:
        return ("y",) if self.detach_history or self.history_length is None else ("y", "history_out")

    def backward(self, wrt: tuple[str, ...], x_dtype: str) -> Family:
        if self.pooled:
            raise ValueError(
                f"{self.name}: slots cannot be used where a gradient is needed; pass the pool's rows as history, "
                "or turn gradients off"
            )
        return ConvBackward.of(self, wrt=wrt)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvBackward(_Kernels, Backward):
    kind = "causal_conv1d_backward"
    differentiable = ("x", "weight", "bias", "history")
