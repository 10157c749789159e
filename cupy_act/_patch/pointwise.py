"""PyTorch's pointwise operations as expressions, with PyTorch's slope at each kink."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._core.expressions import graph as expressions
from .._core.expressions.parsing import parse
from .nodes import Node

_CONNECTIVES = ("and", "or", "invert")
CONDITIONS = (*expressions.COMPARISONS, *_CONNECTIVES)
ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "neg", "to", "dtype")
_SOFTPLUS_THRESHOLD = 20  # PyTorch's default, past which softplus(x) and x agree in float32

_GELU = {
    "none": "input * 0.5 * (1 + erf(input / sqrt(2)))",
    "tanh": "input * 0.5 * (1 + tanh(sqrt(2 / pi) * (input + 0.044715 * input**3)))",
}


def _clamp(input: Any, min: Any = None, max: Any = None) -> str:
    above = "input" if min is None or min == -math.inf else "maximum(input, min)"
    return above if max is None or max == math.inf else f"minimum({above}, max)"


def _unary(formula: str) -> Callable[..., str]:
    return lambda input: formula


def _binary(formula: str) -> Callable[..., str]:
    return lambda input, other: formula


def _extremum(name: str) -> Callable[..., str | None]:
    """A tie shares the gradient. With a number for `other`, `min` and `max` are reductions."""
    formula = f"where(input == other, (input + other) / 2, {name}(input, other))"
    return lambda input, other: formula if isinstance(other, Node) else None


def _softplus(input: Any, beta: float = 1, threshold: float = _SOFTPLUS_THRESHOLD) -> str:
    smooth = "softplus(input)" if beta == 1 else "softplus(beta * input) / beta"
    return smooth if threshold >= _SOFTPLUS_THRESHOLD else f"where(beta * input > threshold, input, {smooth})"


def _prelu(input: Node, weight: Node) -> str | None:
    """Its slopes run along axis 1, and an op's along the last. They agree for a matrix, or a single slope."""
    is_by_column = weight.shape in ((), (1,)) or len(input.shape or ()) == 2
    return "where(input > 0, input, weight * input)" if is_by_column else None


# Each rule has the signature of PyTorch's operation. It gives a formula in the names of those parameters, or None if
# the call is not pointwise.
FORMULAS: dict[str, Callable[..., str | None]] = {
    **{name: _unary(f"{name}(input)") for name in expressions.FUNCTIONS},
    **{name: _binary(f"input {sign} other") for name, sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items()},
    **{name: _binary(f"input {sign} other") for name, sign in {"eq": "==", "ne": "!=", "and": "&", "or": "|"}.items()},
    "invert": _unary("~input"),
    "add": lambda input, other, *, alpha=1: "input + other" if alpha == 1 else "input + alpha * other",
    "sub": lambda input, other, *, alpha=1: "input - other" if alpha == 1 else "input - alpha * other",
    "mul": _binary("input * other"),
    "div": _binary("input / other"),
    "truediv": _binary("input / other"),
    "pow": lambda input, exponent: "input ** exponent",
    "neg": _unary("-input"),
    "square": _unary("input ** 2"),
    "reciprocal": _unary("1 / input"),
    "rsqrt": _unary("1 / sqrt(input)"),
    "where": lambda condition, input, other: "where(condition, input, other)",
    "clamp": _clamp,
    "clip": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min),
    "clamp_max": lambda input, max: _clamp(input, None, max),
    **dict.fromkeys(("min", "minimum"), _extremum("minimum")),
    **dict.fromkeys(("max", "maximum"), _extremum("maximum")),
    "relu": _unary("maximum(0, input)"),
    "relu6": _unary("minimum(6, maximum(0, input))"),
    "hardtanh": lambda input, min_val=-1, max_val=1: "minimum(max_val, maximum(min_val, input))",
    "hardsigmoid": _unary("(minimum(3, maximum(-3, input)) + 3) / 6"),
    "hardswish": _unary("input * (minimum(3, maximum(-3, input)) + 3) / 6"),
    "leaky_relu": lambda input, negative_slope=0.01: "where(input > 0, input, negative_slope * input)",
    "prelu": _prelu,
    "elu": lambda input, alpha=1: "where(input > 0, input, alpha * expm1(input))",
    "celu": lambda input, alpha=1: "where(input > 0, input, alpha * expm1(input / alpha))",
    "selu": _unary("1.0507009873554805 * where(input > 0, input, 1.6732632423543772 * expm1(input))"),
    "silu": _unary("input * sigmoid(input)"),
    "gelu": lambda input, *, approximate="none": _GELU.get(approximate),
    "mish": _unary("input * tanh(softplus(input))"),
    "log_sigmoid": _unary("-softplus(-input)"),
    "softsign": _unary("input / (1 + abs(input))"),
    "softplus": _softplus,
}
_SIGNATURES = {name: inspect.signature(rule) for name, rule in FORMULAS.items()}


class Formula(expressions.Graph):
    """An expression in whose arithmetic a condition counts as 1 or 0, as it does in PyTorch's x * (x > 0)."""

    def __call__(self, kind: str, *given: int | float) -> int:
        conditions = expressions.conditions_taken_by(kind)
        return super().__call__(kind, *given[:conditions], *map(self._as_number, given[conditions:]))

    def _as_number(self, operand: Any) -> Any:
        is_condition = isinstance(operand, int) and self.nodes[operand][0] in expressions.CONDITIONS
        return self("where", operand, 1.0, 0.0) if is_condition else operand

    def add_step(self, node: Node, known: Mapping[Node, int]) -> int:
        """Adds a pointwise step, and gives its node. `known` has the node of each of its operands."""
        if node.name == "to":
            return self._as_number(known[node.args[0]])
        text, operands = _formula_of(node) or ("", {})
        names = {
            name: known[value] if isinstance(value, Node) else self.add("constant", float(value))
            for name, value in operands.items()
        }
        return parse(self, text, names)


def _formula_of(node: Node) -> tuple[str, dict[str, Any]] | None:
    """The step's formula, and the tensor or number for each name in it."""
    if node.kind != "operation" or node.name not in FORMULAS:
        return None
    args = node.args
    if node.target == "where" and len(args) > 1:  # the method takes the condition second
        args = (args[1], args[0], *args[2:])
    try:
        bound = _SIGNATURES[node.name].bind(*args, **node.kwargs)
    except TypeError:
        return None
    bound.apply_defaults()
    if (text := FORMULAS[node.name](*bound.args, **bound.kwargs)) is None:
        return None
    used = compile(text, "", "eval").co_names
    return text, {name: value for name, value in bound.arguments.items() if name in used}


def is_pointwise(node: Node, dtypes: set[torch.dtype]) -> bool:
    """Whether a formula can hold the step. A cast counts only if it is to one of `dtypes`, or to a tensor's dtype."""
    if node.kind == "operation" and node.name == "to":
        dtype = node.args[-1]
        is_float = dtype.name == "dtype" if isinstance(dtype, Node) else dtype in dtypes and dtype.is_floating_point
        return len(node.args) == 2 and not node.kwargs and is_float
    if (bound := _formula_of(node)) is None:
        return False
    operands = list(bound[1].values())
    conditions = 1 if node.name == "where" else len(operands) if node.name in _CONNECTIVES else 0
    if not all(isinstance(each, Node) and each.name in CONDITIONS for each in operands[:conditions]):
        return False
    tensors = [each for each in operands[conditions:] if isinstance(each, Node)]
    numbers = [each for each in operands[conditions:] if not isinstance(each, Node)]
    has_floats = node.name in _CONNECTIVES or any(each.name not in CONDITIONS for each in tensors)
    are_finite = all(isinstance(each, int | float) and abs(each) <= expressions.LARGEST_CONSTANT for each in numbers)
    return has_floats and are_finite and all(each.kind != "fact" for each in tensors)
