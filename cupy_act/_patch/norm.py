"""Fuses an RMS norm, with or without a gate: its whole `forward` becomes one call."""

import functools
import inspect
import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .._core.expressions.graph import UP, Graph, X
from .._core.expressions.parsing import parse
from .._frameworks import run
from .._frameworks.torch.routes import PLAIN_TYPES
from .._nn.arguments import FLOATS
from .._ops.builtin import get
from .._ops.deltanet import gated_rms_norm, rms_norm
from . import matching
from .algebra import normal_form
from .calls import Call, traced
from .nodes import Node
from .pointwise import Formula, is_pointwise
from .shapes import RESHAPES, autocast_may_change, is_autocast, promoted_dtype
from .source import UNFUSED, Source, Unreadable
from .trace import Trace, Value

_NO_NORM = "it is not an RMS norm over the last axis"
_NORMED = "z / sqrt(mean(z**2) + eps)"
_WEIGHT = ("parameter", 0)
_TORCH_RMS_NORM = inspect.signature(torch.nn.functional.rms_norm)


def _without_ones(shape: Any) -> list[Any]:
    return [size for size in shape if size != 1]


class _Reader:
    """Builds one expression from the steps. It leaves views out, so they may only regroup the last axis."""

    def __init__(self, trace: Trace, inputs: list[Node]) -> None:
        self.formula, self._trace = Formula(), trace
        *self._rows, self._width = inputs[0].shape or (0,)
        self.known = {node: self.formula.add(*leaf) for node, leaf in zip(inputs, (X, UP), strict=False)}
        self.weight: Node | None = None
        self.group_widths = set[int]()
        self._of_weight = set[Node]()  # the steps that depend on the weight alone
        self._means = set[Node]()  # the means, and the steps that depend on means alone

    def read(self, node: Node) -> None:
        for operand in node.operands:
            if operand.kind == "weight" and operand not in self.known:
                if self.weight is not None or operand.shape != (self._width,):
                    raise Unreadable("its parameters are not one weight for each column")
                self.weight, self.known[operand] = operand, self.formula.add(*_WEIGHT)
                self._of_weight.add(operand)
        tensors = [each for each in node.operands if each.kind != "fact"]
        if node.kind == "child":
            raise Unreadable(f"it calls a {node.name}")
        if not tensors or node.shape is None or None in node.shape:
            raise Unreadable(_NO_NORM)
        for group in (self._of_weight, self._means):
            if group.issuperset(tensors):
                group.add(node)
        self.known[node] = self._step(node, tensors)

    def _step(self, node: Node, tensors: list[Node]) -> int:
        shape, first = node.shape or (), tensors[0]
        if node.name in RESHAPES and node not in self._means:
            rows, sizes = [] if node in self._of_weight else self._rows, _without_ones(shape)
            if sizes[: len(rows)] == rows and all(type(size) is int for size in sizes[len(rows) :]):
                return self.known[first]
        elif node.name == "mean" and node not in self._means | self._of_weight:
            self.group_widths.add((first.shape or ())[-1])
            self._means.add(node)
            return self.formula("mean", self.known[first])
        elif node.name == "rms_norm":
            return self._torch_norm(**_TORCH_RMS_NORM.bind(*node.args, **node.kwargs).arguments)
        elif is_pointwise(node, self._trace.dtypes) and all(self._lines_up(each, shape) for each in tensors):
            return self.formula.add_step(node, self.known)
        raise Unreadable(_NO_NORM)

    def _lines_up(self, operand: Node, shape: tuple[Any, ...]) -> bool:
        """Whether it broadcasts as in a norm: the weight along the rows, a mean along the columns, and no other."""
        own = operand.shape or ()
        if operand in self._of_weight:
            return own == shape[-len(own) :]
        return own[:-1] == shape[:-1] and (operand in self._means or own == shape)

    def _torch_norm(self, input: Node, normalized_shape: Any, weight: Any = None, eps: Any = None) -> int:
        if tuple(normalized_shape) != (input.shape or ())[-1:] or input in self._means | self._of_weight:
            raise Unreadable(_NO_NORM)
        if eps is None and input.dtype in (torch.float32, torch.float64):
            eps = torch.finfo(input.dtype).eps
        elif eps is None:
            raise Unreadable("it has no eps, and PyTorch's default for 16 bits depends on the release")
        self.group_widths.add(normalized_shape[0])
        normed = parse(self.formula, _NORMED, {"z": self.known[input], "eps": self.formula.add("constant", float(eps))})
        return normed if weight is None else self.formula("mul", normed, self.known[weight])


class _Match(NamedTuple):
    options: dict[str, Any]
    is_swapped: bool  # the gate is the first argument


@functools.lru_cache(maxsize=256)
def _match(nodes: tuple[Any, ...]) -> _Match | None:
    """The options with which our norm is this expression, found by trying each that its constants suggest."""
    graph = Graph()
    for node in nodes:
        graph.add(*node)
    form, added = normal_form(graph, len(nodes) - 1), [0.0, *matching.constant_operands(graph, "add")]
    gates: Any = [(None, False, False)]
    if graph.has(UP):
        gates = itertools.product(matching.candidate_functions(graph), (False, True), (False, True))
    for (function, is_before, is_swapped), eps, offset in itertools.product(gates, added, added):
        trial = Graph()
        x, gate = (trial.add(*leaf) for leaf in ((UP, X) if is_swapped else (X, UP)))
        gate = matching.add_function(trial, function[0], function[1], gate) if function else trial.add("constant", 1.0)
        y = parse(trial, _NORMED, {"z": trial("mul", x, gate) if is_before else x, "eps": trial.add("constant", eps)})
        y = y if is_before else trial("mul", y, gate)
        y = trial("mul", y, trial("add", trial.add(*_WEIGHT), offset)) if graph.has(_WEIGHT) else y
        if eps >= 0 and normal_form(trial, y) == form:
            options: dict[str, Any] = {"eps": eps, **({"weight_offset": offset} if offset else {})}
            options |= {"activation": get(function[0]).with_options(**function[1])} if function else {}
            return _Match(options | ({"gate_before_norm": True} if is_before else {}), is_swapped)
    return None


@functools.lru_cache(maxsize=256)
def _row_order(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...] | None:
    """The axes before the last, from the largest stride down; or () if they are in that order already.

    None if the tensor is expanded, or its last axis is not dense.
    """
    long = [stride for size, stride in zip(shape, strides, strict=True) if size > 1]
    if strides[-1] != 1 or 0 in long:
        return None
    is_in_order = long == sorted(long, reverse=True)
    return () if is_in_order else tuple(sorted(range(len(shape) - 1), key=lambda axis: -strides[axis]))


class _Norm:
    """The op, with what the module does around it: groups, casts, and the order of the result's axes in memory."""

    def __init__(
        self, options: dict[str, Any], groups: int, working: torch.dtype | None, result: torch.dtype, keeps_order: bool
    ) -> None:
        self._groups, self._working, self._result, self._keeps_order = groups, working, result, keeps_order
        # The call text is built once, because decoding is bound by the host, and most of its calls are norms.
        eps, offset = options["eps"], options.get("weight_offset", 0.0)
        if "activation" in options:
            self._call = gated_rms_norm._call(options["activation"], eps, offset, "gate_before_norm" in options)
        else:
            self._call = rms_norm._call(eps, offset)

    def __call__(self, x: Tensor, gate: Tensor | None, weight: Tensor | None) -> Any:
        if weight is not None and type(weight) not in PLAIN_TYPES:
            return UNFUSED
        order = () if x.is_contiguous() else _row_order(x.shape, x.stride())
        if gate is not None and order != (() if gate.is_contiguous() else _row_order(gate.shape, gate.stride())):
            return UNFUSED
        if order == ():
            return self._run(x, gate, weight)
        if order is None or not self._keeps_order:
            return UNFUSED
        # PyTorch's arithmetic keeps x's order, and a later view may count on that.
        y = self._run(x.permute(*order, -1), None if gate is None else gate.permute(*order, -1), weight)
        return y.permute(*map(order.index, range(len(order))), -1)

    def _run(self, x: Tensor, gate: Tensor | None, weight: Tensor | None) -> Tensor:
        arrays = {"x": x if self._working is None else x.to(self._working)}
        if gate is not None:
            arrays["gate"] = gate
        if weight is not None:
            arrays["weight"] = weight
        if self._groups > 1:
            arrays = {name: tensor.unflatten(-1, (self._groups, -1)) for name, tensor in arrays.items()}
        y = run(self._call, arrays, {})["y"]
        if self._groups > 1:
            y = y.flatten(-2)
        return y if y.dtype is self._result else y.to(self._result)


def read(source: Source, module: Module, call: Call) -> tuple[list[str], str]:
    watcher, inputs, result = traced(source, module, call, fixes_width=True)
    if type(result) is not Value or len(inputs) not in (1, 2) or any(each.dtype not in FLOATS for each in inputs):
        raise Unreadable(_NO_NORM)
    steps = [node for node in watcher.trace.nodes if node.kind != "fact" or node.name == "dtype"]
    if not any(step.name in ("mean", "rms_norm") or step.kind == "child" for step in steps):
        raise Unreadable(_NO_NORM)
    reader = _Reader(watcher.trace, inputs)
    for step in steps:
        if step.kind != "fact":
            reader.read(step)
    if len(reader.group_widths) != 1 or result._node.shape != inputs[0].shape:
        raise Unreadable(_NO_NORM)
    graph = Graph()
    graph.include(reader.formula, [reader.known[result._node]])
    if (found := _match(tuple(graph.nodes))) is None:
        raise Unreadable(_NO_NORM)

    x, *gates = inputs[::-1] if found.is_swapped else inputs
    gate = gates[0] if graph.has(UP) else None
    groups = (x.shape or ())[-1] // math.prod(reader.group_widths)
    dtype = promoted_dtype(steps[: steps.index(result._node) + 1], {})
    working = torch.promote_types(x.dtype or dtype, dtype)
    keeps_order = all(step.name != "rms_norm" for step in steps)  # F.rms_norm's varies with device and release
    norm = _Norm(found.options, groups, None if working == x.dtype else working, dtype, keeps_order)
    arguments = ", ".join("None" if each is None else each.variable for each in (x, gate, reader.weight))

    settings = {key: matching.described(v) if key == "activation" else v for key, v in found.options.items()}
    text = f"{'gated_' if gate else ''}rms_norm({', '.join(f'{key}={value}' for key, value in settings.items())})"
    lines = [f"return {source.constant(norm)}({arguments})"]
    if any(
        autocast_may_change(step) and promoted_dtype(steps[: i + 1], {}).itemsize == 2 for i, step in enumerate(steps)
    ):
        lines.insert(0, f"if {source.constant(is_autocast)}({x.variable}): return UNFUSED")
    return lines, text + (f" in {groups} groups" if groups > 1 else "")
