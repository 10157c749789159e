"""DLPack producers that belong to no framework."""

import ctypes as c

import numpy as np

CPU, CUDA, OPENCL = 1, 2, 4
INT, UINT, FLOAT, BFLOAT, COMPLEX, BOOL = 0, 1, 2, 4, 5, 6
READ_ONLY = 1


class Foreign:
    """Hides an array behind the bare protocol."""

    def __init__(self, array):
        self._array = array
        self.streams = []

    def __dlpack__(self, **keywords):
        self.streams.append(keywords.get("stream"))
        return self._array.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


class _Tensor(c.Structure):
    _fields_ = (
        ("data", c.c_void_p),
        ("device", c.c_int32 * 2),
        ("ndim", c.c_int32),
        ("code", c.c_uint8),
        ("bits", c.c_uint8),
        ("lanes", c.c_uint16),
        ("shape", c.POINTER(c.c_int64)),
        ("strides", c.POINTER(c.c_int64)),
        ("byte_offset", c.c_uint64),
    )


_Deleter = c.CFUNCTYPE(None, c.c_void_p)


class _Legacy(c.Structure):
    _fields_ = (("tensor", _Tensor), ("context", c.c_void_p), ("deleter", _Deleter))


class _Versioned(c.Structure):
    _fields_ = (
        ("version", c.c_uint32 * 2),
        ("context", c.c_void_p),
        ("deleter", _Deleter),
        ("flags", c.c_uint64),
        ("tensor", _Tensor),
    )


_new_capsule = c.PYFUNCTYPE(c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)(("PyCapsule_New", c.pythonapi))
_capsule_name = c.PYFUNCTYPE(c.c_char_p, c.py_object)(("PyCapsule_GetName", c.pythonapi))
_NAMES = {_Legacy: b"dltensor", _Versioned: b"dltensor_versioned"}
_producers = []  # a consumer may call a deleter at any later time, so the structs are never freed


class Handmade:
    """Exports a NumPy array's memory in a capsule whose every field can be chosen."""

    def __init__(self, array, *, strides="own", code=None, lanes=1, byte_offset=0, flags=0, device=(CPU, 0)):
        if strides == "own":
            strides = [stride // array.itemsize for stride in array.strides]
        if code is None:
            code = {"f": FLOAT, "i": INT, "u": UINT, "b": BOOL, "c": COMPLEX}.get(array.dtype.kind, BFLOAT)
        vector = c.c_int64 * array.ndim
        self._array, self._flags, self._device = array, flags, device
        self._tensor = _Tensor(
            array.ctypes.data - byte_offset, device, array.ndim, code, 8 * array.itemsize, lanes,
            vector(*array.shape), None if strides is None else vector(*strides), byte_offset,
        )  # fmt: skip
        self._exports, self._deleted = [], []
        self._deleter = _Deleter(self._deleted.append)
        _producers.append(self)

    def _export(self, managed):
        capsule = _new_capsule(c.addressof(managed), _NAMES[type(managed)], None)
        self._exports.append((managed, capsule))
        return capsule

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if max_version is None or max_version[0] < 1:
            return self._export(_Legacy(self._tensor, None, self._deleter))
        return self._export(_Versioned((1, 0), None, self._deleter, self._flags, self._tensor))

    def __dlpack_device__(self):
        return self._device

    def assert_released(self):
        """A consumer that renames a capsule calls its deleter once. Otherwise that is left to the producer."""
        taken = [c.addressof(managed) for managed, capsule in self._exports if b"used" in _capsule_name(capsule)]
        assert np.array_equal(sorted(self._deleted), sorted(taken))


class HandmadeLegacy(Handmade):
    """A producer from before DLPack 1.0, which knows no `max_version`."""

    def __dlpack__(self, stream=None):
        return super().__dlpack__()
