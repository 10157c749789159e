"""Exact values that carry a bound on how far a right implementation may be from them."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Precision:
    """The unit roundoff of the arithmetic, and the documented accuracy of f and f'."""

    roundoff: float
    relative: float
    absolute: float


SINGLE = Precision(2.0**-24, 2e-6, 5e-7)
DOUBLE = Precision(2.0**-52, 1e-13, 1e-15)  # twice the roundoff, because the reference rounds as well


class Bounded:
    """Running error analysis: each operation passes its operands' errors on and adds one rounding."""

    def __init__(self, value, error, precision):
        self.value, self.error = np.broadcast_arrays(np.asarray(value, np.float64), error)
        self.precision = precision

    @classmethod
    def load(cls, array, precision):
        """An input. Only float64 loses anything on the way into float32 arithmetic."""
        value = np.asarray(array, np.float64)
        return cls(value, np.abs(value - value.astype(np.float32)) if precision is SINGLE else 0.0, precision)

    def _rounded(self, value, error):
        return Bounded(value, error + self.precision.roundoff * (np.abs(value) + error), self.precision)

    def __add__(self, other):
        return self._rounded(self.value + other.value, self.error + other.error)

    def __mul__(self, other):
        error = self.error * np.abs(other.value) + other.error * np.abs(self.value) + self.error * other.error
        return self._rounded(self.value * other.value, error)

    def rearranged(self, move):
        return Bounded(move(self.value), move(self.error), self.precision)

    def where(self, keep):
        """A select: exactly 0 elsewhere, whatever was there."""
        return self.rearranged(lambda array: np.where(keep, array, 0.0))

    def through(self, function, **others):
        """`others` are the function's keywords: exact numbers, or Bounded."""
        exact = {name: getattr(other, "value", other) for name, other in others.items()}
        value = function(self.value, **exact)
        moved = np.maximum(*(np.abs(function(self.value + side * self.error, **exact) - value) for side in (-1, 1)))
        for name, other in others.items():
            if isinstance(other, Bounded):
                ends = [function(self.value, **exact | {name: other.value + side * other.error}) for side in (-1, 1)]
                moved = moved + np.maximum(*(np.abs(end - value) for end in ends))
        return Bounded(value, moved + self.precision.relative * np.abs(value) + self.precision.absolute, self.precision)

    def widened(self, error):
        return Bounded(self.value, self.error + error, self.precision)

    def clipped(self, low, high):
        """Returns the clipped value, and the function that takes a gradient back through the clip."""
        low, high = Bounded.load(low, self.precision), Bounded.load(high, self.precision)
        beyond = (self.value < low.value) | (self.value > high.value)
        slack = self.error + (high.error if np.isfinite(high.value) else 0.0)
        # Within rounding of the bound, either side is right.
        unsure = np.minimum(np.abs(self.value - low.value), np.abs(self.value - high.value)) < slack

        def back(gradient):
            passed = gradient.where(~beyond)
            error = np.where(unsure, np.abs(gradient.value) + gradient.error, passed.error)
            return Bounded(passed.value, error, self.precision)

        return Bounded(np.clip(self.value, low.value, high.value), slack, self.precision), back

    def sum(self, axis=None):
        # In any order, n roundings grow as sqrt(n) (Higham and Mary, 2019); the worst case, n, would hide lost terms.
        terms = self.value.size if axis is None else self.value.shape[axis]
        rounding = (2 + np.sqrt(terms)) * self.precision.roundoff * np.abs(self.value).sum(axis)
        return Bounded(self.value.sum(axis), self.error.sum(axis) + rounding, self.precision)


def join(parts, combine):
    """Combines several results with one function of a list of arrays, such as `np.stack`."""
    return Bounded(combine([p.value for p in parts]), combine([p.error for p in parts]), parts[0].precision)
