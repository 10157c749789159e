"""FP8 under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cupy_act as ca
from tests.fp8 import saving
from tests.fp8.checks import BLOCKS, COLUMN_MAJOR, TENSOR, assert_dequantizes, assert_right, on_each_kernel
from tests.support.backends import Jax
from tests.support.cases import BF16, F32, SWIGLU, inputs
from tests.support.checks import without_dy
from tests.support.compare import assert_same_bits

pytestmark = pytest.mark.bridge

JAX = Jax()
SAVING = ca.swiglu.with_options(save_input="e4m3", limit=saving.LIMIT)
ARRAYS = inputs(SWIGLU, (5, 200), BF16, scale=F32)


def vjp(given, **options):
    return jax.vjp(lambda given: SAVING(**given, **options), without_dy(given))


@pytest.mark.parametrize("separate", [False, True], ids=["packed", "separate"])
def test_the_residuals_are_the_codes(separate):
    _, back = vjp(JAX.put_all(saving.example(separate)))
    assert [leaf.dtype for leaf in jax.tree.leaves(back) if leaf.ndim == 2] == [jnp.float8_e4m3fn] * (1 + separate)


@pytest.mark.parametrize(
    ("transform", "separate", "out_dtype"),
    [(lambda f: f, True, BF16), (jax.jit, False, BF16), (jax.jit, False, F32), (jax.vmap, False, BF16)],
    ids=["eager", "jit", "out_dtype", "vmap"],
)
def test_gradients_are_those_of_the_rounded_values(transform, separate, out_dtype):
    def both(given):
        y, back = vjp(given, out_dtype=out_dtype)
        return y, *back(given["dy"])

    arrays = saving.example(separate)
    arrays["dy"] = arrays["dy"].astype(out_dtype)
    y, gradients = jax.tree.map(JAX.get, transform(both)(JAX.put_all(arrays)))
    saving.assert_of_rounded_values(y, gradients, arrays, out_dtype=out_dtype)


def test_grad_is_backward_on_the_codes():
    given = JAX.put_all(ARRAYS)
    x, dy, scale = given["x"], given["dy"], given["row_scale"]
    dx = jax.grad(lambda x: (SAVING(x, row_scale=scale) * dy).sum())(x)
    codes = x.astype(jnp.float8_e4m3fn)
    for saved in (codes, codes.view(jnp.uint8)):
        assert_same_bits(JAX.get(SAVING.backward(dy, saved, row_scale=scale, wrt=("x",)).x), JAX.get(dx))


@on_each_kernel
def test_quantized_passes_through_jit(format):
    q = jax.jit(ca.swiglu.quantize, static_argnames="format")(**JAX.put_all(without_dy(ARRAYS)), format=format)
    assert q.format == format
    assert_right(JAX, q, SWIGLU, ARRAYS)
    assert_dequantizes(JAX, q)
    assert_same_bits(JAX.get(jax.jit(ca.Quantized.dequantize)(q)), JAX.get(q.dequantize()))


@on_each_kernel
def test_vmap_quantizes_each_example_by_itself(format):
    arrays = inputs(SWIGLU, (2, 5, 200), BF16, scale=F32)
    batch = jax.vmap(lambda given: ca.swiglu.quantize(**given, format=format))(JAX.put_all(without_dy(arrays)))
    values = JAX.get(jax.vmap(ca.Quantized.dequantize)(batch))
    for index in range(2):
        q = jax.tree.map(lambda leaf, index=index: leaf[index], batch)
        assert_right(JAX, q, SWIGLU, {name: array[index] for name, array in arrays.items()})
        assert_same_bits(values[index], JAX.get(q.dequantize()))


def test_a_traced_scale():
    function = jax.jit(lambda given, scale: ca.swiglu.quantize(**given, format=TENSOR, quant_scale=scale))
    for scale in (0.25, 3.0):
        assert_right(JAX, function(JAX.put_all(without_dy(ARRAYS)), scale), SWIGLU, ARRAYS, scale)


def test_strides_and_out_are_refused():
    x = jnp.ones((4, 512))
    with pytest.raises((TypeError, ValueError), match=r"swiglu: .*strides"):
        ca.swiglu.quantize(x, format=COLUMN_MAJOR)
    with pytest.raises(TypeError, match="swiglu: out"):
        ca.swiglu.quantize(x, format=BLOCKS, out=ca.Quantized(jnp.ones((4, 256), jnp.uint8), jnp.ones((4, 2))))


def test_quantize_raises_only_where_a_gradient_is_needed():
    def quantized(x):
        return ca.swiglu.quantize(x, format=BLOCKS)

    x = jnp.ones((2, 400))
    for loss in (lambda x: quantized(x).scale.sum(), lambda x: quantized(x).dequantize().sum()):
        with pytest.raises(TypeError, match="no gradient"):
            jax.grad(loss)(x)
    q = quantized(x)
    with pytest.raises(TypeError, match="no gradient"):
        jax.grad(lambda scale: ca.Quantized(q.data, scale, format=BLOCKS).dequantize().sum())(q.scale)
    gradient = jax.grad(lambda x: x.sum() + quantized(jax.lax.stop_gradient(x)).scale.sum())(x)
    assert np.array_equal(gradient, x)
