"""Fuses an MLP: its `forward` is written out again, with one op in the place of each formula between projections."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from .._frameworks.torch import internals
from .._frameworks.torch.routes import PLAIN_TYPES
from .._nn.arguments import FLOATS, working_dtype
from .._nn.functions import dense_tail
from .._ops.op import Op
from .calls import Call, traced
from .matching import described
from .nodes import Node, is_linear, is_projection, leaves, map_leaves
from .pointwise import ARITHMETIC, CONDITIONS, FORMULAS, is_pointwise
from .regions import (
    Packing,
    Region,
    packing_of,
    parameter_fits,
    region_ending_at,
    users_of,
    with_packing,
    without_unused_facts,
)
from .shapes import autocast_may_change, is_autocast, promoted_dtype
from .source import Source, Unreadable
from .trace import Trace, Value

_LINEAR_GLOBALS = vars(torch.nn.modules.linear)
_LINEAR = F.linear if inspect.isbuiltin(F.linear) else None


class _Statement(NamedTuple):
    """Lines of generated code, and the nodes whose variables they read."""

    lines: list[str]
    reads: list[Node]


def _recomputes(down: Any, x: Tensor) -> bool:
    """Whether the op and the projection after it may be one step for autograd, which then keeps a tensor less.

    Under checkpointing that would save nothing, and repeat the projection.
    """
    is_plain = type(down) is torch.nn.Linear and "forward" not in vars(down) and not internals.call_may_run_hooks(down)
    if not is_plain or internals.may_hook_saved_tensors():
        return False
    if getattr(torch.nn.Linear.forward, "__globals__", None) is not _LINEAR_GLOBALS or F.linear is not _LINEAR:
        return False  # some tools add adapters or casts to every `Linear` by replacing one of these
    weight = down.weight
    return type(weight) in PLAIN_TYPES and weight.requires_grad and working_dtype(weight) == x.dtype


def _replayed(source: Source, node: Node) -> str:
    """The line of code that repeats a step as the module did it."""
    arguments = [source.literal(each) for each in node.args]
    arguments += [f"**{source.literal(node.kwargs)}"] if node.kwargs else []
    if node.kind == "child":
        function = node.target
    else:
        function = f"{arguments.pop(0)}.{node.target}" if isinstance(node.target, str) else source.constant(node.target)
    return f"{node.variable} = {function}({', '.join(arguments)})"


def _ops_by_dtype(region: Region, op: Op) -> dict[torch.dtype, Op]:
    """For each dtype of the inputs, the op whose result has the dtype that the module's steps would give."""
    ops = {}
    for dtype in FLOATS:
        result = promoted_dtype(region.steps, dict.fromkeys(region.inputs, dtype))
        ops[dtype] = op if result == dtype else _with_dtype(op, result)
    return ops


@functools.lru_cache(maxsize=256)
def _with_dtype(op: Op, dtype: torch.dtype) -> Op:
    return op.with_options(out_dtype=dtype)


def _only_projected(node: Node | None, users: dict[Node, set[Node | None]]) -> bool:
    """Whether it is a projection, or a dropout that feeds only projections. Autocast casts their inputs anyway."""
    if node is None or is_projection(node):
        return node is not None
    return node.name.lower() == "dropout" and all(_only_projected(each, users) for each in users.get(node, ()))


def _fused(
    source: Source, region: Region, packing: Packing | None, down: Node | None, users: dict[Node, set[Node | None]]
) -> tuple[list[_Statement], Op]:
    """The code that replaces a region and `down`, the child that takes its result, if there is one; and the op.

    At each call it picks one of three ways: the module's own steps, for tensors that the op would not treat as PyTorch
    does, such as two that broadcast; the op and `down` as one recomputing step; or the op alone.
    """
    packed = with_packing(region, packing)
    inputs, op = packed.inputs, packed.op
    if not all(each.child is not None and is_linear(each.child) for each in inputs):
        op = op.with_options(order="K")  # PyTorch keeps its input's order in memory, and a later view may need it
    ops, tensor = _ops_by_dtype(region, op), source.constant(Tensor)
    x, y, names = inputs[0].variable, region.steps[-1].variable, [each.variable for each in inputs]

    fits = [*(f"type({name}) is {tensor}" for name in names), f"(op := {source.constant(ops)}.get({x}.dtype))"]
    fits += [f"{name}.dtype is {x}.dtype and {name}.shape == {x}.shape" for name in names[1:]] or [f"{x}.ndim"]
    if packing:
        half = f"({x}.shape[-1] // 2)" if packing.half is None else source.literal(packing.half)
        fits.append(f"{x}.shape[-1] == 2 * {half} > 0")
    if any(map(autocast_may_change, region.steps)) and not all(
        _only_projected(u, users) for u in users[region.steps[-1]]
    ):
        fits.append(f"not {source.constant(is_autocast)}({x})")
    width = f"{x}.shape[-1] // {2 if packing else 1}"
    fits += [f"{source.constant(parameter_fits)}({p.variable}, {x}, {width})" for p in region.parameters.values()]
    parameters = source.literal(region.parameters)

    lines = [f"if not ({' and '.join(fits)}):", *(f" {_replayed(source, step)}" for step in packed.steps)]
    if down is not None:
        child, recomputes = down.target, f"{source.constant(_recomputes)}({down.target}, {x})"
        tail = f"{source.constant(dense_tail)}(op, [{', '.join(names)}], {parameters}, {child}.weight, {child}.bias"
        lines += [
            f"elif {source.constant(torch.is_grad_enabled)}() and op is {source.constant(op)} and {recomputes}:",
            f" {y}, {down.variable} = None, {tail}, recompute=True)",
        ]
    lines += ["else:", f" {y} = op({', '.join(names)}{f', **{parameters}' if region.parameters else ''})"]
    reads = [*packed.steps[:-1], *(each for step in packed.steps for each in step.operands)]
    statements = [_Statement(lines, reads)]
    if down is not None:
        statements.append(_Statement([f"if {y} is not None: {_replayed(source, down)}"], down.operands))
    return statements, op


def _is_between_projections(region: Region, nodes: Sequence[Node]) -> bool:
    """Or it is gated, follows projections and ends the module: some models keep the down projection outside."""
    root = region.steps[-1]
    follows = all(any(map(is_projection, (each, *each.ancestors))) for each in region.inputs)
    precedes = any(is_projection(node) and root in node.ancestors for node in nodes)
    packing = packing_of(region)
    is_gate = len(region.inputs) == 2 and all(map(is_projection, [packing.whole] if packing else region.inputs))
    return follows and (precedes or (is_gate and root is nodes[-1]))


def _with_bases(nodes: Sequence[Node]) -> set[Node]:
    """These tensors, and those of which they may be views."""
    views = [node for node in nodes if not (node.kind == "fact" or is_projection(node) or node.name in FORMULAS)]
    return {node for node in nodes if node.kind != "fact"}.union(*(_with_bases(view.operands) for view in views))


def _may_be_overwritten(region: Region, nodes: list[Node]) -> bool:
    """Whether a child may change the region's inputs in place. The op reads them later than the module did."""
    later = nodes[nodes.index(region.steps[0]) :]
    given = [each for node in later if node.kind == "child" and not is_projection(node) for each in node.operands]
    return not _with_bases(region.inputs).isdisjoint(_with_bases(given))


def _regions(trace: Trace, nodes: list[Node], users: dict[Node, set[Node | None]]) -> list[Region]:
    regions, taken, reason = [], set[Node](), "no activation that can be read lies between its projections"
    for root in reversed(nodes):
        if root in taken or root.name in CONDITIONS or not is_pointwise(root, trace.dtypes):
            continue
        try:
            region = region_ending_at(root, trace, nodes, users)
        except Unreadable as error:
            reason = str(error)
            continue
        is_activation = any(step.name not in ARITHMETIC for step in region.steps)
        if is_activation and _is_between_projections(region, nodes) and not _may_be_overwritten(region, nodes):
            regions.append(region)
            taken.update(region.steps)
    if not regions:
        others = (node.child for node in nodes if node.child is not None and not is_projection(node))
        has_hook = any(map(internals.call_may_run_hooks, others))
        raise Unreadable(f"{reason}; a child module with a hook is not read" if has_hook else reason)
    return regions


def _lines_that_free(statements: list[_Statement], nodes: list[Node]) -> list[str]:
    """The statements' lines, with each tensor set to None after its last use, so that its memory is freed early."""
    last = {node: index for index, statement in enumerate(statements) for node in statement.reads}
    lines = []
    for index, statement in enumerate(statements):
        dead = [node.variable for node in nodes if last.get(node) == index and node.kind != "fact"]
        lines += [*statement.lines, *([" = ".join([*dead, "None"])] if dead else [])]
    return lines


def _node_of_result(leaf: Any) -> Any:
    if type(leaf) is not Value and leaf is not None:
        raise Unreadable("it returns more than tensors")
    return leaf if leaf is None else leaf._node


def read(source: Source, module: Module, call: Call) -> tuple[list[str], str]:
    watcher, _, returned = traced(source, module, call, fixes_width=False)
    returned = map_leaves(returned, _node_of_result)
    results = leaves(returned, Node)
    nodes = without_unused_facts(watcher.trace.nodes, results)
    users = users_of(nodes, results)

    instead: dict[Node, list[_Statement]] = {}
    texts = []
    for region in _regions(watcher.trace, nodes, users):
        root, packing = region.steps[-1], packing_of(region)
        if packing and not all(users[step] <= {*packing.steps, *region.steps} for step in packing.steps):
            packing = None
        down = next(iter(nodes[nodes.index(root) + 1 :]), None)
        if down is None or down.child is None or users.get(root) != {down} or (down.args, down.kwargs) != ((root,), {}):
            down = None
        instead |= {step: [] for step in (*with_packing(region, packing).steps, *filter(None, [down]))}
        instead[root], op = _fused(source, region, packing, down, users)
        texts.append(described(op))

    statements = []
    for node in nodes:
        statements += instead[node] if node in instead else [_Statement([_replayed(source, node)], node.operands)]
    statements.append(_Statement([f"return {source.literal(returned)}"], results))
    return _lines_that_free(statements, nodes), "; ".join(dict.fromkeys(reversed(texts)))
