"""Fresh interpreters, for what happens once per process."""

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
