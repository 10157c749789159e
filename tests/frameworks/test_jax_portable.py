"""On every platform but CUDA, a call is XLA's own operations. XLA rewrites those, so their values are checked again."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cupy_act as ca
from tests.activation import test_accuracy as accuracy
from tests.frameworks.test_jax import FULL, assert_right, counts, put, y_and_gradients
from tests.frameworks.test_jax_export import ALLOWED, STEPS, arrays_for, exported_for_any_rows
from tests.support.backends import Jax
from tests.support.cases import BF16, F16, F32, F64, SWIGLU, describe, normal
from tests.support.compare import assert_same_bits


@pytest.fixture
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.parametrize("case", STEPS)
def test_a_training_step_exports_for_a_tpu(case):
    text = exported_for_any_rows(case, "tpu", allowed=()).mlir_module()
    assert set(re.findall(r"custom_call @([\w.]+)", text)) == {"shape_assertion"}  # JAX's check of the symbolic size
    assert not re.search(r"[<x]f64>", text)


@pytest.mark.parametrize("platform", ["cpu", "rocm"])
def test_no_other_platform_has_a_custom_call(platform):
    traced = jax.jit(STEPS["groups"][0]).trace(*arrays_for("groups", 90))
    assert "custom_call" not in traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.bridge
def test_one_export_serves_several_platforms():
    step = jax.jit(lambda arrays: y_and_gradients(ca.swiglu, arrays))
    exported = jax.export.export(step, platforms=["cpu", "cuda", "tpu"], disabled_checks=ALLOWED)(put(FULL))
    assert exported.mlir_module().count("custom_call @cupy_act(") == 2
    assert_right(exported.call(put(FULL)), SWIGLU, FULL)


def test_the_number_of_experts_may_be_symbolic(on_the_cpu):
    arrays = FULL | {"group_sizes": counts(2, 0, 3), "bias": normal((3, 48))}
    (experts,) = jax.export.symbolic_shape("experts", constraints=["experts <= 64"])
    specs = {
        "group_sizes": jax.ShapeDtypeStruct((experts,), np.int32),
        "bias": jax.ShapeDtypeStruct((experts, 48), F32),
    }
    step = jax.jit(lambda arrays: y_and_gradients(ca.swiglu, arrays))
    assert_right(jax.export.export(step, platforms=["cpu"])(arrays | specs).call(arrays), SWIGLU, arrays)


# The 16-bit dtypes have float32's arithmetic, so one function shows their conversions.
@pytest.mark.parametrize(
    ("name", "dtype"), [*itertools.product(accuracy.ALONE, (F32, F64)), ("gelu", F16), ("gelu", BF16)], ids=describe
)
@pytest.mark.thorough(cover=True)
def test_accuracy(name, dtype):
    with jax.enable_x64(dtype.itemsize == 8):
        accuracy.test_bounds(Jax(), name, dtype)


def test_counts_whose_sum_overflows(on_the_cpu):
    step, most = jax.jit(lambda arrays: y_and_gradients(ca.swiglu, arrays)), 2**31 - 1
    arrays = FULL | {"bias": normal((5, 48))}
    results = step(arrays | {"group_sizes": counts(-most - 1, 2, most, most, 3)})
    assert_right(results, SWIGLU, arrays | {"group_sizes": counts(0, 2, 4, 0, 0)})

    rows = 1 << 16  # even counts that are cut at the last row add up to 2^32
    y = jax.jit(lambda x, sizes: ca.identity(x, group_sizes=sizes))(
        np.ones((rows, 1), F32), np.full(rows, most, np.int32)
    )
    assert np.asarray(y).all()


def test_the_callers_promotion_rules_do_not_apply(on_the_cpu):
    arrays = FULL | {"group_sizes": counts(2, 0, 3), "bias": normal((3, 48))}
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        results = jax.jit(lambda arrays: y_and_gradients(ca.swiglu, arrays))(arrays)
    assert_right(results, SWIGLU, arrays)


@pytest.mark.parametrize(("dtype", "step"), [(BF16, 2.0**-7), (F16, 2.0**-10)], ids=["bfloat16", "float16"])
def test_float64_is_rounded_once(on_the_cpu, dtype, step):
    x = 1 + step * np.array([0.5 + 2.0**-30, 1.5 - 2.0**-30])  # both are ties once they are float32
    with jax.enable_x64(True):
        assert_same_bits(np.asarray(ca.identity(jnp.asarray(x), out_dtype=dtype)), np.full(2, 1 + step, dtype))


@pytest.mark.parametrize(
    ("format", "scale"), [(ca.FP8(block=32), None), (ca.FP8(block="tensor"), 0.0123)], ids=["blocks", "constant"]
)
def test_fp8_bytes_are_numpys(on_the_cpu, format, scale):
    """Values at and next to the ties between codes, where a product with the reciprocal gives the other code."""
    codes = np.arange(127, dtype=np.uint8).view(jnp.float8_e4m3fn).astype(F32)
    scales = F32.type(scale) if scale else abs(normal((64, 1)))
    x = np.append((codes[-31:] + codes[-32:-1]) / 2, codes[-1]) * scales
    x = np.stack([x, np.nextafter(x, 0), np.nextafter(x, np.inf)])

    def quantized(x):
        q = ca.identity.quantize(x, format=format, quant_scale=scale)
        return q.data, q.scale, q.dequantize()

    for got, expected in zip(jax.jit(quantized)(x), quantized(x), strict=True):
        assert_same_bits(np.asarray(got), expected)
