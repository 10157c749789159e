"""Train a small mixture of experts with no autograd, through `.backward`: in CuPy if there is a GPU, else in NumPy."""

import itertools

import numpy as np
from train_cupy import array_module

import cupy_act as ca

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE, TOKENS = 8, 2, 32, 48, 256
STEPS, LEARNING_RATE = 40, 2.0


def problem():
    """x, its target, and the weights `[in, out]` of the router and of the experts' two projections."""
    random = np.random.default_rng(0)
    x = random.standard_normal((TOKENS, HIDDEN), np.float32)
    shapes = (HIDDEN, EXPERTS), (EXPERTS, HIDDEN, 2 * INTERMEDIATE), (EXPERTS, INTERMEDIATE, HIDDEN)
    return x, np.roll(x, 1, -1), *(random.standard_normal(shape, np.float32) / shape[-2] ** 0.5 for shape in shapes)


def train():
    xp = array_module()
    x, target, router, gate_up, down = map(xp.asarray, problem())

    def product(rows, weights, groups):
        return xp.concatenate([rows[group] @ weight for group, weight in zip(groups, weights, strict=True)])

    losses = []
    for _ in range(STEPS):
        logits, token = x @ router, xp.arange(TOKENS)[:, None]
        expert_ids = logits.argsort(-1)[:, -TOP_K:]
        probs = ca.sigmoid(logits[token, expert_ids])

        routing = ca.route(expert_ids, EXPERTS)
        groups = [slice(*ends) for ends in itertools.pairwise([0, *routing.group_sizes.cumsum().tolist()])]
        rows = ca.permute(x, routing)
        first = product(rows, gate_up, groups)
        hidden = ca.swiglu(first)
        second = product(hidden, down, groups)
        error = ca.combine(second, routing, probs) - target
        losses.append(float((error * error).mean()))

        grads = ca.combine.backward(error * (2 / error.size), second, routing, probs)
        d_first = ca.swiglu.backward(product(grads.x, down.swapaxes(1, 2), groups), first).x
        # A layer before this one would get ca.permute.backward(d_rows, x, routing).x, and the router's part.
        d_logits = xp.zeros_like(logits)
        d_logits[token, expert_ids] = ca.sigmoid.backward(grads.probs, logits[token, expert_ids]).x
        router -= LEARNING_RATE * (x.T @ d_logits)
        for expert, group in enumerate(groups):
            gate_up[expert] -= LEARNING_RATE * (rows[group].T @ d_first[group])
            down[expert] -= LEARNING_RATE * (hidden[group].T @ grads.x[group])
    return losses


if __name__ == "__main__":
    losses = train()
    for step in (*range(0, STEPS - 1, 10), STEPS - 1):
        print(f"step {step:2}  loss {losses[step]:.6f}")
