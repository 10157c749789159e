"""Expert parallelism on PyTorch's own collectives: each process has its own tokens, and a share of the experts.

This starts two processes on the CPU, which talk through gloo on the loopback interface.
"""

import os
import socket
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import cupy_act as ca
from cupy_act.nn import MoE

RANKS, EXPERTS, TOP_K, HIDDEN, INTERMEDIATE, TOKENS = 2, 8, 2, 32, 48, 256
STEPS, LEARNING_RATE = 30, 16.0


class AllToAll(torch.autograd.Function):
    """Sends the next `sent[r]` rows to rank r, and gets `received[r]` from it. Gradients go the other way."""

    @staticmethod
    def forward(ctx, rows, sent, received, group):
        ctx.way_back = received, sent, group
        result = rows.new_empty((sum(received), *rows.shape[1:]))
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return AllToAll.apply(gradient, *ctx.way_back), None, None, None


class ExpertParallel(torch.nn.Module):
    """A `MoE` whose experts are split evenly among the ranks of a mesh. Every id must name an expert."""

    def __init__(self, experts, mesh):
        super().__init__()
        self.experts, self.group = experts, mesh.get_group()
        for name, weight in experts.named_parameters():
            experts.register_parameter(name, torch.nn.Parameter(distribute_tensor(weight.detach(), mesh, [Shard(0)])))

    def forward(self, x, expert_ids, probs):
        routing = ca.route(expert_ids, self.experts.num_experts)  # rows sorted by expert are sorted by rank too
        outgoing = routing.group_sizes.view(self.group.size(), -1)  # [rank, its expert]
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, group=self.group)
        sent, received = outgoing.sum(1).tolist(), incoming.sum(1).tolist()  # on a GPU, this waits for it

        rows = AllToAll.apply(ca.permute(x, routing), sent, received, self.group)
        # Each row that arrives is a token with one choice, among this rank's experts.
        local_ids = torch.repeat_interleave(incoming.flatten(), output_size=len(rows)) % incoming.shape[1]
        rows = self.experts(rows, local_ids[:, None], None)
        return ca.combine(AllToAll.apply(rows, received, sent, self.group), routing, probs)


def problem():
    """The router, all the experts, all the tokens and their targets: the same in every process."""
    torch.manual_seed(0)
    tokens = torch.randn(TOKENS, HIDDEN)
    return torch.nn.Linear(HIDDEN, EXPERTS), MoE(EXPERTS, HIDDEN, INTERMEDIATE), tokens, tokens * tokens.sigmoid()


def train(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS)
    router, experts, tokens, targets = problem()
    experts = ExpertParallel(experts, init_device_mesh("cpu", (RANKS,)))
    x, target = tokens.chunk(RANKS)[rank], targets.chunk(RANKS)[rank]
    optimizer = torch.optim.SGD([{"params": router.parameters()}, {"params": experts.parameters()}], LEARNING_RATE)

    for step in range(STEPS):
        logits, expert_ids = router(x).topk(TOP_K)
        loss = (experts(x, expert_ids, logits.softmax(-1)) - target).square().sum() / targets.numel()
        optimizer.zero_grad()
        loss.backward()
        # An expert has seen all ranks' tokens, so only the router's gradients and the loss need a sum over the ranks.
        for part in (router.weight.grad, router.bias.grad, loss.detach()):
            dist.all_reduce(part)
        optimizer.step()
        if rank == 0:
            print(f"step {step:2}  loss {loss.item():.6f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, CUDA_VISIBLE_DEVICES="")  # a mesh would add NCCL if it saw a GPU
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(train, (Path(folder, "store").as_uri(),), RANKS, start_method="fork")
