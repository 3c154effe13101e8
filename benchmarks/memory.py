"""Peak memory of writing, a shuffled epoch and `sklearn.fit`, at one size and at ten times that.

The rows are the pooled features of `features.py`, with labels. Each figure is the peak of resident
memory in a fresh process, above its level after the imports. It should stay within the budget plus
150 MB, and not grow with the store.

Uneven values: 20,000 short strings and 400 of 1 MB, which arrive in several ways, with
`memory="32MB"`. The same limit holds. `--megabytes 0` runs only these.
"""

import argparse
import shutil
import tempfile
import time

import dask.array  # noqa: F401  (Imports do not count, so they come first.)
import features
import numpy as np
from harness import MB, in_fresh_process, machine, measure, print_table
from sklearn.linear_model import SGDClassifier

import featurestore as fst
import featurestore.sklearn


def write(path, rows, memory):
    x, y = features.load("pooled")
    with measure() as result, fst.writer(path, memory=memory, progress=False) as writer:
        for start in range(0, rows, 256):
            batch, labels = features.tiled(x, y, start, start + 256)
            writer.append(x=batch, y=labels)
    return result.added_mb


def copy(path, rows, memory):
    with measure() as result:
        fst.write(f"{path}-copy", fst.open(path), memory=memory, progress=False)
    shutil.rmtree(f"{path}-copy")
    return result.added_mb


def epoch(path, rows, memory):
    with measure() as result:
        seen = sum(len(b["x"]) for b in fst.open(path).batches(256, shuffle=True, memory=memory))
    assert seen == rows
    return result.added_mb


def fit(path, rows, memory):
    with measure() as result:
        fst.sklearn.fit(SGDClassifier(), fst.open(path), epochs=1, memory=memory, progress=False)
    return result.added_mb


JOBS = {
    "`writer`, 256 rows an append": write,
    "`write` from a Store": copy,
    "A shuffled epoch": epoch,
    "`sklearn.fit` of `SGDClassifier`": fit,
}


SMALL = {"memory": "32MB", "progress": False}
SHORT, LONG = 20_000, 400


def long_strings():
    rng = np.random.default_rng(0)
    for _ in range(LONG // 4):
        yield {"s": [rng.bytes(MB // 2).hex() for _ in range(4)]}


def append_long(path):
    with fst.writer(path, **SMALL) as writer:
        writer.append(s=[f"row {n}" for n in range(SHORT)])
        writer.commit()
        for batch in long_strings():
            writer.append(batch)


def update_placeholders(path):
    fst.write(f"{path}-update", {"s": [""] * SHORT})
    fst.update(f"{path}-update", long_strings(), rows=range(LONG), **SMALL)


def huge_chunks(path):
    x = np.random.default_rng(0).random((300, 32), np.float32)
    assert (fst.write(f"{path}-huge", {"x": x}, chunk_size="1GB")["x"][:] == x).all()


UNEVEN_JOBS = {
    "Appending the long ones": append_long,
    "Reading one": lambda path: fst.open(path)["s"][SHORT + LONG // 2],
    "A pass in order": lambda path: sum(1 for _ in fst.open(path).batches(4, memory="32MB")),
    "`verify`": lambda path: fst.open(path).verify(progress=False),
    "`split(key=)`": lambda path: fst.open(path).split([0.8, 0.2], key="s"),
    "A shuffled copy": lambda path: fst.write(f"{path}-s", fst.open(path), shuffle=True, **SMALL),
    "One more append": lambda path: fst.write(path, {"s": ["last"]}, mode="a", **SMALL),
    "Deleting a row": lambda path: fst.delete(path, [SHORT - 1], **SMALL),
    "Updating placeholders with them": update_placeholders,
    '38 KB of numbers with `chunk_size="1GB"`': huge_chunks,
}


def uneven(name, path):
    start = time.process_time()
    with measure() as result:
        UNEVEN_JOBS[name](path)
    return name, f"{result.added_mb:.0f}", f"{time.process_time() - start:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=512, help="the smaller store's raw size")
    small = parser.parse_args().megabytes
    with tempfile.TemporaryDirectory() as folder:
        results = (in_fresh_process(uneven, name, f"{folder}/store") for name in UNEVEN_JOBS)
        print_table(["Uneven values", "MB above the imports", "CPU seconds"], results)
    if small:
        growth(small)
    print(f"Measured on {machine()}.")


def growth(small):
    header, table = ["MB above the imports"], {name: [name] for name in JOBS}
    for budget in (64, 256):
        for megabytes in (small, 10 * small):
            header.append(f"{megabytes / 1024:g} GB, `memory` {budget} MB")
            with tempfile.TemporaryDirectory() as folder:
                for name, job in JOBS.items():
                    added = in_fresh_process(job, f"{folder}/store", megabytes * 128, budget * MB)
                    table[name].append(f"{added:.0f}")
    print_table(header, table.values())


if __name__ == "__main__":
    main()
