"""The forward and the backward call of the convolution."""

import dataclasses
from collections.abc import Collection, Mapping

from ..._core.arrays import Spec, Specs, Views
from ..._core.dtypes import Array
from ..._core.family import Family
from ..._core.plan import Plan, Target
from ..gradients import Backward, Forward
from . import host, plan
from .formula import Conv


class _Kernels(Conv):
    def plan(self, views: Views, kept: frozenset[str], target: Target) -> Plan:
        return plan.convolution(self, views, target)

    def compute(self, arrays: Mapping[str, Array], kept: frozenset[str]) -> None:
        host.convolution(self, arrays)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvForward(_Kernels, Forward):
    kind = "causal_conv1d"

    history_length: int | None = None  # asks for the new history, of at least this length; `history` has the last word

    def result_names(self, inputs: Collection[str]) -> tuple[str, ...]:
        return ("y",) if self.history_length is None else ("y", "history_out")

    def outputs(self, inputs: Specs) -> dict[str, Spec]:
        y = self.y_spec(inputs)
        if self.history_length is None:
            return {"y": y}
        fresh = Spec(self.history_shape(inputs, self.history_length), y.dtype)
        return {"y": y, "history_out": inputs.get("history", fresh)}

    def out_label(self, result: str) -> str:
        return "out" if result == "y" else result

    def backward(self, wrt: tuple[str, ...], x_dtype: str) -> Family:
        return ConvBackward.of(self, wrt=wrt)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvBackward(_Kernels, Backward):
    kind = "causal_conv1d_backward"
    differentiable = ("x", "weight", "bias", "history")
