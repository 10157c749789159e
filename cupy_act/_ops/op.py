"""The activation op."""

from collections.abc import Sequence
from typing import Any, NoReturn, Self, Unpack

from .._core.functions import function_of
from .._core.results import PARAMETER, Grads, buffers_of, grads_of
from .._cuda.source import function_source
from .._frameworks import constant, run
from . import recipe
from .formats import AnyFormat
from .manual import InstanceDoc, InstanceSignature, describe
from .options import NUMBERS, CallOptions, Options, is_array
from .quantized import (
    Quantized,
    add_storage,
    gradient_buffers,
    quantized_buffers,
    quantized_gradients,
    quantized_result,
)


def _add_given(
    arrays: dict[str, Any],
    options: Any,
    up: Any,
    bias: Any,
    up_bias: Any,
    row_scale: Any,
    row_mask: Any,
    group_sizes: Any,
    row_counts: Any,
) -> None:
    """Adds the arrays that are not None. A `row_scale` that is a number goes to the options.

    It is spelled out, because a loop would slow every call.
    """
    if up is not None:
        arrays["up"] = up
    if bias is not None:
        arrays["bias"] = bias
    if up_bias is not None:
        arrays["up_bias"] = up_bias
    if row_scale is not None:
        (options if isinstance(row_scale, NUMBERS) else arrays)["row_scale"] = row_scale
    if row_mask is not None:
        arrays["row_mask"] = row_mask
    if group_sizes is not None:
        arrays["group_sizes"] = group_sizes
    if row_counts is not None:
        arrays["row_counts"] = row_counts


def _move_array_parameters(parameters: tuple[str, ...], options: Any, arrays: dict[str, Any]) -> None:
    """Moves the parameters that are arrays out of the options, which are constants of the call."""
    for name in parameters:
        if name in options and is_array(options[name]):
            arrays[PARAMETER + name] = options.pop(name)


class Op:
    """An activation with its options. Like a NumPy ufunc it is called on arrays, of any supported framework.

    Ops are immutable, hashable, picklable and equal by value. Take one from the package, such as `cupy_act.swiglu`, or
    from `get` or `define`. Do not call this class.
    """

    _text: str = ""  # torch 2.11 reads it from a blank instance when compiled code makes an op
    _plain_call: str  # the text of the forward call without options
    _parameters: tuple[str, ...]  # the names of the function's parameters

    __signature__ = InstanceSignature()

    def __init__(self, text: str, /) -> None:
        object.__setattr__(self, "_text", text)
        texts = constant(recipe.plain_call_and_parameters, text, {})
        object.__setattr__(self, "_plain_call", texts[0])
        object.__setattr__(self, "_parameters", texts[1:])

    def __call__(
        self,
        x: Any,
        up: Any = None,
        *,
        bias: Any = None,
        up_bias: Any = None,
        row_scale: Any = None,
        row_mask: Any = None,
        group_sizes: Any = None,
        row_counts: Any = None,
        out: Any = None,
        **options: Unpack[CallOptions],
    ) -> Any:
        """The activation of `x`, with x's type and device. `help(op)` has the formula and the arguments."""
        arrays = {"x": x}
        if up is not None:
            arrays["up"] = up
        if not (bias is up_bias is row_scale is row_mask is group_sizes is row_counts is None):  # most calls give none
            _add_given(arrays, options, None, bias, up_bias, row_scale, row_mask, group_sizes, row_counts)
        if options:
            for name in self._parameters:  # most parameters are numbers, and then there is nothing to call
                if name in options and not isinstance(options[name], NUMBERS):  # type: ignore[literal-required]
                    _move_array_parameters(self._parameters, options, arrays)
            call = constant(recipe.forward_call, self._text, options)
        else:
            call = self._plain_call
        return run(call, arrays, {} if out is None else {"y": out})["y"]

    def backward(
        self,
        dy: Any,
        x: Any,
        up: Any = None,
        *,
        bias: Any = None,
        up_bias: Any = None,
        row_scale: Any = None,
        row_mask: Any = None,
        group_sizes: Any = None,
        row_counts: Any = None,
        wrt: Sequence[str] | None = None,
        return_output: bool = False,
        format: AnyFormat | None = None,
        transposed: AnyFormat | None = None,
        quant_scale: Any = None,
        out: Grads | None = None,
        **options: Unpack[CallOptions],
    ) -> Grads:
        """The gradients of the forward call with the same arguments, given `dy`, the gradient of its result.

        `wrt` names the gradients wanted, such as `("x", "alpha")`; the default is all. `return_output=True` also fills
        `Grads.y` in the same pass. `out=Grads(x=...)` gives buffers for some or all of the results.
        With `format`, the gradients of x and up are `Quantized`; `transposed` and `quant_scale` are as in `quantize`.
        """
        arrays = {"x": x, "dy": dy}
        if transposed is not None and "transposed" in self._parameters:  # a defined op's own parameter comes first
            options["transposed"], transposed = transposed, None  # type: ignore[typeddict-unknown-key]
        _add_given(arrays, options, up, bias, up_bias, row_scale, row_mask, group_sizes, row_counts)
        if options:
            _move_array_parameters(self._parameters, options, arrays)
        settings = {"wrt": wrt, "return_output": return_output, **options}
        if format is transposed is quant_scale is None:
            call = constant(recipe.backward_call, self._text, settings)
            return grads_of(run(call, arrays, {} if out is None else buffers_of(self.name, out)))
        add_storage(self.name, settings, arrays, format, transposed, quant_scale)
        call = constant(recipe.quantize_backward_call, self._text, settings)
        return quantized_gradients(run(call, arrays, gradient_buffers(self.name, out)), format, transposed, out)

    def quantize(
        self,
        x: Any,
        up: Any = None,
        *,
        format: AnyFormat,
        transposed: AnyFormat | None = None,
        quant_scale: Any = None,
        bias: Any = None,
        up_bias: Any = None,
        row_scale: Any = None,
        row_mask: Any = None,
        group_sizes: Any = None,
        row_counts: Any = None,
        out: Quantized | None = None,
        **options: Unpack[CallOptions],
    ) -> Quantized:
        """The forward call, stored as FP8 or FP4 in the same pass. It has no gradient.

        `transposed` is the format of a second copy, of y's last two axes swapped, as a weight's gradient needs it.
        `quant_scale`, a number or an array of one value, is the tensor's scale for `FP8(block="tensor")` or `NVFP4`.
        `out=Quantized(data, scale)` gives the buffers.
        """
        name, arrays, settings = self.name, {"x": x}, dict(options)
        if transposed is not None and "transposed" in self._parameters:  # as in `backward`
            settings["transposed"], transposed = transposed, None
        if settings:
            _move_array_parameters(self._parameters, settings, arrays)
        _add_given(arrays, settings, up, bias, up_bias, row_scale, row_mask, group_sizes, row_counts)
        add_storage(name, settings, arrays, format, transposed, quant_scale)
        call = constant(recipe.quantize_call, self._text, settings)
        return quantized_result(run(call, arrays, quantized_buffers(name, out)), format, transposed, out)

    def with_options(self, **options: Unpack[Options]) -> Self:
        """This op with other defaults, which its forward and backward calls then share."""
        return type(self)(constant(recipe.with_options, self._text, options))

    def gated(self) -> Self:
        """The gated form of a unary op: `silu.gated() == swiglu`."""
        return type(self)(constant(recipe.gated, self._text, {}))

    def plot(self, low: float = -5.0, high: float = 5.0, *, ax: Any = None) -> Any:
        """Draws f and f' with matplotlib, on `ax` or a new figure, and returns the axes."""
        from . import notebook

        return notebook.plot(recipe.recipe_of(self._text), low, high, ax)

    def cuda_source(self) -> str:
        """The CUDA functor that gives f and its slopes, for reading. Its form may change between versions."""
        return function_source(function_of(recipe.recipe_of(self._text).function))

    def _repr_latex_(self) -> str:
        from . import notebook

        return notebook.latex(recipe.recipe_of(self._text))

    @property
    def name(self) -> str:
        return constant(recipe.op_name, self._text, {})

    @property
    def __name__(self) -> str:
        return self.name

    @property
    def is_gated(self) -> bool:
        return constant(recipe.is_gated, self._text, {})

    def __eq__(self, other: object) -> bool:
        return self._text == other._text if isinstance(other, Op) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._text)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._text,)

    def __repr__(self) -> str:
        return constant(describe, self._text, {})

    def __setattr__(self, name: str, value: Any = None) -> NoReturn:
        raise AttributeError(f"{self.name}: ops are immutable; use with_options()")

    __delattr__ = __setattr__


Op.__doc__ = InstanceDoc(Op.__doc__)  # type: ignore[assignment]
