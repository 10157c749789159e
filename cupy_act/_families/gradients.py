"""What forward and backward calls share: one set of checks and axes, and gradients that look like their inputs."""

import dataclasses
from abc import abstractmethod
from collections.abc import Collection
from typing import Any, ClassVar, Self

from .._core.arrays import Spec, Specs
from .._core.dtypes import FLOATS
from .._core.family import Axes, Family
from .._core.results import PARAMETER


class Differentiable(Family):
    """The checks and axes that a forward call and its backward share."""

    @abstractmethod
    def y_spec(self, inputs: Specs) -> Spec:
        """Check the inputs, and describe the forward result."""

    @abstractmethod
    def input_axes(self, inputs: Specs) -> Axes:
        """The axes of the inputs, and of the forward results."""


class Forward(Differentiable):
    def outputs(self, inputs: Specs) -> dict[str, Spec]:
        return {"y": self.y_spec(inputs)}

    def axes(self, inputs: Specs) -> Axes:
        return self.input_axes(inputs)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backward(Differentiable):
    is_gradient = True
    differentiable: ClassVar[tuple[str, ...]]

    wrt: tuple[str, ...] | None = None
    return_output: bool = False

    def with_gradients(self, inputs: Collection[str]) -> list[str]:
        return [name for name in self.differentiable if name in inputs]

    def result_names(self, inputs: Collection[str]) -> tuple[str, ...]:
        wanted = [name for name in self.with_gradients(inputs) if self.wrt is None or name in self.wrt]
        return tuple(f"d{name}" for name in wanted) + ("y",) * self.return_output

    def out_label(self, result: str) -> str:
        name = result.removeprefix("d" + PARAMETER)
        return super().out_label(result) if name == result else f"out.parameters[{name!r}]"

    @classmethod
    def of(cls, forward: Family, **more: Any) -> Self:
        """The backward call with the forward call's options."""
        shared = {field.name for field in dataclasses.fields(cls)} & {f.name for f in dataclasses.fields(forward)}
        return cls(**{name: getattr(forward, name) for name in shared} | more)

    def outputs(self, inputs: Specs) -> dict[str, Spec]:
        y = self.y_spec(inputs)
        self.require_dtype("dy", inputs["dy"], *FLOATS)
        self.require_shape("dy", inputs["dy"], y.shape)
        present = self.with_gradients(inputs)
        for name in self.wrt or ():
            if name not in present:
                *plain, given = [each.removeprefix(PARAMETER) for each in (*present, name)]
                raise ValueError(f"{self.name}: wrt must name arrays that have a gradient, {plain} here, got {given!r}")
        return {name: y if name == "y" else inputs[name[1:]] for name in self.result_names(inputs)}

    def axes(self, inputs: Specs) -> Axes:
        forward = self.input_axes(inputs)
        return Axes(
            {**forward.labels, **{f"d{name}": labels for name, labels in forward.labels.items()}},
            forward.whole,
            {**forward.shapes, **{f"d{name}": shape for name, shape in forward.shapes.items()}},
            forward.batched | {f"d{name}" for name in forward.batched},
        )
