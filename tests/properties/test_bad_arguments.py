"""Whatever takes the place of an argument, a call works or raises TypeError or ValueError, before any launch."""

import enum
import functools
import inspect

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import cupy_act as ca
from tests.emulator import emulating
from tests.properties import calls
from tests.properties.calls import pick
from tests.properties.search import copies, search
from tests.support.backends import BACKENDS
from tests.support.cases import BLEND, DTYPES

WORDS = ["", "x", "y", "bias", "keep", "e4m3", "float32", "int8", "row", "tensor", "swizzled", "before_bias", "silu"]
WORDS += ["packed", "down"]
ODD_DTYPES = [*DTYPES, "?", "i1", "u1", "i4", "i8", "u8", "c8", ">f4", ">i4", "g"]
NUMBERS = st.sampled_from([0, -1, 1, 2, 3, 2**31, 2**63, 10**400, 0.5, -0.0, 1e-320, 1e39, np.inf, np.nan, 1j, True])
OBJECTS = st.sampled_from(
    [None, ..., b"x", {}, {"x"}, object(), len, float, np.float32, np.int64(2), np.float16(2), ca.silu, ca.swiglu]
)
FORMATS = [ca.FP8(), ca.MXFP8(scale_layout="swizzled"), ca.FP8(block=(128, 128)), ca.MXFP4(), ca.NVFP4("swizzled")]
QUANTIZED = [ca.Quantized(1, 2), ca.Quantized(None, None, transposed=3), ca.Quantized(None, None, tensor_scale=0.5)]
RESULTS = st.sampled_from([*FORMATS, *QUANTIZED, ca.Grads(), *(ca.Grads(x=x) for x in (1, *QUANTIZED))])
ARRAYS = st.builds(np.ones, array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4), st.sampled_from(ODD_DTYPES))
SCALARS = NUMBERS | st.sampled_from(WORDS) | OBJECTS
JUNK = SCALARS | RESULTS | ARRAYS | st.lists(SCALARS | st.lists(NUMBERS, max_size=2), max_size=3) | st.tuples(SCALARS)


def near_miss(draw, array):
    kind = pick(draw, "dtype", "axis", "short", "flat", "negative")
    if kind == "dtype":
        return np.ones(array.shape, pick(draw, *ODD_DTYPES))
    if kind == "short" and array.ndim:
        return np.delete(array, slice(1), draw(st.integers(0, array.ndim - 1)))
    return (
        array[None]
        if kind == "axis"
        else array.ravel()
        if kind == "flat"
        else np.full_like(array, -1 if array.dtype.kind != "u" else 9)
    )


def routing_call(draw):
    if calls.sometimes(draw, 3):
        return ca.route, dict(zip(("expert_ids", "num_experts", "align"), calls.choices(draw), strict=True))
    case = calls.move(draw)
    return pick(draw, (case.op.__call__, case.inputs), (case.op.backward, dict(case.arrays)))


def valid_call(draw):
    """A function and its keywords."""
    family = pick(draw, *[calls.activation] * 2, calls.conv, calls.norm, calls.decay, calls.move, calls.producer)
    if family is calls.producer:
        case = family(draw)
        formats = calls.quantizing(draw, case.arrays["dy"].shape, may_transpose=False)
        return case.op.quantize, case.inputs | getattr(case, "keywords", {}) | formats
    if family is calls.move:
        return routing_call(draw)
    if family is calls.activation:
        subject, arrays, options = family(draw)
        op, method = subject.op, pick(draw, "__call__", "backward", "quantize")
        if method == "quantize" or (method == "backward" and calls.sometimes(draw)):
            options |= calls.quantizing(draw, arrays["dy"].shape)
    else:
        case = family(draw)
        op, arrays, options, method = case.op, case.arrays, case.keywords, pick(draw, "__call__", "backward")
    return getattr(op, method), {n: a for n, a in arrays.items() if n != "dy" or method == "backward"} | options


@functools.cache
def keywords_of(function):
    return [name for name, p in inspect.signature(function).parameters.items() if p.kind != p.VAR_KEYWORD]


@copies
@pytest.mark.parametrize("name", ["numpy", "emulated"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of casts, in making the junk
def test_a_call(name, copy):
    def check(draw):
        (function, keywords), backend, launches = valid_call(draw), BACKENDS[name](), []
        names = {*keywords, *keywords_of(function), "limit", "interleave", "out_dtype", "padding", "save_input"}
        for key in draw(st.lists(st.sampled_from(sorted(names)), min_size=1, max_size=2)):
            is_near = isinstance(keywords.get(key), np.ndarray) and calls.sometimes(draw)
            keywords[key] = near_miss(draw, keywords[key]) if is_near else draw(JUNK)
            hypothesis.note(f"{function} with {key}={keywords[key]!r}")
        with emulating() as gpu:
            gpu.load, gpu.launch = lambda _: 1, lambda *arguments: launches.append(arguments)
            try:
                function(**backend.put_all(keywords))
            except (TypeError, ValueError):
                assert not launches
                backend.assert_unwritten()

    search(check, 200)


@copies
def test_making_an_op_or_a_format(copy):
    options = ["alpha", "limit", "clamp_at", "offset", "interleave", "gate_first", "out_dtype", "padding", "save_input"]
    options.append("order")
    makers = [
        (ca.swiglu.with_options, options),
        (ca.situ_glu.with_options, ["gate_cap", "up_cap"]),
        (ca.xielu.with_options, ["alpha_p", "eps"]),
        (BLEND.op.with_options, ["t", "limit", "clamp_at"]),
        *((format, keywords_of(format)) for format in (ca.FP8, ca.MXFP8, ca.MXFP4, ca.NVFP4)),
    ]

    def check(draw):
        make, names = pick(draw, *makers)
        keywords = draw(st.dictionaries(st.sampled_from(names), JUNK, min_size=1, max_size=2))
        try:
            made = make(**keywords)
        except (TypeError, ValueError):
            return
        assert (made, hash(made)) == (make(**keywords), hash(make(**keywords)))

    search(check, 300)


def test_a_member_of_an_enum_of_strings_means_its_value():
    """`str()` of such a member is its name, which is no option's value."""
    word = enum.Enum("Word", {"KEEP": "keep", "EARLY": "before_bias", "WIDE": "e5m2"}, type=str)
    out = np.full((2, 1), 7.0)
    assert ca.relu(np.ones((2, 1)), row_mask=[1, 0], padding=word.KEEP, out=out).tolist() == [[1], [7]]
    assert ca.swiglu.with_options(clamp_at=word.EARLY) == ca.swiglu.with_options(clamp_at="before_bias")
    assert repr(ca.FP8(word.WIDE)) == repr(ca.FP8("e5m2"))
