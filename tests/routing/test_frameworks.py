"""Routing inside PyTorch's and JAX's transforms."""

import pickle

import jax
import numpy as np
import pytest
import torch

import cupy_act as ca
from tests.routing.cases import KINDS, Case, assert_routes, random_ids
from tests.support.backends import Jax, Torch
from tests.support.cases import F32, normal

pytestmark = pytest.mark.bridge
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def round_trip(x, ids, probs):
    routing = ca.route(ids, 5, align=4)
    return ca.combine(ca.permute(x, routing) ** 2, routing, probs)


def plain_round_trip(x, ids, probs):
    return x**2 * (probs * ((ids >= 0) & (ids < 5))).sum(1)[:, None]


def arguments(tokens, seed=0):
    return (
        normal((tokens, 8), seed=seed),
        random_ids(tokens, 3, 5, seed=seed, dtype=np.int32),
        normal((tokens, 3), seed=9),
    )


class RoundTrip(torch.nn.Module):
    def forward(self, x, ids, probs):
        return round_trip(x, ids, probs)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
def test_autograd_keeps_x_only_for_the_gradient_of_probs(device, kind):
    backend, case, saved = Torch(device), Case.of(kind), []
    given = backend.put_all(case.inputs)
    leaves = {name: tensor.requires_grad_() for name, tensor in given.items() if tensor.is_floating_point()}
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        y = case.op(**given)
    assert any(tensor.shape == given["x"].shape for tensor in saved) == ("probs" in kind)
    gradients = torch.autograd.grad(y, list(leaves.values()), backend.put(case.arrays["dy"]))
    case.assert_right(dict(zip(leaves, map(backend.get, gradients), strict=True)))


@pytest.mark.parametrize("device", DEVICES)
def test_compiled_and_exported_for_any_number_of_tokens(device):
    def results(function, tokens):
        x, ids, probs = (torch.tensor(array, device=device) for array in arguments(tokens))
        y = function(x.requires_grad_(), ids, probs.requires_grad_())
        return y, *torch.autograd.grad(y, (x, probs), y.detach().cos())

    torch.compiler.reset()
    compiled = torch.compile(round_trip, fullgraph=True, dynamic=True, backend="aot_eager")
    examples, by_token = [torch.tensor(a, device=device) for a in arguments(6)], {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(RoundTrip(), tuple(examples), dynamic_shapes=[by_token] * 3).module()
    for tokens, stance in ((6, "default"), (13, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            for function in (round_trip, compiled, program):
                torch.testing.assert_close(results(function, tokens), results(plain_round_trip, tokens))


@pytest.mark.parametrize("device", DEVICES)
def test_vmap_gives_a_routing_for_each_example(device):
    batch = [torch.tensor(np.stack(pair), device=device) for pair in zip(arguments(4), arguments(4, 1), strict=True)]
    torch.testing.assert_close(torch.vmap(round_trip)(*batch), torch.vmap(plain_round_trip)(*batch))
    routings = torch.vmap(lambda ids: ca.route(ids, 5))(batch[1])
    assert_routes(Torch(device), ca.Routing(*(t[1] for t in vars(routings).values())), arguments(4, 1)[1], 5)


@pytest.mark.gpu
def test_one_graph_serves_any_routing():
    given = [torch.tensor(array, device="cuda") for array in arguments(3000)]
    round_trip(*given)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = round_trip(*given)
    for seed in (1, 2):
        given[1].copy_(torch.tensor(arguments(3000, seed)[1]))
        graph.replay()
        torch.testing.assert_close(y, plain_round_trip(*given))


@pytest.mark.parametrize("kind", KINDS)
def test_jax_gradients(kind):
    backend, case = Jax(), Case.of(kind, dtype=F32)
    given = backend.put_all(case.inputs)
    floats = {name: given[name] for name in ("x", "probs") if name in given}
    pull = jax.jit(lambda floats, dy: jax.vjp(lambda floats: case.op(**given | floats), floats)[1](dy)[0])
    case.assert_right({name: backend.get(a) for name, a in pull(floats, backend.put(case.arrays["dy"])).items()})


def test_jax_transforms():
    def gradients(function):
        return jax.vmap(jax.grad(lambda *given: jax.numpy.sin(function(*given)).sum(), (0, 2)))

    batch = [np.stack(pair) for pair in zip(arguments(4), arguments(4, 1), strict=True)]
    for got, expected in zip(*(jax.jit(gradients(f))(*batch) for f in (round_trip, plain_round_trip)), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)
    assert_routes(Jax(), jax.jit(lambda ids: ca.route(ids, 5, 2))(batch[1][0]), batch[1][0], 5, 2)


def test_jax_exports_for_any_number_of_tokens():
    (tokens,) = jax.export.symbolic_shape("tokens")
    shapes = [jax.ShapeDtypeStruct((tokens, *array.shape[1:]), array.dtype) for array in arguments(1)]
    checks = [jax.export.DisabledSafetyCheck.custom_call("cupy_act")]
    exported = jax.export.export(jax.jit(round_trip), disabled_checks=checks)(*shapes)
    for given in (arguments(2), arguments(3000)):
        np.testing.assert_allclose(exported.call(*given), plain_round_trip(*given), rtol=1e-4, atol=1e-5)


def test_pickles():
    routing = pickle.loads(pickle.dumps(ca.route([[1], [0]], 2)))
    assert routing.rows.tolist() == [[1], [0]]
    assert pickle.loads(pickle.dumps((ca.route, ca.permute, ca.combine))) == (ca.route, ca.permute, ca.combine)
