"""What a root may hold, and what it takes for a root to be ours."""

import json
import random

import numpy as np
import pytest
import zarr
from oracles import assert_holds
from safety.test_parsers import ODD_VALUES, exercise, places, write_root

import featurestore as fst
from featurestore._format import limits
from featurestore._format.metadata import encode_root

MADE = {"model": "resnet50", "layer": "layer3", "pool": None}


def snapshot_of(path):
    return fst.open(path)._view.snapshots[0]


@pytest.mark.parametrize(
    "attrs",
    [
        {"note": "exported from featurestore"},
        {"featurestore": "0.1"},
        {"featurestore": {"version": 1, "rows": 3, "columns": ["x"]}},
        {"tools": {"featurestore": None}},
    ],
)
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.damages_store
def test_plain_zarr_that_mentions_us_is_not_a_damaged_store(tmp_path, attrs, zarr_format):
    plain = tmp_path / "plain.zarr"
    group = zarr.create_group(plain, attributes=attrs, zarr_format=zarr_format)
    # zarr leaves out the first shard, which holds only a zero.
    shards = (1,) if zarr_format == 3 else None
    group.create_array(
        "featurestore", data=np.arange(3), attributes=attrs, chunks=(1,), shards=shards
    )
    for node in (plain, plain / "featurestore"):
        store = fst.open(node)
        assert_holds(store, {store.columns[0]: np.arange(3)})
    with pytest.raises(FileExistsError):
        fst.write(plain, np.arange(3), mode="w")
    assert_holds(fst.write(tmp_path / "copy.zarr", plain), {"featurestore": np.arange(3)})


@pytest.mark.filterwarnings("ignore::UserWarning:zarr")
@pytest.mark.damages_store
def test_a_group_of_stores_is_not_one_but_a_store_that_lost_its_marks_is_damaged(tmp_path):
    zarr.create_group(tmp_path / "all")
    fst.write(path := tmp_path / "all" / "first", np.arange(3))
    zarr.consolidate_metadata(tmp_path / "all")
    with pytest.raises(fst.SourceError, match=r"cannot be opened in place.*fst\.write"):
        fst.open(tmp_path / "all")
    root = json.loads((path / "zarr.json").read_text())
    (path / "zarr.json").write_text(json.dumps(root | {"attributes": {}}))
    with pytest.raises(fst.CorruptStoreError):
        fst.open(path)


def test_provenance_stays_with_its_array_and_is_under_the_checksum(path):
    fst.write(path, {"x": np.ones((3, 2)), "y": np.arange(3)}, attrs={"note": 1})
    before = json.loads((path / "zarr.json").read_text())
    (path / "zarr.json").write_bytes(encode_root(snapshot_of(path).with_provenance({"x": MADE})))
    after = json.loads((path / "zarr.json").read_text())
    (path / "zarr.json").write_text(json.dumps(after).replace("resnet50", "resnet18"))
    with pytest.raises(fst.CorruptStoreError, match="checksum"):
        fst.open(path)
    (path / "zarr.json").write_text(json.dumps(after))
    assert after["consolidated_metadata"]["metadata"] == before["consolidated_metadata"]["metadata"]

    fst.write(path, {"x": np.ones((1, 2)), "y": [3]}, mode="a")
    store = fst.add_columns(path, {"y": -np.arange(4)}, overwrite=True)
    assert store.attrs == {"note": 1}
    assert [snapshot_of(path).provenance(name) for name in "xy"] == [MADE, None]
    assert zarr.open_group(path, mode="r")["x"].shape == (4, 2)
    fst.add_columns(path, {"x": np.zeros(4)}, overwrite=True)
    assert snapshot_of(path).provenance("x") is None
    assert "resnet50" not in (path / "zarr.json").read_text()


@pytest.mark.damages_store
def test_odd_values_in_a_root_of_version_2_give_only_our_errors(path):
    x = np.eye(7, 20, dtype="f4")
    data = {"packed": x, "int8": x, "day": np.arange(7).astype("M8[D]"), "blob": [b"a"] * 7}
    precision = {"packed": "bfloat16", "int8": "int8"}
    fst.write(path, data, compression={"packed": "packed"}, precision=precision, chunk_size=256)
    text = encode_root(snapshot_of(path).with_provenance({"int8": MADE}))
    names = [
        "int8",
        "bfloat16",
        "same",
        "float64",
        "variable_length_bytes",
        "string",
        "generic",
        "datetime64[s]",
    ]
    chance = random.Random(0)
    for _ in range(500):
        root = json.loads(text)
        node, key = chance.choice(list(places(root)))
        node[key] = chance.choice(names if node[key] in [*names, "float32", "D"] else ODD_VALUES)
        write_root(path, root)
        exercise(path)


def nested(levels, width=1):
    value = 0
    for _ in range(levels):
        value = [value] * width
    return {"deep": value}


def test_attrs_at_the_depth_limit_come_back(path):
    attrs = nested(limits.MAX_ATTRS_DEPTH)
    fst.write(path, np.arange(3), attrs=attrs)
    assert fst.open(path).attrs == attrs


def test_attrs_that_nest_or_repeat_past_the_limits_are_refused_unwritten(path):
    loop = {}
    loop["again"] = loop
    huge = {"zeros": np.broadcast_to(0, 2**50)}
    too_deep = nested(limits.MAX_ATTRS_DEPTH + 1)
    for attrs in (too_deep, nested(100_000), loop, nested(12, width=10), huge):
        with pytest.raises(ValueError, match="the limit of"):
            fst.write(path, np.arange(3), attrs=attrs)
    assert not path.exists()


@pytest.mark.filterwarnings("error")
def test_names_that_windows_reserves_are_warned_of_only_when_written(tmp_path):
    for name in ("aux", "CON", "nul.txt", "com1", "LPT9"):
        with pytest.warns(UserWarning, match=f"Windows reserves '{name}'") as caught:
            fst.write(path := tmp_path / f"{name}_.zarr", {name: np.arange(3)})
        assert [warning.filename for warning in caught] == [__file__]
        assert_holds(fst.open(path), {name: np.arange(3)})
    fst.add_columns(path, {"y": np.arange(3)})
    fst.write(tmp_path / "fine.zarr", dict.fromkeys(["aux_loss", "com", "com10", "x.aux"], (1, 2)))
