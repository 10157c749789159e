"""The forward pass in both directions, and blocks of 128 x 128."""

import numpy as np
import pytest

import cupy_act as ca
from cupy_act._core.plan import Target
from tests.emulator import emulating
from tests.fp8 import checks, reference
from tests.fp8.cases import groups, on_calls
from tests.fp8.checks import BLOCKS, FORMATS, NVFP4, SQUARE, TENSOR, check, on_pairs, parts, poisoned, uneven, usual
from tests.routing.cases import random_ids
from tests.support.backends import Emulated
from tests.support.cases import BF16, F32, SILU, SWIGLU, describe, inputs
from tests.support.compare import assert_same_bits

MIXED = ("128+row", "row+128", "tensor+mxfp4", "mxfp4+tensor", "square+32-pow2", "swizzled+square", "row+nvfp4")


@on_pairs(
    *(f"{name}+{name}" for name in FORMATS),
    *MIXED,
    kernel_paths=("column_major+column_major", "swizzled+swizzled", "row+row", "nvfp4+nvfp4"),
)
def test_every_format(backend, format, transposed):
    backend.poison_pool()
    q = check(backend, SWIGLU, usual((134,), 168), format, transposed=transposed)
    assert checks.strides_of(q.transposed.data) == (q.transposed.data.shape[1], 1)
    checks.assert_dequantizes(backend, q)


@on_pairs("128+128", "swizzled+mxfp4", "square+square", "row+row", "nvfp4+tensor")
@pytest.mark.bridge
@pytest.mark.thorough(one_in=2)
def test_the_other_frameworks(framework, format, transposed):
    subject, arrays, options = groups()
    checks.assert_dequantizes(framework, check(framework, subject, arrays, format, transposed=transposed, **options))


@on_calls(
    {
        "masked": "128+128 row+row packed+mxfp4 nvfp4+nvfp4-swizzled square packed",
        "groups": "mx-e5m2+mx-e5m2 column_major+row tensor+tensor square+square nvfp4",
        "slabs": "column_major+column_major row+row square+square tensor+packed mxfp4",
        "parameters": "128+64-e5m2 square+row",
        "defined": "mxfp4+128 row+tensor square",
        "shifted_doubles": "32-pow2+nvfp4 row+row square+square",
        "column_major": "128+128 square+mxfp4",
    },
    kernel_paths=("groups-square+square",),
)
def test_ops_options_layouts_and_padding(backend, call, format, transposed):
    """The padding rows hold NaN, which would show in any column's scale that it reached."""
    subject, arrays, options = call()
    backend.poison_pool()
    check(backend, subject, arrays, format, transposed=transposed, **options)


@on_pairs("column_major+column_major", "square+square", "row+row")
@pytest.mark.parametrize("shape", [(1, 1), (127, 129), (128, 128), (257, 8), (3, 1040), (384, 256)], ids=describe)
def test_sizes_around_the_tiles(backend, format, transposed, shape):
    arrays = usual(shape[:1], shape[1])
    arrays["x"][-1, [shape[1] - 1, -1]] = 30  # the amax of both directions is in the very last corner
    backend.poison_pool()
    check(backend, SWIGLU, arrays, format, transposed=transposed)


@on_pairs("column_major+column_major", "square+square", "row+row", "nvfp4+nvfp4")
@pytest.mark.parametrize("shape", [(0, 168), (6, 0), (0, 0), (0, 6, 168), (2, 0, 168)], ids=describe)
def test_nothing_to_quantize(backend, format, transposed, shape):
    """A row without columns still has a scale, in either direction."""
    backend.poison_pool()
    q = check(backend, SWIGLU, usual(shape[:-1], shape[-1]), format, transposed=transposed)
    checks.assert_dequantizes(backend, q)


@on_pairs("tensor+tensor", "nvfp4+tensor", "128+nvfp4", "tensor+row", "tensor-e5m2-pow2+tensor")
@pytest.mark.parametrize("given", [0.02, np.array(0.003, F32)], ids=["number", "array"])
def test_a_given_scale_serves_each_format_that_takes_one(backend, format, transposed, given):
    check(backend, SWIGLU, usual((134,), 168), format, given, transposed)


@on_pairs("column_major+column_major", "mxfp4+packed", "row+row", "square+square", "nvfp4+nvfp4")
def test_each_direction_is_what_a_call_of_its_own_gives(backend, format, transposed):
    x = uneven((134, 168))
    both = ca.identity.quantize(backend.put(x), format=format, transposed=transposed)
    apart = [ca.identity.quantize(backend.put(a), format=f) for a, f in ((x, format), (x.T.copy(), transposed))]
    for together, alone in zip((both, both.transposed), apart, strict=True):
        assert checks.strides_of(together.scale) == checks.strides_of(alone.scale)
        for name, expected in parts(backend, alone).items():
            assert_same_bits(parts(backend, together)[name], expected, name)


def test_square_blocks_are_the_same_in_both_directions(backend):
    found = parts(backend, check(backend, SWIGLU, usual((134,), 168), SQUARE, transposed=SQUARE))
    for name in ("data", "scale"):
        assert_same_bits(found[f"transposed.{name}"], found[name].T, name)


@on_pairs("column_major+column_major", "swizzled+swizzled", "square+square", "row+row", "packed+mxfp4", "tensor+nvfp4")
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_stays_so_and_spoils_only_its_scales(backend, format, transposed, bad):
    x = uneven((134, 168))
    spoiled = x.copy()
    spoiled[131, 133] = spoiled[2, 7] = bad
    clean, q = (ca.identity.quantize(backend.put(a), format=format, transposed=transposed) for a in (x, spoiled))
    hit = ~np.isfinite(spoiled.astype(F32))
    for got, expected, where in ((q, clean, hit), (q.transposed, clean.transposed, hit.T)):
        y = checks.stored_values(backend, got)
        assert not np.isfinite(y[where]).any()
        assert not np.isfinite(backend.get(got.dequantize())[where]).any()
        if not reference.has_one_scale(got.format):
            apart = reference.per_column(got.format, reference.amax(got.format, 1.0 * where), y.shape[1]) == 0
            assert_same_bits(y[apart], checks.stored_values(backend, expected)[apart])


def test_a_nan_with_only_low_bits_survives_the_rounding_to_bfloat16(backend):
    """Adding half a unit would carry the second into the sign, and cutting would turn the first into infinity."""
    arrays = usual((134,), 168)
    arrays["row_scale"][[3, 130]] = np.array([0x7F800001, 0x7FFFFFFF], np.uint32).view(F32)
    q = checks.quantize(backend, ca.swiglu, arrays, TENSOR, 0.5, transposed=TENSOR)
    assert np.array_equal(np.isnan(checks.stored_values(backend, q.transposed)).all(0), np.isnan(arrays["row_scale"]))


def test_y_may_be_beyond_the_range_of_float16(backend):
    x = np.full((6, 40), 300, np.float16)
    check(backend, SWIGLU, {"x": x, "dy": x[:, :20]}, BLOCKS, transposed=BLOCKS)


@on_pairs("128+128", "row+row", "nvfp4+nvfp4")
def test_every_row_is_padding(backend, format, transposed):
    arrays = poisoned(inputs(SILU, (130, 40), BF16) | {"group_sizes": np.zeros(3, np.int64)})
    q = check(backend, SILU, arrays, format, transposed=transposed)
    assert not backend.get(q.transposed.dequantize()).any()


@pytest.mark.parametrize("format", [BLOCKS, SQUARE], ids=["128", "square"])
def test_aligned_routing_keeps_each_expert_s_blocks_to_itself(backend, format):
    routing = ca.route(backend.put(random_ids(170, 3, 3)), 3, align=128)
    rows = ca.permute(backend.put(uneven((170, 40))), routing)
    q = ca.identity.quantize(rows, group_sizes=routing.group_sizes, format=format, transposed=format)
    together, sizes = parts(backend, q.transposed), backend.get(routing.group_sizes)
    assert sizes.max() > 128
    for start, own in zip(np.cumsum(sizes) - sizes, np.split(backend.get(rows), np.cumsum(sizes)), strict=False):
        alone = parts(backend, ca.identity.quantize(backend.put(own.T.copy()), format=format))
        assert_same_bits(together["data"][:, start : start + len(own)], alone["data"])
        assert_same_bits(together["scale"][:, start // 128 : (start + len(own)) // 128], alone["scale"])


def test_nothing_is_transposed_unless_asked_for():
    q = ca.identity.quantize(uneven((2, 16)), format=NVFP4)
    assert (q.transposed, ca.identity.quantize(uneven((2, 16)), format=TENSOR).tensor_scale) == (None, None)


def test_the_rows_of_a_transposed_copy_may_need_wider_numbers_than_x_s():
    """x has 6 rows of 40, and the copy has 120 rows."""
    with emulating(Target(narrow_index_limit=100)) as gpu:
        check(Emulated(), SILU, inputs(SILU, (3, 2, 40), BF16), BLOCKS, transposed=BLOCKS)
    (kernel,) = gpu.functions
    assert "Index = i64" in kernel.members


def test_a_parameter_named_transposed_shadows_the_keyword():
    op, x = ca.define("times", lambda x, transposed: transposed * x, transposed=2), np.ones((2, 16), F32)
    q = op.quantize(x, format=checks.MX, transposed=3)
    assert (set(q.dequantize().flat), q.transposed) == ({3}, None)
    assert set(op.backward(x, x, transposed=3).x.flat) == {3}
    grads = op.backward(x, x, format=checks.MX, transposed=np.full(16, 5, F32))
    assert (set(grads.x.dequantize().flat), set(grads.parameters["transposed"])) == ({5}, {2})
