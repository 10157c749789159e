"""The checks and axes of `route`, `permute` and `combine`. T tokens make K choices each, which fill R rows."""

import dataclasses
from collections.abc import Collection
from typing import ClassVar

from ..._core.arrays import Spec, Specs, Views, round_up, surely
from ..._core.dtypes import FLOATS, Array
from ..._core.family import Axes, Family
from ..._core.plan import Plan, Target
from ..._core.portable import Work
from ..gradients import Backward, Differentiable, Forward
from . import plan
from .plan import Moves

MOST_EXPERTS = 4096  # a block keeps three numbers for each in shared memory
MOST_ROWS = 2**30


@dataclasses.dataclass(frozen=True, kw_only=True)
class Route(Family):
    """The call of `route`. Its x is `expert_ids`."""

    kind = "route"
    integer_inputs = frozenset({"x"})

    experts: int
    align: int = 1
    with_ends: bool = False  # also gives the running sum of the sizes, which a grouped product takes

    def outputs(self, inputs: Specs) -> dict[str, Spec]:
        ids = inputs["x"]
        self.require_dtype("expert_ids", ids, "int32", "int64")
        if len(ids.shape) != 2:
            raise ValueError(f"{self.name}: expert_ids must have shape (tokens, choices), got {ids.shape}")
        rows = round_up(ids.shape[0] * ids.shape[1] + self.experts * (self.align - 1), self.align)
        if isinstance(rows, int) and rows > MOST_ROWS:  # a symbolic size is checked when the call runs
            raise ValueError(f"{self.name}: a routing has at most 2**30 rows, but expert_ids and align need {rows}")
        shapes = {"group_sizes": (self.experts,), "rows": ids.shape, "choices": (rows,), "ends": (self.experts,)}
        return {name: Spec(shapes[name], "int32") for name in self.result_names(inputs)}

    def result_names(self, inputs: Collection[str]) -> tuple[str, ...]:
        return "group_sizes", "rows", "choices", *("ends",) * self.with_ends

    def workspace_of(self, inputs: Specs) -> int:
        return 4 * self.experts * plan.MOST_SORTING_BLOCKS

    def out_label(self, result: str) -> str:
        return f"out.{result}"

    def axes(self, inputs: Specs) -> Axes:
        return Axes(
            {"x": (None, None), "group_sizes": (None,), "rows": (None, None), "choices": (None,), "ends": (None,)}
        )

    def plan(self, views: Views, kept: frozenset[str], target: Target) -> Plan:
        return plan.route(views, self.align, target)

    def compute(self, work: Work) -> None:
        from . import portable

        portable.route(work, self.align)


class _Routed(Differentiable):
    """A call that moves rows along a routing."""

    counts = row_ids = frozenset({"rows", "choices"})
    integer_inputs = counts | {"expert_ids"}
    moves: ClassVar[Moves]

    def require_routing(self, inputs: Specs) -> None:
        self.require_floats(inputs)
        for name, rank in (("rows", 2), ("choices", 1)):
            self.require_dtype(f"routing.{name}", inputs[name], "int32", "int64")
            if len(inputs[name].shape) != rank:
                raise ValueError(f"{self.name}: routing.{name} must have rank {rank}, got shape {inputs[name].shape}")
        sizes = inputs["choices"].shape[0], inputs["rows"].shape[0] * inputs["rows"].shape[1]
        if any(isinstance(size, int) and size > MOST_ROWS for size in sizes):
            raise ValueError(f"{self.name}: a routing has at most 2**30 rows and choices, got {sizes}")

    def check_counts(self, name: str, values: Array, inputs: Specs) -> None:
        tokens, top = inputs["rows"].shape
        end = inputs["choices"].shape[0] if name == "rows" else tokens * top
        if values.size and not -1 <= values.min() <= values.max() < end:
            bad = values.min() if values.min() < -1 else values.max()
            raise ValueError(f"{self.name}: routing.{name} must be from -1 to {end - 1}, got {bad}")

    def input_axes(self, inputs: Specs) -> Axes:
        """Any row may go anywhere, so only the columns split."""
        labels = {name: (None,) * len(spec.shape) for name, spec in inputs.items()}
        ranks = {"x": len(inputs["x"].shape), "y": len(self.y_spec(inputs).shape)}
        return Axes({**labels, **{name: (*[None] * (rank - 1), "column") for name, rank in ranks.items()}})

    def plan(self, views: Views, kept: frozenset[str], target: Target) -> Plan:
        return plan.move(views, self.moves, target)

    def compute(self, work: Work) -> None:
        from . import portable

        portable.move(work, self.moves)


class _Permuting(_Routed):
    moves = Moves(spread=("x", "y"), gather=("dy", "dx"))

    def y_spec(self, inputs: Specs) -> Spec:
        self.require_routing(inputs)
        x, (tokens, top) = inputs["x"], inputs["rows"].shape
        width = x.shape[-1] if x.shape else 1
        self.require_shape("x", x, (tokens, width), (tokens, top, width))
        return Spec((inputs["choices"].shape[0], width), x.dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Combining(_Routed):
    """The calls of `combine`. Their x is the experts' rows.

    The layers also pass a `bias` [E, D], with `expert_ids` [T, K] and perhaps a `row_scale` [R]: a choice then adds its
    row's scale times its expert's bias, and is dropped if it has no expert. They differentiate such a call themselves.
    """

    moves = Moves(spread=("dy", "dx"), gather=("x", "y"))

    per_choice: bool = False  # y is [T, K, D], with nothing summed

    def y_spec(self, inputs: Specs) -> Spec:
        x = inputs["x"]
        self.require_dtype("rows", x, *FLOATS)
        self.require_routing(inputs)
        (tokens, top), (rows,) = inputs["rows"].shape, inputs["choices"].shape
        if len(x.shape) != 2 or surely(x.shape[0] != rows):
            raise ValueError(f"{self.name}: rows must have shape ({rows}, width), as the routing has, got {x.shape}")
        if "probs" in inputs:
            self.require_shape("probs", inputs["probs"], (tokens, top))
        return Spec((tokens, top, x.shape[1]) if self.per_choice else (tokens, x.shape[1]), x.dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Permute(_Permuting, Forward):
    kind = "permute"

    def backward(self, wrt: tuple[str, ...], x_dtype: str) -> Family:
        return PermuteBackward.of(self, wrt=wrt)

    def adjoint(self, inputs: Collection[str], x_rank: int) -> Family | None:
        return Combine(name=self.name, per_choice=x_rank == 3)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PermuteBackward(_Permuting, Backward):
    kind = "permute_backward"
    differentiable = ("x",)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Combine(_Combining, Forward):
    kind = "combine"

    def backward(self, wrt: tuple[str, ...], x_dtype: str) -> Family:
        return CombineBackward.of(self, wrt=wrt)

    def adjoint(self, inputs: Collection[str], x_rank: int) -> Family | None:
        return None if "probs" in inputs else Permute(name=self.name)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CombineBackward(_Combining, Backward):
    kind = "combine_backward"
    differentiable = ("x", "probs")
