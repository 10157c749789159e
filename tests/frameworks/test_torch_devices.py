"""Devices without our kernels. PyTorch's lazy device, on which its TPU support is built, stands in for them."""

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import cupy_act as ca
from cupy_act._frameworks.torch import whole
from tests.support.calls import CALLS, tensors_of

each_call = pytest.mark.parametrize("name", CALLS)


@pytest.fixture(scope="module")
def lazy():
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    return "lazy"


def step(name, device):
    op, arrays, options = CALLS[name]
    given = tensors_of(arrays, device)
    leaves = [tensor.requires_grad_() for tensor in given.values() if tensor.is_floating_point()]
    y = op(**given, **options)
    results = y, *torch.autograd.grad(y.sin().sum(), leaves)
    assert {result.device.type for result in results} == {device}
    return [result.cpu() for result in results]


@each_call
def test_a_training_step(lazy, name):
    torch.testing.assert_close(step(name, lazy), step(name, "cpu"))


def test_lists_and_buffers(lazy):
    def run(device):
        x, out = torch.linspace(-2, 2, 16).reshape(4, 4).to(device), torch.full((4, 2), 7.0).to(device)
        assert ca.swiglu(x, bias=[1, 2, 3, 4], group_sizes=[1, 2], out=out, padding="keep") is out
        return out.cpu()

    torch.testing.assert_close(run(lazy), run("cpu"))


def test_errors(lazy):
    x = torch.ones(2, 4).to(lazy)
    with pytest.raises(ValueError, match="silu: bias must be on x's device, lazy:0, got cpu"):
        ca.silu(x, bias=torch.ones(4))
    with pytest.raises(ValueError, match="silu: bias must be on x's device, cpu, got lazy:0"):
        ca.silu(torch.ones(2, 4), bias=x[0])
    with pytest.raises(ValueError, match="silu: group_sizes must add up to at most 2"):
        ca.silu(x, group_sizes=[3])
    with pytest.raises(TypeError, match="silu: bias must be a dense tensor with memory"):
        ca.silu(np.ones(4), bias=x[0])


class Dtypes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.seen.add(getattr(result, "dtype", None))
        return result


@pytest.fixture
def cpu_as_another_device(monkeypatch):
    monkeypatch.setitem(ca._frameworks.registry.RUNNERS, torch.Tensor, whole.on_another_device)


@each_call
def test_no_value_is_read_and_no_float64_is_needed(name, monkeypatch):
    """A fake tensor has no values to take to the host. Apple's GPUs have no float64."""
    op, arrays, options = CALLS[name]
    real = tensors_of({n: a.astype(np.float32) if a.dtype.kind == "f" else a for n, a in arrays.items()}, "cpu")
    with FakeTensorMode() as mode, Dtypes() as dtypes:
        given = {key: mode.from_tensor(tensor).to("meta") for key, tensor in real.items()}
        monkeypatch.setitem(ca._frameworks.registry.RUNNERS, type(given["x"]), whole.on_another_device)
        assert op.backward(op(**given, **options), **given, **options).x.shape == given["x"].shape
    assert torch.float32 in dtypes.seen
    assert torch.float64 not in dtypes.seen


FORMATS = [
    ca.FP8(block=32),
    ca.FP8(block="row", pow2=True),
    ca.FP8(block="tensor"),
    ca.FP8(scale_layout="column_major"),
    ca.MXFP8(scale_layout="swizzled"),
]


@pytest.mark.parametrize("format", FORMATS, ids=repr)
def test_fp8_has_the_bytes_of_the_blocked_code(format, request):
    x, mask = torch.randn(6, 80, generator=torch.Generator().manual_seed(0)), torch.arange(6) % 3

    def run():
        quantized = ca.reglu.quantize(x, row_mask=mask, format=format)
        return quantized.data.view(torch.uint8), quantized.scale, quantized.dequantize()

    expected = run()
    request.getfixturevalue("cpu_as_another_device")
    torch.testing.assert_close(run(), expected, rtol=0, atol=0, check_stride=True)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_onnx():
    import onnxruntime

    class Model(torch.nn.Module):
        def forward(self, x, weight):
            x = ca.causal_conv1d(x, weight, activation="silu")
            return ca.geglu(ca.gated_rms_norm(x, ca.mish(x), weight[:, 0]), bias=weight[:, 1], limit=1)

    model, weight, rows = Model().eval(), torch.randn(8, 3), {0: torch.export.Dim("batch"), 1: torch.export.Dim.AUTO}
    program = torch.onnx.export(model, (torch.randn(2, 5, 8), weight), dynamic_shapes=(rows, None), verbose=False)
    x, runtime = torch.randn(3, 7, 8), onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    (y,) = runtime.run(None, {"x": x.numpy(), "weight": weight.numpy()})
    torch.testing.assert_close(torch.from_numpy(y), model(x, weight))


@pytest.mark.parametrize("op", [ca.silu, ca.gelu, ca.mish, ca.tanh, ca.softplus, ca.xielu, ca.snake], ids=repr)
def test_on_the_cpu_a_result_does_not_depend_on_its_place(op):
    x = 3 * torch.randn(1001, 70, generator=torch.Generator().manual_seed(0))
    whole, some = op.backward(x, x, return_output=True), op.backward(x[:, ::9], x[:, ::9], return_output=True)
    assert torch.equal(whole.y[:, ::9], some.y)
    assert torch.equal(whole.x[:, ::9], some.x)
