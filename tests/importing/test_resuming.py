"""Imports that are killed, rerun, or rerun with other inputs."""

import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from oracles import assert_holds, tree

import featurestore as fst
from featurestore._cli import main
from featurestore._sources import formats
from featurestore._write.transaction import Transaction

ROWS = 120
X = np.arange(ROWS * 16, dtype=np.float32).reshape(ROWS, 16)
Y = np.arange(ROWS)
CLIPS = [row[: i % 17] for i, row in enumerate(X)]

# Kills itself in the middle of an import, with some rows committed and more appended.
KILLED = """
import os, signal, sys
import numpy as np
import featurestore as fst
from featurestore._format import schema
from featurestore._write.transaction import Transaction

schema.SHARD_BYTES, append = 1024, Transaction.append

def append_or_die(transaction, batch, **options):
    append(transaction, batch, **options)
    if transaction.rows > transaction.committed.rows >= {after}:
        os.kill(os.getpid(), signal.SIGKILL)

Transaction.append = append_or_die
fst.write("store.zarr", {source}, **{options})
"""


def parts():
    for number, rows in enumerate(np.split(Y, [7, 7, 70])):
        torch.save(torch.tensor(X[rows]), f"x{number}.pt")
        np.save(f"y{number}.npy", rows)
    return {"x": X, "y": Y}


def pickles():
    with open("a.pkl", "wb") as file:
        for record in [ROWS, *zip(CLIPS, Y, strict=True)]:
            pickle.dump(record, file)
    return {"x": CLIPS, "y": Y}


def samples():
    os.makedirs("acts/a")
    for number, row in enumerate(X):
        np.save(f"acts/a/{number}.npy", row)
    Path("acts/t.csv").write_text("id,y\n" + "".join(f"a/{n}.npy,a\n" for n in Y))
    return {"x": X, "y": ["a"] * ROWS, "id": [f"a/{n}.npy" for n in Y]}


SOURCES = {
    "globs": (parts, "{'x': 'x*.pt', 'y': 'y*.npy'}"),
    "files and arrays": (parts, f"{{'x': fst.files('x*.pt'), 'y': np.arange({ROWS})}}"),
    "pickles": (pickles, "fst.files('a.pkl', stack=True)"),
    "table": (samples, "fst.table('acts/t.csv', files={'x': 'id'})"),
    "folders": (samples, "fst.folders('acts')"),
}


def kill_an_import(source, after, **options):
    options |= {"memory": 16384, "chunk_size": 256}
    code = KILLED.format(source=source, after=after, options=options)
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == -signal.SIGKILL
    store = fst.open("store.zarr")
    assert not store.complete
    return len(store), options


@pytest.mark.parametrize("name", SOURCES)
def test_a_killed_import_resumes_and_a_finished_one_reads_nothing(name, path, monkeypatch):
    prepare, source = SOURCES[name]
    expected = prepare()
    ragged = {"ragged": "x"} if name == "pickles" else {}
    committed, options = kill_an_import(source, 30, **ragged)
    assert 30 <= committed < ROWS
    first_shard = min(file for file in (path / "x/c").rglob("0") if file.is_file())
    before = first_shard.stat().st_mtime_ns
    store = fst.write(path, eval(source), **options)
    assert store.complete
    assert_holds(store, expected)
    assert first_shard.stat().st_mtime_ns == before

    finished = tree(path)
    monkeypatch.setattr(formats, "records", None)
    assert len(fst.write(path, eval(source), **options)) == ROWS
    assert tree(path) == finished


def test_a_killed_append_resumes(path, small_shards):
    parts()
    fst.write(path, {"x": X[:5]}, chunk_size=256)
    committed, options = kill_an_import("'x*.pt'", 30, mode="a")
    assert 30 <= committed < ROWS
    assert_holds(fst.write(path, "x*.pt", **options), {"x": np.concatenate([X[:5], X])})


def test_changed_inputs_are_not_taken_for_the_same(path):
    parts()

    def refused(data, **options):
        with pytest.raises(FileExistsError, match='mode="w"'):
            fst.write(path, data, **options)

    source = fst.files("x*.pt")
    fst.write(path, {"x": source, "y": Y})
    assert len(fst.write(path, {"x": os.path.abspath("x*.pt"), "y": Y.copy()})) == ROWS
    refused({"x": source, "y": Y[::-1]})
    refused({"x": source, "z": Y})
    refused({"x": fst.files(["x3.pt", "x0.pt", "x1.pt", "x2.pt"]), "y": Y})
    refused({"x": source, "y": Y}, precision={"x": "float16"})
    torch.save(torch.tensor(-X[:7]), "x0.pt")
    refused({"x": source, "y": Y})
    assert fst.write(path, {"x": source, "y": Y}, mode="w")["x"][1, 0] == -16


def test_a_changed_sample_or_label_changes_a_table(path):
    samples()
    source = fst.table("acts/t.csv", files={"x": "id"})
    for change in (
        lambda: np.save("acts/a/77.npy", X[0]),
        lambda: Path("acts/t.csv").write_text("id,y\na/0.npy,b\n"),
    ):
        fst.write(path, source, mode="w")
        change()
        with pytest.raises(FileExistsError):
            fst.write(path, source)


def test_a_rerun_does_not_finish_past_a_failed_checksum(path, small_shards):
    parts()
    data = bytearray(Path("x2.pt").read_bytes())
    data[data.index(X[8].tobytes())] ^= 1
    Path("x2.pt").write_bytes(data)
    for _ in range(3):
        with pytest.raises(fst.SourceError, match=r"x2\.pt .*checksum"):
            fst.write(path, "x*.pt", memory=16384, chunk_size=256)
        assert not fst.open(path).complete


def test_a_rerun_does_not_finish_past_a_sample_of_several_records(path):
    os.makedirs("acts/a")
    for number in range(4):
        with open(f"acts/a/{number}.npy", "wb") as file:
            for _ in range(2 if number == 2 else 1):
                np.save(file, np.zeros(4096))
    for _ in range(2):
        with pytest.raises(fst.SourceError, match=r"2\.npy holds several records"):
            fst.write(path, fst.folders("acts"), memory="64KB")


@pytest.mark.parametrize("files", [None, {"x": "id"}])
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_table_that_was_stopped_after_its_last_row(suffix, files, path, monkeypatch):
    expected = samples()
    if suffix == "parquet":
        expected["z"] = X[:, :2]
        pd.read_csv("acts/t.csv").assign(z=list(expected["z"])).to_parquet("acts/t.parquet")
    if not files:
        del expected["x"]
    source = fst.table(f"acts/t.{suffix}", files=files)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Transaction, "close", Mock(side_effect=KeyboardInterrupt))
        fst.write(path, source)
    assert (len(fst.open(path)), fst.open(path).complete) == (ROWS, False)
    assert_holds(fst.write(path, source), expected)


def run(*arguments):
    return CliRunner().invoke(main, ["import", *arguments])


def test_the_command_resumes_what_python_began(path):
    expected = parts()
    kill_an_import(SOURCES["globs"][1], 30)
    for _ in range(2):
        result = run("store.zarr", "x=x*.pt", "y=y*.npy", "--chunk-size", "256")
        assert (result.exit_code, result.output) == (0, "store.zarr: 120 rows of x, y\n")
    assert_holds(fst.open(path), expected)


def test_the_command_takes_each_kind_of_source():
    expected = samples()
    np.savez("a.npz", images=X, labels=Y, note=3)
    torch.save((torch.tensor(X), torch.tensor(Y)), "a.pt")
    as_a_shell_sorts = sorted(map(str, Path("acts/a").iterdir()))
    for arguments, columns in (
        (["acts/"], expected),
        (["acts/t.csv", "--files", "id", "--columns", "z=y"], {"x": X, "z": expected["y"]}),
        ([*as_a_shell_sorts, "--stack"], {"x": X}),
        (["a.npz", "--key", "x=images", "--key", "labels"], {"x": X, "labels": Y}),
        (["a.npz", "--key", "images", "--precision", "x=float16"], {"x": X.astype("f2")}),
        (["a.pt", "--key", "0", "--key", "1"], {"x": X, "y": Y}),
        (["z=a.npz", "--key", "z=labels"], {"z": Y}),
    ):
        result = run("store.zarr", *arguments, "--mode", "w")
        assert result.exit_code == 0, result.output
        assert_holds(fst.open("store.zarr"), columns)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing*.pt"], "No file matches"),
        (["a.npy"], "(In a shell: --trust.)"),
        (["a.npy", "--pattern", "*"], "--pattern does not apply"),
        (["x=a.npy", "a.npy"], "Give every source a column"),
    ],
)
def test_the_command_explains_mistakes(arguments, message, path):
    np.save("a.npy", np.array([{}]))
    result = run("store.zarr", *arguments)
    assert result.exit_code == 2
    assert message in result.output
    assert not path.exists()
