"""What a missing or unsuitable CuPy or NVRTC raises, and that the advice follows the framework's build."""

import configparser
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from packaging.requirements import Requirement

from cupy_act import __main__ as demo
from cupy_act._cuda import gpu, install
from tests.emulator import driver_library
from tests.emulator.nvrtc import kernels_of
from tests.kernels.test_compile import main_job

# What these releases answer to nvrtcGetSupportedArchs, from sm_75 on.
HOPPER = (75, 80, 86, 87, 89, 90)
KNOWN = {
    (12, 0): HOPPER,
    (12, 1): HOPPER,
    (12, 8): (*HOPPER, 100, 101, 120),
    (12, 9): (*HOPPER, 100, 101, 103, 120, 121),
    (13, 0): (*HOPPER, 88, 100, 103, 110, 120, 121),
}


@pytest.fixture(autouse=True)
def have(tmp_path, monkeypatch):
    """Installs packages into an empty folder, the only place where the advice looks."""
    distributions = install.metadata.distributions
    monkeypatch.setattr(install, "find_spec", lambda name: PathFinder.find_spec(name, [str(tmp_path)]))
    in_folder = SimpleNamespace(distributions=lambda name: distributions(name=name, path=[str(tmp_path)]))
    monkeypatch.setattr(install, "metadata", in_folder)

    def have(torch=False, jax=None, cupy=None, pytest=False):
        files = {
            "torch/__init__.py": torch is not False and "raise AssertionError('imported')",
            "torch/version.py": torch is not False and f"cuda = {torch!r}",
            f"jax_cuda{jax}_plugin/__init__.py": jax and "raise AssertionError('imported')",
            f"cupy_cuda{cupy}x-14.2.0.dist-info/METADATA": cupy and f"Name: cupy-cuda{cupy}x",
            "pytest/__init__.py": pytest and "pass",
        }
        for name, text in files.items():
            if text:
                (tmp_path / name).parent.mkdir(exist_ok=True)
                (tmp_path / name).write_text(text)

    return have


@pytest.fixture
def cupy(monkeypatch):
    fake = MagicMock(__version__="14.2.0")
    fake.cuda.runtime.deviceGetAttribute.return_value = 0
    fake.cuda.driver.funcGetAttribute.return_value = 0
    monkeypatch.setitem(sys.modules, "cupy", fake)
    monkeypatch.setattr(gpu, "_driver_library", driver_library)
    return fake


@pytest.fixture(scope="module")
def kernel():
    return kernels_of(main_job)[0]


def card(cupy, architecture, nvrtc):
    cupy.cuda.nvrtc.getVersion.return_value, cupy.cuda.nvrtc.getSupportedArchs.return_value = nvrtc, KNOWN[nvrtc]
    cupy.cuda.Device().compute_capability = str(architecture)
    major, minor = divmod(architecture, 10)
    cupy.cuda.runtime.getDeviceProperties.return_value = {"name": b"card", "major": major, "minor": minor}
    cupy.cuda.runtime.driverGetVersion.return_value = 13000
    return gpu.Gpu(0)


@pytest.mark.parametrize(
    ("installed", "expected"),
    [
        ({"torch": "12.8"}, r': pip install "\.\[cuda12\]".*torch is built for CUDA 12$'),
        ({"torch": "13.0", "cupy": 13}, r': pip install "\.\[cuda13\]".*torch is built for CUDA 13$'),
        ({"torch": "12.8", "cupy": 13}, r': pip uninstall cupy-cuda13x, then pip install "\.\[cuda12\]"'),
        ({"jax": 13}, r"\[cuda13\].*jax is built for CUDA 13$"),
        ({"torch": None, "jax": 12}, r"\[cuda12\].*jax is built for CUDA 12$"),
        ({"torch": None}, r"\[cuda13\].*\[cuda12\].*nvidia-smi"),
        ({}, r"\[cuda13\].*\[cuda12\].*nvidia-smi"),
    ],
)
def test_no_cupy(have, monkeypatch, installed, expected):
    have(**installed)
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ImportError, match=f"needs CuPy.*{expected}"):
        install.import_cupy()


@pytest.mark.parametrize("build", [("torch", 12), ("jax", 13)])
def test_of_two_frameworks_the_one_in_use_decides(have, monkeypatch, build):
    have(torch="12.8", jax=13)
    monkeypatch.setattr(install, "sys", SimpleNamespace(modules={build[0]}))
    assert install.framework_build() == build


def test_cupy_14_1_0_is_refused_only_without_pytest(have, cupy):
    cupy.__version__ = "14.1.0"
    with pytest.raises(ImportError, match=r"14\.1\.0.*pip install"):
        install.import_cupy()
    have(pytest=True)
    PathFinder.invalidate_caches()
    assert install.import_cupy() is cupy


@pytest.mark.parametrize(
    ("architecture", "nvrtc"),
    [(90, (12, 0)), (89, (12, 1)), (100, (12, 8)), (121, (12, 8)), (103, (12, 9)), (110, (13, 0))],
)
def test_the_first_nvrtc_for_a_card(cupy, kernel, architecture, nvrtc):
    assert card(cupy, architecture, nvrtc).load(kernel) is cupy.RawModule().get_function().kernel.ptr


@pytest.mark.parametrize(
    ("architecture", "nvrtc", "installed", "expected"),
    [
        (89, (12, 0), {}, r'"nvidia-cuda-nvrtc-cu12>=12\.1,<13"'),
        (100, (12, 1), {}, r'"nvidia-cuda-nvrtc-cu12>=12\.8,<13"'),
        (103, (12, 8), {"jax": 12}, r'"nvidia-cuda-nvrtc-cu12>=12\.9,<13"'),
        (103, (12, 8), {"torch": "12.8"}, r"install a torch built for CUDA 12\.9 or later"),
        (103, (12, 8), {"torch": "13.0", "cupy": 12}, r"pip uninstall cupy-cuda12x.*\[cuda13\]"),
        (110, (12, 9), {"jax": 12}, r"switch jax and cupy_act to CUDA 13.*\[cuda13\]"),
        (107, (13, 0), {}, r'"nvidia-cuda-nvrtc>=13\.1,<14"'),
    ],
)
def test_an_nvrtc_too_old_for_the_card(have, cupy, kernel, architecture, nvrtc, installed, expected):
    have(**installed)
    with pytest.raises(ImportError, match=rf"sm_{architecture}\) with NVRTC {nvrtc[0]}\.{nvrtc[1]}: .*{expected}"):
        card(cupy, architecture, nvrtc).load(kernel)
    cupy.RawModule.assert_not_called()


def test_the_demo_falls_back_on_an_old_nvrtc(cupy):
    card(cupy, 103, (12, 9))
    assert demo._find_gpu() == (cupy, "")
    card(cupy, 103, (12, 8))
    xp, reason = demo._find_gpu()
    assert xp.__name__ == "numpy"
    assert "nvidia-cuda-nvrtc-cu12>=12.9" in reason


@pytest.mark.parametrize(
    ("error", "raised", "expected"),
    [
        (RuntimeError("Failed to find CUDA headers. Please install"), ImportError, r"headers.*\[cuda13\]"),
        (PermissionError("read-only"), OSError, "CUPY_CACHE_DIR"),
        (RuntimeError("another"), RuntimeError, "^another$"),
    ],
)
def test_a_failure_to_compile(cupy, kernel, error, raised, expected):
    cupy.RawModule().get_function.side_effect = error
    with pytest.raises(raised, match=expected):
        card(cupy, 90, (13, 0)).load(kernel)


@pytest.mark.parametrize(
    ("name", "broken", "mended"),
    [
        ("numpy", "2.1.1", "2.1.2"),
        ("cupy-cuda12x", "14.1.0", "14.1.1"),
        ("cupy-cuda13x", "14.1.0", "14.1.1"),
        ("nvidia-cuda-nvrtc-cu12", "12.0.140", "12.1.55"),
    ],
)
def test_pip_is_kept_from_broken_releases(name, broken, mended):
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[2] / "setup.cfg")
    extras = setup["options.extras_require"]
    lines = (setup["options"]["install_requires"] + extras["cuda12"] + extras["cuda13"]).split()
    allowed = {requirement.name: requirement.specifier for requirement in map(Requirement, lines)}[name]
    assert broken not in allowed
    assert mended in allowed
