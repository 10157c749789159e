"""Callers pass these arguments by position and by name, so names, order and defaults are all fixed."""

import inspect

import pytest

from cupy_act import compat

CLAMPS = "clamp_value=None, gate_clamp_scale=None, linear_clamp_scale=None"
SIGNATURES = {
    "causal_conv1d.causal_conv1d_fn": (
        "x, weight, bias=None, seq_idx=None, initial_states=None, return_final_states=False, final_states_out=None, "
        "activation=None"
    ),
    "causal_conv1d.causal_conv1d_update": (
        "x, conv_state, weight, bias=None, activation=None, cache_seqlens=None, conv_state_indices=None"
    ),
    "megatron.activation_from_config": "config",
    "megatron.bias_gelu_impl": "input, bias",
    "megatron.bias_geglu_impl": "input, bias",
    "megatron.bias_swiglu_impl": f"input, bias, fp8_input_store=False, cpu_offload_input=False, {CLAMPS}",
    "megatron.weighted_bias_swiglu_impl": f"input, bias, weights, fp8_input_store=False, {CLAMPS}",
    "megatron.weighted_bias_quick_geglu_impl": (
        "input, bias, weights, fp8_input_store=False, linear_offset=0.0, clamp_value=None"
    ),
    "megatron.weighted_squared_relu_impl": "input, weights=None, clamp_scale=None",
    "primus.swiglu_with_probs": "x, probs, row_mask, clamp_limit=None",
    "primus.geglu_with_probs": "x, probs, row_mask, clamp_limit=None",
    "primus.bias_gelu_impl": "input, bias=None, row_mask=None",
    "primus.bias_geglu_impl": "input, bias=None, row_mask=None, clamp_value=None",
    "primus.bias_swiglu_impl": "input, bias=None, row_mask=None, clamp_value=None",
    "primus.weighted_bias_geglu_impl": "input, bias=None, weights=None, row_mask=None, clamp_value=None",
    "primus.weighted_bias_swiglu_impl": "input, bias=None, weights=None, row_mask=None, clamp_value=None",
    "primus.weighted_bias_quick_geglu_impl": (
        "input, bias=None, weights=None, row_mask=None, linear_offset=0.0, clamp_value=None"
    ),
}
for forward, backward, rest in [
    ("swiglu", "dswiglu", ", glu_interleave_size=0"),
    ("clamped_swiglu", "clamped_dswiglu", ", limit=7.0, alpha=1.702, glu_linear_offset=1.0, glu_interleave_size=0"),
    ("situglu", "dsituglu", ", beta1=4.0, beta2=25.0, glu_interleave_size=0"),
    ("srelu", "dsrelu", ""),
]:
    shared = f"act_scales, quantizer=None{rest}"
    SIGNATURES[f"transformer_engine.scaled_{forward}"] = f"input, {shared}"
    SIGNATURES[f"transformer_engine.scaled_{backward}"] = f"grad, fwd_input, {shared}, compute_scale_grad=True"
for forward, backward, rest in [
    *((name, f"d{name}", "") for name in ("gelu", "qgelu", "relu", "srelu", "silu")),
    *((name, f"d{name}", "") for name in ("geglu", "qgeglu", "reglu", "sreglu", "swiglu", "glu")),
    ("clamped_swiglu", "clamped_dswiglu", ", limit=7.0, alpha=1.702, glu_linear_offset=1.0"),
    ("situglu", "dsituglu", ", beta1=4.0, beta2=25.0"),
]:
    SIGNATURES[f"transformer_engine.{forward}"] = f"input, quantizer=None{rest}"
    SIGNATURES[f"transformer_engine.{backward}"] = f"grad, fwd_input, quantizer=None{rest}"
for name in ("gelu", "qgelu", "relu", "srelu", "silu"):
    SIGNATURES[f"transformer_engine.dbias_d{name}"] = "grad, fwd_input, quantizer=None"


@pytest.mark.parametrize("module", compat.__all__)
def test_signatures(module):
    found = {}
    for name in getattr(compat, module).__all__:
        parameters = inspect.signature(getattr(getattr(compat, module), name)).parameters.values()
        assert all(parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in parameters)
        found[f"{module}.{name}"] = ", ".join(str(each.replace(annotation=each.empty)) for each in parameters)
    assert found == {name: text for name, text in SIGNATURES.items() if name.startswith(f"{module}.")}
