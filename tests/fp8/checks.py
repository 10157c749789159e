"""Quantises on a back end and holds the result to the reference."""

import numpy as np
import pytest

import cupy_act as ca
from tests.fp8 import reference
from tests.fp8.reference import CODES
from tests.support.backends import CuPy, Torch
from tests.support.bounded import SINGLE, Bounded
from tests.support.cases import BF16, F32, SWIGLU, inputs, normal
from tests.support.checks import assert_results, backward, by_name, without_dy
from tests.support.compare import assert_within, ulp
from tests.support.reference import live_rows_and_experts

BLOCKS, ROW, TENSOR = ca.FP8(), ca.FP8(block="row"), ca.FP8(block="tensor")
COLUMN_MAJOR, MX, SWIZZLED = ca.FP8(scale_layout="column_major"), ca.MXFP8(), ca.MXFP8(scale_layout="swizzled")
SQUARE, PACKED = ca.FP8(block=(128, 128)), ca.FP8(block=32, pow2=True, scale_layout="packed")
MXFP4, NVFP4 = ca.MXFP4(), ca.NVFP4()

FORMATS = {
    "128": BLOCKS,
    "64-e5m2": ca.FP8("e5m2", 64),
    "32-pow2": ca.FP8(block=32, pow2=True),
    "column_major": COLUMN_MAJOR,
    "row": ROW,
    "row-e5m2-pow2": ca.FP8("e5m2", "row", pow2=True),
    "tensor": TENSOR,
    "tensor-e5m2-pow2": ca.FP8("e5m2", "tensor", pow2=True),
    "mx-e5m2": ca.MXFP8("e5m2"),
    "swizzled": SWIZZLED,
    "square": SQUARE,
    "square-e5m2-pow2": ca.FP8("e5m2", (128, 128), pow2=True),
    "packed": PACKED,
    "packed-128-e5m2": ca.FP8("e5m2", pow2=True, scale_layout="packed"),
    "mxfp4": MXFP4,
    "mxfp4-down-swizzled": ca.MXFP4("swizzled", "down"),
    "nvfp4": NVFP4,
    "nvfp4-swizzled": ca.NVFP4("swizzled"),
}
DENSE = [name for name, format in FORMATS.items() if format.scale_layout not in ("column_major", "packed")]  # for JAX
FILL = 0x33


def _marks(name, kernel_paths):
    return [pytest.mark.kernel_path] * (name in kernel_paths)


def on_formats(*names, kernel_paths=()):
    cases = [pytest.param(FORMATS[name], id=name, marks=_marks(name, kernel_paths)) for name in names or FORMATS]
    return pytest.mark.parametrize("format", cases)


def pair_of(names):
    """The two formats of "format+transposed". A format alone is paired with None."""
    first, _, second = names.partition("+")
    return FORMATS[first], FORMATS[second] if second else None


def on_pairs(*pairs, kernel_paths=()):
    cases = [pytest.param(*pair_of(pair), id=pair, marks=_marks(pair, kernel_paths)) for pair in pairs]
    return pytest.mark.parametrize(("format", "transposed"), cases)


on_each_kernel = on_formats("128", "swizzled", "row", "tensor")


def usual(rows=(5,), width=200):
    """Most tests take this call, which keeps the kernels to compile few."""
    return inputs(SWIGLU, (*rows, width), BF16, scale=F32)


def uneven(shape, dtype=BF16, seed=0):
    """Rows and groups of columns differ in size, so that even a power of two shows when it is in the wrong place."""
    random = np.random.default_rng(seed)
    exponents = random.integers(-3, 4, (*shape[:-1], 1)) + random.integers(-3, 4, shape[-1]).repeat(16)[: shape[-1]]
    return np.ldexp(normal(shape, F32, seed), exponents).astype(dtype)


def live_rows(arrays):
    padding = {name: arrays.get(name) for name in ("row_mask", "group_sizes", "row_counts")}
    return live_rows_and_experts(arrays["x"].shape, **padding)[0]


def poisoned(arrays):
    """NaN in the padding rows."""
    padding = ~live_rows(arrays)
    for name in arrays.keys() & {"x", "up", "dy", "row_scale"}:
        if arrays[name].ndim:
            arrays[name].reshape(len(padding), -1)[padding] = np.nan
    return arrays


def put_codes(backend, codes):
    return backend.put(codes.view(np.uint8) if isinstance(backend, CuPy) and codes.itemsize == 1 else codes)


def get_codes(backend, data, dtype="e4m3"):
    """`data` must have the framework's float8 dtype, or be uint8 in CuPy."""
    wanted = "uint8" if isinstance(backend, CuPy) else CODES[dtype].name
    assert str(data.dtype).removeprefix("torch.") == wanted
    return backend.get(data.view(backend.torch.uint8) if isinstance(backend, Torch) else data).view(CODES[dtype])


def download(backend, q):
    """data, scale and amax."""
    assert isinstance(q, ca.Quantized)
    data = backend.get(q.data) if reference.is_fp4(q.format) else get_codes(backend, q.data, q.format.dtype)
    scale = get_codes(backend, q.scale) if reference.is_nv(q.format) else backend.get(q.scale)
    return data, scale, None if q.amax is None else backend.get(q.amax)


def strides_of(array):
    """In elements."""
    return array.stride() if hasattr(array, "stride") else tuple(step // array.itemsize for step in array.strides)


def tensor_scale(backend, q):
    return None if q.tensor_scale is None else backend.get(q.tensor_scale)


def parts(backend, q):
    """Every array of a result, on the host."""
    found = dict(zip(("data", "scale", "amax"), download(backend, q), strict=True))
    found["tensor_scale"] = tensor_scale(backend, q)
    if q.transposed is not None:
        found |= {f"transposed.{name}": array for name, array in parts(backend, q.transposed).items()}
    return {name: array for name, array in found.items() if array is not None}


class Buffers:
    """An `out` on a back end, each of whose bytes is FILL, and the host views under it."""

    def __init__(self, backend, shape, format, transposed=None, layout=lambda array: array):
        self.backend, self.layout, self.views = backend, layout, []
        other = transposed and self._quantized(transposed, (*shape[:-2], shape[-1], shape[-2]))
        self.out = self._quantized(format, shape, transposed=other)

    def _filled(self, shape, dtype):
        array = np.full(np.prod(shape, dtype=int) * dtype.itemsize, FILL, np.uint8).view(dtype).reshape(shape)
        array = self.layout(array) if shape else array
        if isinstance(self.backend, Torch) and any(stride < 0 for stride in array.strides):
            array = array.copy()  # PyTorch has no negative strides
        self.views.append(array)
        return put_codes(self.backend, array)

    def _quantized(self, format, shape, **more):
        if reference.is_nv(format):
            more["tensor_scale"] = self._filled((), F32)
        data = self._filled(reference.data_shape(format, shape), reference.data_dtype(format))
        scale = self._filled(reference.scale_shape(format, shape), reference.scale_dtype(format))
        return ca.Quantized(data, scale, **more)

    def assert_returned(self, q):
        for got, given in ((q, self.out), (q.transposed, self.out.transposed)):
            for name in ("data", "scale", "tensor_scale") if given else ():
                assert getattr(got, name) is getattr(given, name), name


def quantize(backend, op, arrays, format, quant_scale=None, **keywords):
    given = backend.put_all(without_dy(arrays))
    x, up = given.pop("x"), given.pop("up", None)
    return op.quantize(x, up, format=format, quant_scale=backend.put(quant_scale), **given, **keywords)


def assert_of(backend, q, y, quant_scale=None, **padding):
    """One direction of `q` against the Bounded y."""
    given = None
    if quant_scale is not None and reference.takes_a_scale(q.format):
        given = float(np.asarray(quant_scale).reshape(()))
    found = download(backend, q)
    reference.assert_quantized(q.format, *found, y, tensor_scale=tensor_scale(backend, q), given=given, **padding)


def _assert_both_directions(backend, q, y, arrays, quant_scale, options):
    assert_of(backend, q, y, quant_scale, live=live_rows(arrays), keeps=options.get("padding") == "keep")
    if q.transposed is not None:
        has_squares = reference.is_square(q.format) or reference.is_square(q.transposed.format)
        if backend.runs_kernels and arrays["x"].itemsize <= 2 and not has_squares:
            y = reference.perhaps_in_bfloat16(y)
        assert q.transposed.transposed is None
        assert_of(backend, q.transposed, y.rearranged(lambda array: array.swapaxes(-1, -2)), quant_scale)


def assert_formats(q, format, transposed=None):
    assert (q.format, q.transposed and q.transposed.format) == (format, transposed)


def assert_right(backend, q, subject, arrays, quant_scale=None, **options):
    _assert_both_directions(backend, q, subject.expected(arrays, **options)["y"], arrays, quant_scale, options)


def check(backend, subject, arrays, format, quant_scale=None, transposed=None, buffers=None, **options):
    out = buffers and buffers.out
    q = quantize(backend, subject.op, arrays, format, quant_scale, transposed=transposed, out=out, **options)
    assert_formats(q, format, transposed)
    assert_right(backend, q, subject, arrays, quant_scale, **options)
    backend.assert_unwritten(but=buffers.views if buffers else ())
    return q


def assert_gradients(backend, grads, subject, arrays, quant_scale=None, **options):
    """dx and dup are quantised, and the others are as accurate as without a format."""
    expected, results = subject.expected(arrays, **options), by_name(grads)
    for name in results.keys() & {"x", "up"}:
        _assert_both_directions(backend, results.pop(name), expected[name], arrays, quant_scale, options)
    assert_results({name: backend.get(array) for name, array in results.items()}, expected, arrays)


def check_backward(
    backend, subject, arrays, format, transposed=None, quant_scale=None, *, wrt=None, return_output=False, **options
):
    formats = {"format": format, "transposed": transposed, "quant_scale": backend.put(quant_scale)}
    grads = backward(backend, subject.op, arrays, wrt=wrt, return_output=return_output, **formats, **options)
    wanted = set(subject.expected(arrays, **options)) - {"y"} if wrt is None else set(wrt)
    assert set(by_name(grads)) == wanted | ({"y"} if return_output else set())
    for name in wanted & {"x", "up"}:
        assert_formats(getattr(grads, name), format, transposed)
    assert_gradients(backend, grads, subject, arrays, quant_scale, **options)
    backend.assert_unwritten()
    return grads


def check_exactly(backend, x, format):
    """`identity` has no arithmetic to allow for."""
    q = ca.identity.quantize(backend.put(x), format=format)
    assert_of(backend, q, Bounded.load(x, SINGLE))
    return download(backend, q)


def stored_values(backend, q):
    """What the bytes mean, by the reference."""
    return reference.dequantized(q.format, *download(backend, q)[:2], tensor_scale(backend, q))


def assert_dequantizes(backend, q):
    y, exact = backend.get(q.dequantize()), stored_values(backend, q)
    assert y.dtype == np.float32
    assert_within(y, exact, ulp(exact, np.float32) / 2, "dequantize")
    if q.transposed is not None:
        assert_dequantizes(backend, q.transposed)
