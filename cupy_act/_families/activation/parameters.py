"""An activation's functions and their parameter arrays as the kernels take them: kernels/parameters.cuh on the host."""

from collections.abc import Mapping
from typing import NamedTuple

from ..._core.arrays import View, Views
from ..._core.functions import Function, function_of, surface_of
from ..._core.results import PARAMETER
from ..._cuda import fields
from ..._cuda.fields import ABSENT, C_TYPES, Field
from ..._cuda.tiling import as_rows
from .formula import Formula

_UP_CAP = PARAMETER + "up_cap"


class Parameter(NamedTuple):
    """A parameter that was given as an array."""

    values: View  # [experts, H or 1]; a stride of 0 shares one row between the experts
    gradient: View | None  # of the same shape, if it is wanted
    is_per_expert: bool

    @property
    def has_columns(self) -> bool:
        return self.values.shape[-1] != 1

    @property
    def values_held(self) -> int:
        """How many values a thread keeps for it, per column if it has columns: its own, and its gradient's sum."""
        return 1 + (self.gradient is not None)


def parameters_in(formula: Formula, views: Views) -> dict[str, Parameter]:
    gradients = {name[1:]: as_rows(view) for name, view in views.items() if name.startswith("d" + PARAMETER)}
    names = [name for name in formula.parameter_inputs if name in views]
    return {name: Parameter(as_rows(views[name]), gradients.get(name), len(views[name].shape) == 2) for name in names}


class Functors(NamedTuple):
    """Makes the members `function` and `up_function` of one launch."""

    arrays: Mapping[str, Parameter]
    partials: Mapping[str, View]  # where the partial sums of each wanted gradient go
    math: str
    chunk: int

    def of_gate(self, formula: Formula) -> tuple[Function, Field]:
        return self._functor(formula.function, dict(zip(formula.parameter_inputs, formula.parameters, strict=False)))

    def of_up(self, formula: Formula) -> tuple[Function, Field]:
        if formula.up_cap or (formula.function == "situ" and _UP_CAP in self.arrays):
            return self._functor("soft_cap", {_UP_CAP: formula.up_cap or 0.0})
        return self._functor("identity", {})

    def _functor(self, key: str, numbers: Mapping[str, float]) -> tuple[Function, Field]:
        """`numbers` has every parameter of the function, in order. An array takes the place of its number."""
        function = function_of(key)
        if not function.takes_up and self.arrays.keys().isdisjoint(numbers):
            return function, fields.functor(function, list(numbers.values()), self.math)
        function = surface_of(key, tuple(position for position, name in enumerate(numbers) if name in self.partials))
        parameters = [self._parameter(position, *item) for position, item in enumerate(numbers.items())]
        functor = f"{function.functor}<{C_TYPES[self.math]}>"
        return function, fields.record("Parametric", [functor, *parameters], *parameters or [ABSENT])

    def _parameter(self, position: int, name: str, number: float) -> Field:
        array = self.arrays.get(name)
        has_columns = array is not None and array.has_columns
        chunk = self.chunk if has_columns else 1
        values = fields.matrix(array.values, chunk) if array else fields.constant(number, self.math)
        partials = fields.matrix(self.partials.get(name), chunk)
        return fields.record("Parameter", [position, has_columns, values, partials], values, partials)
