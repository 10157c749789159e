"""Released names and signatures. A line may be added here, but none may change or go.

The signatures of the drop-in functions are pinned in tests/compat/test_signatures.py, saved files in test_stored.py.
"""

import ast
import dataclasses
import importlib.util
import inspect
import pickle
import pkgutil
import re

import pytest
import torch

import cupy_act as ca
import cupy_act.nn
from tests.frameworks.torch_support import registered_operators

ROWS = "row_scale=None, row_mask=None, group_sizes=None, row_counts=None"
ARRAYS = f"bias=None, up_bias=None, {ROWS}"
GRADIENTS = "wrt=None, return_output=False, out=None"
COMMON = "out_dtype=None, padding='zero', save_input=None, order='C'"
CLAMP = "limit=None, clamp_at='after_bias', offset=0.0, "
SERVING = "slots=None, has_history=None, rewind=None, sequence_ids=None, detach_history=True, order='C', "
SILU = "activation=<cupy_act.silu(alpha=1.0)>"

UNARY = {
    "silu": "alpha=1.0, ",
    "quick_gelu": "alpha=1.702, ",
    **dict.fromkeys(
        ["gelu", "gelu_tanh", "relu", "squared_relu", "sigmoid", "tanh", "softplus", "mish", "identity"], ""
    ),
    **dict.fromkeys(["relu6", "hardswish", "laplace", "gelu_10", "sqrtsoftplus"], ""),
    "leaky_relu": "slope=0.01, ",
    "snake": "alpha=1.0, beta=1.0, ",
    "xielu": "alpha_n=0.8, alpha_p=0.8, beta=0.5, eps=-1e-06, ",
}
GATED = {
    "swiglu": f"alpha=1.0, {CLAMP}",
    "quick_geglu": f"alpha=1.702, {CLAMP}",
    "swiglu_oai": "alpha=1.702, limit=7.0, clamp_at='after_bias', offset=1.0, ",
    "situ_glu": f"gate_cap=4.0, up_cap=25.0, {CLAMP}",
    **dict.fromkeys(["geglu", "geglu_tanh", "reglu", "squared_reglu", "glu"], CLAMP),
}
LAYERS = {  # the arguments of both directions, and what each adds
    "causal_conv1d": (
        f"x, weight, bias=None, *, {SILU}, cu_seqlens=None, history=None, ",
        f"history_out=None, return_history=False, {SERVING}",
        f"return_history=False, {SERVING}dhistory_out=None, ",
    ),
    "l2_norm": ("x, *, eps=1e-06, ", "", ""),
    "decay_gate": ("x, a_log, dt_bias=None, *, ", "", ""),
    "rms_norm": ("x, weight=None, *, eps=1e-06, weight_offset=0.0, ", "", ""),
    "gated_rms_norm": (
        f"x, gate, weight=None, *, {SILU}, eps=1e-06, weight_offset=0.0, gate_before_norm=False, ",
        "",
        "",
    ),
}
GRADS = ["x", "up", "bias", "up_bias", "row_scale", "weight", "history", "gate", "a_log", "dt_bias", "probs", "y"]
ROUTING = {
    "route": "expert_ids, num_experts, align=1, *, out=None",
    "permute": "x, routing, *, out=None",
    "combine": "rows, routing, probs=None, *, out=None",
    "Routing": "group_sizes, rows, choices",
}
FORMAT, TWO_FORMATS = "format, quant_scale=None, ", "transposed=None, quant_scale=None"
QUANTIZING = {
    "permute": f"x, routing, *, {FORMAT}out=None",
    **{name: LAYERS[name][0].replace("*, ", f"*, {FORMAT}") + "out=None" for name in ("rms_norm", "gated_rms_norm")},
}
SWIGLU = "activation=<cupy_act.swiglu(alpha=1.0)>"
MATH = {
    **dict.fromkeys(["exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tanh", "erf"], "x, /"),
    **dict.fromkeys(["sigmoid", "softplus", "relu", "abs"], "x, /"),
    **{"minimum": "a, b, /", "maximum": "a, b, /", "where": "condition, a, b, /"},
}
SIGNATURES = {
    **{name: f"x, *, bias=None, {ROWS}, out=None, {own}{COMMON}" for name, own in UNARY.items()},
    **{
        name: f"x, up=None, *, {ARRAYS}, out=None, {own}interleave=None, gate_first=True, {COMMON}"
        for name, own in GATED.items()
    },
    **{name: f"{shared}{own}out=None" for name, (shared, own, _) in LAYERS.items()},
    **{f"{name}.backward": f"dy, {shared}{own}{GRADIENTS}" for name, (shared, _, own) in LAYERS.items()},
    **{f"math.{name}": arguments for name, arguments in MATH.items()},
    "Op.__call__": f"self, x, up=None, *, {ARRAYS}, out=None, **options",
    "Op.backward": (
        f"self, dy, x, up=None, *, {ARRAYS}, wrt=None, return_output=False, "
        f"format=None, {TWO_FORMATS}, out=None, **options"
    ),
    "Op.quantize": f"self, x, up=None, *, format, {TWO_FORMATS}, {ARRAYS}, out=None, **options",
    **{f"{name}.quantize": arguments for name, arguments in QUANTIZING.items()},
    "Op.with_options": "self, **options",
    "Op.gated": "self",
    "Op.plot": "self, low=-5.0, high=5.0, *, ax=None",
    "Op.cuda_source": "self",
    "get": "name",
    "patch": "model, *, only=('mlp', 'experts', 'norm', 'conv')",
    "unpatch": "model",
    "define": "name, function, /, **parameters",
    "FP8": "dtype='e4m3', block=128, pow2=False, amax_floor=1e-10, scale_layout='row_major'",
    "MXFP8": "dtype='e4m3', scale_layout='row_major'",
    "MXFP4": "scale_layout='row_major', rounding='up'",
    "NVFP4": "scale_layout='row_major'",
    "Grads": "*, " + ", ".join(f"{name}=None" for name in GRADS) + ", parameters=<factory>",
    "Quantized": "data, scale, *, amax=None, format=None, tensor_scale=None, transposed=None",
    "Quantized.dequantize": "self",
    "nn.Activation": "op, **options",
    "nn.Activation.forward": "self, x, up=None, **arrays",
    **dict.fromkeys(
        ["nn.GroupedMLP", "nn.MoE"],
        f"num_experts, hidden_size, intermediate_size, *, {SWIGLU}, bias=False, "
        "packed=True, recompute=False, device=None, dtype=None",
    ),
    "nn.MLP": (
        f"hidden_size, intermediate_size, *, {SWIGLU}, bias=False, "
        "packed=False, recompute=False, fp8=None, device=None, dtype=None"
    ),
    "nn.MLP.forward": "self, x",
    "nn.MoE.forward": "self, x, expert_ids, probs",
    "nn.mlp": f"x, *, {SWIGLU}, recompute=False, fp8=None, **weights",
    "nn.grouped_mlp": f"x, group_sizes, probs=None, *, {SWIGLU}, recompute=False, **weights",
    "nn.moe": f"x, expert_ids, probs, *, {SWIGLU}, recompute=False, **weights",
    **ROUTING,
    "permute.backward": f"dy, x, routing, *, {GRADIENTS}",
    "combine.backward": f"dy, rows, routing, probs=None, *, {GRADIENTS}",
    "nn.GroupedMLP.forward": "self, x, group_sizes, probs=None",
}
FORMATS = ["FP8", "MXFP8", "MXFP4", "NVFP4"]
PATCHING = ["patch", "unpatch"]
NAMES = {
    "": [*UNARY, *GATED, *LAYERS, *ROUTING, *FORMATS, "Grads", "Op", "Quantized", "define", "get", *PATCHING],
    ".math": list(MATH),
    ".nn": ["Activation", "GroupedMLP", "MLP", "MoE", "grouped_mlp", "mlp", "moe"],
    ".compat": ["causal_conv1d", "megatron", "primus", "transformer_engine"],
}
SUBMODULES = {"compat", "math", "nn"}

# Exported programs hold these.
CALL = "str call, str names, Tensor[] tensors"
SCHEMAS = [
    "call(str call, str names, Tensor[] tensors) -> Tensor[]",
    f"dual({CALL}) -> Tensor[]",
    "snapshot(Tensor tensor) -> Tensor",
    f"update({CALL}, Tensor(a!)[] outs, SymInt[] size, SymInt[] stride, SymInt offset) -> Tensor",
    f"write1({CALL}, Tensor(a!)[] outs) -> Tensor",
    *(f"write{count}({CALL}, Tensor(a!)[] outs) -> ({', '.join(['Tensor'] * count)})" for count in (0, 2, 4, 8)),
    'groups(Tensor group_sizes, SymInt rows, Device device, str layer="GroupedMLP") -> (Tensor, Tensor)',
    *(
        f"{kind}expert_{schema} -> Tensor"
        for kind in ("", "synced_")
        for schema in (
            "linear(Tensor x, Tensor weight, Tensor ends, bool zero_y, bool zero_dx)",
            "outer(Tensor dy, Tensor x, Tensor ends)",
        )
    ),
    "expert_bias(Tensor y, Tensor bias, Tensor? scale, Tensor sizes, Tensor? rows, Tensor? choices, Tensor? ids)"
    " -> Tensor",
    "fp8_mlp(str settings, Tensor[] tensors) -> Tensor[]",
    "fp8_mlp_backward(str settings, Tensor dy, Tensor[] saved, str wanted, ScalarType x_dtype) -> Tensor[]",
    "grouped_linear(Tensor x, Tensor weight, Tensor ends, *, bool zero_padding) -> Tensor",
    "grouped_affine(Tensor x, Tensor weight, Tensor bias, Tensor? scale, Tensor sizes, Tensor ends) -> Tensor",
    "grouped_weight_gradient(Tensor dy, Tensor x, Tensor ends) -> Tensor",
]


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


@pytest.mark.parametrize("suffix", NAMES)
def test_names(suffix):
    assert sorted(importlib.import_module(f"cupy_act{suffix}").__all__) == sorted(NAMES[suffix])


@pytest.mark.parametrize("suffix", [*NAMES, *(f".compat.{name}" for name in NAMES[".compat"])])
def test_a_module_shows_nothing_else(suffix):
    # A fresh copy: torch.compile leaves names of its own in the module of any function that it has compiled.
    spec = importlib.util.find_spec(f"cupy_act{suffix}")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    assert public(module) - (set() if suffix else SUBMODULES) == set(module.__all__)


def test_public_submodules():
    found = {module.name for module in pkgutil.iter_modules(ca.__path__) if not module.name.startswith("_")}
    assert found - {"cuda_src"} == SUBMODULES  # an installed package holds the kernel sources too


def test_type_checkers_see_the_submodules():
    (block,) = [node for node in ast.parse(inspect.getsource(ca)).body if isinstance(node, ast.If)]
    assert ast.unparse(block.test).endswith("TYPE_CHECKING")
    assert {alias.asname for statement in block.body for alias in statement.names} == SUBMODULES


def test_version():
    assert re.match(r"\d+\.\d+\.\d+", ca.__version__)


def test_attributes():
    methods = {"backward", "quantize", "with_options", "gated", "plot", "cuda_source"}
    assert public(ca.swiglu) == {"name", "is_gated", *methods}
    for name in (*LAYERS, "permute", "combine"):
        assert public(getattr(ca, name)) == {"name", "backward", *["quantize"] * (name in QUANTIZING)}
    assert public(ca.Routing(None, None, None)) == {"group_sizes", "rows", "choices"}
    assert public(ca.Grads()) == {*GRADS, "parameters"}
    fields = {"data", "scale", "amax", "format", "tensor_scale", "transposed"}
    assert public(ca.Quantized(None, None)) == {*fields, "dequantize"}
    for format in (getattr(ca, name)() for name in FORMATS):
        assert public(format) == {field.name for field in dataclasses.fields(format)}


@pytest.mark.parametrize("path", SIGNATURES)
def test_signature(path):
    thing = ca
    for name in path.split("."):
        thing = getattr(thing, name)
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(thing).parameters.values()]
    assert str(inspect.Signature(parameters)) == f"({SIGNATURES[path]})"


@pytest.mark.parametrize("schema", SCHEMAS, ids=lambda schema: schema.partition("(")[0])
def test_operator_schema(schema):
    assert str(getattr(torch.ops.cupy_act, schema.partition("(")[0]).default._schema) == f"cupy_act::{schema}"


def test_every_operator_is_pinned():
    assert registered_operators() == {schema.partition("(")[0] for schema in SCHEMAS}


def test_every_public_callable_is_pinned():
    paths = {f"{suffix}.{name}"[1:] for suffix in ("", ".math", ".nn") for name in NAMES[suffix]}
    assert paths - SIGNATURES.keys() == {"Op"}  # which users do not construct


def test_pickles_name_no_private_module():
    things = [getattr(module, name) for module in (ca, ca.nn, ca.math) for name in module.__all__]
    things += [ca.define("cube", lambda x: x**3), ca.FP8(), ca.MXFP8(), ca.Grads(), ca.Quantized(0, 0, format=ca.FP8())]
    things += [ca.silu.backward, ca.l2_norm.backward, ca.nn.Activation("silu"), ca.nn.GroupedMLP(2, 4, 4)]
    things += [ca.Routing(1, 2, 3), ca.combine.backward, ca.nn.MoE(2, 4, 4), ca.nn.MLP(4, 4)]
    things += [ca.MXFP4(), ca.Quantized(0, 0, transposed=ca.Quantized(0, 0, format=ca.NVFP4())), ca.permute.quantize]
    things += [ca.nn.MLP(16, 16, fp8=ca.FP8())]
    for thing in things:
        assert b"cupy_act._" not in pickle.dumps(thing), thing


def test_what_patch_gives_and_leaves():
    model = torch.nn.RMSNorm(4)
    assert public(report := ca.patch(model)) == {"fused", "skipped"}
    assert b"cupy_act._" not in pickle.dumps((model, report))
