"""A tiny model of any type that Hugging Face has, with its constants and vectors off their defaults."""

import contextlib
import copy
import functools
import re
import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

VOCABULARY, LAYERS, MOST_PARAMETERS = 96, 4, 8_000_000
TOLERANCE = 2e-4  # of a tensor's largest value, in float32

# A pattern for the names of a config's fields, and the value that they get. The first match counts.
SIZES = {
    r"(\w+_)?vocab_size\w*": VOCABULARY,
    r"hidden_size|adapter_in_dim|d_model|n_embd|embed_dim|emb_dim|embedding_(size|dim)|word_embed_proj_dim": 32,
    r"dim|lru_width|(in|out)put_embedding_size|attention_head_dim": 32,
    r"attention_hidden_size": 64,
    r"indexer_budget": 8,
    r"indexer_compress_ratio": 2,
    r"\w*(intermediate|ffn|ff)_(hidden_)?(size|dim)\w*|d_ff|dff|n_inner|d_inner": 48,
    r"n_\w+_layers": 1,
    r"mamba_(n|num)_heads": 4,
    r"indexer_kv_heads|index_num_heads": 1,
    r"\w*heads|n_head|num_query_groups": 2,
    r"qk_(rope|nope)_head_dim|rotary_dim|\w*d_state|\w*state_size|\w*chunk_size|sliding_window(_size)?": 8,
    r"\w*head_(dim|size)|\w*d_head|kv_channels|\w*_rank|hidden_size_per_layer_input|moe_latent_size": 16,
    r"\w*experts_per_tok(en)?|moe_(top_?)?k|top_k_experts|\w*n_groups|index_topk": 2,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"n_shared_experts": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"mamba_d_ssm": 64,
    r"max_position_embeddings|n_positions": 64,
}
DEPTH = r"num_(hidden_|decoder_|encoder_)?layers|n_layers?|(de|en)coder_layers"
CONSTANTS = {
    r"\w*(norm_eps|norm_epsilon)": 0.03,
    r"\w*swiglu_limit": 1.0,
    r"swiglu_alpha": 1.3,
    r"mlp_multipliers": [0.5, 0.75],
    r"is_decoder": True,
    r"mamba_d_head": 16,
    r"default_language": "en_XX",
    r"axial_pos_embds": False,
}
# Fields that the patterns above get wrong or miss. Without a layer of attention, a hybrid model cannot generate.
SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    **{kind: {"layer_types": ["conv", "full_attention"] * 2} for kind in ("lfm2", "lfm2_moe")},
    "cpmant": {"dim_head": 16, "dim_ff": 48},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
    },
}
# Tried in turn, since no one set of sizes suits every model. None keeps a field's default.
VARIANTS = [
    {},
    {"head_dim": 8, "num_heads": 8},
    {"num_experts_per_tok": 1},
    {"num_local_experts": 8, "num_experts": 8, "n_group": 2},
    {"head_dim": 32, "v_head_dim": 32, "swa_head_dim": 32, "num_attention_heads": 4, "num_shared_experts": 1},
    {"max_position_embeddings": None, "n_positions": None, "sliding_window": None},
    {"num_hidden_layers": None, "num_layers": None},
    {"head_dim": None, "rotary_dim": None, "qk_rope_head_dim": None},
    {"num_attention_heads": 4, "n_head": 4, "num_heads": 4, "num_key_value_heads": 4, "head_dim": 8},
]


def _value_for(name, table):
    return next((value for pattern, value in table.items() if re.fullmatch(pattern, name)), None)


def _is_a_size(name, value):
    """Some configs have no default for a size that their model needs."""
    return type(value) is int or (value is None and re.search("key_value_heads|experts|indexer_", name))


def _few_layers(kinds, depth):
    """With each kind of layer, in the order in which they come."""
    distinct = [kind for index, kind in enumerate(kinds) if kind not in kinds[:index]]
    return (distinct * depth)[:depth]


def _shrunk(config, variant, depth):
    fields, layers = {}, getattr(config, "num_hidden_layers", None)
    for name, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            fields[name] = {**_shrunk(value, variant, depth), "model_type": value.model_type}
        elif name in variant:
            fields |= {} if variant[name] is None else {name: variant[name]}
        elif (constant := _value_for(name, CONSTANTS)) is not None:
            fields[name] = constant
        elif (size := _value_for(name, {DEPTH: depth, **SIZES})) is not None and _is_a_size(name, value):
            fields[name] = size
        elif name.endswith(("token_id", "token_index")) and value is not None:
            fields[name] = 0 if name.startswith("pad") else VOCABULARY - 1
        elif isinstance(value, list) and len(value) == layers and "num_hidden_layers" not in variant:
            fields[name] = [size] * depth if size else _few_layers(value, depth)
    return fields


def _randomise(model):
    """Large enough for clamps to act, and with no weight of a norm at 0 or 1."""
    for weight in model.parameters():
        if weight.is_floating_point() and weight.dim() > 1:
            weight.normal_(std=0.15)
        elif weight.is_floating_point():
            weight.add_(0.2 * torch.randn_like(weight))


def tokens(device="cpu"):
    return torch.randint(1, VOCABULARY - 1, (2, 11), generator=torch.Generator().manual_seed(0)).to(device)


@contextlib.contextmanager
def without_optional_kernels():
    """A model's code binds them when it is imported, and some releases then call them on the CPU too."""
    before = {name: sys.modules.get(name) for name in ("fla", "causal_conv1d", "mamba_ssm")}
    sys.modules.update(dict.fromkeys(before))
    try:
        yield
    finally:
        for name, module in before.items():
            del sys.modules[name]
            sys.modules.update({name: module} if module else {})


@without_optional_kernels()
def tiny_model(kind, layers=LAYERS, **changes):
    """Raises the first variant's error if none can be built and run."""
    errors = []
    for variant in VARIANTS:
        try:
            sizes = _shrunk(AutoConfig.for_model(kind), variant, layers)
            config = AutoConfig.for_model(kind, **{**sizes, **SPECIAL.get(kind, {}), **changes})
            with torch.device("meta"):
                count = AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
            if count > MOST_PARAMETERS:
                raise ValueError(f"it still has {count} parameters")
            torch.manual_seed(0)
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
            with torch.no_grad():
                _randomise(model)
                if not copy.deepcopy(model)(tokens(), use_cache=False).logits.isfinite().all():
                    raise ValueError("its logits are not finite")
            return model
        except Exception as error:
            errors.append(error)
    raise errors[0]


_kept = functools.cache(tiny_model)


def shared_model(kind, **changes):
    """A copy of a tiny model that is built once. Its experts use grouped_mm, whatever the release's default."""
    model = copy.deepcopy(_kept(kind, **changes))
    if any(hasattr(module, "_apply_gate") for module in model.modules()):
        model.set_experts_implementation("grouped_mm")
    return model
