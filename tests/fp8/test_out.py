"""The caller's buffers."""

import numpy as np
import pytest

import cupy_act as ca
from tests.fp8 import checks, reference
from tests.fp8.checks import BLOCKS, FORMATS, TENSOR, on_formats
from tests.support.backends import Torch
from tests.support.cases import BF16, F32, LAYOUTS, SWIGLU, inputs
from tests.support.compare import assert_same_bits

FILL = 0x33


def buffers(format, shape):
    data = np.full(shape, FILL, np.uint8)
    return data, np.full(reference.scale_shape(format, shape), FILL, np.uint8 if reference.is_mx(format) else F32)


def fill(backend, arrays, format, data, scale, **options):
    out = ca.Quantized(checks.put_codes(backend, data.view(reference.CODES[format.dtype])), backend.put(scale))
    given = out.data, out.scale
    q = checks.quantize(backend, ca.swiglu, arrays, format, out=out, **options)
    assert (q.data is given[0], q.scale is given[1], q.format) == (True, True, format)
    checks.assert_right(backend, q, SWIGLU, arrays, **options)
    backend.assert_unwritten(but=(data, scale))
    return q


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("128", "column_slice"),
        pytest.param("128", "odd_pitch", marks=pytest.mark.kernel_path),
        ("column_major", "reversed"),
        ("mx-e5m2", "transposed"),
        pytest.param("swizzled", "gaps", marks=pytest.mark.kernel_path),
        ("swizzled", "reversed_rows"),
        ("row", "shifted"),
        ("row", "gaps"),
        ("tensor", "odd_pitch"),
    ],
)
def test_any_strides(backend, name, layout):
    format = FORMATS[name]
    shape = (5, 200) if name in ("swizzled", "row") else (2, 3, 200)
    views = [LAYOUTS[layout](buffer) if buffer.ndim else buffer for buffer in buffers(format, shape)]
    if isinstance(backend, Torch) and layout.startswith("reversed"):
        views = [view.copy() for view in views]  # PyTorch has no negative strides
    checks.assert_dequantizes(backend, fill(backend, inputs(SWIGLU, shape, BF16, scale=F32), format, *views))


@on_formats("column_major", "swizzled", "row")
@pytest.mark.parametrize("padding", ["zero", "keep"])
def test_padding_rows_of_data_and_scales(backend, format, padding):
    arrays = inputs(SWIGLU, (7, 200), BF16, mask=bool) | {"row_counts": np.array(5, np.int32)}
    q = fill(backend, arrays, format, *buffers(format, (7, 200)), padding=padding)
    (data, scale, _), rows = checks.download(backend, q), ~checks.live_rows(arrays)
    scale = scale[reference.swizzled_places(7, 7)] if format.scale_layout == "swizzled" else scale
    assert set(data.view(np.uint8)[rows].flat) == {FILL if padding == "keep" else 0}
    assert set((scale[rows] == FILL).flat) == {padding == "keep"}


def test_a_scale_that_is_not_in_out_is_still_written(backend):
    arrays, (data, _) = inputs(SWIGLU, (7, 200), BF16, mask=bool), buffers(BLOCKS, (7, 200))
    backend.poison_pool()
    q = checks.quantize(backend, ca.swiglu, arrays, BLOCKS, out=ca.Quantized(backend.put(data), None), padding="keep")
    assert (backend.get(q.data)[1] == FILL).all()
    reference.assert_between(backend.get(q.scale), 2.0**-126, 1, "scale")


def test_data_may_overwrite_x(backend):
    arrays = inputs(SWIGLU, (40, 200), BF16, scale=F32)
    data = arrays["x"].view(np.uint8).reshape(-1)[-8000:].reshape(40, 200)
    fill(backend, arrays, BLOCKS, data, buffers(BLOCKS, (40, 200))[1])


def test_a_result_serves_as_the_next_call_s_scale_and_buffers(backend):
    arrays = inputs(SWIGLU, (5, 200), BF16, scale=F32)
    q = checks.check(backend, SWIGLU, arrays, TENSOR)
    scale, smaller = backend.get(q.scale), arrays | {"row_scale": arrays["row_scale"] / 8}
    given = backend.put_all(smaller)
    ca.swiglu.quantize(given["x"], row_scale=given["row_scale"], format=TENSOR, quant_scale=q.scale, out=q)
    assert_same_bits(backend.get(q.scale), scale)
    checks.assert_right(backend, q, SWIGLU, smaller, scale)
