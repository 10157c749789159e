"""The back-end fixtures, and which tests run on this hardware."""

import ctypes
import os

import pytest

# JAX would otherwise take most of the GPU in each of the parallel workers.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
pytest.register_assert_rewrite("tests.support")

from tests.support.backends import BACKENDS  # noqa: E402


def _gpu_count():
    """Asks the driver, so that a GPU with a broken CuPy fails its tests and does not hide them."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def pytest_configure(config):
    config.addinivalue_line("markers", "kernel_path: a small case whose CuPy variant gets the marker `sanitize`")


@pytest.hookimpl(tryfirst=True)  # markers must be in place before `-m` reads them
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("kernel_path") and item.callspec.params.get("backend") == "cupy":
            item.add_marker(pytest.mark.sanitize)
    on_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if on_gpu and not _gpu_count():
        config.hook.pytest_deselected(items=on_gpu)
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


def _on_gpu(name):
    return pytest.param(name, marks=pytest.mark.gpu)


@pytest.fixture(params=["numpy", "emulated", _on_gpu("cupy"), _on_gpu("torch-cuda")])
def backend(request):
    """Each way of running an op that takes strided arrays and `out`."""
    return BACKENDS[request.param]()


@pytest.fixture(params=["torch-cpu", "jax"])
def framework(request):
    """The remaining frameworks. They share their arithmetic with `backend`, so a few cases are enough."""
    return BACKENDS[request.param]()
