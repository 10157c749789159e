"""`Quantized`, and its conversion to and from a call's named arrays. TorchDynamo traces all of this."""

import dataclasses
from typing import Any

from .._core.results import Grads, buffers_of, container, grads_of
from .._families.quantize import Dequantize
from .._families.quantize.format import TRANSPOSED, Format
from .._frameworks import constant, run
from .formats import NVFP4, AnyFormat, format_fields
from .options import NUMBERS, finite_positive

# The keys of the two formats' fields in a call's settings. The dot keeps them apart from a defined op's parameters.
_FORMAT, _TRANSPOSED = (tuple(f"{kind}.{field}" for field in Format._fields) for kind in ("format", "transposed"))
_ARRAYS = ("data", "scale", "amax", "tensor_scale")
_QUANTIZED_GRADIENTS = ("x", "up")


def _dequantize_call(name: str, /, **settings: Any) -> str:
    return Dequantize(name=name, stored_as=tuple(settings.values())).text


@container
@dataclasses.dataclass(eq=False)
class Quantized:
    """FP8 or FP4 `data` and its `scale`: the values are about data * scale.

    `amax` is set for block="tensor". NVFP4 has a `tensor_scale` as one more factor. `transposed` is the copy with the
    last two axes swapped, if one was asked for. As `out=Quantized(data, scale)`, it gives a call its buffers.
    """

    data: Any
    scale: Any
    amax: Any = dataclasses.field(default=None, kw_only=True)
    format: AnyFormat | None = dataclasses.field(default=None, kw_only=True, metadata={"static": True})
    tensor_scale: Any = dataclasses.field(default=None, kw_only=True)
    transposed: "Quantized | None" = dataclasses.field(default=None, kw_only=True)

    def dequantize(self) -> Any:
        """The values as float32, in the data's framework."""
        settings = dict(zip(_FORMAT, format_fields("dequantize: format", self.format), strict=True))
        arrays = {"x": self.data, "scale": self.scale}
        if isinstance(self.format, NVFP4) and self.tensor_scale is not None:
            arrays["tensor_scale"] = self.tensor_scale
        return run(constant(_dequantize_call, "dequantize", settings), arrays, {})["y"]


def add_storage(
    op: str, settings: dict[str, Any], arrays: dict[str, Any], format: Any, transposed: Any, quant_scale: Any
) -> None:
    """Adds `format`, `transposed` and `quant_scale` to a call's settings, or the last to its arrays if it is one."""
    settings.update(zip(_FORMAT, format_fields(f"{op}: format", format), strict=True))
    if transposed is not None:
        settings.update(zip(_TRANSPOSED, format_fields(f"{op}: transposed", transposed), strict=True))
    if quant_scale is not None:
        (settings if isinstance(quant_scale, NUMBERS) else arrays)["quant_scale"] = quant_scale


def pop_storage_fields(op: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Takes what `add_storage` added out of the settings, and gives it as the fields of a call."""
    fields: dict[str, Any] = {"stored_as": tuple(map(settings.pop, _FORMAT))}
    if _TRANSPOSED[0] in settings:
        fields["transposed_as"] = tuple(map(settings.pop, _TRANSPOSED))
    if "quant_scale" in settings:
        fields["quant_scale"] = finite_positive(f"{op}: quant_scale", settings.pop("quant_scale"))
    return fields


def quantized_buffers(op: str, out: Any, prefix: str = "") -> dict[str, Any]:
    """The buffers in a `Quantized`, under the names of the results that they receive."""
    if out is None:
        return {}
    if not isinstance(out, Quantized):
        raise TypeError(f"{op}: {('out.' + prefix)[:-1]} must be a cupy_act.Quantized, got {type(out).__name__}")
    buffers = {prefix + name: getattr(out, name) for name in _ARRAYS if getattr(out, name) is not None}
    return buffers | quantized_buffers(op, out.transposed, prefix + TRANSPOSED)


def quantized_result(results: dict[str, Any], format: Any, transposed: Any, out: Any, prefix: str = "") -> Quantized:
    """The `Quantized` of the results whose names begin with `prefix`. If there is an `out`, it is filled in."""
    data, scale = results[prefix + "data"], results[prefix + "scale"]
    amax, tensor_scale = results.get(prefix + "amax"), results.get(prefix + "tensor_scale")
    if transposed is not None:
        given = None if out is None else out.transposed
        transposed = quantized_result(results, transposed, None, given, prefix + TRANSPOSED)
    if out is None:
        return Quantized(data, scale, amax=amax, format=format, tensor_scale=tensor_scale, transposed=transposed)
    out.data, out.scale, out.amax, out.tensor_scale = data, scale, amax, tensor_scale
    out.format, out.transposed = format, transposed
    return out


def gradient_buffers(op: str, out: Grads | None) -> dict[str, Any]:
    """`buffers_of`, where `out.x` and `out.up` are `Quantized`."""
    buffers = buffers_of(op, out)
    for name in _QUANTIZED_GRADIENTS:
        buffers |= quantized_buffers(op, buffers.pop("d" + name, None), name + ".")
    return buffers


def quantized_gradients(results: dict[str, Any], format: Any, transposed: Any, out: Grads | None) -> Grads:
    """`grads_of`, where the gradients of x and up are `Quantized`."""
    found = {name: array for name, array in results.items() if not name.startswith(("x.", "up."))}
    for name in _QUANTIZED_GRADIENTS:
        if name + ".data" in results:
            given = None if out is None else getattr(out, name)
            found["d" + name] = quantized_result(results, format, transposed, given, name + ".")
    return grads_of(found)
