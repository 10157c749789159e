"""`Grads` and `Quantized` as JAX pytrees. They may reach `jit` before any op has loaded the JAX bridge."""

import contextlib
import dataclasses
import sys
import threading

from .._core.results import CONTAINERS
from .dispatch import is_dynamo

_lock = threading.Lock()
_is_registered = False


def register_with_jax() -> None:
    """Does nothing until JAX has been imported, and nothing a second time."""
    global _is_registered
    if is_dynamo() or _is_registered or "jax" not in sys.modules:
        return
    register = getattr(sys.modules.get("jax.tree_util"), "register_dataclass", None)
    with _lock:
        if register is None or _is_registered:  # a JAX that is half imported, or old, must not fail other frameworks
            return
        for container in CONTAINERS:
            fields = dataclasses.fields(container)
            static = [field.name for field in fields if field.metadata.get("static")]
            with contextlib.suppress(Exception):  # nor must one whose function has changed
                register(container, [field.name for field in fields if field.name not in static], static)
        _is_registered = True
