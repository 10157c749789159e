"""A new process that times first calls on the inputs in a folder, and leaves the results there. It loads no PyTorch."""

import importlib
import math
import sys
import time

import ml_dtypes
import numpy as np

import cupy_act as ca

# Built-in functions as a user would define them.
FORMULAS = {
    "silu": lambda x: x * ca.math.sigmoid(x),
    "squared_relu": lambda x: ca.math.relu(x) ** 2,
    "gelu_tanh": lambda x: 0.5 * x * (1 + ca.math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "swiglu": lambda x, up: x * ca.math.sigmoid(x) * up,
}


def main(folder: str, framework: str, *labels: str) -> None:
    xp = importlib.import_module(framework)
    on_gpu = xp is not np
    synchronize = xp.cuda.runtime.deviceSynchronize if on_gpu else lambda: None
    # Plain copies: they make the context, but leave NVRTC for the first timed call to load.
    with np.load(f"{folder}/inputs.npz") as saved:
        dy, x, bias = (xp.asarray(saved[name].astype(ml_dtypes.bfloat16)) for name in ("dy", "x", "bias"))
        scale = xp.asarray(saved["row_scale"])

    def backward(**arrays):
        grads = ca.swiglu.backward(dy, x, **arrays)
        return {name: getattr(grads, name) for name in ("x", *arrays)}

    calls = {
        "forward": lambda: {"y": ca.swiglu(x, row_scale=scale)},
        "backward": lambda: backward(row_scale=scale),
        "backward_bias": lambda: backward(row_scale=scale, bias=bias),
        "defined": lambda: {"y": ca.define("gelu_tanh", FORMULAS["gelu_tanh"])(x)},  # The longest formula.
    }
    synchronize()
    print("ready", flush=True)
    sys.stdin.read()  # The suite closes it when it is this process's turn.
    outputs = {}
    for label in labels:
        synchronize()
        start = time.perf_counter()
        results = calls[label]()
        synchronize()
        outputs[f"{label}.ms"] = (time.perf_counter() - start) * 1e3
        for name, array in results.items():
            outputs[f"{label}.{name}"] = (array.get() if on_gpu else array).astype(np.float32)
    np.savez(f"{folder}/outputs.npz", **outputs)


if __name__ == "__main__":
    main(*sys.argv[1:])
