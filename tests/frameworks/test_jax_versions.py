"""A JAX that differs from the ones we know: XLA's structs have other sizes, or a name has moved."""

import ctypes

import pytest

from cupy_act._frameworks.jax import xla_api
from tests.support.processes import finish, start


def sized(kind, **fields):
    return kind(struct_size=ctypes.sizeof(kind), **fields)


class Xla:
    """One frame with one operand, as XLA would fill it."""

    def __init__(self):
        self.errors, self.runs = [], []
        self.api = sized(xla_api._Api, create_error=xla_api._Function(self.create_error))
        self.buffer = sized(xla_api._Buffer)
        self.frame = sized(
            xla_api.Frame,
            api=ctypes.addressof(self.api),
            operands=sized(xla_api._Buffers, size=1, items=(ctypes.c_void_p * 1)(ctypes.addressof(self.buffer))),
            results=sized(xla_api._Buffers),
            attributes=sized(xla_api._Attributes),
        )
        self.operands, self.results, self.attributes = self.frame.operands, self.frame.results, self.frame.attributes

    def create_error(self, request):
        self.errors.append(xla_api._NewError.from_address(request).message.decode())
        return 1

    def call(self):
        return xla_api.handler_for(self.runs.append)(ctypes.addressof(self.frame))

    def ask_for_version(self):
        metadata = sized(xla_api._Metadata)
        query = sized(xla_api._Extension, type=1, metadata=ctypes.pointer(metadata))
        self.frame.extension = ctypes.addressof(query)
        self.call()
        return metadata.version.major, metadata.version.minor


@pytest.mark.parametrize("part", ["api", "frame", "buffer", "attributes"])
def test_a_struct_may_grow_at_its_end(part):
    xla = Xla()
    getattr(xla, part).struct_size += 8
    assert (xla.call(), len(xla.runs), xla.errors) == (None, 1, [])


@pytest.mark.parametrize(
    ("part", "change", "name"),
    [
        ("api", -8, "table of functions"),
        ("frame", -8, "call frame"),
        ("buffer", -8, "buffer"),
        ("attributes", -8, "list of attributes"),
        ("operands", 8, "list of operands"),
        ("results", -8, "list of results"),
    ],
)
def test_any_other_size_is_an_error(part, change, name):
    xla = Xla()
    getattr(xla, part).struct_size += change
    assert (xla.call(), xla.runs) == (1, [])
    (error,) = xla.errors
    assert "cupy_act does not support JAX" in error
    assert f"XLA's {name} has" in error


def test_an_xla_that_cannot_take_an_error_gets_no_handler(capsys):
    assert Xla().ask_for_version() == xla_api.VERSION
    xla = Xla()
    xla.api.struct_size = xla_api._Api.create_error.offset
    assert (xla.ask_for_version(), xla.errors) == ((0, 0), [])
    assert "XLA's table of functions has" in capsys.readouterr().err


@pytest.mark.parametrize(
    "change",
    [
        "del jax.tree_util.register_dataclass",
        "jax.tree_util.register_dataclass = lambda: None",
        "del jax.Array, jax.ffi, jax.core, jax.custom_vjp",
    ],
)
@pytest.mark.thorough(one_in=3)
def test_other_frameworks_work_whatever_has_moved_in_jax(change):
    source = f"""
        import jax, numpy as np
        {change}
        import cupy_act as ca

        x = np.full((1, 32), 2, np.float32)
        grads, q = ca.relu.backward(x, x, bias=[0.0] * 32), ca.relu.quantize(x, format=ca.MXFP8())
        print(grads.x[0, 0], q.dequantize()[0, 0])
    """
    assert finish(start(source)) == "2.0 2.0"
