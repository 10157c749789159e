"""One GPU, through CuPy: its context, its compiled kernels and the launch."""

import contextlib
import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from .._core.plan import MOST_SHARED_BYTES, Kernel, Target
from .install import check_nvrtc, explaining_compile_errors
from .install import import_cupy as import_cupy
from .log import LOGGER
from .source import COMPILE_OPTIONS, entry_name, source_of

LEGACY_STREAM, PER_THREAD_STREAM = 1, 2  # CUDA's handles for its two default streams

_OLDEST_ARCHITECTURE = 75
_HARMLESS_SPILL_BYTES = 16
_SMALLEST_PREFETCH_CACHE = 32 << 20  # a smaller one has little room beside the rows in flight

# A CUlaunchAttribute that sets PROGRAMMATIC_STREAM_SERIALIZATION: the launch overlaps the end of the kernel before it.
_EARLY_LAUNCH = (ctypes.c_uint64 * 9)(6, 1)


class Device(Protocol):
    """What a program needs of a GPU. The tests have one that runs kernels on the CPU."""

    target: Target
    context: int
    current_context: Callable[[], int]
    attributes: tuple[int, int]  # the address and the number of every launch's attributes
    launch: Callable[..., int | None]  # cuLaunchKernelEx

    def current(self) -> contextlib.AbstractContextManager[None]: ...

    def load(self, kernel: Kernel) -> int: ...

    def is_capturing(self, stream: int) -> bool: ...


def _driver_library() -> Any:
    """The driver that CuPy has loaded. CuPy itself has no launch that takes attributes, and no green contexts."""
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")


def device_of_address(address: int) -> int:
    """An empty array has no address, and counts as on the current device."""
    runtime = import_cupy().cuda.runtime
    return runtime.pointerGetAttributes(address).device if address else runtime.getDevice()


def _allows_early_launch() -> bool:
    setting = os.environ.get("CUPY_ACT_EARLY_LAUNCH") or "1"
    if setting not in ("0", "1"):
        raise ValueError(f"cupy_act: the environment variable CUPY_ACT_EARLY_LAUNCH must be 0 or 1, got {setting!r}")
    return setting == "1"


def _refuse_forked() -> int:
    raise RuntimeError('cupy_act: a process forked after CUDA was used cannot use the GPU; start workers with "spawn"')


class Gpu:
    def __init__(self, number: int) -> None:
        self._cupy = cupy = import_cupy()
        self._driver, self._runtime = cupy.cuda.driver, cupy.cuda.runtime
        self.current_context = self._driver.ctxGetCurrent
        self._functions: dict[Kernel, Any] = {}
        self._lock = threading.Lock()

        # The primary context is the one that every framework shares. cudaSetDevice would change the current device.
        self._number, self._library, context = number, _driver_library(), ctypes.c_void_p()
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), number)
        self.context = context.value or 0
        with self.current():
            architecture = int(cupy.cuda.Device(number).compute_capability)
        if architecture < _OLDEST_ARCHITECTURE:
            raise RuntimeError(f"cupy_act needs a GPU of sm_{_OLDEST_ARCHITECTURE} or later, got sm_{architecture}")
        processors, cache = (
            self._runtime.deviceGetAttribute(attribute, number)
            for attribute in (self._runtime.cudaDevAttrMultiProcessorCount, self._runtime.cudaDevAttrL2CacheSize)
        )
        self.target = Target(processors=processors, prefetch_bytes=cache // 10 * (cache >= _SMALLEST_PREFETCH_CACHE))
        self.launch = self._library.cuLaunchKernelEx
        # Before CUDA 12.3, a graph cannot record an early launch.
        is_early = _allows_early_launch() and architecture >= 90 and self._runtime.driverGetVersion() >= 12030
        self.attributes = ctypes.addressof(_EARLY_LAUNCH), int(is_early)
        LOGGER.debug("GPU %d: sm_%d, early launch %s", number, architecture, "on" if is_early else "off")
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._disown)

    def _disown(self) -> None:
        """Makes every call in a forked process fail clearly: CUDA does not survive a fork.

        The lock is replaced too, since the thread that held it may not exist here.
        """
        self._lock, self.current_context = threading.Lock(), _refuse_forked

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise self._driver.CUDADriverError(status)

    def _is_in_green_context(self) -> bool:
        if not hasattr(self._library, "cuStreamGetGreenCtx"):  # drivers before 12.4
            return False
        green = ctypes.c_void_p()
        self._call("cuStreamGetGreenCtx", None, ctypes.byref(green))
        return bool(green)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Makes this GPU current, in a thread that may have another context current, or none yet."""
        previous = self.current_context()
        is_on_this_gpu = bool(previous) and self._driver.ctxGetDevice() == self._number
        # A green context runs the primary one's kernels, and has default streams of its own, so the work stays there.
        stays = previous == self.context or (is_on_this_gpu and self._is_in_green_context())
        must_wait = is_on_this_gpu and not stays  # a context that a program made for itself shares no stream with ours
        if must_wait:
            self._call("cuCtxSynchronize")
        if not stays:
            self._driver.ctxSetCurrent(self.context)
        try:
            yield
            if must_wait:
                self._call("cuCtxSynchronize")
        finally:
            # Restored even if we did not switch: many of CuPy's functions leave the primary context current.
            if previous or self._number:  # without a context, device 0 is the current one already
                self._driver.ctxSetCurrent(previous)

    def load(self, kernel: Kernel) -> int:
        function = self._functions.get(kernel)
        if function is None:
            with self._lock, self.current():
                function = self._functions[kernel] = self._functions.get(kernel) or self._compile(kernel)
        return function.ptr

    def _compile(self, kernel: Kernel) -> Any:
        check_nvrtc(self._cupy, int(self._cupy.cuda.Device().compute_capability))
        started = time.perf_counter()
        function = self._build(kernel)
        threads, blocks = kernel.launch_bounds
        # Plans ask for high occupancy. Where that spills registers, less of it is much faster.
        while blocks > 1 and (spilled := self._local_bytes(function)) > _HARMLESS_SPILL_BYTES:
            blocks = blocks * 3 // 4
            roomier = self._build(kernel._replace(launch_bounds=(threads, blocks)))
            if self._local_bytes(roomier) >= spilled:
                break
            function = roomier
        LOGGER.debug("%s: compiled or read from disk in %.3f s", entry_name(kernel), time.perf_counter() - started)
        return function

    def _local_bytes(self, function: Any) -> int:
        return self._driver.funcGetAttribute(self._driver.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, function.ptr)

    def _build(self, kernel: Kernel) -> Any:
        module = self._cupy.RawModule(code=source_of(kernel), options=COMPILE_OPTIONS)
        with explaining_compile_errors():
            function = module.get_function(entry_name(kernel))
        if kernel.large_shared_memory:
            function.max_dynamic_shared_size_bytes = MOST_SHARED_BYTES
        return function.kernel

    def is_capturing(self, stream: int) -> bool:
        is_default = stream in (0, LEGACY_STREAM)  # which cannot capture, and refuses the question
        return not is_default and bool(self._runtime.streamIsCapturing(stream))

    def order(self, first: int, then: int) -> None:
        """Make stream `then` wait for what stream `first` holds now."""
        # A graph can wait for nothing outside it, nor can anything outside wait for its capture.
        if first == then or self.is_capturing(first) or self.is_capturing(then):
            return
        with self.current():
            event = self._cupy.cuda.Event(disable_timing=True)
            self._runtime.eventRecord(event.ptr, first)
            self._runtime.streamWaitEvent(then, event.ptr)


@functools.cache
def gpu(number: int) -> Gpu:
    return Gpu(number)
