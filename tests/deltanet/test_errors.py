"""Bad calls name the op and the argument, and write nothing."""

import numpy as np
import pytest

import cupy_act as ca
from tests.deltanet.cases import conv, decay, l2, on_backends, on_each_op, packed, rms, ungated
from tests.support.cases import BF16, F32, blank


def zeros(*shape, dtype=BF16):
    return np.zeros(shape, dtype)


BAD = [
    (conv, ValueError, "x", zeros(21, 64)),
    (conv, ValueError, "weight", zeros(64, 0)),
    (conv, ValueError, "weight", zeros(64, 9)),
    (conv, ValueError, "weight", zeros(63, 4)),
    (conv, ValueError, "weight", zeros(64, 2, 4)),
    (conv, ValueError, "weight", zeros(4)),
    (conv, ValueError, "weight", zeros()),
    (conv, ValueError, "bias", zeros(63)),
    (conv, ValueError, "history", zeros(2, 2, 64)),
    (conv, ValueError, "history", zeros(1, 3, 64)),
    (conv, ValueError, "history", zeros(2, 3, 63)),
    (conv, ValueError, "history", zeros(64)),
    (conv, ValueError, "cu_seqlens", np.array([0, 2, 4])),  # B is 2
    (packed, ValueError, "history", zeros(1, 3, 64)),
    (packed, ValueError, "cu_seqlens", zeros(0, dtype=np.int32)),
    (packed, ValueError, "cu_seqlens", zeros(1, 6, dtype=np.int32)),
    (packed, TypeError, "cu_seqlens", zeros(6, dtype=F32)),
    (conv, TypeError, "weight", zeros(64, 4, dtype=np.complex64)),
    (conv, ValueError, "activation", ca.swiglu),
    (conv, ValueError, "activation", ca.silu.with_options(out_dtype="float32")),
    (conv, TypeError, "activation", np.tanh),
    (l2, ValueError, "x", zeros()),
    (l2, ValueError, "eps", -1.0),
    (l2, ValueError, "eps", float("nan")),
    (l2, TypeError, "eps", np.ones(2)),
    (rms, ValueError, "gate", zeros(2, 21, 1)),
    (rms, ValueError, "weight", zeros(63)),
    (rms, ValueError, "weight", zeros(20, 64)),
    (rms, ValueError, "weight", zeros(1, 64)),
    (rms, TypeError, "gate_before_norm", "yes"),
    (ungated, ValueError, "weight", zeros(2, 21, 64)),
    (ungated, ValueError, "eps", -1.0),
    (rms, ValueError, "weight_offset", float("inf")),
    (rms, ValueError, "activation", ca.swiglu),
    (decay, ValueError, "x", zeros()),
    (decay, ValueError, "a_log", zeros(5)),
    (decay, ValueError, "a_log", zeros(0)),
    (decay, ValueError, "a_log", zeros(128)),
    (decay, ValueError, "a_log", zeros(4, 1)),
    (decay, ValueError, "dt_bias", zeros(4)),
]


@pytest.mark.parametrize(("make", "error", "name", "value"), BAD, ids=[f"{c[0].__name__}-{c[2]}" for c in BAD])
def test_bad_arguments(backend, make, error, name, value):
    case = make()
    given = backend.put_all(case.arrays) | {name: value if name == "eps" else backend.put(value)}
    dy, message = given.pop("dy"), rf"^{case.op.name}: .*\b{name}\b"
    with pytest.raises(error, match=message):
        case.op(**given, out=backend.put(case.blank("y")))
    with pytest.raises(error, match=message):
        case.op.backward(dy, **given, out=ca.Grads(x=backend.put(case.blank("x"))))
    backend.assert_unwritten()


@pytest.mark.parametrize("make", [conv, rms])
def test_an_unknown_activation_lists_the_unary_ones(make):
    case = make()
    with pytest.raises(ValueError, match=rf"^{case.op.name}: activation must be .*\bsilu\b.*; got 'foo'") as error:
        case.op(**case.inputs, activation="foo")
    assert "glu" not in str(error.value)
    assert np.array_equal(case.op(**case.inputs, activation="swish"), case.op(**case.inputs))


@pytest.mark.parametrize(("make", "name"), [(conv, "x"), (conv, "weight"), (rms, "gate"), (decay, "a_log")])
def test_none_for_a_required_array(backend, make, name):
    case = make()
    with pytest.raises(TypeError, match=rf"^{case.op.name}: {name} "):
        case.op(**backend.put_all(case.inputs) | {name: None})


@on_each_op
def test_bad_dy_wrt_and_out(backend, make):
    case = make()
    op = case.op.name
    with pytest.raises(ValueError, match=rf"{op}: dy must have shape \(2, 21, 64\), got \(2, 20, 64\)"):
        case.having(dy=zeros(2, 20, 64)).backward(backend)
    with pytest.raises(ValueError, match=rf"{op}: wrt .*history"):
        case.backward(backend, wrt=("x", "history"))
    with pytest.raises(ValueError, match=rf"{op}: out.history"):
        case.backward(backend, out=ca.Grads(history=backend.put(zeros(2, 3, 64))))
    with pytest.raises(ValueError, match=rf"{op}: out must have shape"):
        case.forward(backend, out=backend.put(blank((2, 21, 63), case.dtype_of("y"))))
    with pytest.raises(TypeError, match=rf"{op}: out must have dtype"):
        case.forward(backend, out=backend.put(blank((2, 21, 64), np.float16)))
    backend.assert_unwritten()


@pytest.mark.parametrize(
    ("history", "target", "error"),
    [
        (3, blank((2, 4, 64), BF16), ValueError),
        (3, blank((2, 3, 64), F32), TypeError),
        (3, np.broadcast_to(blank((1, 3, 64), BF16), (2, 3, 64)), ValueError),
        (None, blank((2, 2, 64), BF16), ValueError),
        (None, blank((3, 64), BF16), ValueError),
    ],
    ids=["longer", "dtype", "overlaps_itself", "short", "rank"],
)
def test_bad_history_out(backend, history, target, error):
    case = conv(history=history)
    with pytest.raises(error, match="causal_conv1d: history_out must"):
        case.forward(backend, history_out=backend.put(target), out=backend.put(case.blank("y")))
    backend.assert_unwritten()


def test_out_and_history_out_must_not_overlap(backend):
    buffer = blank((2, 21, 64), BF16)
    with pytest.raises(ValueError, match="causal_conv1d: out and history_out must not overlap"):
        conv().forward(backend, out=backend.put(buffer), history_out=backend.put(buffer[:, :3]))
    backend.assert_unwritten()


@on_backends("emulated", "cupy")
@pytest.mark.parametrize(("make", "name"), [(conv, "bias"), (rms, "weight"), (decay, "a_log")])
def test_a_parameter_left_on_the_cpu(backend, make, name):
    case = make()
    with pytest.raises(ValueError, match=rf"{case.op.name}: {name} must be on"):
        case.op(**backend.put_all(case.inputs) | {name: case.arrays[name]})
