"""Random inputs: formats, ops, options, layouts, padding, widths and ranks."""

import itertools

import numpy as np
import pytest

import cupy_act as ca
from tests.fp8 import checks, reference
from tests.fp8.checks import (
    BLOCKS,
    FORMATS,
    MX,
    ROW,
    SWIZZLED,
    TENSOR,
    check,
    on_each_kernel,
    on_formats,
    poisoned,
    usual,
)
from tests.support.backends import NumPy
from tests.support.cases import BF16, F16, F32, F64, GATED, LAYOUTS, SILU, SUBJECTS, SWIGLU, UNARY, inputs, normal


@on_formats(kernel_paths=FORMATS.keys() - {"square-e5m2-pow2", "packed-128-e5m2", "mxfp4", "nvfp4"})
def test_every_format(backend, format):
    backend.poison_pool()
    checks.assert_dequantizes(backend, check(backend, SWIGLU, usual(), format))


@on_formats(*checks.DENSE)
@pytest.mark.bridge
def test_every_format_in_the_other_frameworks(framework, format):
    checks.assert_dequantizes(framework, check(framework, SWIGLU, usual(), format))


def _interleaved_experts(subject, slabs):
    arrays = inputs(subject, (11, 160), BF16, scale=F32, mask=bool)
    arrays |= {"group_sizes": np.array([4, 0, 5], np.int32), "bias": normal((3, 320))}
    return poisoned(arrays), {"interleave": 32, "limit": 1.5, "clamp_at": "before_bias"}


def _separate_slabs(subject, slabs):
    arrays = inputs(subject, (3, 6, 136) if slabs else (6, 136), F16, separate=True, up_bias=F16, scale=F16)
    arrays |= {"row_counts": np.array([6, 0, 2] if slabs else 4), "bias": normal((3, 136) if slabs else 136)}
    return poisoned(arrays), {"limit": 1.5, "clamp_at": "after_activation", "offset": 0.5}


def _pairs_in_a_slice(subject, slabs):
    arrays = inputs(subject, (7, 132), F32, bias=F32)
    arrays["x"] = LAYOUTS["column_slice"](arrays["x"])
    return arrays, {"interleave": 1, "gate_first": False, "limit": 2.0, "row_scale": -0.25}


def _shifted_doubles(subject, slabs):
    arrays = poisoned(inputs(subject, (2, 4, 131) if slabs else (4, 131), F64, scale=F64, mask=np.int32))
    return arrays | {"x": LAYOUTS["shifted"](arrays["x"])}, {}


def _transposed_unary(subject, slabs):
    arrays = inputs(subject, (2, 3, 4, 40) if slabs else (9, 40), F32, bias=BF16)
    return arrays | {"x": LAYOUTS["transposed"](arrays["x"]), "row_scale": np.array(3, F32)}, {}


def _grouped_unary(subject, slabs):
    return poisoned(inputs(subject, (9, 272), BF16) | {"group_sizes": np.array([0, 2, 4])}), {}


def _pairs():
    """Each kind of call meets each way of scaling, while the ops take turns."""
    gated, unary = itertools.cycle(GATED), itertools.cycle(UNARY)
    calls = [(call, gated) for call in (_interleaved_experts, _separate_slabs, _pairs_in_a_slice, _shifted_doubles)]
    calls += [(_transposed_unary, unary), (_grouped_unary, unary)]
    turns = (("128", "64-e5m2", "mx-e5m2"), ("column_major",), ("swizzled",), ("row", "row-e5m2-pow2"), ("tensor",))
    for turn, (call, ops) in enumerate(calls):
        for name, given in [*((names[turn % len(names)], None) for names in turns), ("tensor", 0.01)]:
            op = next(ops)
            marks = [pytest.mark.kernel_path] if call is _interleaved_experts else []
            label = f"{call.__name__[1:]}-{op}-{'given' if given else name}"
            yield pytest.param(call, SUBJECTS[op], FORMATS[name], given, id=label, marks=marks)


@pytest.mark.parametrize(("call", "subject", "format", "given"), list(_pairs()))
def test_ops_options_layouts_and_padding(backend, call, subject, format, given):
    arrays, options = call(subject, slabs=format != SWIZZLED)
    backend.poison_pool()
    check(backend, subject, arrays, format, given, **options)


@pytest.mark.bridge
@pytest.mark.parametrize("format", [MX, ROW, TENSOR], ids=["mx", "row", "tensor"])
def test_experts_in_the_other_frameworks(framework, format):
    arrays, options = _interleaved_experts(SWIGLU, slabs=True)
    check(framework, SWIGLU, arrays, format, **options)


@on_each_kernel
@pytest.mark.parametrize("width", [1, 33, 1368, 2731, 14336, 40000])
def test_widths(backend, format, width):
    arrays = usual((3,), width)
    arrays["x"][1, [width - 1, -1]] = 30  # the row's amax is in its very last column
    check(backend, SWIGLU, arrays, format)


@pytest.mark.kernel_path
def test_padding_among_rows_too_wide_for_registers(backend):
    check(backend, SILU, poisoned(inputs(SILU, (3, 70001), F16, mask=bool)), ROW)


@on_formats("column_major", "swizzled", "row", "tensor", "square", "packed", "nvfp4-swizzled")
@pytest.mark.parametrize("rows", [1, 63, 128, 129, 300])
def test_row_counts_around_the_tiles(backend, format, rows):
    backend.poison_pool()
    checks.assert_dequantizes(backend, check(backend, SWIGLU, usual((rows,)), format))


@on_formats("128", "row", "tensor", "mxfp4", "nvfp4")
@pytest.mark.parametrize("rows", [(), (2, 3), (2, 1, 3)], ids=["rank1", "rank3", "rank4"])
def test_ranks(backend, format, rows):
    checks.assert_dequantizes(backend, check(backend, SWIGLU, usual(rows), format))


@on_formats("128", "row", "tensor")
def test_rank_0(backend, format):
    checks.assert_dequantizes(backend, check(backend, SILU, {"x": np.array(-1.5, F32), "dy": np.ones(())}, format))


@on_formats("128", "column_major", "swizzled", "row", "tensor", "square", "packed", "mxfp4", "nvfp4-swizzled")
@pytest.mark.parametrize("shape", [(0, 200), (4, 0)])
def test_nothing_to_quantize(backend, format, shape):
    backend.poison_pool()
    q = check(backend, SWIGLU, usual(shape[:1], shape[1]), format)
    assert tuple(q.dequantize().shape) == shape


@on_each_kernel
def test_every_row_is_padding(backend, format):
    arrays = poisoned(inputs(SILU, (9, 272), BF16) | {"group_sizes": np.zeros(3, np.int64)})
    assert not backend.get(check(backend, SILU, arrays, format).dequantize()).any()


@on_formats("column_major", "packed")
@pytest.mark.parametrize(("rows", "strides"), [((5,), (1, 8)), ((8,), (1, 8)), ((2, 3, 5), (48, 16, 1, 8))])
def test_column_major_strides(backend, format, rows, strides):
    assert checks.strides_of(check(backend, SWIGLU, usual(rows), format).scale) == strides


@pytest.mark.parametrize(("rows", "width", "strides"), [((130,), 640, (8, 1)), ((2, 130), 200, (8, 4, 1))])
def test_the_rows_of_square_scales_are_a_multiple_of_four_apart(backend, rows, width, strides):
    q = check(backend, SWIGLU, usual(rows, width), checks.SQUARE)
    assert checks.strides_of(q.scale) == strides
    checks.assert_dequantizes(backend, q)


@pytest.mark.parametrize("width", [1, 32, 33, 96, 128, 129, 1000])
def test_packed_words_are_filled_with_zeros(backend, width):
    backend.poison_pool()
    checks.check_exactly(backend, checks.uneven((6, width)), checks.PACKED)


def test_the_first_packed_exponent_is_in_the_low_byte(backend):
    x = np.repeat(448 * 2.0 ** np.array([[0, 1, -1, 5, 2]]), 32, 1).astype(BF16)
    assert checks.check_exactly(backend, x, checks.PACKED)[1].view(np.uint32).tolist() == [[0x847E807F, 0x81]]


@pytest.mark.parametrize(
    "given",
    [
        2,
        np.float32(0.003),
        np.array([0.7], BF16),
        pytest.param(np.array(0.003, F32), marks=pytest.mark.kernel_path),
    ],
    ids=["int", "scalar", "one_value", "rank_0"],
)
def test_a_given_scale(backend, given):
    checks.assert_dequantizes(backend, check(backend, SWIGLU, usual(), TENSOR, given))


@on_each_kernel
def test_back_ends_agree_to_an_ulp_and_a_step(backend, format):
    x, host = normal((5, 200), spread=50), NumPy()
    (data, scale, _), (host_data, host_scale, _) = (checks.check_exactly(b, x, format) for b in (backend, host))
    bits, steps = f"i{scale.itemsize}", 0 if reference.is_pow2(format) else 1
    assert np.abs(scale.view(bits).astype(int) - host_scale.view(bits)).max() <= steps
    assert np.abs(data.view(np.uint8).astype(int) - host_data.view(np.uint8)).max() <= steps


def test_options_of_the_op_apply(backend):
    arrays, options = _pairs_in_a_slice(SWIGLU, slabs=False)
    op = ca.swiglu.with_options(**{name: value for name, value in options.items() if name != "row_scale"})
    q = checks.quantize(backend, op, arrays, BLOCKS, row_scale=options["row_scale"])
    checks.assert_right(backend, q, SWIGLU, arrays, **options)
