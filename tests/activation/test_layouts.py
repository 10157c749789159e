"""Where the numbers are in memory never changes a result."""

import numpy as np
import pytest

from tests.support.cases import (
    BF16,
    F16,
    F32,
    F64,
    LAYOUTS,
    SILU,
    SUBJECTS,
    SWIGLU,
    column_slice,
    describe,
    inputs,
    normal,
    permuted,
    shifted,
    stepped,
)
from tests.support.checks import backward, check, check_backward, download
from tests.support.compare import assert_same_bits


def full(shape, dtype=BF16, subject=SWIGLU, **more):
    return inputs(subject, shape, dtype, bias=F32, scale=F32, **more)


@pytest.mark.kernel_path
@pytest.mark.parametrize(
    ("dtype", "columns", "options"),
    [
        (BF16, 96, {"gate_first": False}),
        (BF16, 96, {"interleave": 1}),
        (BF16, 96, {"interleave": 1, "gate_first": False}),
        (F16, 33, {"interleave": 1}),
        (F32, 34, {"interleave": 1, "gate_first": False}),
        (F64, 6, {"interleave": 1}),
        (BF16, 96, {"interleave": 2}),
        (BF16, 96, {"interleave": 3, "gate_first": False}),
        (F32, 96, {"interleave": 4}),
        (BF16, 96, {"interleave": 24}),
        (BF16, 96, {"interleave": 32}),
        (F32, 96, {"interleave": 32, "gate_first": False}),
        (BF16, 96, {"interleave": 96}),
    ],
    ids=describe,
)
def test_packed(backend, dtype, columns, options):
    check(backend, SWIGLU, full((5, columns), dtype), limit=2, **options)


@pytest.mark.parametrize("layout", ["shifted", "odd_pitch", "reversed"])
@pytest.mark.parametrize("interleave", [1, 32])
def test_interleaved_and_strided(backend, interleave, layout):
    arrays = full((5, 96))
    check(backend, SWIGLU, arrays | {"x": LAYOUTS[layout](arrays["x"])}, limit=2, interleave=interleave)


@pytest.mark.kernel_path
@pytest.mark.parametrize("layout", ["column_slice", "odd_pitch", "transposed"])
def test_gate_and_up_have_their_own_strides(backend, layout):
    arrays = full((5, 40), separate=True, up_bias=F32)
    check(backend, SWIGLU, arrays | {"up": LAYOUTS[layout](arrays["up"])}, limit=2)


def test_gate_and_up_from_one_buffer(backend):
    arrays = inputs(SWIGLU, (5, 40))
    x = arrays["x"]
    for gate, up in [(x[:, 40:], x[:, :40]), (x[:, ::2], x[:, 1::2]), (x[:, :40], x[:, :40])]:
        check(backend, SWIGLU, arrays | {"x": gate, "up": up})


@pytest.mark.kernel_path
@pytest.mark.parametrize("columns", [1, 8, 15, 33, 264, 1234, 2048, 3420, 14336])
def test_widths(backend, columns):
    check(backend, SWIGLU, full((3, columns)), limit=2)


@pytest.mark.kernel_path
@pytest.mark.parametrize(("dtype", "columns"), [(F16, 15), (F32, 1234), (F64, 264), (BF16, 4104)], ids=describe)
def test_unary_widths(backend, dtype, columns):
    check(backend, SILU, full((3, columns), dtype, SILU))


@pytest.mark.kernel_path
@pytest.mark.parametrize("columns", [8, 1023, 2048, 8200])
def test_widths_without_bias(backend, columns):
    check(backend, SWIGLU, inputs(SWIGLU, (5, columns), BF16, scale=F32))


@pytest.mark.parametrize("shape", [(2, 131072), (1, 70001), (262141, 1), (4099, 24), (601, 264)], ids=describe)
def test_more_than_one_block_can_take(backend, shape):
    check(backend, SWIGLU, full(shape), limit=2)


@pytest.mark.kernel_path
@pytest.mark.parametrize("shape", [(1031, 8), (301, 33), (67, 1032)], ids=describe)
def test_sums_of_several_partials(backend, shape):
    arrays = full(shape, F32, mask=bool)
    first = check_backward(backend, SWIGLU, arrays)
    for name, again in download(backend, backward(backend, SWIGLU.op, arrays)).items():
        assert_same_bits(again, first[name], name)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["x", "dy", "bias", "row_scale", "row_mask"])
@pytest.mark.thorough(cover=True)
def test_one_strided_argument(backend, name, layout):
    arrays = full((6, 16), mask=np.int32)
    check(backend, SWIGLU, arrays | {name: LAYOUTS[layout](arrays[name])})


@pytest.mark.kernel_path
@pytest.mark.parametrize("layout", LAYOUTS)
def test_all_arguments_strided(backend, layout):
    arrays = full((2, 3, 16), mask=np.int32)
    check(backend, SWIGLU, {name: LAYOUTS[layout](array) for name, array in arrays.items()})


@pytest.mark.parametrize("columns", [1, 15, 1234, 3420])
def test_misaligned_arguments_after_an_aligned_call(backend, columns):
    # The shapes and strides repeat, so a plan remembered without its alignment would be reused.
    arrays = full((3, columns))
    check(backend, SWIGLU, arrays, limit=2)
    for name, array in arrays.items():
        check(backend, SWIGLU, arrays | {name: shifted(array)}, limit=2)


@pytest.mark.parametrize("before", [1, 2, 4])
def test_rows_aligned_to_part_of_a_vector(backend, before):
    arrays = full((5, 40))
    check(backend, SWIGLU, arrays | {"x": column_slice(arrays["x"], before, 8 - before)}, limit=2)


@pytest.mark.parametrize("name", ["x", "dy"])
@pytest.mark.parametrize("source", [np.s_[:1], np.s_[:, :1], np.s_[:1, :1]], ids=["rows", "columns", "both"])
def test_broadcast(backend, name, source):
    arrays = full((6, 16), mask=np.int32)
    arrays[name] = np.broadcast_to(arrays[name][source].copy(), arrays[name].shape)
    check(backend, SWIGLU, arrays)


def test_broadcast_bias_and_scale_get_dense_gradients(backend):
    arrays = full((6, 16))
    arrays |= {name: np.broadcast_to(arrays[name][:1], arrays[name].shape) for name in ("bias", "row_scale")}
    check(backend, SWIGLU, arrays)


@pytest.mark.parametrize("rows", [(), (1,), (2, 3), (1, 4, 1), (2, 3, 2), (2, 3, 2, 3)], ids=describe)
def test_ranks(backend, rows):
    check(backend, SWIGLU, full((*rows, 16)))


@pytest.mark.kernel_path
@pytest.mark.parametrize("order", [(1, 0, 2), (2, 0, 1, 3), (3, 1, 0, 2, 4), (4, 2, 0, 3, 1)], ids=describe)
def test_leading_axes_that_do_not_merge(backend, order):
    rows = (2, 3, 4, 2)[: len(order) - 1]
    arrays = full((*rows, 16), mask=np.int32)
    arrays["x"] = permuted(arrays["x"], order)
    arrays["dy"] = stepped(arrays["dy"], [*(2, -2, 2, -2)[: len(rows)], 1])
    arrays["row_scale"] = permuted(arrays["row_scale"], range(len(rows))[::-1])
    check(backend, SWIGLU, arrays)


@pytest.mark.parametrize("dtype", [F16, F64], ids=describe)
def test_rank_0(backend, dtype):
    check(backend, SILU, {"dy": normal((), dtype, 1), "x": normal((), dtype, 2)})


@pytest.mark.parametrize("shape", [(0, 8), (2, 0, 8), (4, 0), (0, 0), (0,)], ids=describe)
@pytest.mark.parametrize("name", ["silu", "swiglu"])
@pytest.mark.thorough(cover=True)
def test_no_tokens(backend, name, shape):
    subject = SUBJECTS[name]
    backend.poison_pool()
    results = check(backend, subject, full(shape, subject=subject), return_output=True)
    assert not results["bias"].any()
    assert not results["row_scale"].any()
    check(backend, subject, full((2, 8), subject=subject))
