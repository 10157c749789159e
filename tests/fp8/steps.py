"""Each quantising call of a training step as a function of arrays, for the frameworks' transformations."""

import dataclasses
from collections.abc import Callable

import numpy as np
import pytest

import cupy_act as ca
from tests.deltanet import cases as deltanet
from tests.fp8 import checks
from tests.fp8.checks import poisoned, uneven
from tests.routing.cases import Case
from tests.support.bounded import SINGLE, Bounded
from tests.support.cases import BF16, F32, SWIGLU, inputs, normal
from tests.support.checks import without_dy

TOP = 3


def permuting(kind="permute", tokens=47, width=200, dtype=BF16, **sizes):
    """The arrays of a `permute`, with NaN in the tokens whose every choice is dropped."""
    arrays = Case.of(kind, tokens, TOP, width, dtype, **{"dropped": 0.3} | sizes).inputs
    return arrays | {"x": arrays["x"] * np.abs(uneven(arrays["x"].shape, dtype))}


def permuted(arrays):
    x, choices = arrays["x"], arrays["choices"]
    y = np.zeros((len(choices), x.shape[-1]))
    for row in np.flatnonzero(choices >= 0):
        token, choice = divmod(choices[row], arrays["rows"].shape[1])
        y[row] = x[token, choice] if x.ndim == 3 else x[token]
    return Bounded.load(y, SINGLE)


def permute(given, **keywords):
    return ca.permute.quantize(given["x"], ca.Routing(None, given["rows"], given["choices"]), **keywords)


def _check(backend, run, y, format, given=None, layout=None):
    buffers = layout and checks.Buffers(backend, y.value.shape, format, layout=layout)
    backend.poison_pool()
    q = run(format=format, quant_scale=backend.put(given), out=buffers and buffers.out)
    checks.assert_formats(q, format)
    checks.assert_of(backend, q, y, given)
    if buffers:
        buffers.assert_returned(q)
    backend.assert_unwritten(but=buffers.views if buffers else ())
    return q


def check_permute(backend, arrays, format, given=None, layout=None):
    y = permuted(arrays)
    return _check(backend, lambda **keywords: permute(backend.put_all(arrays), **keywords), y, format, given, layout)


def check_norm(backend, case, format, given=None, layout=None):
    def run(**keywords):
        return case.op.quantize(**backend.put_all(case.inputs), **case.keywords, **keywords)

    return _check(backend, run, case.expected()["y"], format, given, layout)


@dataclasses.dataclass(frozen=True)
class Step:
    arrays: Callable  # of a row count and a seed
    run: Callable  # of those arrays on a back end
    check: Callable  # of the back end, the result and the host arrays


def _swiglu_arrays(rows, seed):
    arrays = inputs(SWIGLU, (rows, 72), BF16, bias=F32, scale=F32, mask=bool)
    return poisoned(arrays | {"x": normal((rows, 144), BF16, 50 + seed, spread=2 / (1 + 7 * seed))})


def _forward(format, transposed):
    def run(given):
        return ca.swiglu.quantize(**without_dy(given), format=format, transposed=transposed)

    def check(backend, q, arrays):
        checks.assert_formats(q, format, transposed)
        checks.assert_right(backend, q, SWIGLU, arrays)

    return Step(_swiglu_arrays, run, check)


def _backward(format, transposed):
    def check(backend, grads, arrays):
        checks.assert_formats(grads.x, format, transposed)
        assert grads.bias is not None and grads.row_scale is not None
        checks.assert_gradients(backend, grads, SWIGLU, arrays)

    return Step(_swiglu_arrays, lambda given: ca.swiglu.backward(**given, format=format, transposed=transposed), check)


def _permute(format, _):
    return Step(
        lambda rows, seed: permuting(tokens=rows, width=72, seed=seed),
        lambda given: permute(given, format=format),
        lambda backend, q, arrays: checks.assert_of(backend, q, permuted(arrays)),
    )


def _norm(format, _):
    return Step(
        lambda rows, seed: deltanet.rms((rows, 72)).arrays | {"x": uneven((rows, 72), seed=seed)},
        lambda given: ca.gated_rms_norm.quantize(**without_dy(given), format=format),
        lambda backend, q, arrays: checks.assert_of(
            backend, q, deltanet.Case(ca.gated_rms_norm, arrays).expected()["y"]
        ),
    )


def step_of(name):
    """Such as "backward:128+row": a call, its format, and perhaps the transposed one."""
    call, pair = name.split(":")
    make = {"forward": _forward, "backward": _backward, "permute": _permute, "norm": _norm}[call]
    return make(*checks.pair_of(pair))


DENSE_STEPS = (
    *("forward:128+128", "forward:square+square", "forward:nvfp4+row", "forward:mxfp4-down-swizzled"),
    *("backward:128", "backward:swizzled+mxfp4", "backward:tensor+nvfp4", "permute:nvfp4", "norm:128"),
)
STEPS = (*DENSE_STEPS, "forward:packed+column_major", "backward:column_major+column_major")


def on_steps(names=STEPS):
    return pytest.mark.parametrize("step", [pytest.param(step_of(name), id=name) for name in names])


def quantized_in(result):
    return result.x if isinstance(result, ca.Grads) else result
