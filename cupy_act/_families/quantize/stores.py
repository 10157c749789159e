"""The host's half of common/store.cuh: a call's quantised copies as the kernels take them."""

import math
from collections.abc import Callable, Sequence

from ..._core.arrays import Shape, View, Views, ceil_div, next_power_of_two
from ..._core.plan import Launch, Plan, Target
from ..._cuda import fields, tiling
from ..._cuda.fields import ABSENT, C_TYPES, Field
from ..._cuda.tiling import Columns
from ..._cuda.workspace import Workspace, zeroing
from .format import E4M3, Copy, Format

NO_STORE = Field("NoStore", ABSENT.parts)


def block_columns(format: Format, width: int, chunk: int, per_thread: int) -> Columns:
    """Columns such that each thread's share one scale, and the threads under one scale are adjacent."""
    lanes = (
        format.columns // per_thread
        if format.columns
        else min(tiling.WARP, next_power_of_two(ceil_div(width, per_thread)))
    )
    strip = 1 if format.is_fp4 and chunk == 1 else lanes  # a thread must have both columns of a byte
    return Columns(width, chunk, per_thread // chunk, strip, max(ceil_div(width, lanes * per_thread), 1) * lanes)


def merged_rows(format: Format, outer: Shape, views: Views) -> tuple[Shape, dict[str, View]]:
    """Merges the outer axes. Squares are counted within each matrix, so for them the last outer axis stays apart."""
    own = outer[-1:] if format.block == "square" else ()
    merged, views = tiling.merge_outer_axes(
        outer[: len(outer) - len(own)], {n: v.with_columns() for n, v in views.items()}
    )
    return merged + own, views


def scales_field(format: Format, view: View, rows: int, width: int) -> Field:
    blocks = fields.integer(format.blocks(width))
    if format.layout == "packed":
        return fields.record("PackedScales", [fields.matrix(view)], fields.matrix(view), blocks)
    view = view._replace(dtype=format.scale_type)
    if format.layout == "swizzled":
        return fields.record("SwizzledScales", [fields.values(view)], fields.values(view), fields.integer(rows), blocks)
    template = "SquareScales" if format.block == "square" else "RowScales"
    return fields.record(template, [fields.matrix(view)], fields.matrix(view))


def one_value(view: View | None) -> Field:
    return fields.values(view and view.reshaped((1,), (0,)))


class Store:
    """One quantised copy of a result, and whether a first pass must find its amaxes."""

    def __init__(self, copy: Copy, stores: "Stores") -> None:
        self.copy, self.format, self._stores = copy, copy.format, stores
        self.arrays = {name: stores.views[copy.prefix + name] for name in self.format.array_names}
        self.kept = {name for name in ("data", "scale") if copy.prefix + name in stores.kept and not copy.is_transposed}
        *outer, columns = self.arrays["data"].shape or (1,)
        self.outer, self.rows, self.width = tuple(outer), math.prod(outer), columns * (1 + self.format.is_fp4)
        self._given = stores.given if self.format.takes_given_scale else ABSENT
        self.needs_first_pass = self.format.has_tensor_scale and self._given is ABSENT
        if self.needs_first_pass and "amax" not in self.arrays:
            self.arrays["amax"] = stores.workspace.take((), "float32")

    def find_amaxes_first(self) -> None:
        """For a kernel in which no block of threads sees a whole row, or a whole square."""
        if self.format.block in ("row", "square"):
            self.needs_first_pass = True
            self.arrays["amaxes"] = self._stores.workspace.take(self.arrays["scale"].shape, "float32")

    def reset(self) -> list[Launch]:
        """The launch of reset_amax, if the tensor's amax must start at 0, or no thread may get to store its scale."""
        if not self.format.has_tensor_scale or ("amax" not in self.arrays and self.rows and not self.kept):
            return []
        members = {"store": self._field(self.format, 1, False, ABSENT, ABSENT)}
        kernel, parts = fields.specialise("reset_amax", types={}, constants={}, fields=members, launch_bounds=(1, 1))
        return [Launch(kernel, parts, lambda _: 1, (1, 1))]

    def field(
        self, is_first_pass: bool, chunk: int, per_thread: int, row_lanes: int, arranged: Views | None = None
    ) -> Field:
        """The Store of common/store.cuh, for threads that have `per_thread` columns each, in chunks of `chunk`.

        A kernel that calls `put_at` passes the data and the scale in `arranged`, with the outer axes of its other
        arrays.
        """
        format = self.format
        if is_first_pass and format.has_tensor_scale:
            format = format._replace(block="tensor")
        lanes = format.columns // per_thread if format.columns else row_lanes
        has_rows = format.has_row_scales or format.block == "square"
        by_row = {n: v for n, v in self.arrays.items() if n in ("data", "amaxes") or (n == "scale" and has_rows)}
        outer, by_row = ((1,), dict(arranged)) if arranged else merged_rows(format, self.outer, by_row)
        amaxes = fields.matrix(by_row.get("amaxes"))
        if is_first_pass:
            return (
                self._field(format, lanes, True, ABSENT, ABSENT, amaxes, outer) if self.needs_first_pass else NO_STORE
            )
        data = fields.matrix(by_row["data"]._replace(dtype="uint8"), max(chunk // (1 + format.is_fp4), 1))
        data = data._replace(type=data.type.replace("u8", C_TYPES[format.element], 1))
        scales = ABSENT
        if format.block != "tensor":
            scales = scales_field(format, by_row.get("scale", self.arrays["scale"]), self.rows, self.width)
        finds_amax = format.block == "tensor" and not self.needs_first_pass
        return self._field(format, lanes, finds_amax, data, scales, amaxes, outer)

    def _field(
        self,
        format: Format,
        lanes: int,
        finds_amax: bool,
        data: Field,
        scales: Field,
        amaxes: Field = ABSENT,
        outer: Shape = (1,),
    ) -> Field:
        scope = "block" if isinstance(format.block, int) else format.block
        rounding = "e4m3" if format.scale_type == E4M3 else format.rounding
        described = [C_TYPES[format.element], f"Scope::{scope}", format.columns, f"Rounding::{rounding}"]
        duties = fields.record("Duties", [lanes, finds_amax, "data" in self.kept, "scale" in self.kept])
        result = self.arrays.get("tensor_scale", self.arrays["scale"]) if format.has_tensor_scale else None
        of_tensor = one_value(self.arrays.get("amax")), self._given, one_value(result)
        rest = fields.record("TensorScale", of_tensor, *of_tensor), amaxes, fields.outer(outer)
        arguments = fields.record("Format", described), duties, data, scales, *rest  # type: ignore[arg-type]
        return fields.record("Store", arguments, data, scales, fields.real(format.amax_floor, "float32"), *rest)


class Stores:
    """All copies of one call, and the workspace that its launches share."""

    def __init__(
        self, copies: Sequence[Copy], views: Views, kept: frozenset[str], quant_scale: float | None, target: Target
    ) -> None:
        self.views, self.kept, self.target, self.workspace = views, kept, target, Workspace()
        self.given = (
            one_value(views.get("quant_scale")) if quant_scale is None else fields.constant(quant_scale, "float32")
        )
        self.all = [Store(copy, self) for copy in copies]
        if any(store.copy.is_transposed and store.rows >= target.narrow_index_limit for store in self.all):
            self.target = target._replace(narrow_index_limit=0)  # a transposed copy may have far more rows than x
        own = {copy.prefix + name for copy in copies for name in copy.format.array_names} | {"quant_scale"}
        self.plain_views = {name: view for name, view in views.items() if name not in own}

    def launches(self, of_pass: Callable[[bool], Sequence[Launch]]) -> list[Launch]:
        """All launches, in order. `of_pass(True)` gives those of a first pass, which only finds amaxes."""
        amaxes = [store.arrays["amaxes"] for store in self.all if "amaxes" in store.arrays]
        launches = [launch for store in self.all for launch in store.reset()] + zeroing(amaxes, self.target)
        if any(store.needs_first_pass for store in self.all):
            launches += of_pass(True)
        return [*launches, *of_pass(False)]

    def finished(self, plan: Plan, launches: Sequence[Launch] | None = None) -> Plan:
        """The plan, with the whole workspace. It stretches only if no launch has a row count or a stride built in."""
        is_plain = all(
            s.format.layout == "row_major" and s.format.has_row_scales and not s.copy.is_transposed for s in self.all
        )
        stretches = plan.stretches and is_plain and not any(store.needs_first_pass for store in self.all)
        return Plan(plan.launches if launches is None else tuple(launches), plan.rows, self.workspace.size, stretches)
