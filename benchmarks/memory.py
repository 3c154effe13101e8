"""Peak memory of writing, a shuffled epoch and `sklearn.fit`, at one size and at ten times that.

The rows are the pooled features of `features.py`, with labels. Each figure is the peak of resident
memory in a fresh process, above its level after the imports. It should stay within the budget plus
150 MB, and not grow with the store.
"""

import argparse
import shutil
import tempfile

import dask.array  # noqa: F401  (Imports do not count, so they come first.)
import features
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=512, help="the smaller store's raw size")
    small = parser.parse_args().megabytes
    header, table = ["MB above the imports"], {name: [name] for name in JOBS}
    for budget in (64, 256):
        for megabytes in (small, 10 * small):
            header.append(f"{megabytes / 1024:g} GB, `memory` {budget} MB")
            with tempfile.TemporaryDirectory() as folder:
                for name, job in JOBS.items():
                    added = in_fresh_process(job, f"{folder}/store", megabytes * 128, budget * MB)
                    table[name].append(f"{added:.0f}")
    print_table(header, table.values())
    print(f"Measured on {machine()}.")


if __name__ == "__main__":
    main()
