"""Two ranks on gloo, each of which compares a patched and sharded model with a plain, unsharded one."""

import datetime
import os
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import cupy_act as ca
from tests.patch.support import differences, fused_calls, trained
from tests.patch.tiny import TOLERANCE, shared_model, tokens
from tests.support.processes import run_ranks

RANKS = 2
KINDS = ("llama", "gpt_oss", "qwen3_moe", "qwen3_next")


def whole(tensors):
    return {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in tensors.items()}


def assert_like(model, plain, step):
    with fused_calls(model) as calls:
        got = whole(step(model))
    assert not (found := differences(got, step(plain), TOLERANCE)), found
    assert calls and all(map(all, calls.values())), calls
    return set(calls)


def check_fsdp(kind, is_patched_first, folder):
    model, mesh = shared_model(kind, layers=2), init_device_mesh("cpu", (RANKS,))
    if is_patched_first:
        ca.patch(model)
    for module in (model.model.layers[0].mlp, *model.model.layers, model.model.norm, model):
        fully_shard(module, mesh=mesh)
    if not is_patched_first:
        ca.patch(model)
    fused = assert_like(model, plain := shared_model(kind, layers=2), trained)
    assert fused == set(ca.patch(plain).fused)


@torch.no_grad()
def evaluated(model):
    return {"logits": model.eval()(tokens(), use_cache=False).logits}


def check_hugging_faces_sharding(kind, part, options, folder):
    """Beside the stock model, sharded alike."""
    load = partial(AutoModelForCausalLM.from_pretrained, f"{folder}/{kind}", use_kernels=False)
    model, stock = (load(distributed_config=DistributedConfig(tp_size=RANKS, **options)) for _ in range(2))
    name = f"model.layers.0.{part}"
    assert all(isinstance(weight, DTensor) for weight in model.get_submodule(name).parameters())
    ca.patch(model)
    assert name in assert_like(model, shared_model(kind, layers=2), evaluated)
    assert name in assert_like(model, stock, lambda model: whole(trained(model)))


CHECKS = [
    partial(check_fsdp, "llama", True),
    partial(check_fsdp, "llama", False),
    partial(check_fsdp, "gpt_oss", True),
    partial(check_fsdp, "qwen3_next", False),
    partial(check_hugging_faces_sharding, "llama", "mlp", {}),
    partial(check_hugging_faces_sharding, "qwen3_moe", "mlp.experts", {"enable_expert_parallel": True}),
    partial(check_hugging_faces_sharding, "gpt_oss", "mlp.experts", {"enable_expert_parallel": True}),
]


def work(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    store = dist.FileStore(f"{folder}/store", RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=datetime.timedelta(seconds=60))
    for check in CHECKS:
        check(folder)
        print("passed", flush=True)
    dist.barrier()
    dist.destroy_process_group()


def main(folder):
    for kind in KINDS:  # before the fork, so that the ranks share the slow imports
        shared_model(kind, layers=2).save_pretrained(f"{folder}/{kind}")
    run_ranks(work, RANKS, folder)
