"""Dtypes, widths, options and edge values of the four ops."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest

import cupy_act as ca
from cupy_act._core.plan import Target
from tests.deltanet.cases import conv, decay, l2, named, on_backends, on_each_kind, on_each_op, packed, rms
from tests.emulator import emulating
from tests.support.backends import Emulated, NumPy
from tests.support.cases import BF16, F16, F32, F64, SILU, STAR_RELU, UNARY, describe, normal
from tests.support.compare import assert_about, assert_same_bits


@pytest.mark.kernel_path
@on_each_kind
def test_bfloat16(backend, make):
    make().check(backend)


@on_each_op
@pytest.mark.parametrize("dtype", [F16, F32, F64], ids=str)
@pytest.mark.thorough(cover=True)
def test_other_dtypes(backend, make, dtype):
    make(dtype=dtype).check_backward(backend)


@on_each_kind
def test_other_frameworks(framework, make):
    make().check(framework)


@pytest.mark.parametrize(
    ("make", "dtypes"),
    [
        (packed, {"weight": F32, "bias": F64, "history": F32, "dy": F16}),
        (rms, {"gate": F32, "weight": F64, "dy": F16}),
        (decay, {"a_log": BF16, "dt_bias": F16, "dy": BF16}),
    ],
    ids=["conv", "rms", "decay"],
)
def test_mixed_dtypes(backend, make, dtypes):
    case = make()
    case.having(**{name: case.arrays[name].astype(dtype) for name, dtype in dtypes.items()}).check_backward(backend)


@named(conv, rms, decay)
@pytest.mark.parametrize(
    "width", [1, pytest.param(37, marks=pytest.mark.kernel_path), 96, 128, 256, 3420, 20000], ids=str
)
@pytest.mark.thorough(cover=True)
def test_widths(backend, make, width):
    make((1, 11 if width > 256 else 67, width)).check_backward(backend)


@pytest.mark.kernel_path
@pytest.mark.parametrize("width", [3420, 20001])
def test_l2_norm_of_rows_that_span_warps_and_blocks(backend, width):
    l2((3, width)).check(backend)


@pytest.mark.kernel_path
def test_weight_gradient_of_rows_too_wide_for_a_block(backend):
    rms((3, 20000)).check_backward(backend)


@named(l2, rms, decay)
@pytest.mark.parametrize("shape", [(64,), (3, 1, 2, 5, 64)], ids=describe)
def test_ranks(backend, make, shape):
    make(shape).check(backend)


@pytest.mark.parametrize("heads", [1, 8, 32, pytest.param(96, marks=pytest.mark.kernel_path)])
def test_each_head_covers_adjacent_columns(backend, heads):
    decay((67, 96), heads=heads).check_backward(backend)


@pytest.mark.parametrize(("make", "absent"), [(conv, "bias"), (rms, "weight"), (decay, "dt_bias")])
def test_without_the_optional_array(backend, make, absent):
    case = make().having(**{absent: None})
    (case.using(weight_offset=1.0) if make is rms else case).check_backward(backend)


@named(conv, rms)
@pytest.mark.parametrize("activation", [None, STAR_RELU], ids=["none", "defined"])
def test_activations(backend, make, activation):
    make().using(activation=activation).check_backward(backend)


@named(conv, rms)
@pytest.mark.parametrize("name", UNARY)
def test_every_unary_op_is_an_activation(make, name):
    make(dtype=F32).using(activation=UNARY[name]).check(NumPy())


def test_options_are_never_stale(backend):
    for value in (0.5, 2.0, 3.0, 0.5):
        activation = dataclasses.replace(SILU, defaults={"alpha": value})
        conv().using(activation=activation).check(backend)
        l2().using(eps=100 * value).check(backend)
        rms().using(activation=activation, eps=value, weight_offset=value).check(backend)


@pytest.mark.parametrize(
    ("make", "wrt"),
    [(packed, ("history",)), (packed, ("bias",)), (rms, ("gate",)), (decay, ("a_log",)), (decay, ("x",))],
    ids=describe,
)
def test_one_gradient_needs_no_other(backend, make, wrt):
    make().check_backward(backend, wrt, return_output=False)


@on_each_op
@on_backends("numpy", "emulated")
def test_no_gradient_but_the_output(backend, make):
    make().check_backward(backend, wrt=())


@on_each_op
@pytest.mark.parametrize("shape", [(0, 5, 64), (2, 0, 64), (2, 5, 0)], ids=describe)
@pytest.mark.thorough(cover=True)
def test_empty_axes(backend, make, shape):
    backend.poison_pool()
    make(shape).check_backward(backend)
    make().check(backend)


@on_each_op
@pytest.mark.parametrize("shape", [(0, 5, 64), (2, 0, 64), (2, 5, 0)], ids=describe)
@pytest.mark.thorough(cover=True)
def test_empty_axes_in_other_frameworks(framework, make, shape):
    make(shape).check(framework)


def test_no_heads(backend):
    decay((3, 0), heads=0).check(backend)


def test_epsilon_is_inside_the_root(backend):
    x = backend.put(np.full(4, 1e-3, F32))
    assert_about(backend.get(ca.l2_norm(x)), 0.4472136, 7)
    ones = backend.put(np.ones(4, F32))
    assert_about(backend.get(ca.gated_rms_norm(x, ones, activation=None)), 0.7071068, 7)


@named(l2, rms)
def test_a_row_of_zeros_is_finite(backend, make):
    case = make()
    case.arrays["x"][0, 3] = 0
    assert all(np.isfinite(result).all() for result in case.check(backend).values())


@on_each_op
def test_float16_does_not_overflow_inside(backend, make):
    case = make(dtype=F16)
    case.having(x=normal((2, 21, 64), F16, spread=300)).check_backward(backend)


def test_the_decay_keeps_both_tails(backend):
    case = decay(dtype=F32)
    case = case.having(x=np.resize(np.array([-60, -30, -17, 17, 100, 1e30], F32), (2, 21, 64)))
    y, exact = case.check_backward(backend)["y"], case.expected()["y"].value
    np.testing.assert_allclose(y, exact, rtol=1e-5)  # x + dt_bias, rounded near 60, alone costs 4e-6


@on_each_op
def test_nan_reaches_what_depends_on_it_and_no_more(backend, make):
    case = make()
    case.arrays["x"][0, 7, 5] = case.arrays["dy"][1, 16, 40] = np.nan
    results = case.check(backend)
    assert np.isnan(results["y"]).sum() == {conv: 4, decay: 1}.get(make, 64)


@on_each_kind
def test_the_same_bits_in_any_order_of_blocks(make):
    case = packed((0, 70, 70, 290), 301) if make is packed else make((3, 101, 64))
    with emulating() as gpu:
        first = case.check_backward(Emulated(), return_output=False)
        gpu.backwards = True
        for name, result in case.backward(Emulated()).items():
            assert_same_bits(result, first[name], name)


@named(conv, packed, rms, decay)
def test_64_bit_indices(make):
    with emulating(Target(narrow_index_limit=1)) as gpu:
        (rms((3, 20000)) if make is rms else make()).check_backward(Emulated())
        assert all("Index = i32" not in kernel.members for kernel in gpu.functions)


@named(conv, packed, rms, decay)
def test_partial_sums_that_outgrow_their_budget(make):
    with emulating(Target(busy_blocks=1, partial_sum_bytes=600)):
        (packed((0, 700, 700, 1290), 1301) if make is packed else make((2, 651, 64))).check_backward(Emulated())


@on_each_op
def test_numpy_across_its_blocks_of_rows(make):
    make((1, 301, 1000), F32).check(NumPy())


def test_lists_and_integers_become_float64():
    y = ca.l2_norm([3, 4], eps=0)
    assert y.dtype == F64
    assert_about(y, [0.6, 0.8], 12)
    assert ca.causal_conv1d([[[1], [2]]], [[1, 10]], activation=None).tolist() == [[[10], [21]]]


@on_each_op
def test_ops_are_immutable_values(make):
    op = make().op
    assert pickle.loads(pickle.dumps(op)) == copy.deepcopy(op) == op
    assert op.name in repr(op) and op.name in ca.__all__ and {op: 1}[op]
    with pytest.raises(AttributeError):
        op.name = "other"
