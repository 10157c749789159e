"""Both directions, quantised gradients and FP4 under PyTorch's transformations, and what they take of a GPU."""

import io

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import cupy_act as ca
from tests.fp8 import checks
from tests.fp8.checks import BLOCKS, COLUMN_MAJOR, Buffers, on_pairs
from tests.fp8.steps import on_steps, permute, permuting, quantized_in, step_of
from tests.fp8.test_torch import Calling, compiled, gradient_by, on_each_hidden_route
from tests.frameworks.torch_support import on_each_device
from tests.support.backends import Torch
from tests.support.cases import SWIGLU


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


def put(arrays, device):
    return {name: tensor.clone() for name, tensor in Torch(device).put_all(arrays).items()}


def layouts(result):
    return [(leaf.shape, leaf.dtype, leaf.stride()) for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


@on_each_device
@on_steps()
def test_compiles_as_one_graph_for_any_number_of_rows(device, step):
    @compiled
    def values(q):
        return q.dequantize()

    function = compiled(step.run, dynamic=True)
    for rows in (134, 262):
        given = put(arrays := step.arrays(rows, 0), device)
        step.check(Torch(device), result := function(given), arrays)
        assert layouts(result) == layouts(step.run(given))
    assert torch.equal(values(quantized_in(result)), quantized_in(result).dequantize())


@pytest.mark.gpu
@on_steps(["forward:square+square", "backward:column_major+column_major"])
def test_inductor_keeps_the_strides_of_the_scales(step):
    given = put(arrays := step.arrays(134, 0), "cuda")
    step.check(Torch("cuda"), result := compiled(step.run, "inductor")(given), arrays)
    assert layouts(result) == layouts(step.run(given))


@on_each_device
@on_steps()
def test_an_exported_program_can_be_saved_and_loaded(device, step):
    program, file = torch.export.export(Calling(step.run), (put(step.arrays(134, 0), device),)), io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    arrays = step.arrays(134, 1)
    step.check(Torch(device), torch.export.load(file).module()(put(arrays, device)), arrays)


@on_steps()
def test_meta_tensors_have_the_real_layouts(step):
    given = put(step.arrays(134, 0), "cpu")
    assert layouts(step.run({name: tensor.to("meta") for name, tensor in given.items()})) == layouts(step.run(given))


@on_each_device
@on_steps()
def test_vmap_quantizes_each_example_by_itself(device, step):
    examples, made = [step.arrays(134, seed) for seed in range(2)], []

    def tensors(given):
        made.append(step.run(given))
        return [leaf for leaf in tree_leaves(made[0]) if isinstance(leaf, torch.Tensor)]

    batches = torch.vmap(tensors)(put({name: np.stack([a[name] for a in examples]) for name in examples[0]}, device))
    for index, arrays in enumerate(examples):
        own = iter(batch[index] for batch in batches)
        step.check(Torch(device), tree_map_only(torch.Tensor, lambda _, own=own: next(own), made[0]), arrays)


@on_each_device
@on_pairs("column_major+mxfp4", "nvfp4+square")
@pytest.mark.parametrize("method", ["quantize", "backward"])
def test_compiled_code_fills_out(device, method, format, transposed):
    backend, arrays, formats = Torch(device), checks.usual((134,), 72), {"format": format, "transposed": transposed}
    out = Buffers(backend, arrays["dy" if method == "quantize" else "x"].shape, format, transposed).out

    @compiled
    def function(dy, x, row_scale):
        if method == "quantize":
            return ca.swiglu.quantize(x, row_scale=row_scale, out=out, **formats)
        return ca.swiglu.backward(dy, x, row_scale=row_scale, out=ca.Grads(x=out), **formats)

    result = function(**put(arrays, device))
    (checks.assert_right if method == "quantize" else checks.assert_gradients)(backend, result, SWIGLU, arrays)
    q = quantized_in(result)
    assert (q.scale.data_ptr(), q.transposed.data.data_ptr()) == (out.scale.data_ptr(), out.transposed.data.data_ptr())


@on_each_device
@pytest.mark.parametrize(
    ("name", "leaf"),
    [
        ("backward:128", "dy"),
        ("backward:128+128", "x"),
        ("backward:row", "bias"),
        ("permute:128", "x"),
        ("norm:128", "weight"),
    ],
)
def test_raises_only_where_a_gradient_is_needed(device, name, leaf):
    step = step_of(name)
    given = put(arrays := step.arrays(6, 0), device)
    given[leaf].requires_grad_()
    with pytest.raises(TypeError, match="no gradient"):
        step.run(given)
    with torch.no_grad():
        step.check(Torch(device), step.run(given), arrays)


def _through_permute(x):
    rows = torch.zeros(1, 1, dtype=torch.int32, device=x.device)
    return permute({"x": x[None], "rows": rows, "choices": rows[0]}, format=BLOCKS)


DROPPING = {
    "backward": lambda x: ca.silu.backward(x, x, format=BLOCKS).x.dequantize(),
    "transposed": lambda x: ca.silu.quantize(x[None], format=BLOCKS, transposed=BLOCKS).transposed.dequantize().sum(),
    "row_scale": lambda x: ca.silu.backward(x, x, row_scale=x.new_ones(()), format=BLOCKS).row_scale,
    "norm": lambda x: ca.rms_norm.quantize(x, format=ca.NVFP4()).tensor_scale,
    "only_integers": lambda x: ca.silu.quantize(x, format=ca.MXFP4()).dequantize(),
    "permute": lambda x: _through_permute(x.flatten()).scale.sum(),
}


@on_each_hidden_route
@pytest.mark.parametrize("name", DROPPING)
def test_no_gradient_is_dropped_in_silence(route, name):
    with pytest.raises(Exception, match="no gradient"):  # dynamo wraps it
        gradient_by(route, lambda x: DROPPING[name](x) + x, torch.ones(2, 8))


@pytest.mark.parametrize("name", DROPPING)
def test_nor_is_a_tangent(name):
    with pytest.raises(TypeError, match="no gradient"):
        torch.func.jvp(DROPPING[name], (torch.ones(2, 8),), (torch.ones(2, 8),))


@pytest.mark.gpu
@on_steps()
def test_a_replayed_graph_sees_new_data_and_remembers_no_amax(step):
    loud, quiet = step.arrays(134, 0), step.arrays(134, 1)
    step.run(given := put(loud, "cuda"))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = step.run(given)
    for arrays in (loud, quiet):
        for name, tensor in put(arrays, "cuda").items():
            given[name].copy_(tensor)
        graph.replay()
        step.check(Torch("cuda"), result, arrays)


@pytest.mark.gpu
@on_pairs("column_major+column_major", "row+row", "square+square", "nvfp4+nvfp4", "swizzled")
def test_no_array_of_the_size_of_y_is_made(format, transposed):
    x, formats = torch.randn(2048, 4096, dtype=torch.bfloat16, device="cuda"), {"format": format}
    dy, probs, both = x[:, :2048].clone(), x[:, 0].float(), formats | {"transposed": transposed}
    routed = put(permuting(tokens=683, width=2048), "cuda")
    for call in (
        lambda: ca.swiglu.quantize(x, row_scale=probs, **both),
        lambda: ca.swiglu.backward(dy, x, row_scale=probs, **both),
        lambda: ca.gated_rms_norm.quantize(dy, dy, **formats),
        lambda: permute(routed, **formats),
    ):
        torch.cuda.reset_peak_memory_stats()
        result = call()
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < dy.nbytes / 8
        del result


def test_a_format_made_in_compiled_code():
    @compiled
    def function(x):
        q = ca.identity.quantize(x, format=ca.FP8(block=(128, 128)), transposed=ca.MXFP4(rounding="down"))
        return q, ca.silu.backward(x, x, format=ca.NVFP4(), transposed=ca.FP8(scale_layout="column_major")).x

    q, dx = function(torch.ones(4, 8))
    checks.assert_formats(q, checks.SQUARE, ca.MXFP4(rounding="down"))
    checks.assert_formats(dx, checks.NVFP4, COLUMN_MAJOR)
