"""NVRTC compiles representative specialisations, with the options that users get, for old and new cards."""

import re

import ml_dtypes
import numpy as np
import pytest

import cupy_act as ca
from cupy_act._core.plan import Target
from tests.emulator import EmulatedArray
from tests.emulator.nvrtc import compile_for, kernels_of

OPS = [op for op in vars(ca).values() if isinstance(op, ca.Op)]


def zeros(*shape, dtype=ml_dtypes.bfloat16):
    return np.zeros(shape, dtype).view(EmulatedArray)


def main_job():
    x, scale = zeros(512, 4096), zeros(512, dtype="f4")
    ca.swiglu(x, row_scale=scale, limit=10)
    ca.swiglu.backward(zeros(512, 2048), x, row_scale=scale, limit=10)
    ca.swiglu.backward(zeros(512, 2048), x, row_scale=scale, bias=zeros(4096))


def awkward_layouts():
    for dtype in ("f2", "f8"):
        x, dy = zeros(3, 5, 40, dtype=dtype)[::2, :, 1:31], zeros(2, 5, 15)
        ca.swiglu(x, row_mask=zeros(2, 5, dtype="?"), interleave=3, out_dtype="bfloat16")
        ca.situ_glu.backward(dy, x, row_scale=zeros(dtype="f8"), interleave=1, limit=1, return_output=True)


def every_function():
    for op in OPS:
        if not op.is_gated:
            op.backward(zeros(2, 8), zeros(2, 8), return_output=True)


@pytest.mark.parametrize("architecture", [75, 80, 90, 120])
@pytest.mark.parametrize("calls", [main_job, awkward_layouts, every_function])
def test_compiles_without_a_warning(calls, architecture):
    for kernel in kernels_of(calls):
        cubin, log = compile_for(kernel, architecture)
        assert cubin.startswith(b"\x7fELF")
        assert not log


def test_64_bit_indices_compile():
    for kernel in kernels_of(main_job, Target(narrow_index_limit=1)):
        assert "Index = i64" in kernel.members
        assert not compile_for(kernel, 90)[1]


def test_main_job_moves_whole_vectors_and_uses_no_local_memory_or_atomics():
    for kernel in kernels_of(main_job)[:3]:
        ptx = compile_for(kernel, 90, ptx=True)[0].decode()
        assert "ld.global.v4.b32" in ptx
        assert "st.global.v4.b32" in ptx
        assert not re.search(r"\.local|\batom\.|\bred\.|\.u16 %r\d+, \[", ptx)
