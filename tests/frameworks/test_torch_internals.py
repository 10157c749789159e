"""The library works without each of PyTorch's private names, and uses none but through the module that probes it."""

import contextlib
import re
from pathlib import Path

import pytest
import torch

import cupy_act as ca
from cupy_act._frameworks import constants, dispatch
from cupy_act._frameworks.torch import internals
from tests.support import processes
from tests.support.sampling import sample

EXERCISE = """
    def exercise():
        import cupy_act as ca

        x = torch.linspace(-3, 3, 24, dtype=torch.float64).reshape(3, 8)
        silu, leaf = torch.nn.functional.silu, x.clone().requires_grad_()
        slope = torch.func.grad(lambda x: silu(x).sum())(x)
        close = torch.testing.assert_close
        close(torch.autograd.grad(ca.silu(leaf).sum(), leaf)[0], slope)
        close(torch.vmap(torch.func.grad(lambda x: ca.silu(x).sum()))(x), slope)
        close(torch.func.grad(lambda x: torch.vmap(ca.silu)(x).sum())(x), slope)
        close(ca.silu(x, out=torch.empty_like(x)), silu(x))
        close(make_fx(lambda x: ca.silu(x))(0 * x)(x), silu(x))
        assert ca.silu.backward(x, x).x.shape == tree_leaves(ca.silu.backward(x, x))[0].shape
        with pytest.raises(TypeError, match="quantize has no gradient"):
            ca.silu.quantize(leaf, format=ca.FP8())
        with pytest.raises(ValueError, match="out cannot be used"):
            make_fx(lambda x: ca.silu(x, out=x))(x.clone())(leaf)
        close(torch.func.jvp(ca.silu, (x,), (x,))[1], slope * x)
        assert torch.autograd.gradgradcheck(ca.silu, leaf, fast_mode=True)
        torch.jit.save(torch.jit.trace(lambda x: ca.silu(x), x), io.BytesIO())
        pool = torch.zeros(8, 8, dtype=x.dtype)
        torch.compile(lambda x, t: ca.silu(x, out=t[1:4]), backend="aot_eager", fullgraph=True)(x, pool[2:])
        close(pool[3:6], silu(x))
        close(torch.func.functionalize(lambda x, out: ca.silu(x, out=out))(x, pool[:3]), silu(x))
        ca.nn.GroupedMLP(2, 8, 8, dtype=x.dtype)(leaf, [1, 2]).sum().backward()
        assert leaf.grad.all()
        layer = ca.nn.MLP(8, 8, recompute=True, dtype=x.dtype)
        plain = layer.down_proj(silu(layer.gate_proj(leaf)) * layer.up_proj(leaf))
        for wrt in (leaf, layer.down_proj.weight):
            close(*[torch.autograd.grad(y.sum(), wrt, retain_graph=y is plain) for y in (layer(leaf), plain)])
"""
EACH_IN_A_CHILD = """
    import gc, io, os, traceback, pytest, torch, torch._dynamo
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.utils._pytree import tree_leaves
    from tests.support.hidden import import_without

    torch.set_num_threads(1)
    # What torch loads at its first use, so that the children share it. A backward pass could start threads.
    torch.compile(lambda x: x[1:].sin_() + 1, backend="aot_eager")(torch.ones(2))
    torch.func.jvp(torch.sin, (torch.ones(2),), (torch.ones(2),))
    torch.testing.assert_close(torch.ones(2), torch.ones(2))
    gc.freeze()
    for path in os.environ["PATHS"].split():
        if not (child := os.fork()):
            try:
                torch.set_num_threads(1)  # renews the thread pool now, before autograd's own thread races to do so
                missing = import_without(lambda probed: path in (probed, "all")).MISSING
                assert path == "all" or path in missing
                exercise()
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0, path
        print(path)
"""


def test_without_each_name():
    paths = [*sample(internals.PROBED, 11), "all"]
    # A process that has touched a GPU cannot fork.
    process = processes.start(EXERCISE, EACH_IN_A_CHILD, PATHS=" ".join(paths), CUDA_VISIBLE_DEVICES="")
    assert processes.finish(process).split() == paths


@pytest.mark.thorough
def test_a_name_that_is_really_gone():
    code = """
        import numpy as np, torch
        del torch._C._len_torch_dispatch_stack
        import cupy_act as ca
        x = torch.ones(1, requires_grad=True)
        ca.relu(2 * x).backward()
        print(ca.relu(np.ones(1))[0], x.grad.item())
    """
    assert processes.finish(processes.start(code)) == "1.0 2.0"


def test_a_torch_that_cannot_take_the_operators_fails_no_import():
    code = """
        import warnings, numpy as np, torch
        del torch.library.register_fake
        with warnings.catch_warnings(record=True) as caught:
            import cupy_act as ca
        print(ca.relu(np.ones(1))[0], caught[0].message)
    """
    assert processes.finish(processes.start(code)).startswith("1.0 cupy_act cannot work with this release of torch")


def test_this_release_has_every_name():
    """If not, the library is slower than it should be."""
    assert all("cuda" in path and not torch.version.cuda for path in internals.MISSING), internals.MISSING


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_dynamo_that_ignores_our_mark(monkeypatch):
    for function in (constants.is_dynamo, dispatch.run, internals.is_watched):
        monkeypatch.delattr(function, "_torchdynamo_inline")
    torch.compiler.reset()
    x = torch.randn(4, 8, requires_grad=True)
    y, expected = torch.compile(lambda x: ca.swiglu(x, limit=1), backend="aot_eager")(x), ca.swiglu(x, limit=1)
    assert torch.equal(y, expected)
    assert torch.equal(*(torch.autograd.grad(result.sum(), x)[0] for result in (y, expected)))
    torch.compiler.reset()


def test_no_other_module_uses_a_private_name():
    private = re.compile(
        r"\b(torch|forward_ad|jax|cupy)(\.\w+)*\._(?!_)|from (torch|jax|cupy)\b\S* import (.*, )?_|cupy_backends"
    )
    package = Path(ca.__file__).parent
    users = {str(path.relative_to(package)) for path in package.rglob("*.py") if private.search(path.read_text())}
    assert users == {"_frameworks/torch/internals.py", "_frameworks/jax/partitioning.py"}


class TestTheAllocator:
    """With two GPUs, which no machine that tests this has. The stand-ins say which device they were asked for."""

    @pytest.fixture
    def allocator(self, monkeypatch):
        self.current = 0
        empty = torch.empty_strided

        def on(device, shape, strides):
            tensor = empty(shape, strides)
            tensor.allocated_on = device
            return tensor

        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: self.current)
        monkeypatch.setattr(internals, "_current_device", lambda: self.current)
        monkeypatch.setattr(internals, "_empty_on_current_device", lambda *a: on(self.current, *a[:2]))
        monkeypatch.setattr(torch, "empty_strided", lambda *a, dtype, device: on(device.index, *a))
        return internals.allocator.__wrapped__

    @pytest.mark.parametrize("hidden", [None, "_current_device", "_empty_on_current_device"])
    def test_a_result_is_on_the_device_of_x_whichever_is_current(self, allocator, monkeypatch, hidden):
        if hidden:
            monkeypatch.setattr(internals, hidden, None)
        allocators = [allocator(torch.device("cuda", number)) for number in (0, 1)]
        for self.current in (0, 1):
            assert [allocate((2,), (1,), torch.float32).allocated_on for allocate in allocators] == [0, 1]
