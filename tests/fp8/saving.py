"""What the autograd tests of `save_input` share."""

import numpy as np

from tests.fp8.reference import rounded
from tests.support.cases import BF16, F32, SWIGLU, inputs
from tests.support.checks import assert_results

LIMIT = 2.0


def example(separate=False, dtype=BF16):
    arrays = inputs(SWIGLU, (5, 200), dtype, separate=separate, scale=F32)
    arrays["x"][0, :3] = 2.0625, 1000, -1000  # the first is past the limit, but rounds onto it
    return arrays


def assert_of_rounded_values(y, gradients, arrays, **options):
    """y is that of the inputs, and the gradients are those of the saved ones, in the inputs' dtypes."""
    saved = {name: rounded(arrays[name]).astype(arrays[name].dtype) for name in arrays.keys() & {"x", "up"}}
    assert set(gradients) == set(arrays) - {"dy"}
    assert_results({"y": y}, SWIGLU.expected(arrays, limit=LIMIT), arrays, options.get("out_dtype"))
    assert_results(gradients, SWIGLU.expected(arrays | saved, limit=LIMIT), arrays)
    assert np.float32(gradients["x"][0, 0]) != 0
