"""The calls that make and read FP8 and FP4 data. Each that makes it derives from `Quantizing` and a plain call."""

import dataclasses
import functools
import math
from collections.abc import Collection
from typing import Any, ClassVar, Self

from ..._core.arrays import Spec, Specs, Views
from ..._core.dtypes import E8M0, FLOAT8, FLOATS
from ..._core.family import Axes, Family
from ..._core.plan import Plan, Target
from ..._core.portable import Work
from ..activation import ActivationBackward, ActivationForward
from ..norm import NormForward
from ..routing import Permute
from . import backward, dequantize, forward, producers, squares
from .format import E4M3, TRANSPOSED, Copy, Format
from .stores import Stores


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Formatted(Family):
    stored_as: tuple[Any, ...]  # a Format's fields

    @property
    def format(self) -> Format:
        return Format(*self.stored_as)

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        if "code" in fields:  # an older call text, which has a field for each part of a format
            scale_type = E8M0 if fields.pop("exponents", False) else "float32"
            layout, rounding = fields.pop("scale_layout", "row_major"), "up" if fields.pop("pow2", False) else "none"
            floor = fields.pop("amax_floor", 1e-10)
            fields["stored_as"] = Format(fields.pop("code"), fields.pop("block"), scale_type, layout, rounding, floor)
        return super().from_fields(fields)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Quantizing(_Formatted):
    """Replaces each of the results in `quantized` by the arrays of its copies."""

    is_gradient = False  # even with a dy: nothing can be differentiated through it
    quantized: ClassVar[dict[str, str]] = {"y": ""}  # for each result, the prefix of its arrays' names

    transposed_as: tuple[Any, ...] | None = None
    quant_scale: float | None = None  # where it is a plain number

    def copies(self, results: Collection[str]) -> list[Copy]:
        copies = [Copy(name, prefix, self.format, False) for name, prefix in self.quantized.items() if name in results]
        if self.transposed_as is None:
            return copies
        return copies + [Copy(c.result, c.prefix + TRANSPOSED, Format(*self.transposed_as), True) for c in copies]

    @functools.cached_property
    def plain(self) -> Family:
        """The ordinary call, whose class is the last base."""
        kind: Any = type(self).__bases__[-1]
        return kind(**{field.name: getattr(self, field.name) for field in dataclasses.fields(kind)})

    def result_names(self, inputs: Collection[str]) -> tuple[str, ...]:
        plain = self.plain.result_names(inputs)
        stored = [copy.prefix + name for copy in self.copies(plain) for name in copy.format.array_names]
        return *stored, *(name for name in plain if name not in self.quantized)

    def outputs(self, inputs: Specs) -> dict[str, Spec]:
        plain = self.plain.outputs(inputs)
        results: dict[str, Spec] = {}
        self._check_options(inputs)
        for copy in self.copies(plain):
            shape = plain[copy.result].shape
            if copy.is_transposed and len(shape) < 2:
                raise ValueError(f"{self.name}: transposed needs an x of at least rank 2, got {len(shape)}")
            specs = copy.format.specs(self.name, copy.oriented(shape), "transpose" if copy.is_transposed else "result")
            results |= {copy.prefix + name: spec for name, spec in specs.items()}
        return results | {name: spec for name, spec in plain.items() if name not in self.quantized}

    def _check_options(self, inputs: Specs) -> None:
        format, is_given = self.format, "quant_scale" in inputs or self.quant_scale is not None
        takers = [copy.format for copy in self.copies(self.quantized) if copy.format.takes_given_scale]
        if is_given and not takers:
            raise ValueError(f'{self.name}: quant_scale needs NVFP4, or a format with block="tensor" and without pow2')
        if "quant_scale" in inputs:
            self.require_dtype("quant_scale", inputs["quant_scale"], *FLOATS)
            self.require_shape("quant_scale", inputs["quant_scale"], (), (1,))
        for least, most in (taker.given_scale_exponents for taker in takers if self.quant_scale is not None):
            if not 2.0**least <= self.quant_scale <= 2.0**most:  # type: ignore[operator]
                limits = f"2**{least} and 2**{most}"
                raise ValueError(f"{self.name}: quant_scale must be between {limits}, got {self.quant_scale}")
        if self.keep_padding and (format.block in ("tensor", "square") or (format.has_tensor_scale and not is_given)):
            shared = {"tensor": 'block="tensor"', "square": "block=(128, 128)"}.get(str(format.block))
            what = shared or "NVFP4 without quant_scale"
            raise ValueError(f'{self.name}: padding="keep" cannot be used with {what}, whose scale changes')

    def may_be_dense(self, inputs: Collection[str]) -> Collection[str]:
        return [c.prefix + "scale" for c in self.copies(self.plain.result_names(inputs)) if c.format.block == "square"]

    def can_store(self, result_dtype: str, out_dtype: str) -> bool:
        as_bytes = result_dtype in FLOAT8 and out_dtype == "uint8"
        return out_dtype == result_dtype or as_bytes or (result_dtype, out_dtype) == ("uint8", E8M0)

    def out_label(self, result: str) -> str:
        return f"out.{result}"

    def axes(self, inputs: Specs) -> Axes:
        plain = self.plain.axes(inputs)
        labels, whole, batched = dict(plain.labels), plain.whole, plain.batched
        for copy in self.copies(self.plain.result_names(inputs)):
            values = copy.oriented(labels[copy.result])
            arrays = {copy.prefix + name: own for name, own in copy.format.labels(values).items()}
            labels, whole = labels | arrays, whole | copy.format.unsplittable(values)
            batched = batched | set(arrays) if copy.format.takes_a_batch and copy.result in batched else frozenset()
        if "quant_scale" in inputs:
            labels["quant_scale"] = (None,) * len(inputs["quant_scale"].shape)
        return Axes(labels, whole, plain.shapes, batched)

    def workspace_of(self, inputs: Specs) -> Any:
        plain = self.plain.outputs(inputs)
        shapes = [copy.oriented(plain[copy.result].shape) for copy in self.copies(plain)]
        return sum(256 + 4 * math.prod(shape[:-1]) + math.prod(shape) // 32 for shape in shapes)  # amaxes

    def stores(self, views: Views, kept: frozenset[str], target: Target) -> Stores:
        return Stores(self.copies(self.plain.result_names(views)), views, kept, self.quant_scale, target)

    def compute(self, work: Work) -> None:
        """The plain call leaves its results in float32 first."""
        from . import portable

        plain = self.plain.outputs(work.inputs)
        for name in self.quantized.keys() & plain.keys():
            work.add_result(name, Spec(plain[name].shape, "float32"))
        self.plain.compute(work)
        for copy in self.copies(plain):
            portable.store(work, copy, portable.of_result(work, self, copy), self.quant_scale)

    def carriers(self) -> tuple[str, ...]:
        return ()

    def adjoint(self, inputs: Collection[str], x_rank: int) -> Family | None:
        return None

    def backward(self, wrt: tuple[str, ...], x_dtype: str) -> Family:
        raise TypeError(
            f"{self.name}: quantize has no gradient, nor has backward with a format; "
            "detach the inputs (in JAX, stop_gradient), or make the call in a custom backward"
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Quantize(Quantizing, ActivationForward):
    kind = "quantize"

    @property
    def _is_by_rows(self) -> bool:
        return self.transposed_as is None and self.format.block != "square"

    def plan(self, views: Views, kept: frozenset[str], target: Target) -> Plan:
        stores = self.stores(views, kept, target)
        return (forward.plan if self._is_by_rows else squares.forward)(self, stores)

    def compute(self, work: Work) -> None:
        from . import portable

        if self._is_by_rows:
            portable.store(work, self.copies(("y",))[0], portable.of_formula(work, self), self.quant_scale)
        else:
            super().compute(work)


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizeBackward(Quantizing, ActivationBackward):
    kind = "quantize_backward"
    quantized: ClassVar[dict[str, str]] = {"dx": "x.", "dup": "up."}

    def out_label(self, result: str) -> str:
        is_stored = result.startswith(tuple(self.quantized.values()))
        return f"out.{result}" if is_stored else self.plain.out_label(result)

    def workspace_of(self, inputs: Specs) -> Any:
        return super().workspace_of(inputs) + math.prod(inputs["x"].shape) // 8  # a square's sums along and down it

    def plan(self, views: Views, kept: frozenset[str], target: Target) -> Plan:
        return backward.plan(self.for_dtypes(views), self.stores(views, kept, target))


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizeNorm(Quantizing, NormForward):
    kind = "quantize_norm"

    def plan(self, views: Views, kept: frozenset[str], target: Target) -> Plan:
        return producers.norm(self, self.stores(views, kept, target))


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizePermute(Quantizing, Permute):
    kind = "quantize_permute"

    def plan(self, views: Views, kept: frozenset[str], target: Target) -> Plan:
        return producers.permute(self.stores(views, kept, target))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dequantize(_Formatted):
    """The call of `Quantized.dequantize`. Its x is the data."""

    kind = "dequantize"
    integer_inputs = frozenset({"x", "scale"})

    def outputs(self, inputs: Specs) -> dict[str, Spec]:
        format, data = self.format, inputs["x"]
        self.require_dtype("data", data, format.data_dtype, "uint8")
        shape = (*data.shape[:-1], 2 * data.shape[-1]) if format.is_fp4 and data.shape else data.shape
        scale = format.specs(self.name, shape, "data")["scale"]
        self.require_dtype(
            "scale", inputs["scale"], scale.dtype, *{"uint8": [E8M0], E4M3: ["uint8"]}.get(scale.dtype, ())
        )
        self.require_shape("scale", inputs["scale"], scale.shape)
        if "tensor_scale" in format.array_names:
            if "tensor_scale" not in inputs:
                raise ValueError(f"{self.name}: NVFP4 data needs its tensor_scale, got None")
            self.require_dtype("tensor_scale", inputs["tensor_scale"], "float32")
            self.require_shape("tensor_scale", inputs["tensor_scale"], ())
        return {"y": Spec(shape, "float32")}

    def axes(self, inputs: Specs) -> Axes:
        format, rank = self.format, len(inputs["x"].shape)
        values = (*(f"r{axis}" for axis in range(rank - 1)), "w")[:rank]
        labels = {**format.labels(values), "x": values, "y": values}
        return Axes(
            labels, format.unsplittable(values), batched=frozenset(labels if format.takes_a_batch and rank else ())
        )

    def plan(self, views: Views, kept: frozenset[str], target: Target) -> Plan:
        return dequantize.plan(self.format, views, target)

    def compute(self, work: Work) -> None:
        from . import portable

        portable.dequantize(self.format, work)

    def backward(self, wrt: tuple[str, ...], x_dtype: str) -> Family:
        raise TypeError("dequantize: it has no gradient; detach the scale (in JAX, stop_gradient)")
