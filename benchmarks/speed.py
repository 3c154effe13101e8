"""Speed against other stores, as ratios: above 1 means that featurestore is faster.

Each kind of feature (see `features.py`) is tiled to 512 MB, with a label column. Every peer (see
`peers.py`) is written with our codec at each of three chunk sizes, and keeps the quickest on a
quarter of the rows. Then all take turns at a shuffled epoch of 256-row batches, several times over;
a figure is the median of the ratios within a turn. Each epoch must return every row once, with its
label, and a sample of rows is compared in full. "Cold" drops the files from the page cache first,
and "warm" is the epoch that follows it at once. Our checksums are always on.

With `--results`, figures and the peers' best chunk sizes are kept in a file, so that the table can
be filled, or one part of it measured again, with a few cases, peers or measures at a time.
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
from typing import NamedTuple

import features
import numpy as np
import peers
from harness import MB, evict, machine, print_table, size_on_disk

import featurestore as fst
from featurestore._base.threads import limit_threads
from featurestore._format import kernel
from featurestore._format.precision import round_to


class Case(NamedTuple):
    kind: str
    compression: str
    precision: str | None = None

    @property
    def has_peers(self):
        """The peers have neither our packing nor our rounding."""
        return self.compression != "packed" and self.precision is None


CASES = {
    "wide, zstd": Case("wide", "small"),
    "wide, LZ4": Case("wide", "fast"),
    "pooled, zstd": Case("pooled", "small"),
    "pooled, LZ4": Case("pooled", "fast"),
    "dense": Case("dense", "auto"),
    "wide, packed": Case("wide", "packed"),
    "pooled, packed": Case("pooled", "packed"),
    "dense, bfloat16": Case("dense", "auto", "bfloat16"),
    "dense, float16": Case("dense", "auto", "float16"),
}
CHUNK_BYTES = (64 << 10, 256 << 10, 1 << 20)
OURS, MEMMAP = "featurestore", "memmap"
SMALLER = "Our size, times smaller than float32"
# A row's first values are the digits of its number, which every precision keeps exactly.
DIGITS = 128 ** np.arange(3)
MEASURES = {
    "threads": ("Epoch, warm: ourselves on one thread", None),
    "random_rows": ("256 random rows: TensorStore, equal chunks", 1.0),
    "writing": ("Writing, with fsync: TensorStore", 1.0),
    "sgd": ("`sklearn.fit` of SGD: `partial_fit` from RAM", 0.9),
    "split": ("Epoch over an 80% split: the whole store", 0.75),
}


def timed(function, *args, **kwargs):
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start


def time_epoch(peer, x, y, seed):
    numbers, labels, samples = [], [], []
    start = time.perf_counter()
    for batch, batch_labels in peer.epoch(seed):
        numbers.append(batch[:, : len(DIGITS)].copy())
        labels.append(batch_labels)
        samples.append(batch[-1].copy())
    seconds = time.perf_counter() - start
    numbers = np.concatenate(numbers).astype(int) @ DIGITS
    assert np.array_equal(np.sort(numbers), np.arange(len(x))), "rows are missing or repeated"
    assert np.array_equal(np.concatenate(labels), y[numbers]), "labels are out of line"
    expected = x[np.array(samples)[:, : len(DIGITS)].astype(int) @ DIGITS]
    assert np.array_equal(samples, expected), "values differ"
    return seconds


def ratio(theirs, ours):
    return statistics.median(a / b for a, b in zip(theirs, ours, strict=True))


def in_turns(repeats, **measures):
    """Run the measures alternately, and return the median ratio of the first to the second."""
    turns = [[measure(turn) for measure in measures.values()] for turn in range(repeats + 1)]
    return ratio(*zip(*turns[1:], strict=True))


def best_settings(kind, folder, x, y, codec):
    """Return the peer's best chunk size and way of reading, judged on a quarter of the rows."""
    x, y, times = x[: len(x) // 4], y[: len(x) // 4], {}
    sizes = {1 << (max(size // x[0].nbytes, 1).bit_length() - 1) for size in CHUNK_BYTES}
    for chunk_rows in sorted(sizes):
        peer = kind(folder, x, y, codec, chunk_rows)
        for way in kind.ways:
            peer.way = way
            times[chunk_rows, way] = min(time_epoch(peer, x, y, seed) for seed in range(2))
        peer.close()
    return min(times, key=times.get)


def compare_epochs(stores, x, y, repeats, result):
    seconds = {state: {name: [] for name in stores} for state in ("cold", "warm")}
    for turn in range(repeats):
        for name, peer in stores.items():
            evict(peer.path)
            seconds["cold"][name].append(time_epoch(peer, x, y, 2 * turn))
            seconds["warm"][name].append(time_epoch(peer, x, y, 2 * turn + 1))
    for state, found in seconds.items():
        ratios = {name: ratio(times, found[OURS]) for name, times in found.items()}
        result.setdefault(state, {}).update(ratios)
    result["mb_per_second"] = x.nbytes / MB / statistics.median(seconds["warm"][OURS])


def compare_threads(ours, x, y, repeats):
    """This is apart from the cold epochs, since the first warm one is slower than later ones."""

    def on(threads):
        def measure(turn):
            with limit_threads(threads):
                return time_epoch(ours, x, y, turn)

        return measure

    return in_turns(repeats, one=on(1), every=on(peers.CORES))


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
            os.mkdir(folder / "written")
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
        fst.sklearn.fit(model, store, epochs=1, batch_size=size, seed=seed, progress=False)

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


def run_case(case, options, result):
    """Add the measures that `options` ask for to a case's `result`."""
    base, labels = features.load(case.kind)
    # A multiple of every chunk size, also when quartered.
    rows = -(-options.megabytes * MB // base[0].nbytes // 2048) * 2048
    given, y = features.tiled(base, labels, 0, rows)
    given[:, : len(DIGITS)] = np.arange(rows)[:, None] // DIGITS % 128
    x, repeats = round_to(given, case.precision), options.repeats
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ours = peers.Ours(folder, given, y, case.compression, case.precision)
        store = fst.open(ours.path)
        spec = store._view.spec("x").values
        result |= {"codec": str(spec.codec), "smaller": given.nbytes / size_on_disk(ours.path)}
        stores, labels = {OURS: ours}, options.peers if "epochs" in options.measures else ()
        if MEMMAP in labels:
            kind = peers.BFloat16Memmap if case.precision == "bfloat16" else peers.Memmap
            stores[MEMMAP] = kind(folder, x, y, spec.codec, 1)
        settings = result.setdefault("settings", {})
        (folder / "trial").mkdir()
        compressed = [label for label in labels if label in peers.COMPRESSED and case.has_peers]
        for label in compressed:
            kind = peers.COMPRESSED[label]
            if label not in settings:
                settings[label] = best_settings(kind, folder / "trial", x, y, spec.codec)
            stores[label] = kind(folder, x, y, spec.codec, settings[label][0])
            stores[label].way = settings[label][1]
        if len(stores) > 1:
            compare_epochs(stores, x, y, repeats, result)
        for label in compressed:
            stores[label].close()
        measures = {
            "threads": lambda: compare_threads(ours, x, y, repeats),
            "random_rows": lambda: compare_random_rows(
                store, peers.TensorStore(folder, x, y, spec.codec, spec.chunk_rows), repeats
            ),
            "writing": lambda: compare_writing(folder, x, y, case.compression, spec, repeats),
            "sgd": lambda: compare_sgd(store, x, y, repeats),
            "split": lambda: compare_split(store, repeats),
            "import": lambda: compare_import(ours.path, repeats),
        }
        wanted = set(options.measures) & (set(measures) if case.has_peers else {"threads"})
        for key, measure in measures.items():
            if key in wanted and (key != "import" or case.kind == "dense"):
                result[key] = measure()


def targets_of(case):
    """Return the least figure wanted in each row of the table."""
    states = ("warm", "cold")
    targets = {f"Epoch, {state}: {name}": 1.0 for state in states for name in peers.COMPRESSED}
    codec = case.rpartition(" ")[2]
    targets["Epoch, warm: TensorStore"] = {"zstd": 1.25, "LZ4": 1.7, "dense": 2.5}.get(codec)
    memmap = {"wide, packed": 3.0, "pooled, packed": 1.3, "dense": 0.9, "dense, bfloat16": 0.9}
    targets[f"Epoch, warm: {MEMMAP}"] = (memmap | {"wide, LZ4": 1.0}).get(case)
    targets[MEASURES["threads"][0]] = 1.5 if case in memmap else None
    targets[f"Epoch, cold: {MEMMAP}"] = {"wide": 1.5, "dense": 1.0}.get(CASES[case].kind)
    targets[SMALLER] = {"wide, packed": 7.5, "pooled, packed": 2.2}.get(case)
    return dict(MEASURES.values()) | targets


def report(results):
    """Print a table for the cases that have peers, and one for the others."""
    for has_peers in (True, False):
        cases = [case for case in CASES if case in results and CASES[case].has_peers == has_peers]
        table = {}
        for case in cases:
            result, targets = results[case], targets_of(case)
            cells = {
                f"Epoch, {state}: {name}": result.get(state, {}).get(name)
                for state in ("warm", "cold")
                for name in (MEMMAP, *peers.COMPRESSED)
            }
            cells |= {label: result.get(key) for key, (label, _) in MEASURES.items()}
            speed = result.get("mb_per_second")
            cells |= {"Our warm epoch, GB/s": speed and speed / 1024, SMALLER: result["smaller"]}
            for label, value in cells.items():
                if value is not None:
                    missed = value < (targets.get(label) or 0)
                    text = f"**{value:.2f}** (aim {targets[label]})" if missed else f"{value:.2f}"
                    table.setdefault(label, {})[case] = text
        rows = [[label, *(row.get(case, "") for case in cases)] for label, row in table.items()]
        print_table(["Our speed against", *cases], rows)
    if slower := results.get("dense", {}).get("import"):
        print(f"Importing featurestore and opening a store: {slower:.2f} of the time of importing")
        print("zarr (aim: at most 1.2).")
    print(f"Measured on {machine()}, with {kernel.describe()}.")


def chart(results, path):
    import matplotlib

    matplotlib.use("agg")
    import matplotlib.pyplot as plt

    cases = [case for case in CASES if case in results and CASES[case].has_peers]
    figure, axes = plt.subplots(
        1, len(cases), figsize=(11, 3.4), sharey=True, squeeze=False, layout="constrained"
    )
    bars = {
        f"{OURS}, packed": "#0a3069",
        OURS: "#1f6feb",
        **dict.fromkeys(peers.COMPRESSED, "#8c959f"),
        f"{MEMMAP} (uncompressed)": "#d0d7de",
    }
    for ax, case in zip(axes[0], cases, strict=True):
        warm = results[case]["warm"]
        packed = results.get(f"{CASES[case].kind}, packed", {}).get("warm", {}).get(MEMMAP, np.nan)
        others = (
            warm[MEMMAP] / warm.get(name, np.nan) for name in (OURS, *peers.COMPRESSED, MEMMAP)
        )
        speeds = [packed, *others]
        drawn = ax.barh(list(bars), np.nan_to_num(speeds), color=list(bars.values()))
        ax.bar_label(
            drawn, ["" if np.isnan(s) else f"{s:.2f}" for s in speeds], padding=2, fontsize=8
        )
        ax.set(title=case, xticks=[], xlim=(0, np.nanmax(speeds) * 1.25))
        ax.spines[["top", "right", "bottom"]].set_visible(False)
    axes[0, 0].invert_yaxis()
    figure.supxlabel(
        "Speed of a shuffled epoch with a warm page cache, as a multiple of the memmap's"
    )
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    everyone = [MEMMAP, *peers.COMPRESSED]
    measures = ["epochs", *MEASURES, "import"]
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--peers", nargs="*", choices=everyone, default=everyone)
    parser.add_argument("--measures", nargs="+", choices=measures, default=measures)
    parser.add_argument("--megabytes", type=int, default=512)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--results", type=Path, help="a JSON file to add the results to")
    parser.add_argument("--chart", help="where to save a chart")
    options = parser.parse_args()
    kept = options.results
    results = json.loads(kept.read_text()) if kept and kept.exists() else {}
    for case in options.cases:
        print(f"Measuring {case}", file=sys.stderr, flush=True)
        run_case(CASES[case], options, results.setdefault(case, {}))
        if kept:
            kept.write_text(json.dumps(results, indent=1))
    report(results)
    if options.chart:
        chart(results, options.chart)


if __name__ == "__main__":
    main()
