"""What it costs to change and tag a store, beside LanceDB.

    python benchmarks/changes.py [--gb 5] [--keys 10000000] [--folder DIR] [--without-lancedb]

Both hold the same rows: 2,048 random floats, a label and an id. Random floats do not compress, so
the store is as large as its rows. Bytes are those that the process hands to the system to write.
A second table has the cost of matching rows by a text key, in a store of that many.
"""

import argparse
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
from harness import MB, in_fresh_process, machine, measure, print_table

import featurestore as fst
from featurestore._base.arguments import format_size

WIDTH, BATCH = 2048, 8192
MEMORY = "64MB"


def batches(rows):
    x = np.random.default_rng(0).integers(0, 0x7F00_0000, (BATCH, WIDTH), np.int32).view("f4")
    for start in range(0, rows, BATCH):
        ids = np.arange(start, min(start + BATCH, rows))
        yield {"x": x[: len(ids)], "y": ids % 1000, "id": ids}


def changes(rows):
    """Return each change's name, its verb and its argument, in the order in which they are made."""
    ids = np.random.default_rng(1).choice(rows, 100, replace=False)
    row = {"id": np.array([rows // 2]), "x": np.ones((1, WIDTH), "f4")}
    return [
        ("Tag", "tag", "v1"),
        ("Change 100 labels by key", "update", {"id": ids, "y": np.full(100, -1)}),
        ("Change one row of features by key", "update", row),
        ("Delete the last row but 100", "delete", rows - 101),
        ("Delete the middle row", "delete", rows // 2),
        ("Rename a column", "rename", {"x": "layer4"}),
        ("Restore the tag", "restore", "v1"),
    ]


class Ours:
    def __init__(self, folder):
        self.path = folder / "acts.zarr"

    def create(self, rows):
        fst.write(self.path, batches(rows), compression="none")

    def tag(self, name):
        fst.tag(self.path, name)

    def update(self, columns):
        fst.update(self.path, columns, on="id", memory=MEMORY)

    def delete(self, row):
        fst.delete(self.path, [row], memory=MEMORY)

    def rename(self, names):
        fst.rename_columns(self.path, names)

    def restore(self, name):
        fst.restore(self.path, name)

    def shards(self):
        files = (file for file in self.path.glob("*/c/**/*") if file.is_file())
        return {(file.stat().st_ino, file.stat().st_mtime_ns): file for file in files}


class LanceDB:
    def __init__(self, folder):
        import lancedb

        self.database = lancedb.connect(folder / "lancedb")
        if (folder / "lancedb" / "acts.lance").exists():
            self.table = self.database.open_table("acts")

    @staticmethod
    def arrow(columns):
        import pyarrow as pa

        if "x" in columns:
            flat = pa.array(columns["x"].ravel())
            columns = columns | {"x": pa.FixedSizeListArray.from_arrays(flat, WIDTH)}
        return pa.record_batch(columns)

    def create(self, rows):
        schema = self.arrow(next(batches(1))).schema
        self.database.create_table("acts", map(self.arrow, batches(rows)), schema=schema)

    def tag(self, name):
        self.table.tags.create(name, self.table.version)

    def update(self, columns):
        # All rows of one change get the same value.
        ids = ", ".join(map(str, columns["id"]))
        values = {name: rows[0].tolist() for name, rows in columns.items() if name != "id"}
        self.table.update(where=f"id IN ({ids})", values=values)

    def delete(self, row):
        self.table.delete(f"id = {row}")

    def rename(self, names):
        self.table.alter_columns(*({"path": old, "rename": new} for old, new in names.items()))

    def restore(self, name):
        self.table.restore(name)

    def shards(self):
        return {}


def written():
    return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])


def create(kind, folder, rows):
    kind(folder).create(rows)


def change_all(kind, folder, rows):
    store, results, shards = kind(folder), [], {}
    for _, verb, argument in changes(rows):
        shards |= store.shards()
        before = written()
        with measure() as cost:
            getattr(store, verb)(argument)
        size = written() - before
        new = [file for key, file in store.shards().items() if key not in shards]
        results.append((cost, size, [file.relative_to(store.path).parts[0] for file in new]))
    return results


def text_keys(numbers):
    return np.array([f"img{number:09}" for number in numbers], object)


def create_keys(folder, count):
    """Write a store of keys, and a table with a score for each in another order."""
    parts = max(count // BATCH, 1)
    ordered = np.array_split(np.arange(count), parts)
    fst.write(folder / "keys.zarr", ({"id": text_keys(part), "y": part} for part in ordered))
    shuffled = np.array_split(np.random.default_rng(0).permutation(count), parts)
    fst.write(folder / "all.zarr", ({"id": text_keys(part), "p": part} for part in shuffled))


def match_keys(folder, verb):
    path, few = folder / "keys.zarr", np.arange(100)
    with measure() as cost:
        if verb == "update":
            fst.update(path, {"id": text_keys(few), "y": few}, on="id", memory=MEMORY)
        elif verb == "join few":
            table = {"id": text_keys(few), "q": few}
            fst.add_columns(path, table, on="id", fill={"q": -1}, memory=MEMORY)
        else:
            joined = fst.add_columns(path, fst.open(folder / "all.zarr"), on="id", memory=MEMORY)
    assert verb != "join all" or np.array_equal(joined["p"], joined["y"])
    return cost


def print_keys(count, parent):
    titles = {
        "update": "Change 100 labels by key",
        "join few": "Join a table of 100 keys, and fill the rest",
        "join all": "Join a shuffled table of every key",
    }
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        in_fresh_process(create_keys, Path(folder), count)
        costs = {verb: in_fresh_process(match_keys, Path(folder), verb) for verb in titles}
    table = [
        [titles[verb], f"{c.seconds:.2f}", f"{c.added_mb:.0f} MB"] for verb, c in costs.items()
    ]
    print_table([f"On {count:,} text keys", "Seconds", "Memory"], table)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gb", type=float, default=5)
    parser.add_argument("--keys", type=int, default=10_000_000)
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--without-lancedb", action="store_true")
    arguments = parser.parse_args()
    rows = int(arguments.gb * 1024 * MB) // (4 * WIDTH)
    print(f"{rows:,} rows, memory={MEMORY!r}, on {machine()}\n")
    header, table = ["Change"], [[name] for name, _, _ in changes(rows)]
    for kind in [Ours] if arguments.without_lancedb else [Ours, LanceDB]:
        folder = Path(tempfile.mkdtemp(dir=arguments.folder))
        try:
            in_fresh_process(create, kind, folder, rows)
            results = in_fresh_process(change_all, kind, folder, rows)
        finally:
            shutil.rmtree(folder)
        ours = kind is Ours
        header += ["Seconds", "Written", "Shards", "Memory"] if ours else ["LanceDB", "Written"]
        for line, (cost, size, shards) in zip(table, results, strict=True):
            line.extend([f"{cost.seconds:.2f}", format_size(size)])
            counts = ", ".join(f"{shards.count(n)} of {n}" for n in sorted(set(shards)))
            line.extend([counts or "none", f"{cost.added_mb:.0f} MB"] if ours else [])
    print_table(header, table)
    print()
    print_keys(arguments.keys, arguments.folder)


if __name__ == "__main__":
    main()
