"""What the `cupy_act` logger shows at level DEBUG: each new plan, and each kernel that is loaded."""

import logging
import re
from collections.abc import Iterable

from .._core.arrays import View, dense_strides
from .._core.plan import Launch, Plan
from .source import entry_name

LOGGER = logging.getLogger("cupy_act")

_SIZE = re.compile(r"constexpr auto (\w+) = ([1-9]\d*);")  # a number that a kernel is specialised on


def _array(view: View) -> str:
    text = f"{view.name} {view.dtype}{list(view.shape)}"
    strides = tuple(stride // view.itemsize for stride in view.strides)
    if strides != dense_strides(view.shape):
        text += f" with strides {strides}"
    return f"{text}, {view.misalignment} bytes past a multiple of 16" if view.misalignment else text


def _launch(launch: Launch, rows: int) -> str:
    across, down = launch.threads
    sizes = "".join(f", {name}={value}" for name, value in _SIZE.findall(launch.kernel.members))
    grid = f"{launch.blocks(rows)} blocks of {across} x {down} threads"
    return f"{entry_name(launch.kernel)}: {grid}, {launch.shared_bytes} bytes of shared memory{sizes}"


def log_plan(name: str, views: Iterable[View], plan: Plan) -> None:
    if LOGGER.isEnabledFor(logging.DEBUG):
        lines = [_launch(launch, plan.rows) for launch in plan.launches if launch.blocks(plan.rows)]
        lines.append(f"workspace: {plan.workspace_bytes} bytes")
        LOGGER.debug("%s: plan for %s\n  %s", name, "; ".join(map(_array, views)), "\n  ".join(lines))
