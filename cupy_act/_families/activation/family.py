"""The forward and the backward call of an activation."""

import dataclasses
from collections.abc import Collection, Mapping

from ..._core.arrays import Spec, Specs, Views
from ..._core.dtypes import FLOATS, Array, name_of
from ..._core.family import Axes, Family
from ..._core.plan import Plan, Target
from ..gradients import Gradient, gradient_axes
from . import host, plan
from .formula import SAVED_DTYPE, Formula


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActivationForward(Formula):
    kind = "activation"

    saves: bool = False  # whether the FP8 copy that `save_input` asks for is needed

    def result_names(self, inputs: Collection[str]) -> tuple[str, ...]:
        return ("y", *(f"saved_{name}" for name in ("x", "up") if self.saves and name in inputs))

    def outputs(self, inputs: Specs) -> dict[str, Spec]:
        x = inputs["x"]
        saved = dict.fromkeys(self.result_names(inputs)[1:], Spec(x.shape, SAVED_DTYPE))
        return {"y": Spec(self.y_shape(inputs), self.out_dtype or x.dtype), **saved}

    def axes(self, inputs: Specs) -> Axes:
        return self.input_axes(inputs)

    def plan(self, views: Views, kept: frozenset[str], target: Target) -> Plan:
        return plan.forward(self, views, kept, target)

    def compute(self, arrays: Mapping[str, Array], kept: frozenset[str]) -> None:
        host.forward(self, arrays, kept)

    def for_training(self) -> Family:
        return self.replace(saves=self.save_input is not None)

    def backward(self, wrt: tuple[str, ...], x_dtype: str) -> Family:
        shared = {field.name: getattr(self, field.name) for field in dataclasses.fields(Formula)}
        return ActivationBackward(**shared, wrt=wrt).replace(x_dtype=x_dtype if self.saves else None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActivationBackward(Formula, Gradient):
    kind = "activation_backward"
    differentiable = ("x", "up", "bias", "up_bias", "row_scale")

    def check_x_dtype(self, x: Spec) -> None:
        self.require_dtype("x", x, *FLOATS, SAVED_DTYPE, *(("uint8",) if self.save_input else ()))

    def takes_integers(self, name: str, dtype: str) -> bool:
        return super().takes_integers(name, dtype) or bool(self.save_input and name in ("x", "up") and dtype == "uint8")

    def outputs(self, inputs: Specs) -> dict[str, Spec]:
        shape, x = self.y_shape(inputs), inputs["x"]
        if x.dtype not in FLOATS:
            x = Spec(x.shape, self.x_dtype or inputs["dy"].dtype)
        unsaved = {name: x if name in ("x", "up") else spec for name, spec in inputs.items()}
        return self.gradient_specs(unsaved, Spec(shape, self.out_dtype or x.dtype))

    def axes(self, inputs: Specs) -> Axes:
        return gradient_axes(self.input_axes(inputs))

    def plan(self, views: Views, kept: frozenset[str], target: Target) -> Plan:
        return plan.backward(self._for(views["x"].dtype, views["dy"].dtype), views, kept, target)

    def compute(self, arrays: Mapping[str, Array], kept: frozenset[str]) -> None:
        host.backward(self._for(name_of(arrays["x"].dtype), name_of(arrays["dy"].dtype)), arrays, kept)

    def _for(self, x_dtype: str, dy_dtype: str) -> "ActivationBackward":
        """FP8 codes of unknown origin stand for values of dy's dtype, in the arithmetic too."""
        return self if x_dtype in FLOATS else self.replace(x_dtype=self.x_dtype or dy_dtype)
