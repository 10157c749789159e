"""The CUDA plan of the convolution, forward or backward: which kernels serve a call."""

from ..._core.arrays import Views
from ..._core.plan import Plan, Target
from . import tuning
from .along_time import along_time
from .formula import Conv
from .history import move_history, pool_copy
from .operands import Operands, is_along_time
from .step import is_step, step
from .walk import walk


def convolution(formula: Conv, views: Views, kept: frozenset[str], target: Target) -> Plan:
    call = Operands(formula, views, target)
    is_given, launches = "history_out" in kept, call.preparation
    if "slots" in views and "history_out" in views and not is_given:
        launches.append(pool_copy(formula, views, target))
    if is_step(call):
        return Plan((*launches, step(call)), call.sequences)

    has_time_adjacent = call.tokens >= tuning.ALONG_TIME_FROM and any(map(is_along_time, call.like_x))
    writes_history = "history_out" in views or "dhistory" in views
    moves_apart = writes_history and (has_time_adjacent or call.history_length > tuning.SHORT_HISTORY)
    launches.append(along_time(call) if has_time_adjacent else walk(call, writes_history and not moves_apart))
    if moves_apart:  # last, because the new history may overwrite the old one
        launches.append(move_history(call, may_be_in_place=is_given and "history" in call.arrays))
    return Plan((*launches, *call.workspace.add_up(target)), call.tokens, call.workspace.size)
