"""Fresh interpreters, for what happens once per process."""

import multiprocessing
import os
import subprocess
import sys
import textwrap
from pathlib import Path

from tests.support.thrift import GC_THRESHOLDS


def start(*sources, **environment):
    code = "\n".join(textwrap.dedent(source) for source in sources)
    return subprocess.Popen(
        [sys.executable, "-c", f"__import__('gc').set_threshold{GC_THRESHOLDS}\n{code}"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """What the process printed. It must succeed."""
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return output.strip()


def run_ranks(work, count, folder):
    """Runs `work(rank, folder)` in that many forks, which share this process's imports."""
    ranks = [multiprocessing.get_context("fork").Process(target=work, args=(rank, folder)) for rank in range(count)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert not any(process.exitcode for process in ranks)
