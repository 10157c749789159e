"""What an op is, as data, and the calls that it makes.

Most functions here take an op's text and give text, so that `constant` can cache them and torch.compile can fix them.
"""

import functools
import json
from typing import Any, NamedTuple

from .._core.catalogue import CATALOGUE
from .._core.functions import function_of
from .._core.results import PARAMETER
from .._families.activation import ActivationBackward, ActivationForward
from .._families.quantize import Quantize, QuantizeBackward
from .options import (
    CHECKS,
    COMMON_DEFAULTS,
    GATED_DEFAULTS,
    LATER_DEFAULTS,
    finite,
    flag,
    gradient_names,
    is_array,
    number,
)
from .quantized import pop_storage_fields

FORMAT = 1
_NUMBER_SCALE = "row_scale"  # it is among a call's options if it is a number, and among its arrays if not

_GATED_NAMES = {
    "silu": "swiglu",
    "quick_gelu": "quick_geglu",
    "gelu": "geglu",
    "gelu_tanh": "geglu_tanh",
    "relu": "reglu",
    "squared_relu": "squared_reglu",
    "sigmoid": "glu",
}


class Recipe(NamedTuple):
    """An op's function and options. Its text is what a pickled op stores."""

    name: str
    function: str  # a key for `function_of`
    gated: bool
    parameters: dict[str, float | None]  # of the function, and up_cap
    options: dict[str, Any]  # those of `defaults` that this op has changed

    @property
    def text(self) -> str:
        return json.dumps({"format": FORMAT, **self._asdict()}, sort_keys=True, separators=(",", ":"))

    @property
    def defaults(self) -> dict[str, Any]:
        """The shared options that this op has, with their defaults."""
        later = {name: value for name, value in LATER_DEFAULTS.items() if name not in self.parameters}
        return {**(GATED_DEFAULTS if self.gated else {}), **COMMON_DEFAULTS, **later}

    @property
    def settings(self) -> dict[str, Any]:
        """Every parameter and option, with its value in this op."""
        return {**self.parameters, **self.defaults, **self.options}

    @property
    def is_defined(self) -> bool:
        return self.function not in CATALOGUE

    @property
    def takes_up(self) -> bool:
        return function_of(self.function).takes_up

    @property
    def heading(self) -> str:
        """The left side of the function's formula, for display."""
        return "f(x, up)" if self.takes_up else "f(x)"

    @property
    def gated_formula(self) -> str:
        """How the gate a and the up u combine, with the options as they are set."""
        a, up = ("min(a, limit)", "clip(u, -limit, limit)") if "limit" in self.options else ("a", "u")
        if self.takes_up:
            return f"f({a}, {up} + offset)" if "offset" in self.options else f"f({a}, {up})"
        clamps_result = "limit" in self.options and self.options.get("clamp_at") == "after_activation"
        gate = "min(f(a), limit)" if clamps_result else f"f({a})"
        if not self.is_defined and self.parameters.get("up_cap"):
            up = f"up_cap * tanh({up} / up_cap)"
        return f"{gate} * ({up} + offset)" if "offset" in self.options else f"{gate} * {up}"

    def changed(self, changes: dict[str, Any]) -> "Recipe":
        """The recipe with other values for some parameters or options, which are checked."""
        parameters, options = dict(self.parameters), dict(self.options)
        for key, value in changes.items():
            if key not in parameters and key not in self.defaults:
                raise TypeError(f"{self.name}: {key} is not an option of this op, which has {', '.join(self.settings)}")
            check = finite if key in parameters and self.is_defined else CHECKS.get(key, finite)
            if key in parameters and is_array(value):
                raise TypeError(
                    f"{self.name}: {key} must be a Python or NumPy number here, got {type(value).__name__}; "
                    "pass an array at the call, or a tensor to nn.Activation"
                )
            (parameters if key in parameters else options)[key] = check(f"{self.name}: {key}", value)
        if options.get("clamp_at") == "after_activation" and self.takes_up:
            raise ValueError(
                f"{self.name}: clamp_at cannot be 'after_activation' for a formula of two inputs, which has no "
                "activated gate to clamp; write the clamp into the formula"
            )
        return self._replace(parameters=parameters, options={k: v for k, v in options.items() if v != self.defaults[k]})

    def formula(self, changes: dict[str, Any]) -> dict[str, Any]:
        """The fields that the op's forward, backward and quantising calls share, after one call's `changes`."""
        scale = changes.get(_NUMBER_SCALE)
        recipe = self.changed({key: value for key, value in changes.items() if key != _NUMBER_SCALE})
        options, parameters = dict(recipe.options), dict(recipe.parameters)
        return {
            "name": self.name,
            "function": self.function,
            "gated": self.gated,
            "parameters": tuple(parameters.pop(name) for name in function_of(self.function).parameters),
            "keep_padding": options.pop("padding", None) == "keep",
            "scale": None if scale is None else number(f"{self.name}: row_scale", scale),
            **parameters,
            **options,
        }


@functools.lru_cache(maxsize=1024)
def recipe_of(text: str) -> Recipe:
    if not text.startswith("{"):
        raise ValueError(f"Op: ops come from cupy_act.get(name) or cupy_act.define, not from this class; got {text!r}")
    fields = json.loads(text)
    if fields.pop("format") > FORMAT:
        raise ValueError("this op was saved by a newer cupy_act: upgrade it")
    return Recipe(**fields)


def op_name(text: str, /) -> str:
    return recipe_of(text).name


def is_gated(text: str, /) -> bool:
    return recipe_of(text).gated


def with_options(text: str, /, **options: Any) -> str:
    return recipe_of(text).changed(options).text


def gated(text: str, /) -> str:
    recipe = recipe_of(text)
    if recipe.gated:
        raise TypeError(f"{recipe.name}: gated() needs a unary op, and this one is gated already")
    name = None if recipe.is_defined else _GATED_NAMES.get(recipe.name)
    return recipe._replace(name=name or f"gated_{recipe.name}", gated=True).text


def forward_call(text: str, /, **options: Any) -> str:
    return ActivationForward(**recipe_of(text).formula(options)).text


def plain_call_and_parameters(text: str, /) -> tuple[str, ...]:
    """The forward call without options, then the names of the parameters."""
    return forward_call(text), *recipe_of(text).parameters


def _gradient_fields(recipe: Recipe, wrt: Any, return_output: Any) -> dict[str, Any]:
    names = gradient_names(f"{recipe.name}: wrt", wrt)
    return {
        "wrt": names and tuple(PARAMETER + name if name in recipe.parameters else name for name in names),
        "return_output": flag(f"{recipe.name}: return_output", return_output),
    }


def backward_call(text: str, /, *, wrt: Any, return_output: Any, **options: Any) -> str:
    recipe = recipe_of(text)
    return ActivationBackward(**_gradient_fields(recipe, wrt, return_output), **recipe.formula(options)).text


def _quantizing_fields(recipe: Recipe, options: dict[str, Any], inapplicable: tuple[str, ...]) -> dict[str, Any]:
    """The fields of a call that quantises. The options in `inapplicable` are refused if the call gives them."""
    storage = pop_storage_fields(recipe.name, options)
    for key in inapplicable:
        if options.get(key) is not None:
            raise ValueError(f"{recipe.name}: {key} does not apply to quantize, got {options[key]!r}")
    return recipe.formula(options) | storage | {"order": "C"}  # FP8 products read their data row-major


def quantize_call(text: str, /, **options: Any) -> str:
    """`options` also has what `add_storage` added: the formats and `quant_scale`."""
    return Quantize(**_quantizing_fields(recipe_of(text), options, ("out_dtype", "save_input"))).text


def quantize_backward_call(text: str, /, *, wrt: Any, return_output: Any, **options: Any) -> str:
    recipe = recipe_of(text)
    return QuantizeBackward(
        **_quantizing_fields(recipe, options, ()), **_gradient_fields(recipe, wrt, return_output)
    ).text
