"""The forward and the backward call of an activation."""

import dataclasses
from collections.abc import Collection

from ..._core.arrays import Spec, Specs, Views
from ..._core.dtypes import FLOATS
from ..._core.family import Family
from ..._core.plan import Plan, Target
from ..._core.portable import Work
from ..gradients import Backward, Forward
from . import plan
from .formula import SAVED_DTYPE, Formula


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActivationForward(Formula, Forward):
    kind = "activation"

    saves: bool = False  # whether the FP8 copy that `save_input` asks for is needed

    def result_names(self, inputs: Collection[str]) -> tuple[str, ...]:
        return ("y", *(f"saved_{name}" for name in ("x", "up") if self.saves and name in inputs))

    def outputs(self, inputs: Specs) -> dict[str, Spec]:
        saved = dict.fromkeys(self.result_names(inputs)[1:], Spec(inputs["x"].shape, SAVED_DTYPE))
        return {"y": self.y_spec(inputs), **saved}

    def plan(self, views: Views, kept: frozenset[str], target: Target) -> Plan:
        return plan.forward(self, views, kept, target)

    def compute(self, work: Work) -> None:
        from . import portable

        portable.activation(self, work)

    def for_training(self) -> Family:
        return self.replace(saves=self.save_input is not None)

    def backward(self, wrt: tuple[str, ...], x_dtype: str) -> Family:
        return ActivationBackward.of(self, wrt=wrt, x_dtype=x_dtype if self.saves else None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActivationBackward(Formula, Backward):
    kind = "activation_backward"
    differentiable = ("x", "up", "bias", "up_bias", "row_scale")

    def with_gradients(self, inputs: Collection[str]) -> list[str]:
        return [*super().with_gradients(inputs), *(name for name in self.parameter_inputs if name in inputs)]

    def takes_integers(self, name: str, dtype: str) -> bool:
        return super().takes_integers(name, dtype) or (name in ("x", "up") and self._is_code(dtype))

    def _is_code(self, dtype: str) -> bool:
        return dtype == SAVED_DTYPE or (dtype == "uint8" and self.save_input is not None)

    def outputs(self, inputs: Specs) -> dict[str, Spec]:
        """For an x that was saved as FP8, dx and y have the dtype of the original x."""
        self.require_dtype("x", x := inputs["x"], *FLOATS, SAVED_DTYPE, *(("uint8",) if self.save_input else ()))
        if x.dtype in FLOATS:
            return super().outputs(inputs)
        self.require_dtype("up", inputs.get("up", x), x.dtype)
        self.require_dtype("dy", inputs["dy"], *FLOATS)
        dtype = self.x_dtype or inputs["dy"].dtype
        return super().outputs({n: Spec(s.shape, dtype) if n in ("x", "up") else s for n, s in inputs.items()})

    def plan(self, views: Views, kept: frozenset[str], target: Target) -> Plan:
        return plan.backward(self.for_dtypes(views), views, kept, target)

    def compute(self, work: Work) -> None:
        from . import portable

        portable.activation(self, work)

    def for_dtypes(self, views: Views) -> "ActivationBackward":
        """If x is FP8 and its original dtype is unknown, that is taken to be dy's."""
        return self.replace(x_dtype=self.x_dtype or views["dy"].dtype) if self._is_code(views["x"].dtype) else self
