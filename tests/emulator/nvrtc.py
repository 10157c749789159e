"""Compiles what a call would launch, which needs NVRTC but no GPU."""

from cupy_act._core.plan import Target
from cupy_act._cuda.source import COMPILE_OPTIONS, source_of

from . import emulating


def kernels_of(calls, target=None):
    """The kernels that `calls()` loads, for EmulatedArrays. Nothing runs."""
    kernels = {}
    with emulating(target or Target()) as gpu:
        gpu.load = lambda kernel: kernels.setdefault(kernel, 1)
        gpu.launch = lambda *_: None
        calls()
    assert kernels
    return list(kernels)


def compile_for(kernel, architecture, ptx=False):
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(source_of(kernel), "kernel.cu", [], [])
    try:
        target = f"-arch={'compute' if ptx else 'sm'}_{architecture}"
        try:
            nvrtc.compileProgram(program, [*COMPILE_OPTIONS, "-ftz=true", target])  # CuPy always adds -ftz
        except nvrtc.NVRTCError:
            raise AssertionError(nvrtc.getProgramLog(program)) from None
        return (nvrtc.getPTX if ptx else nvrtc.getCUBIN)(program), nvrtc.getProgramLog(program).strip()
    finally:
        nvrtc.destroyProgram(program)
