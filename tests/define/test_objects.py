"""Equality, pickles, kernels and size."""

import json
import math
import pickle
import pydoc

import numpy as np
import pytest

import cupy_act as ca
from cupy_act._cuda.source import source_of
from tests.define.support import curve
from tests.emulator import EmulatedArray
from tests.emulator.nvrtc import kernels_of
from tests.support.cases import F32, STAR_RELU
from tests.support.processes import finish, start

STAR, X = STAR_RELU.op, np.zeros((2, 8), F32).view(EmulatedArray)


def sources_of(op, **options):
    return [source_of(kernel) for kernel in kernels_of(lambda: (op(X, **options), op.backward(X, X, **options)))]


def test_traced_once():
    calls = []
    op = ca.define("counted", lambda x: calls.append(1) or x * x)
    op.gated()(op.backward([1.0, 2.0], op([1.0, 2.0])).x)
    assert len(calls) == 1


def test_equal_by_expression():
    def spelled_out(value, *, b, s):
        positive = ca.math.relu(value)
        _unused = ca.math.exp(value)
        return s * positive**2.0 + b

    same = ca.define("star_relu", spelled_out, b=-0.4472, s=1).with_options(s=0.8944)
    assert (same, hash(same)) == (STAR, hash(STAR))
    assert STAR.with_options(s=1) != STAR != ca.define("star_relu", lambda x, s, b: s * x + b, s=0.8944, b=-0.4472)


def test_a_built_in_name_changes_no_built_in_op():
    own = ca.define("silu", lambda x: 2 * x)
    assert (own([3.0]), own.gated()([3.0, 5.0])) == (6, 30)
    assert own != ca.silu == ca.get("silu")
    assert own.gated() != ca.swiglu


def test_a_lambda_pickles_into_another_process():
    code = f"""
        import pickle
        op = pickle.loads({pickle.dumps(STAR.with_options(s=2, b=1).gated())!r})
        print(op([3.0, 5.0]), op.backward([1.0], [3.0, 5.0]).x.tolist())
    """
    assert finish(start(code)) == "[95.] [60.0, 19.0]"


def test_import_loads_no_part_of_the_tracer():
    code = """
        import sys, cupy_act as ca
        parts = ("cupy_act.math", "cupy_act._ops.tracer", "cupy_act._ops.notebook", "cupy_act._core.expressions")
        print([name for name in (*parts, "matplotlib", "sympy") if name in sys.modules])
        ca.silu([1.0])
        print([name for name in parts if name in sys.modules])
        ca.define("own", ca.math.relu)._repr_latex_()
        print(all(name in sys.modules for name in parts))
    """
    assert finish(start(code)).split() == ["[]", "['cupy_act._core.expressions']", "True"]


def test_a_new_parameter_value_compiles_nothing():
    def calls():
        for s in (0, 1, -1, 2, 0.3):
            STAR(X, s=s)
            STAR.with_options(b=s)(X)
            ca.define("star_relu", lambda x, s, b: s * ca.math.relu(x) ** 2 + b, s=s, b=s)(X)

    assert len(kernels_of(calls)) == 1


def test_two_formulas_with_one_name_share_no_kernel(backend):
    for factor in (2, 3, 2):
        op = ca.define("twin", lambda x: factor * x)  # noqa: B023
        np.testing.assert_array_equal(curve(backend, op, [5], F32), [[5 * factor], [factor]])


@pytest.mark.parametrize("name", ['"; #error */ \\', "{0} %s $x_$", "größe", "[]"])
def test_the_name_of_an_op_reaches_no_source(name):
    op = ca.define(name, lambda x: x * x)
    assert sources_of(op) == sources_of(ca.define("plain", lambda x: x * x))
    assert (op.name, op([3.0]), pickle.loads(pickle.dumps(op))) == (name, 9, op)


@pytest.mark.parametrize(
    "name",
    ["alpha", "up_cap", "scale", "name", "function", "text", "options", "T", "a", "t0", "float", "exp", "ß", "_"],
)
def test_the_name_of_a_parameter_reaches_no_source(name):
    op = ca.define("own", lambda x, /, **given: x * given[name], **{name: -2})
    assert sources_of(op, **{name: 4}) == sources_of(ca.define("plain", lambda x, p: x * p, p=1))
    assert (op([3.0]), op([3.0], **{name: 4}), op.gated()([3.0, 50.0])) == (-6, 12, -300)
    assert f"{name}=-2.0" in repr(op)
    assert f"f(x) = x * {name}" in pydoc.render_doc(op, renderer=pydoc.plaintext)


def test_a_parameter_beyond_float32_overflows_as_float32_does(backend):
    op = ca.define("scaled", lambda x, p: p * x, p=1e300)
    np.testing.assert_array_equal(curve(backend, op, [2], F32), [[np.inf], [np.inf]])


def iterated(times):
    def formula(x):
        for _ in range(times):
            x = ca.math.sin(x) * ca.math.cos(x) + x  # as a tree, three times the size
        return x

    return formula


def test_reused_terms_grow_linearly():
    ops = [ca.define("deep", iterated(times)) for times in (30, 120)]
    for text_of in (pickle.dumps, ca.Op.cuda_source, ca.Op._repr_latex_, lambda op: op.__doc__):
        small, large = (len(text_of(op)) for op in ops)
        assert small < large < 5 * small


def test_the_largest_formula_runs_and_a_larger_is_refused():
    def chain(times):
        def formula(x):
            for _ in range(times):
                x = ca.math.sin(x)
            return x

        return formula

    value, slope = 1.0, 1.0
    for _ in range(500):
        value, slope = math.sin(value), slope * math.cos(value)
    op = ca.define("deep", chain(500))
    grads = op.backward([1.0], [1.0], return_output=True)
    np.testing.assert_allclose([grads.y, grads.x], [[value], [slope]], rtol=1e-12)
    assert op._repr_latex_().count("{sin}") == 500
    with pytest.raises(ValueError, match="at most 500 distinct operations"):
        ca.define("deep", chain(501))


def test_a_runaway_formula_is_stopped_early():
    steps = []

    def runaway(x):
        for step in range(10**6):
            steps.append(step)
            x = x * x
        return x

    with pytest.raises(ValueError, match="at most 500"):
        ca.define("runaway", runaway)
    assert len(steps) <= 50_001


def stored(function):
    """An op as a pickle of this version holds it."""
    fields = {"format": 1, "name": "stored", "gated": False, "options": {}, "parameters": {"p": 3.0}}
    return ca.Op(json.dumps(fields | {"function": function}))


def test_stored_text_stays_readable():
    assert stored('[["p"],[["x"],["parameter",0],["mul",0,1],["constant",1.0],["add",2,3]]]')([2.0]) == 7


@pytest.mark.parametrize(
    "text",
    [
        '[["p"],[["x"]',
        '[["p"]]',
        '[["p"],[]]',
        '[["p"],[[]]]',
        '[["p"],7]',
        '[[7],[["x"]]]',
        '["p",[["x"]]]',
        '[["p","p"],[["x"]]]',
        '[["p; q"],[["x"]]]',
        '[["p"],[[["x"]]]]',
        '[["p"],[["x"],["x"]]]',
        '[["p"],[["x"],["gamma",0]]]',
        '[["p"],[["x"],["exp",1]]]',
        '[["p"],[["x"],["exp",-1]]]',
        '[["p"],[["x"],["exp",0,0]]]',
        '[["p"],[["x"],["exp","0"]]]',
        '[["p"],[["parameter",1]]]',
        '[["p"],[["constant","1); }"]]]',
        '[["p"],[["constant",NaN]]]',
        '[["p"],[["x"],["lt",0,0]]]',
        '[["p"],[["x"],["lt",0,0],["neg",1]]]',
        '[["p"],[["x"],["where",0,0,0]]]',
        pytest.param(json.dumps([["p"], [["x"], *(["sin", i] for i in range(501))]]), id="too_long"),
        pytest.param("[" * 100_000, id="too_deep"),
    ],
)
def test_damaged_stored_text_is_refused(text):
    with pytest.raises(ValueError, match="stored formula is damaged"):
        stored(text)
