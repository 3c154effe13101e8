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


STOPPED = """
import os, signal
def stopped():
    yield from slow()
    os.kill(os.getpid(), signal.SIGINT)  # As the Stop button does.
    time.sleep(60)
"""


def test_a_notebook_gets_widgets_only_for_slow_work_and_red_ones_after_stop(path):
    writer = f"with fst.writer({str(path)!r}, mode='w') as w:\n    for b in %s(): w.append(b)"
    quick = "import featurestore._base.progress as p; p.DELAY_SECONDS = 600\n"
    quick += script(path, pause=0) + "store['x'].value_counts(); store.verify()\n"
    cells = {
        quick + "p.DELAY_SECONDS = 0.5": None,
        script(path, progress=False): None,
        script(path): "success",
        writer % "slow": "success",
        STOPPED + f"fst.write({str(path)!r}, stopped(), mode='w')": "danger",
        writer % "stopped": "danger",
        # As early stopping does.
        "with p.progress_bar('', 9, enabled=True) as go: time.sleep(0.6); go(1)": "success",
    }
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.execute(notebook, allow_errors=True)
    state = notebook.metadata.widgets["application/vnd.jupyter.widget-state+json"]["state"]
    for cell, style in zip(notebook.cells, cells.values(), strict=True):
        if style is None:
            assert cell.outputs == []
            continue
        shown, *errors = cell.outputs
        assert [error.ename for error in errors] == ["KeyboardInterrupt"] * (style == "danger")
        box = state[shown.data["application/vnd.jupyter.widget-view+json"]["model_id"]]
        bar = state[box["state"]["children"][1].removeprefix("IPY_MODEL_")]
        assert bar["state"]["bar_style"] == style
    boxes = [model for model in state.values() if model["model_name"] == "HBoxModel"]
    assert len(boxes) == 5
