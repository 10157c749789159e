"""Formats as values, and what is refused."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest

import cupy_act as ca
from tests.fp8.checks import BLOCKS, COLUMN_MAJOR, FORMATS, MX, SWIZZLED, TENSOR, on_formats
from tests.support.cases import F16, F32, normal


def test_defaults():
    assert ca.FP8() == ca.FP8("e4m3", 128, False, 1e-10, "row_major")
    assert ca.MXFP8() == ca.MXFP8("e4m3", "row_major")
    assert (ca.MXFP4(), ca.NVFP4()) == (ca.MXFP4("row_major", "up"), ca.NVFP4("row_major"))


@on_formats()
def test_formats_are_immutable_values(format):
    for twin in (pickle.loads(pickle.dumps(format)), copy.deepcopy(format), eval(repr(format), vars(ca).copy())):
        assert (twin, hash(twin)) == (format, hash(format))
    assert sum(other == format for other in FORMATS.values()) == 1
    with pytest.raises(AttributeError):
        format.scale_layout = "swizzled"


def test_other_spellings_make_the_same_format():
    assert repr(ca.FP8(ml_dtypes.float8_e5m2, np.int64(64), np.True_)) == repr(ca.FP8("e5m2", 64, True))
    assert ca.MXFP8("float8_e4m3fn") == MX


def test_a_result_pickles():
    q = ca.identity.quantize(normal((4, 40)), format=SWIZZLED, transposed=ca.NVFP4())
    twin = pickle.loads(pickle.dumps(q))
    assert np.array_equal(twin.dequantize(), q.dequantize())
    assert np.array_equal(twin.transposed.dequantize(), q.transposed.dequantize())


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        *((ca.FP8, {"dtype": value}) for value in ("e3m4", "float16", None, 8, [], np.float32)),
        *((ca.FP8, {"block": value}) for value in (16, 0, -128, 128.5, True, None, "column", (1, 128), [128])),
        *((ca.FP8, {"amax_floor": value}) for value in (-1, np.nan, np.inf, 1e39, "1", None, np.ones(1))),
        *((ca.FP8, {"scale_layout": value}) for value in ("swizzled", "rows", None)),
        *((ca.FP8, {"block": block, "scale_layout": "column_major"}) for block in ("row", "tensor")),
        (ca.FP8, {"pow2": "yes"}),
        *((ca.FP8, {"block": value}) for value in ((64, 64), (128, 1), (128,), (128, 128, 128), ("row", 128))),
        (ca.FP8, {"scale_layout": "packed"}),
        *(
            (ca.FP8, {"block": block, "pow2": True, "scale_layout": "packed"})
            for block in ("row", "tensor", (128, 128))
        ),
        (ca.FP8, {"block": (128, 128), "scale_layout": "column_major"}),
        *((ca.MXFP4, {"rounding": value}) for value in ("nearest", None, True)),
        *((kind, {"scale_layout": value}) for kind in (ca.MXFP4, ca.NVFP4) for value in ("packed", "column_major", 1)),
        (ca.MXFP8, {"dtype": "e2m1"}),
        (ca.MXFP8, {"scale_layout": "column_major"}),
    ],
    ids=str,
)
def test_impossible_formats(kind, fields):
    with pytest.raises((TypeError, ValueError), match=f"^{kind.__name__}: {list(fields)[-1]}"):
        kind(**fields)


def _case(error, message, **changes):
    return pytest.param(error, message, changes, id=f"{message}-{'-'.join(changes)}")


def _of_tensor(error, message, **changes):
    return _case(error, message, **{"format": TENSOR, "scale": np.ones((), F32)} | changes)


@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        _case(TypeError, "format", format="e4m3"),
        _case(TypeError, "format", format=ca.FP8),
        _case(ValueError, r"out.data must have shape \(4, 200\)", data=np.ones((4, 400), np.uint8)),
        _case(TypeError, "out.data must have dtype", data=np.ones((4, 200), F16)),
        _case(TypeError, "out.data must have dtype", data=np.ones((4, 200), np.int8)),
        _case(ValueError, "out.data", data=np.lib.stride_tricks.as_strided(np.ones(200, np.uint8), (4, 200), (0, 1))),
        _case(ValueError, r"out.scale must have shape \(4, 2\)", scale=np.ones((4, 1), F32)),
        _case(TypeError, "out.scale must have dtype", scale=np.ones((4, 2), F16)),
        _case(TypeError, "out.scale must have dtype uint8", format=MX, scale=np.ones((4, 7), F32)),
        _case(ValueError, r"out.scale must have shape \(1024,\)", format=SWIZZLED, scale=np.ones(28, np.uint8)),
        _case(ValueError, "scale_layout.*rank 2", format=SWIZZLED, x=normal((2, 2, 400))),
        _case(ValueError, "scale_layout.*rank 2", format=COLUMN_MAJOR, x=normal(400)),
        _case(ValueError, "quant_scale", quant_scale=1.0),
        _case(ValueError, "quant_scale", quant_scale=np.ones((), F32)),
        _case(ValueError, "bias", bias=normal(399)),
        _case(ValueError, "limit", limit=0),
        _case(ValueError, "out_dtype", out_dtype="float32"),
        _case(ValueError, "save_input", save_input="e4m3"),
        _case(TypeError, "block", block=128),
        _of_tensor(ValueError, "keep", padding="keep"),
        _of_tensor(ValueError, "quant_scale", quant_scale=np.ones(2, F32)),
        *(_of_tensor(ValueError, "quant_scale", quant_scale=value) for value in (0, -1.0, np.nan, np.inf, 1e-45)),
    ],
)
def test_refused_before_any_write(backend, error, message, changes):
    usual = {"x": normal((4, 400)), "format": BLOCKS, "data": np.ones((4, 200), np.uint8), "scale": normal((4, 2))}
    given = backend.put_all(usual | changes)
    with pytest.raises(error, match=f"^swiglu: .*{message}"):
        ca.swiglu.quantize(given.pop("x"), out=ca.Quantized(given.pop("data"), given.pop("scale")), **given)
    backend.assert_unwritten()


def test_data_and_scale_must_not_overlap(backend):
    x, data = backend.put(normal((4, 400))), np.ones((4, 200), np.uint8)
    out = ca.Quantized(backend.put(data), backend.put(data.reshape(-1)[:28].reshape(4, 7)))
    with pytest.raises(ValueError, match="overlap"):
        ca.swiglu.quantize(x, format=MX, out=out)
    backend.assert_unwritten()


def test_out_is_a_quantized_and_keep_needs_it():
    x = normal((4, 400))
    with pytest.raises(TypeError, match=r"swiglu: out must be a cupy_act\.Quantized"):
        ca.swiglu.quantize(x, format=BLOCKS, out=(np.ones((4, 200), np.uint8), normal((4, 2))))
    with pytest.raises(ValueError, match="needs out"):
        ca.swiglu.quantize(x, format=BLOCKS, padding="keep")


@pytest.mark.parametrize(
    ("error", "message", "data", "scale", "format"),
    [
        (TypeError, "format", np.uint8, (4, 2), None),
        (TypeError, "data", F32, (4, 2), BLOCKS),
        (ValueError, "scale", np.uint8, (4, 1), BLOCKS),
        (TypeError, "scale", np.uint8, (4, 7), MX),
    ],
)
def test_dequantize_checks_its_parts(backend, error, message, data, scale, format):
    q = ca.Quantized(backend.put(np.ones((4, 200), data)), backend.put(normal(scale)), format=format)
    with pytest.raises(error, match=f"^dequantize: {message}"):
        q.dequantize()
