"""scikit-learn and xgboost on wide features: time and peak memory.

    python benchmarks/learners.py [pca] [xgboost] [rows] [wide] [defaults] [kmeans] [--quick]

Every figure comes from one run in a fresh process, with the files in the page cache. Peak memory is
the whole process's resident memory, imports included. The data is synthetic: class means and a
low-rank signal with a decaying spectrum, plus noise, written class by class.

pca      256 components of 8,192 rows of 30,000 features, with a signal of rank 2,048.
         IncrementalPCA gets the same rows from memory in batches of 1,024, and scikit-learn's PCA
         gets them all at once. Explained variance is measured by projecting the rows.
xgboost  1 GB of 384 features, 10 rounds, default parameters. The baseline is a DataIter over a
         memmap in batches of 20,000 rows. Both are timed from the file to the booster. Binning is
         where they differ, so the ratio of times rises toward 1 with more rounds.
rows     The same training on an eighth and on half of those rows.
wide     20,000 rows of 30,000 features: one epoch of SGD, and 2 rounds of xgboost at max_bin=32 and
         depth 4 with memory="1GB".

The last two use ResNet-50's features of Fashion-MNIST (see features.py), in class order, and
compare with the estimator's own `fit` on the same rows in RAM.

defaults SGDClassifier() and MLPClassifier() on 3,000 rows of the last stage, 23 MB, with
         memory="8MB". Accuracy is on the 10,000 test rows, as a mean over seeds with its standard
         error. Two fits run at a time, each on one thread.
kmeans   KMeans with one random_state on both sides, on 60,000 rows of the second stage, 117 MB,
         with memory="32MB". Predictions are compared on the test rows.
"""

import argparse
import functools
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import xgboost as xgb
from features import DATA
from harness import MB, in_fresh_process, machine, measure, print_table
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA, IncrementalPCA
from sklearn.linear_model import SGDClassifier
from sklearn.neural_network import MLPClassifier
from threadpoolctl import threadpool_limits

import featurestore as fst
import featurestore.sklearn
import featurestore.xgboost

PARAMS = {"objective": "binary:logistic"}
ROUNDS = 10
HEADER = ["Measurement", "Result", "Target"]


def generate(rows, width, seed, rank):
    """Yield batches of two classes, one after the other. `seed` changes only the rows drawn."""
    fixed, rng = np.random.default_rng(0), np.random.default_rng(seed + 1)
    rank = min(width, rank)
    scales = np.arange(1, rank + 1, dtype=np.float32) ** -0.5
    basis = fixed.standard_normal((rank, width), np.float32) * scales[:, None]
    step = max((32 * MB) // (4 * width), 1)
    for start in range(0, rows, step):
        y = (np.arange(start, min(start + step, rows)) >= rows // 2).astype(np.int64)
        latent = rng.standard_normal((len(y), rank), np.float32)
        latent[:, :4] += 1.5 * (y[:, None] - np.float32(0.5))
        yield latent @ basis + rng.random((len(y), width), np.float32) - np.float32(0.5), y


def make_store(path, rows, width, seed=0, rank=384):
    with fst.writer(path, mode="w", progress=False) as writer:
        for x, y in generate(rows, width, seed, rank):
            writer.append(x=x, y=y)
    return path


def run_pca(path, count, how):
    store = fst.open(path)
    x = None if how == "ours" else store["x"][:]
    with measure() as used:
        if how == "ours":
            model = fst.sklearn.pca(store, count, progress=False)
        elif how == "incremental":
            model = IncrementalPCA(count, batch_size=4 * count).fit(x)
        else:
            model = PCA(count, random_state=0).fit(x)
    return used, float(fst.sklearn.transform(model, store).compute().var(0, np.float64).sum())


def pca(folder, quick):
    rows, width, count = (256, 1500, 16) if quick else (8192, 30_000, 256)
    path = make_store(folder / "pca.zarr", rows, width, rank=8 * count)
    (ours, explained), (incremental, _), (_, reference) = (
        in_fresh_process(run_pca, path, count, how) for how in ("ours", "incremental", "memory")
    )
    return [
        [f"`pca`, {count} of {width:,} features, {rows:,} rows", f"{ours.seconds:.1f} s", ""],
        ["Its peak memory", f"{ours.peak_mb:,.0f} MB", ""],
        ["`IncrementalPCA`", f"{incremental.seconds:.1f} s", ""],
        ["Speed against `IncrementalPCA`", f"{incremental.seconds / ours.seconds:.1f}x", "≥ 10x"],
        ["Explained variance against `PCA`", f"{explained / reference:.2%}", "≥ 99%"],
    ]


class MemmapBatches(xgb.DataIter):
    def __init__(self, folder):
        super().__init__(cache_prefix=str(folder / "cache"))
        self.x, self.y = np.load(folder / "x.npy", mmap_mode="r"), np.load(folder / "y.npy")
        self.start = 0

    def reset(self):
        self.start = 0

    def next(self, input_data):
        if self.start >= len(self.y):
            return False
        rows = slice(self.start, self.start + 20_000)
        input_data(data=self.x[rows], label=self.y[rows])
        self.start = rows.stop
        return True


def accuracy(booster, test):
    store = fst.open(test)
    found = fst.xgboost.predict(booster, store, labels=True, progress=False)
    return float((found == store["y"][:]).mean())


def run_by_hand(folder, test):
    with measure() as used:
        booster = xgb.train(PARAMS, xgb.ExtMemQuantileDMatrix(MemmapBatches(folder)), ROUNDS)
    return used, accuracy(booster, test)


def run_xgboost(path, test, params=PARAMS, rounds=ROUNDS, step=1, **options):
    with measure() as used:
        store = fst.open(path).take(slice(None, None, step))
        booster = fst.xgboost.train(
            params, store, num_boost_round=rounds, cache_dir=path.parent, progress=False, **options
        )
    return used, accuracy(booster, test)


def narrow_stores(folder, quick):
    rows, width = (4000, 16) if quick else ((1 << 30) // (4 * 384), 384)
    path, test = folder / "narrow.zarr", folder / "narrow-test.zarr"
    if not path.exists():
        make_store(path, rows, width)
        make_store(test, min(rows, 50_000), width, seed=1)
    return path, test


def xgboost(folder, quick):
    path, test = narrow_stores(folder, quick)
    store = fst.open(path)
    for name in store.columns:
        np.save(folder / f"{name}.npy", store[name][:])
    ours, our_accuracy = in_fresh_process(run_xgboost, path, test)
    theirs, their_accuracy = in_fresh_process(run_by_hand, folder, test)
    (folder / "x.npy").unlink()
    rows, width = store["x"].shape

    def summary(used, score):
        return f"{used.seconds:.1f} s, {used.peak_mb:,.0f} MB, accuracy {score:.4f}"

    return [
        [f"`train`, {rows:,} rows of {width} features", summary(ours, our_accuracy), ""],
        ["A `DataIter` over a memmap", summary(theirs, their_accuracy), ""],
        ["Ratio of times", f"{ours.seconds / theirs.seconds:.2f}", "≤ 0.75"],
        ["Ratio of peak memory", f"{ours.peak_mb / theirs.peak_mb:.2f}", "≤ 0.5"],
        ["Difference in accuracy", f"{our_accuracy - their_accuracy:+.4f}", "within 0.005"],
    ]


def rows(folder, quick):
    path, test = narrow_stores(folder, quick)
    store = fst.open(path)
    counts = [len(store) // step for step in (8, 2)]
    peaks = [in_fresh_process(run_xgboost, path, test, step=step)[0].peak_mb for step in (8, 2)]
    growth = (peaks[1] - peaks[0]) * MB / (counts[1] - counts[0])
    target = f"tens of bytes; a row is {4 * store['x'].shape[1]:,}"
    return [
        *(
            [f"Peak memory of `train`, {count:,} rows", f"{peak:,.0f} MB", ""]
            for count, peak in zip(counts, peaks, strict=True)
        ),
        ["Growth for each row", f"{growth:.0f} bytes", target],
    ]


def run_sgd(path, test):
    with measure() as used:
        model = fst.sklearn.fit(
            SGDClassifier(random_state=0), fst.open(path), epochs=1, seed=0, progress=False
        )
    return used, fst.sklearn.score(model, fst.open(test), progress=False)


def wide(folder, quick):
    rows, width = (400, 300) if quick else (20_000, 30_000)
    path = make_store(folder / "wide.zarr", rows, width)
    test = make_store(folder / "wide-test.zarr", rows // 20, width, seed=1)
    params = PARAMS | {"max_bin": 32, "max_depth": 4}
    runs = [
        ("SGD", in_fresh_process(run_sgd, path, test), "< 1,024 MB"),
        (
            "xgboost",
            in_fresh_process(run_xgboost, path, test, params, 2, memory="1GB"),
            "< 2,048 MB",
        ),
    ]
    return [
        [
            f"{name}, {rows:,} rows of {width:,} features",
            f"{used.peak_mb:,.0f} MB, {used.seconds:.1f} s, accuracy {score:.3f}",
            target,
        ]
        for name, (used, score), target in runs
    ]


def real_stores(folder, layer, rows):
    """Write the first training rows in class order, and the test rows."""
    paths = []
    for part, count in (("train", rows), ("test", None)):
        with np.load(DATA / f"layers-{part}.npz") as file:
            order = file["y"][:count].argsort(kind="stable")
            columns = {"x": file[layer][order], "y": file["y"][order]}
        paths.append(folder / f"{layer}-{part}.zarr")
        fst.write(paths[-1], columns, mode="w", progress=False)
    return paths


def run_defaults(kind, path, test, streamed, seed):
    store, model = fst.open(path), kind(random_state=seed)
    rows = None if streamed else (store["x"][:], store["y"][:])
    with threadpool_limits(1):
        start = time.process_time()
        if streamed:
            fst.sklearn.fit(model, store, memory="8MB", seed=seed, progress=False)
        else:
            model.fit(*rows)
        seconds = time.process_time() - start
        return (
            100 * fst.sklearn.score(model, fst.open(test), progress=False),
            model.n_iter_,
            seconds,
        )


def defaults(folder, quick):
    paths, table = real_stores(folder, "layer4", 400 if quick else 3000), []
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for kind, count in ((SGDClassifier, 8), (MLPClassifier, 5)):
            seeds, run = range(2 if quick else count), functools.partial(run_defaults, kind, *paths)
            ours, theirs = (
                np.array(list(pool.map(functools.partial(run, streamed), seeds)))
                for streamed in (True, False)
            )
            gaps = ours[:, 0] - theirs[:, 0]
            gap = f"{gaps.mean():+.2f} ± {gaps.std(ddof=1) / len(gaps) ** 0.5:.2f} points"
            summary = "accuracy {:.2f}%, {:.0f} epochs, {:.1f} s of CPU"
            table += [
                [f"`{kind.__name__}()`, {len(seeds)} seeds", summary.format(*ours.mean(0)), ""],
                ["Its own `fit`", summary.format(*theirs.mean(0)), ""],
                ["Difference in accuracy", gap, "within 0.5"],
            ]
    return table


def run_kmeans(model, path, test, streamed):
    store = fst.open(path)
    with measure() as used:
        if streamed:
            fst.sklearn.fit(model, store, memory="32MB", progress=False)
        else:
            model.fit(store["x"][:])
    return used, model.n_iter_, fst.sklearn.predict(model, fst.open(test), progress=False)


def kmeans(folder, quick):
    paths, table = real_stores(folder, "layer2", 6000 if quick else None), []
    for count, seed in [(8, 0)] if quick else [(8, 0), (8, 1), (8, 2), (100, 0)]:
        model = KMeans(count, random_state=seed)
        (ours, steps, labels), (theirs, their_steps, expected) = (
            in_fresh_process(run_kmeans, model, *paths, streamed) for streamed in (True, False)
        )
        result = (
            f"{np.mean(labels == expected):.2%} agree; {steps} iterations, so {steps + count + 2} "
            f"passes, {ours.seconds:.1f} s, {ours.added_mb:.0f} MB added. Its own `fit`: "
            f"{their_steps} iterations, {theirs.seconds:.1f} s, {theirs.added_mb:.0f} MB"
        )
        table.append([f"`KMeans({count}, random_state={seed})`", result, "≥ 99.5%"])
    return table


SECTIONS = {section.__name__: section for section in (pca, xgboost, rows, wide, defaults, kmeans)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that it runs")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(sorted(unknown))}")
    print(f"{machine()}\n")
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.sections or SECTIONS:
            print_table(HEADER, SECTIONS[name](Path(folder), arguments.quick))


if __name__ == "__main__":
    main()
