"""Calls with padding, experts and options, each as a subject, its arrays and its options."""

import numpy as np
import pytest

from tests.fp8.checks import pair_of, poisoned
from tests.support.cases import BF16, BLEND, F16, F32, F64, LAYOUTS, SUBJECTS, SWIGLU, inputs, normal, parameter


def masked():
    arrays = inputs(SWIGLU, (134, 136), BF16, bias=BF16, scale=F32, mask=bool)
    return SWIGLU, poisoned(arrays), {"limit": 1.5, "gate_first": False}


def groups():
    """gpt-oss's layout. Several experts share a tile of rows, one spans two, and the last tile is all padding."""
    subject = SUBJECTS["swiglu_oai"]
    arrays = inputs(subject, (270, 72), BF16, scale=F32)
    arrays |= {"group_sizes": np.array([5, 0, 100, 1, 71], np.int32), "bias": normal((5, 144), BF16)}
    return subject, poisoned(arrays), {"interleave": 1}


def slabs():
    subject = SUBJECTS["geglu_tanh"]
    arrays = inputs(subject, (3, 132, 40), F16, separate=True, up_bias=F32, scale=F16)
    arrays |= {"row_counts": np.array([132, 0, 67]), "bias": normal((3, 40))}
    return subject, poisoned(arrays), {"limit": 1.5, "clamp_at": "after_activation", "offset": 0.5}


def parameters():
    subject = SUBJECTS["snake"]
    arrays = inputs(subject, (140, 130), F32) | {"group_sizes": np.array([30, 99, 4])}
    return subject, poisoned(arrays | {"alpha": parameter((3, 130)), "beta": parameter((1,))}), {}


def defined():
    arrays = inputs(BLEND, (2, 2, 6, 136), BF16, dy=F32, mask=np.int32) | {"t": parameter((136,))}
    return BLEND, poisoned(arrays), {"interleave": 4, "row_scale": -0.25}


def shifted_doubles():
    subject = SUBJECTS["situ_glu"]
    arrays = inputs(subject, (130, 66), F64, bias=F64) | {"row_scale": np.array(0.75), "row_counts": np.array(129)}
    return subject, poisoned(arrays) | {"x": LAYOUTS["shifted"](arrays["x"])}, {}


def column_major():
    subject = SUBJECTS["squared_relu"]
    arrays = inputs(subject, (2, 138, 134), BF16, bias=F32, scale=BF16)
    return subject, arrays | {name: LAYOUTS["transposed"](arrays[name]) for name in ("x", "dy")}, {}


CALLS = {call.__name__: call for call in (masked, groups, slabs, parameters, defined, shifted_doubles, column_major)}


def on_calls(pairs_by_call, kernel_paths=()):
    """Each call with each of its pairs of formats, which are written as for `checks.on_pairs`."""
    cases = []
    for name, pairs in pairs_by_call.items():
        for pair in pairs.split():
            marks = [pytest.mark.kernel_path] * (f"{name}-{pair}" in kernel_paths)
            cases.append(pytest.param(CALLS[name], *pair_of(pair), id=f"{name}-{pair}", marks=marks))
    return pytest.mark.parametrize(("call", "format", "transposed"), cases)
