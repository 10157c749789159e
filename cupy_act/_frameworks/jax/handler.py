"""What runs when XLA reaches the custom call, on the host or on a GPU. Each handler checks the buffers that it gets."""

import functools
import json
from collections.abc import Callable, Iterable

import numpy as np

from ..._core.arrays import CPU, VECTOR_BYTES, Shape, Spec, View, dense_strides
from ..._core.dtypes import ITEMSIZE
from ..._core.family import family_of
from ..._core.plan import WORKSPACE
from ..._core.portable import NUMPY_NAMESPACE, InBlocks
from ..._cuda.gpu import Device
from ..._cuda.program import Program
from ..adapter import Notation
from ..buffer import Buffer
from ..programs import CAPACITY, Programs, Signature
from .xla_api import DTYPES, Frame

Layout = tuple[tuple[int, Shape, int], ...]  # of each buffer: the dtype's code, the shape and the misalignment


def attribute(call: str, inputs: Iterable[str], results: Iterable[str]) -> str:
    """The custom call's one attribute: the call, and its buffers' names. x comes first, and a workspace last."""
    return json.dumps([call, list(inputs), list(results)], separators=(",", ":"))


def _checked(text: bytes, layout: Layout) -> tuple[str, dict[str, Spec], dict[str, Spec], int]:
    """Checks XLA's buffers against the attribute. Gives the call, its inputs, its results and the workspace's bytes."""
    call, input_names, result_names = json.loads(text)
    family, names = family_of(call), input_names + result_names
    if len(names) != len(layout):
        raise ValueError(f"{family.name}: expected the buffers {names} from XLA, got {len(layout)}")
    specs = [Spec(shape, DTYPES.get(code, f"XLA type {code}")) for code, shape, _ in layout]
    inputs = dict(zip(input_names, specs, strict=False))
    results = dict(zip(result_names, specs[len(inputs) :], strict=True))
    workspace = results.pop(WORKSPACE, Spec((0,), "uint8"))
    expected = {name: spec._replace(strides=None) for name, spec in family.results(inputs, {}).items()}
    if expected != results:
        raise ValueError(f"{family.name}: expected the results {expected} from XLA, got {results}")
    return call, inputs, results, workspace.shape[0]


_checked_once = functools.lru_cache(maxsize=CAPACITY)(_checked)


def run_on_host(frame: Frame) -> None:
    """The handler for the CPU, which runs the portable code with NumPy."""
    buffers = frame.buffers()
    call, inputs, results, _ = _checked_once(frame.text(), tuple((code, shape, 0) for code, shape, _ in buffers))
    arrays = {}
    for (name, (shape, dtype, _)), (_, _, address) in zip((inputs | results).items(), buffers, strict=True):
        strides = dense_strides(shape, ITEMSIZE[dtype])
        arrays[name] = Buffer(shape, strides, dtype, CPU, address, writable=name in results).to_numpy()
    with np.errstate(all="ignore"):
        family_of(call).compute(InBlocks(NUMPY_NAMESPACE, arrays, inputs, results, (), ()))


def _within(available: int, call: str, arrays: list[Signature], card: Device) -> Program | None:
    """A slower program with fewer partial sums, whose workspace fits in `available` bytes; or None.

    An exported program keeps the workspace that its own release needed, which may be less than this one's plan takes.
    """
    views = {a.name: View(a.name, a.shape, a.dtype, a.strides, a.misalignment) for a in arrays}
    for budget in (available, available // 2, 0):
        plan = family_of(call).plan(views, frozenset(), card.target._replace(partial_sum_bytes=budget))
        if available and plan.workspace_bytes <= available:
            return Program(plan, [*views, WORKSPACE], card)
    return None


class Launcher:
    """The handler for a GPU. It launches on XLA's stream and waits for nothing, since XLA may be recording a graph."""

    def __init__(self, device: Callable[[int], Device]) -> None:
        notation = Notation()
        notation.gpu = device  # type: ignore[assignment,method-assign]
        self._programs = Programs(notation)
        self._program = functools.lru_cache(maxsize=CAPACITY)(self._prepare)

    def __call__(self, frame: Frame) -> None:
        self.launch(frame, frame.device(), frame.stream())

    def launch(self, frame: Frame, device: int, stream: int) -> None:
        buffers = frame.buffers()
        layout = tuple([(code, shape, address % VECTOR_BYTES) for code, shape, address in buffers])
        program, count = self._program(frame.text(), layout, device)
        program.launch([buffer[2] for buffer in buffers[:count]], stream)

    def _prepare(self, text: bytes, layout: Layout, device: int) -> tuple[Program, int]:
        """The program, and how many of the buffers it takes."""
        call, inputs, results, available = _checked(text, layout)
        signatures = [
            Signature(name, shape, dense_strides(shape, ITEMSIZE[dtype]), dtype, device, misalignment)
            for (name, (shape, dtype, _)), (_, _, misalignment) in zip((inputs | results).items(), layout, strict=False)
        ]
        program, _, _, allocations, _ = self._programs.prepare(call, len(inputs), *signatures)
        assert program is not None
        for _, (needed,), _, _ in allocations:  # with every result given, only a workspace is left
            fitting = program if needed <= available else _within(available, call, signatures, program.device)
            if fitting is None or layout[-1][2]:
                name = family_of(call).name
                raise ValueError(f"{name}: expected an aligned workspace of {needed} bytes from XLA, got {available}")
            program = fitting
        return program, len(signatures) + len(allocations)
