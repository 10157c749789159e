"""Train a small mixture of experts twice from the same weights: with GroupedMLP, and in plain PyTorch."""

import copy

import torch
import torch.nn.functional as F

from cupy_act.nn import GroupedMLP

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE, TOKENS = 8, 2, 32, 48, 256


class PlainExperts(torch.nn.Module):
    """What GroupedMLP computes, one expert at a time."""

    def __init__(self, grouped):
        super().__init__()
        for name, parameter in grouped.named_parameters():
            self.register_parameter(name, parameter)

    def forward(self, x, group_sizes, probs):
        outputs = []
        for expert, rows in enumerate(x.split(group_sizes.tolist())):
            gate, up = F.linear(rows, self.gate_up_proj[expert], self.gate_up_proj_bias[expert]).chunk(2, -1)
            outputs.append(F.linear(F.silu(gate) * up, self.down_proj[expert], self.down_proj_bias[expert]))
        return torch.cat(outputs) * probs[:, None]


class MixtureOfExperts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.router = torch.nn.Linear(HIDDEN, EXPERTS)
        self.experts = GroupedMLP(EXPERTS, HIDDEN, INTERMEDIATE, bias=True)

    def forward(self, tokens):
        logits, chosen = self.router(tokens).topk(TOP_K)
        chosen, probs = chosen.flatten(), logits.softmax(-1).flatten()
        order = chosen.argsort(stable=True)
        # Not bincount, which waits for the GPU.
        group_sizes = chosen.new_zeros(EXPERTS).scatter_add_(0, chosen, torch.ones_like(chosen))
        rows = self.experts(tokens[order // TOP_K], group_sizes, probs[order])
        return rows[order.argsort()].view(-1, TOP_K, HIDDEN).sum(1)


def train(model, tokens, targets, steps):
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    losses = []
    for _ in range(steps):
        loss = F.mse_loss(model(tokens), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main(steps=40):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    tokens = torch.randn(TOKENS, HIDDEN).to(device)
    targets = tokens.roll(1, -1) * tokens.sigmoid()
    fused = MixtureOfExperts().to(device)
    plain = copy.deepcopy(fused)
    plain.experts = PlainExperts(plain.experts)

    losses = train(fused, tokens, targets, steps), train(plain, tokens, targets, steps)
    print("step  GroupedMLP     plain")
    for step in (*range(0, steps - 1, 10), steps - 1):
        print(f"{step:4}  {losses[0][step]:10.6f}  {losses[1][step]:8.6f}")
    return losses


if __name__ == "__main__":
    main()
