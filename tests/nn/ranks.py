"""The processes of the parallel layers' test: two ranks on gloo, each compared with an unsharded plain layer."""

import copy
import datetime
import traceback
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

from cupy_act import FP8
from cupy_act.nn import MLP, Activation, GroupedMLP, MoE, mlp
from examples.expert_parallel import ExpertParallel
from tests.nn import plain
from tests.support.processes import run_ranks

RANKS, EXPERTS, TOP, HIDDEN, INTERMEDIATE, TOKENS = 2, 6, 2, 8, 12, 10
close = torch.testing.assert_close


def leaves(named):
    return {name: tensor.detach().clone().requires_grad_() for name, tensor in named}


def batch(choices=range(EXPERTS), tokens=(TOKENS,)):
    """x, ids, probs and the target, of all ranks together."""
    x, target = torch.randn(2, *tokens, HIDDEN)
    return x, torch.tensor(choices)[torch.randint(len(choices), (*tokens, TOP))], torch.rand(*tokens, TOP), target


def sharded(layer, mesh):
    for name, weight in layer.named_parameters():
        owner, _, own_name = name.rpartition(".")
        shards = torch.nn.Parameter(distribute_tensor(weight.detach(), mesh, [Shard(0)]))
        layer.get_submodule(owner).register_parameter(own_name, shards)
    return layer


def summed(part):
    total = part.detach().clone()
    dist.all_reduce(total)
    return total


def assert_gradients(layer, weights):
    for name, weight in layer.named_parameters():
        assert weight.grad.placements == (Shard(0),), name
    got = {name: weight.grad.full_tensor() for name, weight in layer.named_parameters()}
    close(got, {name: weight.grad for name, weight in weights.items()})


def check_exchange(mesh, *, choices=range(EXPERTS), first_rank_has=TOKENS // 2, **options):
    """The example's layer, which sends each token to its experts' rank."""
    layer, (x, ids, probs, target) = MoE(EXPERTS, HIDDEN, INTERMEDIATE, **options), batch(choices)
    weights, whole = leaves(layer.named_parameters()), leaves([("x", x), ("probs", probs)])
    expected = (plain.experts(weights, whole["x"], ids, whole["probs"]) - target).square().sum()
    expected.backward()

    mine = (slice(first_rank_has), slice(first_rank_has, None))[dist.get_rank()]
    own = leaves([("x", x[mine]), ("probs", probs[mine])])
    loss = (ExpertParallel(layer, mesh)(own["x"], ids[mine], own["probs"]) - target[mine]).square().sum()
    loss.backward()
    assert len(layer.down_proj.to_local()) == EXPERTS // RANKS
    assert_gradients(layer, weights)
    close(summed(loss), expected)
    close({name: leaf.grad for name, leaf in own.items()}, {name: leaf.grad[mine] for name, leaf in whole.items()})


def check_dropping(mesh, *, experts=EXPERTS, is_compiled=False, learns=False):
    """Each rank has all the tokens, and drops the choices of the other's experts."""
    activation = Activation("swiglu", alpha=torch.nn.Parameter(torch.rand(experts, 1))) if learns else "swiglu"
    layer = MoE(experts, HIDDEN, INTERMEDIATE, bias=True, activation=activation)
    x, ids, probs, dy = batch(range(experts))
    weights = leaves(layer.named_parameters())
    expected = plain.experts(weights, x, ids, probs)
    expected.backward(dy)

    sharded(layer, mesh)
    call = torch.compile(layer, fullgraph=True, backend="aot_eager") if is_compiled else layer
    y = call(x, ids - dist.get_rank() * -(-experts // RANKS), probs)
    y.backward(dy)
    assert_gradients(layer, weights)
    close(summed(y), expected)


def check_sorted_rows(mesh):
    layer, (x, _, probs, dy) = GroupedMLP(EXPERTS, HIDDEN, INTERMEDIATE, bias=True, recompute=True), batch()
    weights, sizes = leaves(layer.named_parameters()), torch.tensor([3, 0, 2, 1, 4, 0])
    expected = plain.experts(weights, x, torch.repeat_interleave(sizes)[:, None], probs[:, :1])
    expected.backward(dy)

    x, sizes, probs, dy, expected = (t.chunk(RANKS)[dist.get_rank()] for t in (x, sizes, probs[:, 0], dy, expected))
    y = sharded(layer, mesh)(x, sizes, probs)
    y.backward(dy)
    assert_gradients(layer, weights)
    close(y, expected)


def check_other_placements(mesh):
    layer, (x, ids, probs, _) = sharded(MoE(EXPERTS, HIDDEN, INTERMEDIATE), mesh), batch()
    for placement in (Replicate(), Shard(1)):
        layer.down_proj = torch.nn.Parameter(layer.down_proj.detach().redistribute(mesh, [placement]))
        with pytest.raises(ValueError, match="MoE: down_proj must be split by expert"):
            layer(x, ids, probs)


class Residual(torch.nn.Module):
    """FSDP2 never frees its root's weights after forward, so the layer must be a child."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, *rest):
        y = self.layer(x, *rest)
        # In place, which would lose FSDP2's hook on a view. `Linear` itself returns one if it has a bias.
        return y + x if isinstance(self.layer, MLP) else y.add_(x)


def check_fsdp(mesh, kind, *, children=False, **options):
    """Three steps of SGD. Five experts do not split evenly."""
    is_dense = kind is MLP
    layer = kind(*[5] * (not is_dense), HIDDEN, INTERMEDIATE, **options)
    weights, model = leaves(layer.named_parameters()), Residual(layer)
    for module in (*(layer.children() if children else ()), layer, model):
        fully_shard(module, mesh=mesh)
    optimizers = [torch.optim.SGD(each, lr=0.5) for each in (model.parameters(), weights.values())]

    for _ in range(3):
        whole = batch(range(-1, 5), (RANKS, TOKENS))
        x, ids, probs, target = whole
        y = plain.dense(weights, x) if is_dense else plain.experts(weights, x, ids, probs)
        expected = (x + y - target).square().mean()
        expected.backward()

        x, ids, probs, target = (tensor.chunk(RANKS)[dist.get_rank()].clone() for tensor in whole)
        loss = (model(x.requires_grad_(), *(() if is_dense else (ids, probs))) - target).square().mean()
        loss.backward()
        assert_gradients(layer, weights)
        close(summed(loss) / RANKS, expected)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    close({name: weight.full_tensor() for name, weight in layer.named_parameters()}, weights)


def check_fsdp_in_fp8(mesh):
    """Backward quantises weights that FSDP2 has freed and gathered again. Scales depend on a rank's own tokens."""
    model = Residual(MLP(16, 128, bias=True, fp8=FP8(block=128)))
    alone, x = copy.deepcopy(model), torch.randn(RANKS, TOKENS, 16)
    for part in x:
        (alone(part).square().mean() / RANKS).backward()
    for module in (model.layer, model):
        fully_shard(module, mesh=mesh)
    model(x[dist.get_rank()]).square().mean().backward()
    assert_gradients(model.layer, dict(alone.layer.named_parameters()))


def check_dtensors_in_fp8(mesh):
    layer = MLP(16, 16)
    plain_tensors = {"x": torch.randn(4, 16), **{name: child.weight.detach() for name, child in layer.named_children()}}
    for name, tensor in plain_tensors.items():
        with pytest.raises(TypeError, match=f"^mlp: with fp8, {name} must not be a DTensor"):
            mlp(**plain_tensors | {name: distribute_tensor(tensor, mesh, [Replicate()])}, fp8=FP8(block="row"))


CHECKS = {
    "exchange": check_exchange,
    "exchange, with biases and recompute": partial(check_exchange, bias=True, packed=False, recompute=True),
    "exchange, where a rank's experts get nothing": partial(check_exchange, choices=(0, 2), bias=True),
    "exchange, where a rank has no tokens": partial(check_exchange, first_rank_has=0, recompute=True),
    "dropping": check_dropping,
    "dropping, with uneven shards and an activation that learns": partial(check_dropping, experts=5, learns=True),
    "dropping, compiled": partial(check_dropping, is_compiled=True),
    "sorted rows": check_sorted_rows,
    "other placements": check_other_placements,
    **{
        f"FSDP2, {kind.__name__}, {options}": partial(check_fsdp, kind=kind, **options)
        for kind in (MoE, MLP)
        for options in ({}, {"bias": True}, {"recompute": True}, {"bias": True, "recompute": True})
    },
    "FSDP2 on each projection": partial(check_fsdp, kind=MLP, recompute=True, children=True),
    "FSDP2 in FP8": check_fsdp_in_fp8,
    "DTensors in FP8": check_dtensors_in_fp8,
}


def work(rank, folder):
    torch.set_num_threads(1)
    store = dist.FileStore(f"{folder}/store", RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=datetime.timedelta(seconds=60))
    mesh = init_device_mesh("cpu", (RANKS,))
    with Path(f"{folder}/{rank}.log").open("w", buffering=1) as log:
        for name, check in CHECKS.items():
            torch.manual_seed(0)
            try:
                check(mesh)
            except (Exception, pytest.fail.Exception):
                print(f"FAILED {name}\n{traceback.format_exc()}", file=log)
            else:
                print(f"passed {name}", file=log)
    dist.barrier()
    dist.destroy_process_group()


def main(folder):
    # Forked, so that the ranks share the slow imports. This process has started no thread yet.
    import torch._dynamo.backends.debugging  # noqa: F401

    run_ranks(work, RANKS, folder)
