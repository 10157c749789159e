"""The host's half of kernels/parts.cuh: how a thread's results reach the stores of y, or of dx and dup."""

from ..._core.arrays import ceil_div, round_up
from ..._cuda import fields
from ..._cuda.fields import ABSENT, Field
from ..._cuda.tiling import Columns
from ..activation.operands import Operands
from .format import SIDE
from .stores import NO_STORE, Stores

PART_SIZE = 8  # the adjacent columns of a thread
COLUMN_SIZE = 16  # the adjacent rows of a thread, going down a column


def packed_run(operands: Operands) -> int:
    """How many gates or ups lie together in a packed dx. It is 0 for any other result."""
    is_packed = operands.is_packed and "dy" in operands.given
    return (operands.formula.interleave or max(operands.width, 1)) if is_packed else 0


def has_whole_runs(operands: Operands, stores: Stores) -> bool:
    """Whether gates and ups of dx never share a thread's columns or a scale, so that each can be a part of its own."""
    blocks = [s.format.columns for s in stores.all if not s.copy.is_transposed or s.format.block == "square"]
    return packed_run(operands) % max(PART_SIZE, *blocks) == 0


def part_columns(operands: Operands, multiple: int) -> Columns:
    """PART_SIZE adjacent columns for each thread, with a row's threads rounded up to a `multiple`."""
    chunk, threads = operands.columns().chunk, max(ceil_div(operands.width, PART_SIZE), 1)
    return Columns(operands.width, chunk, PART_SIZE // chunk, 1, round_up(threads, multiple))


def members(operands: Operands, stores: Stores, is_first_pass: bool, row_lanes: int) -> dict[str, Field]:
    found = dict.fromkeys(("store", "up_store", "transposed", "up_transposed"), NO_STORE)
    for store in stores.all:
        name = "up_" * (store.copy.result == "dup") + ("transposed" if store.copy.is_transposed else "store")
        size, lanes = (COLUMN_SIZE, SIDE // COLUMN_SIZE) if store.copy.is_transposed else (PART_SIZE, row_lanes)
        found[name] = store.field(is_first_pass, size, size, lanes)
    run = packed_run(operands) if has_whole_runs(operands, stores) else 0
    return found | {"run": fields.divisor(run) if run else ABSENT, "stored_width": fields.integer(stores.all[0].width)}


def constants(operands: Operands, stores: Stores) -> dict[str, bool]:
    return {"gate_first": operands.formula.gate_first, "ragged_rows": stores.all[0].width % PART_SIZE != 0}
