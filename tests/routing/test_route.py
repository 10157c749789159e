"""`route` against a loop over the experts."""

import numpy as np
import pytest

import cupy_act as ca
from tests.routing.cases import assert_routes, random_ids
from tests.support.backends import NumPy
from tests.support.cases import stepped


def check(backend, ids, experts, align=1):
    assert_routes(backend, ca.route(backend.put(ids), experts, align), ids, experts, align)
    backend.assert_unwritten()


def test_a_known_routing():
    routing = ca.route([[2, 0], [5, 2], [2, -1]], np.int64(3), align=2)
    assert routing.group_sizes.tolist() == [2, 0, 4]
    assert routing.rows.tolist() == [[2, 0], [-1, 3], [4, -1]]
    assert routing.choices.tolist() == [1, -1, 0, 3, 4, -1, -1, -1, -1, -1]


@pytest.mark.kernel_path
@pytest.mark.parametrize(
    ("tokens", "top", "experts", "align"),
    [
        (1, 8, 128, 1),
        (70, 3, 5, 4),
        (3, 32, 1024, 3),
        (1500, 3, 37, 128),
        (300, 1, 4096, 1),
        (0, 2, 3, 2),
        (4, 0, 1, 1),
    ],
)
def test_sizes(backend, tokens, top, experts, align):
    check(backend, random_ids(tokens, top, experts), experts, align)


@pytest.mark.parametrize("only", [0, 6, -1])
def test_every_choice_is_the_same(backend, only):
    check(backend, np.full((50, 4), only), 7, 8)


@pytest.mark.kernel_path
def test_strided_ids_and_buffers(backend):
    ids = stepped(random_ids(9, 4, 6, dtype=np.int32), [2, 3])
    buffers = [stepped(np.full(shape, 99, np.int32), [2] * len(shape)) for shape in ((6,), (9, 4), (42,))]
    out = ca.Routing(*map(backend.put, buffers))
    assert ca.route(backend.put(ids), 6, 2, out=out).rows is out.rows
    assert_routes(backend, out, ids, 6, 2)
    backend.assert_unwritten(but=buffers)


@pytest.mark.bridge
@pytest.mark.parametrize("tokens", [0, 33])
def test_frameworks(framework, tokens):
    check(framework, random_ids(tokens, 3, 5, dtype=np.int32), 5, 4)


@pytest.mark.parametrize("backend", [pytest.param("cupy", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize(("tokens", "top", "experts"), [(16384, 8, 128), (2**20, 32, 1024)])
def test_large(backend, tokens, top, experts):
    ids = np.random.default_rng(0).integers(0, experts, (tokens, top), np.int16)
    routing, order = ca.route(backend.put(ids.astype(np.int32)), experts), np.argsort(ids, None, kind="stable")
    assert np.array_equal(backend.get(routing.choices), order)
    assert np.array_equal(backend.get(routing.rows).reshape(-1)[order], np.arange(ids.size))
    assert np.array_equal(backend.get(routing.group_sizes), np.bincount(ids.reshape(-1)))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((np.zeros((2, 2)), 4), TypeError, "expert_ids must have dtype int32 or int64, got float64"),
        (([1, 2], 4), ValueError, r"expert_ids must have shape \(tokens, choices\), got \(2,\)"),
        (([[1]], 0), ValueError, "num_experts must be at least 1"),
        (([[1]], 4.0), TypeError, "num_experts must be an integer"),
        (([[1]], 4097), ValueError, "num_experts must be at most 4096"),
        (([[1]], 4, 0), ValueError, "align must be at least 1"),
        (([[1]], 4, 2**40), ValueError, r"a routing has at most 2\*\*30 rows"),
        ((np.broadcast_to(0, (2**29, 4)), 4), ValueError, r"a routing has at most 2\*\*30 rows"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=f"^route: {message}"):
        ca.route(*arguments)


def test_bad_buffers():
    ids, backend = random_ids(2, 2, 3), NumPy()
    with pytest.raises(TypeError, match=r"route: out must be a cupy_act\.Routing"):
        ca.route(ids, 3, out=(None, None, None))
    with pytest.raises(ValueError, match=r"route: out\.choices must have shape \(4,\)"):
        ca.route(ids, 3, out=ca.Routing(None, None, np.zeros(5, np.int32)))
    assert_routes(backend, ca.route(ids, 3, out=ca.Routing(None, None, np.zeros(4, np.int32))), ids, 3)
