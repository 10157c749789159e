"""Runs an op on a back end and holds every result to the reference."""

import cupy_act as ca
from tests.support.cases import blank
from tests.support.compare import assert_matches

FIELDS = ("x", "up", "bias", "up_bias", "row_scale", "y")
_WITHOUT_GRADIENT = ("dy", "row_mask", "group_sizes", "row_counts")


def by_name(grads):
    """The fields of a Grads that are present, and the gradients of its parameters."""
    assert isinstance(grads, ca.Grads)
    return {name: a for name, a in vars(grads).items() if a is not None and name != "parameters"} | grads.parameters


def as_grads(arrays):
    """The inverse of `by_name`."""
    fields = {name: array for name, array in arrays.items() if name in vars(ca.Grads())}
    return ca.Grads(**fields, parameters={name: array for name, array in arrays.items() if name not in fields})


def without_dy(arrays):
    return {name: array for name, array in arrays.items() if name != "dy"}


def forward(backend, op, arrays, **keywords):
    given = backend.put_all(without_dy(arrays))
    return op(given.pop("x"), given.pop("up", None), **given, **keywords)


def backward(backend, op, arrays, **keywords):
    given = backend.put_all(arrays)
    return op.backward(given.pop("dy"), given.pop("x"), given.pop("up", None), **given, **keywords)


def download(backend, grads):
    return {name: backend.get(array) for name, array in by_name(grads).items()}


def blank_results(arrays):
    """Host buffers for every gradient of `arrays` and for y."""
    buffers = {name: blank(array.shape, array.dtype) for name, array in arrays.items() if name not in _WITHOUT_GRADIENT}
    return buffers | {"y": blank(arrays["dy"].shape, arrays["x"].dtype)}


def assert_results(results, expected, arrays, out_dtype=None):
    for name, got in results.items():
        assert got.dtype == (arrays[name].dtype if name != "y" else out_dtype or arrays["x"].dtype), name
        assert_matches(got, expected[name], name)


def check_forward(backend, subject, arrays, **options):
    y = backend.get(forward(backend, subject.op, arrays, **options))
    assert_results({"y": y}, subject.expected(arrays, **options), arrays, options.get("out_dtype"))
    backend.assert_unwritten()
    return y


def check_backward(backend, subject, arrays, *, wrt=None, return_output=False, **options):
    results = download(backend, backward(backend, subject.op, arrays, wrt=wrt, return_output=return_output, **options))
    expected = subject.expected(arrays, **options)
    assert set(results) == set(set(expected) - {"y"} if wrt is None else wrt) | ({"y"} if return_output else set())
    assert_results(results, expected, arrays, options.get("out_dtype"))
    backend.assert_unwritten()
    return results


def check(backend, subject, arrays, *, return_output=False, **options):
    """Forward and backward: types, shapes, dtypes and values, and that no argument was written."""
    y = check_forward(backend, subject, arrays, **options)
    return check_backward(backend, subject, arrays, return_output=return_output, **options) | {"y": y}
