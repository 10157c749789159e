"""Finds *regions*: runs of pointwise steps that one op can replace, since only the last result is used elsewhere."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._core.expressions import UP, X
from .._frameworks.torch.routes import PLAIN_TYPES
from .._ops.op import Op
from .matching import op_of
from .nodes import Node
from .pointwise import CONDITIONS, Formula, is_pointwise
from .source import Unreadable
from .trace import Trace


class Packing(NamedTuple):
    """How the module splits one tensor into a region's two inputs. The op can take that tensor whole instead."""

    whole: Node
    steps: list[Node]  # the chunk, split or slices
    options: dict[str, Any]
    half: int | Node | None  # the column at which it is cut, if the code names one; fusing needs the middle


@dataclasses.dataclass
class Region:
    steps: list[Node]
    inputs: list[Node]  # in the op's order: the gate first
    parameters: dict[str, Node]
    op: Op


def parameter_fits(parameter: Tensor, x: Tensor, width: int) -> bool:
    return type(parameter) in PLAIN_TYPES and parameter.device == x.device and parameter.numel() in (1, width)


def without_unused_facts(nodes: list[Node], results: list[Node]) -> list[Node]:
    needed, kept = set(results), []
    for node in reversed(nodes):
        if node.kind != "fact" or node in needed:
            kept.append(node)
            needed.update(node.operands)
    return kept[::-1]


def users_of(nodes: Sequence[Node], results: Sequence[Node]) -> dict[Node, set[Node | None]]:
    """For each node, the steps that read it. None among them means that the `forward` returns it."""
    users: dict[Node, set[Node | None]] = {node: {None} for node in results}
    for node in nodes:
        for operand in node.operands:
            users.setdefault(operand, set()).add(node)
    return users


def _operands_of(steps: list[Node]) -> list[Node]:
    return list(dict.fromkeys(each for step in steps for each in step.operands if each not in steps))


def region_ending_at(root: Node, trace: Trace, nodes: Sequence[Node], users: dict[Node, set[Node | None]]) -> Region:
    """The longest region whose last step is `root`. Raises if no op can compute it."""
    members: set[Node | None] = {root}
    for node in reversed(nodes[: nodes.index(root)]):
        if node in users and users[node] <= members and (node.name == "dtype" or is_pointwise(node, trace.dtypes)):
            members.add(node)
    steps = [node for node in nodes if node in members]
    while len(steps) > 1 and sum(each.kind != "weight" for each in _operands_of(steps)) > 2:
        del steps[0]  # an op takes two tensors, so the earliest steps stay PyTorch's
    outside = _operands_of(steps)
    inputs = [each for each in outside if each.kind != "weight"]
    weights = [each for each in outside if each.kind == "weight"]
    if len(inputs) not in (1, 2) or any(each.kind == "fact" or each.name in CONDITIONS for each in inputs):
        raise Unreadable("its formula is not one of one or two tensors")
    if any(len(each.shape or ()) > 1 or not (each.dtype and each.dtype.is_floating_point) for each in weights):
        raise Unreadable("its formula has a parameter that is not a vector of floats")

    formula, parameters = Formula(), {f"p{position}": each for position, each in enumerate(weights)}
    known = {each: formula.add(*leaf) for each, leaf in zip(inputs, (X, UP), strict=False)}
    known |= {each: formula.add("parameter", position) for position, each in enumerate(weights)}
    for step in steps:
        if step.name != "dtype":
            known[step] = formula.add_step(step, known)
    op, is_swapped = op_of(formula, known[root], list(parameters))
    if op.is_gated != (len(inputs) == 2):
        raise Unreadable("its formula takes a dtype from another tensor")
    return Region(steps, inputs[::-1] if is_swapped else inputs, parameters, op)


def _last_axis_slice(node: Node) -> tuple[Any, Any, Any] | None:
    """The start, stop and step of `whole[..., start:stop:step]`."""
    whole, index = node.args
    if not (isinstance(index, tuple) and index and isinstance(last := index[-1], slice)):
        return None
    takes_all_rows = index[:-1] == (...,) or (whole.shape and index[:-1] == (slice(None),) * (len(whole.shape) - 1))
    return (last.start or 0, last.stop, last.step or 1) if takes_all_rows else None


def _cut(whole: Node, split: Node) -> tuple[bool, Any]:
    """Whether `split` makes two parts along the last axis, and the width of the first if it is given."""
    by_keyword = [value for key, value in split.kwargs.items() if key != "dim"]  # the size, which has several names
    size, dim = (*split.args[1:], *by_keyword, split.kwargs.get("dim", 0))[:2]
    is_last = dim == -1 or (whole.shape is not None and dim == len(whole.shape) - 1)
    if split.name == "chunk":
        return is_last and size == 2, None
    sizes = set(size) if isinstance(size, tuple | list) and len(size) == 2 else [size]
    half = next(iter(sizes))
    return is_last and len(sizes) == 1 and isinstance(half, int | Node), half


def packing_of(region: Region) -> Packing | None:
    parts = region.inputs
    if len(parts) != 2 or any(part.name != "getitem" for part in parts) or parts[0].args[0] is not parts[1].args[0]:
        return None
    whole = parts[0].args[0]
    if whole.kind == "operation" and whole.name in ("chunk", "split") and whole.args:
        split, whole, indices = whole, whole.args[0], [part.args[1] for part in parts]
        is_in_two, half = _cut(whole, split)
        if is_in_two and indices in ([0, 1], [1, 0]):
            return Packing(whole, [split, *parts], {"gate_first": indices[0] == 0}, half)
        return None
    slices = [_last_axis_slice(part) for part in parts]
    for gate_first, (first, second) in ((True, slices), (False, slices[::-1])):
        if (first, second) == ((0, None, 2), (1, None, 2)):
            return Packing(whole, parts, {"gate_first": gate_first, "interleave": 1}, None)
        if first and first[1] is not None and (first, second) == ((0, first[1], 1), (first[1], None, 1)):
            return Packing(whole, parts, {"gate_first": gate_first}, first[1])
    return None


def with_packing(region: Region, packing: Packing | None) -> Region:
    """The region extended by the steps that split its inputs, so that its op takes the whole tensor."""
    if packing is None:
        return region
    op = region.op.with_options(**packing.options)
    return Region([*packing.steps, *region.steps], [packing.whole], region.parameters, op)
