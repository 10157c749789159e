"""Numbers, lists and NumPy arrays as the arguments of a call."""

from typing import Any

import numpy as np

from .._core.dtypes import NUMPY, Array, name_of
from .._core.family import Family
from .registry import framework_of


def require_unmasked(family: Family, name: str, value: Any) -> None:
    if type(value) is not np.ndarray and isinstance(value, np.ndarray) and np.ma.is_masked(value):
        raise TypeError(f"{family.name}: {name} must have no masked values, which would be read; use .filled()")


def _foreign_item(value: Any) -> Any:
    """The first array of another framework than NumPy in nested lists, or None."""
    if not isinstance(value, list | tuple) or set(map(type, value)) <= {float, int, bool}:
        return None
    for item in value:
        found = _foreign_item(item) if framework_of(item) == "numpy" else item
        if found is not None:
            return found
    return None


def host_values(family: Family, name: str, value: Any) -> Array:
    """A number, a list or a NumPy array as a NumPy array. Integers become float64, unless input `name` takes them."""
    require_unmasked(family, name, value)
    try:
        if name == "x" and (item := _foreign_item(value)) is not None:  # the result would silently be NumPy's
            raise TypeError(
                f"got a {type(value).__name__} of {type(item).__name__}; pass the arrays one by one, or stack them"
            )
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise TypeError(f"{family.name}: {name} must be an array or a list of numbers: {error}") from error
    if family.takes_integers(name, name_of(array.dtype)):
        return array.astype(np.int64) if not array.size and not isinstance(value, np.ndarray) else array
    if array.dtype.kind in "iu" or (array.dtype.kind == "b" and not isinstance(value, np.ndarray)):
        return array.astype(NUMPY["float64"])
    if array.dtype.kind in "OSU":
        raise TypeError(f"{family.name}: {name} must be an array of numbers, got {type(value).__name__}")
    return array


def in_plain_bytes(array: Array) -> Array:
    """The array, aligned and in this machine's byte order, which is how every other framework reads memory."""
    return np.require(array, array.dtype.newbyteorder("=") if not array.dtype.isnative else None, "A")
