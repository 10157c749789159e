"""SwiGLU layers in plain PyTorch, on a dict of weights under their names in a `state_dict`."""

import torch
import torch.nn.functional as F


def dense(weights, x):
    def project(rows, name):
        return F.linear(rows, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    return project(F.silu(project(x, "gate_proj")) * project(x, "up_proj"), "down_proj")


def experts(weights, x, ids, probs):
    """Every expert on every token, weighted by the probs of the choices that name it."""

    def project(rows, name, expert):
        bias = weights.get(f"{name}_bias")
        return F.linear(rows, weights[name][expert], None if bias is None else bias[expert])

    y = 0
    for expert in range(len(weights["down_proj"])):
        first = [project(x, name, expert) for name in ("gate_up_proj", "gate_proj", "up_proj") if name in weights]
        gate, up = torch.cat(first, -1).chunk(2, -1)
        alpha = weights["activation.alpha"][expert] if "activation.alpha" in weights else 1
        share = (probs * (ids == expert)).sum(-1, keepdim=True)
        y = y + share * project(gate * torch.sigmoid(alpha * gate) * up, "down_proj", expert)
    return y
