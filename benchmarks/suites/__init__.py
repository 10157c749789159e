"""A suite is a function from a `Bench` to its cases, one to a file. Listing cases must cost nothing."""

from . import (
    bridges,
    catalogue,
    conv_serving,
    cpu_jax,
    cpu_torch,
    defined,
    deltanet,
    experts,
    fp8,
    host,
    layouts,
    memory,
    norms,
    numpy_backend,
    parameters,
    startup,
    sweep,
    swiglu,
)

# They run in this order. `bridges` attaches the profiler, which slows every later launch, so it comes late.
SUITES = {
    "sweep": sweep.cases,
    "host": host.cases,
    "swiglu": swiglu.cases,
    "catalogue": catalogue.cases,
    "defined": defined.cases,
    "parameters": parameters.cases,
    "experts": experts.cases,
    "fp8": fp8.cases,
    "layouts": layouts.cases,
    "deltanet": deltanet.cases,
    "conv_serving": conv_serving.cases,
    "norms": norms.cases,
    "memory": memory.cases,
    "startup": startup.cases,
    "bridges": bridges.cases,
    "numpy": numpy_backend.cases,
    "cpu_torch": cpu_torch.cases,
    "cpu_jax": cpu_jax.cases,
}
