"""The commands that change a store."""

import json
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from oracles import assert_holds, tree

import featurestore as fst
from featurestore._cli import main

DATA = {"id": [f"{n:03}" for n in range(8)], "y": list(range(8))}


@pytest.fixture
def run(path):
    fst.write(path, DATA)

    def run(command, *arguments, code=0):
        result = CliRunner().invoke(main, [command, str(path), *map(str, arguments)])
        assert result.exit_code == code, result.output
        return result.output

    return run


def test_change_a_store_and_go_back(run, path, tmp_path):
    assert run("tag", "v1") == f"{path}: 8 rows of id, y; tags v1\n"
    (fixes := tmp_path / "fixes.csv").write_text("\ufeffy,id\r\n70,007\r\n80,008\r\n")
    assert "insert=True" in run("update", fixes, "--on", "id", code=2)
    run("update", fixes, "--on", "id", "--insert")
    run("delete", 0, "2:5")
    run("delete", "--on", "id", "005")
    run("delete", "--on", "y", 6)
    run("rename", "y=label")
    assert_holds(fst.open(path), {"id": ["001", "007", "008"], "label": [1, 70, 80]})
    assert run("drop", "id").startswith(f"{path}: 3 rows of label;")
    run("attrs", "note=a=1", "n=2")
    assert json.loads(run("attrs", "--json", "m=[2]")) == {"note": "a=1", "n": "2", "m": [2]}
    run("tag", "fixed")
    assert run("tag") == "v1\nfixed\n"
    facts = json.loads(run("info", "--json", "--tag", "v1"))
    assert (facts["rows"], facts["tags"]) == (8, ["v1", "fixed"])
    assert "all 8 rows" in run("verify", "--tag", "v1")
    run("export", tmp_path / "y.npy", "--columns", "y", "--tag", "v1")
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), DATA["y"])
    run("restore", "v1")
    assert run("untag", "v1").endswith("tags fixed\n")
    assert_holds(fst.open(path), DATA)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["delete", "first"], "Cannot read these rows"),
        (["delete", "8"], "out of range"),
        (["delete", "5:999999999999"], "has 8 rows"),
        (["delete", "--on", "id", "7"], "no row has 'id'"),
        (["rename", "y"], "OLD=NEW"),
        (["attrs", "--json", "a=text"], "not JSON"),
        (["restore", "v1"], "no tag 'v1'"),
    ],
)
def test_a_mistake_changes_nothing(run, path, arguments, message):
    before = tree(path)
    assert message in run(*arguments, code=2)
    assert tree(path) == before


def test_dates_and_bytes_are_updated_from_parquet_and_matched_exactly(run, path, tmp_path):
    days = np.datetime64("2020-01-01") + np.arange(8).astype("m8[D]")
    fst.add_columns(path, {"day": days, "raw": [b"%d" % n for n in range(8)]})
    fixes = fst.write(tmp_path / "fixes", {"raw": [b"0"], "day": days[7:]})
    fixes.export(tmp_path / "fixes.parquet")
    run("update", tmp_path / "fixes.parquet", "--on", "raw")
    assert "no row has" in run("delete", "--on", "day", "2020-01-02T10:00", code=2)
    run("delete", "--on", "day", "2020-01-03")
    assert fst.open(path)["day"][:].tolist() == days[[7, 1, 3, 4, 5, 6, 7]].tolist()


# Runs `featurestore delete`, but waits for a line of input just before it takes the lock.
PAUSED = """
from featurestore._cli import main
from featurestore._storage.lock import WriteLock

take = WriteLock.__init__
WriteLock.__init__ = lambda *arguments: (input("ready\\n"), take(*arguments))[1]
main()
"""


def test_deletes_side_by_side_remove_the_rows_with_their_keys(run, path):
    command = [sys.executable, "-c", PAUSED, "delete", str(path), "--on", "id"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([*command, "001"], **pipes) as first,
        subprocess.Popen([*command, "004"], **pipes) as second,
    ):
        assert first.stdout.readline() == second.stdout.readline() == "ready\n"
        for process in first, second:
            process.communicate("\n")
            assert process.returncode == 0
    assert fst.open(path)["y"][:].tolist() == [0, 2, 3, 5, 6, 7]
