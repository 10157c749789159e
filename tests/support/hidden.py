"""Imports the PyTorch bridge as if private names of torch had moved. Call it in a process of its own."""

import pkgutil
import sys
from unittest import mock


def import_without(is_hidden):
    """Torch keeps the names, since it needs most of them itself. Gives the module that probes them."""
    assert "cupy_act._frameworks.torch" not in sys.modules
    resolve = pkgutil.resolve_name

    def moved(path):
        if is_hidden(path):
            raise AttributeError(path)
        return resolve(path)

    with mock.patch.object(pkgutil, "resolve_name", moved):
        from cupy_act._frameworks.torch import internals
    return internals
