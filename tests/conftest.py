"""The back-end fixtures, and which tests run on this hardware."""

import ctypes
import gc
import os

import pytest

# JAX would otherwise take most of the GPU in each of the parallel workers.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
pytest.register_assert_rewrite("tests.support")

from tests.support import sampling, thrift  # noqa: E402

thrift.apply()

from tests.support.backends import BACKENDS  # noqa: E402


def _gpu_count():
    """Asks the driver, so that a GPU with a broken CuPy fails its tests and does not hide them."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="run every case, and not a sample of the slow ones")


def pytest_configure(config):
    if config.getoption("thorough") or "CUPY_ACT_TEST_SEARCH" in os.environ:
        os.environ[sampling.VARIABLE] = "1"
    if not sampling.is_thorough():  # otherwise XLA optimises as it does for users
        os.environ["XLA_FLAGS"] = thrift.quick_xla_flags()
    config.addinivalue_line("markers", "kernel_path: a small case whose CuPy variant gets the marker `sanitize`")


@pytest.hookimpl(tryfirst=True)  # markers must be in place before `-m` reads them
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("kernel_path") and item.callspec.params.get("backend") == "cupy":
            item.add_marker(pytest.mark.sanitize)
        if sampling.is_in_a_slow_matrix(item):
            item.add_marker(pytest.mark.thorough(one_in=3))
    dropped = set() if _gpu_count() else {item for item in items if item.get_closest_marker("gpu")}
    if not sampling.is_thorough() and not any("::" in argument for argument in config.args):
        dropped |= sampling.left_out([item for item in items if item not in dropped])
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture(autouse=True, scope="module")
def _short_collections():
    """The collector skips what the frameworks and earlier files have left alive."""
    gc.collect()
    gc.freeze()


def _on_gpu(name):
    return pytest.param(name, marks=pytest.mark.gpu)


# Nearly every case costs a kernel or two, which g++ takes far longer to build than the case takes to run.
EMULATED = pytest.param("emulated", marks=pytest.mark.thorough(one_in=5))


@pytest.fixture(params=["numpy", EMULATED, _on_gpu("cupy"), _on_gpu("torch-cuda")])
def backend(request):
    """Each way of running an op that takes strided arrays and `out`."""
    return BACKENDS[request.param]()


@pytest.fixture(params=["torch-cpu", "jax"])
def framework(request):
    """The remaining frameworks. They share their arithmetic with `backend`, so a few cases are enough."""
    return BACKENDS[request.param]()
