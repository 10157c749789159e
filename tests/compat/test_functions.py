"""Every drop-in function against the reference and the peers' recorded outputs, in every framework."""

import inspect
import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import cupy_act as ca
from cupy_act.compat import megatron, primus
from cupy_act.compat import transformer_engine as te
from tests.compat.support import compiled
from tests.support import processes
from tests.support.backends import BACKENDS
from tests.support.cases import F32, F64, SUBJECTS, inputs
from tests.support.compare import assert_matches, assert_same_bits, assert_within

# Our name for each of the peers' parameters.
ARRAYS = {
    "input": "x",
    "fwd_input": "x",
    "grad": "dy",
    "bias": "bias",
    "weights": "row_scale",
    "act_scales": "row_scale",
    "row_mask": "row_mask",
}
OPTIONS = {
    "clamp_value": "limit",
    "limit": "limit",
    "alpha": "alpha",
    "linear_offset": "offset",
    "glu_linear_offset": "offset",
    "glu_interleave_size": "interleave",
    "beta1": "gate_cap",
    "beta2": "up_cap",
}
UNUSUAL = {"limit": 1.5, "alpha": 1.25, "offset": 0.5, "interleave": 2, "gate_cap": 2.0, "up_cap": 3.0}

BEFORE = {"clamp_at": "before_bias"}
FORWARD = {
    megatron.bias_gelu_impl: ("gelu_tanh", {}),
    megatron.bias_geglu_impl: ("geglu_tanh", {}),
    megatron.bias_swiglu_impl: ("swiglu", {}),
    megatron.weighted_bias_swiglu_impl: ("swiglu", {}),
    megatron.weighted_bias_quick_geglu_impl: ("quick_geglu", BEFORE),
    megatron.weighted_squared_relu_impl: ("squared_relu", {}),
    primus.bias_gelu_impl: ("gelu", {}),
    primus.bias_geglu_impl: ("geglu", BEFORE),
    primus.bias_swiglu_impl: ("swiglu", BEFORE),
    primus.weighted_bias_geglu_impl: ("geglu", BEFORE),
    primus.weighted_bias_swiglu_impl: ("swiglu", BEFORE),
    primus.weighted_bias_quick_geglu_impl: ("quick_geglu", BEFORE),
    te.scaled_swiglu: ("swiglu", {}),
    te.scaled_clamped_swiglu: ("swiglu_oai", {}),
    te.scaled_situglu: ("situ_glu", {}),
    te.scaled_srelu: ("squared_relu", {}),
}
BACKWARD = {
    te.scaled_swiglu: te.scaled_dswiglu,
    te.scaled_clamped_swiglu: te.scaled_clamped_dswiglu,
    te.scaled_situglu: te.scaled_dsituglu,
    te.scaled_srelu: te.scaled_dsrelu,
}
PEERS = {"Megatron-LM": megatron, "Primus-Turbo": primus, "TransformerEngine": te}

with np.load(Path(__file__).parents[1] / "data" / "peer_outputs.npz") as archive:
    RECORDED = dict(archive)


def label(function):
    return f"{function.__module__.rpartition('.')[2]}.{function.__name__}"


def keywords(function, arrays, options):
    """The arguments of `function`, from arrays and options under our names."""
    names = inspect.signature(function).parameters
    given = {name: arrays.get(ARRAYS[name]) for name in names if name in ARRAYS}
    return given | {name: options[OPTIONS[name]] for name in names if OPTIONS.get(name) in options}


def case(function, options):
    """Every array that `function` takes, and the reference's results with those of `options` that it takes."""
    name, fixed = FORWARD[function]
    taken = {(ARRAYS | OPTIONS).get(parameter) for parameter in inspect.signature(function).parameters} | {"dy"}
    arrays = inputs(SUBJECTS[name], (2, 3, 8), bias=F32, scale=F32, mask=np.int32)
    arrays = {key: array for key, array in arrays.items() if key in taken}
    return arrays, SUBJECTS[name].expected(arrays, **fixed, **{k: v for k, v in options.items() if k in taken})


def through_autograd(function, arrays, options, wrap=lambda function: function):
    backend = BACKENDS["torch-cpu"]()
    tensors = backend.put_all({name: array.copy() for name, array in arrays.items()})
    leaves = {name: tensors[name].requires_grad_() for name in ("x", "bias", "row_scale") if name in tensors}
    y = wrap(function)(**keywords(function, tensors, options))
    gradients = torch.autograd.grad(y, list(leaves.values()), tensors["dy"])
    return {name: backend.get(value.detach()) for name, value in zip(["y", *leaves], [y, *gradients], strict=True)}


def test_every_function_is_covered():
    public = {getattr(module, name) for module in PEERS.values() for name in module.__all__}
    in_other_files = {megatron.activation_from_config, primus.swiglu_with_probs, primus.geglu_with_probs}
    in_other_files |= {getattr(te, name) for name in te.__all__ if not name.startswith("scaled_")}
    assert public == {*FORWARD, *BACKWARD.values(), *in_other_files}
    for module in PEERS.values():
        assert [name for name in dir(module) if not name.startswith("_")] == module.__all__


def test_importing_needs_no_framework_and_traces_no_formula():
    unwanted = {"torch", "jax", "cupy", "megatron", "cupy_act._ops.tracer"}
    code = f"import sys, cupy_act.compat; print(sorted({unwanted} & sys.modules.keys()))"
    assert processes.finish(processes.start(code)) == "[]"


@pytest.mark.parametrize("options", [{}, UNUSUAL], ids=["defaults", "options"])
@pytest.mark.parametrize("name", ["numpy", "jax"])
@pytest.mark.parametrize("function", FORWARD, ids=label)
@pytest.mark.thorough(cover=True)
def test_forward(function, name, options):
    backend = BACKENDS[name]()
    arrays, expected = case(function, options)
    assert_matches(backend.get(function(**keywords(function, backend.put_all(arrays), options))), expected["y"])


@pytest.mark.gpu
def test_forward_on_cupy():
    backend, function = BACKENDS["cupy"](), megatron.bias_swiglu_impl
    arrays, expected = case(function, {})
    y = function(**keywords(function, backend.put_all(arrays), {}), cpu_offload_input=True)
    assert_matches(backend.get(y), expected["y"])


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("function", FORWARD, ids=label)
@pytest.mark.thorough(cover=True)
def test_autograd(function, wrap):
    arrays, expected = case(function, UNUSUAL)
    results = through_autograd(function, arrays, UNUSUAL, wrap)
    assert results.keys() == expected.keys()
    for name, got in results.items():
        assert_matches(got, expected[name], name)


@pytest.mark.parametrize("options", [{}, UNUSUAL], ids=["defaults", "options"])
@pytest.mark.parametrize("name", ["numpy", "jax", "torch-cpu"])
@pytest.mark.parametrize("function", BACKWARD, ids=label)
@pytest.mark.thorough(cover=True)
def test_backward(function, name, options):
    backend, backward = BACKENDS[name](), BACKWARD[function]
    arrays, expected = case(function, options)
    given = keywords(backward, backend.put_all(arrays), options)
    if name == "torch-cpu" and options:
        backward = compiled(backward)
    dx, dscale = backward(**given)
    assert_matches(backend.get(dx), expected["x"])
    assert_matches(backend.get(dscale), expected["row_scale"])
    dx, dscale = backward(**given, compute_scale_grad=False)
    assert_matches(backend.get(dx), expected["x"])
    assert dscale is None


@pytest.mark.parametrize("scale", [None, 1.0])
def test_a_scale_that_is_no_array_has_no_gradient(scale):
    arrays = inputs(SUBJECTS["swiglu"], (3, 8))
    dx, dscale = te.scaled_dswiglu(arrays["dy"], arrays["x"], scale)
    assert_matches(dx, SUBJECTS["swiglu"].expected(arrays)["x"])
    assert dscale is None


@pytest.mark.parametrize("record", json.loads(str(RECORDED["index"])), ids=lambda r: f"{r['id']}-{r['source']}")
def test_recorded_outputs(record):
    peer, name = record["source"].split()
    function = getattr(PEERS[peer], name.removeprefix("nvte_"))
    stored = {key.split("/")[1]: array for key, array in RECORDED.items() if key.startswith(f"{record['id']}/")}
    arrays = {name: stored[name].astype(record["dtype"]) for name in ("x", "dy")}
    arrays |= {name: stored[name] for name in ("bias", "row_scale", "row_mask") if name in stored}
    results = through_autograd(function, arrays, record["options"])
    if backward := BACKWARD.get(function):
        results["x"], results["row_scale"] = backward(**keywords(backward, arrays, record["options"]))
    epsilon = float(ml_dtypes.finfo(record["dtype"]).eps)
    compared = [("y", "y", epsilon), ("dx", "x", epsilon), ("dbias", "bias", 0), ("dscale", "row_scale", 0)]
    for theirs, ours, relative in compared:
        if theirs in stored:
            value = stored[theirs].astype(F64)
            assert_within(results[ours], value, relative * np.abs(value) + 2e-6 * np.abs(value).max(), theirs)


@pytest.mark.parametrize("function", [megatron.bias_swiglu_impl, megatron.weighted_bias_swiglu_impl], ids=label)
def test_megatrons_swiglu_takes_a_clamp_of_zero_or_less_as_none(function):
    given = keywords(function, case(function, {})[0], {})
    for value in (0, -1.0, np.float32(-2)):
        assert_same_bits(function(**given, clamp_value=value), function(**given))
    with pytest.raises(ValueError, match="swiglu: limit must be positive, got nan"):
        function(**given, clamp_value=float("nan"))
    with pytest.raises(TypeError, match="swiglu: limit must be a Python or NumPy number, got ndarray"):
        function(**given, clamp_value=np.zeros(2))


def test_compiled_code_follows_a_changing_clamp():
    function, x = compiled(megatron.bias_swiglu_impl), torch.full((1, 2), 20.0)
    got = [float(function(x, None, clamp_value=value)) for value in (3.0, 5.0, 0.0, 3.0)]
    assert got == pytest.approx([8.5732, 24.8327, 400, 8.5732], abs=1e-4)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("name", ["numpy", "jax", "torch-cpu"])
def test_offloading_changes_no_result(name, fp8):
    backend, function = BACKENDS[name](), megatron.bias_swiglu_impl
    arrays, expected = case(function, {})
    given = keywords(function, backend.put_all(arrays), {})
    function = compiled(function) if name == "torch-cpu" else function
    assert_matches(backend.get(function(**given, fp8_input_store=fp8, cpu_offload_input=True)), expected["y"])


def test_a_compiled_fp8_store_gives_the_gradients_of_the_rounded_input():
    def function(input, bias):
        return megatron.bias_swiglu_impl(input * 1, bias, True, True)  # an intermediate, as in an MLP

    arrays, expected = case(megatron.bias_swiglu_impl, {})
    rounded = SUBJECTS["swiglu"].expected(arrays | {"x": arrays["x"].astype(ml_dtypes.float8_e4m3fn).astype(F32)})
    for name, got in through_autograd(function, arrays, {}, compiled).items():
        assert_matches(got, (expected if name == "y" else rounded)[name], name)


@pytest.mark.parametrize(
    ("name", "format"), [("numpy", ca.MXFP8()), ("jax", ca.FP8("e5m2", "row")), ("torch-cpu", ca.FP8(block=32))]
)
@pytest.mark.parametrize("function", BACKWARD, ids=label)
@pytest.mark.thorough(cover=True)
def test_a_quantizer_is_a_format(function, name, format):
    backend = BACKENDS[name]()
    arrays, _ = case(function, UNUSUAL)
    given = keywords(function, backend.put_all(arrays), UNUSUAL)
    got = (compiled(function) if name == "torch-cpu" else function)(**given, quantizer=format)
    expected = ca.identity.quantize(function(**given), format=format)
    assert got.format == format
    assert_same_bits(backend.get(got.dequantize()), backend.get(expected.dequantize()))


@pytest.mark.parametrize("function", BACKWARD.values(), ids=label)
def test_a_quantizer_in_backward(function):
    forward = next(forward for forward, backward in BACKWARD.items() if backward is function)
    arrays, expected = case(forward, UNUSUAL)
    given = keywords(function, arrays, UNUSUAL)
    dx, dscale = function(**given, quantizer=ca.MXFP8("e5m2"))
    plain = ca.identity.quantize(function(**given)[0], format=ca.MXFP8("e5m2"))
    assert_same_bits(dx.dequantize(), plain.dequantize())
    assert_matches(dscale, expected["row_scale"])
    assert function(**given, quantizer=ca.FP8(), compute_scale_grad=False)[1] is None


@pytest.mark.parametrize("function", BACKWARD, ids=label)
def test_other_quantizers_raise(function):
    arrays, _ = case(function, {})
    for each in (function, BACKWARD[function]):
        with pytest.raises(TypeError, match=r"must be a cupy_act\.FP8, MXFP8, MXFP4 or NVFP4, got object"):
            each(**keywords(each, arrays, {}), quantizer=object())
