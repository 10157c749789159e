"""Contenders in JAX, on the memory of the same PyTorch inputs."""

import os
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch

from .activation import Arrays, Call
from .autograd import check_step
from .bench import Bench
from .harness import OURS, Contender, Trial
from .peers import load


def load_jax() -> ModuleType:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card.
    return load("jax")


def plain_gated(op: str, x: Any, bias: Any = None, row_scale: Any = None) -> Any:
    """For XLA to fuse: "swiglu" or "geglu"."""
    jax, wide = load_jax(), x.astype("float32")
    a, u = jax.numpy.split(wide if bias is None else wide + bias.astype("float32"), 2, -1)
    y = (jax.nn.silu(a) if op == "swiglu" else jax.nn.gelu(a, approximate=False)) * u
    return (y if row_scale is None else y * row_scale[:, None]).astype(x.dtype)


def _to_jax(bench: Bench, arrays: Arrays) -> Arrays:
    if arrays["x"].is_cuda:
        bench.synchronize()
    return {name: load_jax().numpy.from_dlpack(array) for name, array in arrays.items()}


def _to_torch(arrays: Arrays) -> Arrays:
    return {name: torch.from_dlpack(array) for name, array in arrays.items()}


def jitted(name: str, bench: Bench, call: Call, forward: Callable[..., Any], *, with_y: bool = True) -> Contender:
    """y; and for a backward `call` its gradients, with or without y."""

    def function(arrays: Arrays) -> Arrays:
        inputs = {key: array for key, array in arrays.items() if key != "dy"}
        if not call.backward:
            return {"y": forward(**inputs)}
        y, pull_back = load_jax().vjp(lambda inputs: forward(**inputs), inputs)
        return pull_back(arrays["dy"])[0] | ({"y": y} if with_y else {})

    def prepare() -> Trial:
        jax, tensors = load_jax(), call.arrays(bench)
        compiled, arrays = jax.jit(function), _to_jax(bench, tensors)
        check = partial(check_step, call) if with_y else call.check
        return Trial(
            lambda: jax.block_until_ready(compiled(arrays)),
            lambda results: check(tensors, _to_torch(results), peer=name != OURS),
        )

    return Contender(name, prepare, preload=load_jax)


def residuals(bench: Bench, call: Call, forward: Callable[..., Any]) -> Contender:
    """Runs to y and the megabytes that `jax.vjp` keeps beside the inputs."""

    def prepare() -> Trial:
        jax, tensors = load_jax(), call.arrays(bench)
        arrays = _to_jax(bench, tensors)

        def run() -> Arrays:
            y, pull_back = jax.vjp(lambda arrays: forward(**arrays), arrays)
            kept = {leaf.unsafe_buffer_pointer(): leaf.nbytes for leaf in jax.tree.leaves(pull_back)}
            for array in arrays.values():
                kept.pop(array.unsafe_buffer_pointer(), None)
            return {"y": y.block_until_ready(), "megabytes": sum(kept.values()) / 1e6}

        return Trial(run, lambda results: call.check(tensors, _to_torch({"y": results["y"]})))

    return Contender(OURS, prepare, preload=load_jax)
