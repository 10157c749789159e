"""The data and the first weights that train_torch.py, train_jax.py and train_cupy.py share.

The model is a gated MLP with a weight for each row, as one expert of a mixture has:

    prediction = swiglu(x @ w_in, bias=bias, row_scale=probs, limit=LIMIT) @ w_out
"""

import numpy as np

ROWS, FEATURES, HIDDEN = 256, 32, 64
STEPS, LEARNING_RATE, LIMIT = 200, 0.5, 7.0


def data():
    """x, probs and the target."""
    random = np.random.default_rng(0)
    x = random.standard_normal((ROWS, FEATURES), np.float32)
    probs = random.uniform(0.5, 1, ROWS).astype(np.float32)
    return x, probs, np.tanh(x[:, :4]) * x[:, 4:8] * probs[:, None]


def weights():
    """w_in, bias and w_out."""
    random = np.random.default_rng(1)
    w_in = random.standard_normal((FEATURES, 2 * HIDDEN), np.float32) / FEATURES**0.5
    w_out = random.standard_normal((HIDDEN, 4), np.float32) / HIDDEN**0.5
    return w_in, np.zeros(2 * HIDDEN, np.float32), w_out


def report(losses):
    for step in (*range(0, STEPS, 40), STEPS - 1):
        print(f"step {step:3}  loss {losses[step]:.6f}")
