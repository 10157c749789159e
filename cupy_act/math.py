"""The functions that a formula for `cupy_act.define` may use, beside arithmetic, powers and comparisons."""

from ._ops import tracer as _tracer

__all__ = [
    "abs",
    "cos",
    "erf",
    "exp",
    "expm1",
    "log",
    "log1p",
    "maximum",
    "minimum",
    "relu",
    "sigmoid",
    "sin",
    "softplus",
    "sqrt",
    "tanh",
    "where",
]

_Result = _tracer.Expression
_Value = _Result | float


def exp(x: _Value, /) -> _Result:
    """e to the power x."""
    return _tracer.apply("exp", x)


def expm1(x: _Value, /) -> _Result:
    """exp(x) - 1, accurate near 0."""
    return _tracer.apply("expm1", x)


def log(x: _Value, /) -> _Result:
    """The natural logarithm."""
    return _tracer.apply("log", x)


def log1p(x: _Value, /) -> _Result:
    """log(1 + x), accurate near 0."""
    return _tracer.apply("log1p", x)


def sqrt(x: _Value, /) -> _Result:
    """The square root."""
    return _tracer.apply("sqrt", x)


def sin(x: _Value, /) -> _Result:
    """The sine, of radians."""
    return _tracer.apply("sin", x)


def cos(x: _Value, /) -> _Result:
    """The cosine, of radians."""
    return _tracer.apply("cos", x)


def tanh(x: _Value, /) -> _Result:
    """The hyperbolic tangent."""
    return _tracer.apply("tanh", x)


def erf(x: _Value, /) -> _Result:
    """The error function."""
    return _tracer.apply("erf", x)


def sigmoid(x: _Value, /) -> _Result:
    """1 / (1 + exp(-x))."""
    return _tracer.apply("sigmoid", x)


def softplus(x: _Value, /) -> _Result:
    """log(1 + exp(x)), accurate in both tails."""
    return _tracer.apply("softplus", x)


def relu(x: _Value, /) -> _Result:
    """max(x, 0), with slope 0 at 0."""
    return _tracer.apply("relu", x)


def abs(x: _Value, /) -> _Result:
    """The absolute value, with slope 0 at 0."""
    return _tracer.apply("abs", x)


def minimum(a: _Value, b: _Value, /) -> _Result:
    """The lesser of two. In a tie the gradient goes to `a`."""
    return _tracer.apply("minimum", a, b)


def maximum(a: _Value, b: _Value, /) -> _Result:
    """The greater of two. In a tie the gradient goes to `a`."""
    return _tracer.apply("maximum", a, b)


def where(condition: _Result | bool, a: _Value, b: _Value, /) -> _Result:
    """`a` where the condition holds, else `b`. The other one cannot spoil the value or the gradient."""
    return _tracer.apply("where", condition, a, b)
