"""`fp8=` under `torch.compile` and `torch.export`."""

import copy
import io

import pytest
import torch

from tests.nn import test_fp8
from tests.nn.support import assert_same
from tests.nn.test_fp8 import BLOCKS, ROWS, problem, results

fp8 = test_fp8.fp8  # the fixture


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.thorough)])
def test_compile(device, fp8, backend):
    torch.compiler.reset()
    layer, x, dy = problem(device, fp8, "biases" if fp8 == BLOCKS else "learned", (144,), recompute=fp8 == ROWS)
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for tokens in (144, 35, 130):
        rows = x[:tokens].detach().requires_grad_()
        with torch.compiler.set_stance("fail_on_recompile" if tokens == 130 else "default"):
            assert_same(results(layer, rows, dy[:tokens], compiled), results(layer, rows, dy[:tokens]))


@pytest.mark.parametrize("kind", ["biases", "learned"])
def test_the_operators_describe_their_results(device, fp8, kind):
    class Checking(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            if "fp8_mlp" in operator.name():
                seen.append((operator, arguments))
            return operator(*arguments, **keywords or {})

    def layouts(tensors):
        return [(each.shape, each.dtype, each.stride()) for each in tensors]

    seen, (layer, x, dy) = [], problem(device, fp8, kind, (3, 45))
    layer.down_proj.weight.data = layer.down_proj.weight.data.mT.contiguous().mT
    on_meta = copy.deepcopy(layer).to("meta"), x.detach().to("meta").requires_grad_(), dy.to("meta")
    with Checking():
        results(*on_meta)
    (forward, (text, tensors)), (backward, (_, _, saved, *rest)) = seen
    real = [each.detach() for each in (x, *layer._weights().values(), *layer.parameters()) if each is not None]
    real = real[: len(tensors)]
    with torch.no_grad():
        _, *kept = found = forward(text, real)
        assert layouts(forward(text, tensors)) == layouts(found)
        assert layouts(backward(text, on_meta[2], saved, *rest)) == layouts(backward(text, dy, real[1:] + kept, *rest))


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_export_with_any_number_of_rows(device, fp8, strict):
    layer, x, dy = problem(device, fp8, "biases", (144,))
    program = torch.export.export(layer, (x,), dynamic_shapes=[{0: torch.export.Dim("tokens")}], strict=strict)
    torch.export.save(program, file := io.BytesIO())
    exported = torch.export.load(io.BytesIO(file.getvalue())).module()
    for tokens in (144, 9):
        rows = x[:tokens].detach().requires_grad_()
        assert_same(results(exported, rows, dy[:tokens]), results(layer, rows, dy[:tokens]))


def test_an_exported_program_whose_result_gets_no_gradient():
    class Stop(torch.autograd.Function):
        forward, backward = staticmethod(lambda ctx, y: y.clone()), staticmethod(lambda ctx, dy: None)

    layer, x, dy = problem("cpu", BLOCKS, tokens=(9,))
    exported = torch.export.export(layer, (x,)).module()
    (Stop.apply(exported(x)) + x).backward(dy)
    assert_same(x.grad, dy)


def test_a_program_exported_without_gradients_refuses_them():
    layer, x, dy = problem("cpu", BLOCKS, tokens=(9,))
    with torch.no_grad():
        exported = torch.export.export(layer, (x,)).module()
    with pytest.raises(RuntimeError, match="MLP: x needed no gradient when this program was traced"):
        exported(x).backward(dy)
