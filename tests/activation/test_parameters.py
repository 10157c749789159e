"""Parameters as arrays: their shapes, their gradients and their errors."""

import pickle

import numpy as np
import pytest

import cupy_act as ca
from tests.activation.test_errors import assert_refused, ones
from tests.emulator.nvrtc import kernels_of
from tests.fp8 import checks as fp8
from tests.support import reference
from tests.support.backends import Emulated
from tests.support.cases import (
    BF16,
    CLAMP_POSITIONS,
    F16,
    F32,
    F64,
    LAYOUTS,
    STAR_RELU,
    SUBJECTS,
    SWIGLU,
    Subject,
    blank,
    describe,
    inputs,
    normal,
    parameter,
)
from tests.support.checks import (
    as_grads,
    assert_results,
    backward,
    blank_results,
    check,
    check_backward,
    download,
    forward,
)
from tests.support.compare import assert_same_bits

SNAKE, XIELU, PRELU, SITU = (SUBJECTS[name] for name in ("snake", "xielu", "leaky_relu", "situ_glu"))


def with_parameters(subject, shape, shapes, dtype=F32, **keywords):
    """Random arguments, with an array for each parameter in `shapes`."""
    given = {name: parameter(size, seed=seed) for seed, (name, size) in enumerate(shapes.items())}
    return inputs(subject, shape, dtype, **keywords) | given


@pytest.mark.kernel_path
@pytest.mark.parametrize(
    ("subject", "shapes", "dtype"),
    [
        (PRELU, {"slope": ()}, BF16),
        (PRELU, {"slope": (40,)}, F16),
        (SNAKE, {"alpha": (40,), "beta": (1,)}, F32),
        (SNAKE, {"beta": (40,)}, F64),
        (XIELU, {"alpha_p": (1,), "alpha_n": (40,), "beta": ()}, BF16),
        (STAR_RELU, {"s": (40,), "b": ()}, F32),
    ],
    ids=lambda value: value.op.name if isinstance(value, Subject) else describe(value),
)
def test_one_value_and_per_column(backend, subject, shapes, dtype):
    check(backend, subject, with_parameters(subject, (70, 40), shapes, dtype))


def test_eps_of_xielu(backend):
    check_backward(backend, XIELU, inputs(XIELU, (70, 40)) | {"eps": -parameter(40)}, return_output=True, beta=0.25)


@pytest.mark.kernel_path
@pytest.mark.parametrize(
    "shape", [(1, 1), (3, 0), (0, 8), (), (7,), (150, 3), (37, 301), (2, 2, 3, 1032)], ids=describe
)
def test_shapes_of_x(backend, shape):
    arrays = {"dy": normal(shape, BF16, 1), "x": normal(shape, BF16, 2)}
    check_backward(backend, SNAKE, arrays | {"alpha": parameter(shape[-1:]), "beta": parameter(())}, return_output=True)


@pytest.mark.kernel_path
@pytest.mark.parametrize(
    ("shape", "counts"),
    [
        ((150, 300), {"group_sizes": np.array([70, 0, 61])}),
        ((3, 40, 300), {"row_counts": np.array([40, 0, 17])}),
        ((3, 2, 24), {}),
    ],
    ids=["groups", "slabs", "one band a slab"],
)
def test_per_expert(backend, shape, counts):
    shapes = {"alpha_p": (3, 1), "alpha_n": (3, shape[-1]), "beta": ()}
    arrays = with_parameters(XIELU, shape, shapes, BF16, bias=F32, scale=F32, mask=bool) | counts
    padding = ~reference.live_rows_and_experts(shape, arrays["row_mask"], **counts)[0].reshape(shape[:-1])
    for name in ("x", "dy", "row_scale"):
        arrays[name][padding] = np.nan
    if counts:
        arrays["alpha_p"][1] = arrays["alpha_n"][1] = np.nan  # the expert without rows
    results = check(backend, XIELU, arrays)
    assert all(np.isfinite(result.astype(F32)).all() for result in results.values())


@pytest.mark.kernel_path
def test_shared_parameters_beside_a_bias_per_expert(backend):
    arrays = with_parameters(SNAKE, (90, 24), {"alpha": (24,), "beta": (1,)}) | {"row_scale": normal(())}
    check_backward(backend, SNAKE, arrays | {"bias": normal((3, 24)), "group_sizes": np.array([30, 0, 41])})


@pytest.mark.kernel_path
@pytest.mark.parametrize(
    ("clamp_at", "layout"),
    list(zip(CLAMP_POSITIONS, [{"interleave": 1}, {"gate_first": False}, {"interleave": 8}], strict=True)),
    ids=describe,
)
def test_gated_with_clamps(backend, clamp_at, layout):
    arrays = with_parameters(SITU, (33, 40), {"gate_cap": (40,), "up_cap": (1,)}, bias=F32, scale=F32)
    check_backward(backend, SITU, arrays, return_output=True, limit=0.7, offset=0.25, clamp_at=clamp_at, **layout)


def test_up_cap_is_on_if_it_is_an_array(backend):
    subject = Subject(ca.situ_glu.with_options(up_cap=None), SITU.function, True)
    check(backend, subject, with_parameters(subject, (9, 40), {"up_cap": (40,)}, separate=True))


@pytest.mark.kernel_path
@pytest.mark.parametrize(
    ("layout", "dtype"), [("shifted", BF16), ("transposed", F64), ("reversed", F16), ("gaps", F32)], ids=describe
)
def test_strides_and_dtypes_of_parameters_and_their_buffers(backend, layout, dtype):
    arrays = inputs(SNAKE, (2, 9, 24)) | {"alpha": parameter((2, 24), dtype), "beta": parameter((2, 1), dtype, 1)}
    for_buffers = LAYOUTS["odd_pitch" if layout == "reversed" else layout]  # PyTorch has no negative strides
    outs = {name: for_buffers(blank_results(arrays)[name]) for name in ("alpha", "beta")}
    arrays |= {name: LAYOUTS[layout](arrays[name]) for name in ("x", *outs)}
    out = as_grads(backend.put_all(outs))
    grads = backward(backend, ca.snake, arrays, out=out)
    assert all(grads.parameters[name] is out.parameters[name] for name in outs)
    assert_results(download(backend, grads), SNAKE.expected(arrays), arrays)
    backend.assert_unwritten(but=outs.values())


def test_a_gradient_may_overwrite_its_parameter(backend):
    arrays = with_parameters(PRELU, (70, 40), {"slope": (40,)}, F16)
    out = ca.Grads(parameters={"slope": backend.put(arrays["slope"])})
    assert_results(download(backend, backward(backend, ca.leaky_relu, arrays, out=out)), PRELU.expected(arrays), arrays)


@pytest.mark.parametrize("wrt", [("alpha",), ("x",), ("beta", "bias")], ids=describe)
def test_wrt(backend, wrt):
    check_backward(backend, SNAKE, with_parameters(SNAKE, (9, 40), {"alpha": (40,), "beta": ()}, bias=F32), wrt=wrt)


@pytest.mark.kernel_path
def test_large_angles(backend):
    arrays = inputs(SNAKE, (70, 40)) | {"alpha": np.full(40, 2, F32), "beta": np.ones(1, F32)}
    arrays["x"][::3, ::7] *= 1e9
    angle = 2 * arrays["x"].astype(F64)  # exact, so the reference's allowance for its rounding would hide too much
    slope = backend.get(backward(backend, ca.snake, arrays | {"dy": np.ones((70, 40), F32)}).x)
    np.testing.assert_allclose(slope, 1 + 2 * np.sin(2 * angle), rtol=0, atol=2e-6)
    arrays |= {"x": normal((70, 40)), "alpha": np.full(40, 2.0**31, F32)}
    expected = arrays["x"] + np.sin(2.0**31 * arrays["x"].astype(F64)) ** 2
    np.testing.assert_allclose(backend.get(forward(backend, ca.snake, arrays)), expected, rtol=0, atol=1e-6)


@pytest.mark.kernel_path
@fp8.on_each_kernel
def test_quantize(backend, format):
    arrays = with_parameters(SITU, (21, 136), {"gate_cap": (2, 136), "up_cap": (2, 1)}, BF16, bias=F32)
    fp8.check(backend, SITU, arrays | {"group_sizes": np.array([7, 11])}, format)


@pytest.mark.kernel_path
def test_quantize_rows_too_wide_for_a_block(backend):
    fp8.check(backend, PRELU, with_parameters(PRELU, (2, 16400), {"slope": (16400,)}), fp8.ROW)


@pytest.mark.kernel_path
def test_64_parameters(backend):
    names = [f"p{i}" for i in range(64)]

    def series(x, **given):
        return x * sum((1 + i / 64) * given[name] for i, name in enumerate(names))

    by_parameter = {name: lambda a, i=i, **_: (1 + i / 64) * a for i, name in enumerate(names)}
    defaults = dict.fromkeys(names, 1)
    function = reference.Function(series, lambda a, **given: series(a * 0 + 1, **given), defaults, by_parameter)
    subject = Subject(ca.define("series", series, **defaults), function, False)
    arrays = with_parameters(subject, (70, 8), {name: (8,) if i % 2 else () for i, name in enumerate(names)})
    check_backward(backend, subject, arrays)


def test_nan_reaches_only_what_depends_on_it(backend):
    arrays = with_parameters(PRELU, (70, 40), {"slope": (40,)}, F16)
    arrays["x"][2, 3], arrays["slope"][5] = np.nan, np.nan
    results = download(backend, backward(backend, ca.leaky_relu, arrays))
    assert np.flatnonzero(np.isnan(results["slope"])).tolist() == [3]
    assert np.array_equal(np.isnan(results["x"]), np.isnan(arrays["x"]) | ((arrays["x"] <= 0) & (np.arange(40) == 5)))


def test_the_same_bits_every_time(backend):
    arrays = with_parameters(SNAKE, (700, 40), {"alpha": (40,), "beta": (1,)})
    first, second = (download(backend, backward(backend, ca.snake, arrays)) for _ in range(2))
    for name in ("x", "alpha", "beta"):
        assert_same_bits(first[name], second[name])


def test_lists_are_arrays_and_scalars_are_numbers(backend):
    x, dy = backend.put(np.array([[-1.0, -2.0], [3.0, -4.0]])), backend.put(np.ones((2, 2)))
    for slope, gradient in [([0.5, 2], [-1, -6]), ((2,), [-7]), (backend.put(np.array(2.0)), -7)]:
        assert backend.get(ca.leaky_relu.backward(dy, x, slope=slope).parameters["slope"]).tolist() == gradient
    for slope in (2, 2.0, np.float32(2), np.int64(2)):
        assert ca.leaky_relu.backward(x, x, slope=slope).parameters == {}


def test_new_values_and_arrays_compile_nothing():
    def calls(steps):
        for step in range(steps):
            arrays = inputs(SWIGLU, (64, 64)) | {"gate_cap": parameter(64, seed=step)}
            forward(Emulated(), ca.situ_glu, arrays, up_cap=1 + step)
            backward(Emulated(), ca.situ_glu.with_options(gate_cap=2 + step), arrays, up_cap=1 + step)

    assert kernels_of(lambda: calls(5)) == kernels_of(lambda: calls(1))


def test_no_name_of_a_parameter_reaches_the_source():
    op, x = ca.define("own", lambda x, zebra: zebra * x, zebra=1), Emulated().put(ones(99, 8))
    assert "zebra" not in repr(kernels_of(lambda: op.backward(x, x, zebra=x[0])))


@pytest.mark.parametrize(
    ("changes", "error", "argument"),
    [
        ({"alpha": ones(7)}, ValueError, "alpha"),
        ({"alpha": ones(16)}, ValueError, "alpha"),
        ({"alpha": ones(4, 8)}, ValueError, "alpha"),
        ({"alpha": ones(3, 8), "group_sizes": np.array([2, 2])}, ValueError, "alpha"),
        ({"alpha": ones(8, dtype=np.complex64)}, TypeError, "alpha"),
        ({"alpha": ["a"]}, TypeError, "alpha"),
        ({"beta": ones(8)}, TypeError, "beta"),
        ({"offset": ones(8)}, TypeError, "offset"),
    ],
)
def test_bad_arrays(backend, changes, error, argument):
    assert_refused(backend, ca.swiglu, changes, error, argument)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"wrt": "beta"}, ValueError, r"wrt must name .*\['x', 'alpha'\] here, got 'beta'"),
        ({"out": ca.Grads(parameters=[])}, TypeError, "out.parameters must be a dict"),
        ({"out": {"beta": (8,)}}, ValueError, r"out.parameters\['beta'\] was given, but"),
        ({"out": {"alpha": (1,)}}, ValueError, r"out.parameters\['alpha'\] must have shape \(8,\)"),
    ],
)
def test_bad_gradients(backend, keywords, error, message):
    if isinstance(shapes := keywords.get("out"), dict):
        keywords = {"out": as_grads({name: backend.put(blank(shape, F32)) for name, shape in shapes.items()})}
    with pytest.raises(error, match=f"^snake: {message}"):
        backward(backend, ca.snake, with_parameters(SNAKE, (4, 8), {"alpha": (8,)}), **keywords)
    backend.assert_unwritten()


@pytest.mark.parametrize("value", [ones(8), ones(), [1.0]], ids=["array", "rank 0", "list"])
def test_with_options_takes_numbers_only(value):
    with pytest.raises(TypeError, match=r"^snake: alpha must be a Python or NumPy number.*pass an array at the call"):
        ca.snake.with_options(alpha=value)


def test_each_grads_has_its_own_dict_and_pickles_it():
    grads = ca.Grads()
    grads.parameters["a"] = 1
    assert (ca.Grads().parameters, pickle.loads(pickle.dumps(grads)).parameters) == ({}, {"a": 1})
