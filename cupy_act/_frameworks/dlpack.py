"""Any other object with `__dlpack__` or `__cuda_array_interface__`: NumPy or CuPy does the work on a view of it."""

from typing import Any

from .._core.arrays import CPU
from .._core.dtypes import FLOAT8, name_of
from .._core.family import family_of
from .buffer import Relabelled
from .foreign import Adoption, device_of
from .registry import Arrays, adapter_module


def run(call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    x, family = arrays["x"], family_of(call)
    device = device_of(family, "x", x)
    worker = adapter_module("numpy" if device == CPU else "cupy")
    adoption = Adoption(worker.ADAPTER, family, device)
    results = worker.run(call, arrays | adoption.inputs({"x": x}), outs)
    adoption.finish()
    if not hasattr(x, "__array_namespace__"):
        return results
    namespace = x.__array_namespace__()
    return {name: result if name in outs else _export(result, namespace) for name, result in results.items()}


def _export(result: Any, namespace: Any) -> Any:
    """A NumPy or CuPy result as an array of x's own library."""
    if getattr(namespace, "ndarray", None) is type(result):
        return result
    dtype = name_of(result.dtype)
    if dtype in ("bfloat16", *FLOAT8):
        result = Relabelled(result.view(f"u{result.itemsize}"), dtype)
    return namespace.from_dlpack(result)
