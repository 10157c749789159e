"""Built-in functions as a user would define them. As a program, it times one from `define` to its first result."""

import importlib
import math
import sys
import time

import ml_dtypes
import numpy as np

import cupy_act as ca

FORMULAS = {
    "silu": lambda x: x * ca.math.sigmoid(x),
    "squared_relu": lambda x: ca.math.relu(x) ** 2,
    "gelu_tanh": lambda x: 0.5 * x * (1 + ca.math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}


def main(folder: str, framework: str, name: str) -> None:
    xp = importlib.import_module(framework)
    synchronize = (lambda: None) if xp is np else xp.cuda.runtime.deviceSynchronize
    # A plain copy: it makes the context, but leaves NVRTC for the timed call to load.
    x = xp.asarray(np.load(f"{folder}/x.npy").astype(ml_dtypes.bfloat16))
    synchronize()
    start = time.perf_counter()
    y = ca.define(name, FORMULAS[name])(x)
    synchronize()
    milliseconds = (time.perf_counter() - start) * 1e3
    np.savez(f"{folder}/outputs.npz", ms=milliseconds, y=(y if xp is np else y.get()).astype(np.float32))


if __name__ == "__main__":
    main(*sys.argv[1:])
