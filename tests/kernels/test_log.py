"""The `cupy_act` logger shows the plans that really run."""

import logging
import re

import numpy as np
import pytest

import cupy_act as ca
from tests.emulator import config_at, emulating
from tests.robustness.jobs import make_job, on_each_job
from tests.support import processes
from tests.support.backends import Emulated
from tests.support.cases import F32, shifted


@on_each_job
def test_the_log_has_the_grid_of_every_launch(caplog, name):
    job, launched = make_job(name), set()
    with emulating() as card, caplog.at_level(logging.DEBUG, "cupy_act"):

        def launch(config, *rest):
            config = config_at(config)
            launched.add((config.blocks, config.across, config.down, config.shared_bytes))

        card.launch = launch
        job.run(Emulated().put_all(job.arrays))
    logged = re.findall(r"\n  cupy_act_\w+: (\d+) blocks of (\d+) x (\d+) threads, (\d+) bytes", caplog.text)
    assert {tuple(map(int, grid)) for grid in logged} == launched != set()


def test_a_plan_is_logged_once_and_names_an_odd_layout(caplog):
    x = Emulated().put(shifted(np.ones((64, 6), F32))).T
    with emulating(), caplog.at_level(logging.DEBUG, "cupy_act"):
        ca.swiglu(x), ca.swiglu(x)
    (message,) = caplog.messages
    arrays = "x float32[6, 64] with strides (1, 6), 4 bytes past a multiple of 16; y float32[6, 32]"
    assert message.startswith(f"swiglu: plan for {arrays}\n  cupy_act_activation_forward: ")


def test_nothing_is_logged_above_debug(caplog):
    with emulating(), caplog.at_level(logging.INFO, "cupy_act"):
        ca.swiglu(Emulated().put(np.ones((6, 64), F32)))
    assert not caplog.messages


TWO_LOGGED_CALLS = """
    import logging, sys
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    logging.getLogger("cupy_act").setLevel(logging.DEBUG)
    import cupy, numpy as np, cupy_act as ca
    x = cupy.asarray(np.arange(-2, 6, dtype=np.float32))
    print(ca.squared_relu(ca.relu(x)).get().tolist())
"""


@pytest.mark.gpu
def test_the_log_on_a_gpu_without_the_early_launch():
    printed = processes.finish(processes.start(TWO_LOGGED_CALLS, CUPY_ACT_EARLY_LAUNCH=0))
    assert "early launch off" in printed
    assert printed.count("cupy_act_activation_forward: compiled or read from disk") == 2
    assert printed.splitlines()[-1] == "[0.0, 0.0, 0.0, 1.0, 4.0, 9.0, 16.0, 25.0]"
