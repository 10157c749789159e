"""Strides, misalignment, `out` and work in place."""

import numpy as np
import pytest

import cupy_act as ca
from tests.deltanet.cases import conv, decay, l2, named, on_each_kind, on_each_op, packed, rms
from tests.emulator import emulating
from tests.support.backends import Emulated
from tests.support.cases import BF16, F32, LAYOUTS, blank, column_slice, permuted, shifted, stepped


def in_one_projection(case):
    """x, gate and dy as [B, S, ...] views of columns of one [S, B, P] buffer, with NaN between them."""
    batch, tokens, *rest = case.arrays["x"].shape
    width, views = int(np.prod(rest)), {}
    projection = blank((tokens, batch, 3 * (width + 8)), BF16)
    for number, name in enumerate(case.like_x):
        columns = projection[..., number * (width + 8) :][..., :width]
        views[name] = columns.reshape(tokens, batch, *rest).swapaxes(0, 1)
        views[name][...] = case.arrays[name]
    return case.having(**views)


SLICES = {"conv": conv(), "l2": l2((2, 5, 3, 64)), "rms": rms((2, 5, 3, 64)), "decay": decay()}


@pytest.mark.parametrize("name", SLICES)
def test_slices_of_one_projection(backend, name):
    in_one_projection(SLICES[name]).check_backward(backend)


@pytest.mark.parametrize("name", SLICES)
def test_slices_are_read_where_they_are(name):
    case, backend = in_one_projection(SLICES[name]), Emulated()
    with emulating() as gpu:
        case.backward(backend, return_output=True)
    read = {low for low, _, _, writable in gpu.memory if not writable}
    assert read == {array.ctypes.data for array in backend.put_all(case.arrays).values()}


@named(packed, rms, decay)
@pytest.mark.parametrize("layout", ["transposed", pytest.param("reversed", marks=pytest.mark.kernel_path), "shifted"])
def test_every_array_in_another_layout(backend, make, layout):
    case = make()
    case.stored(LAYOUTS[layout], *case.differentiable, "dy").check_backward(backend)


def test_four_independent_outer_strides(backend):
    l2((2, 3, 2, 3, 64)).stored(lambda array: permuted(array, (3, 1, 0, 2, 4))).check_backward(backend)


@pytest.mark.parametrize(
    ("make", "name"),
    [(conv, "x"), (conv, "weight"), (conv, "bias"), (packed, "history"), (rms, "gate"), (rms, "weight"), (l2, "dy")],
)
def test_one_misaligned_array(backend, make, name):
    make().stored(shifted, name).check_backward(backend)


@on_each_op
def test_broadcast_arrays(backend, make):
    case = make()
    x, dy = case.arrays["x"], case.arrays["dy"]
    case.having(x=np.broadcast_to(x[:1], x.shape), dy=np.broadcast_to(dy[:1, :1, :1], x.shape)).check_backward(backend)


@on_each_op
def test_strided_out(backend, make):
    case = make()
    target = column_slice(case.blank("y"), 1, 5)
    out = backend.put(target)
    assert case.forward(backend, out=out) is out
    case.assert_right({"y": backend.get(out)})
    backend.assert_unwritten(but=[target])


@named(packed, rms, decay)
def test_strided_out_of_backward(backend, make):
    case = make()
    targets = {name: case.blank(name) for name in (*case.differentiable, "y")}
    targets = {name: stepped(a, [2] * a.ndim) if a.ndim < 3 else column_slice(a) for name, a in targets.items()}
    out = backend.put_all(targets)
    grads = case.op.backward(**backend.put_all(case.arrays), return_output=True, out=ca.Grads(**out))
    assert all(getattr(grads, name) is buffer for name, buffer in out.items())
    case.assert_right({name: backend.get(buffer) for name, buffer in out.items()})
    backend.assert_unwritten(but=targets.values())


IN_PLACE = {"conv": conv(), "packed": packed(), "l2": l2((3, 20001)), "rms": rms(), "decay": decay(dtype=F32)}


@pytest.mark.parametrize("name", IN_PLACE)
def test_forward_in_place(backend, name):
    case = IN_PLACE[name]
    y = case.forward(backend, out=backend.put(case.arrays["x"]))
    case.assert_right({"y": backend.get(y)})
    backend.assert_unwritten(but=[case.arrays["x"]])


@pytest.mark.parametrize("name", IN_PLACE)
def test_gradients_over_their_inputs(backend, name):
    case = IN_PLACE[name]
    out = {name: case.arrays["dy" if name == "x" else name] for name in case.differentiable}
    case.assert_right(case.backward(backend, out=ca.Grads(**backend.put_all(out))))
    backend.assert_unwritten(but=out.values())


@on_each_kind
def test_out_that_partly_overlaps_x(backend, make):
    case = make(dtype=F32) if make is decay else make()
    x = case.arrays["x"]
    buffer = np.concatenate([x, x[:, :1]], axis=1)
    y = case.having(x=buffer[:, :-1]).forward(backend, out=backend.put(buffer[:, 1:]))
    case.assert_right({"y": backend.get(y)})
