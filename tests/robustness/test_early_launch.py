"""From sm_90 on, a kernel is launched before the one ahead of it has ended. It must still see that one's results."""

import ctypes
import re

import numpy as np
import pytest

from cupy_act._cuda.gpu import gpu
from tests.emulator.nvrtc import compile_for, kernels_of
from tests.robustness.jobs import make_job, on_each_job
from tests.support.backends import CuPy, Emulated

# Lets the next kernel start at once, and only writes some milliseconds later.
LATE_COPY = r"""
extern "C" __global__ void late_copy(char* target, const char* source, long long size) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  for (long long start = clock64(); clock64() - start < 20000000;) {}
  for (long long i = threadIdx.x; i < size; i += blockDim.x) target[i] = source[i];
}
"""


@on_each_job
def test_every_kernel_waits_before_it_touches_memory(name):
    job = make_job(name)
    for kernel in kernels_of(lambda: job.run(Emulated().put_all(job.arrays))):
        ptx = compile_for(kernel, 90, ptx=True)[0].decode()
        assert re.search(r"griddepcontrol\.\w+|\.global\.|\bbra\b|\bret\b", ptx)[0] == "griddepcontrol.wait"


@pytest.mark.gpu
@pytest.mark.parametrize("replayed", [False, True], ids=["stream", "graph"])
@on_each_job
def test_a_producer_that_lets_the_next_kernel_start_early(name, replayed):
    backend, job = CuPy(), make_job(name)
    cupy, late_copy = backend.cupy, backend.cupy.RawKernel(LATE_COPY, "late_copy")
    source, given = backend.put(job.arrays["x"]), backend.put_all(job.arrays | {"x": np.zeros_like(job.arrays["x"])})
    late_copy.compile()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        job.run(given)  # compiling would outlast the producer
        if replayed:
            stream.begin_capture()
        late_copy((1,), (256,), (given["x"], source, np.int64(source.nbytes)))
        results = job.run(given)
        if replayed:
            graph = stream.end_capture()
            graph.launch(stream)
        stream.synchronize()
    job.check(backend, results)


@pytest.mark.gpu
def test_a_refused_launch_raises(monkeypatch):
    backend, job = CuPy(), make_job("activation")
    given, launch = backend.put_all(job.arrays), gpu(0).launch
    with monkeypatch.context() as patch, pytest.raises(backend.cupy.cuda.driver.CUDADriverError):
        patch.setattr(gpu(0), "launch", lambda config, _, *rest: launch(config, ctypes.c_void_p(), *rest))
        job.run(given)
    job.check(backend, job.run(given))
