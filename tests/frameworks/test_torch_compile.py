"""torch.compile, always as one graph."""

import sys

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.variables.builder import VariableBuilder

import cupy_act as ca
from cupy_act._frameworks import registry
from tests.frameworks.torch_support import (
    assert_right,
    check_autograd,
    example,
    gradients,
    host,
    on_each_device,
    present,
    upload,
)
from tests.support import processes
from tests.support.cases import BF16, F32, SILU, SUBJECTS, column_slice, inputs
from tests.support.compare import assert_about

GPT_OSS = ca.swiglu_oai.with_options(interleave=1)


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **keywords):
    return torch.compile(function, fullgraph=True, backend=backend, **keywords)


def swiglu(x, bias, row_scale):
    return ca.swiglu(x, bias=bias, row_scale=row_scale)


@on_each_device
@pytest.mark.parametrize(
    ("function", "name", "options"),
    [
        pytest.param(swiglu, "swiglu", {}, id="plain"),
        pytest.param(ca.swiglu, "swiglu", {}, id="the_op_itself"),
        pytest.param(
            lambda **t: ca.swiglu(**t, limit=1.5, offset=1), "swiglu", {"limit": 1.5, "offset": 1}, id="options"
        ),
        pytest.param(lambda **t: ca.swiglu(**t, out_dtype=torch.float32), "swiglu", {}, id="dtype_option"),
        pytest.param(lambda **t: GPT_OSS(**t), "swiglu_oai", {"interleave": 1}, id="with_options_outside"),
        pytest.param(lambda **t: ca.swiglu.with_options(limit=1.5)(**t), "swiglu", {"limit": 1.5}, id="with_options"),
        pytest.param(lambda **t: ca.get("silu").gated()(**t), "swiglu", {}, id="get_and_gated"),
    ],
)
def test_forward_and_gradients(device, function, name, options):
    check_autograd(compiled(function), example(), device, SUBJECTS[name], **options)


@on_each_device
def test_separate_inputs_with_a_mask_and_a_number_as_the_scale(device):
    arrays = example((2, 3), separate=True, up_bias=F32, scale=None, mask=bool)
    function = compiled(lambda **given: ca.swiglu(**given, row_scale=0.5))
    check_autograd(function, arrays, device, wrt=("up", "bias"), row_scale=0.5)


@on_each_device
@pytest.mark.parametrize("how", ["marked", "dynamic"])
def test_row_counts_share_one_graph(device, how):
    counter = CompileCounterWithBackend("aot_eager")
    function = compiled(lambda **given: ca.swiglu(**given, limit=1.5), counter, dynamic=how == "dynamic" or None)
    for rows in (5, 2, 16, 32, 131):
        arrays = example((rows,))
        given, dy = upload(arrays, device)
        if how == "marked":
            torch._dynamo.mark_dynamic(given["x"], 0)
            torch._dynamo.mark_dynamic(given["row_scale"], 0)
        y = function(**given)
        assert_right({"y": y, **gradients(y, given, dy)}, arrays, limit=1.5)
    assert counter.frame_count == 1


@on_each_device
def test_a_row_count_that_depends_on_data(device):
    def routed(x, bias, row_scale):
        (rows,) = torch.nonzero(row_scale > 0, as_tuple=True)
        return swiglu(x[rows], bias, row_scale[rows])

    arrays = example()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        y = compiled(routed)(**upload(arrays, device)[0])
    chosen = arrays["row_scale"] > 0
    assert_right({"y": y}, arrays | {name: arrays[name][chosen] for name in ("x", "dy", "row_scale")})


@on_each_device
@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("kind", [int, float, "op"])
@pytest.mark.thorough(cover=True)
def test_a_changed_limit_is_never_stale(device, kind, dynamic):
    x = torch.full((4, 32), 20.0, device=device)
    by_number = compiled(lambda x, limit: ca.swiglu(x, limit=limit), dynamic=dynamic)
    by_op = compiled(lambda x, op: op(x), dynamic=dynamic)
    for limit, value in ((3, 8.5732), (5, 24.8327), (7, 48.9554), (3, 8.5732)):
        y = by_op(x, ca.swiglu.with_options(limit=limit)) if kind == "op" else by_number(x, kind(limit))
        assert_about(host(y), value, digits=4)


@on_each_device
@pytest.mark.parametrize("wrt", [None, ("x", "bias"), ["row_scale"]], ids=str)
def test_the_explicit_backward(device, wrt):
    arrays = example()
    given, dy = upload(arrays, device, ())
    function = compiled(lambda: ca.swiglu.backward(dy, **given, wrt=wrt, return_output=True, limit=1.5))
    results = present(function())
    assert set(results) == {"y", *(wrt or given)}
    assert_right(results, arrays, limit=1.5)


@on_each_device
def test_out(device):
    arrays = example()
    given, dy = upload(arrays, device, ())
    buffer, dx = torch.zeros(6, 20, device=device), torch.zeros_like(given["x"])

    def function(buffer, dx):
        ca.swiglu(**given, out=buffer[:, :16])
        return ca.swiglu.backward(dy, **given, out=ca.Grads(x=dx)).bias

    dbias = compiled(function)(buffer, dx)
    assert_right({"y": buffer[:, :16], "x": dx, "bias": dbias}, arrays)
    assert not buffer[:, 16:].any()


@on_each_device
def test_out_in_place(device):
    arrays = inputs(SILU, (6, 16))
    x = upload(arrays, device, ())[0]["x"]
    assert compiled(lambda x: ca.silu(x, out=x))(x) is x
    assert_right({"y": x}, arrays, SILU)


@on_each_device
def test_kept_padding(device):
    arrays = example(mask=bool)
    given, dy = upload(arrays, device, ())
    out = torch.full_like(dy, 9)
    compiled(lambda out: ca.swiglu(**given, out=out, padding="keep"))(out)
    assert (host(out)[~arrays["row_mask"]] == 9).all()
    assert_right({"y": out.where(given["row_mask"][:, None], 0)}, arrays)


@on_each_device
def test_errors_keep_their_message(device):
    given, dy = upload(example(), device)
    with pytest.raises(Exception, match="swiglu: bias must have shape"):
        compiled(swiglu)(**given | {"bias": given["bias"].detach()[1:]})
    with pytest.raises(Exception, match=r"swiglu: .*out"):
        compiled(lambda: ca.swiglu(**given, out=dy))()


@on_each_device
def test_checkpointing_under_autocast(device):
    def function(**given):
        with torch.autocast(device, torch.bfloat16):
            return torch.utils.checkpoint.checkpoint(swiglu, *given.values(), use_reentrant=False)

    check_autograd(compiled(function), example(dtype=BF16, bias=F32), device)


@on_each_device
def test_only_the_inputs_are_saved(device):
    given, _ = upload(example(), device)
    function = compiled(swiglu)
    y = function(**given)  # torch 2.11 frees the saved tensors with it
    saved = y.grad_fn.saved_tensors
    assert sorted(tensor.data_ptr() for tensor in saved) == sorted(tensor.data_ptr() for tensor in given.values())


@on_each_device
def test_inductor_with_strided_inputs_and_dynamic_rows(device):
    function = compiled(lambda x, **rest: ca.swiglu(x[:, 8:-8], **rest), "inductor", dynamic=True)
    for rows in (6, 9):
        arrays = example((rows,))
        given, dy = upload(arrays | {"x": np.array(column_slice(arrays["x"]).base)}, device, ("bias", "row_scale"))
        y = function(**given)
        assert_right({"y": y, **gradients(y, given, dy)}, arrays)


@pytest.mark.gpu
def test_reduce_overhead_replays_with_new_values():
    counters = torch._dynamo.utils.counters["inductor"]
    skips = counters["cudagraph_skips"]
    function = torch.compile(swiglu, fullgraph=True, mode="reduce-overhead")
    for step in range(1, 5):  # A warm-up, the recording, then replays.
        torch.compiler.cudagraph_mark_step_begin()
        check_autograd(function, {name: array / step for name, array in example().items()}, "cuda")
    assert counters["cudagraph_skips"] == skips


FIRST_USE = """
    import os
    {imports}
    from tests.frameworks.torch_support import check_autograd, example

    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    function = torch.compile(lambda **given: ca.swiglu(**given, limit=1.5), fullgraph=True, backend=backend)
    check_autograd(function, example(), os.environ["DEVICE"], limit=1.5)
    check_autograd(ca.swiglu, example(), os.environ["DEVICE"])
    check_autograd(function, example(), os.environ["DEVICE"], limit=1.5)
    print(len(graphs))
"""


@on_each_device
@pytest.mark.parametrize("imports", ["torch, cupy_act as ca", "cupy_act as ca, torch"])
@pytest.mark.thorough(unless={"imports": ["cupy_act as ca, torch"]})
def test_as_the_first_use_in_a_process(device, imports):
    """Eager calls fill caches, which must neither be needed for a trace nor make it stale."""
    assert processes.finish(processes.start(FIRST_USE.format(imports=f"import {imports}"), DEVICE=device)) == "1"


def test_a_numpy_scalar_option_runs_outside_the_graph_and_is_never_stale():
    x = torch.full((1, 2), 20.0)

    def clamped(x, limit):
        return ca.swiglu(x, limit=limit)

    with pytest.raises(Exception, match="must be a Python number"):
        torch.compile(clamped, backend="aot_eager", fullgraph=True)(x, np.float64(3))
    torch.compiler.reset()
    compiled = torch.compile(clamped, backend="aot_eager")
    for limit in (np.float64(3), np.float64(5), np.float32(7), np.int64(3)):
        assert torch.equal(compiled(x, limit), clamped(x, float(limit)))


def test_the_first_call_beside_a_graph_break_hides_the_loaded_modules_from_dynamo(monkeypatch):
    """Dynamo would copy `sys.modules`, and fail if anything were imported meanwhile."""
    x, copied, wrap = torch.full((1, 2), 20.0), [], VariableBuilder._wrap
    expected = ca.swiglu(x, limit=3)
    monkeypatch.delitem(registry.RUNNERS, torch.Tensor)
    monkeypatch.setattr(VariableBuilder, "_wrap", lambda self, value: copied.append(value) or wrap(self, value))
    torch.compiler.reset()
    assert torch.equal(torch.compile(lambda x, at: ca.swiglu(x, limit=at), backend="eager")(x, np.float64(3)), expected)
    assert copied and not any(value is sys.modules for value in copied)


def test_a_list_of_tensors_does_not_lose_their_gradient():
    scale = torch.ones((), requires_grad=True)
    with pytest.raises(TypeError, match="silu: row_scale must be"):
        torch.compile(lambda x: ca.silu(x, row_scale=[scale, scale]), backend="aot_eager")(torch.ones(2, 4))


HOST_COUNTS = {
    "group_sizes": lambda x, n: ca.silu(x, group_sizes=[n, 2]),
    "row_counts": lambda x, n: ca.silu(x[0], row_counts=n),
    "cu_seqlens": lambda x, n: ca.causal_conv1d(x, x[0, :4].T, cu_seqlens=(0, 2, n)),
}


@on_each_device
@pytest.mark.parametrize("name", HOST_COUNTS)
def test_host_counts_share_one_graph_and_are_still_checked(device, name):
    counter, x = CompileCounterWithBackend("aot_eager"), torch.randn(1, 24, 16, device=device)
    function = compiled(HOST_COUNTS[name], counter, dynamic=True)
    for count in (3, 5, 9, 20):
        assert torch.equal(function(x, count), HOST_COUNTS[name](x, count))
    assert counter.frame_count == 1
    for count in (25, -3):
        with pytest.raises(ValueError, match=f"{name} must"):
            function(x, count)


@on_each_device
@pytest.mark.parametrize("function", [ca.swiglu, ca.l2_norm, ca.nn.Activation("swiglu", limit=2)], ids=repr)
def test_vmap_of_the_op_itself(device, function):
    x = torch.randn(3, 6, 32, device=device)
    torch.testing.assert_close(compiled(torch.vmap(function))(x), function(x))


@on_each_device
@pytest.mark.parametrize("family", ["swiglu", "conv", "norm", "saved_as_fp8"])
@pytest.mark.thorough(one_in=2)
def test_compiled_autograd_of_an_eager_forward(device, family):
    function = {
        "swiglu": lambda x, w, limit: ca.swiglu(x, bias=w[:, 0], limit=limit),
        "conv": lambda x, w, limit: ca.causal_conv1d(x, w, activation=ca.silu.with_options(alpha=limit)),
        "norm": lambda x, w, limit: ca.gated_rms_norm(x, x, w[:, 0], eps=limit),
        "saved_as_fp8": lambda x, w, limit: ca.swiglu(x, bias=w[:, 0], limit=limit, save_input="e4m3"),
    }[family]
    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 5, 16), (16, 4))]
    for limit in (0.5, 2.0):  # one graph must not serve both
        expected = torch.autograd.grad(function(*leaves, limit).sum(), leaves)
        loss = function(*leaves, limit).sum()
        with torch._dynamo.compiled_autograd._enable(lambda graph: compiled(graph)):
            loss.backward()
        for leaf, gradient in zip(leaves, expected, strict=True):
            torch.testing.assert_close(leaf.grad, gradient)
            leaf.grad = None


COLUMN_MAJOR = ca.FP8(block=32, scale_layout="column_major")
SIZED_BY_DATA = {
    "group_sizes": lambda x, ids: ca.swiglu(x, group_sizes=torch.bincount(ids, minlength=4)),
    "bias_per_expert": lambda x, ids: ca.silu(x, bias=x[:4], group_sizes=torch.bincount(ids, minlength=4)),
    "cu_seqlens": lambda x, ids: ca.causal_conv1d(x[None], x[:4].T, cu_seqlens=ids.unique()),
    "column_major": lambda x, ids: ca.swiglu.quantize(x[ids > 0], format=COLUMN_MAJOR).scale * 1,
    "no_rows": lambda x, ids: ca.silu.quantize(x[ids > 9], format=COLUMN_MAJOR).dequantize(),
    "swizzled": lambda x, ids: ca.swiglu.quantize(x[ids > 0], format=ca.MXFP8(scale_layout="swizzled")).dequantize(),
    "width": lambda x, ids: ca.swiglu(x.T[:, ids > 0]),
    "decay": lambda x, ids: ca.decay_gate(x.T[:, ids > 0], x[0][:8][ids > 0]),
}


@on_each_device
@pytest.mark.parametrize("name", SIZED_BY_DATA)
@pytest.mark.thorough(one_in=2)
def test_sizes_that_depend_on_data(device, name):
    x, ids = torch.randn(8, 64, device=device), torch.tensor([0, 0, 1, 1, 1, 2, 2, 2], device=device)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        result = compiled(SIZED_BY_DATA[name], "inductor" if name in ("column_major", "no_rows") else "aot_eager")(
            x, ids
        )
    assert torch.equal(result, SIZED_BY_DATA[name](x, ids))


@on_each_device
def test_a_size_that_depends_on_data_is_checked_when_it_is_known(device):
    x, ids = torch.randn(8, 64, device=device), torch.arange(8, device=device)
    capturing = torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
    with capturing, pytest.raises(ValueError, match="swiglu: x must have an even last axis"):
        compiled(SIZED_BY_DATA["width"])(x, ids)
