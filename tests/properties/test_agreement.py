"""NumPy and the kernels, on the CPU or a GPU, are within the reference's bounds on any valid call."""

import contextlib
import math

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import cupy_act as ca
from cupy_act._core.plan import Target
from tests.deltanet.reference import new_history
from tests.emulator import SMALL_GPU, emulating
from tests.fp8 import checks as fp8
from tests.fp8.steps import check_norm, check_permute
from tests.properties import calls
from tests.properties.calls import pick, sometimes, stored
from tests.properties.search import copies, on_devices, search
from tests.routing.cases import PERMUTE, assert_routes
from tests.support import checks
from tests.support.backends import BACKENDS, NumPy
from tests.support.cases import F32, LAYOUTS, blank, normal
from tests.support.compare import assert_same_bits

pytestmark = [on_devices, copies]

TARGETS = (SMALL_GPU, Target(), Target(busy_blocks=1, narrow_index_limit=1, partial_sum_bytes=1 << 12))


@contextlib.contextmanager
def both_backends(draw, device):
    """The emulated GPU is fresh, so that an example never depends on the plans of those before it."""
    with emulating(pick(draw, *TARGETS)) as gpu:
        gpu.backwards = sometimes(draw)
        yield NumPy(), BACKENDS[device]()


def note(op, arrays, **keywords):
    described = {n: (a.shape, a.strides, a.dtype.name) if isinstance(a, np.ndarray) else a for n, a in arrays.items()}
    hypothesis.note(f"{op!r} {described} {keywords}")


def some_of(draw, names):
    return tuple(name for name in names if not sometimes(draw, 3))


def buffer_layout(draw):
    """For the arrays of a quantised `out`. It is None for a call without one."""
    return LAYOUTS[pick(draw, "odd_pitch", "shifted", "gaps", "reversed")] if sometimes(draw, 3) else None


def assert_filled(backend, results, outs, subject, arrays, options):
    """Under padding="keep", the padding rows of `outs` are still NaN."""
    expected, padding = subject.expected(arrays, **options), ~calls.live_rows(arrays)
    for name in outs.keys() & {"x", "up", "y", "row_scale"} if options.get("padding") == "keep" else ():
        if results[name].size and (results[name].ndim or arrays["x"].ndim == 1):
            rows = results[name].reshape(len(padding), -1).copy()
            assert np.isnan(rows[padding].astype(F32)).all(), name
            rows[padding] = 0
            results[name] = rows.reshape(results[name].shape)
    checks.assert_results(results, expected, arrays, options.get("out_dtype"))
    backend.assert_unwritten(but=outs.values())


def test_forward(device, copy):
    def check(draw):
        subject, arrays, options = calls.activation(draw)
        if sometimes(draw, 3):
            options["out_dtype"] = draw(calls.DTYPE)
        outs = {}
        if sometimes(draw):
            outs["y"] = stored(draw, blank(arrays["dy"].shape, options.get("out_dtype", arrays["x"].dtype)))
            options["padding"] = pick(draw, "zero", "keep")
        note(subject.op, arrays | outs, **options)
        with both_backends(draw, device) as backends:
            for backend in backends:
                y = checks.forward(backend, subject.op, arrays, out=backend.put(outs.get("y")), **options)
                assert_filled(backend, {"y": backend.get(y)}, outs, subject, arrays, options)

    search(check, 14)


def test_backward(device, copy):
    def check(draw):
        subject, arrays, options = calls.activation(draw)
        buffers = checks.blank_results({n: a for n, a in arrays.items() if isinstance(a, np.ndarray)})
        wanted = some_of(draw, buffers) or ("x",)
        outs = {name: stored(draw, buffers[name]) for name in some_of(draw, wanted)} if sometimes(draw) else {}
        if outs:
            options["padding"] = pick(draw, "zero", "keep")
        keywords = {"wrt": tuple(name for name in wanted if name != "y"), "return_output": "y" in wanted, **options}
        note(subject.op, arrays | {f"out.{name}": out for name, out in outs.items()}, **keywords)
        with both_backends(draw, device) as backends:
            for backend in backends:
                out = checks.as_grads(backend.put_all(outs)) if outs else None
                results = checks.download(backend, checks.backward(backend, subject.op, arrays, out=out, **keywords))
                assert set(results) == set(wanted)
                assert_filled(backend, results, outs, subject, arrays, options)

    search(check, 20)


def test_quantize(device, copy):
    def check(draw):
        subject, arrays, options = calls.activation(draw)
        shape = arrays["dy"].shape
        keywords, layout = calls.quantizing(draw, shape), buffer_layout(draw)
        note(subject.op, arrays, **keywords, **options)
        with both_backends(draw, device) as backends:
            for backend in backends:
                buffers = layout and fp8.Buffers(backend, shape, keywords["format"], keywords.get("transposed"), layout)
                q = fp8.check(backend, subject, arrays, buffers=buffers, **keywords, **options)
                fp8.assert_dequantizes(backend, q)

    search(check, 10)


def test_quantized_gradients(device, copy):
    def check(draw):
        subject, arrays, options = calls.activation(draw)
        buffers = checks.blank_results({n: a for n, a in arrays.items() if isinstance(a, np.ndarray)})
        wanted = some_of(draw, buffers) or ("x",)
        keywords = {"wrt": tuple(name for name in wanted if name != "y"), "return_output": "y" in wanted}
        keywords |= calls.quantizing(draw, arrays["x"].shape) | options
        note(subject.op, arrays, **keywords)
        with both_backends(draw, device) as backends:
            for backend in backends:
                fp8.check_backward(backend, subject, arrays, **keywords)

    search(check, 10)


@pytest.mark.thorough
def test_quantized_norms_and_permute(device, copy):
    def check(draw):
        case = calls.producer(draw)
        keywords = calls.quantizing(draw, case.arrays["dy"].shape, may_transpose=False)
        format, given, layout = keywords["format"], keywords.get("quant_scale"), buffer_layout(draw)
        note(case.op, case.arrays, **keywords)
        with both_backends(draw, device) as backends:
            for backend in backends:
                if case.op == PERMUTE:
                    check_permute(backend, case.inputs, format, given, layout)
                else:
                    check_norm(backend, case, format, given, layout)

    search(check, 10)


@pytest.mark.parametrize("family", [calls.conv, calls.norm, calls.decay], ids=lambda family: family.__name__)
def test_deltanet(device, family, copy):
    def check(draw):
        case = family(draw)
        wrt, return_output = some_of(draw, case.differentiable) or ("x",), sometimes(draw)
        out = stored(draw, case.blank("y")) if sometimes(draw, 3) else None
        history = case.arrays.get("history")
        if history is not None and sometimes(draw):
            case = case.having(dhistory_out=stored(draw, normal(history.shape, history.dtype, 6)))
        keywords = {"return_history": True} if history is not None and sometimes(draw) else {}
        note(case.op, case.arrays | {"out": out}, wrt=wrt, return_output=return_output, **case.keywords, **keywords)
        with both_backends(draw, device) as backends:
            for backend in backends:
                case.check_backward(backend, wrt, return_output)
                y = case.forward(backend, out=backend.put(out), **keywords)
                if keywords:
                    y, new = y
                    more = map(case.arrays.get, ("cu_seqlens", "has_history", "rewind"))
                    expected = new_history(case.arrays["x"], history, *more)
                    assert_same_bits(backend.get(new), expected)
                case.assert_right({"y": backend.get(y)})
                backend.assert_unwritten(but=[] if out is None else [out])

    search(check, 6)


def test_routing(device, copy):
    def check(draw):
        (ids, experts, align), case = calls.choices(draw), calls.move(draw)
        note(case.op, case.arrays | {"expert_ids": ids}, experts=experts, align=align)
        with both_backends(draw, device) as backends:
            for backend in backends:
                assert_routes(backend, ca.route(backend.put(ids), experts, align), ids, experts, align)
                case.check(backend)

    search(check, 6)


PER_SEQUENCE = ("has_history", "rewind", "sequence_ids")


def first_rows(arrays, size):
    """The same call on a prefix of x's first axis. The strides stay, so that it can reuse the plan."""
    shape, cut = arrays["x"].shape, dict(arrays)
    for name, array in arrays.items():
        if not np.ndim(array):
            continue
        is_per_slab = name in ("bias", "up_bias", *calls.PARAMETERS) and array.ndim == 2 and "group_sizes" not in arrays
        if name in ("row_scale", "row_mask"):
            cut[name] = array[: size * len(array) // shape[0]]
        elif is_per_slab or name in ("x", "up", "dy", "gate", "history", "row_counts", *PER_SEQUENCE):
            cut[name] = array[:size]
    if "group_sizes" in arrays:
        ends = np.minimum(np.cumsum(arrays["group_sizes"]), size * math.prod(shape[1:-1]))
        cut["group_sizes"] = np.diff(ends, prepend=0)
    if "row_counts" in arrays and len(shape) == 2:
        cut["row_counts"] = np.array(min(arrays["row_counts"], size))
    return cut


def row_counts(draw, most):
    """Plans are shared between counts of one bit length, so most of these are close together."""
    return draw(st.lists(st.integers((most + 1) // 2, most) | st.integers(1, most), min_size=3, max_size=6))


def test_an_activation_as_the_row_count_changes(device, copy):
    def check(draw):
        subject, whole, options = calls.activation(draw, ranks=(2, 2, 3), least_first=7, poison=False)
        method, wrt = pick(draw, "backward", "forward", "quantize", "quantized backward"), pick(draw, None, ("x",))
        formats = calls.quantizing(draw, (1, *whole["dy"].shape[1:]))  # FP4 cannot go down an odd number of rows
        note(subject.op, whole, method=method, wrt=wrt, **formats, **options)
        with both_backends(draw, device) as (_, backend):
            for size in row_counts(draw, len(whole["x"])):
                arrays = first_rows(whole, size)
                if method == "forward":
                    checks.check_forward(backend, subject, arrays, **options)
                elif method == "backward":
                    checks.check_backward(backend, subject, arrays, wrt=wrt, **options)
                elif method == "quantize":
                    fp8.assert_dequantizes(backend, fp8.check(backend, subject, arrays, **formats, **options))
                else:
                    fp8.check_backward(backend, subject, arrays, wrt=wrt, **formats, **options)

    search(check, 8)


def test_deltanet_as_the_row_count_changes(device, copy):
    def check(draw):
        whole, wrt = pick(draw, calls.norm, calls.decay, calls.conv)(draw, least_first=7), pick(draw, ("x",), None)
        note(whole.op, whole.arrays, wrt=wrt, **whole.keywords)
        with both_backends(draw, device) as (_, backend):
            for size in row_counts(draw, len(whole.arrays["x"])):
                whole.having(**first_rows(whole.arrays, size)).check_backward(backend, wrt)

    search(check, 5)
