"""`compat.megatron` against the installed megatron-core: its fusions, and its MLP.

Cases for the clamps are added where the release has them. test_tanh_clamps.py needs no Megatron.
"""

import inspect
import warnings
from unittest import mock

import pytest
import torch
from torch.nn import functional as F

from cupy_act.compat import megatron
from tests.compat.support import assert_same_results

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # about the optional packages that it does not find
    from megatron.core import activations
    from megatron.core.fusions import fused_bias_geglu, fused_bias_gelu, fused_bias_swiglu, fused_weighted_squared_relu
    from megatron.core.transformer import mlp as mlp_module
    from megatron.core.transformer.transformer_config import TransformerConfig

THEIRS = {
    "bias_gelu_impl": fused_bias_gelu.bias_gelu_impl,
    "bias_geglu_impl": fused_bias_geglu.bias_geglu_impl,
    "bias_swiglu_impl": fused_bias_swiglu.bias_swiglu_impl,
    "weighted_bias_swiglu_impl": fused_bias_swiglu.weighted_bias_swiglu_impl,
    "weighted_bias_quick_geglu_impl": fused_bias_geglu.weighted_bias_quick_geglu_impl,
    "weighted_squared_relu_impl": fused_weighted_squared_relu.weighted_squared_relu_impl,
}
HAS_SWIGLU_CLAMP = "clamp_value" in inspect.signature(THEIRS["bias_swiglu_impl"]).parameters
HAS_TANH_CLAMP = hasattr(TransformerConfig, "activation_func_tanh_clamp_scale")
SHARE = 5e-6  # the two forms of GELU are more than ten times further apart

pytestmark = pytest.mark.filterwarnings("ignore:full scope is deprecated")  # from a default of its own

# The function, its array arguments after `input`, and its keywords.
FUSIONS = [
    ("bias_gelu_impl", ["bias"], {}),
    ("bias_geglu_impl", ["bias"], {}),
    ("bias_geglu_impl", [None], {}),
    ("bias_swiglu_impl", ["bias"], {}),
    ("bias_swiglu_impl", [None], {}),
    ("weighted_bias_swiglu_impl", [None, "weights"], {}),
    ("weighted_bias_quick_geglu_impl", [None, "weights"], {}),
    ("weighted_bias_quick_geglu_impl", ["bias", "weights"], {"linear_offset": 1.0, "clamp_value": 1.5}),
    ("weighted_squared_relu_impl", ["weights"], {}),
    ("bias_swiglu_impl", ["bias"], {"fp8_input_store": True}),
    ("weighted_bias_swiglu_impl", [None, "weights"], {"fp8_input_store": True}),
    ("weighted_bias_quick_geglu_impl", ["bias", "weights"], {"fp8_input_store": True}),
]
if HAS_SWIGLU_CLAMP:
    FUSIONS += [
        ("bias_swiglu_impl", ["bias"], {"clamp_value": 1.5}),
        ("bias_swiglu_impl", ["bias"], {"clamp_value": 0.0}),
        ("weighted_bias_swiglu_impl", [None, "weights"], {"clamp_value": 1.5}),
    ]
if HAS_TANH_CLAMP:
    FUSIONS += [
        ("bias_swiglu_impl", ["bias"], {"gate_clamp_scale": 1.5}),
        ("bias_swiglu_impl", [None], {"gate_clamp_scale": 1.5, "linear_clamp_scale": 2.5}),
        ("bias_swiglu_impl", ["bias"], {"gate_clamp_scale": 1.5, "linear_clamp_scale": 2.5, "fp8_input_store": True}),
        ("weighted_bias_swiglu_impl", [None, "weights"], {"gate_clamp_scale": 1.5}),
        ("weighted_bias_swiglu_impl", [None, "weights"], {"gate_clamp_scale": 1.5, "linear_clamp_scale": 2.5}),
        ("weighted_squared_relu_impl", ["weights"], {"clamp_scale": None}),
        ("weighted_squared_relu_impl", ["weights"], {"clamp_scale": 1.5}),
        ("weighted_squared_relu_impl", [], {"clamp_scale": 1.5}),
    ]


@pytest.fixture(autouse=True)
def uncompiled():
    """Megatron wraps its formulas in torch.compile, which would take seconds for each."""
    torch.manual_seed(0)
    with torch.compiler.set_stance("force_eager"):
        yield


def results(y, leaves):
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return {"y": y} | dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), dy), strict=True))


@pytest.mark.parametrize("rows", [(6,), (2, 3)], ids=["rank2", "rank3"])
@pytest.mark.parametrize(("name", "arguments", "keywords"), FUSIONS, ids=str)
def test_fusion(name, arguments, keywords, rows, device):
    arrays = {"input": 2 * torch.randn(*rows, 32), "bias": torch.randn(32), "weights": torch.rand(6, 1)}
    leaves = {key: array.to(device).requires_grad_() for key, array in arrays.items() if key in ("input", *arguments)}
    given = leaves["input"], *map(leaves.get, arguments)
    ours, theirs = getattr(megatron, name)(*given, **keywords), THEIRS[name](*given, **keywords)
    assert_same_results(results(ours, leaves), results(theirs, leaves), SHARE)


def saved_tensors(function, *arguments, **keywords):
    """What an offloading hook would see."""
    seen = []

    def pack(tensor):
        seen.append((tensor.dtype, tensor.shape, getattr(tensor, "activation_offloading", False)))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        function(*arguments, **keywords)
    return seen


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
def test_saved_tensors_are_marked_for_offloading(has_bias, offload, fp8):
    def saved(function):
        x, bias = torch.randn(6, 32, requires_grad=True), torch.randn(32, requires_grad=True) if has_bias else None
        return saved_tensors(function, x, bias, fp8, offload)

    ours = saved(megatron.bias_swiglu_impl)
    assert ours == saved(THEIRS["bias_swiglu_impl"])
    assert [marked for *_, marked in ours] == [offload] * (1 + has_bias)


def test_an_input_that_is_not_saved_is_not_marked():
    x = torch.randn(6, 32, requires_grad=True)
    assert saved_tensors(megatron.bias_swiglu_impl, x, None, True, True) == [(torch.float8_e4m3fn, x.shape, True)]
    assert not hasattr(x, "activation_offloading")


@pytest.mark.parametrize("name", [name for name in THEIRS if name != "bias_gelu_impl"])  # theirs takes *args
def test_every_parameter_of_megatrons_is_in_its_place(name):
    ours, theirs = (inspect.signature(function).parameters for function in (getattr(megatron, name), THEIRS[name]))
    assert list(ours)[: len(theirs)] == list(theirs)  # an older release lacks the last ones
    defaults = {key: each.default for key, each in theirs.items() if each.default is not each.empty}
    assert {key: ours[key].default for key in defaults} == defaults


class Linear(torch.nn.Linear):
    """Megatron's parallel layers need a process group. This has their interface: the bias is returned, not added."""

    def __init__(self, inputs, outputs, *, bias, **_):
        super().__init__(inputs, outputs, bias)

    def forward(self, x):
        return F.linear(x, self.weight), self.bias


GATED, FUSED = {"gated_linear_unit": True}, {"bias_activation_fusion": True}
CLAMP, OFFSET = {"activation_func_clamp_value": 1.0}, {"glu_linear_offset": 0.5}
TANH, LINEAR_TANH = {"activation_func_tanh_clamp_scale": 1.5}, {"activation_func_tanh_clamp_scale_linear": 2.5}
NO_BIAS = {"add_bias_linear": False}
UNFUSED_FUNCTIONS = [
    *(F.gelu, F.silu, F.relu, F.mish, F.softplus, torch.sigmoid, torch.tanh),
    *(activations.squared_relu, activations.quick_gelu, activations.fast_gelu),
]

# The function, the config's other fields, and whether the MLP gets a scale per token.
CONFIGS = [
    *[(function, fields, True) for function in UNFUSED_FUNCTIONS for fields in ({}, GATED)],
    (F.gelu, CLAMP | OFFSET, False),
    (F.gelu, GATED | CLAMP | OFFSET, False),
    (F.silu, GATED | CLAMP, True),
    (fused_bias_geglu.quick_gelu, GATED | CLAMP | OFFSET, True),
]
# The same for the configs under which the MLP calls a fusion, with that fusion's name in front.
FUSED_CONFIGS = [
    ("bias_gelu_impl", F.gelu, FUSED, False),
    ("bias_geglu_impl", F.gelu, FUSED | GATED, False),
    ("bias_geglu_impl", F.gelu, FUSED | GATED | CLAMP, False),
    ("bias_swiglu_impl", F.silu, FUSED | GATED, False),
    ("bias_swiglu_impl", F.silu, FUSED | GATED | NO_BIAS, False),
    ("weighted_bias_swiglu_impl", F.silu, FUSED | GATED | NO_BIAS, True),
    ("weighted_bias_quick_geglu_impl", fused_bias_geglu.quick_gelu, FUSED | GATED | CLAMP | OFFSET, True),
]
if HAS_SWIGLU_CLAMP:
    FUSED_CONFIGS += [
        ("bias_swiglu_impl", F.silu, FUSED | GATED | CLAMP, False),
        ("weighted_bias_swiglu_impl", F.silu, FUSED | GATED | NO_BIAS | CLAMP, True),
    ]
if HAS_TANH_CLAMP:
    CONFIGS += [
        *[(function, TANH, True) for function in UNFUSED_FUNCTIONS],
        (F.silu, GATED | TANH, False),
        (F.silu, GATED | TANH | LINEAR_TANH | OFFSET, True),
    ]
    FUSED_CONFIGS += [
        ("bias_swiglu_impl", F.silu, FUSED | GATED | TANH, False),
        ("bias_swiglu_impl", F.silu, FUSED | GATED | TANH | LINEAR_TANH, False),
        ("weighted_bias_swiglu_impl", F.silu, FUSED | GATED | NO_BIAS | TANH, True),
        ("weighted_bias_swiglu_impl", F.silu, FUSED | GATED | NO_BIAS | TANH | LINEAR_TANH, True),
        (
            "weighted_squared_relu_impl",
            activations.squared_relu,
            TANH | {"use_fused_weighted_squared_relu": True},
            True,
        ),
    ]
CONFIGS += [case[1:] for case in FUSED_CONFIGS]


def label(value):
    return getattr(value, "__name__", str(value))


def mlp_and_leaves(function, fields, scaled, device):
    config = TransformerConfig(num_layers=1, num_attention_heads=1, hidden_size=16, ffn_hidden_size=24)
    # Set afterwards: which combinations pass its checks depends on the release, and its MLP computes them all.
    for name, value in {"activation_func": function, **fields}.items():
        setattr(config, name, value)
    mlp = mlp_module.MLP(config, mlp_module.MLPSubmodules(linear_fc1=Linear, linear_fc2=Linear), ffn_hidden_size=24)
    mlp.linear_fc2 = Linear(24, 16, bias=False)
    mlp.to(device)

    leaves = {"x": (3 * torch.randn(6, 16)).to(device).requires_grad_(), **dict(mlp.named_parameters())}
    if scaled:
        leaves["scale"] = torch.rand(6).to(device).requires_grad_()
    return mlp, leaves


def results_of_mlp(mlp, leaves):
    return results(mlp(leaves["x"], per_token_scale=leaves.get("scale"))[0], leaves)


@pytest.mark.parametrize(("function", "fields", "scaled"), CONFIGS, ids=label)
def test_the_op_of_a_config_is_what_the_mlp_applies(function, fields, scaled, device):
    mlp, leaves = mlp_and_leaves(function, fields, scaled, device)
    op = megatron.activation_from_config(mlp.config)
    hidden, bias = mlp.linear_fc1(leaves["x"])
    ours, _ = mlp.linear_fc2(op(hidden, bias=bias, row_scale=leaves.get("scale")))
    assert_same_results(results(ours, leaves), results_of_mlp(mlp, leaves), SHARE)


@pytest.mark.parametrize(("name", "function", "fields", "scaled"), FUSED_CONFIGS, ids=label)
def test_the_mlp_with_our_fusion_swapped_in(name, function, fields, scaled, device):
    mlp, leaves = mlp_and_leaves(function, fields, scaled, device)
    theirs = results_of_mlp(mlp, leaves)
    with mock.patch.object(mlp_module, name, wraps=getattr(megatron, name)) as swapped:
        ours = results_of_mlp(mlp, leaves)
    swapped.assert_called_once()
    assert_same_results(ours, theirs, SHARE)

    # Each tanh clamp moves the result by far more than the tolerance, so ignoring one could not have passed.
    previous = theirs["y"]
    for field in (*LINEAR_TANH, *TANH):
        if field in fields:
            setattr(mlp.config, field, None)
            without = results_of_mlp(mlp, leaves)["y"]
            assert (without - previous).abs().max() > 0.05 * previous.abs().max()
            previous = without
