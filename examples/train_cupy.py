"""Trains the MLP with no autograd, through `op.backward`: in CuPy if there is a GPU, else in NumPy.

CuPy's matrix products need cuBLAS, which cupy_act itself does not.
"""

import numpy as np
import problem

import cupy_act as ca


def array_module():
    try:
        import cupy

        return cupy if cupy.cuda.runtime.getDeviceCount() else np
    except (ImportError, RuntimeError):  # No CuPy, or no driver.
        return np


def train():
    xp = array_module()
    x, probs, target = map(xp.asarray, problem.data())
    w_in, bias, w_out = map(xp.asarray, problem.weights())
    activation = ca.swiglu.with_options(limit=problem.LIMIT)  # Forward and backward now share the limit.

    losses = []
    for _ in range(problem.STEPS):
        projected = x @ w_in
        hidden = activation(projected, bias=bias, row_scale=probs)
        error = hidden @ w_out - target
        losses.append(float((error * error).mean()))

        d_error = error * (2 / error.size)
        grads = activation.backward(d_error @ w_out.T, projected, bias=bias, row_scale=probs, wrt=("x", "bias"))
        w_in -= problem.LEARNING_RATE * (x.T @ grads.x)
        bias -= problem.LEARNING_RATE * grads.bias
        w_out -= problem.LEARNING_RATE * (hidden.T @ d_error)
    return losses


if __name__ == "__main__":
    problem.report(train())
