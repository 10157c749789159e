"""A norm's options, checks and axes."""

import dataclasses

from ..._core.arrays import Spec, Specs, Views
from ..._core.family import Axes, Family

LIKE_X = ("x", "gate", "dy", "y", "dx", "dgate")


def is_grouped(arrays: Specs | Views) -> bool:
    """Whether the weight has a row for each entry of x's last axis but one."""
    return "weight" in arrays and len(arrays["weight"].shape) == 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class Norm(Family):
    in_place = (frozenset(LIKE_X),)

    eps: float
    takes_mean: bool = False  # of the squares, as an RMS norm does; the L2 norm takes their sum
    function: str = "identity"
    parameters: tuple[float, ...] = ()
    weight_offset: float = 0.0
    gate_before_norm: bool = False

    def y_spec(self, inputs: Specs) -> Spec:
        x = inputs["x"]
        self.require_floats(inputs)
        if not x.shape:
            raise ValueError(f"{self.name}: x must have at least one axis, got shape ()")
        if "gate" in inputs:
            self.require_shape("gate", inputs["gate"], x.shape)
        if "weight" in inputs:
            self.require_shape("weight", inputs["weight"], x.shape[-1:], x.shape[-2:])
        return x

    def mean_factor(self, width: int) -> float:
        return 1 / max(width, 1) if self.takes_mean else 1.0

    def input_axes(self, inputs: Specs) -> Axes:
        like_x = (*(f"r{axis}" for axis in range(len(inputs["x"].shape) - 1)), None)
        batched = frozenset(("x", "gate", "dy", "y"))
        weight = like_x[-2:] if is_grouped(inputs) else (None,)
        return Axes({**dict.fromkeys(batched, like_x), "weight": weight}, batched=batched)
