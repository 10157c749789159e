"""Under `jax.jit`, any valid quantising call is within the reference's bounds."""

import hypothesis
import jax
import numpy as np
import pytest

from tests.fp8 import checks as fp8
from tests.properties import calls
from tests.properties.search import copies, search
from tests.support.backends import Jax
from tests.support.checks import without_dy


@copies
@pytest.mark.bridge
@pytest.mark.thorough
@pytest.mark.parametrize("method", ["quantize", "backward"])
def test_an_activation(method, copy):
    def check(draw):
        subject, arrays, options = calls.activation(draw)
        formats = calls.quantizing(draw, arrays["dy" if method == "quantize" else "x"].shape, dense=True)
        keywords = (without_dy(arrays) if method == "quantize" else arrays) | formats | options
        given = {name: keywords.pop(name) for name in list(keywords) if isinstance(keywords[name], np.ndarray)}
        hypothesis.note(f"{subject.op!r} { ({name: (a.shape, a.dtype.name) for name, a in given.items()}) } {keywords}")
        with jax.enable_x64():
            result = jax.jit(lambda given: getattr(subject.op, method)(**given, **keywords))(Jax().put_all(given))
            assert_right = fp8.assert_right if method == "quantize" else fp8.assert_gradients
            assert_right(Jax(), result, subject, arrays, formats.get("quant_scale"), **options)

    search(check, 10)
