"""The built-in functions, each as one expression. Its display, its derivatives and its portable code follow from that.

The kernels use the hand-written header of the same name in cuda_src/activations. A test checks that the two agree.
"""

from collections.abc import Mapping
from typing import NamedTuple


class Entry(NamedTuple):
    formula: str  # of x, in Python's syntax. In a tie of minimum or maximum, the gradient goes to the first operand
    parameters: Mapping[str, float | None] = {}  # with their defaults, in the order of the functor's members


CATALOGUE = {
    "identity": Entry("x"),
    "sigmoid": Entry("1 / (1 + exp(-x))"),
    "silu": Entry("x * sigmoid(alpha * x)", {"alpha": 1.0}),
    "gelu": Entry("x * Phi(x)"),
    "gelu_10": Entry("minimum(x * Phi(x), 10)"),
    "gelu_tanh": Entry("x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 * x**3))"),
    "relu": Entry("maximum(0, x)"),
    "squared_relu": Entry("maximum(0, x)**2"),
    "leaky_relu": Entry("where(x > 0, x, slope * x)", {"slope": 0.01}),
    "relu6": Entry("minimum(6, maximum(0, x))"),
    "hardswish": Entry("x * ((minimum(3, maximum(-3, x)) + 3) / 6)"),
    "tanh": Entry("tanh(x)"),
    "softplus": Entry("log(1 + exp(x))"),
    "sqrtsoftplus": Entry("sqrt(softplus(x))"),
    "mish": Entry("x * tanh(softplus(x))"),
    "laplace": Entry("Phi((x - 0.707107) / 0.282095)"),
    "snake": Entry("x + sin(alpha * x)**2 / (beta + 1e-9)", {"alpha": 1.0, "beta": 1.0}),
    "xielu": Entry(
        "beta * x + where(x > 0, alpha_p * x * x, alpha_n * (expm1(minimum(x, eps)) - x))",
        {"alpha_p": 0.8, "alpha_n": 0.8, "beta": 0.5, "eps": -1e-6},
    ),
    # A function whose parameter has no default is no op by itself, only a part of other ops.
    "soft_cap": Entry("cap * tanh(x / cap)", {"cap": None}),
    "situ": Entry("gate_cap * tanh(x / gate_cap) * sigmoid(x)", {"gate_cap": None}),
}

UNARY_OPS = {name: entry.parameters for name, entry in CATALOGUE.items() if None not in entry.parameters.values()}
