"""The documented formulas in float64. Shares no code with the library."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from scipy.special import expit as s
from scipy.special import ndtr

from tests.support.bounded import DOUBLE, SINGLE, Bounded, join


@dataclass(frozen=True)
class Function:
    """f, f', the defaults of the parameters that they take, and f's slope by each of those."""

    value: Callable
    slope: Callable
    parameters: dict = field(default_factory=dict)
    by_parameter: dict = field(default_factory=dict)
    by_up: Callable | None = None  # of a function of two inputs, all of whose callables take `up` too
    cancels: bool = False  # it has the wider bound that docs/accuracy.md gives snake and xielu

    def at(self, part, a, **others):
        """One of the callables at a Bounded `a`, with the documented error. `others` are Bounded or numbers."""
        if not self.cancels:
            return a.through(part, **others)
        slack = a.precision.absolute
        for name in self.parameters:
            given = others[name] if isinstance(others[name], Bounded) else Bounded.load(others[name], a.precision)
            others[name] = given.widened(slack * np.abs(given.value))
        return a.through(part, **others).widened(slack)

    def bind(self, options):
        chosen = {name: options.get(name, default) for name, default in self.parameters.items()}
        return partial(self.value, **chosen), partial(self.slope, **chosen)


def _bell(z):
    return s(z) * s(-z)


def _sech2(z):
    return 4 * _bell(2 * z)


def _softplus(a):
    return np.logaddexp(0, a)


def _cubic(a):
    return math.sqrt(8 / math.pi) * (a + 0.044715 * a**3)


def _cubic_slope(a):
    return math.sqrt(8 / math.pi) * (1 + 3 * 0.044715 * a**2)


def _situ_slope(a, gate_cap):
    return _sech2(a / gate_cap) * s(a) + gate_cap * np.tanh(a / gate_cap) * _bell(a)


def _mish_slope(a):
    return np.tanh(_softplus(a)) + a * _sech2(_softplus(a)) * s(a)


def _cap_slope(a, cap):
    """Of cap tanh(a / cap), by the cap."""
    return np.tanh(a / cap) - a / cap * _sech2(a / cap)


def _gelu_slope(a):
    return ndtr(a) + a * _density(a)


def _density(z):
    return np.exp(-z * z / 2) / math.sqrt(2 * math.pi)


def _keeping_nan(a, values):
    return np.where(np.isnan(a), a, values)


def _root_of_softplus(a):
    return np.where(a < -100, np.exp(np.minimum(a, 0) / 2), np.sqrt(_softplus(a)))


def _root_of_softplus_slope(a):
    return np.where(a < -100, _root_of_softplus(a), s(a) / _root_of_softplus(np.maximum(a, -100))) / 2


def _double_sine(z):
    return 2 * np.sin(z) * np.cos(z)


def _xielu(a, alpha_p, alpha_n, beta, eps):
    return np.where(a > 0, alpha_p * a * a, alpha_n * (np.expm1(np.minimum(a, eps)) - a)) + beta * a


def _xielu_slope(a, alpha_p, alpha_n, beta, eps):
    return np.where(a > 0, 2 * alpha_p * a, alpha_n * np.where(a > eps, -1, np.expm1(np.minimum(a, eps)))) + beta


_SNAKE = Function(
    lambda a, alpha, beta: a + np.sin(alpha * a) ** 2 / (beta + 1e-9),
    lambda a, alpha, beta: 1 + alpha * _double_sine(alpha * a) / (beta + 1e-9),
    {"alpha": 1.0, "beta": 1.0},
    {
        "alpha": lambda a, alpha, beta: a * _double_sine(alpha * a) / (beta + 1e-9),
        "beta": lambda a, alpha, beta: -((np.sin(alpha * a) / (beta + 1e-9)) ** 2),
    },
    cancels=True,
)
_XIELU = Function(
    _xielu,
    _xielu_slope,
    {"alpha_p": 0.8, "alpha_n": 0.8, "beta": 0.5, "eps": -1e-6},
    {
        "alpha_p": lambda a, **_: np.maximum(a, 0) ** 2,
        "alpha_n": lambda a, eps, **_: np.where(a > 0, 0, np.expm1(np.minimum(a, eps)) - a),
        "beta": lambda a, **_: a,
        "eps": lambda a, alpha_n, eps, **_: np.where((eps < a) & (a <= 0), alpha_n * np.exp(eps), 0),
    },
    cancels=True,
)
_SOFT_CAP = Function(
    lambda u, up_cap: up_cap * np.tanh(u / up_cap),
    lambda u, up_cap: _sech2(u / up_cap),
    {"up_cap": None},
    {"up_cap": lambda u, up_cap: _cap_slope(u, up_cap)},
)
_BY_ALPHA = {"alpha": lambda a, alpha: a * a * _bell(alpha * a)}
_SWISH = (lambda a, alpha: a * s(alpha * a), lambda a, alpha: s(alpha * a) + alpha * a * _bell(alpha * a))

FUNCTIONS = {
    "silu": Function(*_SWISH, {"alpha": 1.0}, _BY_ALPHA),
    "quick_gelu": Function(*_SWISH, {"alpha": 1.702}, _BY_ALPHA),
    "gelu": Function(lambda a: a * ndtr(a), _gelu_slope),
    "gelu_tanh": Function(lambda a: a * s(_cubic(a)), lambda a: s(_cubic(a)) + a * _bell(_cubic(a)) * _cubic_slope(a)),
    "relu": Function(lambda a: np.maximum(a, 0), lambda a: np.heaviside(a, 0)),
    "squared_relu": Function(lambda a: np.maximum(a, 0) ** 2, lambda a: 2 * np.maximum(a, 0)),
    "sigmoid": Function(s, _bell),
    "situ": Function(
        lambda a, gate_cap: gate_cap * np.tanh(a / gate_cap) * s(a),
        _situ_slope,
        {"gate_cap": 4.0},
        {"gate_cap": lambda a, gate_cap: _cap_slope(a, gate_cap) * s(a)},
    ),
    "tanh": Function(np.tanh, _sech2),
    "softplus": Function(_softplus, s),
    "mish": Function(lambda a: a * np.tanh(_softplus(a)), _mish_slope),
    "identity": Function(lambda a: a, np.ones_like),
    "leaky_relu": Function(
        lambda a, slope: np.where(a > 0, a, slope * a),
        lambda a, slope: _keeping_nan(a, np.where(a > 0, 1, slope)),
        {"slope": 0.01},
        {"slope": lambda a, slope: np.minimum(a, 0)},
    ),
    "relu6": Function(lambda a: np.clip(a, 0, 6), lambda a: _keeping_nan(a, (a > 0) & (a < 6))),
    "hardswish": Function(
        lambda a: np.where(a >= 3, a, np.maximum(a + 3, 0) / 6 * a),
        lambda a: np.where(a <= -3, 0, np.where(a >= 3, 1, a / 3 + 0.5)),
    ),
    "laplace": Function(
        lambda a: ndtr((a - 0.707107) / 0.282095), lambda a: _density((a - 0.707107) / 0.282095) / 0.282095
    ),
    "gelu_10": Function(lambda a: np.clip(a * ndtr(a), -10, 10), lambda a: np.where(a > 10, 0, _gelu_slope(a))),
    "sqrtsoftplus": Function(_root_of_softplus, _root_of_softplus_slope),
    "snake": _SNAKE,
    "xielu": _XIELU,
}


def gate_and_up_columns(width, interleave=None, gate_first=True):
    """Where the gates and the ups are in a packed row of `width` columns."""
    columns = np.arange(width)
    first = columns // (interleave or max(width // 2, 1)) % 2 == 0
    return columns[first == gate_first], columns[first != gate_first]


def live_rows_and_experts(shape, row_mask=None, group_sizes=None, row_counts=None):
    """For each flattened row of an x of `shape`: whether it is live, and its expert."""
    index = np.arange(math.prod(shape[:-1]))
    slab, position = np.divmod(index, max(shape[-2], 1) if len(shape) > 1 else 1)
    live, expert = np.ones(index.size, bool), slab
    if row_mask is not None:
        live &= np.asarray(row_mask).reshape(-1) != 0
    if row_counts is not None:
        live &= position < np.asarray(row_counts).reshape(-1)[slab]
    if group_sizes is not None:
        ends = np.cumsum(np.maximum(group_sizes, 0))
        live &= index < ends[-1]
        expert = np.minimum(np.searchsorted(ends, index, side="right"), len(ends) - 1)
    return live, expert


def _unchanged(gradient):
    return gradient


def _branch(x, bias, function, parameters, bounds, clamp_at):
    """Bias, clamp and function of one half. Returns its value, and a map from its gradient to (dx, dbias terms).

    That map adds the terms of the parameters' gradients to the dict that it is given.
    """

    def clamp(position, z):
        return z.clipped(*bounds) if bounds and clamp_at == position else (z, _unchanged)

    z, back_to_x = clamp("before_bias", x)
    z, back_to_bias = clamp("after_bias", z if bias is None else z + bias)
    value = function.at(function.value, z, **parameters) if function else z
    value, back_to_function = clamp("after_activation", value)

    def back(gradient, parameter_terms):
        gradient = back_to_function(gradient)
        if function:
            parameter_terms |= _parameter_terms(function, gradient, z, **parameters)
            gradient = gradient * function.at(function.slope, z, **parameters)
        gradient = back_to_bias(gradient)
        return back_to_x(gradient), gradient

    return value, back


def _parameter_terms(function, gradient, a, **others):
    arrays = [name for name in function.parameters if isinstance(others[name], Bounded)]
    return {name: gradient * function.at(function.by_parameter[name], a, **others) for name in arrays}


@np.errstate(all="ignore")
def evaluate(
    function, gated, dy, x, up=None, *, bias=None, up_bias=None, row_scale=None, row_mask=None, group_sizes=None,
    row_counts=None, limit=None, clamp_at="after_bias", offset=0.0, interleave=None, gate_first=True, up_cap=None,
    **parameters,
):  # fmt: skip
    """Forward and backward at once: {field of Grads or name of a parameter: Bounded}, for those that are present."""
    load = partial(Bounded.load, precision=DOUBLE if x.dtype == np.float64 else SINGLE)
    live, expert = live_rows_and_experts(x.shape, row_mask, group_sizes, row_counts)
    rows, width, packed = live.size, x.shape[-1] if x.ndim else 1, gated and up is None
    columns = gate_and_up_columns(width, interleave, gate_first) if packed else (np.arange(width),) * 2

    def half(side, values, offsets):
        values = load(values.reshape(rows, width)[:, columns[side]])
        if offsets is not None:
            offsets = load((offsets[expert] if offsets.ndim == 2 else offsets.reshape(1, width))[:, columns[side]])
        return values, offsets

    scale = load(1.0 if row_scale is None else row_scale if np.ndim(row_scale) == 0 else row_scale.reshape(rows, 1))
    upstream = load(dy.reshape(rows, columns[0].size))
    scaled = upstream * scale

    def per_element(parameter):
        if not isinstance(parameter, np.ndarray):
            return parameter
        return load(parameter[expert] if parameter.ndim == 2 else parameter.reshape(1, -1))

    parameters["up_cap"] = up_cap
    own = {name: per_element(parameters.get(name, default)) for name, default in function.parameters.items()}
    by_parameter, takes_up = {}, function.by_up is not None
    y, gate_back = _branch(*half(0, x, bias), None if takes_up else function, own, limit and (-np.inf, limit), clamp_at)
    if gated:
        cap = None if up_cap is None else _SOFT_CAP
        up_clamp_at = "before_bias" if clamp_at == "before_bias" else "after_bias"
        operands = half(1, x, bias) if packed else half(1, up, up_bias)
        u, up_back = _branch(*operands, cap, {"up_cap": per_element(up_cap)}, limit and (-limit, limit), up_clamp_at)
        u = u + load(offset)
        if takes_up:
            by_parameter = _parameter_terms(function, scaled, y, up=u, **own)
            parts = function.value, function.slope, function.by_up
            y, by_gate, by_up = (function.at(part, y, up=u, **own) for part in parts)
        else:
            y, by_gate, by_up = y * u, u, y
        gradients = [gate_back(scaled * by_gate, by_parameter), up_back(scaled * by_up, by_parameter)]
    else:
        gradients = [gate_back(scaled, by_parameter)]
    if packed:
        order = np.argsort(np.concatenate(columns))
        gradients = [[join(pair, lambda both: np.hstack(both)[:, order]) for pair in zip(*gradients, strict=True)]]

    def shaped(result, shape):
        return result.rearranged(lambda array: array.reshape(shape))

    def summed(terms, like):
        """Over the live rows, or each expert's; and over the columns too where they share one value."""
        axis = 0 if like.shape[-1:] == terms.value.shape[-1:] else None
        if like.ndim < 2:
            return shaped(terms.where(live).sum(axis), like.shape)
        sums = [terms.where(live & (expert[:, None] == e)).sum(axis) for e in range(len(like))]
        return shaped(join(sums, np.stack), like.shape)

    live = live[:, None]
    results = {"y": shaped((y * scale).where(live), dy.shape)}
    for (dx, terms), name, bias_name, given in zip(gradients, ("x", "up"), ("bias", "up_bias"), (bias, up_bias)):  # noqa: B905
        results[name] = shaped(dx.where(live), x.shape)
        if given is not None:
            results[bias_name] = summed(terms, given)
    results |= {name: summed(terms, parameters[name]) for name, terms in by_parameter.items()}
    if isinstance(row_scale, np.ndarray):
        results["row_scale"] = shaped((upstream * y).where(live).sum(1 if row_scale.ndim else None), row_scale.shape)
    return results
