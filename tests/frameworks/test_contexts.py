"""Which CUDA context a launch runs in, and that the caller's stays current."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import MagicMock

import numpy as np
import pytest

import cupy_act as ca
from cupy_act._cuda import gpu as cuda
from tests.support import processes

PRIMARY, GREEN, OWN = 10, 20, 30  # plus the number of the device


class Driver:
    """The contexts of two GPUs, which no machine that tests this has."""

    cuLaunchKernelEx = None

    def __init__(self, current):
        self.current, self.synchronized = current, []

    def cuInit(self, flags):
        return 0

    def cuDevicePrimaryCtxRetain(self, context, device):
        ctypes.cast(context, ctypes.POINTER(ctypes.c_void_p))[0] = PRIMARY + device

    def cuStreamGetGreenCtx(self, stream, green):
        ctypes.cast(green, ctypes.POINTER(ctypes.c_void_p))[0] = self.current // 10 == GREEN // 10

    def cuCtxSynchronize(self):
        self.synchronized.append(self.current)


@pytest.mark.parametrize(
    ("device", "before", "inside", "after"),
    [
        (1, 0, PRIMARY + 1, 0),  # a new thread, or the first CUDA work of a process
        (0, 0, PRIMARY, PRIMARY),
        (1, PRIMARY, PRIMARY + 1, PRIMARY),
        (1, GREEN + 1, GREEN + 1, GREEN + 1),
        (1, GREEN, PRIMARY + 1, GREEN),
        (1, OWN + 1, PRIMARY + 1, OWN + 1),
    ],
)
def test_the_context_of_a_launch(monkeypatch, device, before, inside, after):
    driver, cupy = Driver(before), MagicMock()
    cupy.cuda.Device().compute_capability = "80"
    cupy.cuda.runtime.deviceGetAttribute.return_value = 0
    cupy.cuda.driver.ctxGetCurrent = lambda: driver.current
    cupy.cuda.driver.ctxGetDevice = lambda: driver.current % 10
    cupy.cuda.driver.ctxSetCurrent = lambda context: setattr(driver, "current", context)
    monkeypatch.setattr(cuda, "import_cupy", lambda: cupy)
    monkeypatch.setattr(cuda, "_driver_library", lambda: driver)
    card = cuda.Gpu(device)
    assert driver.current == after
    driver.current, driver.synchronized = before, []
    with card.current():
        assert driver.current == inside
    assert driver.current == after
    assert driver.synchronized == ([before, inside] if before == OWN + device else [])
    cupy.cuda.runtime.setDevice.assert_not_called()


GREEN_CONTEXT = """
    import torch, cupy_act as ca
    x, out = torch.zeros(64, device="cuda"), torch.zeros(64, device="cuda")
    green = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    green.set_context()
    for value in range(1, 11):  # the first round compiles inside the context
        torch.cuda._sleep(50_000_000)
        x.fill_(value)
        print(ca.relu(x)[0].item(), ca.relu(x, out=out)[0].item())
    green.pop_context()
    torch.cuda.synchronize()
    del green
    print(ca.relu(x)[0].item())
"""


@pytest.mark.gpu
def test_a_green_context():
    printed = processes.finish(processes.start(GREEN_CONTEXT)).split()
    assert list(map(float, printed)) == [*np.repeat(np.arange(1, 11), 2), 10]


OWN_CONTEXT = """
    import cupy, numpy as np, cupy_act as ca
    from cuda.bindings import driver
    x = cupy.empty(1 << 28, np.uint32).view(np.float32)
    arguments = (None, 0, 0) if cupy.cuda.runtime.runtimeGetVersion() >= 13000 else (0, 0)
    _, context = driver.cuCtxCreate(*arguments)
    for value in np.float32([1, 2, 3]):
        driver.cuCtxSetCurrent(context)  # CuPy's own `get` leaves it
        for bits in [0] * 50 + [value.view(np.uint32)]:
            assert not driver.cuMemsetD32Async(x.data.ptr, bits, x.size, 0)[0]
        y = ca.relu(x[-8:])
        print(cupy.cuda.driver.ctxGetCurrent() == int(context), y.get()[0])
"""


@pytest.mark.gpu
def test_a_context_that_the_program_made():
    assert processes.finish(processes.start(OWN_CONTEXT)).split() == ["True", "1.0", "True", "2.0", "True", "3.0"]


@pytest.mark.gpu
def test_the_last_gpu_from_a_new_thread():
    import cupy
    import torch

    last = torch.cuda.device_count() - 1
    x = torch.full((4, 8), 2.0, device=last)
    with cupy.cuda.Device(last):
        bias = cupy.asarray(np.ones(8, np.float32))

    def work():
        return (
            ca.relu(x, bias=bias),
            ca.relu(bias, bias=x[0]),
            torch.cuda.current_device(),
            cupy.cuda.runtime.getDevice(),
        )

    with ThreadPoolExecutor(1) as pool:
        y, z, *current = pool.submit(work).result()
    assert (y.device, z.device.id, current) == (x.device, last, [0, 0])
    assert (y[0, 0].item(), z.get()[0]) == (3, 3)
