"""NVRTC compiles representative specialisations, with the options that users get, for old and new cards."""

import re

import ml_dtypes
import numpy as np
import pytest

import cupy_act as ca
from cupy_act._core.family import family_of
from cupy_act._core.plan import Target
from cupy_act._frameworks import run
from cupy_act._ops.recipe import forward_call
from tests.emulator import EmulatedArray
from tests.emulator.nvrtc import compile_for, kernels_of

OPS = [op for op in vars(ca).values() if isinstance(op, ca.Op)]


def zeros(*shape, dtype=ml_dtypes.bfloat16):
    return np.zeros(shape, dtype).view(EmulatedArray)


def main_job():
    x, scale = zeros(512, 4096), zeros(512, dtype="f4")
    ca.swiglu(x, row_scale=scale, limit=10)
    ca.swiglu.backward(zeros(512, 2048), x, row_scale=scale, limit=10)
    ca.swiglu.backward(zeros(512, 2048), x, row_scale=scale, bias=zeros(4096))


def awkward_layouts():
    for dtype in ("f2", "f8"):
        x, dy = zeros(3, 5, 40, dtype=dtype)[::2, :, 1:31], zeros(2, 5, 15)
        ca.swiglu(x, row_mask=zeros(2, 5, dtype="?"), interleave=3, out_dtype="bfloat16")
        ca.situ_glu.backward(dy, x, row_scale=zeros(dtype="f8"), interleave=1, limit=1, return_output=True)


def every_function():
    for op in OPS:
        if not op.is_gated:
            op.backward(zeros(2, 8), zeros(2, 8), return_output=True)


def fp8_main_job():
    x, scale = zeros(512, 4096), zeros(512, dtype="f4")
    for format in (ca.FP8(), ca.MXFP8("e5m2", "swizzled"), ca.FP8(block="row")):
        ca.swiglu.quantize(x, row_scale=scale, format=format)
    run(family_of(forward_call(ca.swiglu._text, save_input="e4m3")).for_training().text, {"x": x}, {})


def fp8_others():
    ca.swiglu.backward(zeros(4, 64), zeros(4, 128, dtype=ml_dtypes.float8_e4m3fn))
    ca.identity.quantize(zeros(2, 70001), format=ca.FP8("e5m2", "row", pow2=True)).dequantize()
    ca.identity.quantize(zeros(2, 33, dtype="f8"), format=ca.FP8(block="tensor")).dequantize()
    ca.identity.quantize(zeros(2, 64), format=ca.FP8(block="tensor"), quant_scale=2)


@pytest.mark.parametrize("architecture", [75, 89, 90, 120])
@pytest.mark.parametrize("calls", [fp8_main_job, fp8_others])
@pytest.mark.thorough(cover=True)
def test_fp8_compiles_without_a_warning(calls, architecture):
    test_compiles_without_a_warning(calls, architecture)


def test_fp8_converts_in_hardware_and_uses_no_local_memory_or_atomics():
    for kernel in kernels_of(fp8_main_job):
        ptx = compile_for(kernel, 90, ptx=True)[0].decode()
        assert "ld.global.v4.b32" in ptx
        assert "cvt.rn.satfinite" in ptx
        assert not re.search(r"\.local|\batom\.|\bred\.", ptx)


def fp8_training():
    x, dy, scale = zeros(512, 4096), zeros(512, 2048), zeros(512, dtype="f4")
    blocks, square = ca.FP8(scale_layout="column_major"), ca.FP8(block=(128, 128))
    ca.swiglu.quantize(x, row_scale=scale, format=blocks, transposed=blocks)
    ca.swiglu.backward(dy, x, format=blocks, transposed=blocks)
    ca.gelu.backward(dy, dy, format=blocks, transposed=blocks)
    ca.swiglu.backward(dy, x, row_scale=scale, format=blocks)
    ca.identity.quantize(x, format=square, transposed=square)


def fp4_and_producers():
    x, routing = zeros(512, 4096), ca.Routing(None, zeros(512, 2, dtype="i4"), zeros(1024, dtype="i4"))
    ca.swiglu.quantize(x, format=ca.NVFP4("swizzled"), quant_scale=1).dequantize()
    ca.permute.quantize(x, routing, format=ca.MXFP4())
    ca.gated_rms_norm.quantize(x, x, x[0], format=ca.FP8(pow2=True, scale_layout="packed"))


def awkward_quantizers():
    x, dy, sizes = zeros(130, 150, dtype="f8"), zeros(130, 75, dtype="f2"), zeros(3, dtype="i8")
    row, square, packed = ca.FP8("e5m2", "row"), ca.FP8(block=(128, 128)), ca.FP8(pow2=True, scale_layout="packed")
    ca.swiglu.backward(dy, x, interleave=3, format=ca.NVFP4(), transposed=row).x.dequantize()
    ca.swiglu.backward(dy, x, interleave=1, bias=x[:3], group_sizes=sizes, format=packed).x.dequantize()
    ca.swiglu.backward(x, x, x, bias=x[0], format=square, transposed=ca.MXFP4("swizzled", "down")).x.dequantize()
    ca.rms_norm.quantize(zeros(2, 33001, dtype="f2"), format=row)


@pytest.mark.parametrize("architecture", [75, 80, 89, 90, 100, 120])
@pytest.mark.parametrize("calls", [fp8_training, fp4_and_producers, awkward_quantizers])
@pytest.mark.thorough(unless={"calls": [fp4_and_producers], "architecture": [75]})
def test_quantizers_for_training_compile_without_a_warning(calls, architecture):
    test_compiles_without_a_warning(calls, architecture)


@pytest.mark.thorough
def test_quantizers_for_training_compile_with_64_bit_indices():
    for kernel in kernels_of(lambda: (fp4_and_producers(), awkward_quantizers()), Target(narrow_index_limit=1)):
        assert "Index = i64" in kernel.members or kernel.name in ("reset_amax", "group_offsets")
        assert not compile_for(kernel, 90, ptx=True)[1]


@pytest.mark.parametrize("calls", [fp8_training, fp4_and_producers])
@pytest.mark.thorough(unless={"calls": [fp8_training]})
def test_quantizers_for_training_load_whole_vectors_and_use_no_local_memory_or_atomics(calls):
    for kernel in kernels_of(calls):
        ptx, log = compile_for(kernel, 90, ptx=True)
        assert not log
        assert b"ld.global.v4.b32" in ptx or kernel.name in ("dequantize", "sum_partials")
        assert not re.search(rb"\.local|\batom\.|\bred\.", ptx), kernel.name


def test_fp4_codes_come_from_products_that_keep_subnormal_numbers():
    """The emulator flushes nothing, so it cannot show this."""
    (kernel,) = kernels_of(lambda: ca.identity.quantize(zeros(4, 64, dtype="f4"), format=ca.MXFP4()))
    assert set(re.findall(rb"\bmul\S*\.f32", compile_for(kernel, 90, ptx=True)[0])) == {b"mul.rn.f32"}


def live_rows():
    x, y, keep = zeros(4, 64, 512), zeros(4, 64, 256), {"row_counts": zeros(4, dtype="i4"), "padding": "keep"}
    ca.swiglu(x, bias=zeros(4, 512), out=y, **keep)
    ca.swiglu.backward(y, x, row_scale=zeros(4, 64), out=ca.Grads(x=x), **keep)
    out = ca.Quantized(zeros(4, 64, 256, dtype="u1"), zeros(4, 64, 2, dtype="f4"))
    ca.swiglu.quantize(x, format=ca.FP8(), out=out, **keep)
    out = ca.Quantized(zeros(4, 64, 14336, dtype="u1"), zeros(4, 64, 1, dtype="f4"))
    ca.identity.quantize(zeros(4, 64, 14336), format=ca.FP8(block="row"), out=out, **keep)


def windows():
    x = zeros(512, 4096).T
    ca.swiglu(x, order="K")
    ca.swiglu.backward(zeros(4096, 256), x, bias=zeros(512))
    ca.identity.quantize(x, format=ca.FP8())
    ca.identity.quantize(x, format=ca.FP8(block="row"))


def short_rows():
    x, dy, scale = zeros(1 << 18, 34), zeros(1 << 18, 17), zeros(1 << 18)
    ca.swiglu(x, row_scale=scale)
    ca.swiglu.backward(dy, x, row_scale=scale, bias=zeros(34))


def other_layouts():
    x, sizes = zeros(640, 64), zeros(600, dtype="i8")
    ca.silu.backward(x, x, bias=zeros(600, 64), group_sizes=sizes, out=ca.Grads(x=zeros(640, 64)), padding="keep")
    ca.snake(x, alpha=zeros(600, 1), group_sizes=sizes, out=x, padding="keep")
    ca.silu.quantize(zeros(256, 17001), format=ca.FP8(block="row"))
    x = zeros(3, 34, 7, dtype="f8").swapaxes(1, 2)
    ca.swiglu.backward(x[..., :17], x, row_counts=sizes[:3], interleave=1, order="K", return_output=True)


@pytest.mark.parametrize("calls", [live_rows, windows, short_rows])
def test_layouts_compile_to_whole_vectors_without_local_memory_or_atomics(calls):
    for kernel in kernels_of(calls):
        ptx, log = compile_for(kernel, 90, ptx=True)
        assert not log
        assert b"ld.global.v4.b32" in ptx or kernel.name == "sum_partials"
        assert not re.search(rb"\.local|\batom\.|\bred\.", ptx)


@pytest.mark.parametrize(("architecture", "target"), [(75, Target()), (120, Target(narrow_index_limit=1))])
@pytest.mark.thorough(unless={"architecture": [120]})
def test_other_layouts_compile_without_a_warning(architecture, target):
    for kernel in kernels_of(other_layouts, target):
        assert not compile_for(kernel, architecture)[1]


def deltanet_main_job():
    x, weight, heads = zeros(1, 512, 4096), zeros(4096, 4), zeros(512, 32, 128)
    state = zeros(8, 3, 4096)
    ca.causal_conv1d(zeros(8, 1, 4096), weight, history=state, history_out=state)
    for op, arrays, more in [
        (ca.causal_conv1d, (x, weight, zeros(4096)), {}),
        (ca.causal_conv1d, (x, weight), {"cu_seqlens": zeros(9, dtype="i4"), "history": state}),
        (ca.l2_norm, (heads,), {}),
        (ca.gated_rms_norm, (heads, heads, zeros(128)), {}),
        (ca.decay_gate, (x, zeros(32, dtype="f4"), zeros(4096, dtype="f4")), {}),
    ]:
        op.backward(op(*arrays, **more), *arrays, **more)


def deltanet_others():
    x, wide = zeros(2, 5, 37, dtype="f8"), zeros(2, 20001, dtype="f2")
    ca.causal_conv1d.backward(x, x, zeros(8, 37).T, history=zeros(2, 7, 37), activation=None, return_output=True)
    ca.causal_conv1d(x, zeros(37, 1), return_history=True)
    ca.gated_rms_norm.backward(wide, wide, wide, wide[0], activation=ca.gelu, return_output=True)
    ca.l2_norm(x)
    ca.decay_gate.backward(x, x, zeros(37), return_output=True)


@pytest.mark.parametrize(
    ("calls", "architecture"), [(deltanet_main_job, 75), (deltanet_main_job, 120), (deltanet_others, 90)]
)
@pytest.mark.thorough(unless={"architecture": [90]})
def test_deltanet_compiles_without_a_warning(calls, architecture):
    test_compiles_without_a_warning(calls, architecture)


def norms_of_every_layout():
    x, huge, transposed = zeros(600, 4, 2048), zeros(1, 1 << 17), zeros(4096, 256).T
    ca.gated_rms_norm.backward(x, x, x, x[0], gate_before_norm=True)
    ca.rms_norm(x.reshape(-1, 8192), zeros(8192))
    ca.l2_norm(huge)
    ca.rms_norm.backward(transposed.T, zeros(256, 4096).T, zeros(256))
    ca.rms_norm.backward(zeros(256, 4096), transposed, zeros(4096))


@pytest.mark.parametrize("architecture", [75, 90])
@pytest.mark.thorough(unless={"architecture": [75]})
def test_wide_grouped_and_transposed_norms_compile_without_a_warning(architecture):
    test_compiles_without_a_warning(norms_of_every_layout, architecture)


def test_deltanet_compiles_with_64_bit_indices():
    for kernel in kernels_of(deltanet_others, Target(narrow_index_limit=1)):
        assert "Index = i64" in kernel.members
        assert not compile_for(kernel, 90, ptx=True)[1]


def test_deltanet_uses_no_local_memory_or_atomics():
    for kernel in kernels_of(deltanet_main_job):
        assert not re.search(r"\.local|\batom\.|\bred\.", compile_for(kernel, 90, ptx=True)[0].decode()), kernel.name


def conv_serving_main_job():
    x, weight, slots = zeros(2, 64, 4096).transpose(0, 2, 1), zeros(64, 4), zeros(64, dtype="i4")
    ca.causal_conv1d.backward(ca.causal_conv1d(x, weight, order="K"), x, weight, order="K")
    pool = zeros(80, 4096, 3).transpose(0, 2, 1)
    ca.causal_conv1d(zeros(64, 1, 4096), zeros(4096, 4), history=pool, history_out=pool, slots=slots, rewind=slots)
    ca.causal_conv1d(x, weight, history=zeros(2, 512, 64), return_history=True)


def conv_serving_others():
    x, weight, state = zeros(1, 3, 37, dtype="f2").transpose(0, 2, 1), zeros(3, 2), zeros(2, 2, 3, dtype="f8")
    counts = {"has_history": zeros(2, dtype="?"), "rewind": zeros(2, dtype="i8"), "cu_seqlens": zeros(3, dtype="i4")}
    ca.causal_conv1d.backward(x, x, weight, history=state, dhistory_out=state, **counts, order="K")
    ca.causal_conv1d.backward(x[:, :9], x[:, :9], weight, sequence_ids=zeros(1, 9, dtype="i8"))
    ca.causal_conv1d(x, weight[:, :1], sequence_ids=zeros(1, 37, dtype="i4"))


@pytest.mark.parametrize(("calls", "architecture"), [(conv_serving_main_job, 75), (conv_serving_others, 90)])
@pytest.mark.thorough(unless={"architecture": [90]})
def test_conv_for_serving_compiles_without_a_warning(calls, architecture):
    test_compiles_without_a_warning(calls, architecture)


def test_conv_for_serving_moves_vectors_and_uses_no_local_memory_or_atomics():
    for kernel in kernels_of(conv_serving_main_job):
        ptx = compile_for(kernel, 90, ptx=True)[0].decode()
        assert not re.search(r"\.local|\batom\.|\bred\.", ptx), kernel.name
        assert kernel.name == "sum_partials" or re.search(r"st\.global\.v[24]\.b32", ptx), kernel.name


def routing_main_job():
    routing, x, probs = ca.route(zeros(2048, 8, dtype="i8"), 128), zeros(2048, 512), zeros(2048, 8, dtype="f4")
    ca.combine.backward(x, ca.permute(x, routing), routing, probs, return_output=True)


def routing_others():
    routing, x = ca.route(zeros(3, 5, dtype="i4").T, 7, 3), zeros(5, 3, 9, dtype="f8")
    ca.permute.backward(ca.permute(x, routing), x, routing)


@pytest.mark.parametrize("architecture", [75, 120])
@pytest.mark.parametrize("calls", [routing_main_job, routing_others])
@pytest.mark.thorough(cover=True)
def test_routing_compiles_without_a_warning(calls, architecture):
    test_compiles_without_a_warning(calls, architecture)


def test_routing_uses_no_local_memory_and_no_atomics_but_counts_in_shared_memory():
    for kernel in kernels_of(routing_main_job):
        ptx = compile_for(kernel, 90, ptx=True)[0].decode()
        assert not re.search(r"\.local|\b(atom|red)\.(?!shared\.add\.[su]32)", ptx), kernel.name


def defined_functions():
    m = ca.math
    functions = [getattr(m, name) for name in m.__all__ if name not in ("minimum", "maximum", "where")]

    def everything(x, p):
        chosen = m.where((x > 0) & ~(x >= p) | (x == 3), m.minimum(x, p), m.maximum(x, -1))
        return sum(function(x) for function in functions) + chosen / x**p

    def oddities(x, unused):
        return m.where(True, m.sqrt(1e-44), 1e-60) + m.exp(1) / 0

    for op, dtype in [
        (ca.define("everything", everything, p=2), "f4"),
        (ca.define("everything", everything, p=2).gated(), "f8"),
        (ca.define("oddities", oddities, unused=1), "f4"),
    ]:
        op.backward(zeros(2, 1 if op.is_gated else 2), zeros(2, 2, dtype=dtype), return_output=True)


def learning_main_job():
    x, column, one = zeros(512, 2048), zeros(2048, dtype="f4"), zeros(1, dtype="f4")
    ca.leaky_relu.backward(x, x, slope=one)
    ca.xielu.backward(x, x, alpha_p=column, alpha_n=one)
    ca.snake.backward(x, x, alpha=column, beta=column)


def learning_others():
    m, x, sizes = ca.math, zeros(4, 32), zeros(3, dtype="i4")
    odd = ca.define("odd", lambda x, up, p, q: m.where(p > 0, m.cos(x * up) / p, m.sin(q) + x / 0), p=1, q=2)
    odd.backward(x, x, x, p=zeros(3, 1), group_sizes=sizes, limit=2, return_output=True)
    odd(zeros(4, 32, dtype="f8"))
    ca.define("first", lambda x, up: x)(x)
    ca.situ_glu.quantize(x, gate_cap=zeros(3, 16), up_cap=zeros(), group_sizes=sizes, format=ca.FP8())


@pytest.mark.parametrize(("calls", "architecture"), [(learning_main_job, 75), (learning_others, 90)])
@pytest.mark.thorough(unless={"architecture": [90]})
def test_parameters_and_two_inputs_compile_without_a_warning(calls, architecture):
    test_compiles_without_a_warning(calls, architecture)


def test_gradients_of_parameters_need_no_division_atomics_or_local_memory():
    for kernel in kernels_of(learning_main_job):
        # What comes before the entry is the sine of large angles, which is out of line.
        ptx = compile_for(kernel, 90, ptx=True)[0].decode().partition(".entry")[2]
        assert "ld.global" in ptx
        assert not re.search(r"\.local|\batom\.|\bred\.|\bdiv\.\S*f32", ptx), kernel.name


@pytest.mark.parametrize("architecture", [75, 80, 90, 120])
@pytest.mark.parametrize("calls", [main_job, awkward_layouts, every_function, defined_functions])
@pytest.mark.thorough(cover=True)
def test_compiles_without_a_warning(calls, architecture):
    for kernel in kernels_of(calls):
        cubin, log = compile_for(kernel, architecture)
        assert cubin.startswith(b"\x7fELF")
        assert not log


def test_64_bit_indices_compile():
    for kernel in kernels_of(main_job, Target(narrow_index_limit=1)):
        assert "Index = i64" in kernel.members
        assert not compile_for(kernel, 90)[1]


def test_main_job_moves_whole_vectors_and_uses_no_local_memory_or_atomics():
    for kernel in kernels_of(main_job)[:3]:
        ptx = compile_for(kernel, 90, ptx=True)[0].decode()
        assert "ld.global.v4.b32" in ptx
        assert "st.global.v4.b32" in ptx
        assert not re.search(r"\.local|\batom\.|\bred\.|\.u16 %r\d+, \[", ptx)
