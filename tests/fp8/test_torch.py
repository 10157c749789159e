"""FP8 under PyTorch's autograd and transformations."""

import weakref

import numpy as np
import pytest
import torch

import cupy_act as ca
from tests.fp8 import saving
from tests.fp8.checks import BLOCKS, COLUMN_MAJOR, TENSOR, assert_dequantizes, assert_right, on_formats
from tests.frameworks.torch_support import gradients, host, on_each_device, upload
from tests.support.backends import Torch
from tests.support.cases import BF16, F32, F64, SWIGLU, inputs
from tests.support.compare import assert_same_bits

SAVING = ca.swiglu.with_options(save_input="e4m3", limit=saving.LIMIT)
ARRAYS = inputs(SWIGLU, (5, 200), BF16, scale=F32)


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **keywords):
    return torch.compile(function, fullgraph=True, backend=backend, **keywords)


def assert_saved_right(y, grads, arrays, **options):
    saving.assert_of_rounded_values(host(y), {name: host(grad) for name, grad in grads.items()}, arrays, **options)


@on_each_device
@pytest.mark.parametrize("separate", [False, True], ids=["packed", "separate"])
@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_autograd_keeps_the_codes_alone(device, separate, mode):
    arrays, kept = saving.example(separate), []
    given, dy = upload(arrays, device)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        y = (compiled(lambda **given: SAVING(**given)) if mode == "compiled" else SAVING)(**given)
    assert [tensor.dtype for tensor in kept if tensor.ndim == 2] == [torch.float8_e4m3fn] * (1 + separate)
    assert_saved_right(y, gradients(y, given, dy), arrays)


@on_each_device
@pytest.mark.parametrize(("dtype", "out_dtype"), [(BF16, F32), (F64, F64)], ids=str)
def test_gradients_have_x_s_dtype_and_precision(device, dtype, out_dtype):
    arrays = saving.example(dtype=dtype)
    arrays["dy"] = arrays["dy"].astype(out_dtype)
    given, dy = upload(arrays, device)
    y = SAVING(**given, out_dtype=out_dtype)
    assert_saved_right(y, gradients(y, given, dy), arrays, out_dtype=out_dtype)


def test_x_is_freed():
    x = torch.randn(4, 16, requires_grad=True) * 2
    y, storage = SAVING(x), weakref.ref(x.untyped_storage())
    del x
    assert y.requires_grad
    assert storage() is None


@on_each_device
def test_torch_func(device):
    arrays = saving.example()
    given, dy = upload(arrays, device, wrt=())

    def both(x, row_scale, dy):
        y, back = torch.func.vjp(lambda x, row_scale: SAVING(x, row_scale=row_scale), x, row_scale)
        return y, dict(zip(given, back(dy), strict=True))

    for function in (both, torch.func.vmap(both)):
        assert_saved_right(*function(*given.values(), dy), arrays)


def test_a_second_derivative_through_the_codes_raises():
    x = torch.randn(4, 16, requires_grad=True)
    (dx,) = torch.autograd.grad(SAVING(x).sum(), x, create_graph=True)
    with pytest.raises(TypeError, match="second derivatives"):
        (dx.sum() + x.sum()).backward()
    with pytest.raises(TypeError, match="second derivatives"):
        torch.func.grad(lambda x: torch.func.grad(lambda x: SAVING(x).sum())(x).sum())(x.detach())


@on_each_device
@on_formats("column_major", "swizzled", "row", "tensor")
def test_quantize_compiles_as_one_graph(device, format):
    @compiled
    def function(x, row_scale):
        q = ca.swiglu.quantize(x, row_scale=row_scale, format=format)
        return q, q.dequantize()

    q, y = function(**upload(ARRAYS, device, wrt=())[0])
    assert_right(Torch(device), q, SWIGLU, ARRAYS)
    assert_dequantizes(Torch(device), q)
    assert_same_bits(host(y), host(q.dequantize()))


@on_each_device
def test_a_format_made_in_compiled_code_with_any_number_of_rows(device):
    def function(x, row_scale):
        return ca.swiglu.quantize(x, row_scale=row_scale, format=ca.FP8(scale_layout="column_major"))

    function = compiled(function, dynamic=True)
    for rows, padded in ((5, 8), (12, 12), (13, 16)):
        arrays = inputs(SWIGLU, (rows, 200), BF16, scale=F32)
        q = function(**upload(arrays, device, wrt=())[0])
        assert (q.format, q.scale.stride()) == (COLUMN_MAJOR, (1, padded))
        assert_right(Torch(device), q, SWIGLU, arrays)


@on_each_device
def test_compiled_code_fills_out_with_a_given_scale(device):
    data, scale = torch.empty(5, 200, dtype=torch.float8_e4m3fn, device=device), torch.empty((), device=device)

    @compiled
    def function(x, row_scale, given):
        out = ca.Quantized(data, scale)
        return ca.swiglu.quantize(x, row_scale=row_scale, format=TENSOR, quant_scale=given, out=out).amax

    amax = function(**upload(ARRAYS, device, wrt=())[0], given=torch.tensor(0.25, device=device))
    assert_right(Torch(device), ca.Quantized(data, scale, amax=amax, format=TENSOR), SWIGLU, ARRAYS, 0.25)


@on_each_device
@on_formats("128", "column_major", "swizzled", "tensor")
def test_vmap_quantizes_each_example_by_itself(device, format):
    def function(x, row_scale):
        q = ca.swiglu.quantize(x, row_scale=row_scale, format=format)
        return {"data": q.data, "scale": q.scale} | ({} if q.amax is None else {"amax": q.amax})

    arrays = inputs(SWIGLU, (2, 5, 200), BF16, scale=F32)
    results = torch.func.vmap(function)(*upload(arrays, device, wrt=())[0].values())
    for index in range(2):
        q = ca.Quantized(**{name: result[index] for name, result in results.items()}, format=format)
        assert_right(Torch(device), q, SWIGLU, {name: array[index] for name, array in arrays.items()})


def test_meta_tensors():
    q = ca.swiglu.quantize(torch.empty(5, 400, device="meta"), format=COLUMN_MAJOR)
    assert (q.data.shape, q.data.dtype, q.scale.stride()) == ((5, 200), torch.float8_e4m3fn, (1, 8))


@on_each_device
@pytest.mark.parametrize("name", ["x", "row_scale"])
def test_quantize_raises_only_where_a_gradient_is_needed(device, name):
    given, _ = upload(ARRAYS, device, wrt=(name,))
    with pytest.raises(TypeError, match="swiglu: quantize has no gradient"):
        ca.swiglu.quantize(**given, format=BLOCKS)
    with torch.no_grad():
        assert_right(Torch(device), ca.swiglu.quantize(**given, format=BLOCKS), SWIGLU, ARRAYS)


def test_transformed_code_raises_too():
    def loss(x):
        return ca.swiglu.quantize(x, format=BLOCKS).scale.sum()

    with pytest.raises(TypeError, match="quantize has no gradient"):
        torch.func.grad(loss)(torch.ones(2, 8))
    with pytest.raises(Exception, match="quantize has no gradient"):  # dynamo wraps it
        compiled(loss)(torch.ones(2, 8, requires_grad=True))


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def gradient_by(route, function, x):
    """Of the sum of `function(x)`, on a route where the op is given a tensor that seems to need none."""
    if route == "compiled_grad":
        return compiled(torch.func.grad(lambda x: function(x).sum()))(x)
    if route == "grad_of_vmap":
        return torch.func.grad(lambda x: torch.vmap(function)(x).sum())(x)
    mapped = torch.vmap(function) if route == "vmap" else torch.export.export(Calling(function), (x,)).module()
    x = x.clone().requires_grad_()
    return torch.autograd.grad(mapped(x).sum(), x)[0]


on_each_hidden_route = pytest.mark.parametrize("route", ["vmap", "grad_of_vmap", "compiled_grad", "exported"])


@on_each_device
@on_each_hidden_route
def test_quantize_never_drops_a_gradient(device, route):
    x = torch.ones(2, 8, device=device)
    with pytest.raises(Exception, match="silu: quantize has no gradient"):  # dynamo wraps it
        gradient_by(route, lambda x: ca.silu.quantize(x, format=BLOCKS).dequantize() + x, x)
    torch.compiler.reset()
    assert (gradient_by(route, lambda x: ca.silu.quantize(x.detach(), format=BLOCKS).dequantize() + x, x) == 1).all()


@on_each_device
@on_each_hidden_route
def test_save_input_is_never_ignored(device, route):
    x = upload(saving.example(), device, wrt=())[0]["x"]
    dy = x.new_ones(5, 200)
    codes = x.clamp(-448, 448).to(torch.float8_e4m3fn)
    assert not torch.equal(SAVING.backward(dy, codes).x, SAVING.backward(dy, x).x)
    assert torch.equal(gradient_by(route, lambda x: SAVING(x), x), SAVING.backward(dy, codes).x)


def test_a_format_takes_torch_s_dtype():
    assert ca.FP8(torch.float8_e5m2) == ca.FP8("e5m2")
    assert np.array_equal(ca.identity.quantize(torch.ones(1, 2), format=BLOCKS).data.float(), [[448, 448]])
