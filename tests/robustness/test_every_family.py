"""Faults that the activations' own tests rule out, on the other families too."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cupy_act as ca
from cupy_act._core.plan import Target
from tests.deltanet.cases import l2, on_each_op
from tests.emulator.nvrtc import kernels_of
from tests.fp8 import checks as fp8
from tests.robustness.jobs import NAMES, make_job, on_each_job
from tests.support.backends import BACKENDS, Emulated, NumPy, Torch
from tests.support.capsules import Foreign, Handmade
from tests.support.cases import BF16, F16, F32, SWIGLU, describe, inputs, shifted, stepped
from tests.support.compare import assert_about


@on_each_job
def test_the_first_call_of_a_new_thread(backend, name):
    job = make_job(name)
    given = backend.put_all(job.arrays)
    results = None
    for has_out in (False, False, True, True):  # the second thread of each pair finds the call cached
        out = job.buffers(backend, results) if has_out else None
        with ThreadPoolExecutor(1) as pool:
            results = pool.submit(job.run, given, out=out).result()
        job.check(backend, out or results)


@on_each_job
@pytest.mark.thorough(unless={"name": ["activation", "conv", "rms"]})
def test_row_counts_and_options_need_few_kernels(name):
    def calls():
        for step in range(200):
            job = make_job(name, rows=1 + 5 * step)
            job.run(Emulated().put_all(job.arrays), option=1 + step % 50 / 10)

    names = [kernel.name for kernel in kernels_of(calls, Target())]
    # A transposed copy's rows are as long as the row count, so each of that job's four passes meets five alignments.
    assert max(map(names.count, names)) <= (4 * 5 if name == "both_directions" else 5)


@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("decay", "routing")])  # no options
def test_options_are_never_stale(backend, name):
    job = make_job(name)
    for option in (3, 0.5, 7, 3):
        job.check(backend, job.run(backend.put_all(job.arrays), option), option)


@pytest.mark.bridge
def test_compiled_quantisers_follow_their_limit(framework):
    def run(x, limit):
        return ca.swiglu.quantize(x, format=fp8.BLOCKS, limit=limit).dequantize()

    if isinstance(framework, Torch):
        compiled = framework.torch.compile(run, fullgraph=True, backend="aot_eager")
    else:
        compiled = framework.jax.jit(run, static_argnums=1)
    for limit, expected in [(3, 8.5732), (5, 24.8327), (7, 48.9554), (3, 8.5732)]:
        assert_about(framework.get(compiled(framework.put(np.full((2, 256), 20, F32)), limit)), expected, digits=4)


@on_each_job
def test_odd_capsules(name):
    job = make_job(name)
    x = job.arrays["x"]
    backwards = stepped(x, [-1] * x.ndim)
    unsigned = [stride // x.itemsize % 2**63 for stride in backwards.strides]  # as CuPy has exported them
    for capsule in (Handmade(x, strides=None), Handmade(backwards, strides=unsigned)):
        job.check(NumPy(), job.run(job.arrays | {"x": capsule}))
    with pytest.raises(TypeError):
        job.run(job.arrays | {"x": Handmade(x, code=99)})


@on_each_job
@pytest.mark.thorough(one_in=2)
def test_no_capsule_outlives_its_call(name):
    job, alive = make_job(name, rows=2), []
    for dtype in ("f4", "c8") * 10:
        x = job.arrays["x"].astype(dtype)
        given = job.arrays | {"x": Foreign(x)} | ({"gate": x} if "gate" in job.arrays else {})
        if dtype == "f4":
            job.run(given)
        else:
            with pytest.raises(TypeError):
                job.run(given)
        alive.append(weakref.ref(x))
    del x, given
    gc.collect()
    assert all(reference() is None for reference in alive)


@on_each_op
def test_what_autograd_saved_is_not_overwritten(make):
    backend, case = BACKENDS["torch-cpu"](), make()
    given = backend.put_all(case.inputs)
    x, dy = given["x"].requires_grad_(), backend.put(case.arrays["dy"])
    y = case.op(**given)
    for _ in range(2):
        case.assert_right({"x": backend.get(*backend.torch.autograd.grad(y, x, dy, retain_graph=True))})
    ca.l2_norm(x.detach(), out=x.detach())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(dy)


@fp8.on_each_kernel
@pytest.mark.parametrize("argument", ["x", "bias", "row_scale"])
@pytest.mark.thorough(cover=True)
def test_quantize_with_one_misaligned_argument(backend, format, argument):
    arrays = inputs(SWIGLU, (3, 160), BF16, bias=BF16, scale=F32)
    fp8.check(backend, SWIGLU, arrays | {argument: shifted(arrays[argument])}, format)


@fp8.on_each_kernel
@pytest.mark.parametrize("shape", [(262141, 1), (2, 131072)], ids=describe)
@pytest.mark.parametrize("backend", [pytest.param("cupy", marks=pytest.mark.gpu), "numpy"], indirect=True)
def test_quantize_at_the_launch_limits(backend, format, shape):
    fp8.assert_dequantizes(backend, fp8.check(backend, SWIGLU, inputs(SWIGLU, shape, BF16, scale=F32), format))


@pytest.mark.parametrize("shape", [(262142, 2), (2, 131072)], ids=describe)
@pytest.mark.parametrize("backend", [pytest.param("cupy", marks=pytest.mark.gpu), "numpy"], indirect=True)
@pytest.mark.thorough(unless={"backend": ["cupy"]})
def test_both_directions_at_the_launch_limits(backend, shape):
    arrays = inputs(SWIGLU, shape, BF16, scale=F32)
    fp8.check(backend, SWIGLU, arrays, fp8.MXFP4, transposed=fp8.ROW)
    fp8.check_backward(backend, SWIGLU, arrays, fp8.ROW, fp8.COLUMN_MAJOR)


@pytest.mark.parametrize("shape", [(262141, 4), (3, 131072)], ids=describe)
def test_l2_norm_at_the_launch_limits(backend, shape):
    l2(shape).check_backward(backend)


@fp8.on_each_kernel
def test_quantize_does_not_overflow_at_the_range_of_float16(backend, format):
    arrays = {"dy": np.ones((2, 32), F16), "x": np.full((2, 64), 300, F16), "row_scale": np.full(2, 0.25, F16)}
    fp8.check(backend, SWIGLU, arrays, format)


@pytest.mark.parametrize("limit", [0, -1, np.nan])
def test_quantize_refuses_a_bad_limit(backend, limit):
    with pytest.raises(ValueError, match="limit"):
        ca.swiglu.quantize(backend.put(np.ones((2, 64), F32)), format=fp8.BLOCKS, limit=limit)
