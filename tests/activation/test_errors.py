"""Bad input is refused before any write, by an error that names the op and the argument."""

import numpy as np
import pytest

import cupy_act as ca
from tests.support.cases import BF16, F16, F32, F64, SWIGLU, blank, describe, inputs
from tests.support.checks import backward, check_forward, forward

EITHER = (TypeError, ValueError)


def ones(*shape, dtype=F32):
    return np.ones(shape, dtype)


def assert_refused(backend, op, changes, error, argument, directions=("forward", "backward")):
    """`changes` replaces arguments of a good call, whose y is (4, 8)."""
    arguments = {"dy": ones(4, 8), "x": ones(4, 16 if op.is_gated and "up" not in changes else 8)} | changes
    pattern = rf"^{op.name}\b.*\b{argument}\b"
    if "forward" in directions:
        with pytest.raises(error, match=pattern):
            forward(backend, op, {"out": blank((4, 8), F32)} | arguments)
    if "backward" in directions:
        with pytest.raises(error, match=pattern):
            backward(backend, op, {"out": ca.Grads(x=backend.put(blank(arguments["x"].shape, F32)))} | arguments)
    backend.assert_unwritten()
    check_forward(backend, SWIGLU, inputs(SWIGLU, (7, 40)))


BAD_ARRAYS = {
    "odd_width": ({"x": ones(4, 17)}, ValueError, "x"),
    "rank_0": ({"x": ones()}, ValueError, "x"),
    "complex_x": ({"x": ones(4, 16, dtype=np.complex64)}, TypeError, "x"),
    "up_shape": ({"up": ones(4, 7)}, ValueError, "up"),
    "up_broadcast": ({"up": ones(1, 8)}, ValueError, "up"),
    "up_dtype": ({"up": ones(4, 8, dtype=F16)}, EITHER, "up"),
    "bias_one_short": ({"bias": ones(15)}, ValueError, "bias"),
    "bias_of_one_half": ({"bias": ones(8)}, ValueError, "bias"),
    "bias_rank_0": ({"bias": ones()}, ValueError, "bias"),
    "bias_complex": ({"bias": ones(16, dtype=np.complex64)}, TypeError, "bias"),
    "up_bias_without_up": ({"up_bias": ones(8)}, EITHER, "up_bias"),
    "up_bias_shape": ({"up": ones(4, 8), "up_bias": ones(16)}, ValueError, "up_bias"),
    "scale_one_short": ({"row_scale": ones(3)}, ValueError, "row_scale"),
    "scale_no_columns": ({"row_scale": ones(4, 0)}, ValueError, "row_scale"),
    "scale_per_element": ({"row_scale": ones(4, 8)}, ValueError, "row_scale"),
    "scale_same_size": ({"row_scale": ones(2, 2)}, ValueError, "row_scale"),
    "scale_text": ({"row_scale": "2"}, TypeError, "row_scale"),
    "mask_one_short": ({"row_mask": ones(3, dtype=bool)}, ValueError, "row_mask"),
    "mask_float": ({"row_mask": ones(4)}, TypeError, "row_mask"),
}


@pytest.mark.parametrize("case", BAD_ARRAYS)
def test_bad_arrays(backend, case):
    assert_refused(backend, ca.swiglu, *BAD_ARRAYS[case])


BAD_OPTIONS = [
    ("swiglu", {"limit": 0}, ValueError),
    ("swiglu", {"limit": -1}, ValueError),
    ("swiglu", {"limit": float("nan")}, ValueError),
    ("swiglu", {"limit": "7"}, TypeError),
    ("swiglu", {"limit": np.array(7.0)}, TypeError),
    ("swiglu", {"limit": [7.0]}, TypeError),
    ("swiglu", {"alpha": "2"}, TypeError),
    ("swiglu", {"offset": 1j}, TypeError),
    ("swiglu", {"clamp_at": "sometimes"}, ValueError),
    ("swiglu", {"interleave": 0}, ValueError),
    ("swiglu", {"interleave": -1}, ValueError),
    ("swiglu", {"interleave": 1.5}, EITHER),
    ("swiglu", {"gate_first": "no"}, EITHER),
    ("swiglu", {"out_dtype": "int32"}, EITHER),
    ("swiglu", {"out_dtype": "float33"}, EITHER),
    ("swiglu", {"padding": "skip"}, ValueError),
    ("swiglu", {"limt": 7}, TypeError),
    ("swiglu", {"gate_cap": 4}, EITHER),
    ("geglu", {"alpha": 2}, EITHER),
    ("situ_glu", {"gate_cap": 0}, ValueError),
    ("situ_glu", {"up_cap": 0}, ValueError),
    ("silu", {"limit": 7}, EITHER),
    ("silu", {"offset": 1}, EITHER),
    ("silu", {"interleave": 1}, EITHER),
    ("silu", {"gate_first": False}, EITHER),
    ("silu", {"clamp_at": "before_bias"}, EITHER),
]


@pytest.mark.parametrize(
    ("name", "options", "error"), BAD_OPTIONS, ids=[f"{name}-{describe(options)}" for name, options, _ in BAD_OPTIONS]
)
def test_bad_options(backend, name, options, error):
    (option,) = options
    op = getattr(ca, name)
    assert_refused(backend, op, options, error, option)
    with pytest.raises(error, match=rf"^{name}\b.*\b{option}\b"):
        op.with_options(**options)


@pytest.mark.parametrize(
    ("changes", "argument"),
    [
        ({"interleave": 3}, "interleave"),
        ({"interleave": 16}, "interleave"),
        ({"up": ones(4, 8), "interleave": 1}, "interleave"),
        ({"up": ones(4, 8), "gate_first": False}, "gate_first"),
    ],
)
def test_options_that_do_not_fit_the_arrays(backend, changes, argument):
    assert_refused(backend, ca.swiglu, changes, EITHER, argument)


@pytest.mark.parametrize("argument", ["up", "up_bias"])
def test_a_unary_op_has_no_up(backend, argument):
    assert_refused(backend, ca.silu, {argument: ones(4, 8) if argument == "up" else ones(8)}, EITHER, argument)


def test_keep_needs_out(backend):
    changes = {"padding": "keep", "row_mask": ones(4, dtype=bool), "out": None}
    assert_refused(backend, ca.swiglu, changes, EITHER, "out")


@pytest.mark.parametrize(
    "out",
    [blank((4, 7), F32), blank((1, 4, 8), F32), blank((4, 8), BF16), [0.0]],
    ids=["short", "rank", "dtype", "list"],
)
def test_bad_out(backend, out):
    assert_refused(backend, ca.swiglu, {"out": out}, EITHER, "out", ["forward"])


@pytest.mark.parametrize(
    ("changes", "error", "argument"),
    [
        ({"dy": ones(4, 16)}, ValueError, "dy"),
        ({"dy": ones(1, 8)}, ValueError, "dy"),
        ({"dy": ones(4, 8, dtype=np.complex64)}, TypeError, "dy"),
        ({"dy": None}, TypeError, "dy"),
        ({"wrt": ("x", "bias")}, ValueError, "bias"),
        ({"wrt": ("x", "up")}, ValueError, "up"),
        ({"wrt": ("x", "weights")}, ValueError, "wrt"),
        ({"wrt": ("x", "row_mask"), "row_mask": ones(4, dtype=bool)}, ValueError, "wrt"),
        ({"wrt": ("x", "row_scale"), "row_scale": 2.0}, ValueError, "row_scale"),
        ({"out": blank((4, 16), F32)}, TypeError, "out"),
    ],
)
def test_bad_backward(backend, changes, error, argument):
    assert_refused(backend, ca.swiglu, changes, error, argument, ["backward"])


@pytest.mark.parametrize(
    ("field", "array"), [("bias", blank(15, F32)), ("bias", blank(16, F64)), ("row_scale", blank(4, F32))]
)
def test_one_bad_field_of_out_stops_all_writes(backend, field, array):
    out = ca.Grads(**backend.put_all({"x": blank((4, 16), F32), field: array}))
    assert_refused(backend, ca.swiglu, {"bias": ones(16), "out": out}, EITHER, field, ["backward"])


def test_the_message_says_what_was_expected_and_what_came(backend):
    with pytest.raises(ValueError, match=r"^swiglu: bias must have shape \(4096,\).*got \(2048,\)$"):
        forward(backend, ca.swiglu, {"x": ones(1, 4096), "bias": ones(2048)})


def test_a_good_call_does_not_let_a_similar_bad_one_through(backend):
    # A rank-0 array equals its value, so a cache of checked calls can confuse the two.
    check_forward(backend, SWIGLU, inputs(SWIGLU, (4, 8)), interleave=1)
    with pytest.raises(TypeError, match="interleave"):
        forward(backend, ca.swiglu, {"x": ones(4, 16)}, interleave=np.array(1))


@pytest.mark.parametrize("x", [None, "text", {"a": 1}, np.array(["a", "b"]), np.array([None, 1])], ids=repr)
def test_not_an_array(x):
    with pytest.raises(TypeError, match=r"^silu\b.*\bx\b"):
        ca.silu(x)


@pytest.mark.parametrize("backend", ["numpy", "emulated"], indirect=True)
def test_read_only_out(backend):
    out = backend.put(blank((4, 8), F32))
    forward(backend, ca.silu, {"x": blank((4, 8), F32)}, out=out)
    out.flags.writeable = False
    with pytest.raises(ValueError, match=r"^silu\b.*\bout\b"):
        forward(backend, ca.silu, {"x": ones(4, 8)}, out=out)
    assert np.isnan(backend.get(out)).all()
