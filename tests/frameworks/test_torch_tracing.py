"""The registered operator: export, make_fx, tensors without memory, and PyTorch's own checks of it."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import cupy_act as ca
from tests.frameworks.torch_support import (
    Recorder,
    assert_right,
    check_autograd,
    example,
    gradients,
    on_each_device,
    upload,
)
from tests.support import processes
from tests.support.cases import BF16, F32


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.activation = ca.swiglu.with_options(limit=1.5)

    def forward(self, x, bias, row_scale):
        return self.activation(x, bias=bias, row_scale=row_scale)


def export(device, strict):
    rows = torch.export.Dim("rows")
    given, _ = upload(example(), device, ())
    shapes = {"x": {0: rows}, "bias": None, "row_scale": {0: rows}}
    return torch.export.export(Model(), (), given, dynamic_shapes=shapes, strict=strict)


LOAD = """
    import os
    import torch
    import cupy_act

    modules = [torch.export.load(f"{os.environ['FOLDER']}/{strict}.pt2").module() for strict in (False, True)]

    from tests.frameworks.torch_support import check_autograd, example

    for module in modules:
        check_autograd(module, example((9,)), os.environ["DEVICE"], limit=1.5)
        print("right")
"""


@pytest.mark.thorough
@on_each_device
def test_exported_programs_run_in_a_new_process(device, tmp_path):
    for strict in (False, True):
        torch.export.save(export(device, strict), tmp_path / f"{strict}.pt2")
    assert processes.finish(processes.start(LOAD, FOLDER=tmp_path, DEVICE=device)).split() == ["right"] * 2


@on_each_device
def test_an_exported_program_keeps_the_operator_through_decomposition(device):
    program = export(device, strict=False).run_decompositions()
    assert [node.target for node in program.graph.nodes].count(torch.ops.cupy_act.call.default) == 1
    check_autograd(program.module(), example((9,)), device, limit=1.5)


@on_each_device
@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_make_fx_records_both_kernels(device, mode):
    def step(given, dy):
        y = ca.swiglu(**given)
        return {"y": y, **gradients(y, given, dy)}

    zeros = {name: 0 * array for name, array in example().items()}
    graph = make_fx(step, tracing_mode=mode)(*upload(zeros, device))
    arrays = example((9,) if mode == "symbolic" else (6,))
    assert_right(graph(*upload(arrays, device, ())), arrays)


@on_each_device
def test_make_fx_records_a_call_that_needs_no_gradient(device):
    arrays = example()
    given, _ = upload(arrays, device, ())
    ca.swiglu(**given)  # A warm call is the one that could slip past the tracer.
    graph = make_fx(lambda given: ca.swiglu(**given))({name: 0 * tensor for name, tensor in given.items()})
    assert_right({"y": graph(given)}, arrays)


def described(given, dy):
    y = ca.swiglu(**given)
    results = {"y": y, **gradients(y, given, dy)}
    return {name: (tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for name, tensor in results.items()}


@on_each_device
def test_fake_results_look_like_real_ones(device):
    given, dy = upload(example((2, 3), BF16, bias=F32), device)
    real = described(given, dy)
    with FakeTensorMode() as mode:
        assert described({name: mode.from_tensor(t) for name, t in given.items()}, mode.from_tensor(dy)) == real


def test_meta_results_look_like_real_ones():
    given, dy = upload(example((2, 3), BF16, bias=F32), "cpu")
    real = {name: (*facts[:-1], torch.device("meta")) for name, facts in described(given, dy).items()}
    assert described({name: t.detach().to("meta").requires_grad_() for name, t in given.items()}, dy.to("meta")) == real


def test_meta_tensors_are_checked():
    x = torch.empty(6, 32, device="meta")
    with pytest.raises(ValueError, match=r"swiglu: bias must have shape \(32,\), got \(16,\)"):
        ca.swiglu(x, bias=torch.empty(16, device="meta"))
    with pytest.raises(ValueError, match=r"swiglu: bias .*meta"):
        ca.swiglu(torch.ones(6, 32), bias=x[0])


@on_each_device
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_opcheck(device, direction):
    given, dy = upload(example(mask=bool), device)
    with Recorder() as recorder:
        gradients(ca.swiglu(**given, limit=1.5), given, dy)
    operator, (call, names, tensors), _ = recorder.calls[direction == "backward"]
    assert operator is torch.ops.cupy_act.call.default
    tensors = [t.detach().requires_grad_(direction == "forward" and t.is_floating_point()) for t in tensors]
    assert set(torch.library.opcheck(operator, (call, names, tensors)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("imports", ["torch, cupy_act", "cupy_act, torch"])
@pytest.mark.thorough(unless={"imports": ["torch, cupy_act"]})
def test_an_exported_layer_loads_after_the_two_imports(imports, tmp_path):
    layer, arguments = ca.nn.GroupedMLP(3, 16, 24, bias=True), (torch.ones(5, 16), torch.tensor([2, 0, 3]))
    with torch.no_grad():
        torch.export.save(torch.export.export(layer, arguments), tmp_path / "layer.pt2")
    code = f"""
        import {imports}
        layer = torch.export.load({str(tmp_path / "layer.pt2")!r}).module()
        print(layer(torch.ones(5, 16), torch.tensor([2, 0, 3])).sum().item())
        assert type(torch.__loader__).__name__ == "SourceFileLoader" and "exec_module" not in vars(torch.__loader__)
    """
    assert float(processes.finish(processes.start(code))) == pytest.approx(layer(*arguments).sum().item())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize("make", [torch.Tensor.to_sparse, lambda x: torch.nested.nested_tensor([x[0], x[1, :2]])])
def test_a_tensor_that_is_not_dense_is_refused(make, needs_gradient):
    with pytest.raises(TypeError, match="silu: x must be a dense tensor"):
        ca.silu(make(torch.ones(2, 4)).requires_grad_(needs_gradient))
