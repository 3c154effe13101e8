"""The command, in real processes."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
from oracles import shard_files

import featurestore as fst


def run(*arguments, before=""):
    code = f"{before}\nfrom featurestore._cli import main; main()"
    return subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        capture_output=True,
        text=True,
        check=False,
    )


def accuracies(output):
    return {name: float(value) for name, value in re.findall(r"(\w+) .*accuracy (\S+)", output)}


@pytest.fixture
def store(path, small_shards):
    data = {"x": np.ones((100, 8), "f4"), "clip": [[1, 2]] * 100}
    options = {"precision": {"x": fst.KeepBits(3)}, "ragged": "clip", "chunk_size": 256}
    return fst.write(path, data, attrs={"note": "\x1b[2J"}, **options)


def test_info(store, path):
    text = run("info", path)
    assert text.returncode == 0
    assert all(word in text.stdout for word in ("100", "float32", "KeepBits(3)"))
    assert "\x1b" not in text.stdout
    facts = json.loads(run("info", path, "--json").stdout)
    assert (facts["rows"], facts["complete"], facts["attrs"]) == (100, True, {"note": "\x1b[2J"})
    assert facts["columns"]["clip"]["shape"] == [100, None]
    x = facts["columns"]["x"]
    assert (x["shape"], x["raw_bytes"], x["precision"]) == ([100, 8], 3200, {"keep_bits": 3})
    assert x["stored_bytes"] == sum(file.stat().st_size for file in shard_files(path, "x"))


@pytest.mark.damages_store
def test_verify_exits_0_for_intact_and_1_for_damaged(store, path):
    intact = run("verify", path)
    assert (intact.returncode, intact.stdout) == (0, f"{path}: all 100 rows are intact.\n")
    assert json.loads(run("verify", path, "--json").stdout)["ok"]

    shard_files(path, "x")[1].unlink()
    text, as_json = run("verify", path), run("verify", path, "--json")
    assert text.returncode == as_json.returncode == 1
    assert "column 'x', rows 32:64" in text.stderr
    report = json.loads(as_json.stdout)
    assert not report["ok"]
    assert [(d["column"], d["start"], d["stop"]) for d in report["damage"]] == [("x", 32, 64)]

    (path / "zarr.json").write_text("{")
    assert run("info", path).returncode == run("verify", path, "--json").returncode == 1


@pytest.mark.parametrize("command", ["info", "verify"])
def test_a_missing_store_exits_2_with_a_message(tmp_path, command):
    text = run(command, tmp_path / "no\x1b[2Jstore")
    assert text.returncode == 2
    assert text.stderr.startswith("Error: ")
    assert "no\\x1b[2Jstore does not exist" in text.stderr
    as_json = run(command, tmp_path / "absent", "--json")
    assert as_json.returncode == 2
    assert "does not exist" in json.loads(as_json.stdout)["error"]


@pytest.mark.parametrize("error", ["KeyboardInterrupt", "MemoryError"])
def test_a_check_that_is_stopped_does_not_report_damage(store, path, error):
    before = f"import featurestore\ndef stop(self): raise {error}\nfeaturestore.Store.verify = stop"
    assert run("verify", path, before=before).returncode == 2


def test_the_demo_trains_all_three_from_one_store(path):
    done = run("demo", "--keep", path)
    assert (done.returncode, done.stderr) == (0, "")
    found = accuracies(done.stdout)
    assert list(found) == ["sklearn", "xgboost", "torch"]
    assert min(found.values()) > 0.9
    assert float(re.search(r"pixels +64 +(\S+)", done.stdout)[1]) > 0.9
    labels = fst.open(path)["y"][:]
    assert len(labels) == 1797
    assert (np.diff(labels) >= 0).all()


SMALL_RESNET = """
import transformers
config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16, 32, 64], depths=[1] * 4)
transformers.AutoModel.from_pretrained = lambda name: transformers.ResNetModel(config)
import importlib
demo = importlib.import_module("featurestore._cli.demo")
demo._xgboost = demo._torch = demo._sklearn
"""


def test_the_demo_compares_the_layers_of_a_resnet():
    done = run("demo", "--resnet50", before=SMALL_RESNET)
    assert done.returncode == 0, done.stderr
    rows = re.findall(r"(layer\d) +(\d+) +(\S+)", done.stdout)
    assert [int(width) for _, width, _ in rows] == [8, 16, 32, 64]
    assert float(rows[-1][2]) > 0.3


HIDE_EXTRAS = """
import sys
class Hide:
    def find_spec(self, name, path=None, target=None):
        if name in ("torch", "xgboost"):
            raise ModuleNotFoundError(name=name)
sys.meta_path.insert(0, Hide())
"""


def test_the_demo_on_fashion_mnist_without_extras(fashion_mnist_folder):
    done = run("demo", "--fashion-mnist", fashion_mnist_folder, before=HIDE_EXTRAS)
    assert done.returncode == 0, done.stderr
    assert "60,000" in done.stdout
    assert accuracies(done.stdout)["sklearn"] > 0.8
    assert "pip install xgboost" in done.stdout
    assert "pip install torch" in done.stdout


def test_the_demo_names_a_missing_file(tmp_path):
    done = run("demo", "--fashion-mnist", tmp_path)
    assert done.returncode == 2
    assert "train-images-idx3-ubyte.gz" in done.stderr


def test_export_and_info_take_a_glob(tmp_path):
    for number in (1, 2):
        fst.write(tmp_path / f"p{number}.zarr", {"x": [number], "y": ["a"]})
    done = run("export", tmp_path / "p*.zarr", tmp_path / "x.npy", "--columns", "x")
    assert (done.returncode, done.stdout) == (0, f"{tmp_path / 'x.npy'}: wrote 2 rows.\n")
    assert np.load(tmp_path / "x.npy").tolist() == [1, 2]
    facts = json.loads(run("info", tmp_path / "p*.zarr", "--json").stdout)
    assert (facts["rows"], facts["columns"]["x"]["raw_bytes"]) == (2, 16)
    done = run("export", tmp_path / "p1.zarr", tmp_path / "x.csv")
    assert (done.returncode, ".parquet or .npy" in done.stderr) == (2, True)


def test_an_import_can_be_packed_and_int8(path, tmp_path):
    np.save(source := tmp_path / "x.npy", x := 127 * np.eye(9, dtype="f4"))
    done = run("import", path, source, "--compression", "packed", "--precision", "int8")
    assert done.returncode == 0, done.stderr
    facts = json.loads(run("info", path, "--json").stdout)
    column = facts["columns"]["x"]
    assert (facts["format_version"], column["codec"], column["precision"]) == (3, "packed", "int8")
    assert (fst.open(path)["x"][:] == x).all()
