"""Train a small mixture of experts twice from the same weights: with MoE, and in plain PyTorch."""

import torch
import torch.nn.functional as F

from cupy_act.nn import MoE

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE, TOKENS = 8, 2, 32, 48, 256


def plain_moe(layer, x, expert_ids, probs):
    """What MoE computes, one expert at a time."""
    y = torch.zeros_like(x)
    for expert in range(EXPERTS):
        token, choice = torch.where(expert_ids == expert)
        gate, up = F.linear(x[token], layer.gate_up_proj[expert], layer.gate_up_proj_bias[expert]).chunk(2, -1)
        rows = F.linear(F.silu(gate) * up, layer.down_proj[expert], layer.down_proj_bias[expert])
        y = y.index_add(0, token, rows * probs[token, choice, None])
    return y


def train(steps, *, plain):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    x = torch.randn(TOKENS, HIDDEN).to(device)
    router = torch.nn.Linear(HIDDEN, EXPERTS).to(device)
    layer = MoE(EXPERTS, HIDDEN, INTERMEDIATE, bias=True).to(device)
    optimizer = torch.optim.Adam([*router.parameters(), *layer.parameters()], lr=3e-3)

    losses = []
    for _ in range(steps):
        logits, expert_ids = router(x).topk(TOP_K)
        probs = logits.softmax(-1)
        y = plain_moe(layer, x, expert_ids, probs) if plain else layer(x, expert_ids, probs)
        loss = F.mse_loss(y, x.roll(1, -1) * x.sigmoid())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main(steps=40):
    losses = train(steps, plain=False), train(steps, plain=True)
    print("step  cupy_act     plain")
    for step in (*range(0, steps - 1, 10), steps - 1):
        print(f"{step:4}  {losses[0][step]:8.6f}  {losses[1][step]:8.6f}")
    return losses


if __name__ == "__main__":
    main()
