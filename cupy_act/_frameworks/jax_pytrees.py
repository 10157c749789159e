"""The containers of results as JAX pytrees. They may reach `jit` before any op has loaded the JAX bridge."""

import jax

from .._core.results import CONTAINERS, split_fields

for _container in CONTAINERS:
    jax.tree_util.register_dataclass(_container, *split_fields(_container))
