"""What the ops other than activations share: the convolution, the norms, the decay gate, `permute` and `combine`."""

import dataclasses
from typing import Any, NoReturn

from .._core.family import family_of
from .._core.results import Grads, buffers_of, grads_of
from .._families.norm import NormForward
from .._families.quantize import QuantizeNorm, QuantizePermute
from .._frameworks import constant, run
from .builtin import UNARY_NAMES, get
from .op import Op
from .options import flag, gradient_names
from .quantized import Quantized, add_storage, pop_storage_fields, quantized_buffers, quantized_result
from .recipe import recipe_of


def activation_text(op: str, activation: Any) -> str | None:
    """Checks the type of an `activation` argument, and gives its op's text. TorchDynamo traces this."""
    if isinstance(activation, str):
        if activation not in UNARY_NAMES:
            raise ValueError(
                f"{op}: activation must be a unary op, None or one of {', '.join(UNARY_NAMES)}; got {activation!r}"
            )
        activation = get(activation)
    if activation is not None and not isinstance(activation, Op):
        raise TypeError(
            f"{op}: activation must be a unary op, such as cupy_act.silu, or None, got {type(activation).__name__}"
        )
    return None if activation is None else activation._text


def activation_fields(op: str, text: str | None) -> dict[str, Any]:
    """The fields by which a family applies the activation with this text. Only a plain unary op will do."""
    if text is None:
        return {}
    recipe = recipe_of(text)
    if recipe.gated:
        raise ValueError(f"{op}: activation must be a unary op, got {recipe.name}, which is gated")
    if recipe.options:
        raise ValueError(f"{op}: activation has options that cannot apply here: {', '.join(recipe.options)}")
    return {"function": recipe.function, "parameters": recipe.formula({})["parameters"]}


def _backward_call(forward_call: str, /, wrt: Any, return_output: Any) -> str:
    """The text of the backward call that belongs to a forward call."""
    forward = family_of(forward_call)
    names = gradient_names(f"{forward.name}: wrt", wrt)
    wants_y = flag(f"{forward.name}: return_output", return_output)
    backward = forward.backward(wrt=(), x_dtype="")  # only an activation saves x in another dtype
    return backward.replace(wrt=names, return_output=wants_y).text


def _quantize_call(forward_call: str, /, **settings: Any) -> str:
    """The text of the call that quantises the result of a norm or of `permute`."""
    forward = family_of(forward_call)
    quantizing = QuantizeNorm if isinstance(forward, NormForward) else QuantizePermute
    return quantizing(**dataclasses.asdict(forward), **pop_storage_fields(forward.name, settings)).text


def with_given(arrays: dict[str, Any], /, **optional: Any) -> dict[str, Any]:
    """Adds those of the optional arrays that are not None to `arrays`, and returns it."""
    for name, array in optional.items():
        if array is not None:
            arrays[name] = array
    return arrays


class FixedOp:
    """An op that holds no options, since it takes them all at the call. There is one of each, pickled by its name."""

    __slots__ = ()
    name: str

    def _backward(self, call: str, arrays: dict[str, Any], wrt: Any, return_output: bool, out: Grads | None) -> Grads:
        call = constant(_backward_call, call, {"wrt": wrt, "return_output": return_output})
        return grads_of(run(call, arrays, buffers_of(self.name, out)))

    def _quantize(self, call: str, arrays: dict[str, Any], format: Any, quant_scale: Any, out: Any) -> Quantized:
        settings: dict[str, Any] = {}
        add_storage(self.name, settings, arrays, format, None, quant_scale)
        results = run(constant(_quantize_call, call, settings), arrays, quantized_buffers(self.name, out))
        return quantized_result(results, format, None, out)

    @property
    def __name__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<cupy_act.{self.name}>"

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"{self.name}: ops are immutable")
