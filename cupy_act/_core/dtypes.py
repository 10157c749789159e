"""Dtypes go by their NumPy names everywhere inside the package."""

import functools
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

FLOATS = ("float16", "bfloat16", "float32", "float64")
COUNTS = ("int32", "int64")
INTEGERS = ("bool", "int8", "int16", *COUNTS, "uint8", "uint16", "uint32", "uint64")
E8M0 = "float8_e8m0fnu"  # MXFP8's scales: the same bytes as our uint8 exponents
FLOAT8 = ("float8_e4m3fn", "float8_e5m2", E8M0)
FLOAT32_MAX = 3.4028234663852886e38

NUMPY: dict[str, np.dtype[Any]] = {
    name: np.dtype(getattr(ml_dtypes, name, name)) for name in (*FLOATS, *INTEGERS, *FLOAT8)
}
ITEMSIZE = {name: dtype.itemsize for name, dtype in NUMPY.items()}


@functools.lru_cache(maxsize=256)
def name_of(dtype: Any) -> str:
    """The name of any framework's dtype, or of whatever `numpy.dtype` takes."""
    if type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    return np.dtype(dtype).name


def math_dtype(dtype: str) -> str:
    """The dtype of the arithmetic for an x of this dtype. An x of integers, which NumPy allows, counts as float64."""
    return "float64" if dtype == "float64" or dtype in INTEGERS else "float32"
