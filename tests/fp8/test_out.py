"""The caller's buffers."""

import numpy as np
import pytest

import cupy_act as ca
from tests.fp8 import checks, reference
from tests.fp8.cases import masked
from tests.fp8.checks import BLOCKS, FILL, FORMATS, TENSOR, Buffers, on_formats, on_pairs, usual
from tests.support.backends import Torch
from tests.support.cases import BF16, F32, LAYOUTS, SWIGLU, blank, inputs
from tests.support.checks import backward
from tests.support.compare import assert_same_bits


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


@pytest.mark.parametrize(
    ("name", "other", "layout"),
    [
        ("mxfp4", None, "gaps"),
        ("nvfp4-swizzled", None, "shifted"),
        ("packed", None, "odd_pitch"),
        ("square", None, "reversed"),
        pytest.param("packed", "mxfp4", "odd_pitch", marks=pytest.mark.kernel_path),
        ("128", "128", "transposed"),
        ("swizzled", "packed", "reversed"),
        ("nvfp4", "nvfp4", "gaps"),
        ("row", "row", "column_slice"),
        ("square", "tensor", "shifted"),
    ],
)
@pytest.mark.parametrize("method", ["quantize", "backward"])
def test_any_strides_in_both_directions(backend, method, name, other, layout):
    arrays, format, transposed = usual((134,), 136), FORMATS[name], FORMATS.get(other)
    given = Buffers(backend, arrays["dy" if method == "quantize" else "x"].shape, format, transposed, LAYOUTS[layout])
    if method == "quantize":
        q = checks.check(backend, SWIGLU, arrays, format, transposed=transposed, buffers=given)
    else:
        grads = backward(backend, ca.swiglu, arrays, format=format, transposed=transposed, out=ca.Grads(x=given.out))
        checks.assert_gradients(backend, grads, SWIGLU, arrays)
        backend.assert_unwritten(but=given.views)
        q = grads.x
    given.assert_returned(q)
    checks.assert_dequantizes(backend, q)


def assert_kept(backend, q, padding):
    data, scale, _ = checks.download(backend, q)
    scale = scale.view(f"u{scale.itemsize}")
    if q.format.scale_layout == "swizzled":
        width = reference.data_values(q.format, data).shape[1]
        scale = scale[reference.swizzled_places(len(data), reference.blocks_in(q.format, width))]
    for array in (data, scale):
        assert set(reference.as_rows(array)[padding].tobytes()) == {FILL}


@on_pairs("mxfp4", "packed", "nvfp4-swizzled", "128+128", "mxfp4+row", "row+square", kernel_paths=("mxfp4",))
@pytest.mark.parametrize(
    "padding", [{"row_counts": np.array(5)}, {"group_sizes": np.array([3, 0, 126])}], ids=["slab", "groups"]
)
def test_kept_padding_rows_are_zeros_in_the_transposed_copy(backend, format, transposed, padding):
    arrays, scale = checks.poisoned(usual((260,), 136) | padding), 0.02 if reference.is_nv(format) else None
    given = Buffers(backend, (260, 136), format, transposed)
    q = checks.check(backend, SWIGLU, arrays, format, scale, transposed, given, padding="keep")
    assert_kept(backend, q, ~checks.live_rows(arrays))


@on_pairs("column_major", "row", "mxfp4", "packed+128")
def test_backward_keeps_padding_rows(backend, format, transposed):
    subject, arrays, options = masked()
    given, dbias = Buffers(backend, arrays["x"].shape, format, transposed), blank(arrays["bias"].shape, BF16)
    out, options = ca.Grads(x=given.out, bias=backend.put(dbias)), options | {"padding": "keep"}
    grads = backward(backend, subject.op, arrays, format=format, transposed=transposed, out=out, **options)
    assert grads.bias is out.bias
    checks.assert_gradients(backend, grads, subject, arrays, **options)
    assert_kept(backend, grads.x, ~checks.live_rows(arrays))
    backend.assert_unwritten(but=[*given.views, dbias])


def test_a_transposed_copy_that_is_not_in_out_is_still_made(backend):
    given = Buffers(backend, (134, 136), BLOCKS)
    checks.check(backend, SWIGLU, usual((134,), 136), BLOCKS, transposed=BLOCKS, buffers=given)


@on_pairs("128", "128+128")
def test_dx_may_overwrite_x(backend, format, transposed):
    arrays = usual((134,), 136)
    data = arrays["x"].view(np.uint8).reshape(-1)[-134 * 272 :].reshape(134, 272)
    out = ca.Grads(x=ca.Quantized(checks.put_codes(backend, data.view(reference.CODES["e4m3"])), None))
    grads = backward(backend, ca.swiglu, arrays, format=format, transposed=transposed, out=out)
    checks.assert_gradients(backend, grads, SWIGLU, arrays)


@on_pairs("nvfp4+nvfp4", "tensor+nvfp4")
def test_a_tensor_scale_serves_as_the_next_call_s(backend, format, transposed):
    arrays = usual((134,), 136)
    q = checks.check(backend, SWIGLU, arrays, format, transposed=transposed)
    scale, smaller = backend.get(q.transposed.tensor_scale), arrays | {"row_scale": arrays["row_scale"] / 8}
    checks.quantize(backend, ca.swiglu, smaller, format, q.transposed.tensor_scale, transposed=transposed, out=q)
    checks.assert_right(backend, q, SWIGLU, smaller, scale)
