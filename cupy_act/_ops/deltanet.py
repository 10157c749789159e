"""The norms and the decay gate: with the convolution, the ops around Gated DeltaNet's recurrence."""

from collections.abc import Sequence
from typing import Any, SupportsFloat

from .._core.results import Grads
from .._families.decay import DecayForward
from .._families.norm import NormForward
from .._frameworks import constant, run
from .builtin import silu
from .fixed import FixedOp, activation_fields, activation_text, with_given
from .formats import AnyFormat
from .op import Op
from .options import finite, flag
from .quantized import Quantized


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
        **activation_fields(name, activation),
    ).text


class L2Norm(FixedOp):
    """y = x / sqrt(sum(x**2) + eps), over the last axis."""

    name = "l2_norm"

    def __call__(self, x: Any, *, eps: SupportsFloat = 1e-6, out: Any = None) -> Any:
        return run(constant(_norm_call, self.name, {"eps": eps, "takes_mean": False}), {"x": x}, with_given({}, y=out))[
            "y"
        ]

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


class RmsNorm(FixedOp):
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
        return run(self._call(eps, weight_offset), with_given({"x": x}, weight=weight), with_given({}, y=out))["y"]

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
        arrays = with_given({"x": x, "dy": dy}, weight=weight)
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
        return self._quantize(
            self._call(eps, weight_offset), with_given({"x": x}, weight=weight), format, quant_scale, out
        )


class GatedRmsNorm(FixedOp):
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
            "activation": activation_text(self.name, activation),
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
        arrays = with_given({"x": x, "gate": gate}, weight=weight)
        return run(self._call(activation, eps, weight_offset, gate_before_norm), arrays, with_given({}, y=out))["y"]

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
        arrays = with_given({"x": x, "dy": dy, "gate": gate}, weight=weight)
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
        return self._quantize(call, with_given({"x": x, "gate": gate}, weight=weight), format, quant_scale, out)


class DecayGate(FixedOp):
    """y = -exp(a_log) * softplus(x + dt_bias), in float32, or in float64 when x is.

    x is [..., W] and dt_bias [W]. a_log is [heads], and each head covers W / heads adjacent columns.
    """

    name = "decay_gate"
    _call = DecayForward(name=name).text

    def __call__(self, x: Any, a_log: Any, dt_bias: Any = None, *, out: Any = None) -> Any:
        return run(self._call, with_given({"x": x, "a_log": a_log}, dt_bias=dt_bias), with_given({}, y=out))["y"]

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
        arrays = with_given({"x": x, "dy": dy, "a_log": a_log}, dt_bias=dt_bias)
        return self._backward(self._call, arrays, wrt, return_output, out)


l2_norm = L2Norm()
rms_norm = RmsNorm()
gated_rms_norm = GatedRmsNorm()
decay_gate = DecayGate()
