"""Hugging Face's RMS norms, plain, gated and grouped, against ours: values and every gradient."""

import importlib
import sys

import pytest
import torch

import cupy_act as ca
from tests.compat.support import assert_same_results

WIDTH, GROUPS, EPS = 96, 3, 0.01


def by_groups(gate_before_norm):
    def norm(x, gate, weight):
        arrays = (array.unflatten(-1, (GROUPS, -1)) for array in (x, gate, weight))
        return ca.gated_rms_norm(*arrays, eps=EPS, gate_before_norm=gate_before_norm).flatten(-2)

    return norm


# The model, its class, that class's options, and our call.
NORMS = {
    "llama": ("llama", "LlamaRMSNorm", {}, lambda x, weight: ca.rms_norm(x, weight, eps=EPS)),
    "gemma": ("gemma", "GemmaRMSNorm", {}, lambda x, weight: ca.rms_norm(x, weight, eps=EPS, weight_offset=1)),
    "mamba2": (
        "mamba2",
        "MambaRMSNormGated",
        {},
        lambda x, gate, weight: ca.gated_rms_norm(x, gate, weight, eps=EPS, gate_before_norm=True),
    ),
    "zamba2": ("zamba2", "Zamba2RMSNormGated", {"group_size": WIDTH // GROUPS}, by_groups(True)),
    "falcon_h1": (
        "falcon_h1",
        "FalconH1RMSNormGated",
        {"n_groups": GROUPS, "norm_before_gate": True},
        by_groups(False),
    ),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", NORMS)
def test_matches_with_gradients(name, device, monkeypatch):
    model, class_name, options, ours = NORMS[name]
    for package in ("fla", "causal_conv1d", "mamba_ssm"):  # on import a model would bind their kernels
        monkeypatch.setitem(sys.modules, package, None)
    module = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    if not hasattr(module, class_name) and model == "mamba2":  # later releases renamed it, and gave it groups
        class_name, options = "Mamba2RMSNormGated", {"group_size": WIDTH}
    theirs = getattr(module, class_name)(WIDTH, eps=EPS, **options).to(device)
    torch.manual_seed(0)
    torch.nn.init.normal_(theirs.weight)
    names = ("x", "gate") if class_name.endswith("Gated") else ("x",)
    inputs = {name: torch.randn(2, 7, WIDTH, device=device, requires_grad=True) for name in names}
    leaves, dy = inputs | {"weight": theirs.weight}, torch.randn(2, 7, WIDTH, device=device)

    def results(y):
        return {"y": y} | dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), dy), strict=True))

    assert_same_results(results(ours(**leaves)), results(theirs(*inputs.values())), 1e-5)
