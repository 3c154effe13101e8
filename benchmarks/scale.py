"""Stores that are larger than memory, and stores of very many rows.

Wide: the wide features of `features.py` are tiled to 4 GB and to 40 GB. Each store is written, read
in a shuffled epoch, and used to fit a scaler and then SGD, each step in a fresh process with the
default options. The page cache is dropped before each step. The time of writing leaves out making
the rows, and that of an epoch is the median of five, with the two sizes in turns. The aims are a
peak under 1.5 GB, and a time per row within 20% between the two sizes.

Narrow: 100 million rows of four floats and a label. Opening, an 80/20 split and the first shuffled
batch should take under 10 s and 500 MB, imports included. A stratified split has the same aim for
memory.

History: a store of 10,000 generations, and one of 10 million rows from which a random million were
deleted, should each open in under a second. The time of an 80/20 split is given beside that.

Columns: the CPU time of jobs on 100 and on 1,000 float32 columns, with `memory="32MB"`. Ten times
the columns should take about ten times as long. It syncs many files, so set TMPDIR=/dev/shm.
"""

import argparse
import tempfile
import time

import features
import numpy as np
from harness import MB, evict, in_fresh_process, machine, measure, print_table, size_on_disk

import featurestore as fst


def write(path, rows):
    x, y = features.load("wide")
    making = 0.0
    with measure() as result, fst.writer(path, progress=False) as writer:
        for start in range(0, rows, 256):
            before = time.perf_counter()
            batch, labels = features.tiled(x, y, start, start + 256)
            # Not the row number, which would swamp the other features in SGD.
            batch[:, 0] /= rows
            making += time.perf_counter() - before
            writer.append(x=batch, y=labels)
    result.seconds -= making
    return result


def epoch(path, rows):
    with measure() as result:
        seen = [batch["x"][:, 0].copy() for batch in fst.open(path).batches(256, shuffle=True)]
    assert len(np.unique(np.concatenate(seen))) == sum(map(len, seen)) == rows
    return result


def fit(path, rows):
    from sklearn.linear_model import SGDClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    model, store = make_pipeline(StandardScaler(), SGDClassifier(n_jobs=-1)), fst.open(path)
    with measure() as result:
        fst.sklearn.fit(model, store, epochs=1, progress=False)
    assert model[0].n_samples_seen_ == rows
    assert fst.sklearn.score(model, store.take(slice(1024))) > 0.7
    return result


def write_narrow(path, rows):
    rng = np.random.default_rng(0)
    with fst.writer(path, progress=False) as writer:
        for _ in range(rows // 10**6):
            writer.append(x=rng.random((10**6, 4), np.float32), y=rng.integers(0, 10, 10**6))


def first_batch(path, stratify):
    with measure() as result:
        train, _ = fst.open(path).split([0.8, 0.2], stratify=stratify)
        assert len(next(train.batches(256, shuffle=True))["x"]) == 256
    return result


def open_and_split(path):
    with measure() as opening:
        store = fst.open(path)
    with measure() as splitting:
        store.split([0.8, 0.2])
    return opening.seconds, splitting.seconds


def history():
    with tempfile.TemporaryDirectory() as folder:
        # A copy keeps each part as a generation, and is quicker to make than as many appends.
        part = fst.write(f"{folder}/part", {"y": np.arange(10)})
        fst.write(f"{folder}/generations", fst.concat([part] * 10_000))
        fst.write(f"{folder}/deleted", {"y": np.zeros(10**7, np.int8)})
        fst.delete(f"{folder}/deleted", np.random.default_rng(0).choice(10**7, 10**6, False))
        for name in ("generations", "deleted"):
            seconds = in_fresh_process(open_and_split, f"{folder}/{name}")
            print("{}: opening takes {:.3f} s, and a split {:.2f} s.".format(name, *seconds))


def on_columns(path, count, rows):
    rng, small = np.random.default_rng(0), {"memory": "32MB", "progress": False}
    data = {f"c{n}": rng.random(rows, np.float32) for n in range(count)}
    jobs = {
        "Writing": lambda: fst.write(path, data, **small),
        "A copy by `write`": lambda: fst.write(f"{path}-c", fst.open(path), **small),
        "A shuffled copy": lambda: fst.write(f"{path}-s", fst.open(path), shuffle=True, **small),
        "A Parquet export": lambda: fst.open(path).export(f"{path}.parquet", **small),
        "A pass in order": lambda: sum(1 for _ in fst.open(path).batches(256, memory="32MB")),
        "Deleting the first row": lambda: fst.delete(path, [0], **small),
    }
    results = {}
    for name, job in jobs.items():
        start = time.process_time()
        job()
        results[name] = time.process_time() - start
    return results


def columns(rows):
    with tempfile.TemporaryDirectory() as folder:
        few, many = (in_fresh_process(on_columns, f"{folder}/{n}", n, rows) for n in (100, 1000))
    table = [[n, f"{few[n]:.2f} s", f"{many[n]:.2f} s", f"{many[n] / few[n]:.0f}"] for n in few]
    print_table([f"{rows:,} rows", "100 columns", "1,000 columns", "Ratio"], table)


def wide(gigabytes):
    steps = {"Writing": write, "A shuffled epoch": epoch, "A scaler, then SGD": fit}
    sizes, table = (gigabytes / 10, gigabytes), []
    with tempfile.TemporaryDirectory() as folder:

        def run(step, size):
            evict(folder)
            rows = int(size * 32) * 256
            result = in_fresh_process(step, f"{folder}/{size}", rows)
            return result.seconds / rows * 1e6, result.peak_mb

        for name, step in steps.items():
            turns = [[run(step, size) for size in sizes] for _ in range(5 if step is epoch else 1)]
            table.append([name, *(f"{t:.0f} µs, {mb:.0f} MB" for t, mb in np.median(turns, 0))])
        disk = [size_on_disk(f"{folder}/{size}") / MB / 1024 for size in sizes]
    header = [f"{raw:g} GB raw, {gb:.2f} GB on disk" for raw, gb in zip(sizes, disk, strict=True)]
    print_table(["Per row, and peak memory", *header], table)


def narrow(rows):
    with tempfile.TemporaryDirectory() as folder:
        in_fresh_process(write_narrow, f"{folder}/store", rows)
        for stratify in (None, "y"):
            evict(folder)
            result = in_fresh_process(first_batch, f"{folder}/store", stratify)
            print(
                f"{rows:,} narrow rows, {stratify=}: open, split and the first shuffled batch take "
                f"{result.seconds:.1f} s, and the process peaks at {result.peak_mb:.0f} MB.",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=40, help="0 leaves these out")
    parser.add_argument("--rows", type=int, default=10**8, help="0 leaves out history too")
    parser.add_argument("--column-rows", type=int, default=12_000)
    options = parser.parse_args()
    columns(options.column_rows)
    if options.rows:
        narrow(options.rows)
        history()
    if options.gigabytes:
        wide(options.gigabytes)
    print(f"Measured on {machine()}.")
