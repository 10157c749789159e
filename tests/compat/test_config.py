"""`activation_from_config` on plain objects: the fields and errors that not every megatron-core can show."""

from functools import partial
from types import SimpleNamespace

import pytest

import cupy_act as ca
from cupy_act.compat.megatron import activation_from_config

SHORT = {
    "gated": "gated_linear_unit",
    "fused": "bias_activation_fusion",
    "clamp": "activation_func_clamp_value",
    "offset": "glu_linear_offset",
    "interleave": "moe_mlp_glu_interleave_size",
    "soft_clamp": "activation_func_tanh_clamp_scale",
    "linear_clamp": "activation_func_tanh_clamp_scale_linear",
}


def op_for(name, **fields):
    function = SimpleNamespace(__name__=name)
    return activation_from_config(SimpleNamespace(activation_func=function, **{SHORT[k]: v for k, v in fields.items()}))


@pytest.mark.parametrize(
    ("name", "fields", "op"),
    [
        ("gelu", {}, ca.gelu),
        ("silu", dict.fromkeys(SHORT) | {"gated": True}, ca.swiglu),
        ("silu", {"clamp": 3.0, "offset": 1.0, "interleave": 32}, ca.silu),
        ("unfused_fast_gelu", {"gated": True}, ca.geglu_tanh),
        ("silu", {"gated": True, "interleave": 32}, ca.swiglu.with_options(interleave=32)),
        ("silu", {"gated": True, "fused": True, "clamp": 10}, ca.swiglu.with_options(limit=10)),
        ("silu", {"gated": True, "fused": True, "clamp": 0.0}, ca.swiglu),
        ("quick_gelu", {"gated": True, "fused": True}, ca.quick_geglu),
        ("silu", {"gated": True, "soft_clamp": 2.0}, ca.situ_glu.with_options(gate_cap=2, up_cap=None)),
        ("silu", {"gated": True, "fused": True, "soft_clamp": 4.0, "linear_clamp": 25.0}, ca.situ_glu),
        (
            "silu",
            {"gated": True, "soft_clamp": 2.0, "linear_clamp": 3.0, "offset": 0.5, "interleave": 32},
            ca.situ_glu.with_options(gate_cap=2, up_cap=3, offset=0.5, interleave=32),
        ),
    ],
    ids=str,
)
def test_the_op_for_a_config(name, fields, op):
    assert op_for(name, **fields) == op


@pytest.mark.parametrize("name", ["elu", "<lambda>", "glu", "swiglu", "linear"])
def test_an_unknown_function_raises(name):
    with pytest.raises(ValueError, match=f"activation_from_config: activation_func must be .*silu.*; got '{name}'"):
        op_for(name, gated=True)


@pytest.mark.parametrize("fields", [{}, {"activation_func": partial(max, 0)}], ids=["missing", "partial"])
def test_a_function_without_a_name_raises(fields):
    with pytest.raises(ValueError, match=r"activation_func must be .*; got (None|functools\.partial)"):
        activation_from_config(SimpleNamespace(**fields))


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("gelu", {"gated": True, "soft_clamp": 4.0}, "with gated_linear_unit needs silu, got gelu"),
        ("gelu", {"fused": True, "soft_clamp": 4.0}, "with bias_activation_fusion needs gated_linear_unit"),
        ("silu", {"gated": True, "soft_clamp": 4.0, "clamp": 7.0}, "activation_func_clamp_value or .*, not both"),
        ("silu", {"gated": True, "linear_clamp": 4.0}, "_linear needs activation_func_tanh_clamp_scale and"),
        ("silu", {"soft_clamp": 4.0, "linear_clamp": 4.0}, "_linear needs .* gated_linear_unit"),
        ("silu", {"soft_clamp": 0.0}, "silu: clamp_scale must be positive"),
        ("silu", {"gated": True, "soft_clamp": 0.0}, "gate_cap must be positive"),
        ("silu", {"gated": True, "soft_clamp": 4.0, "linear_clamp": 0.0}, "up_cap must be positive"),
    ],
    ids=str,
)
def test_a_tanh_clamp_that_megatron_refuses_raises(name, fields, message):
    with pytest.raises(ValueError, match=message):
        op_for(name, **fields)


def test_an_op_as_the_function():
    assert activation_from_config(SimpleNamespace(activation_func=ca.silu, gated_linear_unit=True)) == ca.swiglu
    for op in (ca.silu.with_options(alpha=2), ca.define("silu", lambda x: x * x), ca.swiglu):
        with pytest.raises(ValueError, match="activation_from_config: activation_func must be"):
            activation_from_config(SimpleNamespace(activation_func=op))
