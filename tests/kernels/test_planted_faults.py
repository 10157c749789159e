"""The CPU run of the kernels is only worth something if it fails on broken ones."""

import numpy as np
import pytest

import cupy_act as ca
from cupy_act._core.plan import Target
from tests.emulator import EmulatedArray, KernelFault, emulating
from tests.emulator.compiler import twin_header


def check_backward(width, bias):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(70, 2 * width + 4)).astype("f4")[:, : 2 * width]
    arrays = {"dy": rng.normal(size=(70, width)).astype("f4"), "x": x, "row_scale": rng.normal(size=70).astype("f4")}
    if bias:
        arrays["bias"] = rng.normal(size=2 * width).astype("f4")
    got = ca.swiglu.backward(**{name: array.view(EmulatedArray) for name, array in arrays.items()})
    want = ca.swiglu.backward(**{name: array.astype("f8") for name, array in arrays.items()})
    for name in arrays.keys() - {"dy"}:
        np.testing.assert_allclose(np.asarray(getattr(got, name)), getattr(want, name), rtol=1e-4, atol=1e-4)


def edited(header, old, new):
    assert twin_header(header).count(old) == 1
    return lambda path: twin_header(path).replace(old, new) if path == header else twin_header(path)


MATRIX, REDUCE, BACKWARD = "common/matrix.cuh", "common/reduce.cuh", "kernels/activation_backward.cuh"
WRONG = "Not equal to tolerance"
FAULTS = {
    "misaligned vector": (MATRIX, "return at;", "return at + 4 * (Access > 1);", "misaligned"),
    "vector past a row's end": (MATRIX, "Chunk * Chunk) < width", "Chunk * Chunk) <= width", "read out of bounds"),
    "write past the last row": (BACKWARD, "P::has_padding && row < tile.band.end", "true", "write out of bounds"),
    "no barrier in a row's sum": (REDUCE, "= value;\n    block_barrier();", "= value;", WRONG),
    "no barrier in a column's sum": (REDUCE, "}\n    block_barrier();", "}", WRONG),
    "exit before a shuffle": (
        BACKWARD,
        "finish_dscale(row, in, dscale);",
        "if (tile.lane.has(0)) finish_dscale(row, in, dscale);",
        "missing from a shuffle",
    ),
    "exit before a barrier": (BACKWARD, "work.finish_band();", "if (threadIdx.y) work.finish_band();", "barrier"),
    "unwritten output": (BACKWARD, "p.dx.store(", "if (threadIdx.x != 5) p.dx.store(", WRONG),
    "unwritten shared memory": (REDUCE, "in_warp < warps ?", "in_warp <= warps ?", WRONG),
    "signed overflow": ("common/tile.cuh", "thread = number *", "thread = (number + 0x7fffffff) *", "_overflow"),
}


def run_all():
    check_backward(300, bias=False)
    check_backward(300, bias=True)


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_fault_is_caught(fault, backwards):
    *edit, symptom = FAULTS[fault]
    with emulating(read=edited(*edit)) as gpu, pytest.raises((KernelFault, AssertionError), match=symptom):
        gpu.backwards = backwards
        run_all()


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("target", [Target(), Target(4, 1, 1 << 10)], ids=["real", "tiny with 64-bit indices"])
def test_unedited_kernels_pass(target, backwards):
    with emulating(target) as gpu:
        gpu.backwards = backwards
        run_all()
