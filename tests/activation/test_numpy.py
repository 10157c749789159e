"""What only the NumPy back end has to do."""

import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cupy_act as ca
from tests.support.cases import BF16, F16, F32, F64, SILU, SUBJECTS, SWIGLU, describe, inputs, normal
from tests.support.checks import FIELDS
from tests.support.compare import assert_matches, assert_same_bits

MB = 2**20


@pytest.mark.parametrize("x", [2, 0.5, [1, -2], [[0.5], [3]], np.arange(4), np.arange(4, dtype=np.uint8)], ids=repr)
def test_numbers_lists_and_integers_become_float64(x):
    values = np.asarray(x, F64)
    expected = SILU.expected({"dy": values, "x": values})
    for name, result in [("y", ca.silu(x)), ("x", ca.silu.backward(x, x).x)]:
        assert result.dtype == F64
        assert_matches(np.asarray(result), expected[name])


@pytest.mark.parametrize("dtype", ["i1", "u1", ">i2", "i8"])
def test_integers_give_the_bits_of_float64_in_every_family(dtype):
    def results(x):
        row, per_row = x[0, 0], x[..., 0]
        conv = ca.causal_conv1d.backward(x, x, x[0, :2].T, row, history=x[:, :1], return_output=True)
        grads = ca.swiglu.backward(x, x, x, bias=row, row_scale=per_row, limit=2.5, return_output=True)
        norm, decay = ca.gated_rms_norm.backward(x, x, x, row), ca.decay_gate.backward(x, x, row, row)
        quantized = ca.swiglu.quantize(x, format=ca.FP8()).dequantize()
        others = [norm.x, norm.gate, norm.weight, decay.x, decay.a_log, ca.l2_norm(x), quantized]
        return [conv.y, conv.x, conv.weight, grads.y, grads.x, grads.up, grads.bias, grads.row_scale, *others]

    x = (np.arange(24).reshape(2, 3, 4) * 5 % 19).astype(dtype)
    for got, expected in zip(results(x), results(x.astype(F64)), strict=True):
        assert type(got) is np.ndarray
        assert_same_bits(got, expected)


def test_subclasses_and_the_other_byte_order():
    x = normal((3, 8))
    with warnings.catch_warnings(action="ignore", category=PendingDeprecationWarning):
        matrix = np.matrix(x)
    for same in (matrix, np.ma.array(x), x.astype(">f4")):
        assert_same_bits(ca.swiglu(same, bias=x[0]), ca.swiglu(x, bias=x[0]))


@pytest.mark.parametrize("dtype", [F32, np.int32], ids=describe)
def test_masked_values_are_refused_and_not_read(dtype):
    masked = np.ma.masked_less(np.arange(4, dtype=dtype), 1)
    with pytest.raises(TypeError, match="silu: x must have no masked values"):
        ca.silu(masked)
    with pytest.raises(TypeError, match="silu: bias must have no masked values"):
        ca.silu(np.ones(4), bias=masked)


def test_lists_for_the_other_arrays():
    lists = {"bias": [0.5, 1, 2, 3], "row_scale": [2, 0.1], "row_mask": [True, False]}
    arrays = inputs(SWIGLU, (2, 2)) | {name: np.array(values) for name, values in lists.items()}
    assert_matches(ca.swiglu(arrays["x"], **lists), SWIGLU.expected(arrays)["y"])


def test_read_only_and_unaligned_x():
    x = normal((3, 8))
    unaligned = np.frombuffer(b"\0" + x.tobytes(), F32, offset=1).reshape(x.shape)
    assert_same_bits(ca.swiglu(unaligned), ca.swiglu(x))


def test_identity_returns_new_memory():
    x = normal((3, 8))
    assert not np.shares_memory(ca.identity(x), x)
    assert not np.shares_memory(ca.identity.backward(x, x).x, x)


@pytest.mark.parametrize("name", SUBJECTS)
def test_extreme_values_neither_warn_nor_raise(name):
    x = np.tile(np.array([[np.nan, np.inf, -np.inf, 6e4, -6e4, 1e-7]], F16), 2)
    with warnings.catch_warnings(action="error"), np.errstate(all="raise"):
        y = SUBJECTS[name].op(x)
        SUBJECTS[name].op.backward(y, x, bias=x[0])
        assert np.geterr()["over"] == "raise"
    assert np.isnan(y[0, 0])


def test_threads_share_no_scratch():
    batches = [normal((64, 2048), seed=seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(ca.swiglu, batches))
    for x, y in zip(batches, results, strict=True):
        assert_same_bits(y, ca.swiglu(x))


def temporaries(call):
    """The peak of memory during `call`, less the results that it allocated."""
    tracemalloc.start()
    try:
        result = call()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    results = [getattr(result, name) for name in FIELDS] if isinstance(result, ca.Grads) else [result]
    return peak - sum(array.nbytes for array in results if array is not None)


@pytest.mark.parametrize(
    ("shape", "dtype", "order"),
    [
        ((4608, 4096), BF16, (0, 1)),
        ((4608, 4096), np.dtype("int8"), (0, 1)),
        ((1, 18 * MB), F32, (0, 1)),
        ((9 * MB, 2), F32, (0, 1)),
        ((72, 64, 4096), F32, (1, 0, 2)),
    ],
    ids=describe,
)
def test_temporaries_stay_under_64_mb(shape, dtype, order):
    # One float32 copy of x is 72 MB.
    x = np.ones(shape, dtype).transpose(order)
    dy = np.broadcast_to(np.ones((), dtype), (*x.shape[:-1], x.shape[-1] // 2))
    extras = {"bias": np.ones(x.shape[-1], dtype), "row_scale": np.ones(x.shape[:-1], F32), "limit": 7}
    assert temporaries(lambda: ca.swiglu(x, **extras)) < 64 * MB
    assert temporaries(lambda: ca.swiglu.backward(dy, x, **extras)) < 64 * MB


def test_in_place_needs_no_copy():
    x = np.ones((4608, 4096), F32)
    assert temporaries(lambda: ca.silu(x, out=x)) + x.nbytes < 64 * MB
    assert temporaries(lambda: ca.silu.backward(x, x, out=ca.Grads(x=x))) + x.nbytes < 64 * MB
