"""An impossible direction, width or buffer is an error that says so, before any write."""

import dataclasses

import numpy as np
import pytest

import cupy_act as ca
from tests.fp8.checks import BLOCKS, MXFP4, NVFP4, PACKED, ROW, SQUARE, SWIZZLED, TENSOR, Buffers
from tests.fp8.steps import permute, permuting
from tests.support.cases import F32, normal

SHAPE = (6, 40)


def call(backend, method, shape, out, **keywords):
    x = backend.put(normal(shape))
    if method == "quantize":
        return ca.silu.quantize(x, out=out, **backend.put_all(keywords))
    return ca.silu.backward(x, x, out=ca.Grads(x=out), **backend.put_all(keywords))


def _case(error, message, shape=SHAPE, **keywords):
    return pytest.param(error, message, shape, keywords, id=f"{message}-{'-'.join(keywords)}")


on_each_method = pytest.mark.parametrize("method", ["quantize", "backward"])


@on_each_method
@pytest.mark.parametrize(
    ("error", "message", "shape", "keywords"),
    [
        _case(TypeError, "format", format="e4m3"),
        _case(TypeError, "format", format=None, transposed=BLOCKS),
        _case(TypeError, "transposed", format=BLOCKS, transposed=True),
        _case(TypeError, "transposed", format=BLOCKS, transposed=ca.NVFP4),
        _case(ValueError, "rank 2", (40,), format=BLOCKS, transposed=BLOCKS),
        _case(ValueError, "rank 2", (40,), format=SQUARE),
        _case(ValueError, "rank 2", (40,), format=PACKED),
        _case(ValueError, "rank 2", (2, 6, 40), format=BLOCKS, transposed=SWIZZLED),
        _case(ValueError, "rank 2", (2, 6, 40), format=ca.NVFP4("swizzled")),
        _case(ValueError, "even", (6, 41), format=MXFP4),
        _case(ValueError, "even", (), format=NVFP4),
        _case(ValueError, "even", (7, 40), format=BLOCKS, transposed=NVFP4),
        _case(ValueError, "quant_scale", format=MXFP4, quant_scale=1.0),
        _case(ValueError, "quant_scale", format=ROW, transposed=SQUARE, quant_scale=np.ones((), F32)),
        _case(ValueError, "quant_scale", format=NVFP4, quant_scale=np.ones(2, F32)),
        *(_case(ValueError, "quant_scale", format=NVFP4, quant_scale=t) for t in (0, -1, np.nan, 2.0**-121, 2.0**118)),
        _case(ValueError, "quant_scale", format=TENSOR, transposed=NVFP4, quant_scale=2.0**120),
        _case(ValueError, "keep", format=NVFP4, padding="keep"),
        _case(ValueError, "keep", format=SQUARE, padding="keep"),
    ],
)
def test_impossible_calls(backend, method, error, message, shape, keywords):
    width = [size // 2 if isinstance(keywords["format"], ca.MXFP4 | ca.NVFP4) else size for size in shape[-1:]]
    out = ca.Quantized(backend.put(np.ones((*shape[:-1], *width), np.uint8)), None)
    with pytest.raises(error, match=f"^silu: .*{message}"):
        call(backend, method, shape, out, **keywords)
    backend.assert_unwritten()


@on_each_method
@pytest.mark.parametrize(
    ("error", "format", "field", "wrong"),
    [
        (ValueError, MXFP4, "data", np.ones(SHAPE, np.uint8)),
        (TypeError, MXFP4, "data", np.ones((6, 20), F32)),
        (TypeError, NVFP4, "scale", np.ones((6, 3), F32)),
        (ValueError, NVFP4, "tensor_scale", np.ones(2, F32)),
        (TypeError, NVFP4, "tensor_scale", np.ones((), np.float16)),
        (ValueError, BLOCKS, "tensor_scale", np.ones((), F32)),
        (TypeError, PACKED, "scale", np.ones((6, 1), F32)),
        (ValueError, PACKED, "scale", np.ones((6, 2), np.int32)),
        (ValueError, SQUARE, "scale", np.ones((6, 1), F32)),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, ca.FP8 | ca.MXFP4 | ca.NVFP4) else None,
)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_impossible_buffers(backend, method, is_transposed, error, format, field, wrong):
    shape, formats = (SHAPE[::-1], (BLOCKS, format)) if is_transposed else (SHAPE, (format, BLOCKS))
    out, change = Buffers(backend, shape, *formats).out, {field: backend.put(wrong)}
    out = dataclasses.replace(
        out, **{"transposed": dataclasses.replace(out.transposed, **change)} if is_transposed else change
    )
    path = "out" + r"\.x" * (method == "backward") + r"\.transposed" * is_transposed
    with pytest.raises(error, match=rf"^silu: .*{path}\.{field}"):
        call(backend, method, shape, out, format=formats[0], transposed=formats[1])
    backend.assert_unwritten()


@on_each_method
def test_buffers_must_match_the_directions(backend, method):
    out = Buffers(backend, (8, 8), BLOCKS, BLOCKS).out
    with pytest.raises(ValueError, match=r"^silu: .*transposed"):
        call(backend, method, (8, 8), out, format=BLOCKS)
    with pytest.raises(TypeError, match=r"^silu: .*transposed"):
        call(backend, method, (8, 8), dataclasses.replace(out, transposed=out.data), format=BLOCKS, transposed=BLOCKS)
    twice = dataclasses.replace(out, transposed=ca.Quantized(out.data, None))
    with pytest.raises(ValueError, match=r"^silu: .*overlap"):
        call(backend, method, (8, 8), twice, format=BLOCKS, transposed=BLOCKS)
    backend.assert_unwritten()


def test_the_buffer_of_dx_is_quantized_only_with_a_format(backend):
    with pytest.raises(TypeError, match=r"^silu: .*out\.x.*Quantized"):
        call(backend, "backward", SHAPE, backend.put(normal(SHAPE, seed=1)), format=BLOCKS)
    with pytest.raises(TypeError, match=r"^silu: .*out\.x"):
        call(backend, "backward", SHAPE, Buffers(backend, SHAPE, BLOCKS).out)
    with pytest.raises(TypeError, match=r"^silu: format"):
        call(backend, "backward", SHAPE, None, quant_scale=1.0)
    backend.assert_unwritten()


@pytest.mark.parametrize("name", ["permute", "rms_norm", "gated_rms_norm"])
@pytest.mark.parametrize(
    ("error", "message", "keywords"),
    [
        (TypeError, "format", {"format": None}),
        (ValueError, "even", {"format": MXFP4}),
        (ValueError, "quant_scale", {"format": BLOCKS, "quant_scale": 2}),
        (ValueError, r"out\.data", {"format": BLOCKS}),
    ],
)
def test_permute_and_the_norms(backend, name, error, message, keywords):
    given = backend.put_all(permuting(width=41))
    keywords = keywords | {"out": ca.Quantized(backend.put(np.ones((3, 41), np.uint8)), None)}
    with pytest.raises(error, match=f"^{name}: .*{message}"):
        if name == "permute":
            permute(given, **keywords)
        else:
            getattr(ca, name).quantize(*[given["x"]] * (1 + name.startswith("gated")), **keywords)
    backend.assert_unwritten()


@pytest.mark.parametrize(
    ("format", "field", "wrong"),
    [
        (NVFP4, "tensor_scale", None),
        (NVFP4, "tensor_scale", np.ones(3, F32)),
        (NVFP4, "scale", np.ones((6, 3), F32)),
        (MXFP4, "scale", np.ones((6, 1), np.uint8)),
        (MXFP4, "data", np.ones((6, 20), F32)),
        (PACKED, "scale", np.ones((6, 2), np.int32)),
        (SQUARE, "scale", np.ones((6, 1), F32)),
    ],
)
def test_dequantize_checks_its_parts(backend, format, field, wrong):
    q = dataclasses.replace(Buffers(backend, SHAPE, format).out, format=format, **{field: backend.put(wrong)})
    with pytest.raises((TypeError, ValueError), match=f"^dequantize: .*{field}"):
        q.dequantize()
