"""`backward` with a format: dx is quantised, and every other gradient is summed before that rounding."""

import numpy as np
import pytest

import cupy_act as ca
from tests.fp8 import checks, reference
from tests.fp8.cases import groups, masked, on_calls
from tests.fp8.checks import BLOCKS, COLUMN_MAJOR, FORMATS, ROW, check_backward, on_pairs, usual
from tests.support.cases import BF16, F32, SILU, SWIGLU, describe, inputs
from tests.support.checks import backward


@on_pairs(
    *FORMATS,
    *("column_major+column_major", "swizzled+swizzled", "row+row", "tensor+tensor", "square+square", "packed+packed"),
    *("mxfp4+mxfp4", "nvfp4+nvfp4-swizzled", "row+128", "128+row"),
    kernel_paths=("column_major", "row", "nvfp4-swizzled", "column_major+column_major"),
)
def test_every_format(backend, format, transposed):
    """The halves of dx meet between two blocks, as in most models."""
    backend.poison_pool()
    arrays = usual((134 if transposed or reference.is_square(format) else 9,), 256)
    checks.assert_dequantizes(backend, check_backward(backend, SWIGLU, arrays, format, transposed).x)


@on_pairs("128", "row", "nvfp4", "128+128", "square+mxfp4", "tensor+row")
@pytest.mark.bridge
@pytest.mark.thorough(one_in=2)
def test_the_other_frameworks(framework, format, transposed):
    subject, arrays, options = groups()
    check_backward(framework, subject, arrays, format, transposed, return_output=True, **options)


@on_calls(
    {
        "masked": "128 row mxfp4 128+128 row+row square+square",
        "groups": "mx-e5m2 tensor column_major+column_major nvfp4+nvfp4 row+row",
        "slabs": "packed row tensor mxfp4+mxfp4 tensor+tensor square",
        "parameters": "64-e5m2 row 128+128 square+row",
        "defined": "nvfp4 128+mxfp4",
        "shifted_doubles": "128 row swizzled+swizzled",
        "column_major": "128 128+128",
    },
    kernel_paths=("groups-column_major+column_major", "slabs-tensor", "defined-128+mxfp4"),
)
def test_ops_options_layouts_and_padding(backend, call, format, transposed):
    subject, arrays, options = call()
    backend.poison_pool()
    check_backward(backend, subject, arrays, format, transposed, **options)


@on_pairs("128", "mxfp4", "column_major+column_major")
@pytest.mark.parametrize(
    ("width", "options"),
    [
        (192, {}),
        (75, {}),
        (128, {"gate_first": False}),
        (256, {"interleave": 128, "gate_first": False}),
        (192, {"interleave": 32}),
        (144, {"interleave": 24, "gate_first": False}),
        (75, {"interleave": 3}),
        (136, {"interleave": 1, "gate_first": False}),
    ],
    ids=describe,
)
def test_blocks_run_over_the_columns_of_a_packed_dx_as_they_lie(backend, format, transposed, width, options):
    arrays = usual((130 if transposed else 5,), width)
    check_backward(backend, SWIGLU, arrays, format, transposed, **options)


@on_pairs("128", "row", "128+128")
@pytest.mark.parametrize(
    ("wrt", "return_output"),
    [(("x",), True), (("up", "bias"), False), (("row_scale", "up_bias"), True), (None, True)],
    ids=describe,
)
def test_some_of_the_results(backend, format, transposed, wrt, return_output):
    arrays = inputs(SWIGLU, (6, 136), BF16, separate=True, bias=BF16, up_bias=F32, scale=F32)
    check_backward(backend, SWIGLU, arrays, format, transposed, wrt=wrt, return_output=return_output)


@on_pairs("tensor", "nvfp4", "tensor+nvfp4")
@pytest.mark.parametrize("given", [None, 0.02, np.array(0.003, F32)], ids=["computed", "number", "array"])
def test_dx_and_dup_have_a_scale_and_an_amax_each(backend, format, transposed, given):
    check_backward(backend, SWIGLU, inputs(SWIGLU, (6, 136), BF16, separate=True), format, transposed, given)


@pytest.mark.parametrize("width", [1, 33, 2731, 4096, 8200, pytest.param(20001, marks=pytest.mark.kernel_path)])
def test_rows_of_any_width(backend, width):
    arrays = usual((3,), width)
    arrays["dy"][1, -1] = arrays["dy"][2, 0] = 300
    check_backward(backend, SWIGLU, arrays, ROW)


@on_pairs("128", "row", "128+128", kernel_paths=("128+128",))
@pytest.mark.parametrize("shape", [(1100, 16), (3, 9000)], ids=describe)
def test_sums_that_span_many_tiles(backend, format, transposed, shape):
    arrays = inputs(SILU, shape, BF16, bias=F32) | {"row_scale": np.array(0.5, F32)}
    check_backward(backend, SILU, arrays, format, transposed)


@on_pairs("column_major", "row", "tensor", "square+square", "row+row", "nvfp4+mxfp4")
@pytest.mark.parametrize("shape", [(0, 256), (4, 0)], ids=describe)
def test_nothing_to_quantize(backend, format, transposed, shape):
    backend.poison_pool()
    check_backward(backend, SWIGLU, inputs(SWIGLU, shape, BF16, bias=F32, scale=F32), format, transposed)


@on_pairs("128", "row", "tensor", "mxfp4")
@pytest.mark.parametrize("rows", [(), (2, 1, 3)], ids=describe)
def test_ranks(backend, format, transposed, rows):
    check_backward(backend, SWIGLU, usual(rows, 256), format)


@on_pairs("128", "row", "column_major+column_major")
def test_x_saved_as_fp8(backend, format, transposed):
    arrays = usual((6,), 256)
    codes = arrays["x"].astype(reference.CODES["e4m3"])
    given = arrays | {"x": checks.put_codes(backend, codes)}
    grads = backward(backend, ca.swiglu, given, format=format, transposed=transposed, save_input="e4m3")
    checks.assert_gradients(backend, grads, SWIGLU, arrays | {"x": codes.astype(BF16)})


@on_pairs("column_major", "row", "mxfp4", "column_major+column_major", "row+row", "square+square", "nvfp4+nvfp4")
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_in_dy_stays_so(backend, format, transposed, bad):
    arrays = usual((134,), 256)
    arrays["dy"][131, 133] = bad
    grads = backward(backend, ca.swiglu, arrays, format=format, transposed=transposed)
    assert not np.isfinite(checks.stored_values(backend, grads.x)[131, [133, 389]]).any()
    assert (
        transposed is None or not np.isfinite(checks.stored_values(backend, grads.x.transposed)[[133, 389], 131]).any()
    )
    assert np.flatnonzero(~np.isfinite(backend.get(grads.row_scale))).tolist() == [131]


def test_a_second_call_gives_the_same_bits(backend):
    subject, arrays, options = masked()
    first, second = (backward(backend, subject.op, arrays, format=BLOCKS, transposed=BLOCKS, **options) for _ in "12")
    for name in ("bias", "row_scale"):
        assert backend.get(getattr(first, name)).tobytes() == backend.get(getattr(second, name)).tobytes()


def test_a_format_does_not_stick_to_the_next_call(backend):
    arrays = usual((9,), 256)
    for format in (COLUMN_MAJOR, None, ROW, COLUMN_MAJOR):
        assert getattr(backward(backend, ca.swiglu, arrays, format=format).x, "format", None) == format
