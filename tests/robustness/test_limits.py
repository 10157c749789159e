"""The limits in docs/limits.md: the last size that works, and the error one step on."""

from unittest.mock import MagicMock

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import cupy_act as ca
from cupy_act._core.plan import Target
from cupy_act._cuda import gpu as cuda
from tests.deltanet.cases import conv, on_backends
from tests.emulator import EmulatedAdapter, EmulatedArray, config_at, driver_library, emulating
from tests.fp8 import checks as fp8
from tests.support.cases import BF16, F32, SWIGLU, inputs
from tests.support.checks import check


def repeated(*shape, stride=0):
    """Any shape, over a few bytes."""
    return as_strided(np.zeros(1024, F32), shape, (stride,) * (len(shape) - 1) + (4,)).view(EmulatedArray)


@pytest.fixture
def grids(monkeypatch):
    """The block counts of launches that are planned but do not run, and whose results get no memory."""
    launched = []
    monkeypatch.setattr(EmulatedAdapter, "empty", lambda *_: np.empty(0))
    with emulating(Target()) as gpu:
        gpu.allow = gpu.load = lambda *_: 1
        gpu.launch = lambda config, *rest: launched.append(config_at(config).blocks)
        yield launched


@pytest.mark.parametrize(
    "call",
    [
        ca.swiglu,
        lambda x: ca.silu.backward(x, x),
        lambda x: ca.swiglu.quantize(x, format=fp8.TENSOR),
        lambda x: ca.swiglu.quantize(x, format=fp8.NVFP4, transposed=fp8.ROW),
        lambda x: ca.silu.backward(x, x, format=fp8.TENSOR),
        lambda x: ca.rms_norm.quantize(x, format=fp8.SQUARE),
        ca.l2_norm,
        lambda x: ca.decay_gate(x, repeated(1)),
        lambda x: ca.causal_conv1d(x, repeated(64, 4)),
    ],
    ids=["forward", "backward", "quantize", "transposed", "quantized dx", "quantized norm", "norm", "decay", "conv"],
)
def test_too_many_blocks_raise_before_any_launch(grids, call):
    with pytest.raises(ValueError, match="at most 2147483647 blocks"):
        call(repeated(2**23, 2**23, 64))
    assert not grids


def test_a_reused_plan_stops_at_the_last_block(grids):
    def run(rows):
        ca.silu(repeated(rows, 768, stride=0), row_scale=2)

    run(2**30)
    fitting = (2**31 - 1) * 2**30 // grids[0]
    run(fitting)
    assert 2**31 - 8 < grids[-1] < 2**31
    with pytest.raises(ValueError, match="blocks"):
        run(fitting + 8)


def test_axes_with_unrelated_strides(grids):
    def run(axes):
        x, scale = repeated(*[2] * axes, 8, stride=32), repeated(*[2] * axes, 1, stride=4)
        ca.swiglu.backward(x, x, x, row_scale=scale, row_mask=scale.view(np.int32), return_output=True)

    run(24)
    with pytest.raises(ValueError, match="too many axes"):
        run(48)


@on_backends("numpy", "emulated", "cupy")
def test_rank_32(backend):
    shape = (2, *[1] * 29, 3, 32)
    check(backend, SWIGLU, inputs(SWIGLU, shape, BF16, bias=F32, scale=F32))
    fp8.check(backend, SWIGLU, inputs(SWIGLU, shape, BF16), fp8.BLOCKS)


@on_backends("numpy", "emulated", "cupy")
@pytest.mark.thorough(unless={"backend": ["numpy", "cupy"]})
def test_rank_32_in_both_directions(backend):
    arrays = inputs(SWIGLU, (2, *[1] * 29, 6, 32), BF16)
    fp8.assert_dequantizes(backend, fp8.check(backend, SWIGLU, arrays, fp8.SQUARE, transposed=fp8.MXFP4))
    fp8.assert_dequantizes(backend, fp8.check_backward(backend, SWIGLU, arrays, fp8.PACKED, fp8.NVFP4).x)


def test_experts(backend):
    sizes = np.zeros(65537, np.int32)
    sizes[[0, 40000, 65535]] = 2, 1, 3
    arrays = inputs(SWIGLU, (7, 8), BF16)
    check(backend, SWIGLU, arrays | {"group_sizes": sizes[:-1]})
    with pytest.raises(ValueError, match="at most 65536"):
        ca.swiglu(backend.put(arrays["x"]), group_sizes=backend.put(sizes))


def test_taps(backend):
    conv(taps=8).check_backward(backend)
    with pytest.raises(ValueError, match="from 1 to 8"):
        conv(taps=9).forward(backend)


@pytest.fixture
def cupy(monkeypatch):
    fake = MagicMock()
    monkeypatch.setattr(cuda, "import_cupy", lambda: fake)
    monkeypatch.setattr(cuda, "_driver_library", driver_library)
    fake.cuda.runtime.deviceGetAttribute.return_value = 0
    return fake


def test_a_card_that_is_too_old(cupy):
    cupy.cuda.Device().compute_capability = "70"
    with pytest.raises(RuntimeError, match="sm_75 or later, got sm_70"):
        cuda.Gpu(0)


def test_no_nvrtc(cupy):
    cupy.cuda.Device().compute_capability = "75"
    cupy.cuda.nvrtc.getVersion.side_effect = RuntimeError
    with pytest.raises(ImportError, match=r"needs NVRTC.*pip install"):
        cuda.Gpu(0).load("a kernel")
