"""Runs a call at once, on arrays that have memory: the one way to a launch from NumPy, CuPy and PyTorch."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._core.arrays import VECTOR_BYTES, Spec, Specs
from .._core.family import Family, family_of
from .._core.plan import WORKSPACE
from .._core.portable import NUMPY_NAMESPACE, InBlocks, Namespace
from .adapter import Adapter
from .foreign import run_mixed
from .programs import CAPACITY, CountsOnHost, Prepared, Programs
from .registry import Arrays


@functools.lru_cache(maxsize=CAPACITY)
def _results(family: Family, inputs: tuple[tuple[str, Spec], ...], outs: tuple[tuple[str, Spec], ...]) -> Specs:
    return family.results(dict(inputs), dict(outs))


class Eager(Adapter):
    """An adapter that runs calls itself: by a kernel on a GPU, and by the portable code on the CPU."""

    def __init__(self) -> None:
        self.programs = Programs(self, self.allocator)
        self._ready = self.programs.ready

    def execute(self, call: str, arrays: Arrays, outs: Arrays) -> Arrays:
        """The path of every warm call. All arrays belong to this framework, and x is the first."""
        key: list[Any] = [call, len(arrays)]  # a `programs.Key`, but flat
        addresses = []
        for name, array in (*arrays.items(), *outs.items()) if outs else arrays.items():
            shape, strides, dtype, device, address = self.describe(array)
            key.append((name, shape, strides, dtype, device, address % VECTOR_BYTES))
            addresses.append(address)
        try:
            prepared = self._ready.get(tuple(key)) or self.programs.prepare(*key)
        except CountsOnHost:
            return run_mixed(self, self.execute, call, arrays, outs)
        program, device, allocate, allocations, overlaps = prepared
        # An input that a buffer would overwrite while the kernel still reads it is copied first.
        if overlaps and (spoiled := overlaps.spoiled_inputs(addresses)):
            return self.execute(call, arrays | {name: self.copy(arrays[name]) for name in spoiled}, outs)

        results = {**outs}
        for name, shape, strides, dtype in allocations:
            results[name] = array = allocate(shape, strides, dtype)
            addresses.append(self.address(array))
        if program is None:
            self._compute(family_of(call), arrays, outs, results)
        else:
            program.launch(addresses, self.stream(device))
            if WORKSPACE in results:
                self.release(results.pop(WORKSPACE), device)
        if outs:
            self.mark_written(outs.values())
        return results

    def _compute(self, family: Family, arrays: Arrays, outs: Arrays, results: Arrays) -> None:
        inputs = {name: self.spec(array) for name, array in arrays.items()}
        for name in family.counts.intersection(arrays):
            family.check_counts(name, self.to_numpy(arrays[name]), inputs)
        specs = _results(family, tuple(inputs.items()), tuple([(name, self.spec(out)) for name, out in outs.items()]))
        with self.computing(arrays | results) as (xp, plain):
            family.compute(InBlocks(xp, plain, inputs, specs, outs.keys(), family.kept(outs)))

    @contextlib.contextmanager
    def computing(self, arrays: Arrays) -> Iterator[tuple[Namespace, Arrays]]:
        """The context for the portable code. Gives its operations, and the arrays in the form that those take."""
        with np.errstate(all="ignore"):  # NaN and overflow are results, as on the GPU
            yield NUMPY_NAMESPACE, {name: self.to_numpy(array) for name, array in arrays.items()}


class Repeated:
    """One call on a GPU, prepared at its first use and then launched without any check or look-up.

    The caller must give the arrays the same order, shapes, strides, dtypes, device and alignment each time.
    """

    def __init__(self, adapter: Eager, call: str) -> None:
        self._adapter, self._call = adapter, call
        self._prepared: Prepared | None = None

    def __call__(self, **arrays: Any) -> list[Any]:
        """Gives the results in the order of the family's `result_names`."""
        adapter = self._adapter
        if self._prepared is None:
            described = [(name, *adapter.describe(array)) for name, array in arrays.items()]
            signatures = [(*layout, address % VECTOR_BYTES) for *layout, address in described]
            self._prepared = adapter.programs.prepare(self._call, len(arrays), *signatures)
        program, device, allocate, allocations, _ = self._prepared
        assert program is not None
        results = [allocate(shape, strides, dtype) for _, shape, strides, dtype in allocations]
        program.launch([*map(adapter.address, (*arrays.values(), *results))], adapter.stream(device))
        if allocations[-1][0] == WORKSPACE:
            adapter.release(results.pop(), device)
        return results
