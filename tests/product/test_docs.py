"""The manual's examples run, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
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


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
