"""`compat.megatron` against the installed megatron-core: its fusions, and its MLP."""

import inspect
import warnings

import pytest
import torch
from torch.nn import functional as F

from cupy_act.compat import megatron
from tests.compat.support import assert_same_results

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # about the optional packages that it does not find
    from megatron.core import activations
    from megatron.core.fusions import fused_bias_geglu, fused_bias_gelu, fused_bias_swiglu, fused_weighted_squared_relu
    from megatron.core.transformer.mlp import MLP, MLPSubmodules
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


@pytest.fixture(autouse=True)
def uncompiled():
    """Megatron wraps its formulas in torch.compile, which would take seconds for each."""
    torch.manual_seed(0)
    with torch.compiler.set_stance("force_eager"):
        yield


def results(y, leaves):
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return {"y": y} | dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), dy), strict=True))


def compare_fusion(name, arguments, keywords, rows=(6,), device="cpu"):
    arrays = {"input": 2 * torch.randn(*rows, 32), "bias": torch.randn(32), "weights": torch.rand(6, 1)}
    leaves = {key: array.to(device).requires_grad_() for key, array in arrays.items() if key in ("input", *arguments)}
    given = leaves["input"], *map(leaves.get, arguments)
    ours, theirs = getattr(megatron, name)(*given, **keywords), THEIRS[name](*given, **keywords)
    assert_same_results(results(ours, leaves), results(theirs, leaves), SHARE)


@pytest.mark.parametrize("rows", [(6,), (2, 3)], ids=["rank2", "rank3"])
@pytest.mark.parametrize(("name", "arguments", "keywords"), FUSIONS, ids=str)
def test_fusion(name, arguments, keywords, rows):
    compare_fusion(name, arguments, keywords, rows)


@pytest.mark.gpu
def test_fusions_on_the_gpu():
    compare_fusion("bias_swiglu_impl", ["bias"], {}, device="cuda")
    compare_fusion("weighted_bias_quick_geglu_impl", ["bias", "weights"], {"clamp_value": 1.5}, device="cuda")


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
def test_parameters_come_in_megatrons_order(name):
    ours, theirs = (
        list(inspect.signature(function).parameters) for function in (getattr(megatron, name), THEIRS[name])
    )
    shared = min(len(ours), len(theirs))  # each release appends some
    assert ours[:shared] == theirs[:shared]


class Linear(torch.nn.Linear):
    """Megatron's parallel layers need a process group. This has their interface: the bias is returned, not added."""

    def __init__(self, inputs, outputs, *, bias, **_):
        super().__init__(inputs, outputs, bias)

    def forward(self, x):
        return F.linear(x, self.weight), self.bias


GATED, FUSED = {"gated_linear_unit": True}, {"bias_activation_fusion": True}
CLAMP, OFFSET = {"activation_func_clamp_value": 1.0}, {"glu_linear_offset": 0.5}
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
    (F.gelu, FUSED, False),
    (F.gelu, FUSED | GATED, False),
    (F.gelu, FUSED | GATED | CLAMP, False),
    (F.silu, FUSED | GATED, False),
    (F.silu, FUSED | GATED | {"add_bias_linear": False}, True),
    (fused_bias_geglu.quick_gelu, FUSED | GATED | CLAMP | OFFSET, True),
]
if HAS_SWIGLU_CLAMP:
    CONFIGS.append((F.silu, FUSED | GATED | CLAMP, False))


@pytest.mark.parametrize(
    ("function", "fields", "scaled"), CONFIGS, ids=lambda value: getattr(value, "__name__", str(value))
)
def test_mlp(function, fields, scaled):
    config = TransformerConfig(num_layers=1, num_attention_heads=1, hidden_size=16, ffn_hidden_size=24)
    # Set afterwards: which combinations pass its checks depends on the release, and its MLP computes them all.
    for name, value in {"activation_func": function, **fields}.items():
        setattr(config, name, value)
    mlp = MLP(config, MLPSubmodules(linear_fc1=Linear, linear_fc2=Linear), ffn_hidden_size=24)
    mlp.linear_fc2 = Linear(24, 16, bias=False)

    leaves = {"x": (3 * torch.randn(6, 16)).requires_grad_(), **dict(mlp.named_parameters())}
    if scaled:
        leaves["scale"] = torch.rand(6, requires_grad=True)
    theirs, _ = mlp(leaves["x"], per_token_scale=leaves.get("scale"))
    hidden, bias = mlp.linear_fc1(leaves["x"])
    ours, _ = mlp.linear_fc2(megatron.activation_from_config(config)(hidden, bias=bias, row_scale=leaves.get("scale")))
    assert_same_results(results(ours, leaves), results(theirs, leaves), SHARE)
