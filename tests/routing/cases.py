"""Random routings, and what the ops should make of them, by loops in float64."""

import dataclasses

import numpy as np

import cupy_act as ca
from tests.support.cases import BF16, F32, F64, normal
from tests.support.compare import assert_within, ulp


def random_ids(tokens, top, experts, dropped=0.2, seed=0, dtype=np.int64):
    random = np.random.default_rng(seed)
    ids = random.integers(0, experts, (tokens, top))
    outside = random.choice([-1, experts, experts + 7, np.iinfo(dtype).min, np.iinfo(dtype).max], ids.shape)
    return np.where(random.random(ids.shape) < dropped, outside, ids).astype(dtype)


def routing_of(ids, experts, align=1):
    count = ids.size + experts * (align - 1)
    rows, choices, sizes = np.full(ids.size, -1, np.int32), np.full(count + -count % align, -1, np.int32), []
    for expert in range(experts):
        own, start = np.flatnonzero(ids.reshape(-1) == expert), sum(sizes)
        rows[own], choices[start : start + len(own)] = start + np.arange(len(own)), own
        sizes.append(len(own) + -len(own) % align)
    return {"group_sizes": np.array(sizes, np.int32), "rows": rows.reshape(ids.shape), "choices": choices}


def assert_routes(backend, got, ids, experts, align=1):
    for name, expected in routing_of(ids, experts, align).items():
        np.testing.assert_array_equal(backend.get(getattr(got, name)), expected, name, strict=True)


@dataclasses.dataclass(frozen=True)
class Routed:
    """`permute` or `combine`, taking each array as a keyword, as the shared tests call an op."""

    name: str

    def __call__(self, x, rows, choices, **others):
        return getattr(ca, self.name)(x, ca.Routing(None, rows, choices), **others)

    def backward(self, dy, x, rows, choices, **others):
        return getattr(ca, self.name).backward(dy, x, ca.Routing(None, rows, choices), **others)

    def quantize(self, x, rows, choices, **others):
        return getattr(ca, self.name).quantize(x, ca.Routing(None, rows, choices), **others)


@dataclasses.dataclass(frozen=True)
class Route:
    """`route`, as the shared tests call an op. `out` is the buffer for the rows."""

    name: str = "route"

    def __call__(self, x, out=None, **options):
        routing = ca.route(x, **options, out=None if out is None else ca.Routing(None, out, None))
        return routing.group_sizes, routing.rows, routing.choices


PERMUTE, COMBINE = Routed("permute"), Routed("combine")
KINDS = ("permute", "permute each choice", "combine", "combine with probs")


@dataclasses.dataclass
class Case:
    op: Routed
    arrays: dict

    @classmethod
    def of(cls, kind, tokens=7, top=3, width=24, dtype=BF16, experts=5, align=4, dropped=0.2, seed=0, poison=True):
        """With `poison`, all that must not be read is NaN."""
        routing = routing_of(random_ids(tokens, top, experts, dropped, seed), experts, align)
        rows, choices = routing["rows"], routing["choices"]
        by_row = normal((len(choices), width), dtype, seed + 1)
        by_token = normal((tokens, top, width) if "each" in kind else (tokens, width), dtype, seed + 2)
        probs = normal((tokens, top), F64 if dtype == F64 else F32, seed + 3)
        if poison:
            by_row[choices < 0] = probs[rows < 0] = np.nan
            by_token[rows < 0 if "each" in kind else (rows < 0).all(1)] = np.nan
        x, dy = (by_token, by_row) if "permute" in kind else (by_row, by_token)
        arrays = {"x": x, "dy": dy, "rows": rows, "choices": choices} | ({"probs": probs} if "probs" in kind else {})
        return cls(PERMUTE if "permute" in kind else COMBINE, arrays)

    @property
    def inputs(self):
        return {name: array for name, array in self.arrays.items() if name != "dy"}

    def _exact(self, convert):
        arrays = {name: convert(array.astype(F64)) for name, array in self.arrays.items()}
        x, dy, rows = arrays["x"], arrays["dy"], self.arrays["rows"]
        y, dx, dprobs = np.zeros(dy.shape), np.zeros(x.shape), np.zeros(rows.shape)
        for token, choice in np.argwhere(rows >= 0):
            row, weight = rows[token, choice], arrays["probs"][token, choice] if "probs" in arrays else 1
            source, result = ((token, choice) if x.ndim == 3 else token, row) if self.op == PERMUTE else (row, token)
            y[result] += weight * x[source]
            dx[source] += weight * dy[result]
            dprobs[token, choice] = x[source] @ dy[result]
        return {"y": y, "x": dx, "probs": dprobs}

    def assert_right(self, results):
        """One rounding, after sums in float32: at most half a unit for each term, and for each step of a tree."""
        exact, sizes = self._exact(np.positive), self._exact(np.abs)
        unit = np.finfo(F64 if self.arrays["x"].dtype == F64 else F32).eps
        for name, got in results.items():
            assert got.dtype == self.arrays["x" if name == "y" else name].dtype, name
            error = (32 if name == "probs" else self.arrays["rows"].shape[1] + 1) * unit * sizes[name]
            store = ulp(np.abs(exact[name]) + error, got.dtype) / 2
            assert_within(got, exact[name], np.where(sizes[name] == 0, 0, error + store), name)

    def run(self, given, out=None):
        grads = self.op.backward(**given, out=out and ca.Grads(**{n: a for n, a in out.items() if n != "y"}))
        y = self.op(**{name: array for name, array in given.items() if name != "dy"}, out=out and out["y"])
        return {"y": y, "x": grads.x} | ({"probs": grads.probs} if "probs" in given else {})

    def check(self, backend):
        self.assert_right({n: backend.get(a) for n, a in self.run(backend.put_all(self.arrays)).items()})
        backend.assert_unwritten()
