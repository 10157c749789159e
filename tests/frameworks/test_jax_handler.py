"""The handlers that XLA calls. The GPU's is run here by XLA's CPU back end, on the emulated GPU."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters import mlir

import cupy_act as ca
from cupy_act._frameworks.jax import custom_call, handler, partitioning, xla_api
from tests.deltanet import cases as deltanet
from tests.emulator import SMALL_GPU, EmulatedGpu, config_at
from tests.emulator.compiler import twin_header
from tests.frameworks.test_jax import CASES, assert_right, put, y_and_gradients
from tests.support.cases import F32, SWIGLU, inputs

ITEMSIZE = {code: jnp.dtype(name).itemsize for code, name in xla_api.DTYPES.items()}


class OtherContext(EmulatedGpu):
    """Its context is current only on request, as on a new thread."""

    is_current = False

    def current_context(self):
        return self.context if self.is_current else 0

    @contextlib.contextmanager
    def current(self):
        self.is_current = True
        try:
            yield
        finally:
            self.is_current = False

    def launch(self, *arguments):
        assert self.is_current
        assert config_at(arguments[0]).stream == 1234
        super().launch(*arguments)


GPU = OtherContext(SMALL_GPU, twin_header)
LAUNCHER = handler.Launcher(lambda number: [GPU][number])


def emulate(frame):
    GPU.memory = [
        (address, address + int(np.prod(shape)) * ITEMSIZE[code], None, i >= frame.operands.size)
        for i, (code, shape, address) in enumerate(frame.buffers())
    ]
    LAUNCHER.launch(frame, frame.device(), 1234)


xla_api.register("emulated_gpu", "cpu", emulate)
xla_api.register("gpu_without_a_stream", "cpu", LAUNCHER)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@contextlib.contextmanager
def _lowered_by(primitive, rule, usual):
    mlir.register_lowering(primitive, rule, platform="cpu")
    jax.clear_caches()
    try:
        yield
    finally:
        mlir.register_lowering(primitive, usual, platform="cpu")
        jax.clear_caches()


def lowered_as_for_a_gpu(**keywords):
    lower = functools.partial(custom_call.lower_for_gpu, target="emulated_gpu", **keywords)
    return _lowered_by(custom_call._primitive, lower, custom_call._lower_portably)


def partitioned_as_for_a_gpu():
    """Through our placeholder. Otherwise XLA partitions the CPU's operations by itself."""
    return _lowered_by(
        partitioning._primitive, functools.partial(partitioning._lower, "cpu"), partitioning._lower_whole
    )


TALL = inputs(SWIGLU, (700, 16), bias=F32)


@pytest.mark.parametrize("arrays", [TALL, CASES["groups"], CASES["no_rows"]], ids=["tall", "groups", "no_rows"])
def test_the_gpu_handler_runs_the_kernels(arrays):
    step = jax.jit(lambda arrays: y_and_gradients(ca.swiglu, arrays))
    with lowered_as_for_a_gpu(sizes=SMALL_GPU):
        for given in (arrays, arrays | {"x": -arrays["x"]}):
            assert_right(step(put(given)), SWIGLU, given)
    assert GPU.functions


def test_the_gpu_handler_fills_dense_square_scales():
    x, square = np.random.default_rng(0).standard_normal((256, 384), np.float32), ca.FP8(block=(128, 128))
    with lowered_as_for_a_gpu(sizes=SMALL_GPU):
        q = jax.jit(lambda x: ca.identity.quantize(x, format=square, transposed=square))(x)
    expected = abs(x).reshape(2, 128, 3, 128).max((1, 3)) / 448
    np.testing.assert_allclose(q.scale, expected, rtol=1e-6)
    np.testing.assert_allclose(q.transposed.scale, expected.T, rtol=1e-6)


def test_lowering_for_cuda_adds_the_workspace():
    traced = jax.jit(lambda arrays: ca.swiglu.backward(**arrays)).trace(put(TALL))
    assert "workspace" in traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "workspace" not in traced.lower(lowering_platforms=("cpu",)).as_text()


def call_by_hand(target, call, arrays, results):
    shapes = [jax.ShapeDtypeStruct(*spec) for spec in results.values()]
    text = handler.attribute(call, arrays, results)
    return jax.block_until_ready(jax.ffi.ffi_call(target, shapes)(*arrays.values(), call=text))


@pytest.mark.parametrize("target", [custom_call.TARGET, "emulated_gpu"])
@pytest.mark.parametrize(
    ("bias", "y", "message"), [(7, (4, 4), "swiglu: bias must have shape"), (8, (3, 4), "swiglu: expected the results")]
)
def test_shapes_are_checked_again(target, bias, y, message):
    arrays = {"x": jnp.ones((4, 8)), "bias": jnp.ones(bias)}
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        call_by_hand(target, ca.swiglu._plain_call, arrays, {"y": (y, F32)})


def test_a_workspace_too_small_for_any_plan_is_an_error():
    call, results = '{"format":1,"kind":"norm","name":"l2_norm","eps":1}', {"y": ((3, 20000), F32)}
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="l2_norm: expected an aligned workspace"):
        call_by_hand("emulated_gpu", call, {"x": jnp.ones((3, 20000))}, results | {"workspace": ((8,), np.uint8)})


def test_a_small_workspace_gets_a_plan_without_partial_sums():
    call = custom_call.family_of(ca.swiglu._plain_call).backward(("bias",), "float32").text
    arrays = put({name: TALL[name] for name in ("x", "dy", "bias")})
    dbias, _ = call_by_hand("emulated_gpu", call, arrays, {"dbias": ((32,), F32), "workspace": ((8,), np.uint8)})
    assert_right({"bias": dbias}, SWIGLU, TALL)


@pytest.mark.parametrize(("shape", "workspace"), [((1, 70_008), 128), ((8, 8192), 2 * 8192 * 4)], ids=["huge", "wide"])
def test_the_smaller_workspace_of_an_earlier_release_will_do(shape, workspace):
    case = deltanet.rms(shape)
    call = '{"format":1,"kind":"norm_backward","name":"gated_rms_norm","eps":1e-06,"takes_mean":true,%s}'
    wrt = "x" if shape[0] == 1 else "weight"
    results = {f"d{wrt}": (case.arrays[wrt].shape, case.arrays[wrt].dtype), "workspace": ((workspace,), np.uint8)}
    gradient, _ = call_by_hand("emulated_gpu", call % f'"wrt":["{wrt}"]', put(case.arrays), results)
    case.using(activation=None).assert_right({wrt: np.asarray(gradient)})


def test_a_missing_stream_is_an_error():
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="no GPU stream"):
        call_by_hand("gpu_without_a_stream", ca.silu._plain_call, {"x": jnp.ones(4)}, {"y": ((4,), F32)})
