"""Whether the installed CuPy and NVRTC can do the job, and what to install if not."""

import contextlib
import runpy
import sys
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_CACHE = "cupy_act: CuPy cannot write its kernel cache ({}); set CUPY_CACHE_DIR to a writable folder"
# The oldest NVRTC for each architecture that needs one after 12.0. Those that need CUDA 13 are not listed.
_FIRST_NVRTC = {89: (12, 1), 100: (12, 8), 101: (12, 8), 103: (12, 9), 120: (12, 8), 121: (12, 8)}


def framework_build() -> tuple[str, int] | None:
    """An installed framework and the major CUDA release that it is built for. Imports neither, as that is slow."""
    builds = [("jax", major) for major in (13, 12) if find_spec(f"jax_cuda{major}_plugin")]
    torch = find_spec("torch")
    if torch and torch.origin and (cuda := runpy.run_path(str(Path(torch.origin).with_name("version.py")))["cuda"]):
        builds.insert(0, ("torch", int(cuda.split(".")[0])))
    return min(builds, key=lambda build: build[0] not in sys.modules, default=None)  # the one in use goes first


def _extra(major: int) -> str:
    command = f'pip install ".[cuda{major}]"'
    for other in {"cupy-cuda12x", "cupy-cuda13x"} - {f"cupy-cuda{major}x"}:
        if any(metadata.distributions(name=other)):  # Both would write the same files.
            command = f"pip uninstall {other}, then {command}"
    return f"{command} in cupy_act's checkout"


def advice() -> str:
    """How to get CuPy and NVRTC. A framework's build decides, as a process should load one CUDA release."""
    if build := framework_build():
        return f"{_extra(build[1])}, as your {build[0]} is built for CUDA {build[1]}"
    return 'pip install ".[cuda13]" in cupy_act\'s checkout, or ".[cuda12]" if nvidia-smi shows CUDA 12'


def _upgrade_advice(installed: tuple[int, int], needed: tuple[int, int]) -> str:
    release, (name, major) = "{}.{}".format(*needed), framework_build() or (None, installed[0])
    if major > installed[0]:  # The wrong extra is installed.
        return advice()
    if name == "torch":  # It pins NVRTC, which must not be upgraded under it.
        return f"install a torch built for CUDA {release} or later, then cupy_act's extra for it, cuda12 or cuda13"
    if needed[0] > installed[0]:
        return f"switch {'jax and cupy_act ' if name else ''}to CUDA {needed[0]}: {_extra(needed[0])}"
    return f'pip install --upgrade "nvidia-cuda-nvrtc{"-cu12" if needed[0] == 12 else ""}>={release},<{needed[0] + 1}"'


def import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise ImportError(f"cupy_act needs CuPy for arrays on a GPU: {advice()}") from error
    except OSError as error:
        raise OSError(_CACHE.format(error)) from error
    # That release imports pytest as soon as anything looks through sys.modules, as torch and `inspect` do.
    if cupy.__version__ == "14.1.0" and not find_spec("pytest"):
        raise ImportError(f"cupy_act cannot use CuPy 14.1.0, which fails without pytest. To replace it: {advice()}")
    return cupy


def nvrtc_version(cupy: Any) -> tuple[int, int]:
    try:
        return cupy.cuda.nvrtc.getVersion()
    except (RuntimeError, OSError) as error:
        raise ImportError(f"cupy_act needs NVRTC to compile its kernels: {advice()}") from error


def check_nvrtc(cupy: Any, architecture: int) -> None:
    """Raise unless NVRTC can compile kernels that a card of this architecture runs."""
    version, known = nvrtc_version(cupy), cupy.cuda.nvrtc.getSupportedArchs()
    # For a card beyond NVRTC's newest, CuPy compiles for that one. The result runs only within its generation.
    target = min(architecture, max(known))
    lacks_float8 = architecture == 89 and version < _FIRST_NVRTC[89]  # 12.0 has those instructions for sm_90 alone
    if target not in known or target // 10 != architecture // 10 or lacks_float8:
        needed = max(_FIRST_NVRTC.get(architecture, (13, 0)), (version[0], version[1] + 1))
        raise ImportError(
            f"cupy_act cannot compile for this GPU (sm_{architecture}) with NVRTC {version[0]}.{version[1]}: "
            + _upgrade_advice(version, needed)
        )


@contextlib.contextmanager
def explaining_compile_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(_CACHE.format(error)) from error
    except RuntimeError as error:
        # CuPy wants them even for a source that includes none. Its own advice would replace torch's CUDA packages.
        if "CUDA headers" in str(error):
            raise ImportError(f"cupy_act needs CUDA's headers for CuPy to compile: {advice()}") from error
        raise
