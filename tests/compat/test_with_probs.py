"""Primus-Turbo's `swiglu_with_probs` and `geglu_with_probs`, whose results always have rank 2."""

import numpy as np
import pytest

from cupy_act.compat import primus
from tests.compat.support import check_autograd, compiled, eager
from tests.support.backends import BACKENDS
from tests.support.cases import BF16, F32, SUBJECTS, describe, inputs
from tests.support.compare import assert_matches

pytestmark = pytest.mark.parametrize("name", ["swiglu", "geglu"])


def case(name, x_rows, probs_shape, *, dtype=F32, mask=np.int64, limit=None):
    """Six rows in the given shapes, with a flat mask and a dy of rank 2, and the reference's results."""
    arrays = inputs(SUBJECTS[name], (6, 8), dtype, scale=F32, mask=mask)
    arrays |= {"x": arrays["x"].reshape(*x_rows, 16), "row_scale": arrays["row_scale"].reshape(probs_shape)}
    return arrays, SUBJECTS[name].expected(arrays, limit=limit)


@pytest.mark.parametrize(
    ("x_rows", "probs_shape"),
    [((6,), (6,)), ((6,), (6, 1)), ((6,), (2, 3)), ((2, 3), (6,)), ((2, 3), (2, 3, 1))],
    ids=describe,
)
@pytest.mark.parametrize("wrap", [eager, compiled])
def test_values_and_gradients(name, wrap, x_rows, probs_shape, device):
    function = wrap(getattr(primus, f"{name}_with_probs"))
    arrays, expected = case(name, x_rows, probs_shape, limit=1.5)
    check_autograd(lambda x, row_scale, row_mask: function(x, row_scale, row_mask, 1.5), arrays, expected, device)


@pytest.mark.parametrize("mask", [None, np.int32])
@pytest.mark.parametrize("framework", ["numpy", "jax", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_bfloat16_with_float32_probs(name, framework, mask):
    backend = BACKENDS[framework]()
    arrays, expected = case(name, (2, 3), (2, 3, 1), dtype=BF16, mask=mask)
    given = backend.put_all(arrays)
    y = backend.get(getattr(primus, f"{name}_with_probs")(given["x"], given["row_scale"], given.get("row_mask")))
    assert y.dtype == BF16
    assert_matches(y, expected["y"])


@pytest.mark.parametrize(("shape", "result"), [((8,), (1, 4)), ((2, 0, 8), (0, 4)), ((2, 3, 0), (6, 0))], ids=describe)
def test_one_row_and_empty_arrays(name, shape, result):
    assert getattr(primus, f"{name}_with_probs")(np.ones(shape, F32), np.ones(result[0], F32), None).shape == result


def test_bad_arguments_raise(name):
    function, x = getattr(primus, f"{name}_with_probs"), np.ones((2, 4), F32)
    with pytest.raises(ValueError, match=f"{name}: limit must be positive"):
        function(x, np.ones(2, F32), None, clamp_limit=0)
    with pytest.raises(ValueError, match=f"{name}: row_scale must have shape"):
        function(x, np.ones(3, F32), None)
