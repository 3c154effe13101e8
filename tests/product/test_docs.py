"""The manual's examples run, and it leaves nothing out. `make docs` checks its links."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import featurestore as fst

ROOT = Path(__file__).parents[2]
PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("docs/guides/*.md")),
]
BLOCK = re.compile(r"^```python( notest)?\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def name(page):
    return page.name


@pytest.mark.damages_store  # Some pages show what damage looks like.
@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=name)
def test_examples_run(page, tmp_path, monkeypatch):
    """A page's blocks are one script. Those that need a cloud bucket or a GPU are only compiled."""
    if page.stem == "fastai":
        pytest.importorskip("fastai")
    blocks = BLOCK.findall(page.read_text())
    for _, code in blocks:
        compile(code, page, "exec")
    script = tmp_path / "page.py"
    script.write_text("\n".join(code for skipped, code in blocks if not skipped))
    monkeypatch.setenv("MPLBACKEND", "agg")
    # Run as text, as a notebook runs cells, so that spawned workers do not run the page again.
    command = [sys.executable, "-c", "exec(compile(open('page.py').read(), 'page.py', 'exec'))"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_the_reference_has_every_public_name():
    pages = "".join(page.read_text() for page in ROOT.glob("docs/api/*.md"))
    for module in (fst, fst.sklearn, fst.torch, fst.xgboost):
        assert [n for n in module.__all__ if f"::: {module.__name__}.{n}\n" not in pages] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page for page in PAGES[1:] if page.relative_to(ROOT).as_posix() not in readme] == []


def test_linked_notebooks_and_scripts_exist():
    """`make docs` checks only the links to pages and pictures."""
    links = [(p, t) for p in PAGES for t in re.findall(r"\]\((\S+\.(?:ipynb|py))\)", p.read_text())]
    assert links and [target for page, target in links if not (page.parent / target).exists()] == []
