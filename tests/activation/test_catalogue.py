"""Every op, forward and backward, and the options of the formula."""

import numpy as np
import pytest

from tests.support.cases import (
    BF16,
    CLAMP_POSITIONS,
    DTYPES,
    F16,
    F32,
    F64,
    GATED,
    SUBJECTS,
    SWIGLU,
    describe,
    inputs,
)
from tests.support.checks import backward, check, check_backward, download, forward
from tests.support.compare import assert_same_bits


@pytest.mark.parametrize("name", SUBJECTS)
def test_defaults(backend, name):
    arrays = inputs(SUBJECTS[name], (7, 40))
    arrays["x"] *= 2  # far enough to reach swiglu_oai's limit
    check(backend, SUBJECTS[name], arrays)


@pytest.mark.parametrize("name", SUBJECTS)
def test_everything_at_once(backend, name):
    # Dtypes and clamp positions take turns along the catalogue: their product would be too many kernels.
    subject, turn = SUBJECTS[name], list(SUBJECTS).index(name)
    options = {"limit": 0.75, "offset": -0.5, "clamp_at": CLAMP_POSITIONS[turn % 3]} if subject.gated else {}
    arrays = inputs(subject, (2, 5, 33), DTYPES[turn % 4], bias=F32, scale=F32, mask=bool)
    check(backend, subject, arrays, return_output=True, **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("silu", {"alpha": 0.5}),
        ("silu", {"alpha": -2}),
        ("silu", {"alpha": 0}),
        ("quick_gelu", {"alpha": np.float32(3)}),
        ("swiglu", {"alpha": 2.5}),
        ("swiglu", {"offset": 1}),
        ("swiglu", {"limit": np.int64(2)}),
        ("swiglu_oai", {"alpha": 1, "limit": None, "offset": 0}),
        ("situ_glu", {"gate_cap": 1.5, "up_cap": 2}),
        ("situ_glu", {"up_cap": None}),
        ("situ_glu", {"up_cap": 2, "limit": 3, "offset": 1}),
    ],
    ids=describe,
)
def test_options(backend, name, options):
    check(backend, SUBJECTS[name], inputs(SUBJECTS[name], (7, 40)), **options)


@pytest.mark.kernel_path
@pytest.mark.parametrize("clamp_at", CLAMP_POSITIONS)
@pytest.mark.parametrize("name", ["swiglu", "situ_glu"])
def test_clamp_positions(backend, name, clamp_at):
    arrays = inputs(GATED[name], (9, 40), bias=F32, scale=F32)
    check(backend, GATED[name], arrays, limit=1.3, offset=0.25, clamp_at=clamp_at)


def test_clamp_after_activation_has_no_lower_bound(backend):
    subject = GATED["identity.gated"]
    y = check(backend, subject, inputs(subject, (7, 40)), limit=1, clamp_at="after_activation")["y"]
    assert np.abs(y).max() > 1


@pytest.mark.kernel_path
@pytest.mark.parametrize(("dtype", "out_dtype"), [(BF16, F32), (F32, BF16), (F16, F64), (F64, F16)], ids=describe)
def test_out_dtype_is_of_y_alone(backend, dtype, out_dtype):
    arrays = inputs(SWIGLU, (5, 40), dtype, dy=out_dtype, scale=F32)
    check(backend, SWIGLU, arrays, return_output=True, out_dtype=out_dtype.name)


@pytest.mark.parametrize(("dtype", "dy"), [(BF16, F16), (F16, F32), (F32, F64), (F64, BF16)], ids=describe)
def test_dy_of_any_float_dtype(backend, dtype, dy):
    check_backward(backend, SWIGLU, inputs(SWIGLU, (5, 40), dtype, dy=dy, scale=F32))


@pytest.mark.kernel_path
@pytest.mark.parametrize(
    ("wrt", "return_output"),
    [
        (("x",), False),
        (("up",), True),
        (("bias",), False),
        (("up_bias", "x"), False),
        (("row_scale",), False),
        (("row_scale", "bias", "up_bias"), True),
    ],
    ids=describe,
)
def test_wrt(backend, wrt, return_output):
    arrays = inputs(SWIGLU, (9, 40), separate=True, bias=F32, up_bias=F32, scale=F32)
    check_backward(backend, SWIGLU, arrays, wrt=wrt, return_output=return_output, limit=2)


@pytest.mark.parametrize("wrt", [("x",), ("bias",), ("row_scale",)], ids=describe)
def test_wrt_of_packed_x(backend, wrt):
    check_backward(backend, SWIGLU, inputs(SWIGLU, (9, 40), bias=F32, scale=F32), wrt=wrt)


def test_with_options_serves_both_passes_and_yields_to_the_call(backend):
    options = {"limit": 1.5, "interleave": 4, "alpha": 2.0}
    arrays, op = inputs(SWIGLU, (7, 40)), SWIGLU.op.with_options(**options)
    for override in ({}, {"limit": 3.0}, {"limit": None, "interleave": None}):
        expected = check(backend, SWIGLU, arrays, **(options | override))
        assert_same_bits(backend.get(forward(backend, op, arrays, **override)), expected["y"])
        assert_same_bits(download(backend, backward(backend, op, arrays, **override))["x"], expected["x"])
