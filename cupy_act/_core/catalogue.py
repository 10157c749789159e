"""The built-in functions. Each is the NumPy twin of the header with its name in cuda_src/activations.

A twin yields the value and then the slope, so a forward call never pays for the slope.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from .dtypes import Array

Curve = Callable[..., Iterator[Array]]


class Function(NamedTuple):
    formula: str  # of x, in Python's syntax; statements that name its terms may follow
    curve: Curve
    functor: str  # a class template with one member for each parameter, in order
    cuda: str  # the source that defines it
    parameters: tuple[str, ...] = ()
    takes_out: bool = False  # the curve can build its value in an array `out`, apart from its argument


CATALOGUE: dict[str, Function] = {}
UNARY_OPS: dict[str, dict[str, float]] = {}  # the functions that are ops by themselves, with their options' defaults


def _entry(formula: str, *required: str, **defaults: float) -> Callable[[Curve], Curve]:
    """A function with `required` parameters is only a part of other ops."""

    def register(curve: Curve) -> Curve:
        name = curve.__name__
        functor, cuda = name.title().replace("_", ""), f'#include "activations/{name}.cuh"'
        takes_out = "out" in inspect.signature(curve).parameters
        CATALOGUE[name] = Function(formula, curve, functor, cuda, (*required, *defaults), takes_out)
        if not required:
            UNARY_OPS[name] = {key: float(value) for key, value in defaults.items()}
        return curve

    return register


@_entry("x")
def identity(a: Array) -> Iterator[Array]:
    yield a
    yield np.ones_like(a)


@_entry("1 / (1 + exp(-x))")
def sigmoid(a: Array) -> Iterator[Array]:
    yield 1 / (1 + np.exp(-a))
    e = np.exp(-np.abs(a))
    yield e / np.square(1 + e)


@_entry("x * sigmoid(alpha * x)", alpha=1)
def silu(a: Array, alpha: float, *, out: Array | None = None) -> Iterator[Array]:
    value = np.multiply(a, -alpha, out=out)
    np.exp(value, out=value)
    value += 1
    yield np.divide(a, value, out=value)
    s, slope = sigmoid(alpha * a)
    yield s + alpha * (a * slope)


@_entry("x * Phi(x)")
def gelu(a: Array) -> Iterator[Array]:
    from scipy.special import ndtr  # slow to import, and only the CPU needs it

    cdf = ndtr(a)
    yield a * cdf
    yield cdf + a * np.exp(-0.5 * a * a) / math.sqrt(2 * math.pi)


@_entry("x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 * x**3))")
def gelu_tanh(a: Array) -> Iterator[Array]:
    linear = 2 * math.sqrt(2 / math.pi)
    cubic = 0.044715 * linear
    square = np.minimum(a * a, 900)
    logistic = sigmoid(a * (linear + cubic * square))
    s = next(logistic)
    yield a * s
    yield s + a * next(logistic) * (linear + 3 * cubic * square)


@_entry("max(x, 0)")
def relu(a: Array) -> Iterator[Array]:
    value = np.maximum(a, 0)
    yield value
    yield np.sign(value)


@_entry("max(x, 0)**2")
def squared_relu(a: Array) -> Iterator[Array]:
    positive = np.maximum(a, 0)
    yield positive * positive
    yield 2 * positive


@_entry("tanh(x)")
def tanh(a: Array) -> Iterator[Array]:
    yield np.tanh(a)
    e = np.exp(-2 * np.abs(a))
    yield 4 * e / np.square(1 + e)


@_entry("log(1 + exp(x))")
def softplus(a: Array) -> Iterator[Array]:
    yield np.maximum(a, 0) + np.log1p(np.exp(-np.abs(a)))
    yield next(sigmoid(a))


@_entry("x * tanh(softplus(x))")
def mish(a: Array) -> Iterator[Array]:
    bounded = np.minimum(a, 21)
    e = np.exp(bounded)
    n = e * (e + 2)
    t = n / (n + 2)
    yield a * t
    yield t + bounded * (4 * (e / (n + 2)) * ((e + 1) / (n + 2)))


@_entry("cap * tanh(x / cap)", "cap")
def soft_cap(a: Array, cap: float) -> Iterator[Array]:
    t = tanh(a / cap)
    yield cap * next(t)
    yield next(t)


@_entry("gate_cap * tanh(x / gate_cap) * sigmoid(x)", "gate_cap")
def situ(a: Array, gate_cap: float) -> Iterator[Array]:
    capped, logistic = soft_cap(a, gate_cap), sigmoid(a)
    c, s = next(capped), next(logistic)
    yield c * s
    yield next(capped) * s + c * next(logistic)
