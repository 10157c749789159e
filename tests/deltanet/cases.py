"""Random calls of the four ops, and the checks that hold them to the reference."""

import dataclasses
from typing import Any

import numpy as np
import pytest

import cupy_act as ca
from tests.deltanet import reference
from tests.support.cases import BF16, F32, F64, SILU, blank, normal
from tests.support.checks import download
from tests.support.compare import assert_matches

FIELDS = ("x", "gate", "weight", "bias", "history", "a_log", "dt_bias", "y")


@dataclasses.dataclass(frozen=True)
class Case:
    op: Any
    arrays: dict  # on the host, with dy
    options: dict = dataclasses.field(default_factory=dict)  # `activation` is a Subject or None

    def having(self, **arrays):
        """With these arrays in place of its own. None leaves one out."""
        return Case(self.op, {name: a for name, a in (self.arrays | arrays).items() if a is not None}, self.options)

    def using(self, **options):
        return Case(self.op, self.arrays, self.options | options)

    def stored(self, layout, *names):
        return self.having(**{name: layout(self.arrays[name]) for name in names or self.like_x})

    @property
    def like_x(self):
        return [name for name in ("x", "gate", "dy") if name in self.arrays]

    @property
    def inputs(self):
        return {name: array for name, array in self.arrays.items() if name not in ("dy", "dhistory_out")}

    @property
    def differentiable(self):
        return [name for name in FIELDS if name in self.arrays]

    @property
    def keywords(self):
        subject = self.options.get("activation")
        return self.options | ({"activation": subject.op.with_options(**subject.defaults)} if subject else {})

    def dtype_of(self, result):
        if result == "y" and self.op is ca.decay_gate:
            return F64 if self.arrays["x"].dtype == F64 else F32
        return self.arrays["x" if result == "y" else result].dtype

    def blank(self, result):
        return blank(self.arrays["x" if result == "y" else result].shape, self.dtype_of(result))

    def expected(self):
        options = {name: value for name, value in self.options.items() if name != "order"}
        if self.op in (ca.causal_conv1d, ca.gated_rms_norm):
            subject = options.pop("activation", SILU)
            options["function"] = subject and subject.function.bind(subject.defaults)
        return getattr(reference, self.op.name)(**self.arrays, **options)

    def assert_right(self, results):
        """`results` holds y, or gradients under their inputs' names, on the host."""
        assert results
        expected = self.expected()
        for name, got in results.items():
            assert got.dtype == self.dtype_of(name), name
            assert_matches(got, expected[name], name)

    def forward(self, backend, **keywords):
        return self.op(**backend.put_all(self.inputs), **self.keywords, **keywords)

    def backward(self, backend, **keywords):
        """The fields of the Grads that are present, on the host."""
        grads = self.op.backward(**backend.put_all(self.arrays), **self.keywords, **keywords)
        return download(backend, grads)

    def check_backward(self, backend, wrt=None, return_output=True):
        """With y this runs all of a kernel's code, so most cases need not compile the forward one as well."""
        results = self.backward(backend, wrt=wrt, return_output=return_output)
        assert set(results) == {*(self.differentiable if wrt is None else wrt), *["y"] * return_output}
        self.assert_right(results)
        backend.assert_unwritten()
        return results

    def check(self, backend):
        y = backend.get(self.forward(backend))
        self.assert_right({"y": y})
        return self.check_backward(backend, return_output=False) | {"y": y}


def _like_x(shape, dtype, dy=None):
    return {"x": normal(shape, dtype, 1, spread=2), "dy": normal(shape, dy or dtype, 2)}


def conv(shape=(2, 21, 64), dtype=BF16, taps=4, history=None, offsets=None):
    """`history` is a length."""
    width = shape[2]
    arrays = {"weight": normal((width, taps), dtype, 3, spread=0.5), "bias": normal(width, dtype, 4)}
    if offsets is not None:
        arrays["cu_seqlens"] = np.array(offsets, np.int32)
    if history is not None:
        arrays["history"] = normal((shape[0] if offsets is None else len(offsets) - 1, history, width), dtype, 5)
    return Case(ca.causal_conv1d, _like_x(shape, dtype) | arrays)


def packed(offsets=(0, 1, 1, 3, 20, 28), tokens=37, width=64, dtype=BF16, taps=4, history=5):
    """With NaN in the padding."""
    case = conv((1, tokens, width), dtype, taps, history, offsets)
    for name in case.like_x:
        case.arrays[name][:, offsets[-1] :] = np.nan
    return case


def resumed(case, seed=0):
    """A convolution with a history, of which some sequences drop a part or all. What they drop is NaN."""
    history, random = case.arrays["history"].copy(), np.random.default_rng(seed)
    sequences, length, _ = history.shape
    has_history, rewind = np.arange(sequences) % 4 != 1, (random.permutation(sequences) * 2 % (length + 1)).astype("i4")
    history[~has_history] = history[np.arange(length) >= length - rewind[:, None]] = np.nan
    return case.having(history=history, has_history=has_history, rewind=rewind)


def chunk(case):
    """A convolution with a history, whose new history has a gradient."""
    return case.having(dhistory_out=normal(case.arrays["history"].shape, case.arrays["history"].dtype, 6))


def with_ids(case, dtype=np.int32, seed=0):
    """Short runs of ids that come back, and NaN in the padding."""
    shape = case.arrays["x"].shape[:2]
    runs = np.random.default_rng(seed).integers(0, 3, shape).cumsum(1) // 3
    ids = np.array([7, 0, 7, 7, -1, 0, 0, 0, 5, -3])[runs % 10].astype(dtype)
    poisoned = {name: np.where(ids[..., None] < 0, np.nan, case.arrays[name]) for name in case.like_x}
    return case.having(sequence_ids=ids, **{n: a.astype(case.arrays[n].dtype) for n, a in poisoned.items()})


def l2(shape=(2, 21, 64), dtype=BF16):
    return Case(ca.l2_norm, _like_x(shape, dtype))


def rms(shape=(2, 21, 64), dtype=BF16):
    arrays = {"gate": normal(shape, dtype, 3, spread=2), "weight": normal(shape[-1], dtype, 4)}
    return Case(ca.gated_rms_norm, _like_x(shape, dtype) | arrays)


def ungated(shape=(2, 21, 64), dtype=BF16):
    return Case(ca.rms_norm, rms(shape, dtype).having(gate=None).arrays)


def mamba(shape=(2, 21, 64), dtype=BF16):
    return rms(shape, dtype).using(gate_before_norm=True)


def per_group(case):
    """With a weight shaped like x's last two axes."""
    x = case.arrays["x"]
    return case.having(weight=normal(x.shape[-2:], x.dtype, 5))


def grouped(shape=(2, 21, 64), dtype=BF16):
    return per_group(mamba(shape, dtype))


def decay(shape=(2, 21, 64), dtype=BF16, heads=None):
    wide = F64 if dtype == F64 else F32
    heads = (4 if shape[-1] % 4 == 0 else 1) if heads is None else heads
    arrays = {"a_log": normal(heads, wide, 3), "dt_bias": normal(shape[-1], wide, 4)}
    return Case(ca.decay_gate, _like_x(shape, dtype, wide) | arrays)


def named(*makers):
    return pytest.mark.parametrize("make", makers, ids=lambda make: make.__name__)


on_each_op = named(conv, l2, rms, decay)
on_each_kind = named(conv, packed, l2, rms, decay)


def on_backends(*names):
    """Narrows the `backend` fixture."""
    marked = [pytest.param(name, marks=[pytest.mark.gpu] * (name in ("cupy", "torch-cuda"))) for name in names]
    return pytest.mark.parametrize("backend", marked, indirect=True)
