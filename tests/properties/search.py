"""How hard the properties are tried.

Each gets a few seeded examples, or a third of them without --thorough. With CUPY_ACT_TEST_SEARCH=SECONDS each draws
fresh ones for that long, and SECONDSxCOPIES repeats it so that there is one for every xdist worker.
"""

import contextlib
import os
import time

import hypothesis
import pytest

from tests.support.sampling import is_thorough

_seconds, _, _copies = os.environ.get("CUPY_ACT_TEST_SEARCH", "0").partition("x")
SECONDS, COPIES = float(_seconds), int(_copies or 1)

copies = pytest.mark.parametrize("copy", range(COPIES))
on_devices = pytest.mark.parametrize("device", ["emulated", pytest.param("cupy", marks=pytest.mark.gpu)])


class _TimeIsUp(BaseException):
    """Hypothesis lets this through."""


def search(check, examples):
    """Runs `check(draw)`, which draws its own inputs."""
    if not is_thorough():
        examples = max(3, examples // 3)
    end, passed, has_failed = time.monotonic() + SECONDS, 0, False

    @hypothesis.settings(
        max_examples=10**9 if SECONDS else examples,
        derandomize=not SECONDS,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],  # every step of shrinking would compile kernels
        print_blob=True,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(hypothesis.strategies.data())
    def example(data):
        nonlocal passed, has_failed
        try:
            check(data.draw)
        except Exception:
            has_failed = True
            raise
        passed += 1
        if SECONDS and not has_failed and time.monotonic() > end:
            raise _TimeIsUp

    with contextlib.suppress(_TimeIsUp):
        example()
    print(f"{passed} examples")
