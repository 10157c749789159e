"""One small piece of work from each family, behind one interface, for the faults that any of them could have."""

import dataclasses

import numpy as np
import pytest

import cupy_act as ca
from tests.deltanet import cases as deltanet
from tests.fp8 import checks as fp8
from tests.fp8 import steps
from tests.routing import cases as routing
from tests.support import checks
from tests.support.cases import BF16, BLEND, F32, SILU, SWIGLU, blank, inputs, normal, parameter


class Job:
    """`run` takes `arrays` on a back end. `check` holds what it returns to the reference."""

    def __init__(self, arrays, seed):
        self.arrays = arrays | {"x": normal(arrays["x"].shape, BF16, 100 + seed, spread=2)}

    def download(self, backend, results):
        return {name: backend.get(array) for name, array in results.items() if array is not None}

    def buffers(self, backend, results):
        """An `out` for `run`, blank and shaped like these results."""
        return {name: backend.put(blank(a.shape, a.dtype)) for name, a in self.download(backend, results).items()}


def _both_directions(op, given, out, **keywords):
    gradients = out and checks.as_grads({name: array for name, array in out.items() if name != "y"})
    y = op(**checks.without_dy(given), out=out and out["y"], **keywords)
    return checks.by_name(op.backward(**given, out=gradients, **keywords)) | {"y": y}


class Activation(Job):
    def __init__(self, rows, seed):
        arrays = inputs(SWIGLU, (rows, 64), BF16, scale=F32)
        super().__init__(arrays | {"group_sizes": np.array([rows // 3, rows // 2]), "bias": normal((2, 128))}, seed)

    def run(self, given, option=2, out=None):
        return _both_directions(ca.swiglu, given, out, limit=option)

    def check(self, backend, results, option=2):
        checks.assert_results(self.download(backend, results), SWIGLU.expected(self.arrays, limit=option), self.arrays)


class Learning(Job):
    """A formula of two inputs, whose parameter is an array."""

    def __init__(self, rows, seed):
        arrays = inputs(BLEND, (rows, 64), BF16) | {"group_sizes": np.array([rows // 3, rows // 2])}
        super().__init__(arrays | {"t": parameter((2, 1), seed=seed)}, seed)

    def run(self, given, option=2, out=None):
        return _both_directions(BLEND.op, given, out, limit=option)

    def check(self, backend, results, option=2):
        checks.assert_results(self.download(backend, results), BLEND.expected(self.arrays, limit=option), self.arrays)


class Quantize(Job):
    def __init__(self, format, rows, seed):
        super().__init__(checks.without_dy(inputs(SWIGLU, (rows, 200), BF16, scale=F32)), seed)
        self.format = format

    def run(self, given, option=2, out=None):
        return ca.swiglu.quantize(**given, format=self.format, limit=option, out=out)

    def buffers(self, backend, results):
        data, scale, _ = fp8.download(backend, results)
        return ca.Quantized(fp8.put_codes(backend, np.zeros_like(data)), backend.put(blank(scale.shape, scale.dtype)))

    def download(self, backend, results):
        return dict(enumerate(array for array in fp8.download(backend, results) if array is not None))

    def check(self, backend, results, option=2):
        dy = np.zeros((len(self.arrays["x"]), 200), F32)
        fp8.assert_right(backend, results, SWIGLU, self.arrays | {"dy": dy}, limit=option)


class Quantizing(Job):
    """Its results are a dict of `Quantized`, each with the formats that `formats` has under its name."""

    def download(self, backend, results):
        return {(name, part): a for name, q in results.items() for part, a in fp8.parts(backend, q).items()}

    def buffers(self, backend, results):
        shapes = {name: fp8.stored_values(backend, q).shape for name, q in results.items()}
        return {name: fp8.Buffers(backend, shapes[name], **formats).out for name, formats in self.formats.items()}


class BothDirections(Quantizing):
    """y has a first pass for its tensor's scale, and dx one for its columns' scales."""

    def __init__(self, rows, seed):
        super().__init__(inputs(SWIGLU, (rows, 128), BF16, scale=F32), seed)
        self.formats = {
            "y": {"format": fp8.NVFP4, "transposed": fp8.COLUMN_MAJOR},
            "x": {"format": fp8.PACKED, "transposed": fp8.ROW},
        }

    def run(self, given, option=2, out=None):
        y = ca.swiglu.quantize(**checks.without_dy(given), **self.formats["y"], limit=option, out=out and out["y"])
        gradients = out and ca.Grads(x=out["x"])
        return {"y": y, "x": ca.swiglu.backward(**given, **self.formats["x"], limit=option, out=gradients).x}

    def check(self, backend, results, option=2):
        fp8.assert_right(backend, results["y"], SWIGLU, self.arrays, limit=option)
        fp8.assert_gradients(backend, ca.Grads(x=results["x"]), SWIGLU, self.arrays, limit=option)


class Producers(Quantizing):
    """The other kernels that quantise along the rows."""

    def __init__(self, rows, seed):
        super().__init__(steps.permuting(tokens=rows, width=64, seed=seed) | inputs(SILU, (rows, 64), BF16), seed)
        self.formats = {"rows": {"format": fp8.MXFP4}, "norm": {"format": fp8.SQUARE}, "x": {"format": fp8.BLOCKS}}

    def run(self, given, option=2, out=None):
        keywords = {name: formats | {"out": out and out[name]} for name, formats in self.formats.items()}
        keywords["x"]["out"] = out and ca.Grads(x=out["x"])
        return {
            "rows": steps.permute(given, **keywords["rows"]),
            "norm": ca.rms_norm.quantize(given["x"], eps=option, **keywords["norm"]),
            "x": ca.silu.backward(given["dy"], given["x"], alpha=option, **keywords["x"]).x,
        }

    def check(self, backend, results, option=2):
        floats = {name: self.arrays[name] for name in ("x", "dy")}
        fp8.assert_of(backend, results["rows"], steps.permuted(self.arrays))
        fp8.assert_of(backend, results["norm"], deltanet.Case(ca.rms_norm, floats, {"eps": option}).expected()["y"])
        fp8.assert_gradients(backend, ca.Grads(x=results["x"]), SILU, floats, alpha=option)


class DeltaNet(Job):
    def __init__(self, make, rows, seed):
        case = make((1, rows, 64))
        super().__init__(case.arrays, seed)
        self.case = case.having(**self.arrays)

    def _case(self, option):
        if self.case.op is ca.causal_conv1d:
            return self.case.using(activation=dataclasses.replace(SILU, defaults={"alpha": option}))
        return self.case if self.case.op is ca.decay_gate else self.case.using(eps=option)

    def run(self, given, option=2, out=None):
        return _both_directions(self.case.op, given, out, **self._case(option).keywords)

    def check(self, backend, results, option=2):
        self._case(option).assert_right(self.download(backend, results))


class Serving(DeltaNet):
    """A convolution whose rows are sequences of one token, with histories in a pool."""

    def __init__(self, rows, seed):
        super().__init__(lambda shape: deltanet.resumed(deltanet.conv((rows, 1, 64), history=4)), rows, seed)
        self.arrays = self.case.inputs | {
            "history": self.arrays["history"][::-1].copy(),
            "slots": np.arange(rows)[::-1].copy(),
        }

    def run(self, given, option=2, out=None):
        return {"y": ca.causal_conv1d(**given, out=out and out["y"], **self._case(option).keywords)}


class Routed(Job):
    """`route`, then `combine` in both directions, which are the two traversals of `permute` too."""

    def __init__(self, rows, seed):
        case = routing.Case.of("combine with probs", rows, 3, 64, experts=5, align=4, seed=seed, poison=False)
        super().__init__({name: case.arrays[name] for name in ("x", "dy", "probs")}, seed)
        self.case = routing.Case(case.op, case.arrays | self.arrays)
        self.arrays["ids"] = routing.random_ids(rows, 3, 5, seed=seed)

    def run(self, given, option=2, out=None):
        found, floats = ca.route(given["ids"], 5, 4), {name: given[name] for name in ("x", "dy", "probs")}
        return self.case.run(floats | {"rows": found.rows, "choices": found.choices}, out)

    def check(self, backend, results, option=2):
        self.case.assert_right(self.download(backend, results))


def make_job(name, rows=37, seed=0):
    if name == "routing":
        return Routed(rows, seed)
    if name == "activation":
        return Activation(rows, seed)
    if name == "learning":
        return Learning(rows, seed)
    if name == "serving":
        return Serving(rows, seed)
    if name == "both_directions":
        return BothDirections(rows, seed)
    if name == "producers":
        return Producers(rows, seed)
    if name in fp8.FORMATS:
        return Quantize(fp8.FORMATS[name], rows, seed)
    return DeltaNet(getattr(deltanet, name), rows, seed)


NAMES = ("activation", "learning", "128", "row", "tensor", "both_directions", "producers")
NAMES += ("conv", "serving", "l2", "rms", "ungated", "grouped", "decay", "routing")
on_each_job = pytest.mark.parametrize("name", NAMES)
