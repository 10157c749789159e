"""Bad formulas fail in `define`, with advice."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import cupy_act as ca
from tests.support.cases import STAR_RELU

WHERE, MATH, NUMBER, RETURN = "write ca.math.where", r"as in ca.math.exp\(x\)", r"write float\(value\)", "must return"
UNTRACEABLE = {
    "if": (lambda x: x if x > 0 else 0, WHERE),
    "and": (lambda x: x > 0 and x, WHERE),
    "chained_comparison": (lambda x: ca.math.where(0 < x < 6, x, 0), "join conditions with &"),
    "max": (lambda x: max(x, 0), "ca.math.maximum"),
    "math": (lambda x: math.exp(x), MATH),
    "ufunc": (lambda x: np.tanh(x), MATH),
    "numpy_function": (lambda x: np.where(x > 0, x, 0), MATH),
    "torch": (torch.sigmoid, MATH),
    "torch_module": (torch.nn.SiLU(), MATH),
    "jax": (lambda x: jnp.tanh(x), MATH),
    "op": (lambda x: ca.silu(x), MATH),
    "method": (lambda x: x.exp(), MATH),
    "remainder": (lambda x: x % 2, MATH),
    "index": (lambda x: x[0], MATH),
    "array_on_the_right": (lambda x: x * np.ones(3), NUMBER),
    "array_on_the_left": (lambda x: np.ones(3) * x, NUMBER),
    "tensor": (lambda x: torch.ones(()) * x, NUMBER),
    "jax_array": (lambda x: jnp.ones(3) * x, NUMBER),
    "list": (lambda x: x + [1.0], NUMBER),  # noqa: RUF005
    "complex": (lambda x: x * 1j, "must be a number"),
    "number_as_condition": (lambda x: ca.math.where(x, x, 0), "need a comparison"),
    "returns_none": (lambda x: None, RETURN),
    "returns_a_number": (lambda x: 1.0, RETURN),
    "returns_a_tuple": (lambda x: (x, x), RETURN),
    "missing_parameter": (lambda x, beta: beta * x, r"pass beta=\.\.\. to define"),
    "second_input": (lambda gate, u: gate * u, "name it up"),
    "not_callable": ("x * x", "such as lambda"),
}


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_untraceable(name):
    function, advice = UNTRACEABLE[name]
    with pytest.raises(TypeError, match=rf"(?s)^define\('bad'\): .*{advice}"):
        ca.define("bad", function)


@pytest.mark.parametrize("constant", [math.inf, math.nan, -1e39, 10**400], ids=["inf", "nan", "large", "huge"])
def test_constants_must_fit_float32(constant):
    with pytest.raises(ValueError, match="finite in float32"):
        ca.define("bad", lambda x: x + constant)


def test_numpy_scalars_are_numbers():
    op = ca.define("own", lambda x: np.float32(2) * x + np.int64(1) * (np.float64(0) < x))
    assert op([-1.0, 3.0]).tolist() == [-2, 7]


@pytest.mark.parametrize(
    "name",
    [
        *("x", "up", "dy", "bias", "up_bias", "row_scale", "row_mask", "group_sizes", "row_counts", "out", "self"),
        *("wrt", "return_output", "format", "quant_scale", "limit", "clamp_at", "offset", "interleave", "gate_first"),
        *("out_dtype", "padding", "save_input", "lambda", "a; b", ""),
    ],
)
def test_reserved_parameter(name):
    with pytest.raises(ValueError, match=f"'{name}' is reserved.*rename it"):
        ca.define("bad", lambda a, /, **given: a, **{name: 1})


def test_parameter_that_the_function_lacks():
    with pytest.raises(TypeError, match="no parameter beta; add it"):
        ca.define("bad", lambda x: x, beta=1)


def test_parameter_of_another_formula():
    leaked = []
    ca.define("first", lambda x, p: leaked.append(p) or x, p=1)
    with pytest.raises(TypeError, match="belongs to another formula"):
        ca.define("second", lambda x: x * leaked[0])


def test_too_many_parameters():
    with pytest.raises(ValueError, match="at most 64 parameters"):
        ca.define("bad", lambda x, **given: x, **{f"p{i}": i for i in range(65)})


def test_a_default_that_is_not_passed_is_a_constant():
    op = ca.define("own", lambda x, a=2, b=3, /: a * x + b, b=5)
    assert (op([1.0]), op([1.0], b=0)) == (7, 2)
    with pytest.raises(TypeError, match="a is not an option"):
        op([1.0], a=1)


@pytest.mark.parametrize(("value", "error"), [(np.ones(2), TypeError), (None, TypeError), (math.nan, ValueError)])
def test_parameters_are_finite_numbers(value, error):
    with pytest.raises(error, match="s must be"):
        ca.define("bad", lambda x, s: s * x, s=value)
    with pytest.raises(error, match="star_relu: s must be"):
        STAR_RELU.op.with_options(s=value)
    if not isinstance(value, np.ndarray):  # which a call takes
        with pytest.raises(error, match="star_relu: s must be"):
            STAR_RELU.op([1.0], s=value)


@pytest.mark.parametrize(("name", "error"), [(None, TypeError), ("", ValueError), ("a\nb", ValueError)])
def test_bad_name(name, error):
    with pytest.raises(error, match="define: name must be"):
        ca.define(name, lambda x: x)


@pytest.mark.parametrize("array", [np.ones(2), torch.ones(2)], ids=["numpy", "torch"])
def test_math_takes_no_arrays(array):
    with pytest.raises(TypeError, match="must be a number"):
        ca.math.exp(array)
