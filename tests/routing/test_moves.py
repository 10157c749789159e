"""`permute` and `combine`, forward and backward."""

import numpy as np
import pytest

import cupy_act as ca
from cupy_act._core.arrays import Spec, View
from cupy_act._core.plan import Target
from cupy_act._families.routing import Permute
from tests.routing.cases import COMBINE, KINDS, PERMUTE, Case
from tests.support.backends import NumPy
from tests.support.cases import BF16, F16, F32, F64, blank, shifted, stepped

each_kind = pytest.mark.parametrize("kind", KINDS)


def test_known_values():
    routing = ca.route([[1, 0], [7, 1]], 2)
    rows = ca.permute([[1, 2], [3, 4]], routing)
    assert rows.tolist() == [[1, 2], [1, 2], [3, 4], [0, 0]]
    assert ca.combine(rows, routing, [[0.5, 2], [np.nan, -1]]).tolist() == [[2.5, 5], [-3, -4]]


@pytest.mark.kernel_path
@each_kind
@pytest.mark.parametrize(("top", "width"), [(3, 24), (11, 2312)])
def test_values(backend, kind, top, width):
    Case.of(kind, 5, top, width).check(backend)


@pytest.mark.kernel_path
@pytest.mark.parametrize(("dtype", "width"), [(F16, 301), (F32, 1), (F64, 70)], ids=str)
def test_dtypes_and_odd_widths(backend, dtype, width):
    Case.of("combine with probs", width=width, dtype=dtype).check(backend)


@each_kind
@pytest.mark.parametrize(
    "sizes",
    [{"tokens": 0}, {"tokens": 0, "align": 1}, {"top": 0}, {"width": 0}, {"dropped": 1}, {"align": 40}],
    ids=str,
)
def test_nothing_to_move_gives_zeros(backend, kind, sizes):
    Case.of(kind, **sizes).check(backend)


@pytest.mark.bridge
@each_kind
@pytest.mark.parametrize("tokens", [0, 7])
def test_frameworks(framework, kind, tokens):
    Case.of(kind, tokens).check(framework)


@each_kind
def test_several_blocks_on_the_cpu(kind):
    Case.of(kind, 3, 2, 140_000, F32, 2, 2).check(NumPy())
    Case.of(kind, 700, 2, 256, F32).check(NumPy())


@pytest.mark.kernel_path
@pytest.mark.parametrize("kind", ["permute each choice", "combine with probs"])
def test_strided_arrays_and_buffers(backend, kind):
    case = Case.of(kind)
    case.arrays = {n: shifted(a) if n == "dy" else stepped(a, [2] * a.ndim) for n, a in case.arrays.items()}
    likes = {"y": "dy", "x": "x"} | ({"probs": "probs"} if "probs" in kind else {})
    buffers = {name: shifted(blank(case.arrays[like].shape, case.arrays[like].dtype)) for name, like in likes.items()}
    out = backend.put_all(buffers)
    case.run(backend.put_all(case.arrays), out)
    case.assert_right({name: backend.get(array) for name, array in out.items()})
    backend.assert_unwritten(but=buffers.values())


@pytest.mark.parametrize("wrt", ["x", "probs"])
def test_one_gradient_and_the_output(backend, wrt):
    case = Case.of("combine with probs")
    grads = COMBINE.backward(**backend.put_all(case.arrays), wrt=[wrt], return_output=True)
    assert (grads.x is None, grads.probs is None) == (wrt != "x", wrt != "probs")
    case.assert_right({name: backend.get(getattr(grads, name)) for name in (wrt, "y")})


def test_choices_are_added_in_order_and_rounded_once(backend):
    routing = ca.route(backend.put(np.array([[2, 1, 0]])), 3)
    for dtype, rows, expected in ((F32, [1, -(2.0**30), 2.0**30], 1), (BF16, [1, 1, 256], 258)):
        y = ca.combine(backend.put(np.array(rows, dtype)[:, None]), routing)
        assert backend.get(y).item() == expected


@pytest.mark.kernel_path
@pytest.mark.parametrize("backend", ["emulated", pytest.param("cupy", marks=pytest.mark.gpu)], indirect=True)
@each_kind
def test_a_row_out_of_range_is_dropped_on_the_gpu(backend, kind):
    case = Case.of(kind)
    rows, choices = case.arrays["rows"], case.arrays["choices"]
    wrong = np.resize(np.array([len(choices), -2, 2**31 - 1, -(2**31)], np.int32), rows.shape)
    given = case.arrays | {"rows": np.where(rows < 0, wrong, rows), "choices": np.where(choices < 0, -9, 2**31 - 1)}
    given["choices"] = given["choices"].astype(np.int32)
    case.assert_right({name: backend.get(array) for name, array in case.run(backend.put_all(given)).items()})


@pytest.mark.parametrize(
    ("op", "change", "error", "message"),
    [
        (PERMUTE, {"x": lambda x: x[1:]}, ValueError, r"x must have shape \(7, 24\) or \(7, 3, 24\), got \(6, 24\)"),
        (PERMUTE, {"rows": lambda rows: rows[0]}, ValueError, r"routing\.rows must have rank 2"),
        (PERMUTE, {"rows": lambda rows: rows + 99}, ValueError, r"routing\.rows must be from -1 to 35"),
        (PERMUTE, {"choices": lambda choices: choices - 1}, ValueError, r"routing\.choices must be from -1 to 20"),
        (PERMUTE, {"choices": lambda choices: choices * 1.0}, TypeError, r"routing\.choices must have dtype int32"),
        (COMBINE, {"x": lambda x: x[1:]}, ValueError, r"rows must have shape \(36, width\)"),
        (COMBINE, {"x": lambda x: x.astype("c8")}, TypeError, "rows must have dtype"),
        (COMBINE, {"probs": lambda probs: probs.T}, ValueError, r"probs must have shape \(7, 3\)"),
    ],
)
def test_bad_arguments(op, change, error, message):
    given = Case.of("permute" if op == PERMUTE else "combine with probs", dtype=F32).inputs
    with pytest.raises(error, match=f"^{op.name}: {message}"):
        op(**given | {name: spoil(given[name]) for name, spoil in change.items()})


@pytest.mark.parametrize(("top", "index"), [(32, "i32"), (2**25, "i64")])
def test_row_numbers_of_threads_past_the_last_token_do_not_overflow(top, index):
    shapes = {"x": (1, 1), "y": (top, 1), "rows": (1, top), "choices": (top,)}
    views = {n: View.of(n, Spec(shape, "float32" if n in ("x", "y") else "int32")) for n, shape in shapes.items()}
    (launch,) = Permute(name="permute").plan(views, frozenset(), Target()).launches
    assert f"using Index = {index};" in launch.kernel.members


def test_the_routing_must_be_one():
    with pytest.raises(TypeError, match=r"permute: routing must be a cupy_act\.Routing, got tuple"):
        ca.permute(np.ones((1, 1)), (1, 2, 3))
