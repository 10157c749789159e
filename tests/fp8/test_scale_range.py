"""The ends of the scales' range, where a GPU's subnormal numbers flush to 0, and scales as float8_e8m0fnu."""

import ml_dtypes
import numpy as np
import pytest

import cupy_act as ca
from tests.emulator.nvrtc import compile_for, kernels_of
from tests.fp8 import reference
from tests.fp8.checks import MX, SWIZZLED, TENSOR, download, put_codes
from tests.fp8.reference import CODES
from tests.support.backends import CuPy, Emulated, Jax, Torch
from tests.support.capsules import Handmade
from tests.support.cases import F32, normal
from tests.support.compare import assert_same_bits

E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
on_layouts = pytest.mark.parametrize("format", [MX, SWIZZLED], ids=["row_major", "swizzled"])


def every_code_under_every_byte(format):
    """Row i has the scale byte i."""
    data = np.tile(np.arange(256, dtype=np.uint8), (256, 1)).view(CODES[format.dtype])
    scale = np.arange(256, dtype=np.uint8).repeat(8).reshape(256, 8)
    if format.scale_layout == "swizzled":
        flat = np.zeros(reference.scale_shape(format, data.shape), np.uint8)
        flat[reference.swizzled_places(256, 8)] = scale
        return data, flat
    return data, scale


@np.errstate(over="ignore")
def assert_rounded_once(y, format, data, scale, flushes=False):
    exact = reference.dequantized(format, data, scale).astype(F32)
    if flushes:
        exact[abs(exact) < 2.0**-126] *= 0
    assert np.array_equal(np.isnan(y), np.isnan(exact))
    assert_same_bits(y[~np.isnan(exact)], exact[~np.isnan(exact)])


def put_e8m0(backend, scale):
    return backend.put(scale if isinstance(backend, CuPy) else scale.view(E8M0))  # CuPy has no float8


@pytest.mark.parametrize("layout", ["row_major", "swizzled"])
@pytest.mark.parametrize("dtype", CODES)
def test_every_scale_byte(backend, dtype, layout):
    format = ca.MXFP8(dtype, scale_layout=layout)
    data, scale = every_code_under_every_byte(format)
    y = backend.get(ca.Quantized(put_codes(backend, data), backend.put(scale), format=format).dequantize())
    assert y[0, data[0].astype(F32) == 256].tolist() == [2.0**-119]
    assert np.isnan(y[255]).all()
    assert_rounded_once(y, format, data, scale)


@pytest.mark.parametrize("block", [128, "row", "tensor"])
@pytest.mark.parametrize("value", [2.0**-149, 3e-42, 2.0**-127, 1.3 * 2.0**-126])
def test_subnormal_scales_and_results(backend, block, value):
    format, data = ca.FP8(block=block), np.arange(256, dtype=np.uint8).view(CODES["e4m3"]).reshape(2, 128)
    scale = np.full(reference.scale_shape(format, data.shape), value, F32)
    y = backend.get(ca.Quantized(put_codes(backend, data), backend.put(scale), format=format).dequantize())
    assert_rounded_once(y, format, data, scale)


def test_the_gpu_s_product_does_not_flush():
    """The emulator never flushes, so only the PTX can show this without a GPU."""
    data, scale = map(Emulated().put, every_code_under_every_byte(MX))
    (kernel,) = kernels_of(ca.Quantized(data, scale, format=MX).dequantize)
    ptx = compile_for(kernel, 90, ptx=True)[0]
    text = ptx.decode() if isinstance(ptx, bytes) else ptx
    assert "mul.rn.f32" in text
    assert ".ftz" not in text


@pytest.mark.parametrize(
    ("given", "used"),
    [(0, 2.0**-126), (2.0**-140, 2.0**-126), (2.0**-126, 2.0**-126), (2.0**126, 2.0**126), (2.0**127, 2.0**126)],
)
def test_a_quant_scale_array_is_brought_into_range(backend, given, used):
    x = np.array([[0, used, -2 * used, 3 * used]], F32)
    q = ca.identity.quantize(backend.put(x), format=TENSOR, quant_scale=backend.put(np.array(given, F32)))
    data, scale, _ = download(backend, q)
    assert (data.astype(F32).tolist(), float(scale)) == ([[0, 1, -2, 3]], used)


@on_layouts
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_block_that_is_not_finite_gets_the_byte_for_nan(backend, format, bad):
    x = np.ones((1, 64), F32)
    x[0, 40] = bad
    q = ca.identity.quantize(backend.put(x), format=format)
    assert backend.get(q.scale).ravel()[:2].tolist() == [119, 255]
    assert np.array_equal(backend.get(q.dequantize())[0], [1] * 32 + [np.nan] * 32, equal_nan=True)


def check_e8m0_is_read(backend, format):
    data, scale = every_code_under_every_byte(format)
    q = ca.Quantized(put_codes(backend, data), put_e8m0(backend, scale), format=format)
    flushes = isinstance(backend, Jax) and backend.jax.default_backend() == "cpu"  # XLA sets its threads so
    assert_rounded_once(backend.get(q.dequantize()), format, data, scale, flushes)


def check_e8m0_is_filled(backend, format):
    x = backend.put(normal((5, 200), spread=30))
    expected = backend.get(ca.identity.quantize(x, format=format).scale)
    scale = put_e8m0(backend, np.full_like(expected, 0x33))
    assert ca.identity.quantize(x, format=format, out=ca.Quantized(None, scale)).scale is scale
    assert_same_bits(backend.get(scale.view(backend.torch.uint8 if isinstance(backend, Torch) else np.uint8)), expected)


@on_layouts
def test_e8m0_scales(backend, format):
    check_e8m0_is_read(backend, format)
    check_e8m0_is_filled(backend, format)


@on_layouts
@pytest.mark.bridge
def test_e8m0_scales_in_the_other_frameworks(framework, format):
    check_e8m0_is_read(framework, format)
    if isinstance(framework, Torch):
        check_e8m0_is_filled(framework, format)


@on_layouts
def test_e8m0_scales_through_dlpack(format):
    data, scale = every_code_under_every_byte(format)
    assert_rounded_once(ca.Quantized(data, Handmade(scale, code=14), format=format).dequantize(), format, data, scale)
    x = normal((256, 256))
    ca.identity.quantize(x, format=format, out=ca.Quantized(None, Handmade(scale, code=14)))
    assert_same_bits(scale, ca.identity.quantize(x, format=format).scale)


def test_e8m0_is_for_mxfp8_s_scales_alone():
    x, format = np.ones((1, 32), F32), ca.FP8(block=32, pow2=True)
    scale = np.ones((1, 1), E8M0)
    with pytest.raises(TypeError, match="scale must have dtype float32, got float8_e8m0fnu"):
        ca.Quantized(x.astype(CODES["e4m3"]), scale, format=format).dequantize()
    with pytest.raises(TypeError, match=r"out\.scale must have dtype float32"):
        ca.identity.quantize(x, format=format, out=ca.Quantized(None, scale))
    with pytest.raises(TypeError, match=r"out\.data must have dtype float8_e4m3fn"):
        ca.identity.quantize(x, format=MX, out=ca.Quantized(x.astype(E8M0), None))
    with pytest.raises(TypeError, match="x must have dtype"):
        ca.silu(x.astype(E8M0))
