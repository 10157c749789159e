"""The complete source of a specialisation: an entry point, with its headers pasted in.

CuPy's disk cache does not look into included files, so with real includes an upgrade would run stale kernels.
"""

import functools
import re
from collections.abc import Callable
from pathlib import Path

from .._core.functions import Function
from .._core.plan import Kernel

COMPILE_OPTIONS = ("--std=c++17",)

_PACKAGE = Path(__file__).resolve().parent.parent
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_ENTRY = """\
{preamble}
#include "kernels/{name}.cuh"

struct Params {{
  {members}
}};
static_assert(sizeof(Params) == {size}, "the host packs another layout");

extern "C" __global__ void LAUNCH_BOUNDS({threads}, {blocks}) {entry}(const Params p) {{
  await_earlier_kernels();
  {name}(p);
}}
"""


@functools.cache
def read_header(path: str) -> str:
    installed = _PACKAGE / "cuda_src"
    folder = installed if installed.is_dir() else _PACKAGE.parent / "cuda_src"
    return (folder / path).read_text(encoding="utf-8")


def function_source(function: Function) -> str:
    include = _INCLUDE.fullmatch(function.cuda)
    return read_header(include[1]) if include else function.cuda


def entry_name(kernel: Kernel) -> str:
    return f"cupy_act_{kernel.name}"


def source_of(kernel: Kernel, read: Callable[[str], str] = read_header) -> str:
    pasted: set[str] = set()

    def paste(include: re.Match[str]) -> str:
        if include[1] in pasted:
            return ""
        pasted.add(include[1])
        return _INCLUDE.sub(paste, read(include[1]).replace("#pragma once\n", ""))

    threads, blocks = kernel.launch_bounds
    entry = _ENTRY.format(**kernel._asdict(), threads=threads, blocks=blocks, entry=entry_name(kernel))
    return _INCLUDE.sub(paste, entry)
