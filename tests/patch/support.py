"""Runs a patched module beside its unpatched twin, and sees whether the ops ran."""

import contextlib
import copy
from unittest import mock

import torch

import cupy_act as ca
from cupy_act._frameworks.torch.adapter import ADAPTER
from tests.patch.tiny import tokens


@contextlib.contextmanager
def counted_ops():
    """Gives a function that tells how many arrays the ops have been given so far."""
    count, describe = [0], ADAPTER.describe

    def counting(array):
        count[0] += 1
        return describe(array)

    with mock.patch.object(ADAPTER, "describe", counting):
        yield lambda: count[0]


@contextlib.contextmanager
def fused_calls(model):
    """For each patched module's name, whether an op ran in each of its calls, apart from its patched children's."""
    calls, inside = {}, []
    with counted_ops() as count, contextlib.ExitStack() as hooks:

        def leave(name):
            start, of_children = inside.pop()
            calls.setdefault(name, []).append(count() - start > of_children)
            if inside:
                inside[-1][1] += count() - start

        for name, module in model.named_modules():
            if "_cupy_act_forward" in vars(module):
                hooks.enter_context(module.register_forward_pre_hook(lambda *_: inside.append([count(), 0])))
                hooks.enter_context(module.register_forward_hook(lambda *_, name=name: leave(name)))
        yield calls


def results(model, generates=True):
    """A language model's logits, a training step's gradients, and its logits while it generates with a cache."""
    ids, found = tokens(model.device), {}
    with torch.no_grad():
        found["logits"] = model.eval()(ids, use_cache=False).logits
    torch.manual_seed(0)  # for dropout
    model.zero_grad()
    with mock.patch("torch.seed", lambda: 0):  # Reformer draws a new seed for each dropout
        found["training"] = logits = model.train()(ids, use_cache=False).logits
    torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), ids[:, 1:].flatten()).backward()
    found |= {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    model.eval()
    if generates:
        # Some models cannot generate as they are. If only the patched one fails, its results lack this one.
        with contextlib.suppress(Exception):
            options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "use_cache": True}
            options["disable_compile"] = True
            steps = model.generate(
                ids, attention_mask=torch.ones_like(ids), min_new_tokens=3, max_new_tokens=3, **options
            )
            found["generated"] = torch.stack(steps.logits)
    return {name: tensor.detach() for name, tensor in found.items()}


def loss_of(model, ids):
    return model(ids, labels=ids, use_cache=False).loss


def trained(model, loss_of=loss_of):
    model.train().zero_grad()
    torch.manual_seed(0)  # for dropout
    loss = loss_of(model, tokens(model.device))
    loss.backward()
    return {"loss": loss.detach()} | {
        name: each.grad for name, each in model.named_parameters() if each.grad is not None
    }


def differences(got, expected, tolerance):
    """Those beyond `tolerance` of the tensor's largest value.

    A gradient that is 0 in exact arithmetic, as that of a key's bias, holds only rounding errors. So none counts as
    smaller than a thousandth of the largest gradient.
    """
    found = dict.fromkeys(got.keys() ^ expected.keys(), "missing")
    sizes = {name: float(tensor.abs().max()) if tensor.numel() else 0.0 for name, tensor in expected.items()}
    floor = 1e-3 * max((size for name, size in sizes.items() if "." in name), default=0)
    for name in got.keys() & expected.keys():
        ours, theirs = got[name], expected[name]
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            found[name] = (ours.shape, ours.dtype)
        elif ours.numel():
            error, size = float((ours.double() - theirs.double()).abs().max()), max(sizes[name], floor)
            found |= {} if error <= tolerance * size else {name: error / (size or 1)}
    return found


def step(module, *inputs, **keywords):
    """A module's result, and the gradients of its inputs and parameters."""
    inputs = [each.detach().requires_grad_() if each.is_floating_point() else each for each in inputs]
    module.zero_grad()
    torch.manual_seed(1)
    y = module(*inputs, **keywords)
    y.backward(torch.linspace(-1, 2, y.numel(), device=y.device).view(y.shape).to(y.dtype))
    gradients = {f"input {index}": each.grad for index, each in enumerate(inputs)}
    gradients |= {name: weight.grad for name, weight in module.named_parameters()}
    return {"y": y.detach()} | {name: each.clone() for name, each in gradients.items() if each is not None}


def twins(module):
    """The module patched, a copy that is not, and the report."""
    plain = copy.deepcopy(module)
    return module, plain, ca.patch(module)


def assert_same(patched, plain, *inputs, is_fused=True, tolerance=1e-5, **keywords):
    with counted_ops() as count:
        got = step(patched, *inputs, **keywords)
        assert bool(count()) == is_fused
    expected = step(plain, *inputs, **keywords)
    assert not differences(got, expected, tolerance)
    assert got["y"].stride() == expected["y"].stride()
