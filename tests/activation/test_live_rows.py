"""With padding="keep" the work follows the live rows, and slabs cost no workspace."""

import numpy as np
import pytest

import cupy_act as ca
from cupy_act._core.arrays import Spec, View
from cupy_act._core.family import family_of
from cupy_act._core.plan import Target
from cupy_act._ops import recipe
from cupy_act._ops.quantized import add_storage
from tests.emulator import emulating
from tests.fp8 import checks as fp8
from tests.support import checks
from tests.support.backends import BACKENDS
from tests.support.cases import BF16, F32, SUBJECTS, SWIGLU, inputs, normal, parameter
from tests.support.reference import live_rows_and_experts

H100 = Target(processors=132, prefetch_bytes=5 << 20)
BIG = 2**62


@pytest.fixture(params=["emulated", pytest.param("cupy", marks=pytest.mark.gpu)])
def backend(request):
    with emulating():
        yield BACKENDS[request.param]()


def sound(name, counts, shape):
    """What the kernels make of counts that no host has checked."""
    if name == "row_counts":
        return np.clip(counts, 0, shape[-2])
    return np.diff(np.minimum(np.cumsum(np.clip(counts, 0, shape[0])), shape[0]), prepend=0)


def check_keeping(backend, subject, arrays, name, counts, kept, forward=True):
    """The results in `kept` have buffers, whose padding rows must stay as they are."""
    checked = arrays | {name: sound(name, counts, arrays["x"].shape)}
    expected = subject.expected(checked)
    padding = {key: checked.get(key) for key in ("row_mask", "group_sizes", "row_counts")}
    live = live_rows_and_experts(arrays["x"].shape, **padding)[0].reshape(arrays["x"].shape[:-1])
    before = {
        key: normal(arrays["dy" if key == "y" else key].shape, arrays.get(key, arrays["x"]).dtype) for key in kept
    }

    def compare(results):
        for key in results.keys() & kept:
            assert results[key][~live].tobytes() == before[key][~live].tobytes(), key
            results[key] = results[key].copy()
            results[key][~live] = 0
        checks.assert_results(results, expected, arrays)

    def buffer(key):
        return backend.put(before[key].copy())

    given = arrays | {name: counts}
    if forward:
        compare({"y": backend.get(checks.forward(backend, subject.op, given, padding="keep", out=buffer("y")))})
    out = checks.as_grads({key: buffer(key) for key in kept})
    grads = checks.backward(backend, subject.op, given, padding="keep", out=out, return_output="y" in kept)
    compare(checks.download(backend, grads))


def counts_for(name, groups, most):
    """Skewed, empty, full and hostile ones."""
    skewed = np.random.default_rng(0).permutation(most // np.arange(1, groups + 1) ** 2)
    hostile = np.resize([3, -1, -BIG, 0, BIG, 2**31, 1], groups)
    full = np.full(groups, most if name == "row_counts" else most // groups)
    return [skewed // (1 if name == "row_counts" else 2), 0 * skewed, full, hostile]


ALL, ONLY_X = ("x", "row_scale", "y"), ("x",)
CASES = {
    "slabs": ("row_counts", (5, 70, 64), {}, ALL),
    "odd width and a mask": ("row_counts", (5, 30, 37), {"row_mask": normal((5, 30)) > -0.5}, ALL),
    "thousands of slabs": ("row_counts", (1100, 2, 64), {}, ALL),
    "shared bias": ("row_counts", (40, 9, 320), {"bias": normal(640)}, ONLY_X),
    "bias per slab": ("row_counts", (3, 290, 320), {"bias": normal((3, 640))}, ALL),
    "groups": ("group_sizes", (200, 64), {}, ONLY_X),
    "bias per group": ("group_sizes", (600, 320), {"bias": normal((7, 640))}, ALL),
}


@pytest.mark.kernel_path
@pytest.mark.parametrize("case", CASES)
def test_values(backend, case):
    name, shape, extra, kept = CASES[case]
    arrays = inputs(SWIGLU, shape, BF16, scale=F32) | extra
    for counts in counts_for(name, shape[0] if name == "row_counts" else 7, shape[-2]):
        check_keeping(backend, SWIGLU, arrays, name, counts, kept, forward="y" in kept)


@pytest.mark.kernel_path
def test_sums_where_x_is_one_row_for_all(backend):
    arrays = inputs(SUBJECTS["identity"], (150, 584), BF16, scale=F32)
    arrays |= {"x": np.broadcast_to(arrays["x"][0], (150, 584)), "group_sizes": np.array([70, 0, 71])}
    checks.check_backward(backend, SUBJECTS["identity"], arrays | {"bias": normal((3, 584))}, wrt=("bias", "row_scale"))


@pytest.mark.kernel_path
def test_a_parameter_per_expert_beside_a_shared_one(backend):
    snake = SUBJECTS["snake"]
    arrays = inputs(snake, (3, 50, 16)) | {"alpha": parameter((3, 16)), "beta": parameter(1)}
    check_keeping(backend, snake, arrays, "row_counts", np.array([50, 0, 13]), ("x", "y"))


FP8_CASES = {
    "column_major": (fp8.COLUMN_MAJOR, "row_counts", (5, 30, 384), {}),
    "swizzled": (fp8.SWIZZLED, "group_sizes", (128, 128), {}),
    "swizzled with a filler": (fp8.SWIZZLED, "group_sizes", (70, 96), {}),
    "row": (fp8.ROW, "row_counts", (5, 30, 384), {}),
    "wide row": (fp8.ROW, "row_counts", (3, 4, 8200), {"bias": normal((3, 16400))}),
}


@pytest.mark.kernel_path
@pytest.mark.parametrize("case", FP8_CASES)
def test_fp8(backend, case):
    format, name, shape, extra = FP8_CASES[case]
    arrays = inputs(SWIGLU, shape, BF16, scale=F32) | extra
    all_counts = counts_for(name, shape[0] if name == "row_counts" else 2, shape[-2])
    for counts in all_counts:
        out = fp8.quantize(backend, ca.swiglu, arrays | {"x": arrays["x"][::-1].copy(), name: all_counts[2]}, format)
        old_data, old_scale = (array.copy() for array in fp8.download(backend, out)[:2])
        fp8.quantize(backend, ca.swiglu, arrays | {name: counts}, format, padding="keep", out=out)
        checked = arrays | {name: sound(name, counts, shape)}
        fp8.assert_right(backend, out, SWIGLU, checked, padding="keep")
        data, scale, _ = fp8.download(backend, out)
        if format == fp8.SWIZZLED:
            old_scale, scale = (unswizzled(flat, shape[0], shape[1] // 32) for flat in (old_scale, scale))
        is_padding = ~fp8.live_rows(checked).reshape(shape[:-1])
        assert old_data[is_padding].tobytes() == data[is_padding].tobytes()
        assert old_scale[is_padding].tobytes() == scale[is_padding].tobytes()


def unswizzled(flat, rows, blocks):
    """For at most one tile."""
    return flat.reshape(32, 4, 4).swapaxes(0, 1).reshape(128, 4)[:rows, :blocks]


@pytest.mark.kernel_path
def test_a_shared_bias_over_many_short_slabs(backend):
    arrays = inputs(SWIGLU, (700, 3, 64), BF16, bias=F32, scale=F32)
    for counts in counts_for("row_counts", 700, 3)[::3]:
        results = checks.download(backend, checks.backward(backend, ca.swiglu, arrays | {"row_counts": counts}))
        checks.assert_results(results, SWIGLU.expected(arrays | {"row_counts": np.clip(counts, 0, 3)}), arrays)


def plan_of(kind, x, keeps=True, format=fp8.BLOCKS, **shapes):
    options = {"padding": "keep"} if keeps else {}
    if kind == "backward":
        call = recipe.backward_call(ca.swiglu._text, wrt=None, return_output=False, **options)
        shapes["dy"] = (*x[:-1], x[-1] // 2)
    elif kind == "quantize":
        add_storage("swiglu", options, {}, format, None, None)
        call = recipe.quantize_call(ca.swiglu._text, **options)
    else:
        call = recipe.forward_call(ca.swiglu._text, **options)
    family = family_of(call)
    specs = {n: Spec(s, "int32" if n in family.integer_inputs else "bfloat16") for n, s in {"x": x, **shapes}.items()}
    results = family.outputs(specs)
    return family.plan({n: View.of(n, s) for n, s in (specs | results).items()}, family.kept(results), H100)


def grids(plan):
    return [launch.blocks(plan.rows) for launch in plan.launches]


@pytest.mark.parametrize("kind", ["forward", "backward", "quantize"])
def test_one_launch_that_does_not_grow_with_the_capacity(kind):
    slabs = [grids(plan_of(kind, (32, rows, 4096), row_counts=(32,))) for rows in (1024, 65536)]
    groups = [grids(plan_of(kind, (32 * rows, 4096), group_sizes=(32,))) for rows in (1024, 65536)]
    assert slabs[0] == slabs[1] == groups[0] == groups[1]
    (blocks,) = slabs[0]
    assert blocks % H100.processors == 0 < blocks <= 96 * H100.processors  # 32 waves of 3


@pytest.mark.parametrize(
    ("format", "width"), [(fp8.SWIZZLED, 2048), *((fp8.ROW, width) for width in (768, 14336, 17001, 65536))], ids=str
)
def test_nor_does_that_of_other_formats(format, width):
    small, large = (plan_of("quantize", (n, 2 * width), format=format, group_sizes=(32,)) for n in (1 << 14, 1 << 20))
    assert grids(small) == grids(large)


@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("x", [(16384, 1, 4096), (4096, 8, 8192), (10240, 16, 28672), (4096, 200, 8192)], ids=str)
def test_slabs_take_no_workspace_of_their_own(x, keeps):
    assert plan_of("backward", x, keeps, row_counts=x[:1], bias=x[-1:]).workspace_bytes < 32 << 20


def test_short_slabs_are_planned_like_a_mask():
    counted = plan_of("backward", (16384, 1, 4096), False, row_counts=(16384,), bias=(4096,))
    masked = plan_of("backward", (16384, 1, 4096), False, row_mask=(16384,), bias=(4096,))
    assert (grids(counted), counted.workspace_bytes) == (grids(masked), masked.workspace_bytes)
