"""What the tests of the PyTorch bridge share."""

import pytest
import torch

from tests.support.backends import Torch
from tests.support.cases import F32, SWIGLU, inputs
from tests.support.checks import FIELDS, assert_results

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def example(rows=(6,), dtype=F32, **more):
    """Host arrays for SwiGLU with a bias and a scale. One width keeps the kernels to compile few."""
    return inputs(SWIGLU, (*rows, 16), dtype, **({"bias": dtype, "scale": F32} | more))


def upload(arrays, device, wrt=FIELDS):
    """The op's arguments as leaves, of which those in `wrt` need a gradient; and dy."""
    given = {name: tensor.clone().requires_grad_(name in wrt) for name, tensor in Torch(device).put_all(arrays).items()}
    dy = given.pop("dy")
    return given, dy


def host(tensor):
    return Torch(tensor.device.type).get(tensor.detach())


def assert_right(results, arrays, subject=SWIGLU, **options):
    """`results` holds y, or gradients under their inputs' names."""
    assert results
    on_host = {name: host(tensor) for name, tensor in results.items()}
    assert_results(on_host, subject.expected(arrays, **options), arrays, options.get("out_dtype"))


def gradients(y, given, dy, **keywords):
    leaves = {name: tensor for name, tensor in given.items() if tensor.requires_grad}
    return dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), dy, **keywords), strict=True))


def check_autograd(function, arrays, device, subject=SWIGLU, wrt=FIELDS, **options):
    """`function(**tensors)` and its gradients are those of `subject` with `options`."""
    given, dy = upload(arrays, device, wrt)
    y = function(**given)
    assert y.device.type == device
    assert_right({"y": y, **gradients(y, given, dy)}, arrays, subject, **options)


def present(grads):
    return {name: getattr(grads, name) for name in FIELDS if getattr(grads, name) is not None}


def registered_operators():
    names = torch._C._dispatch_get_all_op_names()
    return {name.removeprefix("cupy_act::") for name in names if name.startswith("cupy_act::")}


class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
    """Keeps the arguments and the results of every call of the registered operator."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **(kwargs or {}))
        if function.namespace == "cupy_act":
            self.calls.append((function, args, results))
        return results
