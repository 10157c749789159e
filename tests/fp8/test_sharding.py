"""Sharding never changes FP8 results. JAX fixes its devices when it starts, so this runs in a process with four."""

import contextlib
import itertools
import re

import jax
import pytest

import cupy_act as ca
from tests.fp8 import checks, reference
from tests.fp8.checks import BLOCKS, ROW, SWIZZLED, TENSOR
from tests.fp8.steps import DENSE_STEPS, quantized_in, step_of
from tests.frameworks.test_jax_handler import partitioned_as_for_a_gpu
from tests.support.backends import NumPy
from tests.support.cases import BF16, SWIGLU, inputs
from tests.support.compare import assert_same_bits, assert_within, ulp
from tests.support.processes import finish, start


def quantize_shards(format, spec, kind):
    """Checks the results, and says whether the devices exchanged anything."""

    def function(x, up):
        q = ca.swiglu.quantize(x, up, format=format)
        return q, q.dequantize()

    arrays = inputs(SWIGLU, (8, 200), BF16, separate=True)
    with jax.set_mesh(mesh := jax.make_mesh((2, 2), ("a", "b"), (kind, kind))):
        given = jax.device_put((arrays["x"], arrays["up"]), jax.NamedSharding(mesh, spec))
        compiled = jax.jit(function).lower(*given).compile()
        q, y = jax.device_get(compiled(*given))
    reference.assert_quantized(format, q.data, q.scale, q.amax, SWIGLU.expected(arrays)["y"])
    exact = reference.dequantized(format, q.data, q.scale)
    assert_within(y, exact, ulp(exact, y.dtype) / 2)
    return bool(re.search(r" (all-[a-z-]+|collective-[a-z]+)\(", compiled.as_text()))


def on_four_devices():
    for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        for format in (BLOCKS, ROW, SWIZZLED, TENSOR):
            assert quantize_shards(format, jax.P("a"), kind) == (format in (SWIZZLED, TENSOR)), format
        assert quantize_shards(BLOCKS, jax.P("a", "b"), kind)
    print(jax.device_count())


@pytest.mark.thorough
@pytest.mark.bridge
def test_rows_stay_local_unless_they_share_scales():
    source = f"from {__name__} import on_four_devices; on_four_devices()"
    assert finish(start(source, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=4)) == "4"


def steps_on_four_devices(has_placeholder):
    """A shard has 66 rows or 36 columns, so that its edges cut blocks in either direction."""
    with partitioned_as_for_a_gpu() if has_placeholder else contextlib.nullcontext():
        for name, kind, spec in itertools.product(DENSE_STEPS, ("Auto", "Explicit"), (jax.P("a"), jax.P("a", "b"))):
            step = step_of(name)

            def function(given, step=step):
                result = step.run(given)
                return result, quantized_in(result).dequantize()

            arrays = step.arrays(132, 0)
            with jax.set_mesh(mesh := jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType[kind],) * 2)):
                placed = {
                    key: jax.NamedSharding(mesh, spec if key in ("x", "dy", "gate") else jax.P()) for key in arrays
                }
                result, y = jax.device_get(jax.jit(function)(jax.device_put(arrays, placed)))
            step.check(NumPy(), result, arrays)
            assert_same_bits(y, checks.stored_values(NumPy(), quantized_in(result)).astype(y.dtype))
    print(jax.device_count())


@pytest.mark.thorough
@pytest.mark.bridge
@pytest.mark.parametrize("has_placeholder", [False, True], ids=["as_on_a_cpu", "as_on_a_gpu"])
def test_a_shard_s_edge_cuts_no_block_in_either_direction(has_placeholder):
    source = f"from {__name__} import steps_on_four_devices; steps_on_four_devices({has_placeholder})"
    assert finish(start(source, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=4, PJRT_NPROC=16)) == "4"
