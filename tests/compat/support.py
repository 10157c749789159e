"""Runs a drop-in function under autograd, and compares its results with a peer's or with the reference."""

import torch

from tests.support.compare import assert_matches


def eager(function):
    return function


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def check_autograd(function, arrays, expected, device):
    """`function` takes `arrays`, apart from dy, by name. Its value and every gradient match the reference's."""
    given = {name: torch.tensor(array, device=device, requires_grad=name in expected) for name, array in arrays.items()}
    dy = given.pop("dy")
    y = function(**given)
    y.backward(dy)
    for name, value in expected.items():
        assert_matches((y.detach() if name == "y" else given[name].grad).cpu().numpy(), value, name)


def assert_same_results(ours, theirs, share):
    """Each float32 tensor is within `share` of the largest value of the peer, which rounds after every step."""
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        largest = float(expected.detach().abs().max())
        assert largest > 0, name
        torch.testing.assert_close(
            ours[name], expected, rtol=0, atol=share * largest, msg=lambda text, name=name: f"{name}: {text}"
        )


def logits_and_gradients(model, tokens):
    output = model(tokens, labels=tokens)
    output.loss.backward()
    return {"logits": output.logits.detach()} | {name: weight.grad for name, weight in model.named_parameters()}
