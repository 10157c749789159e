"""Runs the real plans and the real kernel sources on host memory: pass `array.view(EmulatedArray)` to an op.

Every global access is checked for alignment, and against the exact bytes of the call's arrays. New results, the
workspace and shared memory start as NaN.
"""

import contextlib
import ctypes
import types

import numpy as np

from cupy_act._core.dtypes import NUMPY
from cupy_act._core.family import family_of
from cupy_act._core.plan import Target
from cupy_act._frameworks.buffer import Buffer
from cupy_act._frameworks.foreign import Adoption
from cupy_act._frameworks.host_values import host_values
from cupy_act._frameworks.numpy import NumpyAdapter, span_elements
from cupy_act._frameworks.registry import RUNNERS

from .compiler import compile_kernel, scheduler, twin_header

# So small that test-sized arrays make blocks loop and partial sums outgrow their budget.
SMALL_GPU = Target(busy_blocks=4, partial_sum_bytes=1 << 18, summing_blocks=8, processors=1, prefetch_bytes=1 << 12)


class EmulatedArray(np.ndarray):
    """A NumPy array that cupy_act takes for GPU memory."""


class KernelFault(AssertionError):
    pass


class LaunchConfig(ctypes.Structure):
    """CUlaunchConfig, as cuda.h declares it."""

    _fields_ = (
        *((name, ctypes.c_uint) for name in ("blocks", "grid_y", "grid_z", "across", "down", "depth", "shared_bytes")),
        ("stream", ctypes.c_size_t),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


def config_at(pointer):
    return ctypes.cast(pointer, ctypes.POINTER(LaunchConfig)).contents


def driver_library():
    """Stands in for CUDA's driver: every call succeeds."""
    names = "cuInit", "cuDevicePrimaryCtxRetain", "cuLaunchKernelEx", "cuCtxSynchronize"
    return types.SimpleNamespace(**dict.fromkeys(names, lambda *_: 0))


class EmulatedGpu:
    context = 1
    attributes = 0, 0

    def __init__(self, target, read):
        self.target, self.read = target, read
        self.functions = {}
        self.memory = []  # (low, high, map of the bytes that the array owns, writable)
        self.backwards = False

    def current_context(self):
        return self.context

    def is_capturing(self, stream):
        return False

    def load(self, kernel):
        if kernel not in self.functions:
            self.functions[kernel] = compile_kernel(kernel, self.read)
        return self.functions[kernel]

    def allow(self, array, writable):
        buffer = Buffer.of_numpy(array)
        low, high = buffer.span()
        owned = None
        if high - low != array.nbytes or 0 in array.strides:
            owned = np.zeros(high - low, np.uint8)
            if array.size:
                shape, strides = (*array.shape, array.itemsize), (*array.strides, 1)
                np.ndarray(shape, np.uint8, owned, buffer.address - low, strides)[...] = 1
        self.memory.append((low, high, owned, writable))

    def launch(self, config, function, arguments, _extra):
        rows = [(low, high, 0 if owned is None else owned.ctypes.data, w) for low, high, owned, w in self.memory]
        regions = np.array(rows, np.int64)
        pointers = function, ctypes.cast(arguments, ctypes.POINTER(ctypes.c_void_p)).contents
        config = config_at(config)
        shape = config.blocks, config.across, config.down, config.shared_bytes
        fault = scheduler().emulate(*pointers, *shape, ctypes.c_void_p(regions.ctypes.data), len(rows), self.backwards)
        if fault:
            raise KernelFault(fault.decode())


class EmulatedAdapter(NumpyAdapter):
    def __init__(self, target=SMALL_GPU, read=twin_header):
        super().__init__()
        self.card = EmulatedGpu(target, read)

    def gpu(self, number):
        return self.card

    def describe(self, array):
        device = 0 if isinstance(array, EmulatedArray) else -1
        return array.shape, array.strides, array.dtype, device, array.ctypes.data

    def allocator(self, device):
        return self.empty

    def empty(self, shape, strides, dtype):
        memory = np.full(span_elements(shape, strides) * dtype.itemsize + 256, 0xFF, np.uint8)
        strides = [stride * dtype.itemsize for stride in strides]
        array = EmulatedArray(shape, dtype, memory, -memory.ctypes.data % 256, strides)
        self.card.allow(array, writable=True)
        return array

    def execute(self, call, arrays, outs):
        self.card.memory = []
        for writable, some in enumerate((arrays, outs)):
            for array in some.values():
                if array.dtype in NUMPY.values():  # the checks refuse any other
                    self.card.allow(array, writable)
        return super().execute(call, arrays, outs)

    def run(self, call, arrays, outs):
        """Lists and numbers are put on the emulated GPU as they are."""
        family = family_of(call)
        lists = {n: host_values(family, n, a) for n, a in arrays.items() if not isinstance(a, np.ndarray)}
        adoption = Adoption(self, family, 0)
        outs = {name: adoption.out(name, out) for name, out in outs.items()}
        return self.execute(call, arrays | {name: a.view(EmulatedArray) for name, a in lists.items()}, outs)


RUNNERS[EmulatedArray] = EmulatedAdapter().run


@contextlib.contextmanager
def emulating(target=SMALL_GPU, read=twin_header):
    """Use a fresh emulated GPU, with other plan sizes or edited sources."""
    adapter, previous = EmulatedAdapter(target, read), RUNNERS[EmulatedArray]
    RUNNERS[EmulatedArray] = adapter.run
    try:
        yield adapter.card
    finally:
        RUNNERS[EmulatedArray] = previous
