"""Inputs that have broken other libraries, with results worked out by hand, and the peers' own outputs."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import cupy_act as ca
from tests.support.cases import BF16, CLAMP_POSITIONS, DGATE, DUP, F16, F32, F64, Y, describe, ones_and_twos
from tests.support.checks import backward, download, forward
from tests.support.compare import assert_about, assert_within

with np.load(Path(__file__).parents[1] / "data" / "peer_outputs.npz") as archive:
    PEER_ARRAYS = dict(archive)
PEER_CASES = json.loads(str(PEER_ARRAYS["index"]))


def run(backend, op, arrays, **options):
    return backend.get(forward(backend, op, arrays, **options))


def test_all_peer_cases_are_present():
    assert len(PEER_CASES) == 34


@pytest.mark.parametrize("case", PEER_CASES, ids=lambda case: f"{case['id']}-{case['source'].split()[-1]}")
def test_peer_outputs(backend, case):
    stored = {key.split("/")[1]: array for key, array in PEER_ARRAYS.items() if key.startswith(f"{case['id']}/")}
    arrays = {name: stored[name].astype(case["dtype"]) for name in ("x", "dy")}
    arrays |= {name: stored[name] for name in ("bias", "row_scale", "row_mask") if name in stored}
    op = getattr(ca, case["op"]).with_options(**case["options"])
    results = download(backend, backward(backend, op, arrays)) | {"y": run(backend, op, arrays)}
    epsilon = float(ml_dtypes.finfo(case["dtype"]).eps)
    compared = [("y", "y", epsilon), ("dx", "x", epsilon), ("dbias", "bias", 0), ("dscale", "row_scale", 0)]
    for theirs, ours, relative in compared:
        if theirs in stored:
            peer = stored[theirs].astype(F64)
            assert_within(results[ours], peer, relative * np.abs(peer) + 2e-6 * np.abs(peer).max(), theirs)


def test_ones_and_twos(backend):
    arrays = {"dy": np.ones((2, 3, 4), F32), "x": ones_and_twos((2, 3), 4), "bias": np.zeros(8, F32)}
    results = download(backend, backward(backend, ca.swiglu, arrays, return_output=True))
    assert_about(results["y"], Y)
    assert_about(results["x"], np.repeat([DGATE, DUP], 4))
    assert results["bias"].shape == (8,)
    assert_about(results["bias"], np.repeat([11.13205, 4.38635], 4))


@pytest.mark.parametrize("extras", [False, True], ids=["plain", "bias_and_mask"])
@pytest.mark.parametrize(
    ("dtype", "layout"),
    [(F32, {}), (F16, {"interleave": 1}), (BF16, {"interleave": 32}), (F64, {"gate_first": False}), (BF16, None)],
    ids=describe,
)
def test_limit_on_every_path(backend, dtype, layout, extras):
    arrays = {name: np.full((2, 64), 20, dtype) for name in (["x", "up"] if layout is None else ["x"])}
    if extras:
        arrays |= {"bias": np.zeros(64, dtype), "row_mask": np.ones(2, bool)}
    assert_about(run(backend, ca.swiglu, arrays, limit=10, **(layout or {})), 99.9955, digits=4)


def test_options_do_not_go_stale(backend):
    arrays = {"x": np.full((2, 64), 20, F32)}
    for limit, expected in [(3, 8.5732), (5, 24.8327), (7, 48.9554), (3, 8.5732)]:
        assert_about(run(backend, ca.swiglu, arrays, limit=limit), expected, digits=4)
        assert_about(run(backend, ca.swiglu.with_options(limit=limit), arrays), expected, digits=4)


def test_interleave_is_not_read_as_halves(backend):
    arrays = {"x": np.array([[1, 2, 3, 4]], F32)}
    assert_about(run(backend, ca.swiglu, arrays, interleave=1), [1.46212, 11.43089])
    assert_about(run(backend, ca.swiglu, arrays), [2.19318, 7.04638])


@pytest.mark.parametrize("clamp_at", CLAMP_POSITIONS)
def test_gradient_passes_at_the_bound(backend, clamp_at):
    arrays = {"dy": np.ones((2, 40), F32), "x": np.full((2, 80), 7, F32)}
    arrays["x"][1, 40:] = -7
    dx = backend.get(backward(backend, ca.swiglu, arrays, limit=7, clamp_at=clamp_at).x)
    assert_about(dx, np.repeat([[7.03822, 6.99362], [-7.03822, 6.99362]], 40, axis=1))


def test_gradient_at_and_just_beyond_a_bound_on_the_activation(backend):
    x = np.repeat(np.array([[7], [np.nextafter(np.float32(7), np.float32(8))]], F32), 80, axis=1)
    arrays = {"dy": np.ones((2, 40), F32), "x": x}
    dx = backend.get(backward(backend, ca.identity.gated(), arrays, limit=7, clamp_at="after_activation").x)
    assert_about(dx, [[7], [0]])


def test_no_overflow_at_the_range_of_float16(backend):
    arrays = {"x": np.full((2, 16), 300, F16), "row_scale": np.full(2, 0.25, F16)}
    assert (run(backend, ca.swiglu, arrays) == 22496).all()
    grads = backward(backend, ca.swiglu, arrays | {"dy": np.full((2, 8), 2.0**-6, F16)})
    assert_about(backend.get(grads.row_scale), 11250)


def test_tanh_gelu_at_256(backend):
    arrays = {"dy": np.ones(2, F16), "x": np.array([256, -256], F16)}
    assert run(backend, ca.gelu_tanh, arrays).tolist() == [256, 0]
    assert backend.get(backward(backend, ca.gelu_tanh, arrays).x).tolist() == [1, 0]


def test_gates_of_100(backend):
    arrays = {"dy": np.ones((1, 2), F32), "x": np.array([[100, -100, 2, 2]], F32)}
    assert_about(run(backend, ca.swiglu, arrays), [200, 0])
    assert_about(backend.get(backward(backend, ca.swiglu, arrays).x), [2, 0, 100, 0])


def test_one_rounding(backend):
    assert (run(backend, ca.swiglu, {"x": np.repeat([[1.5, 3]], 8, axis=1).astype(BF16)}) == 3.671875).all()
