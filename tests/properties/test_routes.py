"""One random call gives the same bytes, or the same error, on every route."""

import pickle
import re
import subprocess
import sys
from pathlib import Path

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from tests.fp8.reference import data_shape
from tests.properties import calls, routes
from tests.properties.calls import pick, sometimes, stored
from tests.properties.search import copies, search
from tests.routing.cases import Route
from tests.support.cases import F32, blank

pytestmark = [
    copies,
    pytest.mark.parametrize("device", ["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)]),
]

WITHOUT_INTERNALS = """
from tests.support.hidden import import_without
assert not import_without(lambda path: True).HAS_AUTOGRAD_KERNELS
from tests.properties.routes import serve
serve()
"""


@pytest.fixture(scope="module")
def public_api():
    """The outcome of a job in a process where torch has none of the private names."""
    command, root = [sys.executable, "-c", WITHOUT_INTERNALS], Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def outcome(*request):
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)

        yield outcome


def buffer_for(draw, like, *inputs):
    """A buffer of its own, or one of the inputs that fits."""
    fitting = [a for a in inputs if (a.shape, a.dtype) == (like.shape, like.dtype) and a.flags.writeable]
    return pick(draw, *fitting) if fitting and sometimes(draw) else stored(draw, blank(like.shape, like.dtype))


def activation(draw):
    subject, arrays, options = calls.activation(draw, poison=False)
    options |= {name: arrays.pop(name) for name in list(arrays) if not isinstance(arrays[name], np.ndarray)}
    method, x, dy = pick(draw, "forward", "backward", "quantize", "autograd"), arrays["x"], arrays["dy"]
    if method in ("forward", "quantize"):
        del arrays["dy"]
    if method == "quantize":
        options["format"] = calls.formats(draw, dy.shape)
    if method == "autograd" and sometimes(draw, 3):
        options["save_input"] = "e4m3"
    if method != "autograd" and not sometimes(draw, 3):
        if method == "forward":
            arrays["out_y"] = buffer_for(draw, blank(dy.shape, x.dtype), x, arrays.get("up", x))
        elif method == "quantize":
            arrays["out_data"] = stored(draw, np.full(data_shape(options["format"], dy.shape), 7, np.uint8))
        else:
            arrays |= {f"out_{n}": buffer_for(draw, arrays[n], arrays[n], dy) for n in ("x", "up") if n in arrays}
        options["padding"] = pick(draw, "zero", "keep")
    return subject.op, method, options, arrays


def deltanet(draw):
    case, method = (
        pick(draw, calls.conv, calls.conv, calls.norm, calls.decay)(draw),
        pick(draw, "forward", "backward", "autograd"),
    )
    arrays, options = dict(case.arrays), dict(case.keywords)
    if method == "forward":
        del arrays["dy"]
        if "history" in arrays:
            if sometimes(draw):
                arrays["slots"] = np.array(draw(st.permutations(range(-1, len(arrays["history"])))))[1:]
            arrays["history_out"] = buffer_for(draw, arrays["history"], arrays["history"])
        if sometimes(draw):
            arrays["out_y"] = buffer_for(draw, case.blank("y"), arrays["x"])
    elif method == "backward" and sometimes(draw):
        arrays["out_x"] = buffer_for(draw, arrays["x"], arrays["x"], arrays["dy"])
    elif method == "autograd":  # the compiler copies dy into y's layout, and the order of sums follows the layouts
        arrays["dy"] = arrays["dy"].copy()
        options |= {"order": "C"} if "order" in options else {}
    return case.op, method, options, arrays


def routing(draw):
    if sometimes(draw, 3):
        ids, experts, align = calls.choices(draw)
        buffers = {"out_y": stored(draw, np.zeros(ids.shape, np.int32))} if sometimes(draw) else {}
        return Route(), "forward", {"num_experts": experts, "align": align}, {"x": ids, **buffers}
    case, method = calls.move(draw, poison=False), pick(draw, "forward", "backward", "autograd")
    arrays = case.inputs if method == "forward" else dict(case.arrays)
    if method == "autograd":
        arrays["dy"] = arrays["dy"].copy()  # as above
    elif sometimes(draw):
        name, like = ("out_y", "dy") if method == "forward" else ("out_x", "x")
        arrays[name] = buffer_for(draw, case.arrays[like], arrays["x"])
    return case.op, method, {}, arrays


def quantizer(draw):
    if sometimes(draw, 3):
        case = calls.producer(draw, poison=False)
        op, method, arrays, options = case.op, "quantize", case.inputs, dict(getattr(case, "keywords", {}))
        options |= calls.quantizing(draw, shape := case.arrays["dy"].shape, may_transpose=False)
    else:
        subject, arrays, options = calls.activation(draw, poison=False)
        options |= {name: arrays.pop(name) for name in list(arrays) if not isinstance(arrays[name], np.ndarray)}
        op, method = subject.op, pick(draw, "backward", "quantize")
        options |= calls.quantizing(draw, shape := (arrays["x"] if method == "backward" else arrays.pop("dy")).shape)
    if isinstance(options.get("quant_scale"), np.ndarray):
        arrays["quant_scale"] = options.pop("quant_scale")
    if sometimes(draw):
        arrays["out_data"] = stored(draw, np.full(data_shape(options["format"], shape), 7, np.uint8))
    if "transposed" in options and sometimes(draw):
        swapped = data_shape(options["transposed"], (*shape[:-2], shape[-1], shape[-2]))
        arrays["out_transposed"] = stored(draw, np.full(swapped, 7, np.uint8))
    return op, method, options, arrays


def spoil(draw, method, arrays):
    """One mistake that a user can make. Some of these calls are still right."""
    name = pick(draw, *(name for name in arrays if method != "autograd" or name not in ("x", "dy")), "x")
    array, mistake = arrays[name], pick(draw, "dtype", "rank", "overlap", "counts")
    if mistake == "overlap" and "out_x" in arrays:
        arrays["out_up" if "up" in arrays else "out_y"] = arrays["out_x"]
    elif mistake == "counts" and "group_sizes" in arrays:
        arrays["group_sizes"] = -1 - arrays["group_sizes"]
    elif mistake == "dtype":
        arrays[name] = np.zeros(array.shape, F32 if array.dtype.kind in "biu" else np.int16)
    elif name != "x" or method != "autograd":
        arrays[name] = np.zeros((*array.shape, 2, 3), array.dtype)


def without_sizes(outcome):
    """A tracer names a size that it does not know."""
    return (outcome[0], re.sub(r"\(.*\)|\b[su]?\d+\b", "", outcome[1])) if isinstance(outcome, tuple) else outcome


@pytest.mark.parametrize("family", [activation, deltanet, routing, quantizer], ids=lambda family: family.__name__)
@pytest.mark.thorough(unless={"device": ["emulated", "cuda"], "family": [activation, deltanet, routing]})
def test_every_route_gives_the_eager_outcome(device, copy, family, public_api):
    def check(draw):
        op, method, options, arrays = family(draw)
        if sometimes(draw, 4):
            spoil(draw, method, arrays)
        job = routes.Job.of(op, method, options, arrays)
        hypothesis.note(f"{op!r} {method} {options} {job.arrays}")
        with routes.on(device):
            expected = routes.outcome(job, "eager", device)
            for route in routes.ROUTES:  # eager again, as a warm call
                relax = without_sizes if route in ("dynamic", "sizes from data") else lambda outcome: outcome
                assert relax(routes.outcome(job, route, device)) == relax(expected), route
        for route in ("eager", "compiled"):
            assert public_api(job, route, device) == expected, f"{route}, by the public API"

    search(check, 12)
