"""The ops under test, each beside its reference, and random inputs for them."""

from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

import cupy_act as ca
from tests.support import reference
from tests.support.reference import FUNCTIONS

F16, BF16, F32, F64 = (np.dtype(t) for t in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64))
DTYPES = (F16, BF16, F32, F64)
CLAMP_POSITIONS = ("after_bias", "before_bias", "after_activation")


@dataclass(frozen=True)
class Subject:
    """An op and what it should compute. Add one to `SUBJECTS` and it runs the whole catalogue suite."""

    op: Any
    function: reference.Function
    gated: bool
    defaults: dict = field(default_factory=dict)

    def expected(self, arrays, **options):
        options = {name: value for name, value in options.items() if name not in ("out_dtype", "padding", "order")}
        return reference.evaluate(self.function, self.gated, **(self.defaults | options | arrays))


GATED_NAMES = {
    "silu": "swiglu",
    "quick_gelu": "quick_geglu",
    "gelu": "geglu",
    "gelu_tanh": "geglu_tanh",
    "relu": "reglu",
    "squared_relu": "squared_reglu",
    "sigmoid": "glu",
}
_UNNAMED = [name for name in FUNCTIONS if name not in (*GATED_NAMES, "situ")]
# Gating is the same code for every function, and each subject costs a dozen kernels.
_UNARY_ONLY = ("leaky_relu", "relu6", "hardswish", "laplace", "gelu_10", "sqrtsoftplus", "xielu")

UNARY = {name: Subject(ca.get(name), FUNCTIONS[name], False) for name in (*GATED_NAMES, *_UNNAMED)}
GATED = {
    **{gated: Subject(getattr(ca, gated), FUNCTIONS[name], True) for name, gated in GATED_NAMES.items()},
    **{
        f"{name}.gated": Subject(ca.get(name).gated(), FUNCTIONS[name], True)
        for name in _UNNAMED
        if name not in _UNARY_ONLY
    },
    "swiglu_oai": Subject(ca.swiglu_oai, FUNCTIONS["quick_gelu"], True, {"limit": 7.0, "offset": 1.0}),
    "situ_glu": Subject(ca.situ_glu, FUNCTIONS["situ"], True, {"up_cap": 25.0}),
}

# Defined ops, written as the textbooks have them.
STAR_RELU = Subject(
    ca.define("star_relu", lambda x, s, b: s * ca.math.relu(x) ** 2 + b, s=0.8944, b=-0.4472),
    reference.Function(
        lambda a, s, b: s * np.maximum(a, 0) ** 2 + b,
        lambda a, s, b: 2 * s * np.maximum(a, 0),
        {"s": 0.8944, "b": -0.4472},
        {"s": lambda a, s, b: np.maximum(a, 0) ** 2, "b": lambda a, s, b: np.ones_like(a)},
    ),
    False,
)
_OWN_SILU = ca.define("own_silu", lambda x: x / (1 + ca.math.exp(-x)))
_OWN_GELU = ca.define("own_gelu", lambda x: 0.5 * x * (1 + ca.math.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))))
UNARY["defined.silu"] = Subject(_OWN_SILU, FUNCTIONS["silu"], False)
UNARY["defined.gelu_tanh"] = Subject(_OWN_GELU, FUNCTIONS["gelu_tanh"], False)
GATED["defined.star_relu.gated"] = GATED_STAR_RELU = Subject(STAR_RELU.op.gated(), STAR_RELU.function, True)

# A formula of two inputs that is no product of a gate's and an up's function.
BLEND = Subject(
    ca.define("blend", lambda x, up, t: ca.math.tanh(x * up) + t * x, t=0.5),
    reference.Function(
        lambda a, up, t: np.tanh(a * up) + t * a,
        lambda a, up, t: up / np.cosh(a * up) ** 2 + t,
        {"t": 0.5},
        {"t": lambda a, up, t: a},
        by_up=lambda a, up, t: a / np.cosh(a * up) ** 2,
        cancels=True,
    ),
    True,
)

SUBJECTS = UNARY | GATED
SILU, SWIGLU = SUBJECTS["silu"], SUBJECTS["swiglu"]


def normal(shape, dtype=F32, seed=0, spread=1.0):
    return np.asarray(spread * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def parameter(shape, dtype=F32, seed=0):
    """Values that suit every parameter of every subject."""
    return np.asarray(np.random.default_rng(100 + seed).uniform(0.5, 2, shape)).astype(dtype)


def inputs(subject, shape, dtype=F32, *, separate=False, dy=None, bias=None, up_bias=None, scale=None, mask=None):
    """Random arguments for a y of `shape`. The keywords after `separate` give the dtype of an optional array."""
    *rows, columns = shape
    width = 2 * columns if subject.gated and not separate else columns
    arrays = {"dy": normal(shape, dtype if dy is None else dy, 1), "x": normal((*rows, width), dtype, 2, spread=2)}
    if separate:
        arrays["up"] = normal(shape, dtype, 3, spread=2)
    for seed, (name, size, kind) in enumerate(
        [("bias", width, bias), ("up_bias", width, up_bias), ("row_scale", rows, scale)], start=4
    ):
        if kind is not None:
            arrays[name] = normal(size, kind, seed)
    if mask is not None:
        arrays["row_mask"] = (np.arange(np.prod(rows, dtype=int)) % 3 != 1).astype(mask).reshape(rows)
    return arrays


def ones_and_twos(rows, columns, dtype=F32):
    """Packed gates of 1 and ups of 2, whose SwiGLU and gradients under dy = 1 are the constants below."""
    return np.tile(np.repeat([1.0, 2.0], columns), (*rows, 1)).astype(dtype)


Y, DGATE, DUP = 1.46212, 1.85534, 0.73106


def blank(shape, dtype):
    """NaN where the dtype has it, so that a stray read shows."""
    return np.full(shape, np.nan if np.dtype(dtype) in DTYPES else 1, dtype)


def _placed(array, view):
    view[...] = array
    return view


def shifted(array):
    """The same values, starting one element into a buffer."""
    return _placed(array, blank(array.size + 1, array.dtype)[1:].reshape(array.shape))


def column_slice(array, before=8, after=8):
    buffer = blank((*array.shape[:-1], before + array.shape[-1] + after), array.dtype)
    return _placed(array, buffer[..., before : before + array.shape[-1]])


def stepped(array, steps):
    """The same values, with each axis walked by its step: 2 leaves gaps and -1 runs backwards."""
    buffer = blank([size * abs(step) for size, step in zip(array.shape, steps, strict=True)], array.dtype)
    return _placed(array, buffer[tuple(slice(None, None, step) for step in steps)])


def permuted(array, order):
    """The same values, with the axes stored in `order`."""
    return array.transpose(order).copy().transpose(np.argsort(order))


LAYOUTS = {
    "shifted": shifted,
    "column_slice": column_slice,
    "odd_pitch": lambda a: column_slice(a, 0, 3),
    "transposed": lambda a: permuted(a, range(a.ndim)[::-1]),
    "reversed": lambda a: stepped(a, [-1] * a.ndim),
    "reversed_rows": lambda a: stepped(a, [-1] * (a.ndim - 1) + [1]),
    "gaps": lambda a: stepped(a, [2] * a.ndim),
}


def describe(value):
    """A readable, stable test id."""
    if isinstance(value, dict):
        return ",".join(f"{name}={describe(item)}" for name, item in value.items()) or "plain"
    if isinstance(value, tuple):
        return "x".join(map(describe, value)) or "()"
    return getattr(value, "__name__", str(value))
