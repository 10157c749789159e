"""An op is a value."""

import copy
import inspect
import pickle
import pydoc

import numpy as np
import pytest

import cupy_act as ca
from tests.support.cases import F32, GATED_NAMES, SUBJECTS, normal
from tests.support.checks import FIELDS
from tests.support.compare import assert_same_bits
from tests.support.processes import finish, start

NAMED = [name for name in SUBJECTS if "." not in name]


@pytest.mark.parametrize("name", NAMED)
def test_name_and_kind(name):
    op = ca.get(name)
    assert (op.name, op.is_gated) == (name, SUBJECTS[name].gated)
    assert name in repr(op)
    assert op == getattr(ca, name, op)  # package/test_public_surface.py says which are attributes


@pytest.mark.parametrize(("unary", "gated"), GATED_NAMES.items())
def test_gated(unary, gated):
    op = getattr(ca, unary).gated()
    assert op == getattr(ca, gated)
    assert (hash(op), op.name) == (hash(getattr(ca, gated)), gated)


def test_gated_keeps_options():
    assert ca.silu.with_options(alpha=2, out_dtype="float32").gated() == ca.swiglu.with_options(
        alpha=2, out_dtype="float32"
    )


def test_a_gated_op_cannot_be_gated_again():
    with pytest.raises((TypeError, ValueError), match="swiglu"):
        ca.swiglu.gated()


def test_equal_by_value():
    same = [
        ca.swiglu.with_options(limit=7, interleave=2, out_dtype="float32"),
        ca.swiglu.with_options(out_dtype=np.float32).with_options(interleave=np.int64(2), limit=7.0),
        ca.swiglu.with_options(limit=3, interleave=2).with_options(limit=np.float32(7), out_dtype=F32),
    ]
    assert len(set(same)) == 1
    assert same[0] != same[0].with_options(limit=7.5)
    assert ca.swiglu.with_options() == ca.swiglu.with_options(limit=None, alpha=1, padding="zero") == ca.swiglu
    assert ca.swiglu != "swiglu"
    assert len({subject.op for subject in SUBJECTS.values()}) == len(SUBJECTS)


@pytest.mark.parametrize("attribute", ["name", "is_gated", "limit", "backward"])
def test_immutable(attribute):
    op = ca.swiglu.with_options(limit=3)
    with pytest.raises((AttributeError, TypeError)):
        setattr(op, attribute, 1)
    with pytest.raises((AttributeError, TypeError)):
        delattr(op, attribute)


def test_neither_calls_nor_with_options_change_an_op():
    x, before = normal((3, 8), spread=4), (hash(ca.swiglu), repr(ca.swiglu))
    y = ca.swiglu(x)
    ca.swiglu.with_options(limit=1)(x)
    ca.swiglu(x, limit=1)
    assert (hash(ca.swiglu), repr(ca.swiglu)) == before
    assert_same_bits(ca.swiglu(x), y)


@pytest.mark.parametrize("name", SUBJECTS)
def test_pickle_and_copy(name):
    op, x = SUBJECTS[name].op.with_options(out_dtype="float16"), normal((3, 8))
    y = op(x)  # whatever a call caches must not get in the way
    for clone in (pickle.loads(pickle.dumps(op)), copy.copy(op), copy.deepcopy(op)):
        assert (clone, hash(clone), repr(clone)) == (op, hash(op), repr(op))
        assert_same_bits(clone(x), y)


def test_pickle_in_another_process():
    # String hashes differ between processes, so a stored hash would be stale there.
    code = f"""
        import pickle, cupy_act as ca
        print(pickle.loads({pickle.dumps(ca.swiglu.with_options(limit=3))!r}) in {{ca.swiglu.with_options(limit=3)}})
    """
    assert finish(start(code, PYTHONHASHSEED=1)) == "True"


def test_repr_shows_the_options():
    shown = repr(ca.swiglu.with_options(limit=2.5, interleave=32, clamp_at="before_bias"))
    assert all(part in shown for part in ("swiglu", "limit=2.5", "interleave=32", "before_bias"))


@pytest.mark.parametrize(
    ("name", "words"),
    [("swiglu", ["alpha", "limit"]), ("gelu_tanh", ["0.044715"]), ("situ_glu", ["tanh", "gate_cap", "up_cap"])],
)
def test_help_shows_formula_and_signature(name, words):
    text = pydoc.render_doc(getattr(ca, name), renderer=pydoc.plaintext)
    assert [word for word in [*words, "row_scale", "out_dtype"] if word not in text] == []


def test_signatures():
    arrays = {"bias", "up_bias", "row_scale", "row_mask", "out"}
    for function, positional, keywords in [
        (ca.swiglu, ["x", "up"], arrays),
        (ca.swiglu.backward, ["dy", "x", "up"], arrays | {"wrt", "return_output"}),
    ]:
        parameters = inspect.signature(function).parameters.values()
        assert [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD] == positional
        assert keywords <= {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}


def test_grads_is_read_by_attribute():
    grads = ca.Grads(x=1)
    assert [getattr(grads, name) for name in FIELDS] == [1, None, None, None, None, None]
    with pytest.raises(TypeError):
        tuple(grads)


def test_import_and_numpy_calls_load_no_framework():
    code = """
        import sys, cupy_act as ca
        ca.swiglu.backward([1.0], [1.0, 2.0])
        print([name for name in ("cupy", "torch", "jax") if name in sys.modules])
    """
    assert finish(start(code)) == "[]"


def test_the_class_does_not_make_an_op_from_a_name():
    with pytest.raises(ValueError, match=r"cupy_act\.get\(name\)"):
        ca.Op("swiglu")
