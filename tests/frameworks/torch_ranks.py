"""The processes of the DTensor test: four ranks that talk through gloo, and run every check in step."""

import datetime
import traceback
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.backends.common import aot_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils._pytree import tree_map_only

import cupy_act as ca
from tests.deltanet import cases as deltanet
from tests.fp8.steps import STEPS, quantized_in, step_of
from tests.frameworks.torch_support import assert_right, example, gradients, host, present, upload
from tests.support.backends import Torch
from tests.support.calls import CALLS, tensors_of
from tests.support.cases import BF16, F32, SILU, SWIGLU, inputs
from tests.support.processes import run_ranks

RANKS = 4
WHOLE, FIRST, SECOND = Replicate(), Shard(0), Shard(1)


def layout(matrix, bias, per_row):
    return dict.fromkeys(("x", "up", "dy"), matrix) | {
        **dict.fromkeys(("bias", "up_bias"), bias),
        **dict.fromkeys(("row_scale", "row_mask"), per_row),
    }


ROWS = layout([FIRST], [WHOLE], [FIRST])
COLUMNS = layout([SECOND], [FIRST], [WHOLE])
BOTH = layout([FIRST, SECOND], [WHOLE, FIRST], [FIRST, WHOLE])


def distribute(arrays, meshes, placements):
    given, dy = upload(arrays, "cpu")
    mesh = meshes[len(placements["x"])]
    given = {name: distribute_tensor(t, mesh, placements[name], src_data_rank=None) for name, t in given.items()}
    return given, distribute_tensor(dy, mesh, placements["dy"], src_data_rank=None)


def through_autograd(op, given, dy):
    y = op(**given)
    return {"y": y, **gradients(y, given, dy)}


def explicitly(op, given, dy):
    with torch.no_grad():
        return present(op.backward(dy, **given, return_output=True))


def compiled(op, given, dy):
    torch.compiler.reset()
    return through_autograd(torch.compile(lambda **t: op(**t), fullgraph=True, backend="aot_eager"), given, dy)


def check(meshes, arrays, placements, *, run=through_autograd, subject=SWIGLU, local=True, **options):
    """Right results; and with `local`, nothing but sums crosses ranks and the large results stay sharded."""
    given, dy = distribute(arrays, meshes, placements)
    op = subject.op.with_options(**options)
    if run is compiled:  # Dynamo does not trace under a dispatch mode, but the profiler sees collectives too.
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            results = run(op, given, dy)
        collectives = {event.name for event in profile.events() if event.name.startswith("gloo:")}
    else:
        with CommDebugMode() as mode:
            results = run(op, given, dy)
        collectives = set(map(str, mode.get_comm_counts()))
    assert_right({name: result.full_tensor() for name, result in results.items()}, arrays, subject, **options)
    if local:
        assert all("all_reduce" in name or "allreduce" in name for name in collectives), collectives
        for name in results.keys() & {"y", "x", "up"}:
            assert list(results[name].placements) == placements["x"], name


def check_forward_is_silent(meshes):
    given, _ = distribute(example((8,), separate=True), meshes, BOTH)
    with CommDebugMode() as mode:
        ca.swiglu(**given)
    assert mode.get_total_counts() == 0


def check_partial_input(meshes):
    """The activation of a sum is no sum of activations."""
    arrays = example((8,))
    given, _ = distribute(arrays, meshes, layout([WHOLE], [WHOLE], [WHOLE]))
    part = given["x"].detach().to_local() * (0.5, 0.5, 0, 0)[dist.get_rank()]
    y = ca.swiglu(**given | {"x": DTensor.from_local(part, meshes[1], [Partial()])})
    assert_right({"y": y.full_tensor()}, arrays)


def check_buffers(meshes, *, is_compiled=False):
    """dx is written into its own shards, dup has other placements, and dbias is a sum."""
    arrays = example((8,), separate=True)
    given, dy = distribute(arrays, meshes, ROWS)
    placed = {"x": FIRST, "up": SECOND, "bias": WHOLE}
    out = {name: distribute_tensor(torch.zeros(given[name].shape), meshes[1], [placed[name]]) for name in placed}

    def backward():
        return present(ca.swiglu.backward(dy, **given, out=ca.Grads(**out)))

    torch.compiler.reset()
    with torch.no_grad():
        results = torch.compile(backward, fullgraph=True, backend="aot_eager")() if is_compiled else backward()
        with pytest.raises(ValueError, match="must not overlap"):
            ca.swiglu.backward(dy, **given, out=ca.Grads(x=out["x"], up=out["x"]))
    assert_right({name: result.full_tensor() for name, result in (results | out).items()}, arrays)


def check_overwritten_buffer(meshes):
    x = distribute_tensor(torch.ones(8, 4), meshes[1], [FIRST]).requires_grad_()
    saved = x.exp()
    with torch.no_grad():
        ca.silu(x, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


def check_compiled_in_place(meshes):
    x, out = (distribute_tensor(torch.ones(8, 4), meshes[1], [FIRST]) for _ in range(2))
    graphs = []
    backend = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph.code) or graph)
    torch.compile(lambda x, out: ca.silu(x, out=out), fullgraph=True, backend=backend)(x, out)
    assert "cupy_act.write0" in graphs[0]


def check_deltanet(case, placements, meshes, *, run=through_autograd, local=True):
    """Arrays without a placement are replicated. With `local`, y and dx stay sharded as x is."""
    mesh = meshes[len(placements["x"])]
    placements = {"dy": placements["x"], "gate": placements["x"]} | placements
    given, dy = upload(case.arrays, "cpu", deltanet.FIELDS)
    given = {
        name: distribute_tensor(tensor, mesh, placements.get(name, [WHOLE] * mesh.ndim), src_data_rank=None)
        for name, tensor in (given | {"dy": dy}).items()
    }
    dy = given.pop("dy")
    results = run(partial(case.op, **case.keywords), given, dy)
    case.assert_right({name: host(result.full_tensor()) for name, result in results.items()})
    if local:
        assert list(results["y"].placements) == list(results["x"].placements) == placements["x"]


def check_second_derivatives(name, placements, meshes):
    op, arrays, options = CALLS[name]

    def penalty_gradients(place):
        given = {key: place(key, tensor) for key, tensor in tensors_of(arrays, "cpu").items()}
        leaves = [tensor.requires_grad_() for tensor in given.values() if tensor.is_floating_point()]
        first = torch.autograd.grad(op(**given, **options).sin().sum(), leaves, create_graph=True)
        return torch.autograd.grad([gradient.square().sum() for gradient in first], leaves)

    def shard(key, tensor):
        if not tensor.is_floating_point():
            return tensor
        return distribute_tensor(tensor, meshes[1], [placements.get(key, WHOLE)], src_data_rank=None)

    got = [gradient.full_tensor() for gradient in penalty_gradients(shard)]
    torch.testing.assert_close(got, penalty_gradients(lambda _, tensor: tensor))


def second_derivative_checks():
    cuts = {"first": FIRST, "last": Shard(-1)}
    return {
        f"second derivatives of {name}, by the {axis} axis": partial(check_second_derivatives, name, {"x": cut})
        for name in ("interleaved", "groups", "convolution", "decay gate")
        for axis, cut in cuts.items()
    }


def deltanet_checks():
    def case(*arguments, **keywords):
        return partial(check_deltanet, *arguments, **keywords)

    shape, last = (4, 6, 8), Shard(2)
    conv, packed = deltanet.conv(shape, history=3), deltanet.packed(width=8)
    tiles = {name: [FIRST, last] for name in ("x", "history")}
    tiles |= {name: [WHOLE, FIRST] for name in ("weight", "bias", "a_log", "dt_bias")}
    channels = {name: placement[1:] for name, placement in tiles.items()}
    return {
        "convolution by batch and channel": case(conv, tiles),
        "convolution, compiled": case(conv, tiles, run=compiled),
        "convolution by time": case(conv, {"x": [SECOND]}, local=False),
        "resumed convolution by batch and channel": case(deltanet.resumed(conv), tiles),
        "packed convolution by channel": case(packed, channels),
        "packed convolution by time": case(packed, {"x": [SECOND]}, local=False),
        "l2_norm by rows": case(deltanet.l2(shape), {"x": [FIRST, SECOND]}),
        "gated_rms_norm by uneven rows": case(deltanet.rms(shape), {"x": [SECOND]}),
        "gated_rms_norm by columns": case(deltanet.rms(shape), channels, local=False),
        "rms_norm by rows": case(deltanet.ungated(shape), {"x": [FIRST, SECOND]}),
        "a weight per group, by rows": case(deltanet.grouped(shape), {"x": [FIRST]}),
        "a weight per group, by groups": case(deltanet.grouped(shape), {"x": [SECOND], "weight": [FIRST]}),
        "decay_gate by rows and heads": case(deltanet.decay(shape, heads=8), tiles),
        "decay_gate cut inside a head": case(deltanet.decay(shape, heads=2), channels, local=False),
    }


def check_quantized(name, cut, meshes):
    """A rank has 33 rows, so that a shard's edges cut blocks."""
    step = step_of(name)
    arrays = step.arrays(132, 0)
    given = {
        key: distribute_tensor(tensor, meshes[1], [cut if key in ("x", "dy", "gate") else WHOLE], src_data_rank=None)
        for key, tensor in Torch("cpu").put_all(arrays).items()
    }
    result = step.run(given)
    whole = tree_map_only(DTensor, gathered, result)
    step.check(Torch("cpu"), whole, arrays)
    assert torch.equal(quantized_in(result).dequantize().full_tensor(), quantized_in(whole).dequantize())


def gathered(tensor):
    """gloo has no float8."""
    return tensor.view(torch.uint8).full_tensor().view(tensor.dtype) if tensor.itemsize == 1 else tensor.full_tensor()


def quantized_checks():
    cuts = {"rows": FIRST, "columns": SECOND}
    return {f"{name} by {axis}": partial(check_quantized, name, cut) for name in STEPS for axis, cut in cuts.items()}


def checks():
    def case(*arguments, **keywords):
        return lambda meshes: check(meshes, *arguments, **keywords)

    separate = partial(example, separate=True, up_bias=F32)
    # Rounding each rank's sum to bfloat16 before adding them would miss the reference in many of these columns.
    rounded = inputs(SWIGLU, (64, 64), BF16, separate=True, bias=BF16, up_bias=BF16, scale=BF16)
    one_scale = example((8,)) | {"row_scale": example()["row_scale"][:1].reshape(())}
    return {
        "rows": case(example((8,), mask=bool), ROWS, limit=1.5),
        "uneven rows": case(example((7,)), ROWS),
        "a rank without rows": case(example((3,)), ROWS),
        "the middle axis": case(example((2, 8)), layout([SECOND], [WHOLE], [SECOND])),
        "rows, with a replicated scale": case(example((8,)), ROWS | {"row_scale": [WHOLE]}, local=False),
        "rows, with one scale": case(one_scale, ROWS | {"row_scale": [WHOLE]}),
        "rows, with a flat scale": case(
            example((6, 2)) | {"row_scale": example((12,))["row_scale"]}, ROWS, local=False
        ),
        "columns": case(separate((8,)), COLUMNS),
        "uneven columns": case(inputs(SWIGLU, (8, 15), separate=True, bias=F32, scale=F32), COLUMNS),
        "columns of a unary op": case(inputs(SILU, (8, 16), bias=F32, scale=F32), COLUMNS, subject=SILU),
        "rows and columns": case(separate((8,)), BOTH),
        "forward needs no collective": check_forward_is_silent,
        "the explicit backward": case(separate((8,)), BOTH, run=explicitly),
        "a packed last axis": case(example((8,)), COLUMNS, local=False),
        "an interleaved last axis": case(example((8,)), COLUMNS, local=False, interleave=8),
        "buffers": check_buffers,
        "buffers, compiled": partial(check_buffers, is_compiled=True),
        "a saved tensor as a buffer": check_overwritten_buffer,
        "a compiled write is in place": check_compiled_in_place,
        "a partial input": check_partial_input,
        "dbias is rounded once": case(rounded, ROWS),
        "dscale is rounded once": case(rounded, COLUMNS),
        "compiled": case(rounded, BOTH, run=compiled),
        "compiled, uneven rows": case(example((7,)), ROWS, run=compiled, limit=1.5),
    }


def work(rank, folder):
    torch.set_num_threads(1)
    store = dist.FileStore(f"{folder}/store", RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=datetime.timedelta(seconds=60))
    meshes = {1: init_device_mesh("cpu", (RANKS,)), 2: init_device_mesh("cpu", (2, 2))}
    with Path(f"{folder}/{rank}.log").open("w", buffering=1) as log:
        for name, run in (checks() | deltanet_checks() | second_derivative_checks() | quantized_checks()).items():
            try:
                run(meshes)
            except Exception:
                print(f"FAILED {name}\n{traceback.format_exc()}", file=log)
            else:
                print(f"passed {name}", file=log)
    dist.barrier()
    dist.destroy_process_group()


def main(folder):
    # Forked, so that the ranks share these slow imports. This process has started no thread yet.
    import torch._dynamo.backends.debugging  # noqa: F401

    run_ranks(work, RANKS, folder)
