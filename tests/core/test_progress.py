"""Bars in a real terminal, a real pipe and a real kernel."""

import contextlib
import os
import re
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
    assert "Writing: 12 rows" in in_terminal(script(path))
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


def outputs_of(*cells):
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.execute(notebook, allow_errors=True)
    # A saved widget would come back as "model not found".
    assert "jupyter.widget" not in nbformat.writes(notebook)
    return [cell.outputs for cell in notebook.cells]


def test_a_notebook_gets_a_bar_only_for_slow_work_and_a_red_one_after_stop(path):
    writer = f"with fst.writer({str(path)!r}, mode='w') as w:\n    for b in %s(): w.append(b)"
    quick = "import featurestore._base.progress as p; p.DELAY_SECONDS = 600\n"
    quick += script(path, pause=0) + "store['x'].value_counts(); store.verify()\n"
    green, red = "#388e3c", "#d32f2f"
    cells = {
        quick + "p.DELAY_SECONDS = 0.5": None,
        script(path, progress=False): None,
        script(path): green,
        writer % "slow": green,
        STOPPED + f"fst.write({str(path)!r}, stopped(), mode='w')": red,
        writer % "stopped": red,
        # As early stopping does.
        "with p.progress_bar('<b>', 9, enabled=True) as go: time.sleep(0.6); go(1)": green,
    }
    for outputs, color in zip(outputs_of(*cells), cells.values(), strict=True):
        if color is None:
            assert outputs == []
            continue
        shown, *errors = outputs
        assert [error.ename for error in errors] == ["KeyboardInterrupt"] * (color == red)
        assert color in shown.data["text/html"] and "<b>" not in shown.data["text/html"]


LEARNERS = """
import time, numpy as np, featurestore as fst, featurestore._base.progress as p
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
x = np.random.default_rng(0).normal(size=(600, 8))
store = fst.write({path!r}, dict(x=x, b=-x, c=x * x, y=x[:, :3].argmax(1)), progress=False)
train, val = store.split([0.8, 0.2])
p.DELAY_SECONDS = 0
own_fit = SGDClassifier.fit
SGDClassifier.fit = lambda *args, **options: (time.sleep(1), own_fit(*args, **options))
"""


def test_a_call_shows_one_bar_that_counts_the_whole_job(path):
    pipeline = "make_pipeline(StandardScaler(), StandardScaler(), LogisticRegression())"
    calls = {
        "fst.sklearn.probe(train, val, x=['x', 'b', 'c'])": r"3 of 3 columns · 'c' scores 0\.",
        "fst.sklearn.fit(SGDClassifier(), train, val=val, epochs=28)": "28 of 28 epochs · epoch 28",
        "fst.sklearn.fit(SGDClassifier(), train)": "SGDClassifier, in memory",
        f"fst.sklearn.cross_validate({pipeline}, store)": "Cross-validating: 2 of 2",
        f"fst.sklearn.fit({pipeline}, store)": "2 of 2 steps",
        "fst.xgboost.train(dict(objective='multi:softprob'), train)": "10 of 10 rounds",
        "store.audit(y='y', against=val)": "4 of 4 steps",
        "store['x'].describe(by='y')": "600 of 600 rows",
        f"fst.build_index({str(path)!r})": "the index finds",
    }
    _, *outputs = outputs_of(LEARNERS.format(path=str(path)), *(f"_ = {call}" for call in calls))
    for (call, text), shown in zip(calls.items(), outputs, strict=True):
        assert [output.output_type for output in shown] == ["display_data"], (call, shown)
        assert re.search(text, shown[0].data["text/plain"]), (call, shown)
