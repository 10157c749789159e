"""`.quantize` of `permute` and of the RMS norms."""

import numpy as np
import pytest

import cupy_act as ca
from tests.deltanet import cases as deltanet
from tests.fp8 import checks
from tests.fp8.checks import FORMATS, on_formats
from tests.fp8.steps import check_norm, check_permute, permute, permuted, permuting
from tests.support.cases import F16, F32, F64, LAYOUTS, UNARY, describe

MAIN = ("column_major", "row", "tensor", "square", "nvfp4")


@on_formats(kernel_paths=("column_major", "row", "nvfp4-swizzled"))
def test_permute_in_every_format(backend, format):
    checks.assert_dequantizes(backend, check_permute(backend, permuting(), format))


@on_formats(*MAIN)
@pytest.mark.parametrize(("dtype", "layout"), [(F16, "shifted"), (F64, "transposed")], ids=str)
def test_permute_of_a_row_for_each_choice(backend, format, dtype, layout):
    arrays = permuting("permute each choice", width=34, dtype=dtype)
    check_permute(backend, arrays | {"x": LAYOUTS[layout](arrays["x"])}, format)


@on_formats(*MAIN)
@pytest.mark.parametrize(
    "sizes", [{"dropped": 1}, {"tokens": 0}, {"tokens": 0, "align": 1}, {"width": 0}, {"align": 128}], ids=describe
)
def test_permute_with_few_rows_that_have_a_choice(backend, format, sizes):
    check_permute(backend, permuting(**sizes), format)


def test_permute_of_rows_too_wide_for_registers(backend):
    check_permute(backend, permuting(tokens=2, width=40000, experts=2, align=2), checks.ROW)


@on_formats("column_major", "row")
@pytest.mark.parametrize("backend", ["emulated", pytest.param("cupy", marks=pytest.mark.gpu)], indirect=True)
def test_a_row_out_of_range_is_dropped_on_the_gpu(backend, format):
    arrays = permuting()
    wild = np.resize(np.array([len(arrays["choices"]), -2, 2**31 - 1, -(2**31)], np.int32), arrays["rows"].shape)
    given = backend.put_all(arrays | {"rows": np.where(arrays["rows"] < 0, wild, arrays["rows"])})
    checks.assert_of(backend, permute(given, format=format), permuted(arrays))


@on_formats(kernel_paths=("column_major", "square"))
def test_rms_norm_in_every_format(backend, format):
    checks.assert_dequantizes(backend, check_norm(backend, deltanet.ungated((134, 200)), format))


NORMS = {
    "gated": lambda: deltanet.rms((2, 5, 136), F16).using(activation=UNARY["sigmoid"], weight_offset=1.0),
    "grouped": lambda: deltanet.grouped((35, 4, 72)),
    "no_weight": lambda: deltanet.ungated((3, 34), F64).having(weight=None).using(eps=0.5),
    "wide": lambda: deltanet.mamba((2, 33000)),
    "transposed": lambda: deltanet.rms((130, 72)).stored(LAYOUTS["transposed"]),
    "shifted": lambda: deltanet.ungated((3, 2050), F32).stored(LAYOUTS["shifted"]),
}


@pytest.mark.parametrize(
    ("name", "format"),
    [
        pytest.param(name, FORMATS[format], id=f"{name}-{format}", marks=[pytest.mark.kernel_path] * is_path)
        for name in NORMS
        for format in MAIN
        for is_path in [(name, format) == ("wide", "row")]
    ],
)
def test_norms_of_every_kind(backend, name, format):
    check_norm(backend, NORMS[name](), format)


@on_formats(*MAIN)
@pytest.mark.parametrize("shape", [(0, 200), (4, 0)], ids=describe)
def test_nothing_to_normalise(backend, format, shape):
    check_norm(backend, deltanet.ungated(shape), format)


@on_formats("128", "row", "mxfp4")
def test_a_nan_spoils_its_row_alone(backend, format):
    case = deltanet.ungated((134, 200))
    case.arrays["x"][5, 7] = np.nan
    y = checks.stored_values(backend, ca.rms_norm.quantize(**backend.put_all(case.inputs), format=format))
    assert np.array_equal(np.isfinite(y), np.broadcast_to(np.arange(134)[:, None] != 5, y.shape))


@pytest.mark.parametrize(
    ("name", "given", "layout"),
    [("tensor", 0.02, "odd_pitch"), ("nvfp4", np.array(0.003, F32), "gaps"), ("packed", None, "transposed")],
    ids=["tensor", "nvfp4", "packed"],
)
@pytest.mark.parametrize("op", ["permute", "norm"])
def test_a_given_scale_and_buffers(backend, op, name, given, layout):
    if op == "permute":
        check_permute(backend, permuting(), FORMATS[name], given, LAYOUTS[layout])
    else:
        check_norm(backend, deltanet.rms((6, 200)), FORMATS[name], given, LAYOUTS[layout])


@on_formats("128", "row", "square", "nvfp4-swizzled")
@pytest.mark.bridge
def test_the_other_frameworks(framework, format):
    check_permute(framework, permuting(), format)
    check_norm(framework, deltanet.mamba((6, 200)), format)
