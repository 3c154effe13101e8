"""Mutated metadata and shards raise only our own errors, and allocate little."""

import contextlib
import itertools
import json
import os
import random
import struct
import tracemalloc

import numpy as np
import pytest
from oracles import shard_files
from safety.jobs import OPTIONS, contents, plain, rows

import featurestore as fst
from featurestore._base.checksums import crc32c
from featurestore._format import limits
from featurestore._format.codecs import checksum
from featurestore._format.history import History
from featurestore._format.schema import offsets_name
from featurestore._read.chunks import cache

pytestmark = pytest.mark.usefixtures("small_shards")

TRIALS = 5 * int(os.getenv("CRASH_TRIALS", "40"))
TRUTH = plain(rows(0, 7))
ODD_NUMBERS = [0, 1, 3, 255, 2**16, 2**24, 2**31 - 1, 2**32 - 1, 2**40, 2**48, 2**63, 2**64 - 1]
ODD_VALUES = [*ODD_NUMBERS, -1, 10**40, 1.5, 1e308, True, None, "", "x", "../x", [], [[]], {}]


@pytest.fixture
def path(scratch):
    compression = {"x": "none", "r": "fast", "s": "small"}
    fst.write(scratch / "store", rows(0, 7), compression=compression, **OPTIONS)
    return scratch / "store"


def mutated(data, chance):
    data, at = bytearray(data), chance.randrange(len(data))
    match chance.randrange(5):
        case 0:
            data[at] ^= 1 << chance.randrange(8)
        case 1:
            del data[at:]
        case 2:
            del data[at : at + chance.randint(1, 9)]
        case 3:
            data[at:at] = chance.randbytes(chance.randint(1, 9))
        case 4:
            data[at : at + 8] = struct.pack("<Q", chance.choice(ODD_NUMBERS))
    return bytes(data)


def exercise(path, *, truth=None):
    """Use a store in each way, and return the columns that were read. They must equal `truth`."""
    cache.reset()
    ours, readable = contextlib.suppress(fst.FeatureStoreError), set()
    with ours:
        store = fst.open(path)
        repr(store)
        with ours:
            store.verify()
        for name in store.columns:
            with ours:
                column = contents(store.select(name).take(slice(7)))
                assert truth is None or column == {name: truth[name]}
                readable.add(name)
            with ours:
                store[name][-1]
    return readable


def spared_by(file, path):
    """Return the columns that damage to an array's file must leave readable."""
    array = file.relative_to(path).parts[0]
    return {name for name in TRUTH if array not in (name, offsets_name(name))}


def test_mutated_bytes_give_the_right_rows_or_our_error(path):
    chance, refused = random.Random(0), 0
    files = sorted(file for file in path.rglob("*") if file.is_file())
    for _ in range(TRIALS):
        file = chance.choice([*files, *[path / "zarr.json"] * 6])
        file.write_bytes(mutated(original := file.read_bytes(), chance))
        readable = exercise(path, truth=TRUTH)
        if file != path / "zarr.json":
            assert readable >= spared_by(file, path)
        refused += readable != set(TRUTH)
        file.write_bytes(original)
    assert refused > TRIALS / 2
    assert exercise(path, truth=TRUTH) == set(TRUTH)


def places(node):
    """Yield (container, key) for every value in a JSON document."""
    for key in range(len(node)) if isinstance(node, list) else node:
        yield node, key
        if isinstance(node[key], list | dict):
            yield from places(node[key])


def write_root(path, root):
    """Write a root with a checksum that is right for it."""
    with contextlib.suppress(LookupError, TypeError, AttributeError):
        ours, documents = root["attributes"]["featurestore"], root["consolidated_metadata"]
        ours.pop("checksum")
        text = json.dumps([ours, documents["metadata"]], sort_keys=True, separators=(",", ":"))
        ours["checksum"] = f"{crc32c(text.encode()):08x}"
    (path / "zarr.json").write_text(json.dumps(root))


@contextlib.contextmanager
def allocating_little():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def test_odd_values_under_a_right_checksum_give_only_our_errors(path):
    chance, text = random.Random(0), (path / "zarr.json").read_text()
    write_root(path, json.loads(text))
    assert contents(fst.open(path)) == TRUTH
    harmless = 0
    for trial in range(3 * TRIALS):
        root = json.loads(text)
        found = list(places(root))
        if trial % 2:
            node, key = chance.choice([(n, key) for n, key in found if type(n[key]) is int])
            node[key] = chance.choice(ODD_NUMBERS)
        else:
            node, key = chance.choice(found)
            node[key] = chance.choice(ODD_VALUES)
            if chance.random() < 0.2:
                del node[key]
        write_root(path, root)
        harmless += exercise(path) == set(TRUTH)
    # Sizes that are only reported, attributes and the like say nothing of the rows.
    assert 0.05 < harmless / (3 * TRIALS) < 0.5


def checked_parts(data, chunks):
    """Return the (start, stop) of each part of a shard that is followed by its checksum."""
    index = len(data) - 16 * chunks - 4
    extents = [pair for pair in struct.iter_unpack("<QQ", data[index:-4]) if pair[1] < len(data)]
    authors = sum(size for _, size in extents)
    parts = [(offset, offset + size - 4) for offset, size in extents]
    starts = [authors, index - 40 - 4 * chunks, index - 36, index, len(data)]
    return [*parts, *((start, stop - 4) for start, stop in itertools.pairwise(starts))]


def test_mutated_shards_under_right_checksums_give_only_our_errors(path):
    chance, specs = random.Random(0), fst.open(path)._view.snapshots[0].arrays
    for _ in range(TRIALS):
        spec = chance.choice(specs)
        file = shard_files(path, spec.name)[0]
        data = bytearray(original := file.read_bytes())
        parts = checked_parts(original, spec.shard_chunks)
        start, stop = chance.choice(parts)
        assert data[stop : stop + 4] == checksum(original[start:stop])
        # Headers come first, and say how much to allocate.
        head = min(stop, start + 24) if chance.random() < 0.5 else stop
        data[start:head] = mutated(data[start:head], chance).ljust(head - start)[: head - start]
        data[stop : stop + 4] = checksum(bytes(data[start:stop]))
        if (start, stop) in parts[:-4]:
            # A chunk reaches its decoder only if the shard lists its checksum too.
            first, last = parts[-3]
            listed = first + 4 * parts.index((start, stop))
            data[listed : listed + 4] = data[stop : stop + 4]
            data[last : last + 4] = checksum(bytes(data[first:last]))
        file.write_bytes(data)
        assert exercise(path) >= spared_by(file, path)
        file.write_bytes(original)
    assert exercise(path, truth=TRUTH) == set(TRUTH)


def claim(path, *, rows=7, width=32, chunk_rows=4, shard_rows=8, stored_bytes=2**62):
    """Make a consistent root that claims these sizes for column x, and drop the other columns."""
    fst.drop_columns(path, ["r", "s"])
    root = json.loads((path / "zarr.json").read_text())
    ours, x = root["attributes"]["featurestore"], root["consolidated_metadata"]["metadata"]["x"]
    ours["rows"], ours["arrays"]["x"]["stored_bytes"], x["shape"] = (
        rows,
        stored_bytes,
        [rows, width],
    )
    ours |= History().extended(rows, 0, ends=True).to_json()
    x["chunk_grid"]["configuration"]["chunk_shape"] = [shard_rows, width]
    x["codecs"][0]["configuration"]["chunk_shape"] = [chunk_rows, width]
    write_root(path, root)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"rows": 2**60}, "number of rows"),
        ({"rows": 2**40, "stored_bytes": 10_000}, "more rows than its size"),
        ({"width": 2**40}, "an axis"),
        ({"width": 2**27}, "size of a chunk"),
        ({"chunk_rows": 2**29, "shard_rows": 2**29}, "size of a chunk"),
        ({"shard_rows": 2**40}, "chunks in a shard"),
    ],
)
def test_sizes_past_the_limits_are_refused_on_opening(path, sizes, message):
    claim(path, **sizes)
    with allocating_little(), pytest.raises(fst.CorruptStoreError, match=message):
        fst.open(path)


def test_a_claim_of_trillions_of_rows_costs_neither_time_nor_memory(path):
    claim(path, rows=2**44 + 1)
    store = fst.open(path)
    with allocating_little():
        with pytest.raises(fst.CorruptStoreError) as caught:
            store.verify()
        assert (8, 2**44 + 1) in [(found.start, found.stop) for found in caught.value.damage]
        with pytest.raises(fst.CorruptStoreError):
            fst.writer(path, mode="a")
        for read in (lambda: store["x"][:], lambda: store["x"][2**43]):
            with pytest.raises(fst.FeatureStoreError):
                read()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: os.truncate(file, 1 << 40), "over the limit"),
        (lambda file: file.write_text("[" * 100_000), "not valid JSON"),
        (lambda file: file.write_text(""), "not valid JSON"),
        (lambda file: file.write_text("9" * 100_000), "not valid JSON"),
        (lambda f: f.write_text(f.read_text().replace('"version": 3', '"version": 4')), "Upgrade"),
        (lambda f: f.write_text(f.read_text().replace('"zstd"', '"pickle"')), "unknown codec"),
        (lambda f: f.write_text(f.read_text().replace('"rows": 7', '"rows": 6')), "checksum"),
    ],
)
def test_an_unusable_root_is_refused_with_its_cause(path, spoil, message):
    spoil(path / "zarr.json")
    for use in (fst.open, lambda path: fst.writer(path, mode="a")):
        with allocating_little(), pytest.raises(fst.CorruptStoreError, match=message):
            use(path)


def test_a_column_cannot_lead_out_of_the_store(path):
    text = (path / "zarr.json").read_text().replace('"s"', '"../s"')
    write_root(path, json.loads(text))
    with pytest.raises(fst.CorruptStoreError):
        fst.open(path)


def test_the_writer_keeps_to_the_readers_limits(scratch):
    wide = np.broadcast_to(np.uint8(0), (1, limits.MAX_CHUNK_BYTES + 1))
    many = {f"c{n}": [0] for n in range(limits.MAX_COLUMNS + 1)}
    deep = np.zeros((1,) * (limits.MAX_ROW_DIMENSIONS + 2))
    with fst.writer(scratch / "store") as writer, allocating_little():
        for batch in ({"x": wide}, many, {"x": deep}):
            with pytest.raises(fst.SchemaError, match=r"limit|at most"):
                writer.append(batch)
    with pytest.raises(ValueError, match="over the limit"):
        fst.writer(scratch / "other", attrs={"text": "." * limits.MAX_ATTRS_BYTES})
