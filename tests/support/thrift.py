"""Settings that save time. They must be made before NumPy, PyTorch and JAX load."""

import gc
import importlib.metadata
import os

# Importing a framework or tracing a graph makes millions of objects, which the collector would scan again and again.
GC_THRESHOLDS = (50_000, 20, 100)


def quick_xla_flags():
    """XLA's flags, plus those that halve its time to compile for the CPU. It aborts on a flag that it does not know."""
    flags = [os.environ.get("XLA_FLAGS", ""), "--xla_backend_optimization_level=0"]
    if any(jaxlib.version.startswith("0.10.") for jaxlib in importlib.metadata.distributions(name="jaxlib")):
        flags += ["--xla_cpu_use_fusion_emitters=false", "--xla_cpu_parallel_codegen_split_count=1"]
    return " ".join(flags).strip()


def apply():
    gc.set_threshold(*GC_THRESHOLDS)
    # The workers already fill the cores. Two threads, since the library's blocks depend on how many PyTorch has.
    os.environ.setdefault("OMP_NUM_THREADS", "2")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Inductor would build a probe for each vector extension of the CPU. Its own loops are not under test.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
