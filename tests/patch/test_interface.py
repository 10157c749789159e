"""What `patch` promises of the model around the formulas: its report, its objects, its copies and its undoing."""

import copy
import functools
import inspect
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from accelerate import cpu_offload
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

import cupy_act as ca
from cupy_act._patch import conv
from cupy_act._patch.places import Place
from tests.patch.support import assert_same, counted_ops, differences, fused_calls, results, twins
from tests.patch.test_experts_and_conv import Mixer, experts, routed
from tests.patch.tiny import TOLERANCE, shared_model, tokens
from tests.support import processes


class Scale(nn.Module):
    """Named as a norm, which it is not."""

    def forward(self, x):
        return 2 * x


Scale.__name__ = "<Norm>"


def small():
    def block():
        return nn.Sequential(nn.Linear(8, 12), nn.GELU(), nn.Linear(12, 8))

    return nn.Sequential(block(), block(), nn.RMSNorm(8, eps=0.5))


def hybrid():
    """It has all four kinds of module."""
    return shared_model("qwen3_next", layers=2)


def logits(model):
    with torch.no_grad():
        return {"logits": model(tokens(), use_cache=False).logits}


def runs_ops(function):
    with counted_ops() as count:
        function()
    return bool(count())


def test_the_report():
    report = ca.patch(small().append(Scale()))
    assert report.fused == {"0": "gelu", "1": "gelu", "2": "rms_norm(eps=0.5)"}
    assert report.skipped == {"3": "it is not an RMS norm over the last axis"}
    assert str(report).splitlines() == [
        "Fused 3 modules",
        "    2  *  gelu",
        "    1  2  rms_norm(eps=0.5)",
        "Left 1 module",
        "    1  3  it is not an RMS norm over the last axis",
    ]


def test_the_report_in_a_notebook():
    html = ca.patch(nn.ModuleDict({"<b>": small()}))._repr_html_()
    assert html.count("<tr>") == 3 and "<code>&lt;b&gt;.*</code>" in html and "<b>" not in html


@pytest.mark.parametrize(
    ("only", "ops"),
    [
        ("mlp", {"swiglu"}),
        (["experts"], {"moe with swiglu"}),
        (("norm", "conv"), {"rms_norm", "gated_rms_norm", "causal_conv1d"}),
        ((), set()),
    ],
    ids=["text", "list", "tuple", "empty"],
)
def test_only(only, ops):
    model = hybrid()
    report = ca.patch(model, only=only)
    assert {text.partition("(")[0] for text in report.fused.values()} == ops
    assert {name for name, module in model.named_modules() if "forward" in vars(module)} == set(report.fused)


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"^patch: model must be a torch.nn.Module, got dict$"):
        ca.patch({})
    with pytest.raises(TypeError, match=r"^unpatch: model must be a torch.nn.Module, got NoneType$"):
        ca.unpatch(None)
    with pytest.raises(ValueError, match=r"^patch: only must pick among mlp, experts, norm, conv; got 'rope'$"):
        ca.patch(small(), only=["mlp", "rope"])
    with pytest.raises(TypeError, match=r"^patch: only must hold strings, got NoneType$"):
        ca.patch(small(), only=None)


def structure(model):
    """Every module and tensor, by identity."""
    named = [*model.named_modules(), *model.state_dict(keep_vars=True).items()]
    return [(name, id(each), type(each)) for name, each in named], repr(model), model.config.to_dict()


def attributes(model):
    return [{name: id(value) for name, value in vars(module).items()} for module in model.modules()]


def test_the_model_keeps_its_objects_and_unpatch_undoes_all():
    model = hybrid()
    before, own, expected = structure(model), attributes(model), logits(model)
    signature = inspect.signature(model.model.norm.forward)
    report, patched = ca.patch(model), attributes(model)
    assert structure(model) == before and inspect.signature(model.model.norm.forward) == signature
    assert ca.patch(model) == report and attributes(model) == patched != own
    ca.unpatch(model)
    assert attributes(model) == own and not differences(logits(model), expected, 0)


def test_a_model_with_the_same_config_is_not_affected():
    model = hybrid()
    other = type(model)(model.config)
    ca.patch(model)
    assert runs_ops(lambda: logits(model)) and not runs_ops(lambda: logits(other))


def test_hooks_still_run():
    model = small()
    model[0].register_forward_hook(lambda _, args, y: y + 1)
    model[1][0].register_forward_pre_hook(lambda _, args: 2 * args[0])
    model[1][2].register_full_backward_hook(lambda _, dx, dy: (3 * dx[0],))
    assert_same(*twins(model)[:2], torch.randn(5, 8))


def test_a_failure_part_way_changes_nothing():
    model, calls, put = small(), iter([False, False, True, False, False]), Place.set

    def failing(place, forward):
        if next(calls):
            raise KeyboardInterrupt
        put(place, forward)

    before = attributes(model)
    with mock.patch.object(Place, "set", failing), pytest.raises(KeyboardInterrupt):
        ca.patch(model)
    assert attributes(model) == before


def test_a_replaced_forward_is_left():
    model = small()
    model[2].forward = torch.tanh
    assert ca.patch(model).skipped == {"2": "its forward has been replaced"}
    assert model[2].forward is torch.tanh


def test_a_module_that_cannot_be_looked_into_is_reported():
    lazy = nn.Sequential(nn.LazyConv1d(3, 1), nn.ReLU(), nn.LazyConv1d(3, 1))
    report = ca.patch(nn.ModuleDict({"lazy": lazy, "scripted": torch.jit.script(small()), "plain": small()}))
    assert set(report.fused) == {"plain.0", "plain.1", "plain.2"}
    assert all(report.skipped[name].startswith("reading it raised") for name in ("lazy", "scripted"))


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_a_nested_tensor_takes_the_modules_own_forward(layout):
    patched, plain, _ = twins(small()[0])
    x = torch.nested.nested_tensor([torch.randn(2, 8), torch.randn(3, 8)], layout=layout)
    assert all(map(torch.equal, patched(x).unbind(), plain(x).unbind()))
    assert_same(patched, plain, torch.randn(2, 3, 8))


def test_transforms_and_tracers():
    patched, plain, _ = twins(small())
    x = torch.randn(2, 8)
    torch.testing.assert_close(*(torch.func.hessian(lambda x, m=m: m(x).sum())(x) for m in (patched, plain)))
    for traced in (torch.jit.trace(patched, x), torch.fx.symbolic_trace(patched)):
        torch.testing.assert_close(traced(2 * x), plain(2 * x))


def in_a_closure(inner):
    return functools.wraps(inner)(lambda x: 2 * inner(x))


class InAnObject:
    def __init__(self, inner):
        self.first = self.second = inner

    def __call__(self, x):
        return self.first(x) + self.second(-x).square()


@pytest.mark.parametrize("wrap", [in_a_closure, InAnObject])
@pytest.mark.parametrize("is_wrapped_first", [True, False])
def test_a_wrapper_around_the_forward_stays(wrap, is_wrapped_first):
    patched, x = small()[0], torch.randn(5, 8)
    plain = copy.deepcopy(patched)
    if not is_wrapped_first:
        ca.patch(patched)
    patched.forward, plain.forward = wrap(patched.forward), wrap(plain.forward)
    assert ca.patch(patched).fused == {"": "gelu"}
    assert_same(patched, plain, x)
    ca.unpatch(patched)
    assert_same(patched, plain, x, is_fused=False, tolerance=0)


COPIES = [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]


@pytest.mark.parametrize("duplicate", COPIES)
def test_a_copy_is_patched_and_has_its_own_weights(duplicate):
    patched, plain, report = twins(hybrid())
    twin = duplicate(patched)
    for weight in patched.parameters():
        weight.detach().zero_()
    ca.unpatch(patched)
    with fused_calls(twin) as calls:
        got = results(twin)
    assert not differences(got, results(plain), TOLERANCE)
    assert set(calls) == set(report.fused) and all(map(all, calls.values()))
    ca.unpatch(twin)
    assert not runs_ops(lambda: logits(twin)) and b"cupy_act" not in pickle.dumps(twin)


def test_a_replica_for_data_parallel_runs_on_its_own_weights():
    norm, x = small()[2], torch.randn(5, 8)
    ca.patch(norm)
    replica = norm._replicate_for_data_parallel()
    replica.weight = torch.full((8,), 3.0)
    torch.testing.assert_close(replica(x), 3 * F.rms_norm(x, (8,), eps=0.5))


def test_weights_that_come_after_patching():
    plain = hybrid()
    model = copy.deepcopy(plain).to("meta", torch.bfloat16)
    report = ca.patch(model)
    model.to_empty(device="cpu").float().load_state_dict(plain.state_dict())
    for empty, buffer in zip(model.buffers(), plain.buffers(), strict=True):
        empty.copy_(buffer)
    with fused_calls(model) as calls:
        assert not differences(logits(model), logits(plain), TOLERANCE)
    assert set(calls) == set(report.fused) and all(map(all, calls.values()))


@pytest.mark.parametrize("is_offloaded_first", [True, False])
def test_offloaded_weights(is_offloaded_first, device):
    plain = shared_model("qwen3_moe", layers=2)
    model, expected = copy.deepcopy(plain), logits(plain)
    steps = [ca.patch, lambda model: cpu_offload(model, torch.device(device))]
    for step in steps[::-1] if is_offloaded_first else steps:
        step(model)
    assert model.model.norm.weight.is_meta
    with fused_calls(model) as calls:
        assert not differences({"logits": logits(model)["logits"].cpu()}, expected, TOLERANCE)
    assert set(calls) == set(ca.patch(plain).fused) and all(map(all, calls.values()))
    ca.unpatch(model)
    assert not runs_ops(lambda: logits(model))


def test_save_pretrained_writes_the_stock_files(tmp_path):
    patched, plain, _ = twins(hybrid())
    for name, model in (("patched", patched), ("plain", plain)):
        model.save_pretrained(tmp_path / name)
    ours, theirs = ({f.name: f.read_bytes() for f in (tmp_path / name).iterdir()} for name in ("patched", "plain"))
    assert ours == theirs
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "patched", use_kernels=False)
    assert not differences(logits(loaded), logits(patched), TOLERANCE)


@pytest.mark.parametrize("duplicate", [lambda model: model, *COPIES])
def test_a_loaded_model_stays_patched_through_train_and_eval(duplicate, tmp_path):
    """Newer releases then look for the Hub's kernels, of which Llama has none for the CPU, and reset each `forward`."""
    plain = shared_model("llama", layers=2)
    plain.save_pretrained(tmp_path)
    report = ca.patch(model := AutoModelForCausalLM.from_pretrained(tmp_path))
    model = duplicate(model)
    with fused_calls(model) as calls:
        assert not differences(results(model, generates=False), results(plain, generates=False), TOLERANCE)
    assert calls == {name: [True, True] for name in report.fused} and len(calls) == 7
    ca.unpatch(model)
    assert "train" not in vars(model) and not runs_ops(lambda: logits(model.train()))


def test_the_report_names_a_hook_on_the_activation():
    model = small()[0]
    model[1].register_forward_hook(lambda *_: None)
    assert "hook" in ca.patch(model).skipped[""]


def test_patching_again_restores_a_forward_that_was_reset():
    model = small()[0]
    ca.patch(model)
    del model.forward
    ca.patch(model)
    assert runs_ops(lambda: model(torch.randn(5, 8)))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_none_of_our_ops(strict):
    for module, inputs in ((small(), (torch.randn(5, 8),)), (experts("batched_mm"), routed())):
        patched, plain, _ = twins(module)
        program = torch.export.export(patched, inputs, strict=strict)
        assert "cupy_act" not in str(program.graph)
        torch.testing.assert_close(program.module()(*inputs), plain(*inputs))


@pytest.mark.parametrize("build", [small, Mixer, experts])
def test_a_graph_break_inside_a_patched_module(build):
    """Dynamo then runs our `forward` itself, and compiles each function that it calls."""
    patched, plain, _ = twins(build())
    inputs = routed() if build is experts else [torch.randn(2, 6, 8)]
    torch.compiler.reset()
    for module in patched.modules():
        if "forward" in vars(module):
            module.forward = torch.compiler.disable(module.forward, recursive=False)
    torch.testing.assert_close(torch.compile(patched, backend="eager")(*inputs), plain(*inputs))
    torch.compiler.reset()


def test_reading_is_hidden_from_the_callers_modes():
    """The probe of a convolution runs in its first call."""
    conv._convolution.cache_clear()
    with FakeTensorMode():
        assert ca.patch(model := Mixer()).fused == {"": "causal_conv1d"}
    ca.patch(model := Mixer())
    with FlopCounterMode(display=False) as counter:
        assert runs_ops(lambda: model(torch.randn(2, 6, 7)))
    assert counter.get_total_flops() == 0


@pytest.mark.thorough
def test_transformers_is_optional():
    code = """
        import sys
        sys.modules["transformers"] = None
        import torch, cupy_act
        from torch import nn
        print(cupy_act.patch(nn.Sequential(nn.Linear(2, 2), nn.SiLU(), nn.Linear(2, 2))).fused)
    """
    assert processes.finish(processes.start(code)) == "{'': 'silu'}"
