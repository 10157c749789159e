"""`out=`: any strides, in place, and every other overlap."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import cupy_act as ca
from tests.support.cases import BF16, F32, LAYOUTS, SILU, SWIGLU, blank, column_slice, describe, inputs, normal, shifted
from tests.support.checks import assert_results, backward, blank_results, download, forward


def check_forward_into(backend, subject, arrays, out, **options):
    target = backend.put(out)
    assert forward(backend, subject.op, arrays, out=target, **options) is target
    assert_results({"y": backend.get(target)}, subject.expected(arrays, **options), arrays, options.get("out_dtype"))
    backend.assert_unwritten(but=[out])


def check_backward_into(backend, subject, arrays, out, **options):
    targets = backend.put_all(out)
    grads = backward(backend, subject.op, arrays, out=ca.Grads(**targets), return_output="y" in out, **options)
    assert all(getattr(grads, name) is target for name, target in targets.items())
    results, expected = download(backend, grads), subject.expected(arrays, **options)
    assert set(results) == set(expected) - {"y"} | set(out)
    assert_results(results, expected, arrays)
    backend.assert_unwritten(but=out.values())


def full(shape, dtype=BF16, **more):
    return inputs(SWIGLU, shape, dtype, bias=F32, scale=F32, **more)


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if "reversed" not in name])
def test_strided_forward(backend, layout):
    check_forward_into(backend, SWIGLU, full((2, 3, 16)), LAYOUTS[layout](blank((2, 3, 16), BF16)))


@pytest.mark.kernel_path
@pytest.mark.parametrize("layout", [name for name in LAYOUTS if "reversed" not in name])
def test_strided_backward(backend, layout):
    arrays = full((2, 3, 16))
    check_backward_into(backend, SWIGLU, arrays, {k: LAYOUTS[layout](v) for k, v in blank_results(arrays).items()})


@pytest.mark.parametrize("backend", ["numpy", "emulated", pytest.param("cupy", marks=pytest.mark.gpu)], indirect=True)
def test_reversed(backend):
    arrays = full((2, 3, 16))
    check_backward_into(backend, SWIGLU, arrays, {k: LAYOUTS["reversed"](v) for k, v in blank_results(arrays).items()})


def test_columns_beside_out_are_untouched(backend):
    check_forward_into(backend, SWIGLU, full((4, 64)), blank((4, 70), BF16)[:, :64])


@pytest.mark.parametrize("columns", [1, 15, 1234, 3420])
def test_misaligned(backend, columns):
    check_forward_into(backend, SWIGLU, full((3, columns)), shifted(blank((3, columns), BF16)), limit=2)


def test_out_dtype(backend):
    arrays = inputs(SWIGLU, (5, 40), BF16, scale=F32)
    check_forward_into(backend, SWIGLU, arrays, blank((5, 40), F32), out_dtype="float32")


@pytest.mark.parametrize("name", ["x", "bias", "row_scale"])
def test_results_absent_from_out_are_allocated(backend, name):
    arrays = full((5, 16))
    check_backward_into(backend, SWIGLU, arrays, {name: blank_results(arrays)[name]})


@pytest.mark.parametrize("shape", [(0, 8), (4, 0)], ids=describe)
def test_no_tokens_still_zeroes_the_sums(backend, shape):
    arrays = full(shape)
    check_backward_into(backend, SWIGLU, arrays, blank_results(arrays))


@pytest.mark.parametrize("shape", [(7, 40), (3, 1235)], ids=describe)
def test_unary_in_place(backend, shape):
    arrays = inputs(SILU, shape)
    check_forward_into(backend, SILU, arrays, arrays["x"])


@pytest.mark.parametrize("name", ["x", "up"])
def test_gated_in_place(backend, name):
    arrays = full((7, 40), separate=True, up_bias=F32)
    arrays[name] = column_slice(arrays[name])
    check_forward_into(backend, SWIGLU, arrays, arrays[name], limit=2)


@pytest.mark.kernel_path
@pytest.mark.parametrize(
    ("shape", "options"), [((9, 16), {}), ((9, 96), {"interleave": 1}), ((3, 4099), {})], ids=describe
)
def test_every_result_replaces_an_input(backend, shape, options):
    arrays = full(shape)
    out = {name: arrays[name] for name in ("x", "bias", "row_scale")} | {"y": arrays["dy"]}
    check_backward_into(backend, SWIGLU, arrays, out, **options)


@pytest.mark.parametrize(
    "replaces", [{"x": "x", "up": "up"}, {"x": "up", "up": "x"}, {"x": "dy"}, {"up": "dy", "y": "x"}], ids=describe
)
def test_separate_gradients_in_place(backend, replaces):
    arrays = full((9, 40), separate=True)
    check_backward_into(backend, SWIGLU, arrays, {result: arrays[name] for result, name in replaces.items()})


def test_rank_0_scale_in_place(backend):
    arrays = inputs(SWIGLU, (300, 16)) | {"row_scale": np.array(0.3, F32)}
    check_backward_into(backend, SWIGLU, arrays, {"row_scale": arrays["row_scale"]})


OVERLAPS = {
    "next_row": lambda b: (b[:-1], b[1:]),
    "previous_row": lambda b: (b[1:], b[:-1]),
    "next_column": lambda b: (b[:, :-1], b[:, 1:]),
    "transposed": lambda b: (b, b.T),
    "same_start_other_pitch": lambda b: (b[:32], b[::2]),
    "broadcast_x": lambda b: (np.broadcast_to(b[:1], b.shape), b),
}


@pytest.mark.parametrize("overlap", OVERLAPS)
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_partial_overlap(backend, direction, overlap):
    x, out = OVERLAPS[overlap](normal((64, 64)))
    arrays = {"dy": normal(x.shape, seed=1), "x": x}
    if direction == "forward":
        check_forward_into(backend, SILU, arrays, out)
    else:
        check_backward_into(backend, SILU, arrays, {"x": out})


def test_overlap_after_the_same_call_without_one(backend):
    buffer = normal((65, 64))
    arrays = {"dy": buffer[1:].copy(), "x": buffer[:-1]}
    backend.get(forward(backend, ca.silu, arrays, out=backend.put(blank((64, 64), F32))))
    target = backend.put(buffer[1:])
    forward(backend, ca.silu, arrays, out=target)
    assert_results({"y": backend.get(target)}, SILU.expected(arrays), arrays)


PARTS_OF_X = {
    "gates": lambda x: x[:, :40],
    "ups": lambda x: x[:, 40:],
    "middle": lambda x: x[:, 20:60],
    "dense_front": lambda x: x.reshape(-1, 40)[: len(x)],
}


@pytest.mark.parametrize("part", PARTS_OF_X)
@pytest.mark.parametrize("interleave", [None, 1])
def test_out_inside_packed_x(backend, interleave, part):
    arrays = inputs(SWIGLU, (70, 40))
    check_forward_into(backend, SWIGLU, arrays, PARTS_OF_X[part](arrays["x"]), interleave=interleave)


@pytest.mark.parametrize("name", ["bias", "row_scale"])
def test_out_holds_a_small_argument(backend, name):
    arrays, out = inputs(SILU, (70, 40), bias=F32, scale=F32), normal((70, 40), seed=8)
    check_forward_into(backend, SILU, arrays | {name: out[0] if name == "bias" else out[:, 0]}, out)


def test_dy_inside_dx(backend):
    arrays, dx = inputs(SWIGLU, (70, 40)), normal((70, 80), seed=8)
    check_backward_into(backend, SWIGLU, arrays | {"dy": dx.reshape(-1, 40)[:70]}, {"x": dx})


def test_dgate_and_dup_as_halves_of_one_buffer(backend):
    both = blank((9, 80), BF16)
    check_backward_into(backend, SWIGLU, full((9, 40), separate=True), {"x": both[:, :40], "up": both[:, 40:]})


@pytest.mark.parametrize("strides", [(0, 4), (32, 0), (16, 4), (4, 4)], ids=describe)
def test_out_that_overlaps_itself_is_refused(backend, strides):
    arrays, out = inputs(SILU, (4, 8)), backend.put(as_strided(blank(64, F32), (4, 8), strides))
    with pytest.raises(ValueError, match=r"silu.*out"):
        forward(backend, ca.silu, arrays, out=out)
    with pytest.raises(ValueError, match=r"silu.*out"):
        backward(backend, ca.silu, arrays, out=ca.Grads(x=out))
    backend.assert_unwritten()


@pytest.mark.parametrize(("shape", "strides"), [((1, 8), (0, 4)), ((3, 2), (8, 12))], ids=describe)
def test_odd_strides_that_do_not_overlap_are_accepted(backend, shape, strides):
    check_forward_into(backend, SILU, inputs(SILU, shape), as_strided(blank(64, F32), shape, strides))
