"""The hand-written headers, built for the CPU: each is its catalogue expression, and math.cuh keeps its bounds."""

import ctypes
import functools

import numpy as np
import pytest

from cupy_act._core.catalogue import CATALOGUE
from cupy_act._core.functions import function_of, surface_of
from cupy_act._core.plan import Kernel
from cupy_act._cuda.source import entry_name, source_of
from tests.emulator.compiler import KERNEL, build, scheduler, twin_header
from tests.support.compare import assert_within

KINKS = [-3, -1e-6, -0.0, 0, 3, 6, 10]
EXPORT = """
extern "C" void {name}(const {type}* p, const {type}* a, {type}* out, int count) {{
  for (int i = 0; i < count; ++i) {{
    auto f = {call};
    out[i] = f.value, out[count + i] = f.slope;
  }}
}}
"""


@functools.cache
def library():
    """All in one, since starting the compiler costs more than they do."""
    parts = []
    for key in CATALOGUE:
        header, generated = function_of(key), surface_of(key, ())
        given = ", ".join(f"p[{i}]" for i in range(len(header.parameters)))
        calls = {
            "header": f"{header.functor}<double>{{{given}}}(a[i])",
            "expression": f"{generated.functor}<double>::with({given})(a[i], 0, true)",
        }
        parts += header.cuda, generated.cuda
        parts += [EXPORT.format(name=f"{kind}_{key}", type="double", call=call) for kind, call in calls.items()]
    parts += [EXPORT.format(name=f"in_float_{f}", type="float", call=f"{f}(a[i])") for f in ("sine", "exp_minus_one")]
    kernel = Kernel("formula", "", 1, "\n".join(parts), (1, 1))
    source = source_of(kernel, twin_header).partition("struct Params")[0]
    assert entry_name(kernel) not in source
    scheduler()
    return ctypes.CDLL(build(source, KERNEL))


def curve(name, a, parameters=()):
    arrays = np.array(parameters, a.dtype), a, np.empty((2, a.size), a.dtype)
    getattr(library(), name)(*(ctypes.c_void_p(array.ctypes.data) for array in arrays), a.size)
    return arrays[2]


@pytest.mark.parametrize("key", CATALOGUE)
def test_a_header_is_its_expression(key):
    a = np.concatenate([np.linspace(-45, 45, 1801), KINKS, np.nextafter(KINKS, -99), np.nextafter(KINKS, 99), [np.nan]])
    defaults = [4 if value is None else value for value in CATALOGUE[key].parameters.values()]
    for parameters in (defaults, [1.7, 0.6, -0.9, -0.3][: len(defaults)]):
        header, expression = (curve(f"{kind}_{key}", a, parameters) for kind in ("header", "expression"))
        np.testing.assert_allclose(header, expression, rtol=1e-13, atol=2e-15)


def floats(largest):
    rng = np.random.default_rng(0)
    sizes = [rng.uniform(0, 8, 100_000), np.exp(rng.uniform(-80, np.log(largest), 200_000))]
    return np.concatenate([*sizes, *(-part for part in sizes), [0, np.nan]]).astype(np.float32)


def test_sine():
    a = np.concatenate([floats(3e38), (np.arange(170_000) * np.pi / 2).astype(np.float32)])
    (sine, cosine), exact = curve("in_float_sine", a), a.astype(np.float64)
    assert_within(sine, np.sin(exact), 3e-7 * np.abs(np.sin(exact)) + 2e-10)
    assert_within(cosine, np.cos(exact), 3e-7)


@np.errstate(over="ignore")
def test_exp_minus_one():
    a = np.concatenate([floats(87), np.float32([-3e38, -200, 200, 3e38, np.inf, -np.inf])])
    for got, function in zip(curve("in_float_exp_minus_one", a), (np.expm1, np.exp), strict=True):
        exact = function(a.astype(np.float64))
        assert_within(got, exact, np.where(np.isinf(exact), 0, 1e-6 * np.abs(exact) + 1e-38))
