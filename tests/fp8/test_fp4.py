"""MXFP4 and NVFP4: torchao's bits, known values, the ends of the range, and two codes to a byte in any layout."""

import numpy as np
import pytest

import cupy_act as ca
from tests.fp8 import checks, reference
from tests.fp8.checks import MXFP4, NVFP4, check, check_exactly, download, on_formats, poisoned, uneven, usual
from tests.fp8.reference import CODES, E2M1
from tests.support.backends import Torch
from tests.support.cases import BF16, F16, F32, F64, LAYOUTS, SILU, SWIGLU, inputs, normal
from tests.support.compare import assert_same_bits, assert_within

DOWN = ca.MXFP4(rounding="down")
TIES = np.array([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], F32)


def for_torchao(dtype):
    """Random values over many binades, and then ties, zeros of both signs and a block of zeros."""
    x = np.ldexp(uneven((130, 192), F32), np.arange(130)[:, None] % 13 - 6)
    x[0], x[1], x[2, :32], x[2, 40] = np.tile(TIES, 24), -8 * np.tile(TIES, 24), 0, -0.0
    return x.astype(dtype)


def bytes_of(tensor):
    return tensor.contiguous().view(Torch("cpu").torch.uint8).numpy()


def assert_same_bytes(backend, q, scale, data):
    got_data, got_scale, _ = download(backend, q)
    assert_same_bits(got_scale.view(np.uint8).ravel(), bytes_of(scale).ravel(), "scale")
    assert_same_bits(got_data, bytes_of(data), "data")


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("format", [MXFP4, DOWN, ca.MXFP4("swizzled", "down")], ids=["up", "down", "swizzled"])
def test_mxfp4_has_the_bits_of_torchao(backend, format, dtype):
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    host, x = Torch("cpu"), for_torchao(dtype)
    mode = ScaleCalculationMode.RCEIL if format.rounding == "up" else ScaleCalculationMode.FLOOR
    theirs = to_mx(host.put(x), host.torch.float4_e2m1fn_x2, 32, mode, format.scale_layout == "swizzled")
    assert_same_bytes(backend, ca.identity.quantize(backend.put(x), format=format), *theirs)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("given", [None, 1.0, 0.0137])
def test_nvfp4_has_the_bits_of_torchao(backend, given, dtype):
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

    host, x = Torch("cpu"), for_torchao(dtype)
    outer = per_tensor_amax_to_scale(host.put(x).abs().max()) if given is None else host.torch.tensor(given)
    q = ca.identity.quantize(backend.put(x), format=NVFP4, quant_scale=given)
    assert_same_bits(backend.get(q.tensor_scale), outer.numpy())
    assert_same_bytes(backend, q, *nvfp4_quantize(host.put(x), 16, outer))


@pytest.mark.parametrize(("format", "given"), [(MXFP4, None), (NVFP4, 1)], ids=["mxfp4", "nvfp4"])
def test_ties_go_to_the_even_code_and_the_even_column_to_the_low_bits(backend, format, given):
    q = ca.identity.quantize(backend.put(np.concatenate([TIES, -TIES])[None]), format=format, quant_scale=given)
    assert backend.get(q.data).tolist() == [[0x07, 0x22, 0x44, 0x66, 0x8F, 0xAA, 0xCC, 0xEE]]


@pytest.mark.parametrize(
    ("value", "up", "down"),
    [(0, (0, 0), (0, 0)), (6, (127, 6), (127, 6)), (7.5, (128, 4), (127, 6)), (3, (126, 6), (126, 6))],
)
def test_mxfp4_rounds_its_exponent_as_asked(backend, value, up, down):
    for format, expected in ((MXFP4, up), (DOWN, down)):
        data, scale, _ = check_exactly(backend, np.full((1, 16), value, F32), format)
        assert (scale.item(), *set(reference.data_values(format, data).flat)) == expected


@pytest.mark.parametrize("format", [MXFP4, DOWN], ids=["up", "down"])
def test_mxfp4_over_the_whole_range(backend, format):
    """Each power of two, subnormal ones too, and both sides of where the scale doubles."""
    edge = np.float32(1.5)
    mantissas = np.array([1, np.nextafter(edge, 0), edge, np.nextafter(edge, 2), np.nextafter(np.float32(2), 0)], F32)
    x = np.zeros((260, 5, 32), F32)
    x[..., 7] = np.ldexp(mantissas, np.arange(-132, 128)[:, None]) * np.array([1, -1, 1, -1, 1], F32)
    check_exactly(backend, x.reshape(260, 160), format)


@pytest.mark.parametrize("exponent", [-125, -112, -100, 0, 100, 120])
def test_nvfp4_over_the_whole_range(backend, exponent):
    check_exactly(backend, np.ldexp(uneven((6, 64), F32), exponent), NVFP4)


def test_nvfp4_of_zeros(backend):
    q = ca.identity.quantize(backend.put(np.zeros((2, 16), F32)), format=NVFP4)
    data, scale, _ = download(backend, q)
    assert (set(data.flat), set(scale.astype(F32).flat), backend.get(q.tensor_scale)) == ({0}, {2.0**-6}, 1)


@pytest.mark.parametrize(
    "given",
    [1e-4, 1000, 2.0**-120, 2.0**117, np.array([0.02], BF16), np.array(0.003, F32)],
    ids=["saturates", "underflows", "least", "most", "one_value", "rank_0"],
)
def test_a_given_tensor_scale(backend, given):
    checks.assert_dequantizes(backend, check(backend, SWIGLU, usual(), NVFP4, given))


@pytest.mark.parametrize(("given", "used"), [(0, 2.0**-120), (1e-40, 2.0**-120), (3e38, 2.0**117)])
def test_an_array_outside_the_range_acts_as_its_end(backend, given, used):
    q = checks.quantize(backend, ca.swiglu, usual(), NVFP4, np.array(given, F32))
    checks.assert_right(backend, q, SWIGLU, usual(), used)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(("format", "given"), [(MXFP4, None), (DOWN, None), (NVFP4, 0.5)], ids=["up", "down", "nvfp4"])
def test_what_is_not_finite_gives_its_block_a_nan_scale(backend, format, given, bad):
    x = normal((3, 200))
    x[1, 133] = bad
    q = ca.identity.quantize(backend.put(x), format=format, quant_scale=given)
    hit = reference.amax(format, 1.0 * ~np.isfinite(x)) > 0
    assert np.array_equal(np.isnan(reference.scale_values(format, download(backend, q)[1], x.shape)), hit)
    assert np.array_equal(np.isnan(backend.get(q.dequantize())), reference.per_column(format, hit, 200))


def test_a_tensor_scale_that_is_nan_hides_nothing(backend):
    q = checks.quantize(backend, ca.swiglu, usual(), NVFP4, np.array(np.nan, F32))
    assert np.isnan(backend.get(q.dequantize())).all()


@on_formats("mxfp4", "nvfp4")
def test_every_byte_under_every_scale_dequantizes(backend, format):
    data, scale = np.tile(np.arange(256, dtype=np.uint8), (256, 1)), np.arange(256, dtype=np.uint8)[:, None]
    scale, outer = scale.repeat(512 // reference.block_of(format), 1), None
    if format == NVFP4:
        scale, outer = scale.view(CODES["e4m3"]), np.array(0.25, F32)
    q = ca.Quantized(
        backend.put(data), checks.put_codes(backend, scale), format=format, tensor_scale=backend.put(outer)
    )
    got = backend.get(q.dequantize())
    assert_within(got, reference.dequantized(format, data, scale, outer), 0)
    assert np.array_equal(got[0x48 if format == NVFP4 else 127, :32:2], E2M1)


@on_formats("mxfp4", "nvfp4-swizzled")
@pytest.mark.parametrize("width", [2, 14, 18, 34, 1370, 14336])
def test_widths(backend, format, width):
    arrays = usual((3,), width)
    arrays["x"][1, [width - 1, -1]] = 30
    checks.assert_dequantizes(backend, check(backend, SWIGLU, arrays, format))


@pytest.mark.parametrize(
    ("format", "dtype", "layout", "interleave"),
    [
        pytest.param(MXFP4, BF16, "shifted", 3, marks=pytest.mark.kernel_path),
        (NVFP4, F16, "odd_pitch", 1),
        (MXFP4, F32, "gaps", 2),
        (NVFP4, F64, "reversed", 5),
        (NVFP4, BF16, "column_slice", 75),
        (MXFP4, BF16, "transposed", None),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, ca.MXFP4 | ca.NVFP4) else str(value),
)
def test_a_byte_s_two_columns_need_not_be_neighbours_in_x(backend, format, dtype, layout, interleave):
    arrays = poisoned(inputs(SWIGLU, (2, 9, 150), dtype, bias=F32, scale=F32, mask=bool))
    check(backend, SWIGLU, arrays | {"x": LAYOUTS[layout](arrays["x"])}, format, interleave=interleave)


@on_formats("mxfp4", "nvfp4", "packed", "square")
def test_every_row_is_padding(backend, format):
    arrays = poisoned(inputs(SILU, (9, 272), BF16) | {"group_sizes": np.zeros(3, np.int64)})
    assert not backend.get(check(backend, SILU, arrays, format).dequantize()).any()
