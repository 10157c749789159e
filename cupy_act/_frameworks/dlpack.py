"""Any other object with `__dlpack__`: NumPy or CuPy does the work on a view of it."""

from typing import Any

from .._core.arrays import CPU
from .._core.dtypes import FLOAT8, name_of
from .._core.family import family_of
from .buffer import Relabelled, borrow, dlpack_device
from .registry import Arrays, adapter_module


def run(call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    x, what = arrays["x"], f"{family_of(call).name}: x"
    device = dlpack_device(x, what)
    worker = adapter_module("numpy" if device == CPU else "cupy")
    view = worker.ADAPTER.wrap(borrow(x, None if device == CPU else worker.ADAPTER.stream(device), what))
    results = worker.run(call, {**arrays, "x": view}, outs)
    if not hasattr(x, "__array_namespace__"):
        return results
    namespace = x.__array_namespace__()
    return {name: result if name in outs else _export(result, namespace) for name, result in results.items()}


def _export(result: Any, namespace: Any) -> Any:
    if getattr(namespace, "ndarray", None) is type(result):
        return result
    dtype = name_of(result.dtype)
    if dtype in ("bfloat16", *FLOAT8):
        result = Relabelled(result.view(f"u{result.itemsize}"), dtype)
    return namespace.from_dlpack(result)
