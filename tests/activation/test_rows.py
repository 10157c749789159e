"""Bias, row_scale, row_mask and padding."""

import numpy as np
import pytest

import cupy_act as ca
from tests.support.cases import BF16, F16, F32, F64, SILU, SUBJECTS, SWIGLU, describe, inputs, normal
from tests.support.checks import assert_results, backward, blank_results, check, check_backward, download, forward
from tests.support.compare import assert_matches, assert_same_bits

ROW_SHAPES = [(2, 3), (2, 3, 1), (6,), (6, 1)]


@pytest.mark.kernel_path
@pytest.mark.parametrize(
    ("dtype", "bias", "scale"), [(BF16, BF16, BF16), (F16, F64, F16), (F32, F16, F64), (F64, BF16, F32)], ids=describe
)
def test_mixed_dtypes(backend, dtype, bias, scale):
    check(backend, SWIGLU, inputs(SWIGLU, (9, 40), dtype, bias=bias, scale=scale))


@pytest.mark.kernel_path
@pytest.mark.parametrize("biases", [{"bias": F32}, {"up_bias": F32}, {"bias": F16, "up_bias": F32}], ids=describe)
def test_each_half_has_its_own_bias(backend, biases):
    check(backend, SWIGLU, inputs(SWIGLU, (9, 40), BF16, separate=True, **biases), limit=2, clamp_at="before_bias")


@pytest.mark.parametrize("shape", ROW_SHAPES, ids=describe)
@pytest.mark.parametrize("name", ["row_scale", "row_mask"])
def test_shapes_of_per_row_values(backend, name, shape):
    arrays = inputs(SWIGLU, (2, 3, 16), scale=F32, mask=bool)
    check(backend, SWIGLU, arrays | {name: arrays[name].reshape(shape)})


@pytest.mark.kernel_path
@pytest.mark.parametrize(("rows", "dtype"), [((2, 3), F32), ((700,), BF16), ((), F64), ((0,), F32)], ids=describe)
def test_rank_0_scale_sums_over_live_rows(backend, rows, dtype):
    check(backend, SWIGLU, inputs(SWIGLU, (*rows, 16), mask=bool) | {"row_scale": np.array(0.3, dtype)})


@pytest.mark.parametrize("dtype", [F32, F64], ids=describe)
def test_a_number_as_scale_has_no_gradient(backend, dtype):
    for number in (0.3, -2, 0, np.float32(1.5)):
        assert "row_scale" not in check(backend, SWIGLU, inputs(SWIGLU, (5, 16), dtype) | {"row_scale": number})


def test_dscale_where_the_scale_is_0(backend):
    arrays = inputs(SWIGLU, (5, 16), scale=F32) | {"row_scale": np.zeros(5, F32)}
    assert check(backend, SWIGLU, arrays)["row_scale"].all()


def test_sums_are_taken_before_rounding(backend):
    # Each dx, 2^-26, rounds to 0 in float16; 4,096 of them do not.
    arrays = {
        "dy": np.full((4096, 8), 2.0**-13, F16),
        "x": np.ones((4096, 8), F16),
        "bias": np.zeros(8, F16),
        "row_scale": np.full(4096, 2.0**-13, F16),
    }
    results = download(backend, backward(backend, ca.identity, arrays))
    assert not results["x"].any()
    assert (results["bias"] == 2.0**-14).all()


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_any_non_zero_keeps_the_row(backend, dtype):
    size = np.dtype(dtype).itemsize
    top_bit = 1 if dtype == "bool" else 1 << (8 * size - 1)  # missed by a narrower load, and by a test for > 0
    mask = np.array([1, 0, top_bit, 0, 1], f"u{size}").view(dtype)
    y = check(backend, SWIGLU, inputs(SWIGLU, (5, 16), scale=F32) | {"row_mask": mask})["y"]
    assert y.any(axis=1).tolist() == [True, False, True, False, True]


def with_nan_padding(arrays):
    padding = arrays["row_mask"] == 0
    for name in arrays.keys() & {"x", "up", "dy", "row_scale"}:
        arrays[name][padding] = np.nan
    return arrays, padding


@pytest.mark.kernel_path
@pytest.mark.parametrize(
    ("name", "shape", "separate"),
    [("swiglu", (2, 16), False), ("swiglu", (40, 33), True), ("swiglu", (5, 2056), False), ("silu", (7, 16), False)],
    ids=describe,
)
def test_padding_is_never_read_and_comes_out_0(backend, name, shape, separate):
    subject = SUBJECTS[name]
    arrays, padding = with_nan_padding(inputs(subject, shape, BF16, separate=separate, bias=F32, scale=F32, mask=bool))
    backend.put_all(arrays)
    backend.poison_pool()
    results = check(backend, subject, arrays, return_output=True)
    assert np.isfinite(results.pop("bias")).all()
    assert not any(result[padding].any() for result in results.values())


def test_all_rows_padding(backend):
    arrays, _ = with_nan_padding(inputs(SWIGLU, (4, 16), BF16, bias=F32, scale=F32) | {"row_mask": np.zeros(4, bool)})
    assert not any(result.any() for result in check(backend, SWIGLU, arrays).values())


def test_padding_stays_out_of_a_rank_0_scale(backend):
    arrays, _ = with_nan_padding(inputs(SILU, (7, 16), mask=bool))
    assert np.isfinite(check_backward(backend, SILU, arrays | {"row_scale": np.array(2, F32)})["row_scale"])


def assert_padding(got, expected, before, padding, mode):
    assert_matches(got[~padding], expected.rearranged(lambda array: array[~padding]))
    if mode == "keep":
        assert_same_bits(got[padding], before[padding])
    else:
        assert not got[padding].any()


@pytest.mark.parametrize("mode", ["zero", "keep"])
@pytest.mark.parametrize("columns", [16, 33])
def test_padding_rows_of_out(backend, columns, mode):
    arrays, padding = with_nan_padding(inputs(SWIGLU, (7, columns), scale=F32, mask=bool))
    before = normal((7, columns), seed=8)
    y = forward(backend, ca.swiglu, arrays, out=backend.put(before), padding=mode)
    assert_padding(backend.get(y), SWIGLU.expected(arrays)["y"], before, padding, mode)


@pytest.mark.kernel_path
@pytest.mark.parametrize("given", [("x", "up", "row_scale", "y", "bias"), ("x",), ("up", "y"), ("row_scale",)], ids=str)
def test_keep_covers_only_the_results_in_out(backend, given):
    arrays, padding = with_nan_padding(inputs(SWIGLU, (7, 16), separate=True, bias=F32, scale=F32, mask=bool))
    before = {name: normal(array.shape, seed=8) for name, array in blank_results(arrays).items() if name in given}
    out = ca.Grads(**backend.put_all(before))
    backend.poison_pool()
    results = download(backend, backward(backend, ca.swiglu, arrays, out=out, padding="keep", return_output=True))
    expected = SWIGLU.expected(arrays)
    assert_results({"bias": results["bias"]}, expected, arrays)
    for name in ("x", "up", "row_scale", "y"):
        assert_padding(results[name], expected[name], before.get(name), padding, "keep" if name in given else "zero")


def test_keep_when_out_overlaps_x(backend):
    arrays, buffer = inputs(SILU, (7, 16), mask=bool), normal((8, 16))
    arrays["x"] = buffer[:-1]
    y = forward(backend, ca.silu, arrays, out=backend.put(buffer[1:]), padding="keep")
    assert_padding(backend.get(y), SILU.expected(arrays)["y"], buffer[1:], ~arrays["row_mask"], "keep")
