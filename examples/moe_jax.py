"""The layer of `cupy_act.nn.GroupedMLP` in JAX, on `jax.lax.ragged_dot`, trained beside the same in plain JAX."""

import jax
import jax.numpy as jnp

import cupy_act as ca

HIDDEN, INTERMEDIATE, ROWS = 32, 48, 128
GROUP_SIZES = (40, 0, 17, 60)  # the last 11 rows are padding


def initialise(key, experts):
    """Weights are `[experts, in, out]`, as ragged_dot takes them."""
    keys = iter(jax.random.split(key, 4))
    parameters = {}
    for name, inputs, outputs in (("gate_up", HIDDEN, 2 * INTERMEDIATE), ("down", INTERMEDIATE, HIDDEN)):
        parameters[name] = jax.random.normal(next(keys), (experts, inputs, outputs)) * inputs**-0.5
        parameters[f"{name}_bias"] = jax.random.normal(next(keys), (experts, outputs)) * 0.1
    return parameters


def grouped_mlp(parameters, x, group_sizes, probs):
    first = jax.lax.ragged_dot(x, parameters["gate_up"], group_sizes)
    hidden = ca.swiglu(first, bias=parameters["gate_up_bias"], group_sizes=group_sizes)
    second = jax.lax.ragged_dot(hidden, parameters["down"], group_sizes)
    # probs multiplies the second bias too. Without that bias, give it to swiglu as row_scale and drop this pass.
    return ca.identity(second, bias=parameters["down_bias"], row_scale=probs, group_sizes=group_sizes)


def plain_mlp(parameters, x, group_sizes, probs):
    """Every expert on every row; a row then takes its own expert's result."""
    first = x @ parameters["gate_up"] + parameters["gate_up_bias"][:, None]
    gate, up = jnp.split(first, 2, -1)
    second = (jax.nn.silu(gate) * up) @ parameters["down"] + parameters["down_bias"][:, None]
    expert = jnp.searchsorted(jnp.cumsum(group_sizes), jnp.arange(len(x)), side="right")
    return (second * jax.nn.one_hot(expert, len(group_sizes)).T[..., None]).sum(0) * probs[:, None]


def train(layer, parameters, batch, targets, steps):
    @jax.jit
    def step(parameters, batch):
        loss, gradients = jax.value_and_grad(lambda p: jnp.mean((layer(p, *batch) - targets) ** 2))(parameters)
        return loss, jax.tree.map(lambda value, gradient: value - 2.0 * gradient, parameters, gradients)

    losses = []
    for _ in range(steps):
        loss, parameters = step(parameters, batch)
        losses.append(float(loss))
    return losses


def main(steps=40):
    keys = jax.random.split(jax.random.key(0), 3)
    parameters = initialise(keys[0], len(GROUP_SIZES))
    x, probs = jax.random.normal(keys[1], (ROWS, HIDDEN)), jax.random.uniform(keys[2], (ROWS,))
    batch, targets = (x, jnp.array(GROUP_SIZES), probs), jnp.roll(x, 1, -1) * probs[:, None]

    with jax.default_matmul_precision("highest"):  # so that the two differ by float32's rounding, not TF32's
        losses = [train(layer, parameters, batch, targets, steps) for layer in (grouped_mlp, plain_mlp)]
    print("step  cupy_act     plain")
    for step in (*range(0, steps - 1, 10), steps - 1):
        print(f"{step:4}  {losses[0][step]:8.6f}  {losses[1][step]:8.6f}")
    return losses


if __name__ == "__main__":
    main()
