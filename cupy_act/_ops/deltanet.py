"""The ops around Gated DeltaNet's recurrence."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NoReturn, SupportsFloat

from .._core.family import family_of
from .._core.results import Grads, buffers_of, grads_of
from .._families.decay import DecayForward
from .._families.norm import NormForward
from .._families.quantize import QuantizeNorm, QuantizePermute
from .._frameworks import constant, run
from .builtin import UNARY_NAMES, get, silu
from .formats import AnyFormat
from .op import Op
from .options import finite, flag, gradient_names
from .quantized import Quantized, add_storage, quantized_buffers, quantized_result, storage_fields
from .recipe import recipe_of


def _text_of(op: str, activation: Any) -> str | None:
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


def _function(op: str, text: str | None) -> dict[str, Any]:
    if text is None:
        return {}
    recipe = recipe_of(text)
    if recipe.gated:
        raise ValueError(f"{op}: activation must be a unary op, got {recipe.name}, which is gated")
    if recipe.options:
        raise ValueError(f"{op}: activation has options that cannot apply here: {', '.join(recipe.options)}")
    return {"function": recipe.function, "parameters": recipe.formula({})["parameters"]}


def _norm_call(
    name: str,
    /,
    eps: Any,
    takes_mean: bool,
    activation: str | None = None,
    weight_offset: Any = 0.0,
    gate_before_norm: Any = False,
) -> str:
    if (eps := finite(f"{name}: eps", eps)) < 0:
        raise ValueError(f"{name}: eps must not be negative, got {eps}")
    return NormForward(
        name=name,
        eps=eps,
        takes_mean=takes_mean,
        weight_offset=finite(f"{name}: weight_offset", weight_offset),
        gate_before_norm=flag(f"{name}: gate_before_norm", gate_before_norm),
        **_function(name, activation),
    ).text


def _backward_call(forward_call: str, /, wrt: Any, return_output: Any) -> str:
    forward = family_of(forward_call)
    names = gradient_names(f"{forward.name}: wrt", wrt)
    wants_y = flag(f"{forward.name}: return_output", return_output)
    return forward.backward((), "").replace(wrt=names, return_output=wants_y).text


def _quantize_call(forward_call: str, /, **settings: Any) -> str:
    forward = family_of(forward_call)
    quantizing = QuantizeNorm if isinstance(forward, NormForward) else QuantizePermute
    return quantizing(**dataclasses.asdict(forward), **storage_fields(forward.name, settings)).text


def _given(arrays: dict[str, Any], /, **optional: Any) -> dict[str, Any]:
    """`arrays`, with those of the optional ones that are not None."""
    for name, array in optional.items():
        if array is not None:
            arrays[name] = array
    return arrays


class _Layer:
    """An op that is one object for good, as a function is."""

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


class L2Norm(_Layer):
    """y = x / sqrt(sum(x**2) + eps), over the last axis."""

    name = "l2_norm"

    def __call__(self, x: Any, *, eps: SupportsFloat = 1e-6, out: Any = None) -> Any:
        return run(constant(_norm_call, self.name, {"eps": eps, "takes_mean": False}), {"x": x}, _given({}, y=out))["y"]

    def backward(
        self,
        dy: Any,
        x: Any,
        *,
        eps: SupportsFloat = 1e-6,
        wrt: Sequence[str] | None = None,
        return_output: bool = False,
        out: Grads | None = None,
    ) -> Grads:
        """The gradient of x."""
        call = constant(_norm_call, self.name, {"eps": eps, "takes_mean": False})
        return self._backward(call, {"x": x, "dy": dy}, wrt, return_output, out)


class RmsNorm(_Layer):
    """y = (weight + weight_offset) * x / sqrt(mean(x**2) + eps), over the last axis.

    weight is [W], or [groups, W] like x's last two axes. Without it the first factor is 1, whatever `weight_offset` is.
    """

    name = "rms_norm"

    def _call(self, eps: Any, weight_offset: Any) -> str:
        return constant(_norm_call, self.name, {"eps": eps, "takes_mean": True, "weight_offset": weight_offset})

    def __call__(
        self,
        x: Any,
        weight: Any = None,
        *,
        eps: SupportsFloat = 1e-6,
        weight_offset: SupportsFloat = 0.0,
        out: Any = None,
    ) -> Any:
        return run(self._call(eps, weight_offset), _given({"x": x}, weight=weight), _given({}, y=out))["y"]

    def backward(
        self,
        dy: Any,
        x: Any,
        weight: Any = None,
        *,
        eps: SupportsFloat = 1e-6,
        weight_offset: SupportsFloat = 0.0,
        wrt: Sequence[str] | None = None,
        return_output: bool = False,
        out: Grads | None = None,
    ) -> Grads:
        """The gradients of x and weight."""
        arrays = _given({"x": x, "dy": dy}, weight=weight)
        return self._backward(self._call(eps, weight_offset), arrays, wrt, return_output, out)

    def quantize(
        self,
        x: Any,
        weight: Any = None,
        *,
        format: AnyFormat,
        quant_scale: Any = None,
        eps: SupportsFloat = 1e-6,
        weight_offset: SupportsFloat = 0.0,
        out: Quantized | None = None,
    ) -> Quantized:
        """The forward call, stored as FP8 or FP4 in the same pass, as by an activation's `quantize`."""
        return self._quantize(self._call(eps, weight_offset), _given({"x": x}, weight=weight), format, quant_scale, out)


class GatedRmsNorm(_Layer):
    """y = (weight + weight_offset) * x / sqrt(mean(x**2) + eps) * activation(gate), over the last axis.

    With `gate_before_norm` it is Mamba-2's: `rms_norm` of x * activation(gate).

    weight is [W], or [groups, W] like x's last two axes. Without it the first factor is 1, whatever `weight_offset` is.
    `activation` is a unary op, or None for the gate as it is.
    """

    name = "gated_rms_norm"

    def _call(self, activation: Any, eps: Any, weight_offset: Any, gate_before_norm: Any) -> str:
        options = {
            "eps": eps,
            "takes_mean": True,
            "activation": _text_of(self.name, activation),
            "weight_offset": weight_offset,
            "gate_before_norm": gate_before_norm,
        }
        return constant(_norm_call, self.name, options)

    def __call__(
        self,
        x: Any,
        gate: Any,
        weight: Any = None,
        *,
        activation: Op | str | None = silu,
        eps: SupportsFloat = 1e-6,
        weight_offset: SupportsFloat = 0.0,
        gate_before_norm: bool = False,
        out: Any = None,
    ) -> Any:
        arrays = _given({"x": x, "gate": gate}, weight=weight)
        return run(self._call(activation, eps, weight_offset, gate_before_norm), arrays, _given({}, y=out))["y"]

    def backward(
        self,
        dy: Any,
        x: Any,
        gate: Any,
        weight: Any = None,
        *,
        activation: Op | str | None = silu,
        eps: SupportsFloat = 1e-6,
        weight_offset: SupportsFloat = 0.0,
        gate_before_norm: bool = False,
        wrt: Sequence[str] | None = None,
        return_output: bool = False,
        out: Grads | None = None,
    ) -> Grads:
        """The gradients of x, gate and weight."""
        arrays = _given({"x": x, "dy": dy, "gate": gate}, weight=weight)
        call = self._call(activation, eps, weight_offset, gate_before_norm)
        return self._backward(call, arrays, wrt, return_output, out)

    def quantize(
        self,
        x: Any,
        gate: Any,
        weight: Any = None,
        *,
        format: AnyFormat,
        quant_scale: Any = None,
        activation: Op | str | None = silu,
        eps: SupportsFloat = 1e-6,
        weight_offset: SupportsFloat = 0.0,
        gate_before_norm: bool = False,
        out: Quantized | None = None,
    ) -> Quantized:
        """The forward call, stored as FP8 or FP4 in the same pass, as by an activation's `quantize`."""
        call = self._call(activation, eps, weight_offset, gate_before_norm)
        return self._quantize(call, _given({"x": x, "gate": gate}, weight=weight), format, quant_scale, out)


class DecayGate(_Layer):
    """y = -exp(a_log) * softplus(x + dt_bias), in float32, or in float64 when x is.

    x is [..., W] and dt_bias [W]. a_log is [heads], and each head covers W / heads adjacent columns.
    """

    name = "decay_gate"
    _call = DecayForward(name=name).text

    def __call__(self, x: Any, a_log: Any, dt_bias: Any = None, *, out: Any = None) -> Any:
        return run(self._call, _given({"x": x, "a_log": a_log}, dt_bias=dt_bias), _given({}, y=out))["y"]

    def backward(
        self,
        dy: Any,
        x: Any,
        a_log: Any,
        dt_bias: Any = None,
        *,
        wrt: Sequence[str] | None = None,
        return_output: bool = False,
        out: Grads | None = None,
    ) -> Grads:
        """The gradients of x, a_log and dt_bias."""
        arrays = _given({"x": x, "dy": dy, "a_log": a_log}, dt_bias=dt_bias)
        return self._backward(self._call, arrays, wrt, return_output, out)


l2_norm = L2Norm()
rms_norm = RmsNorm()
gated_rms_norm = GatedRmsNorm()
decay_gate = DecayGate()
