"""The CUDA plans on kernels/quantize_squares.cuh, and the numbers that tune it for an H100."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from ..._core.arrays import View, ceil_div
from ..._core.dtypes import ITEMSIZE
from ..._core.plan import Launch, Plan
from ..._cuda import fields, groups, tiling
from ..._cuda.fields import ABSENT, Field
from ..._cuda.tiling import Bands, Columns, Tiling
from ..activation.formula import Formula
from ..activation.operands import Operands
from . import parts
from .format import SIDE
from .parts import COLUMN_SIZE, PART_SIZE
from .stores import Stores


class Tuning(NamedTuple):
    turns: int  # rows that each thread takes
    turns_ahead: int  # rows that a thread has loaded ahead of the one that it computes
    resident: int  # threads on a multiprocessor
    planes: int = 1  # of shared memory, each with 16 bytes for every thread and row


UNARY = Tuning(turns=8, turns_ahead=7, resident=768)
GATED = Tuning(turns=4, turns_ahead=3, resident=1024)
BACKWARD = Tuning(turns=4, turns_ahead=1, resident=1024, planes=2)
# The sums for a bias's gradient need more than the 64 registers that 1,024 threads leave each.
BACKWARD_WITH_BIAS = Tuning(turns=8, turns_ahead=2, resident=768, planes=2)
MIXED_RUNS = Tuning(turns=4, turns_ahead=3, resident=1024, planes=2)  # a packed dx as one part

_ACROSS = SIDE // PART_SIZE
_PLANE_BYTES = 16 * _ACROSS * SIDE


class Squares:
    """One launch. Its bands are the squares' rows, counted within each matrix of x."""

    def __init__(self, operands: Operands, stores: Stores, is_first_pass: bool) -> None:
        self.operands, self._stores, self._is_first_pass = operands, stores, is_first_pass
        self._is_backward, self._has_whole_runs = "dy" in operands.given, parts.has_whole_runs(operands, stores)
        run = parts.packed_run(operands)
        self._short_run = run if run in (1, 2, 4) else 0  # a thread's columns of dx then are whole pairs
        self._tuning = self._choose_tuning()
        x = operands.given["x"].shape
        self._slabs, self._slab_rows = math.prod(x[:-2]), math.prod(x[-2:-1])
        by_slab = any(store.copy.is_transposed or store.format.block == "square" for store in stores.all)
        if not (by_slab or "row_counts" in operands.given or operands.is_per_expert):
            self._slabs, self._slab_rows = 1, operands.rows
        # A matrix without rows still has columns, each of which may have a scale.
        self.bands: Bands = groups.slab_bands(
            operands.given.get("row_counts"), self._slabs, self._slab_rows, SIDE, least=1
        )
        self.tiles = self._tiles()

    def _choose_tuning(self) -> Tuning:
        if not self._is_backward:
            return GATED if self.operands.formula.gated else UNARY
        if not self._has_whole_runs:
            return MIXED_RUNS
        return BACKWARD_WITH_BIAS if "bias" in self.operands.given else BACKWARD

    def _tiles(self) -> Tiling:
        operands, tuning = self.operands, self._tuning
        columns = parts.part_columns(operands, _ACROSS)
        if not self._has_whole_runs:  # the squares then cover all of dx
            pairs = PART_SIZE // 2 if self._short_run else math.gcd(columns.chunk, parts.packed_run(operands))
            chunk, threads = min(columns.chunk, pairs), max(ceil_div(2 * operands.width, SIDE), 1) * _ACROSS
            columns = Columns(operands.width, chunk, pairs // chunk, 1, threads)
        return Tiling(columns, _ACROSS, SIDE // tuning.turns, SIDE, _ACROSS)

    def _prefetches_scales(self, is_transposed: bool) -> bool:
        """Whether a square's scales in that direction are a few bytes in each of 128 places."""
        formats = [store.format for store in self._stores.all if store.copy.is_transposed == is_transposed]
        are_scattered = any(isinstance(each.block, int) and each.layout == "row_major" for each in formats)
        return are_scattered and not self._is_first_pass and self.operands.target.prefetch_bytes > 0

    def _groups(self) -> Field:
        if "group_sizes" not in self.operands.given:
            return ABSENT
        sizes = self.operands.given["group_sizes"]
        experts, offsets = sizes.shape[0], fields.values(self.operands.take_offsets(sizes))
        numbers = fields.integer(experts), fields.integer((1 << experts.bit_length()) >> 1)
        return fields.record("RowGroups", [offsets], *numbers, offsets)

    def _parked_dtype(self) -> str:
        """The dtype in which values wait in shared memory for the transposed store. 16 bits need half the room."""
        formula, given = self.operands.formula, self.operands.given
        dtype = formula.x_dtype or given["x"].dtype
        if dtype not in ("float16", "bfloat16"):
            return "float32"
        is_plain = formula.function == "identity" and not formula.gated and formula.scale is None
        if is_plain and given.keys().isdisjoint(("dy", "bias", "row_scale")):
            return dtype  # y is x itself
        # A square's two copies are each other's transpose, so neither is made from rounded values.
        return "float32" if any(store.format.block == "square" for store in self._stores.all) else "bfloat16"

    def launch(
        self,
        members: Mapping[str, Field] = {},
        constants: Mapping[str, bool] = {},
        sum_bytes: int = 0,
        partials: Mapping[str, View] = {},
    ) -> Launch:
        """The arguments are for a backward pass, whose sums down the columns take `sum_bytes` of shared memory."""
        operands, stores, tuning = self.operands, self._stores, self._tuning
        active = [store for store in stores.all if store.needs_first_pass or not self._is_first_pass]
        has_columns = any(store.copy.is_transposed for store in active)
        has_squares = any(store.format.block == "square" for store in active)
        parked = self._parked_dtype()
        count = 1 + (self._is_backward and operands.formula.gated and self._has_whole_runs)
        planes = min(tuning.planes, count * ITEMSIZE[parked] // 2)
        producer = "Forward" if not self._is_backward else "Backward" if self._has_whole_runs else "PackedGradient"
        return operands.launch(
            "quantize_squares",
            self.tiles,
            self.bands,
            {
                **parts.members(operands, stores, self._is_first_pass, _ACROSS),
                "groups": self._groups(),
                "packed_run": ABSENT if self._has_whole_runs else fields.divisor(parts.packed_run(operands)),
                **members,
            },
            {
                **parts.constants(operands, stores),
                "ragged_columns": self._slab_rows % COLUMN_SIZE != 0,
                "short_run": self._short_run,
                "loops": False,
                "unrolls_rows": True,
                "prefetches_row_scales": self._prefetches_scales(False),
                "prefetches_column_scales": self._prefetches_scales(True),
                "turns": tuning.turns,
                "turns_ahead": tuning.turns_ahead,
                "parts": count,
                "planes": planes,
                "has_columns": has_columns,
                "has_squares": has_squares,
                "rows_wait": has_squares and stores.all[0].format.block == "square",
                "finds_experts": operands.is_per_expert and "group_sizes" in operands.given,
                "sums_down": sum_bytes > 0,
                **constants,
            },
            types={"Producer": f"{producer}<Params>", "Parked": fields.C_TYPES[parked]},
            shared_bytes=max(planes * _PLANE_BYTES * has_columns, sum_bytes, tiling.ROW_SUM_BYTES),
            resident=tuning.resident,
            partials=partials,
        )


def operands_of(formula: Formula, stores: Stores, *, without: frozenset[str] = frozenset()) -> Operands:
    """For kernels whose stores go by a row's number and a column's place."""
    views = {name: view for name, view in stores.plain_views.items() if name not in without}
    return Operands(formula, views, stores.kept, stores.target, workspace=stores.workspace, as_given=True)


def find_row_amaxes_first(stores: Stores) -> None:
    for store in stores.all:
        if store.format.block == "row":
            store.find_amaxes_first()


def forward(formula: Formula, stores: Stores) -> Plan:
    operands = operands_of(formula, stores)
    find_row_amaxes_first(stores)
    launches = stores.launches(lambda is_first: [Squares(operands, stores, is_first).launch()])
    return stores.finished(operands.plan(*launches, stretches=False))
