"""Both directions, quantised gradients and FP4 under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cupy_act as ca
from tests.emulator import SMALL_GPU
from tests.fp8 import checks
from tests.fp8.checks import BLOCKS, COLUMN_MAJOR, NVFP4, PACKED
from tests.fp8.steps import DENSE_STEPS, on_steps, quantized_in, step_of
from tests.frameworks.test_jax_handler import lowered_as_for_a_gpu
from tests.support.backends import Jax
from tests.support.cases import SWIGLU
from tests.support.compare import assert_same_bits
from tests.support.sampling import is_thorough

pytestmark = pytest.mark.bridge

JAX = Jax()
on_each_step = on_steps(DENSE_STEPS)


@on_each_step
def test_results_pass_through_jit(step):
    result = jax.jit(step.run)(JAX.put_all(arrays := step.arrays(134, 0)))
    step.check(JAX, result, arrays)
    checks.assert_dequantizes(JAX, q := quantized_in(result))
    assert_same_bits(JAX.get(jax.jit(ca.Quantized.dequantize)(q)), JAX.get(q.dequantize()))


@on_each_step
def test_vmap_quantizes_each_example_by_itself(step):
    examples = [step.arrays(134, seed) for seed in range(2)]
    batch = jax.jit(jax.vmap(step.run))(JAX.put_all(jax.tree.map(lambda *both: np.stack(both), *examples)))
    values = JAX.get(jax.jit(jax.vmap(ca.Quantized.dequantize))(quantized_in(batch)))
    for index, arrays in enumerate(examples):
        result = jax.tree.map(lambda leaf, index=index: leaf[index], batch)
        step.check(JAX, result, arrays)
        assert_same_bits(values[index], JAX.get(quantized_in(result).dequantize()))


class JaxAsOnAGpu(Jax):
    runs_kernels = True

    def get(self, array):
        return np.array(array)


@on_steps(DENSE_STEPS if is_thorough() else ["forward:square+square", "backward:tensor+nvfp4"])
@pytest.mark.thorough(one_in=1)
def test_the_gpu_handler_runs_the_kernels(step):
    with jax.default_device(jax.devices("cpu")[0]), lowered_as_for_a_gpu(sizes=SMALL_GPU):
        for seed in range(2):
            step.check(JaxAsOnAGpu(), jax.jit(step.run)(arrays := step.arrays(134, seed)), arrays)


def test_a_traced_tensor_scale():
    arrays = checks.usual((6,), 72)
    function = jax.jit(lambda given, scale: ca.swiglu.backward(**given, format=NVFP4, quant_scale=scale))
    for scale in (0.25, 0.003):
        checks.assert_gradients(JAX, function(JAX.put_all(arrays), scale), SWIGLU, arrays, scale)


@pytest.mark.parametrize(("format", "transposed"), [(PACKED, None), (BLOCKS, PACKED), (BLOCKS, COLUMN_MAJOR)])
@pytest.mark.thorough(one_in=1)
def test_layouts_that_need_strides_are_refused(format, transposed):
    x = jnp.ones((4, 512))
    with pytest.raises((TypeError, ValueError), match=r"silu: .*strides"):
        ca.silu.quantize(x, format=format, transposed=transposed)
    with pytest.raises((TypeError, ValueError), match=r"silu: .*strides"):
        ca.silu.backward(x, x, format=format, transposed=transposed)


@pytest.mark.parametrize("name", ["forward:128+128", "backward:128", "permute:nvfp4", "norm:mxfp4"])
@pytest.mark.thorough(one_in=1)
def test_no_gradient_is_dropped_in_silence(name):
    step = step_of(name)
    given = JAX.put_all(step.arrays(6, 0))

    def loss(x):
        return quantized_in(step.run(given | {"x": x})).dequantize().sum()

    for derivative in (jax.grad(loss), lambda x: jax.jvp(loss, (x,), (x,))):
        with pytest.raises(TypeError, match="no gradient"):
            jax.jit(derivative).lower(given["x"])
    jax.eval_shape(jax.grad(lambda x: loss(jax.lax.stop_gradient(x))), given["x"])
