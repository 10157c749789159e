"""The calls that make and read FP8 data."""

import dataclasses
from collections.abc import Collection

from ..._core.arrays import Spec, Specs, Views
from ..._core.dtypes import E8M0, FLOATS
from ..._core.family import Axes, Family
from ..._core.plan import Plan, Target
from ..._core.portable import Work
from ..activation.formula import Formula
from . import plan
from .scaling import Scaling


@dataclasses.dataclass(frozen=True, kw_only=True)
class Quantize(Formula, Scaling):
    kind = "quantize"

    quant_scale: float | None = None  # where it is a plain number

    def result_names(self, inputs: Collection[str]) -> tuple[str, ...]:
        return ("data", "scale", "amax") if self.block == "tensor" else ("data", "scale")

    def outputs(self, inputs: Specs) -> dict[str, Spec]:
        shape = self.y_spec(inputs).shape
        if "quant_scale" in inputs or self.quant_scale is not None:
            if self.block != "tensor" or self.pow2:
                raise ValueError(f'{self.name}: quant_scale needs a format with block="tensor" and without pow2')
            if "quant_scale" in inputs:
                self.require_dtype("quant_scale", inputs["quant_scale"], *FLOATS)
                self.require_shape("quant_scale", inputs["quant_scale"], (), (1,))
        results = {"data": Spec(shape, self.code), "scale": self.scale_spec(shape)}
        if self.block == "tensor":
            if self.keep_padding:
                raise ValueError(f'{self.name}: padding="keep" cannot be used with block="tensor", whose scale changes')
            results["amax"] = Spec((), "float32")
        return results

    def can_store(self, result_dtype: str, out_dtype: str) -> bool:
        return out_dtype == result_dtype or (result_dtype, out_dtype) in ((self.code, "uint8"), ("uint8", E8M0))

    def out_label(self, result: str) -> str:
        return f"out.{result}"

    def axes(self, inputs: Specs) -> Axes:
        axes = self.input_axes(inputs)
        rows = axes.labels["y"][:-1]
        labels = {**axes.labels, "data": axes.labels["y"], "scale": self.scale_labels(rows), "amax": ()}
        if "quant_scale" in inputs:
            labels["quant_scale"] = (None,) * len(inputs["quant_scale"].shape)
        batched = axes.batched | {"data", "scale"} if self.is_per_row and axes.batched else frozenset()
        return Axes(labels, axes.whole | self.unsplittable(rows), axes.shapes, batched)

    def plan(self, views: Views, kept: frozenset[str], target: Target) -> Plan:
        return plan.quantize(self, self, self.quant_scale, views, kept, target)

    def compute(self, work: Work) -> None:
        from . import portable

        portable.quantize(self, self, self.quant_scale, work)

    def backward(self, wrt: tuple[str, ...], x_dtype: str) -> Family:
        raise TypeError(f"{self.name}: quantize has no gradient; detach its inputs, or call it in a custom backward")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dequantize(Scaling):
    """Its x is the data."""

    kind = "dequantize"
    integer_inputs = frozenset({"x", "scale"})

    def outputs(self, inputs: Specs) -> dict[str, Spec]:
        data = inputs["x"]
        scale = self.scale_spec(data.shape)
        self.require_dtype("data", data, self.code, "uint8")
        self.require_dtype("scale", inputs["scale"], scale.dtype, *((E8M0,) if self.exponents else ()))
        self.require_shape("scale", inputs["scale"], scale.shape)
        return {"y": Spec(data.shape, "float32")}

    def axes(self, inputs: Specs) -> Axes:
        rank = len(inputs["x"].shape)
        rows = tuple(f"r{axis}" for axis in range(rank - 1))
        data = (*rows, "w")[:rank]
        labels = {"x": data, "y": data, "scale": self.scale_labels(rows)}
        return Axes(labels, self.unsplittable(rows), batched=frozenset(labels if self.is_per_row and rank else ()))

    def plan(self, views: Views, kept: frozenset[str], target: Target) -> Plan:
        return plan.dequantize(self, views, target)

    def compute(self, work: Work) -> None:
        from . import portable

        portable.dequantize(self, work)

    def backward(self, wrt: tuple[str, ...], x_dtype: str) -> Family:
        raise TypeError("dequantize: it has no gradient; detach the scale")
