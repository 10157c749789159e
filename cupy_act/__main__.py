"""`python -m cupy_act`: say what is installed, then run, check and time a scaled, clamped SwiGLU."""

import shutil
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

import cupy_act as ca

from ._cuda import install

_LIMIT = 7.0
_GPU_SHAPE = (32768, 2048)  # Rows and H: 4,096 tokens, each routed to 8 experts.
_CPU_SHAPE = (2048, 1024)
_CHECKED_ROWS = 256


def _find_gpu() -> tuple[Any, str]:
    """Print what there is. Return CuPy, or NumPy and the reason why."""
    print(f"NumPy   {np.__version__}")
    try:
        cupy = install.import_cupy()
    except (ImportError, OSError) as error:
        missing = isinstance(error.__cause__, ModuleNotFoundError) and error.__cause__.name == "cupy"
        state = "not installed" if missing else "installed, but unusable"
        print(f"CuPy    {state}\nNVRTC   unknown without CuPy")
        print(f"GPU     {'an NVIDIA driver is installed' if shutil.which('nvidia-smi') else 'none found'}")
        return np, f"CuPy is {state}. {error}"
    print(f"CuPy    {cupy.__version__}")

    reason = ""
    try:
        print("NVRTC   {}.{}".format(*install.nvrtc_version(cupy)))
    except ImportError as error:
        print("NVRTC   not found")
        reason = str(error)
    try:
        card = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())
        print(f"GPU     {card['name'].decode()}, sm_{card['major']}{card['minor']}")
        install.check_nvrtc(cupy, 10 * card["major"] + card["minor"])
    except ImportError as error:
        reason = str(error)
    except Exception as error:
        print("GPU     none found")
        reason = f"CUDA finds no usable GPU ({error})"
    return np if reason else cupy, reason


def _unfused_forward(xp: Any, x: Any, scale: Any) -> tuple[Any, ...]:
    gate, up = xp.split(x, 2, axis=-1)
    limit = x.dtype.type(_LIMIT)
    a, u = xp.minimum(gate, limit), xp.clip(up, -limit, limit)
    return ((a / (1 + xp.exp(-a)) * u * scale[:, None]).astype(x.dtype, copy=False),)


def _unfused_backward(xp: Any, dy: Any, x: Any, scale: Any) -> tuple[Any, ...]:
    gate, up = xp.split(x, 2, axis=-1)
    limit = x.dtype.type(_LIMIT)
    a, u = xp.minimum(gate, limit), xp.clip(up, -limit, limit)
    s = 1 / (1 + xp.exp(-a))
    f, g = a * s, dy * scale[:, None]
    dgate, dup = g * u * (s + f * (1 - s)) * (gate <= limit), g * f * (xp.abs(up) <= limit)
    dx = xp.concatenate((dgate, dup), axis=-1).astype(x.dtype, copy=False)
    return dx, (dy * f * u).sum(axis=-1, dtype=scale.dtype)


def _fused_forward(x: Any, scale: Any) -> tuple[Any, ...]:
    return (ca.swiglu(x, row_scale=scale, limit=_LIMIT),)


def _fused_backward(dy: Any, x: Any, scale: Any) -> tuple[Any, ...]:
    grads = ca.swiglu.backward(dy, x, row_scale=scale, limit=_LIMIT)
    return grads.x, grads.row_scale


def _sample(array: Any) -> Any:
    """Rows from all over the array, on the host, in float64."""
    rows = array[:: len(array) // _CHECKED_ROWS]
    return (rows if isinstance(rows, np.ndarray) else rows.get()).astype(np.float64)


def _is_right(got: Any, expected: Any) -> tuple[bool, float]:
    """Whether every checked value is within a rounding of float64, and the worst error relative to the largest."""
    error, largest = np.abs(_sample(got) - expected), np.abs(expected).max()
    allowed = float(ml_dtypes.finfo(got.dtype).eps) * np.abs(expected) + 1e-5 * largest
    return bool((error <= allowed).all()), float(error.max() / largest)


def _milliseconds(xp: Any, run: Callable[[], Any]) -> float:
    """The median time of a call. On a GPU several are queued at once, so that the host's share is hidden."""
    calls, synchronize = (1, lambda: None) if xp is np else (10, xp.cuda.runtime.deviceSynchronize)
    run()
    times = []
    for _ in range(5):
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        synchronize()
        times.append((time.perf_counter() - start) * 1e3 / calls)
    return statistics.median(times)


def _inputs(xp: Any, rows: int, width: int, dtype: Any) -> tuple[Any, Any, Any]:
    """dy, x and the router's probabilities. Drawn on the host, as CuPy's generators need cuRAND."""
    rng = np.random.default_rng(0)

    def normal(columns: int, deviation: float) -> Any:
        block = (deviation * rng.standard_normal((min(rows, 2047), columns), dtype=np.float32)).astype(dtype)
        # Repeated, as drawing every row would take longer than all the rest.
        return xp.asarray(block[np.arange(rows) % len(block)])

    return normal(width, 1), normal(2 * width, 3), xp.asarray(rng.random(rows, dtype=np.float32))


def _main() -> int:
    xp, reason = _find_gpu()
    if reason:
        print(f"\nRunning on NumPy, at a smaller size, because {reason}.")
    # float16 on the GPU: CuPy's own bfloat16 arithmetic, which the unfused side needs, is not in every release.
    (rows, width), dtype = (_CPU_SHAPE, np.float32) if xp is np else (_GPU_SHAPE, np.float16)
    dy, x, scale = _inputs(xp, rows, width, dtype)
    print(f"\nca.swiglu(x, row_scale=probs, limit={_LIMIT:g}), x {x.dtype} {list(x.shape)}")

    passes: tuple[tuple[str, Any, Any, tuple[Any, ...], tuple[str, ...]], ...] = (
        ("forward", _fused_forward, _unfused_forward, (x, scale), ("y",)),
        ("backward", _fused_backward, _unfused_backward, (dy, x, scale), ("dx", "dscale")),
    )
    for title, fused, unfused, inputs, names in passes:
        print(f"\n{title}")
        results = fused(*inputs)
        for name, got, expected in zip(names, results, unfused(np, *map(_sample, inputs)), strict=True):
            right, error = _is_right(got, expected)
            verdict = "matches" if right else "DIFFERS from"
            print(f"  {name} {verdict} float64 on {len(expected)} rows (worst error {error:.1e} of the largest value)")
            if not right:
                return 1
        ours, theirs = _milliseconds(xp, partial(fused, *inputs)), _milliseconds(xp, partial(unfused, xp, *inputs))
        gigabytes_a_second = sum(array.nbytes for array in (*inputs, *results)) / ours / 1e6
        print(f"  cupy_act {ours:8.3f} ms  {gigabytes_a_second:,.1f} GB/s")
        print(f"  unfused  {theirs:8.3f} ms  {theirs / ours:.1f} times as long")
    return 0


if __name__ == "__main__":
    sys.exit(_main())
