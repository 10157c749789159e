"""A GPU's handler needs the GIL, so nothing may wait for XLA while holding it. A hang here ends as a failure."""

import subprocess

import pytest

from tests.support.processes import start

TWENTY_STEPS = """
    import jax, numpy as np, cupy_act as ca

    size = 512 if jax.default_backend() == "cpu" else 4096
    step = jax.jit(lambda x: ca.relu(x @ x) / size)
    x = step(jax.numpy.ones((size, size))).block_until_ready()
    for _ in range(20):
        x = step(x)
"""

CPU = pytest.param({"JAX_PLATFORMS": "cpu"}, id="cpu")
GPU = pytest.param({"JAX_PLATFORMS": "cuda"}, id="gpu", marks=pytest.mark.gpu)
# This moves a GPU's launches, and so the handler, to a thread of XLA's.
ASYNC_GPU = pytest.param(
    {"JAX_PLATFORMS": "cuda", "PJRT_GPU_ENABLE_ASYNC_DISPATCH": 1}, id="async_gpu", marks=pytest.mark.gpu
)


def after_twenty_steps(source, environment, code=0):
    process = start(TWENTY_STEPS, source, **environment)
    try:
        output, errors = process.communicate(timeout=90)
    except subprocess.TimeoutExpired:
        process.kill()
        pytest.fail(f"the process hangs: {process.communicate()}")
    assert (process.returncode, "Traceback" in errors) == (code, False), errors
    return output.strip()


ENDINGS = {
    "unread": "",
    "dropped": "del x",
    "deleted": "x.delete()",
    "under_a_mesh": "jax.set_mesh(jax.make_mesh((jax.device_count(),), ('a',))); del x",
}


@pytest.mark.parametrize("environment", [CPU, GPU, ASYNC_GPU])
@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.thorough(unless={"ending": ["dropped"]})
def test_exit_with_steps_pending(ending, environment):
    two_devices = {"JAX_NUM_CPU_DEVICES": 2}
    assert after_twenty_steps(f"{ENDINGS[ending]}\nprint('queued')", environment | two_devices) == "queued"


def test_exit_with_the_handler_of_a_stored_program_pending():
    source = """
        from cupy_act._frameworks.jax.handler import attribute

        text = attribute(ca.relu._plain_call, ["x"], ["y"])
        stored = jax.jit(lambda x: jax.ffi.ffi_call("cupy_act", x)(x @ x, call=text) / size)
        for _ in range(20):
            x = stored(x)
        del x
        print("queued")
    """
    assert after_twenty_steps(source, {"JAX_PLATFORMS": "cpu"}) == "queued"


@pytest.mark.parametrize("environment", [CPU, GPU])
def test_the_exit_code_is_kept(environment):
    assert after_twenty_steps("print('queued'); raise SystemExit(3)", environment, code=3) == "queued"


@pytest.mark.parametrize("environment", [ASYNC_GPU])
def test_a_result_that_has_no_memory_yet_does_not_hang(environment):
    """With this setting JAX gives no valid address for any pending result, its own too. It must still return."""
    source = "x.unsafe_buffer_pointer(); step(x).__dlpack__(); print(float(x[-1, -1]))"
    assert after_twenty_steps(source, environment) == "1.0"


@pytest.mark.parametrize("environment", [CPU, GPU])
def test_the_address_of_a_pending_result(environment):
    source = "print(x.unsafe_buffer_pointer() == x.block_until_ready().unsafe_buffer_pointer())"
    assert after_twenty_steps(source, environment) == "True"


@pytest.mark.parametrize("environment", [CPU, GPU])
def test_dlpack_export_of_a_pending_result(environment):
    module = "numpy" if environment["JAX_PLATFORMS"] == "cpu" else "cupy"
    source = f"print(float({module}.from_dlpack(x)[-1, -1]))"
    assert after_twenty_steps(f"import {module}; x = step(step(x)); {source}", environment) == "1.0"
