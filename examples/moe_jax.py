"""Train a small mixture of experts twice from the same weights: on `jax.lax.ragged_dot`, and in plain JAX."""

import jax
import jax.numpy as jnp

import cupy_act as ca

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE, TOKENS = 8, 2, 32, 48, 256


def moe(weights, x, expert_ids, probs):
    """Weights are `[experts, in, out]`, as ragged_dot takes them."""
    routing = ca.route(expert_ids, EXPERTS)
    first = jax.lax.ragged_dot(ca.permute(x, routing), weights["gate_up"], routing.group_sizes)
    hidden = ca.swiglu(first, bias=weights["bias"], group_sizes=routing.group_sizes)
    return ca.combine(jax.lax.ragged_dot(hidden, weights["down"], routing.group_sizes), routing, probs)


def plain_moe(weights, x, expert_ids, probs):
    """Every expert on every token; a token then takes the results of its own."""
    gate, up = jnp.split(x @ weights["gate_up"] + weights["bias"][:, None], 2, -1)
    rows = (jax.nn.silu(gate) * up) @ weights["down"]
    return jnp.einsum("etd,tke,tk->td", rows, jax.nn.one_hot(expert_ids, EXPERTS), probs)


def train(layer, steps):
    keys = jax.random.split(jax.random.key(0), 4)
    x = jax.random.normal(keys[0], (TOKENS, HIDDEN))
    weights = {
        "router": jax.random.normal(keys[1], (HIDDEN, EXPERTS)) * HIDDEN**-0.5,
        "gate_up": jax.random.normal(keys[2], (EXPERTS, HIDDEN, 2 * INTERMEDIATE)) * HIDDEN**-0.5,
        "bias": jnp.zeros((EXPERTS, 2 * INTERMEDIATE)),
        "down": jax.random.normal(keys[3], (EXPERTS, INTERMEDIATE, HIDDEN)) * INTERMEDIATE**-0.5,
    }

    @jax.jit
    @jax.value_and_grad
    def loss_and_gradients(weights):
        logits, expert_ids = jax.lax.top_k(x @ weights["router"], TOP_K)
        return jnp.mean((layer(weights, x, expert_ids, jax.nn.softmax(logits)) - jnp.roll(x, 1, -1)) ** 2)

    losses = []
    for _ in range(steps):
        loss, gradients = loss_and_gradients(weights)
        weights = jax.tree.map(lambda weight, gradient: weight - 2.0 * gradient, weights, gradients)
        losses.append(float(loss))
    return losses


def main(steps=40):
    with jax.default_matmul_precision("highest"):  # so that the two differ by float32's rounding, not TF32's
        losses = train(moe, steps), train(plain_moe, steps)
    print("step  cupy_act     plain")
    for step in (*range(0, steps - 1, 10), steps - 1):
        print(f"{step:4}  {losses[0][step]:8.6f}  {losses[1][step]:8.6f}")
    return losses


if __name__ == "__main__":
    main()
