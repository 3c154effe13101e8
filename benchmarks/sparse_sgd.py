"""One shuffled epoch of SGD on packed wide rows, against dense `partial_fit` from RAM.

    python benchmarks/sparse_sgd.py [--mb 512] [--repeats 5]

The rows are the wide features of `features.py`, tiled, with their 10 classes. The store is in the
page cache, its checksums are checked, and `fit` has its default `memory` and batch size. From RAM
the rows are shuffled in batches of 256. The contenders take turns, and a ratio is the median of
those within each turn. CSR rows that are already in RAM show how much there is to gain.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import features
import numpy as np
from harness import MB, machine, print_table
from scipy.sparse import csr_array
from sklearn.linear_model import SGDClassifier

import featurestore as fst
import featurestore.sklearn

BASELINE = "`partial_fit` on dense rows in RAM"


def from_ram(x, y, seed):
    model, order = SGDClassifier(random_state=0), np.random.default_rng(seed).permutation(len(y))
    for start in range(0, len(y), 256):
        rows = order[start : start + 256]
        model.partial_fit(x[rows], y[rows], classes=np.arange(10))
    return model


def from_store(store, seed, sparse):
    model = SGDClassifier(random_state=0)
    return fst.sklearn.fit(model, store, epochs=1, seed=seed, sparse=sparse, progress=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--mb", type=int, default=512, help="the raw size of the rows")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    x, y = features.load("wide")
    numbers = np.arange(arguments.mb * MB // x[0].nbytes) % len(x)
    x, y = x[numbers], y[numbers]
    csr = csr_array(x)
    with tempfile.TemporaryDirectory() as folder:
        data = {"x": x, "y": y}
        store = fst.write(Path(folder, "wide.zarr"), data, compression="packed", progress=False)
        contenders = {
            BASELINE: lambda seed: from_ram(x, y, seed),
            "`partial_fit` on CSR rows in RAM": lambda seed: from_ram(csr, y, seed),
            "`fit`": lambda seed: from_store(store, seed, False),
            "`fit(sparse=True)`": lambda seed: from_store(store, seed, True),
        }
        times, scores = ({name: [] for name in contenders} for _ in range(2))
        for turn in range(arguments.repeats):
            for name, train in contenders.items():
                start = time.perf_counter()
                model = train(turn)
                times[name].append(time.perf_counter() - start)
                scores[name].append(model.score(csr, y))
    print(f"{machine()}\n{len(y):,} rows, {1 - csr.nnz / x.size:.1%} zeros\n")
    table = [
        [
            name,
            f"{statistics.median(seconds):.2f} s",
            f"{np.median(np.divide(times[BASELINE], seconds)):.2f}",
            f"{statistics.median(scores[name]):.3f}",
        ]
        for name, seconds in times.items()
    ]
    print_table(["Epoch", "Time", "Speed (aim: 3.0 for the last)", "Training accuracy"], table)


if __name__ == "__main__":
    main()
