"""The forward and the backward call of an activation."""

import dataclasses
from collections.abc import Mapping

from ..._core.arrays import Spec, Specs, Views
from ..._core.dtypes import Array
from ..._core.family import Axes, Family
from ..._core.plan import Plan, Target
from ..gradients import Gradient, gradient_axes
from . import host, plan
from .formula import Formula


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActivationForward(Formula):
    kind = "activation"

    def outputs(self, inputs: Specs) -> dict[str, Spec]:
        return {"y": Spec(self.y_shape(inputs), self.out_dtype or inputs["x"].dtype)}

    def axes(self, inputs: Specs) -> Axes:
        return self.input_axes(inputs)

    def plan(self, views: Views, kept: frozenset[str], target: Target) -> Plan:
        return plan.forward(self, views, kept, target)

    def compute(self, arrays: Mapping[str, Array], kept: frozenset[str]) -> None:
        host.forward(self, arrays, kept)

    def backward(self, wrt: tuple[str, ...], x_dtype: str) -> Family:
        return ActivationBackward(**{f.name: getattr(self, f.name) for f in dataclasses.fields(Formula)}, wrt=wrt)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActivationBackward(Formula, Gradient):
    kind = "activation_backward"
    differentiable = ("x", "up", "bias", "up_bias", "row_scale")

    def outputs(self, inputs: Specs) -> dict[str, Spec]:
        return self.gradient_specs(inputs, Spec(self.y_shape(inputs), self.out_dtype or inputs["x"].dtype))

    def axes(self, inputs: Specs) -> Axes:
        return gradient_axes(self.input_axes(inputs))

    def plan(self, views: Views, kept: frozenset[str], target: Target) -> Plan:
        return plan.backward(self, views, kept, target)

    def compute(self, arrays: Mapping[str, Array], kept: frozenset[str]) -> None:
        host.backward(self, arrays, kept)
