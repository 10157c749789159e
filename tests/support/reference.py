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
    """f, f' and the defaults of the options that they take."""

    value: Callable
    slope: Callable
    parameters: dict = field(default_factory=dict)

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


_SWISH = (lambda a, alpha: a * s(alpha * a), lambda a, alpha: s(alpha * a) + alpha * a * _bell(alpha * a))

FUNCTIONS = {
    "silu": Function(*_SWISH, {"alpha": 1.0}),
    "quick_gelu": Function(*_SWISH, {"alpha": 1.702}),
    "gelu": Function(lambda a: a * ndtr(a), lambda a: ndtr(a) + a * np.exp(-a * a / 2) / math.sqrt(2 * math.pi)),
    "gelu_tanh": Function(lambda a: a * s(_cubic(a)), lambda a: s(_cubic(a)) + a * _bell(_cubic(a)) * _cubic_slope(a)),
    "relu": Function(lambda a: np.maximum(a, 0), lambda a: np.heaviside(a, 0)),
    "squared_relu": Function(lambda a: np.maximum(a, 0) ** 2, lambda a: 2 * np.maximum(a, 0)),
    "sigmoid": Function(s, _bell),
    "situ": Function(lambda a, gate_cap: gate_cap * np.tanh(a / gate_cap) * s(a), _situ_slope, {"gate_cap": 4.0}),
    "tanh": Function(np.tanh, _sech2),
    "softplus": Function(_softplus, s),
    "mish": Function(lambda a: a * np.tanh(_softplus(a)), _mish_slope),
    "identity": Function(lambda a: a, np.ones_like),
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


def _branch(x, bias, function, bounds, clamp_at):
    """Bias, clamp and function of one half. Returns its value, and a map from its gradient to (dx, dbias terms)."""

    def clamp(position, z):
        return z.clipped(*bounds) if bounds and clamp_at == position else (z, _unchanged)

    z, back_to_x = clamp("before_bias", x)
    z, back_to_bias = clamp("after_bias", z if bias is None else z + bias)
    value, back_to_function = clamp("after_activation", z.through(function[0]) if function else z)

    def back(gradient):
        gradient = back_to_function(gradient)
        gradient = back_to_bias(gradient * z.through(function[1]) if function else gradient)
        return back_to_x(gradient), gradient

    return value, back


@np.errstate(all="ignore")
def evaluate(
    function, gated, dy, x, up=None, *, bias=None, up_bias=None, row_scale=None, row_mask=None, group_sizes=None,
    row_counts=None, limit=None, clamp_at="after_bias", offset=0.0, interleave=None, gate_first=True, up_cap=None,
    **parameters,
):  # fmt: skip
    """Forward and backward at once: {field of Grads: Bounded}, for the fields that are present."""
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
    y, gate_back = _branch(*half(0, x, bias), function.bind(parameters), limit and (-np.inf, limit), clamp_at)
    if gated:
        cap = up_cap and (lambda u: up_cap * np.tanh(u / up_cap), lambda u: _sech2(u / up_cap))
        up_clamp_at = "before_bias" if clamp_at == "before_bias" else "after_bias"
        operands = half(1, x, bias) if packed else half(1, up, up_bias)
        u, up_back = _branch(*operands, cap, limit and (-limit, limit), up_clamp_at)
        u = u + load(offset)
        gradients, y = [gate_back(scaled * u), up_back(scaled * y)], y * u
    else:
        gradients = [gate_back(scaled)]
    if packed:
        order = np.argsort(np.concatenate(columns))
        gradients = [[join(pair, lambda both: np.hstack(both)[:, order]) for pair in zip(*gradients, strict=True)]]

    def shaped(result, shape):
        return result.rearranged(lambda array: array.reshape(shape))

    live = live[:, None]
    results = {"y": shaped((y * scale).where(live), dy.shape)}
    for (dx, terms), name, bias_name, given in zip(gradients, ("x", "up"), ("bias", "up_bias"), (bias, up_bias)):  # noqa: B905
        results[name] = shaped(dx.where(live), x.shape)
        if given is not None and given.ndim == 2:
            sums = [terms.where(live & (expert[:, None] == e)).sum(0) for e in range(len(given))]
            results[bias_name] = join(sums, np.stack)
        elif given is not None:
            results[bias_name] = shaped(terms.where(live).sum(0), given.shape)
    if isinstance(row_scale, np.ndarray):
        results["row_scale"] = shaped((upstream * y).where(live).sum(1 if row_scale.ndim else None), row_scale.shape)
    return results
