"""Each way to change a store, with what a crash may leave and how a user would carry on."""

import functools
import mmap
import os
import shutil
import warnings

import numpy as np
from oracles import read_with_zarr

import featurestore as fst
from featurestore._sources.base import Source

# With `small_shards`, x and s have shards of 8 rows, and appends write chunks as they go.
LAYOUT = {"chunk_size": 512, "memory": 4096}
OPTIONS = {**LAYOUT, "ragged": ["r"]}
MEMORY = {"memory": LAYOUT["memory"]}


@functools.cache
def _table(version):
    numbers = np.arange(600) + 1000 * version
    return {
        "x": (numbers[:, None] + np.arange(32) / 32).astype(np.float32),
        "r": [np.full((n % 4, 8), n, np.int64) for n in numbers],
        "s": np.array([f"röw {n}" for n in numbers], object),
    }


def rows(start, stop, version=0):
    """Return a fixed, a ragged and a text column, in which every row and version differs."""
    return {name: values[start:stop] for name, values in _table(version).items()}


def plain(columns):
    """Return columns in a form that `==` compares."""
    return {
        name: [np.asarray(row).tolist() for row in values]
        if isinstance(values, list)
        else values.tolist()
        for name, values in columns.items()
    }


def contents(store):
    return plain({name: store[name][:] for name in store.columns})


def zarr_contents(path):
    with warnings.catch_warnings(action="error"):
        return plain(read_with_zarr(path))


class Progress:
    """The rows that a writer has reported as safe, in memory that a forked child shares."""

    def __init__(self):
        self._shared = np.frombuffer(mmap.mmap(-1, 16), np.int64)

    def note(self, writer):
        self._shared[:] = writer.committed_rows, writer.rows

    committed = property(lambda self: int(self._shared[0]))
    appended = property(lambda self: int(self._shared[1]))


class Job:
    """A change that is all or nothing. None stands for no store."""

    exchange = True
    before = rows(0, 10)
    after = None
    least_steps = 11

    def prepare(self, path):
        if self.before is not None:
            fst.write(path, self.before, **OPTIONS)

    def run(self, path, progress):
        raise NotImplementedError

    def own_steps(self, targets):
        """Return the calls to stop at, given each one's path. A variant skips what it shares."""
        return range(len(targets))

    def check(self, found, least):
        allowed = [None, {}] if self.before is None else [plain(self.before)]
        assert found in [*allowed, plain(self.after)]

    def check_rest(self, path):
        """Check what a crash has left besides the rows."""

    def resume(self, path):
        if not os.path.exists(path) or contents(fst.open(path)) != plain(self.after):
            self.run(path, Progress())


class Append(Job):
    before, after = rows(0, 6), rows(0, 14)
    stops, commits = (13, 14), (14,)

    def run(self, path, progress):
        with fst.writer(path, mode="a", **OPTIONS) as writer:
            for stop in self.stops:
                if stop > writer.rows:
                    writer.append(rows(writer.rows, stop))
                    progress.note(writer)
                if stop in self.commits:
                    writer.commit()
                    progress.note(writer)

    def check(self, found, least):
        count = len(found["x"]) if found else 0
        first = len(self.before["x"]) if self.before else 0
        assert count >= least
        assert count in (first, *self.stops), "part of an append is in the store"
        assert not count or found == plain(rows(0, count))

    def resume(self, path):
        self.run(path, Progress())


class Create(Append):
    before, after = None, rows(0, 5)
    stops, commits = (2, 5), ()


class Recover(Append):
    """The writer before this one was killed just short of a commit."""

    after, stops, commits = rows(0, 7), (7,), ()

    def prepare(self, path):
        super().prepare(path)
        root = (path / "zarr.json").read_bytes()
        fst.write(path, rows(6, 18, version=1), mode="a")
        fst.add_columns(path, {"z": np.arange(18)})
        (path / "zarr.json").write_bytes(root)


class Write(Job):
    before, after = None, {"x": rows(0, 9)["x"]}

    def run(self, path, progress):
        fst.write(path, self.after, **LAYOUT)


class Import(Write):
    """A source that a rerun recognises, as files are, is committed as it is read."""

    class Files(Source):
        def fingerprint(self):
            return "the same files"

        def batches(self, start, options):
            yield from ({"x": rows(n, min(n + 8, 9))["x"]} for n in range(start, 9, 8))

    def run(self, path, progress):
        fst.write(path, self.Files(), **LAYOUT)

    def check(self, found, least):
        assert not found or found["x"] in [rows(0, count)["x"].tolist() for count in (8, 9)]

    def resume(self, path):
        self.run(path, Progress())


class WriteMore(Job):
    before, after = rows(0, 6), rows(0, 9)

    def run(self, path, progress):
        fst.write(path, rows(6, 9), mode="a", **OPTIONS)


class Replace(Job):
    before, after = rows(0, 3), rows(0, 5, version=1)

    def run(self, path, progress):
        with fst.writer(path, mode="w", **OPTIONS) as writer:
            writer.append(self.after)


class ByRenames:
    """The file system cannot exchange two folders in one step."""

    exchange = False

    def own_steps(self, targets):
        return range([t.endswith(".fst-finished") for t in targets].index(True), len(targets))


class ReplaceByRenames(ByRenames, Replace):
    pass


class Restart(Replace):
    """An earlier replacement was given up."""

    def prepare(self, path):
        super().prepare(path)
        shutil.copytree(path, f"{path}.fst-new")

    def own_steps(self, targets):
        return range([t.endswith(".fst-swap") for t in targets].index(True) + 1)


class Add(Job):
    new = rows(0, 10, version=1)
    before = {"x": rows(0, 10)["x"]}  # noqa: RUF012
    after = before | {"r": new["r"], "s": new["s"]}

    def prepare(self, path):
        fst.write(path, self.before, **LAYOUT)

    def run(self, path, progress):
        fst.add_columns(path, {"r": self.new["r"], "s": self.new["s"]}, **OPTIONS)


class Overwrite(Job):
    before = rows(0, 5)
    after = before | {"r": rows(0, 5, version=1)["r"]}

    def run(self, path, progress):
        fst.add_columns(path, {"r": self.after["r"]}, overwrite=True, **OPTIONS)


class OverwriteByRenames(ByRenames, Overwrite):
    pass


class Drop(Job):
    after = {"x": rows(0, 10)["x"]}  # noqa: RUF012

    def run(self, path, progress):
        fst.drop_columns(path, ["r", "s"])


def changed(columns, positions, new):
    """Return the columns with the rows of `new` at these positions, which may be past the end."""
    result = plain(columns)
    for name, values in plain(new).items():
        for position, value in zip(positions, values, strict=True):
            result[name][position : position + 1] = [value]
    return result


class Tagged(Job):
    """The store has a tag, which must last. `tags` are the lists of them that a crash may leave."""

    first, before = {"s": rows(0, 3, version=2)["s"]}, {"x": rows(0, 9)["x"]}
    tags = (("v1",),)

    def prepare(self, path):
        fst.write(path, self.first, **LAYOUT)
        fst.tag(path, "v1")
        fst.write(path, self.before, mode="w", **LAYOUT)

    def check_rest(self, path):
        tags = fst.open(path).tags
        assert tags in self.tags
        for name in tags:
            expected = self.first if name == "v1" else self.before
            assert contents(fst.open(path, tag=name)) == plain(expected)


class Update(Job):
    before = {name: rows(0, 9)[name] for name in "xr"}  # noqa: RUF012
    new = {"r": rows(3, 4, version=1)["r"]}  # noqa: RUF012
    after = changed(before, [5], new)

    def run(self, path, progress):
        fst.update(path, self.new, rows=[5], **MEMORY)


class Upsert(Job):
    before = {name: rows(0, 8)[name] for name in "xs"}  # noqa: RUF012
    new = {"x": rows(0, 2, version=1)["x"], "s": rows(7, 9)["s"]}  # noqa: RUF012
    after = changed(before, [7, 8], new)

    def prepare(self, path):
        fst.write(path, self.before, **LAYOUT)

    def run(self, path, progress):
        fst.update(path, self.new, on="s", insert=True, **MEMORY)


class Delete(Job):
    before = Update.before
    after = {name: values[:4] + values[5:] for name, values in plain(before).items()}  # noqa: RUF012

    def run(self, path, progress):
        fst.delete(path, [4], **MEMORY)


class Rename(Job):
    before = Update.before
    after = {"r": before["x"], "x": before["r"]}  # noqa: RUF012

    def run(self, path, progress):
        fst.rename_columns(path, {"x": "r", "r": "x"})


class Fill(Job):
    before = {"s": rows(0, 3)["s"]}  # noqa: RUF012
    after = before | {"z": [-1, 7, -1]}

    def prepare(self, path):
        fst.write(path, self.before, **LAYOUT)

    def run(self, path, progress):
        new = {"s": self.before["s"][1:2], "z": [7]}
        fst.add_columns(path, new, on="s", fill={"z": -1}, **LAYOUT)


class UpdateAttrs(Job):
    before = after = rows(0, 2)
    least_steps = 5

    def run(self, path, progress):
        fst.update_attrs(path, {"a": 1, "b": 2})

    def check_rest(self, path):
        assert fst.open(path).attrs in ({}, {"a": 1, "b": 2})

    def resume(self, path):
        self.run(path, Progress())


class Tag(Tagged):
    after, tags = Tagged.before, (("v1",), ("v1", "a later one"))

    def run(self, path, progress):
        fst.tag(path, "a later one")

    def resume(self, path):
        if fst.open(path).tags != self.tags[-1]:
            self.run(path, Progress())


class Untag(Tag):
    tags = (("v1",), ())

    def run(self, path, progress):
        fst.untag(path, "v1")


class Restore(Tagged):
    after = Tagged.first

    def run(self, path, progress):
        fst.restore(path, "v1")


class RestoreByRenames(ByRenames, Restore):
    pass


class ReplaceTagged(Tagged):
    """The tags are linked into the replacement before its first row."""

    after = {"x": rows(0, 1, version=1)["x"]}  # noqa: RUF012

    def run(self, path, progress):
        fst.write(path, self.after, mode="w", **LAYOUT)

    def own_steps(self, targets):
        return range([".fst-new" in target for target in targets].index(True))


JOBS = [
    kind()
    for kind in (
        *(Create, Append, Recover, Write, Import, WriteMore),
        *(Replace, ReplaceByRenames, Restart, Add, Overwrite, OverwriteByRenames, Drop),
        *(Update, Upsert, Delete, Rename, Fill, UpdateAttrs),
        *(Tag, Untag, Restore, RestoreByRenames, ReplaceTagged),
    )
]


def name_of(job):
    return type(job).__name__


def assert_tidy(path):
    """Nothing is left beside or in the store but the lock file and what the root lists."""
    assert {entry.name for entry in path.parent.iterdir()} <= {path.name, f".{path.name}.lock"}
    keys = _own_keys(store := fst.open(path))
    for name in store.tags:
        keys |= {
            f".fst-tags/{name}/{k}" for k in {".fst-tag", *_own_keys(fst.open(path, tag=name))}
        }
    assert set(listing(path)) == keys


def _own_keys(store):
    arrays = store._view.snapshots[0].arrays
    keys = {"zarr.json", *(f"{array.name}/zarr.json" for array in arrays)}
    return keys | {array.shard_key(n) for array in arrays for n in range(array.shard_count)}


def listing(folder):
    """Return the bytes of each file under a folder, by key."""
    found = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with open(f"{parent}/{name}", "rb") as file:
                found[f"{parent}/{name}"[len(str(folder)) + 1 :]] = file.read()
    return found
