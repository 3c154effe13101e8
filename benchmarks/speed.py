"""Speed against other stores, as ratios: above 1 means that featurestore is faster.

Each kind of feature (see `features.py`) is tiled to 512 MB, with a label column. Every peer (see
`peers.py`) is written with our codec at each of three chunk sizes, and keeps its quickest. Then all
take turns at a shuffled epoch of 256-row batches, several times over; a figure is the median of the
ratios within a turn. Each epoch must return every row once, with its label, and a sample of rows is
compared in full. "Cold" drops the files from the page cache first, and "warm" is the epoch that
follows it at once. Our checksums are always on.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import features
import numpy as np
import peers
from harness import MB, evict, machine, print_table, size_on_disk

import featurestore as fst

CASES = {
    "wide, zstd": ("wide", "small"),
    "wide, LZ4": ("wide", "fast"),
    "pooled, zstd": ("pooled", "small"),
    "pooled, LZ4": ("pooled", "fast"),
    "dense": ("dense", "auto"),
}
CHUNK_BYTES = (64 << 10, 256 << 10, 1 << 20)
OURS, MEMMAP = "featurestore", "memmap"


def timed(function, *args, **kwargs):
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start


def time_epoch(peer, x, y, seed):
    numbers, labels, samples = [], [], []
    start = time.perf_counter()
    for batch, batch_labels in peer.epoch(seed):
        numbers.append(batch[:, 0].copy())
        labels.append(batch_labels)
        samples.append(batch[-1].copy())
    seconds = time.perf_counter() - start
    numbers = np.concatenate(numbers).astype(int)
    assert np.array_equal(np.sort(numbers), np.arange(len(x))), "rows are missing or repeated"
    assert np.array_equal(np.concatenate(labels), y[numbers]), "labels are out of line"
    assert all(np.array_equal(row, x[int(row[0])]) for row in samples), "values differ"
    return seconds


def ratio(theirs, ours):
    return statistics.median(a / b for a, b in zip(theirs, ours, strict=True))


def in_turns(repeats, **measures):
    """Run the measures alternately, and return the median ratio of the first to the second."""
    turns = [[measure(turn) for measure in measures.values()] for turn in range(repeats + 1)]
    return ratio(*zip(*turns[1:], strict=True))


def tuned(kind, folder, x, y, codec):
    """Return the peer at its best chunk size and way of reading, judged on half the data."""
    half, times = len(x) // 2, {}
    sizes = {1 << (max(size // x[0].nbytes, 1).bit_length() - 1) for size in CHUNK_BYTES}
    for chunk_rows in sorted(sizes):
        peer = kind(folder / "trial", x[:half], y[:half], codec, chunk_rows)
        for way in kind.ways:
            peer.way = way
            trials = (time_epoch(peer, x[:half], y[:half], seed) for seed in range(2))
            times[chunk_rows, way] = min(trials)
        peer.close()
        shutil.rmtree(peer.path)
    chunk_rows, way = min(times, key=times.get)
    peer = kind(folder / kind.__name__, x, y, codec, chunk_rows)
    peer.way = way
    return peer


def compare_epochs(stores, x, y, repeats):
    seconds = {state: {name: [] for name in stores} for state in ("cold", "warm")}
    for turn in range(repeats):
        for name, peer in stores.items():
            evict(peer.path)
            seconds["cold"][name].append(time_epoch(peer, x, y, 2 * turn))
            seconds["warm"][name].append(time_epoch(peer, x, y, 2 * turn + 1))
    result = {
        state: {name: ratio(times, found[OURS]) for name, times in found.items() if name != OURS}
        for state, found in seconds.items()
    }
    result["mb_per_second"] = {
        name: x.nbytes / MB / statistics.median(times) for name, times in seconds["warm"].items()
    }
    result["smaller"] = {name: x.nbytes / size_on_disk(peer.path) for name, peer in stores.items()}
    return result


def compare_random_rows(store, equal, repeats):
    array, column = equal.open(), store["x"]

    def reading(read):
        def measure(turn):
            picks = np.random.default_rng(turn).integers(0, len(store), (10, 256))
            return sum(timed(read, rows) for rows in picks)

        return measure

    assert np.array_equal(array[[5, 3]].read().result(), column[[5, 3]])
    theirs = reading(lambda rows: array[rows].read().result())
    return in_turns(repeats, theirs=theirs, ours=reading(column.__getitem__))


def compare_writing(folder, x, y, compression, spec, repeats):
    def writing(kind, *options):
        def measure(turn):
            os.sync()
            seconds = timed(kind, folder / "written", x, y, *options)
            shutil.rmtree(folder / "written")
            return seconds

        return measure

    theirs = writing(peers.TensorStore, spec.codec, spec.chunk_rows)
    return in_turns(repeats, theirs=theirs, ours=writing(peers.Ours, compression))


def compare_sgd(store, x, y, repeats):
    """From RAM, the rows are shuffled in batches of the size that `fit` is given."""
    from sklearn.linear_model import SGDClassifier

    size = max(8 * MB // x[0].nbytes, 256)

    def from_ram(seed):
        model, order = (
            SGDClassifier(random_state=0),
            np.random.default_rng(seed).permutation(len(x)),
        )
        for start in range(0, len(x), size):
            rows = order[start : start + size]
            model.partial_fit(x[rows], y[rows], classes=np.arange(10))

    def from_store(seed):
        model = SGDClassifier(random_state=0)
        fst.sklearn.fit(model, store, batch_size=size, seed=seed, progress=False)

    return in_turns(
        repeats,
        theirs=lambda turn: timed(from_ram, turn),
        ours=lambda turn: timed(from_store, turn),
    )


def compare_split(store, repeats):
    def per_row(view):
        def epoch(seed):
            for _ in view.batches(peers.BATCH, shuffle=True, seed=seed):
                pass

        return lambda turn: timed(epoch, turn) / len(view)

    return in_turns(repeats, whole=per_row(store), split=per_row(store.split([0.8, 0.2])[0]))


def compare_import(path, repeats):
    def running(code):
        return lambda turn: timed(subprocess.run, [sys.executable, "-c", code], check=True)

    ours = running(f"import featurestore; featurestore.open({str(path)!r})")
    return in_turns(repeats, ours=ours, zarr=running("import zarr"))


def run_case(kind, compression, options):
    base, labels = features.load(kind)
    # A multiple of every chunk size, also when halved.
    rows = -(-options.megabytes * MB // base[0].nbytes // 1024) * 1024
    x, y = features.tiled(base, labels, 0, rows)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ours = peers.Ours(folder / "ours", x, y, compression)
        store = fst.open(ours.path)
        spec = store._view.spec("x").values
        stores = {OURS: ours, MEMMAP: peers.Memmap(folder / MEMMAP, x, y, spec.codec, 1)}
        for label in options.peers:
            stores[label] = tuned(peers.COMPRESSED[label], folder, x, y, spec.codec)
        result = compare_epochs(stores, x, y, options.repeats)
        result["codec"] = str(spec.codec)
        result["chunk_rows"] = {label: stores[label].chunk_rows for label in options.peers}
        for label in options.peers:
            stores[label].close()
        equal = peers.TensorStore(folder / "equal", x, y, spec.codec, spec.chunk_rows)
        result["random_rows"] = compare_random_rows(store, equal, options.repeats)
        result["writing"] = compare_writing(folder, x, y, compression, spec, options.repeats)
        result["split"] = compare_split(store, options.repeats)
        result["sgd"] = compare_sgd(store, x, y, options.repeats)
        result["import"] = compare_import(ours.path, options.repeats)
    return result


def targets_of(case):
    """Return the least ratio wanted in each row of the table."""
    codec = case.rpartition(" ")[2]
    targets = {f"Epoch, warm: {name}": 1.0 for name in peers.COMPRESSED}
    targets["Epoch, warm: TensorStore"] = {"zstd": 1.25, "LZ4": 1.7, "dense": 2.5}[codec]
    targets["Epoch, warm: memmap"] = {"wide, LZ4": 1.0, "dense": 0.7}.get(case)
    targets["Epoch, cold: memmap"] = {"wide": 1.5, "dense": 1.0}.get(case.partition(",")[0])
    return targets | dict(OTHER_MEASURES.values())


OTHER_MEASURES = {
    "random_rows": ("256 random rows: TensorStore, equal chunks", 1.0),
    "writing": ("Writing, with fsync: TensorStore", 1.0),
    "sgd": ("`sklearn.fit` of SGD: `partial_fit` from RAM", 0.9),
    "split": ("Epoch over an 80% split: the whole store", 0.75),
}


def report(results):
    table = {}
    for case, result in results.items():
        cells = {
            f"Epoch, {state}: {name}": value
            for state in ("warm", "cold")
            for name, value in result[state].items()
        }
        cells |= {label: result[key] for key, (label, _) in OTHER_MEASURES.items()}
        targets = targets_of(case)
        for label, value in cells.items():
            missed = value < (targets.get(label) or 0)
            text = f"**{value:.2f}** (aim {targets[label]})" if missed else f"{value:.2f}"
            table.setdefault(label, []).append(text)
        table.setdefault("Our warm epoch, raw MB/s", []).append(
            f"{result['mb_per_second'][OURS]:,.0f}"
        )
        table.setdefault("Our size, times smaller than raw", []).append(
            f"{result['smaller'][OURS]:.1f}"
        )
    print_table(["Our speed against", *results], [[label, *row] for label, row in table.items()])
    slower = statistics.median(result["import"] for result in results.values())
    print(f"Importing featurestore and opening a store: {slower:.2f} of the time of importing zarr")
    print(f"(aim: at most 1.2). Measured on {machine()}.")


def chart(results, path):
    import matplotlib

    matplotlib.use("agg")
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, len(results), figsize=(11, 3), sharey=True, layout="constrained")
    for ax, (case, result) in zip(np.atleast_1d(axes), results.items(), strict=True):
        speeds = result["mb_per_second"]
        names = [OURS, *(name for name in speeds if name not in (OURS, MEMMAP)), MEMMAP]
        labels = [f"{name} (uncompressed)" if name == MEMMAP else name for name in names]
        colours = ["#1f6feb", *["#8c959f"] * (len(names) - 2), "#d0d7de"]
        bars = ax.barh(labels, [speeds[name] / 1024 for name in names], color=colours)
        ax.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
        ax.set(title=case, xticks=[], xlim=(0, max(speeds.values()) / 1024 * 1.22))
        ax.spines[["top", "right", "bottom"]].set_visible(False)
    np.atleast_1d(axes)[0].invert_yaxis()
    figure.supxlabel("A shuffled epoch with a warm page cache, in GB of raw features a second")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument(
        "--peers", nargs="*", choices=peers.COMPRESSED, default=list(peers.COMPRESSED)
    )
    parser.add_argument("--megabytes", type=int, default=512)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--chart", help="where to save a chart")
    options = parser.parse_args()
    results = {}
    for case in options.cases:
        results[case] = run_case(*CASES[case], options)
        print(case, json.dumps(results[case]), file=sys.stderr, flush=True)
    report(results)
    if options.chart:
        chart(results, options.chart)


if __name__ == "__main__":
    main()
