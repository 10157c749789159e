"""The norms' modes, and each way in which their rows are dealt out to blocks."""

import numpy as np
import pytest

import cupy_act as ca
from cupy_act._core.arrays import Spec, View
from cupy_act._core.family import family_of
from cupy_act._core.plan import Target
from cupy_act._cuda.gpu import gpu
from tests.deltanet.cases import decay, grouped, l2, mamba, named, on_backends, per_group, rms, ungated
from tests.emulator import SMALL_GPU, emulating
from tests.support.backends import BACKENDS, Emulated, NumPy
from tests.support.cases import BF16, F32, F64, column_slice, describe, permuted
from tests.support.compare import assert_about, assert_same_bits

on_each_mode = named(ungated, mamba, grouped)
H100 = Target(processors=132, prefetch_bytes=5 << 20)


@pytest.fixture(params=["emulated", pytest.param("cupy", marks=[pytest.mark.gpu, pytest.mark.sanitize])])
def small_gpu(request, monkeypatch):
    """A back end on which small arrays get the plans of large ones."""
    if request.param == "cupy":
        monkeypatch.setattr(gpu(0), "target", SMALL_GPU)
    return BACKENDS[request.param]()


@pytest.mark.kernel_path
@on_each_mode
def test_each_mode(backend, make):
    make().check(backend)


@on_each_mode
def test_other_frameworks(framework, make):
    make().using(weight_offset=1.0).check(framework)


def test_known_values(backend):
    x, gate, weight = (backend.put(np.array(rows, F32)) for rows in ([[3, 2]] * 2, [[1, 2]] * 2, [[1, 1], [2, 3]]))
    y = ca.gated_rms_norm(x, gate, weight, activation=None, eps=0, gate_before_norm=True)
    assert_about(backend.get(y), np.array([[3, 4], [6, 12]]) / 12.5**0.5, 6)


@pytest.mark.parametrize("wrt", [("gate",), ("weight",)], ids=describe)
def test_one_gradient_needs_no_other(backend, wrt):
    grouped().check_backward(backend, wrt, return_output=False)


@pytest.mark.parametrize("shape", [(5, 64), (7, 1, 64), (0, 5, 64), (2, 0, 64), (2, 5, 0)], ids=describe)
def test_few_rows_or_groups(backend, shape):
    backend.poison_pool()
    grouped(shape).check_backward(backend)


@on_backends("emulated", "cupy")
def test_a_prepared_call_serves_other_numbers_of_rows(backend):
    for rows in (4, 5, 7, 6):  # the number of groups is among them
        case = grouped((rows, 5, 64))
        case.check(backend)
        case = grouped((rows, 64))
        case.assert_right({"y": backend.get(case.forward(backend))})


def test_numpy_sums_each_group_across_its_blocks():
    grouped((70, 3, 1000), F32).check(NumPy())


def transposed(array):
    return permuted(array, tuple(reversed(range(array.ndim))))


def time_last(array):
    return permuted(array, (0, *range(2, array.ndim), 1))


ONE_PASS, TWO_PASSES = "has_row_sums = false", "has_row_sums = true"
# What shows that the backward call took its path, and the call.
PATHS = {
    "wide, several rows to a block": (("interleaves = true", "holds_one_row = true"), ungated((75, 1024))),
    "wide, one row at a time": (("holds_one_row = true", "row_spans_warps = true"), mamba((9, 12296))),
    "wide and odd": (("ragged = false", "chunk = 1;", ONE_PASS), mamba((21, 1031))),
    "wide groups": (("has_groups = true", "interleaves = true"), grouped((23, 3, 1032)).stored(column_slice)),
    "wide float64": (("Math = double", ONE_PASS), mamba((19, 520), F64)),
    "narrow groups in tall bands": (("has_groups = true", "loops = true"), per_group(rms((601, 2, 40)))),
    "a huge row in pieces": (("sum_partials", TWO_PASSES), l2((1, 70_008))),
    "huge groups in pieces": (("has_groups = true", TWO_PASSES), grouped((2, 2, 40_008), F32)),
    "transposed short rows": (("slice_rows = 128", "has_ahead = true"), ungated((3, 699, 7)).stored(time_last)),
    "transposed rows in slices": (("slice_rows = 32", ONE_PASS), mamba((3, 171, 72)).stored(time_last)),
    "a few transposed rows": (("row_spans_warps = true", TWO_PASSES), l2((3, 9001)).stored(transposed)),
    "transposed rows of many slices": (("slice_rows = 16", ONE_PASS), l2((37, 1001)).stored(transposed, "x")),
    "transposed long rows": (("row_lanes = 4", TWO_PASSES), ungated((67, 2100)).stored(transposed, "x")),
    "transposed groups": (("slice_rows = 64", "has_groups = true"), grouped((3, 50, 2, 40)).stored(time_last)),
    "transposed odd rows": (("row_lanes = 8", TWO_PASSES), ungated((40, 1101)).stored(transposed, "x")),
    "short rows with their axes reversed": (("slice_rows = 128",), l2((301, 7, 5)).stored(transposed, "x")),
    "transposed decay": (("row_lanes = 4",), decay((5, 30, 72)).stored(transposed)),
}


@pytest.mark.parametrize("name", PATHS)
def test_values_on_each_path(small_gpu, name):
    PATHS[name][1].check(small_gpu)


@pytest.mark.parametrize("name", PATHS)
def test_the_calls_take_their_paths_and_any_order_of_blocks_gives_the_same_bits(name):
    features, case = PATHS[name]
    with emulating() as card:
        first = case.backward(Emulated())
        card.backwards = True
        for field, result in case.backward(Emulated()).items():
            assert_same_bits(result, first[field], field)
    launched = " ".join(kernel.name + kernel.members for kernel in card.functions)
    assert [feature for feature in features if feature not in launched] == []


@pytest.mark.parametrize("name", ["wide, one row at a time", "huge groups in pieces", "transposed long rows"])
def test_in_place(small_gpu, name):
    case = PATHS[name][1]
    case = case.having(**{name: array.copy(order="K") for name, array in case.arrays.items()})
    out = {name: case.arrays[name] for name in case.differentiable}
    case.assert_right(case.backward(small_gpu, out=ca.Grads(**small_gpu.put_all(out))))


def plan_of(shape, gated=False, backward=False):
    family = family_of(f'{{"format":1,"kind":"norm","name":"norm","eps":0.5,"gate_before_norm":{int(gated)}}}')
    x = Spec(shape, BF16.name)
    inputs = {"x": x, "weight": Spec(shape[-1:], x.dtype)} | ({"gate": x} if gated else {})
    if backward:
        family, inputs = family.backward(tuple(inputs), x.dtype), inputs | {"dy": x}
    specs = inputs | family.outputs(inputs)
    return family.plan({name: View.of(name, spec) for name, spec in specs.items()}, frozenset(), H100)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("width", [1024, 2880, 5120, 7168, 12288, 16384])
def test_models_widths_are_read_once_and_leave_few_partial_sums(width, gated):
    for rows in (1, 64, 16384):
        assert [launch.kernel.name for launch in plan_of((rows, width), gated).launches] == ["norm"]
    plan = plan_of((16384, width), gated, backward=True)
    assert [launch.kernel.name for launch in plan.launches] == ["norm", "sum_partials"]
    assert plan.workspace_bytes < 9 << 20


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("rows", [1, 5])
def test_a_few_huge_rows_fill_the_card(rows, backward):
    plan = plan_of((rows, 1 << 26), backward=backward)
    blocks = [launch.blocks(plan.rows) for launch in plan.launches if launch.kernel.name != "sum_partials"]
    assert len(blocks) == 2 and min(blocks) >= H100.busy_blocks
    assert plan.workspace_bytes < 1 << 20


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("shape", [(2101, 1024), (701, 5120), (301, 16384), (1, 1 << 22)], ids=describe)
@named(ungated, mamba)
def test_at_the_real_size(make, shape):
    make(shape).check(BACKENDS["cupy"]())
    make(shape).stored(transposed, "x").check(BACKENDS["cupy"]())
