"""Imports run one way, and importing the package imports no framework."""

import ast
import graphlib
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import cupy_act

PACKAGE = Path(cupy_act.__file__).parent
LAYERS = ["_core", "_cuda", "_families", "_frameworks", "_ops", "math", "_nn", "_patch", "compat"]


def imported_layers(path):
    package = path.relative_to(PACKAGE).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            start = package[: len(package) - node.level + 1]
            yield from (*start, *(node.module or node.names[0].name).split("."))[:1]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            assert "cupy_act" not in ast.unparse(node), f"{path} must import the package relatively"
        elif isinstance(node, ast.Call):
            assert "import_module('cupy_act" not in ast.unparse(node), f"{path} hides an import in a string"


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below(layer):
    files = [*(PACKAGE / layer).rglob("*.py"), *PACKAGE.glob(f"{layer}.py")]
    assert files
    for path in files:
        assert set(imported_layers(path)) <= set(LAYERS[: LAYERS.index(layer) + 1]), path


def test_every_part_of_the_package_has_a_layer():
    parts = {module.name for module in pkgutil.iter_modules([str(PACKAGE)])}
    assert parts - {"nn", "__main__", "cuda_src"} == set(LAYERS)


def test_import_needs_no_framework():
    code = "import sys, cupy_act; print(sorted({'torch', 'jax', 'cupy', 'scipy'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=PACKAGE.parent).strip() == "[]"


def imported_modules(path):
    """Inside functions too, where a cycle can hide."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for name in node.names:
                files = base / f"{name.name}.py", base / name.name / "__init__.py", base.with_suffix(".py")
                yield next((file for file in files if file.exists()), base / "__init__.py")


def test_no_import_cycle():
    imports = {path: set(imported_modules(path)) for path in PACKAGE.rglob("*.py")}
    assert set(graphlib.TopologicalSorter(imports).static_order()) == set(imports)
