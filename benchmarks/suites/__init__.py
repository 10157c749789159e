"""A suite is a function from a `Bench` to its cases. Listing cases must cost nothing."""

import importlib

from . import cpu, scaling


def _in_files(*names: str) -> dict:
    return {name: importlib.import_module(f".{name}", __name__).cases for name in names}


# They run in this order.
SUITES = {
    **_in_files("sweep", "host", "swiglu", "catalogue", "defined", "parameters", "experts", "routing", "fp8"),
    **_in_files("fp8_training", "fp8_layers", "layouts", "deltanet", "conv_serving", "norms", "scaling"),
    "memory": scaling.memory_cases,
    **_in_files("startup", "models"),
    **_in_files("layers", "bridges"),  # These attach the profiler, which slows every later launch.
    "numpy": cpu.numpy_cases,
    "cpu_torch": cpu.torch_cases,
    "cpu_jax": cpu.jax_cases,
}
