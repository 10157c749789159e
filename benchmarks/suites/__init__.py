"""A suite is a function from a `Bench` to its cases, one to a file. Listing cases must cost nothing."""

from . import catalogue, memory, numpy_backend, startup, swiglu

SUITES = {
    "swiglu": swiglu.cases,
    "catalogue": catalogue.cases,
    "memory": memory.cases,
    "startup": startup.cases,
    "numpy": numpy_backend.cases,
}
