"""What only large calls use, brought on by a tiny card: prefetching, interleaved bands, windows and fitted pieces."""

import numpy as np
import pytest

import cupy_act as ca
from cupy_act._core.plan import Target
from cupy_act._cuda.gpu import gpu
from cupy_act._frameworks.registry import RUNNERS
from tests.deltanet import cases as deltanet
from tests.emulator import EmulatedArray, config_at, emulating
from tests.emulator.nvrtc import compile_for, kernels_of
from tests.fp8 import checks as fp8
from tests.support import checks
from tests.support.backends import BACKENDS, Emulated
from tests.support.cases import BF16, F32, F64, SILU, SUBJECTS, SWIGLU, column_slice, inputs, normal, parameter

TINY_CARD = Target(busy_blocks=1, summing_blocks=8, processors=2, prefetch_bytes=1 << 12)
PREFETCHES, INTERLEAVES, SHORT_ROWS = "has_ahead = true", "interleaves = true", "ShortRows<"


@pytest.fixture(params=["emulated", pytest.param("cupy", marks=pytest.mark.gpu)])
def backend(request, monkeypatch):
    if request.param == "cupy":
        monkeypatch.setattr(gpu(0), "target", TINY_CARD)
    with emulating(TINY_CARD):
        yield BACKENDS[request.param]()


def activation(subject, shape, dtype=BF16, options=None, extra=None, **keywords):
    arrays = inputs(subject, shape, dtype, **keywords) | (extra or {})
    return lambda backend: checks.check(backend, subject, arrays, **(options or {}))


def quantize(shape, format):
    arrays = inputs(SWIGLU, shape, BF16, scale=F32)

    def check(backend):
        quantized = ca.swiglu.quantize(**backend.put_all(checks.without_dy(arrays)), format=format)
        fp8.assert_right(backend, quantized, SWIGLU, arrays)

    return check


EXPERTS = {"group_sizes": np.array([100, 0, 171]), "bias": normal((3, 134))}
TRANSPOSED = {"x": normal((128, 1100), BF16).T}
CALLS = {
    "odd": (PREFETCHES, activation(SWIGLU, (131, 131), scale=F32)),
    "short rows": (SHORT_ROWS, activation(SWIGLU, (523, 17), options={"return_output": True}, scale=F32)),
    "short rows, ups first": (SHORT_ROWS, activation(SWIGLU, (1029, 3), options={"gate_first": False})),
    "short rows with a bias": (SHORT_ROWS, activation(SWIGLU, (603, 33), bias=BF16, scale=F32)),
    "short separate rows": (SHORT_ROWS, activation(SWIGLU, (177, 39), separate=True, scale=F32)),
    "nine columns a thread": (PREFETCHES, activation(SWIGLU, (75, 257), scale=F32)),
    "separate": (PREFETCHES, activation(SWIGLU, (17, 641), separate=True, scale=F32)),
    "unary": (PREFETCHES, activation(SILU, (140, 72), scale=F32)),
    "two outer axes": (PREFETCHES, deltanet.rms((9, 15, 67)).stored(lambda a: np.repeat(a, 2, 1)[:, :15]).check),
    "experts": (PREFETCHES, activation(SWIGLU, (300, 67), extra=EXPERTS)),
    "fp8 blocks": (PREFETCHES, quantize((133, 131), fp8.BLOCKS)),
    "fp8 rows": (PREFETCHES, quantize((133, 131), fp8.ROW)),
    "transposed bias": (PREFETCHES, activation(SWIGLU, (1100, 64), bias=F32, extra=TRANSPOSED)),
    "l2": (PREFETCHES, deltanet.l2((1, 300, 67)).check),
    "odd bias": (INTERLEAVES, activation(SWIGLU, (1301, 131), bias=F32, scale=F32)),
    "two tiles": (INTERLEAVES, activation(SWIGLU, (603, 504), bias=BF16, scale=F32)),
    "narrow": (INTERLEAVES, activation(SWIGLU, (4099, 24), bias=BF16)),
    "float64": (INTERLEAVES, activation(SILU, (611, 63), F64, bias=F64)),
    "masked": (INTERLEAVES, activation(SWIGLU, (1100, 248), bias=F32, scale=F32, mask=bool)),
    "pairs": (INTERLEAVES, activation(SWIGLU, (1100, 128), options={"interleave": 1}, bias=F32)),
    "runs": (INTERLEAVES, activation(SWIGLU, (520, 256), options={"interleave": 32}, bias=F32)),
    "one scale": (INTERLEAVES, activation(SWIGLU, (530, 256), extra={"row_scale": normal(())})),
    "parameters": (
        INTERLEAVES,
        activation(SUBJECTS["snake"], (1100, 256), extra={"alpha": parameter(256), "beta": parameter(1)}),
    ),
    "rms": (INTERLEAVES, deltanet.rms((3, 701, 128)).stored(column_slice).check),
    "decay": (INTERLEAVES, deltanet.decay((2, 555, 256)).check),
}


@pytest.mark.kernel_path
@pytest.mark.parametrize("name", CALLS)
def test_values(backend, name):
    CALLS[name][1](backend)


@pytest.mark.parametrize("name", CALLS)
def test_the_calls_take_the_path_that_they_are_for(name):
    feature, check = CALLS[name]
    with emulating(TINY_CARD) as card:
        check(Emulated())
    assert any(feature in kernel.members for kernel in card.functions)


@pytest.mark.kernel_path
@pytest.mark.parametrize(
    "case",
    [
        deltanet.conv((2, 1003, 256), history=5),
        deltanet.conv((3, 401, 130), F32, taps=7),
        deltanet.packed((0, 1, 1, 130, 700, 1290), tokens=1400, width=256),
    ],
    ids=["batch", "seven taps", "packed"],
)
def test_fitted_pieces(backend, case):
    case.check_backward(backend)


@pytest.mark.kernel_path
def test_wide_fp8_rows_prefetch_the_next_wave(backend, monkeypatch):
    card = RUNNERS[EmulatedArray].__self__.card if isinstance(backend, Emulated) else gpu(0)
    monkeypatch.setattr(card, "target", TINY_CARD._replace(prefetch_bytes=1 << 16))
    arrays = inputs(SILU, (257, 8200), F32)
    fp8.assert_right(backend, ca.silu.quantize(backend.put(arrays["x"]), format=fp8.ROW), SILU, arrays)
    (kernel,) = kernels_of(lambda: ca.silu.quantize(arrays["x"].view(EmulatedArray), format=fp8.ROW), card.target)
    assert PREFETCHES in kernel.members


@pytest.mark.kernel_path
@pytest.mark.parametrize(("width", "keeps"), [(17001, False), (4099, True), (8200, True)])
def test_wide_fp8_rows_are_read_in_pieces(backend, monkeypatch, width, keeps):
    monkeypatch.setattr("cupy_act._families.quantize.forward._FEW_ROWS", 0)
    arrays, options = inputs(SWIGLU, (30 if keeps else 7, width), BF16, scale=F32), {}
    if keeps:  # more live rows than blocks
        arrays |= {"group_sizes": np.array([25, 0, 4]), "bias": normal((3, 2 * width))}
        options = {"padding": "keep"}
        monkeypatch.setattr("cupy_act._families.quantize.forward.WIDE_ROW_WAVES", 1)

    def quantize(backend):
        data, scale = np.zeros(arrays["dy"].shape, fp8.CODES["e4m3"]), np.zeros((len(arrays["x"]), 1), F32)
        out = ca.Quantized(fp8.put_codes(backend, data), backend.put(scale))
        return fp8.quantize(backend, ca.swiglu, arrays, fp8.ROW, out=out, **options)

    fp8.assert_right(backend, quantize(backend), SWIGLU, arrays, **options)
    (kernel,) = kernels_of(lambda: quantize(Emulated()), TINY_CARD)
    assert f"pieces = {4 if width % 2 else 2}" in kernel.members


@pytest.mark.kernel_path
def test_fp8_rows_sweep_along_a_transposed_x(backend):
    arrays = {"x": normal((600, 70), BF16).T, "dy": normal((70, 300), BF16)}
    fp8.check(backend, SWIGLU, arrays, fp8.ROW)
    (kernel,) = kernels_of(lambda: ca.swiglu.quantize(arrays["x"].view(EmulatedArray), format=fp8.ROW), TINY_CARD)
    assert "Transposed<" in kernel.members
    assert "sweeps = true" in kernel.members


def first_grid(case, target):
    grids = []
    with emulating(target) as card:
        card.load, card.launch = lambda _: 1, lambda config, *_: grids.append(config_at(config).blocks)
        case.op.backward(**Emulated().put_all(case.arrays))
    return grids[0]


def test_fitted_pieces_fill_whole_waves():
    case, wave = deltanet.conv((2, 1003, 256)), 3 * TINY_CARD.processors
    assert first_grid(case, TINY_CARD) % wave == 0
    assert first_grid(case, TINY_CARD._replace(processors=0)) % wave


def workspace_bytes(call, target):
    shapes = []
    with emulating(target) as card:
        card.load = card.allow = lambda *_: 1
        card.launch = lambda *_: None
        RUNNERS[EmulatedArray].__self__.empty = lambda shape, *_: shapes.append(shape) or np.empty(0)
        call()
    (size,) = shapes[-1]  # the workspace comes last
    return size


@pytest.mark.parametrize("seed", range(20))
def test_no_card_needs_more_workspace_than_jax_reserves(seed):
    rng = np.random.default_rng(seed)
    tokens, width = int(rng.integers(3000, 200_000)), int(rng.integers(3000, 20_000))

    def untouched(*shape):
        return np.broadcast_to(np.zeros(shape[-1], BF16), shape).view(EmulatedArray)

    x, offsets = untouched(1, tokens, width), [None, [0, 9, tokens]][seed % 2]
    card = Target(processors=int(rng.integers(20, 200)), prefetch_bytes=5 << 20)
    for call in (
        lambda: ca.causal_conv1d.backward(x, x, untouched(width, 4), cu_seqlens=offsets),
        lambda: ca.silu.backward(x, x, bias=untouched(width)),
    ):
        assert 0 < workspace_bytes(call, card) <= workspace_bytes(call, Target())


@pytest.mark.parametrize("architecture", [75, 90, 120])
def test_compiles_with_prefetches(architecture):
    arrays = Emulated().put_all(inputs(SWIGLU, (1301, 131), BF16, bias=F32))
    kernel, _ = kernels_of(lambda: ca.swiglu.backward(**arrays), TINY_CARD)
    assert not compile_for(kernel, architecture)[1]
    assert b"prefetch.global.L2" in compile_for(kernel, architecture, ptx=True)[0]


@pytest.mark.gpu
@pytest.mark.large
def test_at_the_real_size():
    activation(SWIGLU, (4100, 2731), scale=F32)(BACKENDS["cupy"]())
    activation(SWIGLU, (3301, 2731), bias=F32, scale=F32)(BACKENDS["cupy"]())


@pytest.mark.kernel_path
@pytest.mark.parametrize(("width", "counts"), [(40_008, None), (33_001, "group_sizes"), (20_000, "row_counts")])
def test_a_few_huge_fp8_rows_are_shared_by_many_blocks(backend, monkeypatch, width, counts):
    card = RUNNERS[EmulatedArray].__self__.card if isinstance(backend, Emulated) else gpu(0)
    monkeypatch.setattr(card, "target", TINY_CARD._replace(busy_blocks=8))
    monkeypatch.setattr("cupy_act._families.quantize.forward._HUGE_ROW_VECTORS", 2048)
    arrays = inputs(SWIGLU, (2, 2, width), BF16, scale=F32)
    if counts:
        arrays |= {counts: np.array([1, 2]), "bias": normal((2, 2 * width))}
    fp8.check(backend, SWIGLU, arrays, fp8.ROW)
    kernels = kernels_of(lambda: fp8.quantize(Emulated(), ca.swiglu, arrays, fp8.ROW), card.target)
    assert sum("has_amaxes = true" in kernel.members for kernel in kernels) == 2
    assert not any(compile_for(kernel, 90)[1] for kernel in kernels)
