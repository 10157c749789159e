"""torch.func: grad and vmap, alone and together."""

import numpy as np
import pytest
import torch
from torch import func

import cupy_act as ca
from tests.frameworks.torch_support import assert_right, example, gradients, on_each_device, present, upload
from tests.support.cases import SILU, describe, normal

pytestmark = on_each_device
BATCH = 3
ALL = ("x", "bias", "row_scale")


def swiglu(given):
    return ca.swiglu(**given, limit=1.5)


def loss(given, dy):
    return (swiglu(given) * dy).sum()


def batch(device, batched, axis=0, rows=(6,)):
    """The examples on the host; their arguments and dy, stacked where `batched`; and vmap's `in_dims`."""
    base, varied = example(rows), ("dy", *batched)
    examples = [
        base | {name: normal(base[name].shape, seed=10 * i + j, spread=2) for j, name in enumerate(varied)}
        for i in range(BATCH)
    ]
    stacked = {name: np.stack([one[name] for one in examples], 0 if name == "dy" else axis) for name in varied}
    given, dy = upload(base | stacked, device, ())
    return examples, given, dy, {name: axis if name in batched else None for name in given}


def assert_each_right(results, examples):
    assert all(len(result) == BATCH for result in results.values())
    for index, arrays in enumerate(examples):
        assert_right({name: result[index] for name, result in results.items()}, arrays, limit=1.5)


def test_grad(device):
    arrays = example()
    assert_right(func.grad(loss)(*upload(arrays, device, ())), arrays, limit=1.5)


def test_vjp(device):
    arrays = example()
    given, dy = upload(arrays, device, ())
    y, pull_back = func.vjp(swiglu, given)
    assert_right({"y": y, **pull_back(dy)[0]}, arrays, limit=1.5)


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("batched", [("x",), ("bias",), ("row_scale",), ("x", "row_scale"), ALL], ids=describe)
def test_vmap(device, batched, axis):
    examples, given, _, dims = batch(device, batched, axis)
    assert_each_right({"y": func.vmap(swiglu, (dims,))(given)}, examples)


@pytest.mark.parametrize("rows", [(), (6,), (2, 3)], ids=describe)
@pytest.mark.parametrize("batched", [(), ("x", "row_scale"), ("bias",), ALL], ids=describe)
def test_vmap_of_grad_gives_gradients_per_example(device, batched, rows):
    examples, given, dy, dims = batch(device, batched, rows=rows)
    assert_each_right(func.vmap(func.grad(loss), (dims, 0))(given, dy), examples)


def test_vmap_of_the_explicit_backward(device):
    examples, given, dy, dims = batch(device, ("x",))

    def backward(given, dy):
        return present(ca.swiglu.backward(dy, **given, limit=1.5, return_output=True))

    assert_each_right(func.vmap(backward, (dims, 0))(given, dy), examples)


@pytest.mark.parametrize("engine", ["func", "autograd"])
def test_grad_of_vmap_sums_over_the_batch(device, engine):
    arrays = example((BATCH, 6))
    given, dy = upload(arrays, device, ALL if engine == "autograd" else ())
    mapped = func.vmap(swiglu, ({"x": 0, "bias": None, "row_scale": 0},))
    if engine == "func":
        results = func.grad(lambda given: (mapped(given) * dy).sum())(given)
    else:
        results = gradients(mapped(given), given, dy)
    assert_right(results, arrays, limit=1.5)


def test_nested_vmap_down_to_single_values(device):
    arrays = {"x": normal((4, 8), spread=2), "dy": np.ones((4, 8), np.float32)}
    x = upload(arrays, device, ())[0]["x"]
    results = {"y": func.vmap(func.vmap(ca.silu))(x), "x": func.vmap(func.vmap(func.grad(ca.silu)))(x)}
    assert_right(results, arrays, SILU)


def test_an_example_is_checked_as_the_function_sees_it(device):
    """Folded into the rows, this scale would fit."""
    given, _ = upload(example((BATCH, 6)), device, ())
    with pytest.raises(ValueError, match="swiglu: row_scale"):
        func.vmap(lambda x: ca.swiglu(x, row_scale=given["row_scale"]))(given["x"])


def _total(x):
    return ca.silu(x).sum() + x.square().sum()


def test_a_list_of_tensors_does_not_lose_their_gradient(device):
    x = torch.ones(2, 4, device=device)
    with pytest.raises(TypeError, match=r"silu: row_scale .* use torch\.stack"):
        func.grad(lambda s: ca.silu(x * s, row_scale=[s, s]).sum())(torch.ones((), device=device))


def test_host_arrays_are_taken_as_in_an_eager_call(device):
    x = torch.from_numpy(normal((BATCH, 2, 4))).to(device)
    expected = ca.silu(x, bias=[0, 1, 2, 3])
    assert torch.equal(func.vmap(lambda a: ca.silu(a, bias=np.arange(4)))(x), expected)
    with pytest.raises(TypeError, match="silu: bias must be"):
        func.vmap(lambda a: ca.silu(a, bias={}))(x)


def test_grads_and_quantized_pass_through_vmap(device):
    x, format = torch.from_numpy(normal((BATCH, 2, 64))).to(device), ca.FP8(block=32, pow2=True)
    grads = func.vmap(lambda a: ca.silu.backward(a, a))(x)
    assert torch.equal(grads.x, ca.silu.backward(x, x).x)
    assert grads.bias is None
    quantized = func.vmap(lambda a: ca.silu.quantize(a, format=format))(x)
    assert quantized.format == format
    assert torch.equal(func.vmap(ca.Quantized.dequantize)(quantized), ca.silu.quantize(x, format=format).dequantize())
