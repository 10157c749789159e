"""Runs the Python blocks of each page, top to bottom in one namespace. They hold their own assertions."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def blocks_of(page):
    """Each behind blank lines, so that a traceback gives the page's line numbers."""
    text = page.read_text()
    return ["\n" * text.count("\n", 0, match.start(1)) + match[1] for match in BLOCK.finditer(text)]


def pages():
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))):
        if blocks := blocks_of(page):
            needs_gpu = re.search(r"^(import|from) cupy\b", blocks[0], re.MULTILINE)
            yield pytest.param(page, id=page.name, marks=pytest.mark.gpu if needs_gpu else pytest.mark.bridge)


@pytest.mark.parametrize("page", list(pages()))
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in blocks_of(page):
        exec(compile(block, str(page), "exec"), namespace)
