"""The ops that take tokens to their experts and back."""

import dataclasses
from collections.abc import Sequence
from typing import Any, SupportsIndex

from .._core.results import Grads, container
from .._families.routing import Combine, Permute, Route
from .._families.routing.family import MOST_EXPERTS, MOST_ROWS
from .._frameworks import constant, run
from .fixed import FixedOp, with_given
from .formats import AnyFormat
from .options import whole_number
from .quantized import Quantized


@container
@dataclasses.dataclass(eq=False)
class Routing:
    """Where each of T tokens' K choices of an expert lies among R rows that are sorted by expert. All are int32.

    group_sizes  [E]     how many rows each expert has, the filler rows for `align` included
    rows         [T, K]  the row of each choice, or -1 if it was dropped
    choices      [R]     the inverse: t * K + k for the row of token t's choice k, or -1 for a row without a choice
    """

    group_sizes: Any
    rows: Any
    choices: Any


def route_call(name: str, /, num_experts: Any, align: Any = 1, with_ends: bool = False) -> str:
    """The text of the call. With `with_ends` it also gives the groups' ends, for a grouped matrix product."""
    experts, align = whole_number(f"{name}: num_experts", num_experts), whole_number(f"{name}: align", align)
    if experts > MOST_EXPERTS:
        raise ValueError(f"{name}: num_experts must be at most {MOST_EXPERTS}, got {experts}")
    if experts * align > MOST_ROWS:
        raise ValueError(f"{name}: a routing has at most 2**30 rows, but align={align} needs {experts * align}")
    return Route(name=name, experts=experts, align=align, with_ends=with_ends).text


def _require_routing(what: str, routing: Any) -> None:
    if not isinstance(routing, Routing):
        raise TypeError(f"{what} must be a cupy_act.Routing, got {type(routing).__name__}")


def _indices(op: str, routing: Routing) -> dict[str, Any]:
    _require_routing(f"{op}: routing", routing)
    return {"rows": routing.rows, "choices": routing.choices}


def route(
    expert_ids: Any, num_experts: SupportsIndex, align: SupportsIndex = 1, *, out: Routing | None = None
) -> Routing:
    """Sorts the tokens' choices by expert, keeping their order within each.

    expert_ids  [T, K], int32 or int64. An id outside 0 to num_experts - 1 is dropped
    align       each expert's rows are a multiple of this, by filler rows at their end

    There are T * K + num_experts * (align - 1) rows, rounded up to a multiple of `align`, whatever the ids are.
    """
    buffers = {}
    if out is not None:
        _require_routing("route: out", out)
        buffers = with_given({}, group_sizes=out.group_sizes, rows=out.rows, choices=out.choices)
    call = constant(route_call, "route", {"num_experts": num_experts, "align": align})
    results = run(call, {"x": expert_ids}, buffers)
    return Routing(results["group_sizes"], results["rows"], results["choices"])


class PermuteOp(FixedOp):
    """Copies each token of x [T, D] to the rows [R, D] that a routing gives its choices. The other rows are 0.

    x may also be [T, K, D], with a row for each choice.
    """

    name = "permute"
    _call = Permute(name=name).text

    def __call__(self, x: Any, routing: Routing, *, out: Any = None) -> Any:
        return run(self._call, {"x": x, **_indices(self.name, routing)}, with_given({}, y=out))["y"]

    def backward(
        self,
        dy: Any,
        x: Any,
        routing: Routing,
        *,
        wrt: Sequence[str] | None = None,
        return_output: bool = False,
        out: Grads | None = None,
    ) -> Grads:
        """The gradient of x."""
        return self._backward(self._call, {"x": x, "dy": dy, **_indices(self.name, routing)}, wrt, return_output, out)

    def quantize(
        self, x: Any, routing: Routing, *, format: AnyFormat, quant_scale: Any = None, out: Quantized | None = None
    ) -> Quantized:
        """The forward call, stored as FP8 or FP4 in the same pass, as by an activation's `quantize`."""
        return self._quantize(self._call, {"x": x, **_indices(self.name, routing)}, format, quant_scale, out)


class CombineOp(FixedOp):
    """Adds rows [R, D] up into tokens [T, D]: y[t] = sum over k of probs[t, k] * the row of token t's choice k.

    Without `probs` every weight is 1. Rows without a choice, and a dropped choice's probs, play no part.
    """

    name = "combine"
    _call = Combine(name=name).text

    def __call__(self, rows: Any, routing: Routing, probs: Any = None, *, out: Any = None) -> Any:
        arrays = with_given({"x": rows, **_indices(self.name, routing)}, probs=probs)
        return run(self._call, arrays, with_given({}, y=out))["y"]

    def backward(
        self,
        dy: Any,
        rows: Any,
        routing: Routing,
        probs: Any = None,
        *,
        wrt: Sequence[str] | None = None,
        return_output: bool = False,
        out: Grads | None = None,
    ) -> Grads:
        """The gradients of rows, in `Grads.x`, and of probs."""
        arrays = with_given({"x": rows, "dy": dy, **_indices(self.name, routing)}, probs=probs)
        return self._backward(self._call, arrays, wrt, return_output, out)


permute = PermuteOp()
combine = CombineOp()
