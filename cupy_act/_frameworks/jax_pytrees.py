"""`Grads` and `Quantized` as JAX pytrees. They may reach `jit` before any op has loaded the JAX bridge."""

import dataclasses

import jax

from .._core.results import CONTAINERS

for _container in CONTAINERS:
    _static = [field.name for field in dataclasses.fields(_container) if field.metadata.get("static")]
    _arrays = [field.name for field in dataclasses.fields(_container) if field.name not in _static]
    jax.tree_util.register_dataclass(_container, _arrays, _static)
