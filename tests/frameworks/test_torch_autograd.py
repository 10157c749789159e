"""Eager PyTorch: autograd, its modes, and tensors that are not what their memory says."""

import gc
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import cupy_act as ca
from tests.frameworks.torch_support import (
    Recorder,
    assert_right,
    check_autograd,
    example,
    gradients,
    host,
    on_each_device,
    present,
    upload,
)
from tests.support.cases import BF16, F16, F32, F64, SILU, SUBJECTS, SWIGLU, describe, inputs, normal
from tests.support.compare import assert_same_bits

pytestmark = on_each_device
REFUSED = (TypeError, ValueError, RuntimeError)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "extras", "options"),
    [
        ("swiglu", (6, 16), F32, {"bias": F32, "scale": F32}, {}),
        ("swiglu", (2, 3, 16), BF16, {"bias": F32, "scale": F32, "mask": bool}, {"limit": 1.5}),
        ("swiglu", (6, 15), F16, {"separate": True, "bias": F16, "up_bias": F32}, {}),
        ("swiglu", (6, 16), BF16, {"dy": F32}, {"out_dtype": "float32"}),
        ("swiglu", (0, 16), F32, {"bias": F32, "scale": F32}, {}),
        ("swiglu_oai", (6, 16), F32, {"bias": F32}, {"interleave": 1, "gate_first": False}),
        ("gelu", (6, 16), F64, {"bias": F64, "scale": F64}, {}),
        ("silu", (16,), F32, {}, {"alpha": 0.5}),
    ],
    ids=describe,
)
def test_gradients(device, name, shape, dtype, extras, options):
    subject = SUBJECTS[name]
    arrays = inputs(subject, shape, dtype, **extras)
    check_autograd(partial(subject.op, **options), arrays, device, subject, **options)


@pytest.mark.parametrize("shape", [(), (6, 1), (2, 3, 1), (6,)], ids=describe)
def test_a_scale_gets_a_gradient_of_its_own_shape(device, shape):
    check_autograd(ca.swiglu, example((2, 3)) | {"row_scale": normal(shape, seed=9)}, device)


def test_a_number_as_the_scale(device):
    check_autograd(partial(ca.swiglu, row_scale=0.25), example(scale=None), device, row_scale=0.25)


def test_one_tensor_as_gate_and_up_gets_both_gradients(device):
    arrays = inputs(SWIGLU, (6, 16), separate=True)
    given, dy = upload(arrays | {"up": arrays["x"]}, device)
    apart = gradients(ca.swiglu(**given), given, dy)
    (together,) = torch.autograd.grad(ca.swiglu(given["x"], given["x"]), given["x"], dy)
    assert torch.equal(together, apart["x"] + apart["up"])


def test_dy_of_a_sum_has_no_strides(device):
    arrays = example() | {"dy": np.ones((6, 16), F32)}
    given, _ = upload(arrays, device)
    ca.swiglu(**given).sum().backward()
    assert_right({name: tensor.grad for name, tensor in given.items()}, arrays)


def test_only_the_inputs_are_saved(device):
    given, _ = upload(example(), device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.data_ptr()), lambda _: None):
        ca.swiglu(**given)
    assert sorted(saved) == sorted(tensor.data_ptr() for tensor in given.values())


def test_backward_reads_what_the_saved_tensor_hooks_return(device):
    """Offloading frees the input, so nothing may hold on to it beside the hooks."""
    arrays = example()
    given, dy = upload(arrays, device)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda copy: copy):
        x = given["x"].clone()
        y, original = ca.swiglu(**given | {"x": x}), weakref.ref(x)
    del x
    assert original() is None
    assert_right(gradients(y, given, dy), arrays)


@pytest.mark.parametrize("wrt", [("x",), ("bias",), ("row_scale",), ("x", "row_scale")], ids=describe)
def test_only_the_needed_gradients_are_computed(device, wrt):
    arrays = example()
    check_autograd(ca.swiglu, arrays, device, wrt=wrt)
    given, dy = upload(arrays, device, wrt)
    with Recorder() as recorder:
        gradients(ca.swiglu(**given), given, dy)
    _, (_, _, results) = recorder.calls
    assert sorted(result.shape for result in results) == sorted(given[name].shape for name in wrt)


def test_a_retained_graph_gives_equal_gradients(device):
    arrays = example()
    given, dy = upload(arrays, device)
    y = ca.swiglu(**given)
    first, second = (gradients(y, given, dy, retain_graph=True) for _ in range(2))
    assert_right(second, arrays)
    assert all(torch.equal(first[name], second[name]) for name in given)
    assert_same_bits(host(given["x"]), arrays["x"])
    assert_same_bits(host(dy), arrays["dy"])


def test_the_result_may_be_changed_in_place(device):
    arrays = example()
    given, dy = upload(arrays, device)
    assert_right(gradients(ca.swiglu(**given).mul_(2), given, dy / 2), arrays)


@pytest.mark.parametrize("backward", [False, True])
def test_out_over_a_saved_tensor_is_an_in_place_error(device, backward):
    given, dy = upload(inputs(SILU, (6, 16)), device)
    x = given["x"].clone()
    y = ca.silu(x)
    with torch.no_grad():
        if backward:
            ca.silu.backward(dy, x, out=ca.Grads(x=x))
        else:
            ca.silu(x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(dy)


@pytest.mark.parametrize("needy", ["x", "bias", "row_scale", "out"])
def test_out_is_refused_where_a_gradient_is_needed(device, needy):
    arrays = example()
    given, dy = upload(arrays, device, (needy,))
    out = torch.zeros_like(dy, requires_grad=needy == "out")
    with pytest.raises((TypeError, ValueError), match=r"swiglu: .*out"):
        ca.swiglu(**given, out=out)
    assert not out.any()
    with torch.no_grad():
        assert ca.swiglu(**given, out=out) is out
    assert_right({"y": out}, arrays)


def negative_view(tensor):
    return torch._neg_view(-tensor)


@pytest.mark.parametrize("wrt", [(), ("x", "bias", "row_scale")], ids=["plain", "autograd"])
@pytest.mark.parametrize("name", ["x", "bias", "row_scale"])
def test_an_input_with_the_negative_bit(device, name, wrt):
    arrays = example()
    given, dy = upload(arrays, device, wrt)
    ca.swiglu(**given)  # A warm cache must not mistake the view for this call.
    y = ca.swiglu(**given | {name: negative_view(given[name])})
    assert_right({"y": y, **(gradients(y, given, negative_view(dy)) if wrt else {})}, arrays)


def test_an_out_with_the_negative_bit_is_right_or_refused(device):
    arrays = example()
    given, dy = upload(arrays, device, ())
    out = negative_view(torch.zeros_like(dy))
    try:
        ca.swiglu(**given, out=out)
    except (TypeError, ValueError) as error:
        assert "out" in str(error)
        assert not out.any()
    else:
        assert_right({"y": out.resolve_neg()}, arrays)


def test_parameters_give_plain_tensors(device):
    arrays = example()
    given, dy = upload(arrays, device)
    given = {name: torch.nn.Parameter(tensor) for name, tensor in given.items()}
    y = ca.swiglu(**given)
    assert_right({"y": y, **gradients(y, given, dy)}, arrays)


def test_foreign_arrays_beside_a_tensor_that_needs_a_gradient(device):
    arrays = example(mask=bool)
    given, dy = upload(arrays, device, ("x",))
    xp = np if device == "cpu" else __import__("cupy")
    y = ca.swiglu(given["x"], **{name: xp.asarray(arrays[name]) for name in ("bias", "row_scale", "row_mask")})
    assert_right({"y": y, **gradients(y, given, dy)}, arrays)


def test_a_foreign_x_does_not_drop_a_tensors_gradient(device):
    arrays = example()
    given, _ = upload(arrays, device)
    xp = np if device == "cpu" else __import__("cupy")
    with pytest.raises((TypeError, ValueError), match=r"swiglu: bias .*gradient"):
        ca.swiglu(xp.asarray(arrays["x"]), bias=given["bias"])


def test_a_bad_argument_is_named_before_anything_is_recorded(device):
    given, _ = upload(example(), device)
    with pytest.raises(ValueError, match=r"swiglu: bias must have shape \(32,\), got \(31,\)"):
        ca.swiglu(given["x"], bias=given["bias"][1:])


def test_a_gradient_that_is_itself_differentiable(device):
    arrays = example()
    given, dy = upload(arrays, device)
    assert_right(gradients(ca.swiglu(**given), given, dy, create_graph=True), arrays)
    assert_right(present(ca.swiglu.backward(dy, **given, return_output=True)), arrays)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_autocast_changes_no_dtype(device, dtype):
    with torch.autocast(device, torch.bfloat16):
        check_autograd(ca.swiglu, example(dtype=dtype, bias=F32), device)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    arrays = example()
    given, dy = upload(arrays, device)
    y = checkpoint(lambda x, b, s: ca.swiglu(x, bias=b, row_scale=s), *given.values(), use_reentrant=reentrant)
    y.backward(dy)
    assert_right({"y": y, **{name: tensor.grad for name, tensor in given.items()}}, arrays)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_modes_without_gradients(device, mode):
    arrays = example()
    given, dy = upload(arrays, device)
    with mode():
        y, out = ca.swiglu(**given), torch.empty_like(dy)
        ca.swiglu(**{name: tensor.clone() for name, tensor in given.items()}, out=out)
    assert not y.requires_grad
    assert_right({"y": y}, arrays)
    assert_right({"y": out}, arrays)


def test_gradcheck(device):
    given, _ = upload(inputs(SWIGLU, (2, 3), F64, separate=True, bias=F64, up_bias=F64, scale=F64), device)

    def function(*tensors):
        return ca.swiglu(**dict(zip(given, tensors, strict=True)), offset=0.5)

    assert torch.autograd.gradcheck(function, tuple(given.values()))


def test_a_batch_of_dy(device):
    """What `torch.autograd.functional.jacobian(vectorize=True)` runs."""
    arrays = example()
    given, dy = upload(arrays, device)
    results = gradients(ca.swiglu(**given), given, torch.stack([dy, -dy]), is_grads_batched=True)
    for index, sign in enumerate((1, -1)):
        assert_right({name: sign * result[index] for name, result in results.items()}, arrays)


def test_no_tensor_outlives_its_call(device):
    """With the collector off, so that a reference cycle shows too."""
    arrays = example()

    def step():
        given, dy = upload(arrays, device)
        y = ca.swiglu(**given)
        results = gradients(y, given, dy)
        return [weakref.ref(tensor) for tensor in (y, dy, *given.values(), *results.values())]

    step()
    gc.disable()
    try:
        assert [reference() for reference in step()] == [None] * 8
    finally:
        gc.enable()


@pytest.mark.parametrize("route", ["eager", "vjp"])
@pytest.mark.parametrize("name", ["bias", "row_mask", "group_sizes"])
def test_another_framework_s_array_may_be_reused_before_backward(device, name, route):
    arrays = example(mask=bool) | {"group_sizes": np.array([2, 3])}
    given, dy = upload(arrays, device, ("x",))
    x, buffer = given.pop("x"), arrays[name].copy()
    if device == "cuda" and name != "group_sizes" and route == "eager":  # only counts may come from the host there
        import cupy

        buffer = cupy.asarray(buffer)

    def function(x):
        return ca.swiglu(x, **given | {name: buffer})

    back = torch.func.vjp(function, x)[1] if route == "vjp" else partial(torch.autograd.grad, function(x), x)
    buffer[...] = 0
    assert_right({"x": back(dy)[0]}, arrays)
