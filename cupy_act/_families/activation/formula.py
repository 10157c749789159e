"""What every call of an activation shares: its options, the checks of its inputs and the meaning of their axes."""

import dataclasses
import math

import numpy as np

from ..._core.arrays import Shape, Spec, Specs, surely
from ..._core.dtypes import COUNTS, FLOATS, INTEGERS, Array
from ..._core.family import Axes, Family, Labels
from ..._core.functions import function_of
from ..._core.results import PARAMETER

MAX_EXPERTS = 1 << 16
SAVED_DTYPE = "float8_e4m3fn"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Formula(Family):
    integer_inputs = frozenset({"row_mask", "group_sizes", "row_counts"})
    counts = frozenset({"group_sizes", "row_counts"})
    in_place = (frozenset({"x", "up", "dy", "y", "dx", "dup"}),)

    function: str
    parameters: tuple[float, ...] = ()
    gated: bool = False
    up_cap: float | None = None
    limit: float | None = None
    clamp_at: str = "after_bias"
    offset: float = 0.0
    interleave: int | None = None
    gate_first: bool = True
    out_dtype: str | None = None
    scale: float | None = None  # a row_scale that is a plain number
    save_input: str | None = None
    x_dtype: str | None = None  # the original dtype of an x that was saved as FP8

    @property
    def parameter_inputs(self) -> tuple[str, ...]:
        """The names of the arrays that may stand in for `parameters`, in order, and last for `up_cap`."""
        names = function_of(self.function).parameters
        return tuple([PARAMETER + name for name in (*names, *(("up_cap",) if self.function == "situ" else ()))])

    def y_spec(self, inputs: Specs) -> Spec:
        x = inputs["x"]
        self.require_dtype("x", x, *FLOATS)
        shape = self._check_layout(x, inputs)
        self._check_per_row(x.shape[:-1], inputs)
        self._check_counts_shape(x, inputs)
        self._check_biases(x, inputs)
        self._check_parameters(x, shape, inputs)
        return Spec(shape, self.out_dtype or x.dtype)

    def _check_layout(self, x: Spec, inputs: Specs) -> Shape:
        if "up_bias" in inputs and "up" not in inputs:
            raise ValueError(f"{self.name}: up_bias needs up; a packed x takes one bias for all its columns")
        if not self.gated:
            if "up" in inputs:
                raise TypeError(f"{self.name}: a unary op takes no up; use .gated(), or pass other arrays by keyword")
            return x.shape
        if not x.shape:
            raise ValueError(f"{self.name}: x must have at least one axis, got shape ()")
        if "up" in inputs:
            self.require_dtype("up", inputs["up"], x.dtype)
            self.require_shape("up", inputs["up"], x.shape)
            if self.interleave or not self.gate_first:
                option = "interleave" if self.interleave else "gate_first"
                raise ValueError(f"{self.name}: {option} applies to a packed x only, but up was given")
            return x.shape
        if surely(x.shape[-1] % 2 != 0):
            raise ValueError(f"{self.name}: x must have an even last axis (gates and ups), got shape {x.shape}")
        width = x.shape[-1] // 2
        if self.interleave and surely(width % self.interleave != 0):
            raise ValueError(f"{self.name}: interleave must divide half of x's width, {width}, got {self.interleave}")
        return (*x.shape[:-1], width)

    def _check_per_row(self, outer: Shape, inputs: Specs) -> None:
        for name, dtypes, more in (("row_scale", FLOATS, [()]), ("row_mask", INTEGERS, [])):
            if name in inputs:
                rows = math.prod(outer)
                self.require_dtype(name, inputs[name], *dtypes)
                self.require_shape(name, inputs[name], outer, (*outer, 1), (rows,), (rows, 1), *more)

    def _check_counts_shape(self, x: Spec, inputs: Specs) -> None:
        if "group_sizes" in inputs:
            sizes = inputs["group_sizes"]
            if "row_counts" in inputs:
                raise ValueError(f"{self.name}: pass group_sizes or row_counts, not both")
            self.require_dtype("group_sizes", sizes, *COUNTS)
            if len(sizes.shape) != 1 or surely(sizes.shape[0] > MAX_EXPERTS):
                raise ValueError(
                    f"{self.name}: group_sizes must have shape (experts,), at most {MAX_EXPERTS}, got {sizes.shape}"
                )
        if "row_counts" in inputs:
            if len(x.shape) < 2:
                raise ValueError(f"{self.name}: row_counts needs an x of shape [..., T, W], got {x.shape}")
            self.require_dtype("row_counts", inputs["row_counts"], *COUNTS)
            self.require_shape("row_counts", inputs["row_counts"], x.shape[:-2], x.shape[:-2] or (1,))

    def _experts(self, x: Spec, inputs: Specs) -> Shape:
        """(experts,), or () if the rows belong to no expert."""
        return inputs["group_sizes"].shape if "group_sizes" in inputs else x.shape[:1] if len(x.shape) == 3 else ()

    def _check_biases(self, x: Spec, inputs: Specs) -> None:
        allowed = [x.shape[-1:], *((experts, *(x.shape[-1:] or (1,))) for experts in self._experts(x, inputs))]
        for name in ("bias", "up_bias"):
            if name in inputs:
                self.require_dtype(name, inputs[name], *FLOATS)
                self.require_shape(name, inputs[name], *allowed)

    def _check_parameters(self, x: Spec, y: Shape, inputs: Specs) -> None:
        shared = [(1,), y[-1:] or (1,)]
        per_expert = [(experts, *shape) for experts in self._experts(x, inputs) for shape in shared]
        for name in inputs:
            if name.startswith(PARAMETER):
                if name not in self.parameter_inputs:
                    raise TypeError(f"{self.name}: this op has no {name}")
                self.require_dtype(name, inputs[name], *FLOATS)
                self.require_shape(name, inputs[name], (), *shared, *per_expert)

    def check_counts(self, name: str, values: Array, inputs: Specs) -> None:
        shape = inputs["x"].shape
        if values.size and values.min() < 0:
            raise ValueError(f"{self.name}: {name} must not be negative, got {values.min()}")
        if name == "row_counts" and values.size and values.max() > shape[-2]:
            raise ValueError(f"{self.name}: row_counts must be at most {shape[-2]}, x's rows, got {values.max()}")
        rows = math.prod(shape[:-1])
        if name == "group_sizes" and (total := values.sum(dtype=np.float64)) > rows:
            raise ValueError(f"{self.name}: group_sizes must add up to at most {rows}, x's rows, got {total:.0f}")

    def input_axes(self, inputs: Specs) -> Axes:
        x = inputs["x"].shape
        rows: Labels = tuple(f"r{axis}" for axis in range(len(x) - 1))
        is_packed = self.gated and "up" not in inputs
        column: Labels = (None if is_packed else "w",) if x else ()
        labels = dict.fromkeys(("y", *inputs.keys() & {"x", "up", "dy"}), rows + column)
        labels |= {f"saved_{name}": labels[name] for name in inputs.keys() & {"x", "up"}}
        shapes = {}
        for name in inputs.keys() & {"row_scale", "row_mask"}:
            is_one_value = rows and not inputs[name].shape
            labels[name] = () if is_one_value else rows
            shapes[name] = () if is_one_value else x[:-1]
        is_grouped = "group_sizes" in inputs
        per_slab = False
        for name in inputs.keys() & {"bias", "up_bias"}:
            per_expert = len(inputs[name].shape) == 2
            labels[name] = (None if is_grouped else "r0", *(column or (None,))) if per_expert else column
            per_slab |= per_expert
        parameters = inputs.keys() & self.parameter_inputs
        for name in parameters:
            shape = inputs[name].shape
            along = (None,) if not shape or surely(shape[-1] == 1) else column
            labels[name] = (None if is_grouped else "r0", *along)[2 - len(shape) :]
            per_slab |= len(shape) == 2
        whole: Labels = ()
        if is_grouped:
            labels["group_sizes"], whole = (None,), rows
        if "row_counts" in inputs:
            labels["row_counts"], shapes["row_counts"], whole = rows[:-1], x[:-2], rows[-1:]
        batched = labels.keys() - {"bias", "up_bias", *parameters} if x and not (is_grouped or per_slab) else set()
        if rows and labels.get("row_scale") == ():
            batched.discard("row_scale")
        return Axes(labels, frozenset(filter(None, whole)), shapes, frozenset(batched))
