"""Builds kernel sources for the CPU with g++, and keeps the results by content."""

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

from cupy_act._cuda.source import entry_name, read_header, source_of

HERE = Path(__file__).parent
CACHE = Path(tempfile.gettempdir()) / f"cupy_act-emulator-{os.getuid()}"
COMMON = ["-std=c++17", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-fcf-protection=none", "-pipe", "-w"]
KERNEL = ["-O0", "-fno-exceptions", "-fsanitize=signed-integer-overflow,integer-divide-by-zero,bounds,shift-exponent"]
KERNEL += ["-nostdlib", "-lgcc"]


def build(source, flags):
    library = CACHE / f"{hashlib.sha256(repr((source, flags)).encode()).hexdigest()[:32]}.so"
    if not library.exists():
        CACHE.mkdir(mode=0o700, exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        command = ["g++", "-x", "c++", "-", *COMMON, *flags, "-o", partial]
        done = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
        assert done.returncode == 0, done.stderr[:6000]
        partial.replace(library)
    return str(library)


@functools.cache
def scheduler():
    library = ctypes.PyDLL(build((HERE / "scheduler.cpp").read_text(), ["-O2"]), ctypes.RTLD_GLOBAL)
    library.emulate.restype = ctypes.c_char_p
    return library


def twin_header(path):
    if path == "common/hardware.cuh":
        return (HERE / "hardware.h").read_text()
    if path == "common/base.cuh":
        return "#define __device__\n#define __noinline__\n#define __forceinline__ inline\n" + read_header(path)
    return read_header(path)


def compile_kernel(kernel, read=twin_header):
    scheduler()
    call = f'extern "C" void run(const void* p) {{ {entry_name(kernel)}(*static_cast<const Params*>(p)); }}'
    library = ctypes.CDLL(build(source_of(kernel, read) + call, KERNEL))
    return ctypes.cast(library.run, ctypes.c_void_p).value
