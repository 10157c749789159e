"""Megatron's tanh clamps against the float64 reference, whichever megatron-core is installed."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from cupy_act.compat import megatron
from tests.compat.support import check_autograd, compiled, eager
from tests.emulator import EmulatedArray
from tests.emulator.nvrtc import kernels_of
from tests.support import processes
from tests.support.backends import BACKENDS
from tests.support.cases import F32, F64, SUBJECTS, Subject, inputs
from tests.support.compare import assert_matches
from tests.support.reference import FUNCTIONS, Function

SCALE, LINEAR_SCALE = 1.5, 2.5  # the inputs have a spread of 2, so both act on most of them
UNARY = {
    **{name: name for name in ("silu", "quick_gelu", "gelu", "relu", "squared_relu")},
    **{name: name for name in ("sigmoid", "tanh", "softplus", "mish")},
    "fast_gelu": "gelu_tanh",
    "unfused_fast_gelu": "gelu_tanh",
}
each_route = pytest.mark.parametrize("wrap", [eager, compiled])


def clamped(name, scale=SCALE):
    """The reference for f(scale * tanh(a / scale)), by the chain rule."""
    value, slope = FUNCTIONS[name].bind({})
    function = Function(
        lambda a: value(scale * np.tanh(a / scale)),
        lambda a: slope(scale * np.tanh(a / scale)) / np.cosh(a / scale) ** 2,
    )
    return Subject(None, function, gated=False)


def config_for(name, scale=SCALE, **fields):
    function = SimpleNamespace(__name__=name)
    return SimpleNamespace(activation_func=function, activation_func_tanh_clamp_scale=scale, **fields)


@each_route
@pytest.mark.parametrize("linear_scale", [None, LINEAR_SCALE])
@pytest.mark.parametrize("weighted", [False, True])
def test_swiglu(weighted, linear_scale, wrap, device):
    def function(x, bias, row_scale=None):
        if weighted:
            return megatron.weighted_bias_swiglu_impl(x, bias, row_scale, False, None, SCALE, linear_scale)
        return megatron.bias_swiglu_impl(x, bias, False, False, None, SCALE, linear_scale)

    subject = SUBJECTS["situ_glu"]
    arrays = inputs(subject, (2, 3, 8), bias=F32, scale=F32 if weighted else None)
    check_autograd(wrap(function), arrays, subject.expected(arrays, gate_cap=SCALE, up_cap=linear_scale), device)


@each_route
@pytest.mark.parametrize("scale", [None, SCALE])
@pytest.mark.parametrize("weighted", [False, True])
def test_squared_relu(weighted, scale, wrap, device):
    def function(x, row_scale=None):
        return megatron.weighted_squared_relu_impl(x, row_scale, scale)

    subject = clamped("squared_relu") if scale else SUBJECTS["squared_relu"]
    arrays = inputs(subject, (2, 3, 8), scale=F32 if weighted else None)
    check_autograd(wrap(function), arrays, subject.expected(arrays), device)


def check_op_of_config(backend, name, dtype):
    op, subject = megatron.activation_from_config(config_for(name)), clamped(UNARY[name])
    arrays = inputs(subject, (6, 16), dtype, bias=dtype, scale=dtype)
    grads = op.backward(**backend.put_all(arrays), return_output=True)
    for field, expected in subject.expected(arrays).items():
        assert_matches(backend.get(getattr(grads, field)), expected, field)


@pytest.mark.parametrize("name", UNARY)
def test_the_op_of_a_config(backend, name):
    check_op_of_config(backend, name, F32)


@pytest.mark.parametrize("name", UNARY)
def test_the_op_of_a_config_in_float64(name):
    check_op_of_config(BACKENDS["numpy"](), name, F64)


def test_the_op_of_a_config_in_other_frameworks(framework):
    check_op_of_config(framework, "squared_relu", F32)


def test_compiled_code_reads_a_config(device):
    config, subject = config_for("gelu"), clamped("gelu")
    arrays = inputs(subject, (6, 16), bias=F32)
    function = compiled(lambda x, bias: megatron.activation_from_config(config)(x, bias=bias))
    check_autograd(function, arrays, subject.expected(arrays), device)


CALLS = {
    "squared_relu": lambda x, scale: megatron.weighted_squared_relu_impl(x, None, scale),
    "swiglu": lambda x, scale: megatron.bias_swiglu_impl(x, None, gate_clamp_scale=scale, linear_clamp_scale=scale),
}


@pytest.mark.parametrize("name", CALLS)
def test_compiled_code_follows_a_changing_scale(name):
    function, x = compiled(CALLS[name]), torch.full((1, 2), 100.0)
    for scale in (3.0, 5.0, 2, 3.0):
        assert float(function(x, scale)[0, 0]) == pytest.approx(scale**2)  # both tanh are 1 this far out


@pytest.mark.thorough
def test_a_first_call_may_be_compiled():
    code = """
        import torch
        from cupy_act.compat.megatron import weighted_squared_relu_impl

        function = torch.compile(weighted_squared_relu_impl, backend="eager", fullgraph=True)
        print(function(torch.tensor([[100.0]]), None, 3.0).item())
    """
    assert processes.finish(processes.start(code)) == "9.0"


@pytest.mark.parametrize("name", [*CALLS, "config"])
def test_a_new_scale_compiles_nothing(name):
    call = CALLS.get(name, lambda x, scale: megatron.activation_from_config(config_for("gelu", scale))(x))
    x = np.zeros((2, 8), F32).view(EmulatedArray)
    assert len(kernels_of(lambda: [call(x, scale) for scale in (0.5, 1, 2.0, 25.0)])) == 1


@pytest.mark.parametrize(
    ("clamps", "message"),
    [
        ({"linear_clamp_scale": 2.0}, "swiglu_impl: linear_clamp_scale needs gate_clamp_scale"),
        ({"clamp_value": 7.0, "gate_clamp_scale": 2.0}, "swiglu_impl: pass clamp_value or gate_clamp_scale, not both"),
        ({"gate_clamp_scale": 0.0}, "gate_cap must be positive"),
        ({"gate_clamp_scale": 2.0, "linear_clamp_scale": -1.0}, "up_cap must be positive"),
    ],
    ids=str,
)
def test_bad_clamps_of_swiglu_raise(clamps, message):
    x = np.ones((2, 4), F32)
    with pytest.raises(ValueError, match=message):
        megatron.bias_swiglu_impl(x, None, **clamps)
    with pytest.raises(ValueError, match=message):
        megatron.weighted_bias_swiglu_impl(x, None, np.ones((2, 1), F32), **clamps)


@pytest.mark.parametrize(
    ("scale", "error"),
    [(0, ValueError), (-1.0, ValueError), (np.inf, ValueError), (np.nan, ValueError), (np.ones(2), TypeError)],
    ids=str,
)
def test_a_bad_scale_of_squared_relu_raises(scale, error):
    with pytest.raises(error, match="squared_relu: clamp_scale must be"):
        megatron.weighted_squared_relu_impl(np.ones((2, 4), F32), None, scale)
