"""Gated DeltaNet layers, GDN and GDN2, built from the fused ops around a recurrence that is passed in.

Run it to train both on a toy task and then decode token by token. Needs `torch`; `--fla` needs a GPU and `fla-core`.
"""

import argparse
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import cupy_act as ca


def plain_recurrence(q, k, v, g, b, w, memory=None):
    """Per head, S = (I - k (b * k)^T) diag(exp(g)) S + k (w * v)^T, and the output is S^T q / sqrt(K).

    q, k, g and b are [B, S, heads, K], and v and w [B, S, heads, V]; a gate with one value per head has a last axis
    of 1. `memory` is S before the first token, [B, heads, K, V]. Returns the outputs and the last S.
    """
    dtype, wide = v.dtype, torch.promote_types(v.dtype, torch.float32)
    q, k, v, g, b, w = (array.to(wide) for array in (q, k, v, g, b, w))
    if memory is None:
        memory = k.new_zeros(len(k), *k.shape[2:], v.shape[-1])
    steps = (array.unbind(1) for array in (q / math.sqrt(q.shape[-1]), k, g.exp(), b * k, w * v))
    outputs = []
    for query, key, decay, erase, write in zip(*steps, strict=True):
        memory = decay[..., None] * memory
        change = write - (erase[..., None] * memory).sum(-2)
        memory = memory + key[..., None] * change[..., None, :]
        outputs.append((query[..., None] * memory).sum(-2))
    return torch.stack(outputs, 1).to(dtype), memory


def fla_recurrence(q, k, v, g, b, w, memory=None):
    """The same by fla's kernels, on a GPU. On Hopper, fla 0.6.2 refuses GDN's backward with Triton 3.4 to 3.7.0."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.gdn2 import chunk_gdn2

    if b is w and g.shape[-1] == b.shape[-1] == 1:
        return chunk_gated_delta_rule(q, k, v, g[..., 0], b[..., 0], initial_state=memory, output_final_state=True)
    gates = g.expand_as(k), b.expand_as(k), w.expand_as(v)
    return chunk_gdn2(q, k, v, *gates, initial_state=memory, output_final_state=True)


class State(NamedTuple):
    """What a layer needs in order to go on with its sequences."""

    history: torch.Tensor | None = None  # The convolution's last inputs.
    memory: torch.Tensor | None = None  # The recurrence's S.


class DeltaNetLayer(nn.Module):
    """What the variants share. Each says how wide its gates are, and how it gets b and w from their projections."""

    def __init__(
        self, hidden_size, key_heads, value_heads, key_width, value_width, taps=4, eps=1e-6, recurrence=plain_recurrence
    ):
        super().__init__()
        if value_heads % key_heads:
            raise ValueError(f"value_heads must be a multiple of key_heads, got {value_heads} and {key_heads}")
        self.key_heads, self.value_heads = key_heads, value_heads
        self.key_width, self.value_width = key_width, value_width
        self.eps, self.recurrence = eps, recurrence

        keys, values = key_heads * key_width, value_heads * value_width
        gates = [value_heads * width for width in self.gate_widths()]
        self.qk_and_v_columns = (2 * keys, values)
        self.columns = (2 * keys + values, values, *gates)  # q, k and v; the output's gate; g; the other gates.
        self.in_proj = nn.Linear(hidden_size, sum(self.columns), bias=False)
        self.conv_weight = nn.Parameter(torch.empty(2 * keys + values, taps))
        self.a_log = nn.Parameter(torch.empty(value_heads))
        self.dt_bias = nn.Parameter(torch.empty(gates[0]))
        self.norm_weight = nn.Parameter(torch.empty(value_width))
        self.out_proj = nn.Linear(values, hidden_size, bias=False)
        self.reset_parameters()

    def gate_widths(self):
        """Columns per head of g's projection, then of each that `erase_and_write` takes."""
        raise NotImplementedError

    def erase_and_write(self, *projections):
        """b and w."""
        raise NotImplementedError

    @torch.no_grad()
    def reset_parameters(self):
        self.in_proj.reset_parameters()
        self.out_proj.reset_parameters()
        bound = self.conv_weight.shape[1] ** -0.5
        self.conv_weight.uniform_(-bound, bound)
        self.norm_weight.fill_(1)
        # The decay per token, exp(a_log) * softplus(dt_bias), spans 0.001 to 1.6: memories last 1 to 1,000 tokens.
        self.a_log.uniform_(1, 16).log_()
        steps = torch.empty_like(self.dt_bias).uniform_(math.log(1e-3), math.log(1e-1)).exp()
        self.dt_bias.copy_(steps.expm1().log())  # The inverse of softplus.

    def forward(self, x, state=None):
        """x is [B, S, hidden_size]. Returns y of that shape, and the state to pass with the next tokens."""
        history, memory = state or State()
        # The ops read these strided slices without a copy.
        qkv, z, decay, *gates = self.in_proj(x).split(self.columns, -1)
        qkv, history = ca.causal_conv1d(qkv, self.conv_weight, history=history, return_history=True)
        qk, v = qkv.split(self.qk_and_v_columns, -1)
        qk = ca.l2_norm(qk.unflatten(-1, (-1, self.key_width)))
        if self.value_heads > self.key_heads:
            qk = qk.repeat_interleave(self.value_heads // self.key_heads, 2)
        q, k = qk.chunk(2, 2)
        g = ca.decay_gate(decay, self.a_log, self.dt_bias)

        v, z, g, *gates = (array.unflatten(-1, (self.value_heads, -1)) for array in (v, z, g, *gates))
        y, memory = self.recurrence(q, k, v, g, *self.erase_and_write(*gates), memory)
        y = ca.gated_rms_norm(y, z, self.norm_weight, eps=self.eps)
        return self.out_proj(y.flatten(2)), State(history, memory)


class GDN(DeltaNetLayer):
    """One decay per head, and one gate that both erases and writes: Qwen3-Next's layer."""

    def gate_widths(self):
        return 1, 1

    def erase_and_write(self, beta):
        beta = beta.sigmoid()
        return beta, beta


class GDN2(DeltaNetLayer):
    """A decay and an erase gate per key channel, and a write gate per value channel."""

    def gate_widths(self):
        return self.key_width, self.key_width, self.value_width

    def erase_and_write(self, b, w):
        return b.sigmoid(), w.sigmoid()


def train(layer, x, steps):
    """Teaches the layer to repeat the token before. Returns the losses."""
    optimizer = torch.optim.Adam(layer.parameters(), lr=1e-2)
    losses = []
    for _ in range(steps):
        loss = F.mse_loss(layer(x)[0][:, 1:], x[:, :-1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@torch.no_grad()
def decode(layer, x):
    state, outputs = None, []
    for token in x.split(1, 1):
        y, state = layer(token, state)
        outputs.append(y)
    return torch.cat(outputs, 1)


def main(recurrence=plain_recurrence, steps=30):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    x = torch.randn(4, 12, 16).to(device)
    for variant in (GDN, GDN2):
        layer = variant(16, key_heads=1, value_heads=2, key_width=32, value_width=32, recurrence=recurrence).to(device)
        losses = train(layer, x, steps)
        gap = (decode(layer, x) - layer(x)[0]).abs().max().item()
        print(f"{variant.__name__}: loss {losses[0]:.3f} -> {losses[-1]:.3f}; decoding differs by {gap:.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fla", action="store_true", help="use fla's recurrence")
    main(fla_recurrence if parser.parse_args().fla else plain_recurrence)
