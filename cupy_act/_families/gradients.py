"""What all backward calls share: a gradient is described like its input."""

import dataclasses
from collections.abc import Collection
from typing import ClassVar

from .._core.arrays import Spec, Specs
from .._core.dtypes import FLOATS
from .._core.family import Axes, Family


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gradient(Family):
    is_gradient = True
    differentiable: ClassVar[tuple[str, ...]]

    wrt: tuple[str, ...] | None = None
    return_output: bool = False

    def result_names(self, inputs: Collection[str]) -> tuple[str, ...]:
        wanted = [name for name in self.differentiable if name in inputs and (self.wrt is None or name in self.wrt)]
        return tuple(f"d{name}" for name in wanted) + ("y",) * self.return_output

    def gradient_specs(self, inputs: Specs, y: Spec) -> dict[str, Spec]:
        """The results, given what the forward call would return."""
        self.require_dtype("dy", inputs["dy"], *FLOATS)
        self.require_shape("dy", inputs["dy"], y.shape)
        present = [name for name in self.differentiable if name in inputs]
        for name in self.wrt or ():
            if name not in present:
                raise ValueError(
                    f"{self.name}: wrt must name arrays that have a gradient, {present} here, got {name!r}"
                )
        return {name: y if name == "y" else inputs[name[1:]] for name in self.result_names(inputs)}


def gradient_axes(forward: Axes) -> Axes:
    return Axes(
        {**forward.labels, **{f"d{name}": labels for name, labels in forward.labels.items()}},
        forward.whole,
        {**forward.shapes, **{f"d{name}": shape for name, shape in forward.shapes.items()}},
        forward.batched | {f"d{name}" for name in forward.batched},
    )
