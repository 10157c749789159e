"""Evaluates an expression with a framework's own array operations."""

import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..portable import NUMPY_NAMESPACE, Block, Namespace
from . import derivatives
from .graph import CONDITIONS, UP, Graph, Node, X
from .lowering import lower


class Terms(NamedTuple):
    """What to evaluate. The graph's inputs are the nodes ("parameter", name)."""

    graph: Graph
    roots: Mapping[str, int]
    full: Collection[str]  # the inputs that have the shape of the results; the others broadcast against them


class _Step(NamedTuple):
    number: int
    kind: str
    operands: Node
    register: int | None  # the temporary that it may write to; None if it is smaller than the block
    result: str  # the name of the result that this step gives, or ""


class _Program:
    """The array operations that evaluate some terms, in order. On the CPU they reuse a few temporaries."""

    def __init__(self, terms: Terms, style: str, math: str) -> None:
        graph, roots = lower(terms.graph, list(terms.roots.values()), style, math)
        is_full: dict[int, bool] = {}
        for number in graph.needed_for(roots):
            kind, *rest = graph.nodes[number]
            is_full[number] = (
                rest[0] in terms.full if kind == "parameter" else any(map(is_full.get, graph.operands(number)))
            )
        # A result that is just an input is multiplied by 1, since storing another result could overwrite that input.
        outputs = [
            root if graph.operands(root) else graph.add("mul", root, graph.add("constant", 1.0)) for root in roots
        ]
        is_full |= {new: is_full[old] for old, new in zip(roots, outputs, strict=True)}
        self.roots = dict(zip(terms.roots, outputs, strict=True))
        self.partial = [name for name, root in self.roots.items() if not is_full[root]]
        order = graph.needed_for(outputs)
        self.inputs = {n: graph.nodes[n][1] for n in order if graph.nodes[n][0] == "parameter"}
        with np.errstate(over="ignore"):
            self.constants = {n: float(np.dtype(math).type(v)) for n in order if (v := graph.value(n)) is not None}

        # A step writes to the temporary of an operand that is no longer needed, if there is one.
        last_use = {operand: number for number in order for operand in graph.operands(number)}
        result_of = {root: name for name, root in reversed(self.roots.items()) if is_full[root]}
        registers: dict[int, int] = {}
        free: dict[bool, list[int]] = {False: [], True: []}  # by whether they hold booleans
        booleans = CONDITIONS if style == "numpy" else ()
        self.steps: list[_Step] = []
        for number in filter(graph.operands, order):
            kind, operands = graph.nodes[number][0], graph.operands(number)
            for spent in dict.fromkeys(operands):
                if last_use[spent] == number and spent in registers and spent not in result_of:
                    free[graph.nodes[spent][0] in booleans].append(registers[spent])
            if is_full[number]:
                spare = free[kind in booleans]
                registers[number] = spare.pop() if spare else number
            self.steps.append(_Step(number, kind, operands, registers.get(number), result_of.get(number, "")))
        # Another framework's constants belong to a device, a trace or a mode, so they are made at each call.
        self._for_numpy = self._bound(NUMPY_NAMESPACE, math) if style == "numpy" else None

    def _bound(self, xp: Namespace, math: str) -> tuple[dict[int, Any], list[Callable[..., Any]]]:
        """The constants as arrays of this framework, and its function for each step."""
        constants = {number: xp.full((), value, math) for number, value in self.constants.items()}
        return constants, [xp.primitive(step.kind) for step in self.steps]

    def run(self, block: Block, inputs: Mapping[str, Any], shape: Any, into: Mapping[str, Any]) -> dict[str, Any]:
        """`into` has buffers for those of the results that may be computed in place."""
        xp, scratch = block.xp, block.scratch
        if self not in scratch:
            scratch[self] = *(self._for_numpy or self._bound(xp, block.math)), None, {}
        constants, primitives, last_shape, registers = scratch[self]
        if xp.in_blocks and shape != last_shape:
            scratch[self] = constants, primitives, shape, (registers := {})
        values = constants | {number: inputs[name] for number, name in self.inputs.items()}
        for primitive, (number, _, operands, register, result) in zip(primitives, self.steps, strict=True):
            arguments = [values[operand] for operand in operands]
            if register is None or not xp.in_blocks:
                values[number] = primitive(*arguments)
            elif result in into:
                values[number] = primitive(*arguments, out=into[result])
            else:
                values[number] = registers[register] = primitive(*arguments, out=registers.get(register))
        results = {name: values[root] for name, root in self.roots.items()}
        return results | {name: xp.broadcast_to(results[name], shape) for name in self.partial}


@functools.lru_cache(maxsize=512)
def _program(style: str, math: str, build: Callable[..., Terms], *arguments: Hashable) -> _Program:
    return _Program(build(*arguments), style, math)


def evaluate(block: Block, build: Callable[..., Terms], *arguments: Hashable) -> dict[str, Any]:
    """Evaluates the terms `build(*arguments)` on the block's inputs. They are built once, and cached.

    The results may be temporaries, which the next block overwrites.
    """
    program = _program(block.xp.style, block.math, build, *arguments)
    inputs = {name: block[name] for name in program.inputs.values()}
    return program.run(block, inputs, block.live_shape, block.into)


def apply(
    graph: Graph, function: str, operands: Sequence[int], parameters: Sequence[int | float], by: Sequence[Node]
) -> list[int]:
    """Adds a function of x, or of x and up, to a graph. Gives its value, and its slope by each leaf in `by`."""
    numbers = [graph.add("constant", p) if isinstance(p, float) else p for p in parameters]
    leaves = dict(zip((X, UP), operands, strict=False)) | {("parameter", i): number for i, number in enumerate(numbers)}
    source, value, slopes = derivatives(function, tuple(by))
    return graph.include(source, [value, *slopes], leaves)


def _curve(function: str, parameters: tuple[float, ...], wanted: tuple[str, ...]) -> Terms:
    graph = Graph()
    value, slope = apply(graph, function, [graph.add("parameter", "x")], [float(p) for p in parameters], [X])
    return Terms(graph, {name: {"value": value, "slope": slope}[name] for name in wanted}, {"x"})


def curve(
    block: Block, function: str, parameters: tuple[float, ...], x: Any, *wanted: str, into: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Evaluates a function of x alone. `wanted` names the results: "value", "slope" or both."""
    program = _program(block.xp.style, block.math, _curve, function, parameters, wanted)
    return program.run(block, {"x": x}, tuple(x.shape), into or {})
