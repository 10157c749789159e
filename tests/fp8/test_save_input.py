"""The forward kernel's FP8 copy of x, and `backward` on it."""

import numpy as np
import pytest

import cupy_act as ca
from cupy_act._core.family import family_of
from cupy_act._frameworks import run
from cupy_act._ops.recipe import forward_call
from tests.fp8.checks import get_codes, live_rows, put_codes
from tests.fp8.reference import CODES, as_rows, rounded
from tests.support import checks
from tests.support.backends import CuPy
from tests.support.cases import BF16, F16, F32, F64, LAYOUTS, SILU, SUBJECTS, SWIGLU, inputs, normal
from tests.support.compare import assert_within


def _experts():
    arrays = inputs(SWIGLU, (9, 64), BF16, scale=F32, mask=bool)
    arrays["x"][1] = np.nan
    return arrays | {"group_sizes": np.array([3, 0, 4], np.int32), "bias": normal((3, 128))}


def _strided():
    arrays = inputs(SWIGLU, (2, 3, 33), F32, separate=True, up_bias=F32)
    return arrays | {"x": LAYOUTS["transposed"](arrays["x"]), "up": LAYOUTS["shifted"](arrays["up"])}


CALLS = pytest.mark.parametrize(
    ("subject", "arrays", "options"),
    [
        pytest.param(SWIGLU, inputs(SWIGLU, (5, 200), BF16, scale=F32), {"limit": 2.0}, id="packed"),
        pytest.param(SWIGLU, _experts(), {"interleave": 1}, id="experts", marks=pytest.mark.kernel_path),
        pytest.param(SWIGLU, _strided(), {"limit": 2.0, "clamp_at": "before_bias"}, id="separate"),
        pytest.param(SUBJECTS["geglu"], inputs(SWIGLU, (3, 15), F16), {"interleave": 3, "gate_first": False}, id="odd"),
        pytest.param(SILU, inputs(SILU, (3, 1368), F64, bias=F64), {}, id="unary"),
    ],
)


def forward_for_training(backend, op, arrays, **options):
    call = family_of(forward_call(op._text, save_input="e4m3", **options)).for_training().text
    return run(call, backend.put_all(checks.without_dy(arrays)), {})


@CALLS
def test_forward_saves_x_before_its_bias_and_clamp(backend, subject, arrays, options):
    backend.poison_pool()
    results = forward_for_training(backend, subject.op, arrays, **options)
    checks.assert_results({"y": backend.get(results.pop("y"))}, subject.expected(arrays, **options), arrays)
    for name in arrays.keys() & {"x", "up"}:
        saved = get_codes(backend, results.pop(f"saved_{name}"))
        assert saved.shape == arrays[name].shape
        assert_within(as_rows(saved), np.where(live_rows(arrays)[:, None], as_rows(rounded(arrays[name])), 0), 0)
    assert not results
    backend.assert_unwritten()


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_every_16_bit_input_is_saved_rounded_and_saturated(backend, dtype):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype).reshape(64, 1024)
    assert_within(get_codes(backend, forward_for_training(backend, ca.relu, {"x": x})["saved_x"]), rounded(x), 0)


def test_a_double_is_rounded_once(backend):
    x = np.full((3, 1368), 1.0625 + 2.0**-40)  # float32 would make this a tie, which goes down
    saved = forward_for_training(backend, ca.silu, {"x": x, "bias": np.zeros(1368)})["saved_x"]
    assert set(get_codes(backend, saved).astype(F32).flat) == {1.125}


def test_without_autograd_the_option_changes_nothing(backend):
    arrays = inputs(SWIGLU, (5, 200), BF16, scale=F32)
    y = backend.get(checks.forward(backend, ca.swiglu, arrays, save_input="e4m3"))
    checks.assert_results({"y": y}, SWIGLU.expected(arrays), arrays)


@CALLS
@pytest.mark.parametrize("as_bytes", [False, True], ids=["float8", "uint8"])
def test_backward_reads_the_codes(backend, subject, arrays, options, as_bytes):
    values = {name: rounded(arrays[name]).astype(arrays["dy"].dtype) for name in arrays.keys() & {"x", "up"}}
    codes = {name: array.astype(F32).astype(CODES["e4m3"]) for name, array in values.items()}
    codes = {name: array.view(np.uint8) if as_bytes else put_codes(backend, array) for name, array in codes.items()}
    said = {"save_input": "e4m3"} if as_bytes or isinstance(backend, CuPy) else {}
    grads = checks.backward(backend, subject.op, arrays | codes, return_output=True, **options, **said)
    results, expected = checks.download(backend, grads), subject.expected(arrays | values, **options)
    assert set(results) == set(expected)
    checks.assert_results(results, expected, arrays)
    backend.assert_unwritten()


@pytest.mark.parametrize("value", ["e5m2", True, 8])
def test_only_e4m3_can_be_saved(value):
    with pytest.raises((TypeError, ValueError), match="swiglu: save_input"):
        ca.swiglu(normal((2, 8)), save_input=value)


def test_forward_takes_no_codes_and_backward_no_e5m2():
    x = normal((2, 8))
    with pytest.raises(TypeError, match="silu: x must have dtype"):
        ca.silu(x.astype(CODES["e4m3"]))
    with pytest.raises(TypeError, match="silu: x must have dtype"):
        ca.silu.backward(x, x.astype(CODES["e5m2"]), save_input="e4m3")
