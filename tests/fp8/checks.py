"""Quantises on a back end and holds the result to the reference."""

import numpy as np
import pytest

import cupy_act as ca
from tests.fp8 import reference
from tests.fp8.reference import CODES
from tests.support.backends import CuPy, Torch
from tests.support.bounded import SINGLE, Bounded
from tests.support.checks import without_dy
from tests.support.compare import assert_within, ulp
from tests.support.reference import live_rows_and_experts

BLOCKS, ROW, TENSOR = ca.FP8(), ca.FP8(block="row"), ca.FP8(block="tensor")
COLUMN_MAJOR, MX, SWIZZLED = ca.FP8(scale_layout="column_major"), ca.MXFP8(), ca.MXFP8(scale_layout="swizzled")

FORMATS = {
    "128": BLOCKS,
    "64-e5m2": ca.FP8("e5m2", 64),
    "32-pow2": ca.FP8(block=32, pow2=True),
    "column_major": COLUMN_MAJOR,
    "row": ROW,
    "row-e5m2-pow2": ca.FP8("e5m2", "row", pow2=True),
    "tensor": TENSOR,
    "tensor-e5m2-pow2": ca.FP8("e5m2", "tensor", pow2=True),
    "mx-e5m2": ca.MXFP8("e5m2"),
    "swizzled": SWIZZLED,
}


def on_formats(*names):
    return pytest.mark.parametrize("format", [pytest.param(FORMATS[name], id=name) for name in names or FORMATS])


on_each_kernel = on_formats("128", "swizzled", "row", "tensor")


def put_codes(backend, codes):
    return backend.put(codes.view(np.uint8) if isinstance(backend, CuPy) else codes)


def get_codes(backend, data, dtype="e4m3"):
    """`data` must have the framework's float8 dtype, or be uint8 in CuPy."""
    wanted = "uint8" if isinstance(backend, CuPy) else CODES[dtype].name
    assert str(data.dtype).removeprefix("torch.") == wanted
    return backend.get(data.view(backend.torch.uint8) if isinstance(backend, Torch) else data).view(CODES[dtype])


def download(backend, q):
    """data, scale and amax."""
    assert isinstance(q, ca.Quantized)
    seen = None if q.amax is None else backend.get(q.amax)
    return get_codes(backend, q.data, q.format.dtype), backend.get(q.scale), seen


def quantize(backend, op, arrays, format, quant_scale=None, **keywords):
    given = backend.put_all(without_dy(arrays))
    x, up = given.pop("x"), given.pop("up", None)
    return op.quantize(x, up, format=format, quant_scale=backend.put(quant_scale), **given, **keywords)


def live_rows(arrays):
    padding = {name: arrays.get(name) for name in ("row_mask", "group_sizes", "row_counts")}
    return live_rows_and_experts(arrays["x"].shape, **padding)[0]


def assert_right(backend, q, subject, arrays, quant_scale=None, **options):
    y = subject.expected(arrays, **options)["y"]
    given = None if quant_scale is None else float(np.asarray(quant_scale).reshape(()))
    keeps = options.get("padding") == "keep"
    reference.assert_quantized(q.format, *download(backend, q), y, given=given, live=live_rows(arrays), keeps=keeps)


def check(backend, subject, arrays, format, quant_scale=None, **options):
    q = quantize(backend, subject.op, arrays, format, quant_scale, **options)
    assert q.format == format
    assert_right(backend, q, subject, arrays, quant_scale, **options)
    backend.assert_unwritten()
    return q


def check_exactly(backend, x, format):
    """`identity` has no arithmetic to allow for."""
    results = download(backend, ca.identity.quantize(backend.put(x), format=format))
    reference.assert_quantized(format, *results, Bounded.load(x, SINGLE))
    return results


def assert_dequantizes(backend, q):
    y, exact = backend.get(q.dequantize()), reference.dequantized(q.format, *download(backend, q)[:2])
    assert y.dtype == np.float32
    assert_within(y, exact, ulp(exact, np.float32) / 2, "dequantize")
