"""Packed and int8 columns: their bytes against the specification, their values against NumPy."""

import json
import struct

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from oracles import assert_holds, shard_files

import featurestore as fst
from featurestore._base.rows import Ragged
from featurestore._format.codecs import FormatError
from featurestore._format.records import RecordFormat
from featurestore._format.schema import NUMBER_TYPES


def rows_of_every_density(rng, dtype, width, count=24):
    """Random bits, so also NaNs with payloads; and -0.0, whose only set bit is the last."""
    dtype = np.dtype(dtype)
    raw = rng.integers(0, 2 if dtype.kind == "b" else 256, (count, width, dtype.itemsize), "u1")
    if dtype.kind != "b":
        raw[rng.random((count, width)) < 0.1] = [0] * (dtype.itemsize - 1) + [128]
    density = np.resize([0, 1 / width, 0.02, 0.06, 0.13, 0.5, 0.9, 1], count)
    raw[rng.random((count, width)) >= density[:, None]] = 0
    return raw.view(dtype).reshape(count, width)


def specified_record(row):
    """The shortest of the three forms in docs/format.md, the first if they tie."""
    values = [value.tobytes() for value in row]
    places = [place for place, value in enumerate(values) if any(value)]
    kept = b"".join(values[place] for place in places)
    mask = sum(1 << place for place in places).to_bytes(-(-len(row) // 8), "little")
    positions = struct.pack(f"<{len(places)}{'H' if len(row) <= 65536 else 'I'}", *places)
    return min(row.tobytes(), mask + kept, positions + kept, key=len)


def decoded(form, body, count):
    out = np.full((count, form.width), 1, form.dtype)
    form.expand(form.split(body, count), out)
    return out


def version(path):
    return json.loads((path / "zarr.json").read_text())["attributes"]["featurestore"]["version"]


@pytest.mark.parametrize("dtype", NUMBER_TYPES)
def test_packed_chunks_are_as_specified_and_keep_every_bit(rng, dtype):
    for width in (1, 2, 7, 8, 9, 17, 33, 255, 1001):
        rows = rows_of_every_density(rng, dtype, width)
        form, records = RecordFormat(dtype, width, "same", True), list(map(specified_record, rows))
        ends = np.cumsum(list(map(len, records))).astype("<u4")
        body = bytes(form.encode(rows))
        assert body == ends.tobytes() + b"".join(records)
        assert decoded(form, body, len(rows)).tobytes() == rows.tobytes()

        data, indices, indptr = form.nonzeros(form.split(body, len(rows)))
        kept = rows.view("u1").reshape(*rows.shape, -1).any(axis=2)
        assert data.tobytes() == rows[kept].tobytes()
        assert indices.tolist() == kept.nonzero()[1].tolist()
        assert np.diff(indptr).tolist() == kept.sum(axis=1).tolist()


@pytest.mark.parametrize("width", [65536, 65537])
def test_positions_widen_past_65536_values(width):
    row = np.zeros((1, width), "f4")
    row[0, [0, -1]] = 1, 2
    form = RecordFormat("float32", width, "same", True)
    assert bytes(form.encode(row))[4:] == specified_record(row[0])
    assert (decoded(form, form.encode(row), 1) == row).all()


@pytest.mark.parametrize(
    "record",
    [
        pytest.param(bytes(5), id="uneven"),
        pytest.param(bytes(4 * 100 + 13), id="longer than dense"),
        pytest.param(struct.pack("<Hf", 100, 1), id="position past the end"),
        pytest.param(struct.pack("<2H2f", 3, 3, 1, 1), id="position twice"),
        pytest.param(b"\xff" + bytes(12) + bytes(4 * 9), id="mask of too few"),
        pytest.param(b"\xff" + bytes(11) + b"\x10" + bytes(4 * 9), id="spare bit"),
    ],
)
def test_impossible_records_are_refused(record):
    form = RecordFormat("float32", 100, "same", True)
    records = Ragged.from_lengths(np.frombuffer(record, "u1"), [len(record)])
    with pytest.raises(FormatError):
        form.expand(records, np.empty(100, "f4"))
    with pytest.raises(FormatError):
        form.nonzeros(records)


@pytest.mark.parametrize("values", ["same", "bfloat16", "int8"])
def test_mutated_chunks_decode_or_are_refused(rng, values):
    form = RecordFormat("float32", 50, values, True)
    body = form.encode(np.nan_to_num(rows_of_every_density(rng, "f4", 50, 8)))
    refused = 0
    for trial in range(300):
        changed = np.array(body[: rng.integers(1, len(body))] if trial % 10 == 0 else body)
        changed[rng.integers(min(len(changed), 32 if trial % 2 else 999))] = rng.integers(256)
        try:
            decoded(form, changed, 8)
        except FormatError:
            refused += 1
    assert 100 < refused < 300


@settings(max_examples=150)
@given(
    arrays("f4", (3, 5), elements=st.floats(width=32, allow_nan=False, allow_infinity=False)),
    st.booleans(),
)
def test_int8_is_within_half_a_step_and_encoding_again_changes_no_bit(rows, packed):
    form = RecordFormat("float32", 5, "int8", packed)
    body = bytes(form.encode(rows))
    back = decoded(form, body, 3)
    step = np.maximum(np.abs(rows).max(axis=1, keepdims=True).astype("f8") / 127, 2.0**-126)
    assert (np.abs(back.astype("f8") - rows) <= step * 0.50002).all()
    assert not back[rows == 0].view("u4").any()
    assert bytes(form.encode(back)) == body


@pytest.mark.parametrize("precision", [None, "float16", "bfloat16", "int8", fst.KeepBits(3)])
def test_packing_changes_no_value_at_any_precision(tmp_path, rng, precision, small_shards):
    x = np.maximum(rng.normal(size=(90, 3, 7)) - np.linspace(-3, 3, 90)[:, None, None], 0)
    data = {"x": x, "clips": [x[i : i + i % 3] for i in range(90)]}
    options = {"precision": dict.fromkeys(data, precision), "ragged": "clips", "chunk_size": 700}
    plain = fst.write(tmp_path / "plain.zarr", data, **options)
    path = tmp_path / "packed.zarr"
    fst.write(path, {n: v[:41] for n, v in data.items()}, compression="packed", **options)
    store = fst.write(path, {n: v[41:] for n, v in data.items()}, mode="a")
    assert store["x"].dtype == plain["x"].dtype
    assert_holds(store, {name: plain[name][:] for name in data})
    picked = rng.integers(90, size=40)
    assert (store["x"][picked] == plain["x"][:][picked]).all()
    store.verify()


def test_packed_rows_take_their_values_and_a_bit_for_each_zero(path, rng):
    x = np.maximum(rng.normal(size=(4096, 512)).astype("f4") - 1.3, 0)
    data = {"x": x, "half": x, "dense": x + 1}
    fst.write(path, data, compression="packed", precision={"half": "bfloat16"})
    sizes = {name: sum(file.stat().st_size for file in shard_files(path, name)) for name in data}
    masks, slack = x.size // 8, 4 * len(x) + 50_000
    assert sizes["x"] < 4 * np.count_nonzero(x) + masks + slack
    assert sizes["half"] < 2 * np.count_nonzero(x) + masks + slack
    assert sizes["dense"] < x.nbytes + slack


@pytest.mark.parametrize("compression", ["auto", "fast", "small", "none", "packed"])
def test_int8_survives_appends_and_copies_bit_for_bit(tmp_path, rng, compression):
    x = np.maximum(rng.normal(size=(300, 33)), 0) * 10.0 ** rng.integers(-20, 20, (300, 1))
    options = {"precision": {"x": "int8"}, "compression": compression, "chunk_size": "8KB"}
    whole = fst.write(tmp_path / "whole.zarr", x, **options)["x"][:]
    assert whole.dtype == "f4"
    assert (np.abs(whole - x) <= x.max(axis=1, keepdims=True) / 253.9).all()
    for part in np.array_split(x, 7):
        grown = fst.write(tmp_path / "grown.zarr", part, mode="a", **options)
    copy = fst.write(tmp_path / "copy.zarr", grown, **options)
    assert grown["x"][:].tobytes() == copy["x"][:].tobytes() == whole.tobytes()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e39])
def test_int8_refuses_what_it_cannot_hold_and_appends_nothing(path, value):
    with fst.writer(path, precision={"acts": "int8"}) as writer:
        writer.append(acts=[[0.0, 127.0]])
        with pytest.raises(fst.SchemaError, match=r"column 'acts'.*(finite|overflow)"):
            writer.append(acts=[[1.0, 2.0], [3.0, value]])
    assert_holds(fst.open(path), {"acts": [[0, 127]]})


def test_int8_scales_each_item_of_a_ragged_row_and_warns_of_single_values(path):
    rows = [[], [[127.0, 1.0], [0.25, -31.75]]]
    with fst.writer(path, ragged="x", precision={"x": "int8"}) as writer:
        for row in rows:
            writer.append(x=[row])
    assert [row.tolist() for row in fst.open(path)["x"][:]] == rows
    with pytest.warns(UserWarning, match="'score' gets a scale for each single value"):
        fst.add_columns(path, {"score": [0.5, 2.0]}, precision={"score": "int8"})


def test_an_array_has_version_2_only_if_it_needs_to(path, rng):
    x = np.maximum(rng.normal(size=(2000, 64)) - 2, 0)
    labels = {"y": np.arange(2000), "name": np.arange(2000).astype(str)}
    fst.write(path, labels, compression="packed")
    fst.add_columns(path, {"auto": x})
    assert version(path / "auto") == 1
    before = (path / "zarr.json").read_bytes()
    for options in ({"compression": "packed"}, {"precision": {"x": "int8"}}):
        fst.add_columns(path, {"x": x}, **options)
        assert version(path / "x") == 2
        assert b'"version": 1' in (path / "auto" / "zarr.json").read_bytes()
        fst.drop_columns(path, ["x"])
        assert (path / "zarr.json").read_bytes() == before


@pytest.mark.damages_store
def test_version_1_does_not_admit_what_version_2_added(path):
    fst.write(path, np.eye(9), compression="packed")
    root = path / "zarr.json"
    root.write_text(root.read_text().replace('"version": 3', '"version": 1'))
    with pytest.raises(fst.CorruptStoreError, match="unknown codec"):
        fst.open(path)


def test_zarr_can_write_its_own_arrays_with_the_codecs(rng):
    x = np.maximum(rng.normal(size=(10, 3, 4)), 0).astype("f4")
    for name, error in (("featurestore.packed", 0), ("featurestore.int8", x.max() / 253)):
        serializer = {"name": name, "configuration": {}}
        array = zarr.create_array({}, data=x, chunks=(4, 2, 4), serializer=serializer)
        assert np.abs(array[:] - x).max() <= error
