"""Forked and spawned workers, and a damaged kernel cache."""

import numpy as np
import pytest

from tests.support.cases import F32, Y
from tests.support.compare import assert_about
from tests.support.processes import finish, start

SETUP = """
    import multiprocessing, os, signal, sys, numpy as np, cupy_act as ca
    signal.alarm(300)  # a hang must fail
    x = host = np.tile(np.repeat(np.float32([1, 2]), 64), (4, 1))
"""
ON_THE_GPU = "import cupy; x = cupy.asarray(host)"
IN_A_WORKER = """
    ca.swiglu(x)
    with multiprocessing.get_context(os.environ["METHOD"]).Pool(1) as pool:
        for op in (ca.swiglu, ca.define("own", lambda a: a * ca.math.sigmoid(a)).gated()):
            y = pool.apply(op, (x,))
            assert type(y) is type(x)
            print(y.tolist()[0][0])
"""
# The lock is held as it is while another thread compiles.
FORK = """
    from cupy_act._cuda.gpu import gpu
    with gpu(0)._lock:
        if not (child := os.fork()):
            signal.alarm(60)
            for call in calls:
                try:
                    call()
                except RuntimeError as error:
                    print(error)
            print(ca.swiglu(host)[0, 0], flush=True)
            os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    print(ca.swiglu(x).tolist()[0][0])
"""


def assert_printed_y(lines, count):
    assert len(lines) == count
    assert_about(np.array(lines, F32), Y)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_on_the_cpu(method):
    assert_printed_y(finish(start(SETUP, IN_A_WORKER, METHOD=method)).split(), 2)


@pytest.mark.gpu
def test_a_spawned_worker_on_the_gpu():
    assert_printed_y(finish(start(SETUP, ON_THE_GPU, IN_A_WORKER, METHOD="spawn")).split(), 2)


@pytest.mark.parametrize(
    "setup",
    [
        pytest.param(
            f"{ON_THE_GPU}; ca.swiglu(x); calls = [lambda: ca.swiglu(x), lambda: ca.l2_norm(x)]",
            marks=pytest.mark.gpu,
            id="cupy",
        ),
        pytest.param(
            """
            from unittest.mock import MagicMock
            cupy = sys.modules["cupy"] = MagicMock(ndarray=(), __version__="14.2.0")
            cupy.cuda.Device().compute_capability = "80"
            cupy.cuda.runtime.deviceGetAttribute.return_value = 0
            import cupy_act._cuda.gpu
            from tests.emulator import driver_library
            cupy_act._cuda.gpu._driver_library = driver_library
            calls = [lambda: gpu(0).current_context(), lambda: gpu(0).load("a new kernel")]
            """,
            id="mock",
        ),
    ],
)
def test_a_fork_after_cuda_gets_an_error_on_the_gpu_and_works_on_the_cpu(setup):
    warm, cold, *values = finish(start(SETUP, setup, FORK)).splitlines()
    assert warm == cold
    assert warm.startswith("cupy_act: a process forked")
    assert_printed_y(values, 2)


@pytest.mark.gpu
def test_damaged_files_in_the_kernel_cache_are_rebuilt(tmp_path):
    def run():
        calls = "for limit in ({}, {'limit': 5}, {'limit': 5, 'clamp_at': 'before_bias'}):"
        calls += " print(ca.swiglu(x, **limit).get()[0, 0])"
        printed = finish(start(SETUP, ON_THE_GPU, calls, CUPY_CACHE_DIR=tmp_path, CUPY_CACHE_IN_MEMORY=0))
        assert_printed_y(printed.split(), 3)

    run()
    damaged = {}
    for number, path in enumerate(tmp_path.glob("*.cubin")):
        data = path.read_bytes()
        half = len(data) // 2
        damaged[path] = [b"", data[:half], data[:half] + b"\xa5" * (len(data) - half)][number % 3]
        path.write_bytes(damaged[path])
    assert len(damaged) >= 3
    run()
    assert all(path.read_bytes() != data for path, data in damaged.items())
