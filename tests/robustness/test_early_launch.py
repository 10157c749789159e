"""From sm_90 on, a kernel is launched before the one ahead of it has ended. It must still see that one's results."""

import ctypes
import re
from unittest.mock import MagicMock

import numpy as np
import pytest

from cupy_act._cuda import gpu as cuda
from cupy_act._cuda.gpu import gpu
from tests.emulator.nvrtc import compile_for, kernels_of
from tests.frameworks.test_contexts import Driver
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


def stand_in_for_a_gpu(monkeypatch, architecture, driver_version, setting):
    cupy = MagicMock()
    cupy.cuda.Device().compute_capability = str(architecture)
    cupy.cuda.runtime.deviceGetAttribute.return_value = 0
    cupy.cuda.runtime.driverGetVersion.return_value = driver_version
    cupy.cuda.driver.ctxGetCurrent.return_value = 0
    monkeypatch.setattr(cuda, "import_cupy", lambda: cupy)
    monkeypatch.setattr(cuda, "_driver_library", lambda: Driver(0))
    monkeypatch.setenv("CUPY_ACT_EARLY_LAUNCH", setting)
    return cuda.Gpu(0)


@pytest.mark.parametrize(
    ("architecture", "driver_version", "setting", "is_early"),
    [
        (90, 12030, "", True),
        (90, 13000, "1", True),
        (90, 13000, "0", False),
        (89, 13000, "1", False),
        (90, 12020, "", False),
    ],
)
def test_when_a_launch_is_early(monkeypatch, architecture, driver_version, setting, is_early):
    _, attribute_count = stand_in_for_a_gpu(monkeypatch, architecture, driver_version, setting).attributes
    assert attribute_count == is_early


def test_a_misspelt_setting_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="CUPY_ACT_EARLY_LAUNCH must be 0 or 1, got 'off'"):
        stand_in_for_a_gpu(monkeypatch, 90, 13000, "off")
