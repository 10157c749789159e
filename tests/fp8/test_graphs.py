"""Quantising inside CUDA graphs: a replay sees new data and counts, and remembers no amax."""

import numpy as np
import pytest

import cupy_act as ca
from tests.fp8.checks import assert_right, on_each_kernel, quantize
from tests.support.backends import CuPy, Torch
from tests.support.cases import BF16, SILU, inputs

pytestmark = pytest.mark.gpu

LOUD = inputs(SILU, (9, 272), BF16) | {"group_sizes": np.array([1, 4, 4])}
QUIET = LOUD | {"x": (LOUD["x"] / 16).astype(BF16), "group_sizes": np.array([0, 2, 4])}


@on_each_kernel
def test_cupy(format):
    gpu = CuPy()
    given = gpu.put_all({name: LOUD[name].copy() for name in ("x", "group_sizes")})
    with gpu.cupy.cuda.Stream(non_blocking=True) as stream:
        q = quantize(gpu, ca.silu, given, format)
        stream.synchronize()
        stream.begin_capture()
        try:
            quantize(gpu, ca.silu, given, format, out=q)
        finally:
            graph = stream.end_capture()
        for arrays in (QUIET, LOUD):
            for name, target in given.items():
                target.data.copy_from_device_async(gpu.put(arrays[name]).data, target.nbytes, stream)
            graph.launch(stream)
            stream.synchronize()
            assert_right(gpu, q, SILU, arrays)


@on_each_kernel
def test_torch(format):
    gpu = Torch("cuda")
    given = gpu.put_all({name: LOUD[name].copy() for name in ("x", "group_sizes")})
    quantize(gpu, ca.silu, given, format)
    with gpu.torch.cuda.graph(graph := gpu.torch.cuda.CUDAGraph()):
        q = quantize(gpu, ca.silu, given, format)
    for arrays in (LOUD, QUIET):
        for name, target in given.items():
            target.copy_(gpu.put(arrays[name]))
        graph.replay()
        assert_right(gpu, q, SILU, arrays)
