"""Swaps fused activations into Hugging Face models, and checks that their logits and gradients stay the same.

The models are small and randomly initialised, so nothing is downloaded. Needs `torch` and `transformers` 5.
"""

import copy

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

import cupy_act as ca

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.5,  # large enough for gpt-oss's clamp to act
}
MODELS = {
    "llama": {},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
}


class FusedMLP(nn.Module):
    """A Llama-style MLP on the original's projections, so checkpoints keep their keys."""

    def __init__(self, mlp: nn.Module, op: ca.Op) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj, self.op = mlp.gate_proj, mlp.up_proj, mlp.down_proj, op

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down_proj(self.op(self.gate_proj(x), self.up_proj(x)))


def fuse_activations(model: nn.Module) -> None:
    """Changes a model of one of the kinds in MODELS, in place."""
    op = ca.get(model.config.hidden_act).gated()
    for layer in model.model.layers:
        experts = getattr(layer.mlp, "experts", None)
        if experts is None:
            layer.mlp = FusedMLP(layer.mlp, op)
        elif model.config.model_type == "gpt_oss":
            experts._apply_gate = ca.swiglu_oai.with_options(alpha=experts.alpha, limit=experts.limit, interleave=1)
        else:
            experts._apply_gate = op


def random_model(kind: str) -> nn.Module:
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES, **MODELS[kind])
    # The experts' "eager" loop does not call _apply_gate in every model; "grouped_mm" and "batched_mm" do.
    experts = {} if kind == "llama" else {"experts_implementation": "batched_mm"}
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager", **experts)


def logits_and_gradients(model: nn.Module, tokens: torch.Tensor) -> dict[str, torch.Tensor]:
    output = model(tokens, labels=tokens)
    output.loss.backward()
    return {"logits": output.logits.detach()} | {name: weight.grad for name, weight in model.named_parameters()}


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for kind in MODELS:
        original = random_model(kind).to(device)
        fused = copy.deepcopy(original)
        fuse_activations(fused)
        tokens = torch.randint(SIZES["vocab_size"], (2, 12), device=device)
        before, after = logits_and_gradients(original, tokens), logits_and_gradients(fused, tokens)
        worst = max(float((after[name] - value).abs().max() / value.abs().max()) for name, value in before.items())
        print(f"{kind}: logits and gradients differ by at most {worst:.1e} of their largest value")


if __name__ == "__main__":
    main()
