"""Bars in a real terminal, a real pipe and a real kernel."""

import contextlib
import os
import subprocess
import sys

import nbclient
import nbformat
import pytest

SCRIPT = """
import time, featurestore as fst
def slow():
    for _ in range(4):
        time.sleep({pause})
        yield dict(x=[1, 2, 3])
store = fst.write({path!r}, slow(), mode="w", progress={progress})
"""


def script(path, *, progress=True, pause=0.3):
    return SCRIPT.format(path=str(path), progress=progress, pause=pause)


def in_terminal(code):
    termios = pytest.importorskip("termios")
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    subprocess.run([sys.executable, "-c", code], stderr=theirs, stdout=theirs, check=True)
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
        while data := terminal.read(4096):
            shown += data
    return shown.decode()


def test_a_terminal_shows_a_bar_unless_told_not_to(path):
    assert "Writing: 12.0 rows" in in_terminal(script(path))
    assert in_terminal(script(path, progress=False)) == ""


def test_a_pipe_gets_nothing(path):
    done = subprocess.run([sys.executable, "-c", script(path)], capture_output=True, check=True)
    assert done.stdout == done.stderr == b""


def test_a_notebook_shows_a_widget(path):
    cells = [nbformat.v4.new_code_cell(script(path, progress=flag)) for flag in (True, False)]
    notebook = nbformat.v4.new_notebook(cells=cells)
    nbclient.execute(notebook)
    (output,), silent = (cell.outputs for cell in notebook.cells)
    assert "application/vnd.jupyter.widget-view+json" in output.data
    assert silent == []
