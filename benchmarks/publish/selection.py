"""The cases that the manual shows: for each marked table, a row's title and its case."""

MODELS = {"Llama-8B": "llama", "Qwen3-30B-A3B": "qwen3_moe", "gpt-oss": "gpt_oss", "Mamba-2": "mamba2"}


def _each_model(cases: dict[str, str]) -> dict[str, str]:
    return {
        f"{model}: {title}": f"models/{key}/{case}" for title, case in cases.items() for model, key in MODELS.items()
    }


TABLES = {
    # README.md
    "gains": {
        "Llama-8B: eager training step after `ca.patch`": "models/llama/step",
        "Qwen3-30B-A3B: eager training step after `ca.patch`": "models/qwen3_moe/step",
        "gpt-oss: eager training step after `ca.patch`": "models/gpt_oss/step",
        "Qwen3-30B-A3B's expert layer, with routing": "layers/qwen3_moe/time",
        "gpt-oss's expert layer, with routing": "layers/gpt_oss/time",
        "Llama-8B's MLP in FP8 with blocks, beside bfloat16": "fp8_layers/block128/bfloat16/time",
        "Llama-8B's MLP in FP8 scaled per row, beside FP8 scaled per matrix": "fp8_layers/row/tensorwise/time",
    },
    "main_job": {
        "Forward": "swiglu/32768x2048/fwd",
        "Backward": "swiglu/32768x2048/bwd",
        "Backward with a bias": "swiglu/32768x2048/bwd/bias",
        "Forward to FP8": "fp8/32768x2048/block128",
    },
    # docs/performance.md
    "eager_models": _each_model(
        {"training step": "step", "its peak memory": "step/memory", "one token": "token/batch1"}
    ),
    "compiled_models": _each_model({"training step": "step/compiled", "one token": "token/compiled"}),
    "whole_layers": {
        "Qwen3-30B-A3B's experts": "layers/qwen3_moe/time",
        "Their peak memory": "layers/qwen3_moe/peak_memory",
        "Decoding one token with them": "layers/qwen3_moe/1tokens/eager",
        "gpt-oss's experts": "layers/gpt_oss/time",
        "Llama-8B's MLP with `recompute=True`": "layers/llama/time",
        "Its peak memory": "layers/llama/peak_memory",
    },
    "fp8_layer": {
        "Blocks of 128, beside bfloat16": "fp8_layers/block128/bfloat16/time",
        "Memory kept for backward, beside bfloat16": "fp8_layers/block128/bfloat16/kept_memory",
        "Peak memory, beside bfloat16": "fp8_layers/block128/bfloat16/peak_memory",
        "A scale per row, beside torchao's per row": "fp8_layers/row/rowwise/time",
        "A scale per row, beside torchao's per matrix": "fp8_layers/row/tensorwise/time",
        "Memory kept for backward, beside torchao": "fp8_layers/row/rowwise/kept_memory",
    },
    "kernels": {
        "SwiGLU, forward": "swiglu/32768x2048/fwd",
        "SwiGLU, backward": "swiglu/32768x2048/bwd",
        "SwiGLU with a bias, backward": "swiglu/32768x2048/bwd/bias",
        "The same in JAX": "bridges/jax.grad/32768x2048/bwd/bias",
        "SwiGLU with a bias for each of 32 experts, backward": "experts/grouped/32/skewed/bwd",
        "SwiGLU of 32 experts' buffers that are a quarter full, forward": "experts/slabs/keep/fwd",
        "SwiGLU to FP8, forward": "fp8/32768x2048/block128",
        "SwiGLU to FP8 and its transpose, backward": "fp8_training/32768x2048/swiglu/bwd/block128/both",
        "SwiGLU to MXFP4, forward": "fp8_training/32768x2048/swiglu/fwd/mxfp4",
        "Snake with parameters that learn, backward": "parameters/snake/per_column/bwd",
        "SiLU from `ca.define`, backward": "defined/silu/32768x2048/bwd/noscale",
        "`permute`, top 8": "routing/permute/top8/2048/fwd",
        "`combine`, top 8": "routing/combine/top8/2048/fwd",
        "`combine`, top 4": "routing/combine/top4/2880/fwd",
        "`rms_norm`, forward": "norms/rms_norm/32768x4096/fwd",
        "`rms_norm`, backward": "norms/rms_norm/32768x4096/bwd",
        "`causal_conv1d`, forward": "deltanet/causal_conv1d/fwd",
        "`causal_conv1d`, backward": "deltanet/causal_conv1d/bwd",
    },
    "small_calls": {
        "Host time of a small SwiGLU": "host/forward",
        "Host time of eight products and SwiGLUs, compiled": "host/eight_products/compiled",
        "The same in JAX": "host/eight_products/jax.jit",
        "GPU time of SwiGLU on 16 rows, repeated": "swiglu/16x14336/fwd",
        "The same with a small `torch.add` before each": "swiglu/16x14336/fwd/behind_add",
        "A first call, which compiles its kernel": "startup/empty_cache/forward",
        "A process's first call, with the kernel on disk": "startup/disk_cache/forward",
    },
    "cpu": {
        "PyTorch, float32, one thread": "cpu_torch/swiglu/float32",
        "PyTorch, bfloat16, one thread": "cpu_torch/swiglu/bfloat16",
        "PyTorch, bfloat16, all threads": "cpu_torch/swiglu/bfloat16/all_threads",
        "JAX, bfloat16, with a bias": "cpu_jax/swiglu/1024x2048/fwd+bwd/noscale/bias",
        "NumPy, float32, forward only, 4096 x 2048": "numpy/time/4096x2048/fwd/float32",
    },
}

CHART = {
    "Llama-8B, four layers, eager training step": "models/llama/step",
    "Qwen3-30B-A3B, four layers, eager training step": "models/qwen3_moe/step",
    "Qwen3-30B-A3B's expert layer": "layers/qwen3_moe/time",
    "Llama-8B's MLP: ours in FP8, the others in bfloat16": "fp8_layers/block128/bfloat16/time",
    "SwiGLU kernel, forward": "swiglu/32768x2048/fwd",
    "SwiGLU kernel, forward to FP8": "fp8/32768x2048/block128",
}
