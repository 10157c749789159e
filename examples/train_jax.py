"""Trains the MLP with `jax.grad` under `jax.jit`, on the GPU if there is one."""

import jax
import jax.numpy as jnp
import problem

import cupy_act as ca


def loss_of(weights, x, probs, target):
    w_in, bias, w_out = weights
    # On a GPU the default is TF32, and the losses would drift from those of the other examples.
    with jax.default_matmul_precision("highest"):
        hidden = ca.swiglu(x @ w_in, bias=bias, row_scale=probs, limit=problem.LIMIT)
        return jnp.mean((hidden @ w_out - target) ** 2)


@jax.jit
def step(weights, data):
    loss, gradients = jax.value_and_grad(loss_of)(weights, *data)
    return jax.tree.map(lambda weight, gradient: weight - problem.LEARNING_RATE * gradient, weights, gradients), loss


def train():
    data, weights = jax.device_put((problem.data(), problem.weights()))
    losses = []
    for _ in range(problem.STEPS):
        weights, loss = step(weights, data)
        losses.append(float(loss))
    return losses


if __name__ == "__main__":
    problem.report(train())
