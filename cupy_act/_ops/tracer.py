"""Records what a user's function does to its argument."""

import contextvars
import inspect
import itertools
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from .._core.expressions.graph import (
    CONDITIONS,
    LARGEST_CONSTANT,
    LEAVES,
    MAX_OPERATIONS,
    UP,
    Graph,
    conditions_taken_by,
)

_USE_MATH = "build the formula from arithmetic, comparisons and cupy_act.math, as in ca.math.exp(x)"
_TOO_LARGE = f"a formula may have at most {MAX_OPERATIONS} distinct operations; simplify it, or split it into two ops"
_MOST_STEPS = 100 * MAX_OPERATIONS  # stops a runaway loop long before it ends

_steps: contextvars.ContextVar[Iterator[int] | None] = contextvars.ContextVar("steps", default=None)


class UntraceableError(TypeError):
    pass


def _binary(kind: str, reflected: bool = False) -> Callable[["Expression", Any], "Expression"]:
    return lambda self, other: apply(kind, other, self) if reflected else apply(kind, self, other)


def _refuse(advice: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise UntraceableError(advice)

    return refuse


class Expression:
    """Stands for x, up, a parameter or a value computed from them, while a formula is traced."""

    __slots__ = ("_kind", "_operands")

    def __init__(self, kind: str, *operands: Any) -> None:
        if (steps := _steps.get()) and next(steps) > _MOST_STEPS:
            raise ValueError(_TOO_LARGE)
        self._kind, self._operands = kind, operands

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", True)
    __and__, __rand__ = _binary("and"), _binary("and", True)
    __or__, __ror__ = _binary("or"), _binary("or", True)
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")
    __eq__, __ne__ = _binary("eq"), _binary("ne")  # type: ignore[assignment]

    def __neg__(self) -> "Expression":
        return apply("neg", self)

    def __pos__(self) -> "Expression":
        return self

    def __abs__(self) -> "Expression":
        return apply("abs", self)

    def __invert__(self) -> "Expression":
        return apply("not", self)

    __bool__ = _refuse(
        "Python's if, and, or, min and max cannot be traced; write ca.math.where(condition, a, b), "
        "ca.math.minimum or ca.math.maximum, and join conditions with & and |"
    )
    __float__ = __int__ = __index__ = _refuse(f"Python's math module cannot be traced; {_USE_MATH}")
    __array__ = __array_function__ = _refuse(f"NumPy's functions and our ops cannot be traced; {_USE_MATH}")
    __array_ufunc__ = None  # so that a NumPy scalar leaves arithmetic to this class


def _as_expression(value: Any) -> Expression:
    if isinstance(value, Expression):
        return value
    if not isinstance(value, numbers.Real | np.generic) or isinstance(value, np.flexible | np.complexfloating):
        raise UntraceableError(
            f"a constant must be a number, got {type(value).__name__}; write float(value), make it a parameter, "
            "or pass an array as bias or row_scale when you call the op"
        )
    try:
        constant = float(value)  # type: ignore[arg-type,unused-ignore]
    except OverflowError:
        constant = np.inf
    if not abs(constant) <= LARGEST_CONSTANT:
        raise ValueError(f"a constant must be finite in float32, got {constant}; use a smaller one")
    return Expression("constant", constant + 0.0)


def _as_number(value: Any) -> Expression:
    """An operand of arithmetic. A condition counts as 1 or 0, as in x * (x > 0)."""
    expression = _as_expression(value)
    return apply("where", expression, 1, 0) if expression._kind in CONDITIONS else expression


def _as_condition(value: Any) -> Expression:
    if isinstance(value, bool | np.bool_):
        return apply("ne", float(value), 0)
    if not isinstance(value, Expression) or value._kind not in CONDITIONS:
        raise UntraceableError("where, &, | and ~ need a comparison; write one in brackets, as in (x > 0) & (x < 6)")
    return value


def apply(kind: str, *operands: Any) -> Expression:
    """Records one operation on expressions or numbers."""
    conditions = conditions_taken_by(kind)
    return Expression(kind, *map(_as_condition, operands[:conditions]), *map(_as_number, operands[conditions:]))


def _call(function: Callable[..., Any], parameters: Sequence[str]) -> tuple[Any, bool]:
    """Calls the function on symbols. Gives its result, and whether it takes `up`."""
    symbols = {name: Expression("parameter", name) for name in parameters}
    try:
        slots = list(inspect.signature(function).parameters.values())[1:]
    except (TypeError, ValueError):  # written in C
        slots = []
    named = {slot.name: slot for slot in slots if slot.kind not in (slot.VAR_POSITIONAL, slot.VAR_KEYWORD)}
    takes_up = "up" in named and named["up"].default is named["up"].empty  # with a default it is a constant
    if takes_up:
        if slots[0].name != "up":
            raise UntraceableError("up must be the function's second argument, as in lambda x, up: x * up")
        symbols["up"] = Expression("up")
    for name, slot in named.items():
        if slot.default is slot.empty and name not in symbols:
            as_input = ", or name it up if it is a second input" if slot is slots[0] else ""
            raise UntraceableError(f"the parameter {name} has no value; pass {name}=... to define{as_input}")
    for name in symbols:
        if name not in named and all(slot.kind is not slot.VAR_KEYWORD for slot in slots):
            raise UntraceableError(f"the function has no parameter {name}; add it after x, or do not pass it")
    positional = [symbols.pop(n, s.default) for n, s in named.items() if s.kind is s.POSITIONAL_ONLY]
    return function(Expression("x"), *positional, **symbols), takes_up


def _flatten(result: Expression, parameters: Sequence[str], takes_up: bool) -> Graph:
    """The graph of all that `result` depends on. It does not recurse, since an expression may be deep."""
    graph, numbers, operations = Graph(), dict[int, int](), 0
    if takes_up:
        graph.add(*UP)  # this marks the formula as one of two inputs, even if it ignores the second
    pending = [result]
    while pending:
        top = pending[-1]
        operands = () if top._kind in LEAVES else top._operands
        if waiting := [operand for operand in operands if id(operand) not in numbers]:
            pending += reversed(waiting)
            continue
        pending.pop()
        held: list[Any] = [numbers[id(operand)] for operand in operands] or list(top._operands)
        if top._kind == "parameter":
            if held[0] not in parameters:
                raise UntraceableError(f"the parameter {held[0]} belongs to another formula; pass it to define")
            held = [parameters.index(held[0])]
        if top._kind == "up" and not takes_up:
            raise UntraceableError("up belongs to another formula; make it this function's second argument")
        size = len(graph.nodes)
        numbers[id(top)] = graph.add(top._kind, *held)
        operations += bool(operands) and len(graph.nodes) > size
        if operations > MAX_OPERATIONS:
            raise ValueError(_TOO_LARGE)
    return graph


def trace(what: str, function: Callable[..., Any], parameters: Sequence[str]) -> str:
    """The text of the function's graph. Errors begin with `what`."""
    token = _steps.set(itertools.count())
    try:
        result, takes_up = _call(function, parameters)
        if not isinstance(result, Expression):
            raise UntraceableError(
                f"the function must return an expression of x, got {type(result).__name__}; {_USE_MATH}"
            )
        return _flatten(_as_number(result), parameters, takes_up).text(parameters)
    except UntraceableError as error:
        raise TypeError(f"{what}: {error}") from error
    except Exception as error:
        if isinstance(error, ValueError):
            raise ValueError(f"{what}: {error}") from error
        raise TypeError(f"{what}: the function cannot be traced ({error}); {_USE_MATH}") from error
    finally:
        _steps.reset(token)
