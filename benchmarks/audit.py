"""`audit` against cleanlab, on ResNet-50 features of Fashion-MNIST with planted faults.

One label in a hundred is changed to another at random. As many rows are replaced by copies of
others: half exact, and half with noise of a fifth of the usual distance to the nearest row. A fault
counts as found if it is among the 3% of rows that rank as the worst. cleanlab's Datalab gets the
features in RAM, and is run in both of its ways: by itself, when neighbours judge the labels, and
with out-of-fold probabilities from a logistic regression, as its guide advises. Memory is the peak
of the whole process, and what that adds to the imports. It needs cleanlab, from requirements.txt.

Which labels are changed moves a count by more than the two programs differ. So a second table
repeats that comparison for the seeds from 0 up, with an index and against cleanlab's better way.

`--tokens` instead times one audit of the million tokens, with an index. Their label is whether the
token is a word of letters.
"""

import argparse
import contextlib
import multiprocessing
import sys
import tempfile

import numpy as np
from features import DATA
from harness import in_fresh_process, machine, measure, print_table

import featurestore as fst


def plant(folder, layer, rows, seed):
    """Write the store. Return the rows with changed labels, and the copies with their originals."""
    with np.load(DATA / "layers-train.npz") as file:
        x, y = file[layer][:rows], file["y"][:rows]
    rng, count = np.random.default_rng(seed), len(y) // 100
    changed, originals, copies = rng.permutation(len(y))[: 3 * count].reshape(3, count)
    some = x[:200]
    squares = (some**2).sum(1)[:, None] + (x**2).sum(1) - 2 * some @ x.T
    usual = np.sqrt(np.median(np.sort(squares)[:, 1]))
    noise = rng.normal(0, usual / 5 / np.sqrt(x.shape[1]), (count, x.shape[1]))
    x[copies], y[copies] = x[originals] + noise * (np.arange(count) % 2)[:, None], y[originals]
    y[changed] = (y[changed] + rng.integers(1, 10, count)) % 10
    fst.write(f"{folder}/acts.zarr", {"x": x, "y": y}, mode="w", compression="none", progress=False)
    return changed, np.maximum(originals, copies)


def ours(folder, memory):
    import featurestore._search.audit  # noqa: F401

    with measure() as cost:
        found = fst.open(f"{folder}/acts.zarr").audit("x", y="y", memory=memory, progress=False)
    return cost, found["doubt"].to_numpy(), (found["duplicate_of"] >= 0).to_numpy()


def theirs(folder, with_model, kinds=("label", "near_duplicate", "outlier")):
    from cleanlab import Datalab
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    # On Linux, cleanlab's workers expect to inherit its globals, and a spawned process spawns.
    multiprocessing.set_start_method("fork", force=True)
    with measure() as cost, contextlib.redirect_stdout(sys.stderr):
        store, given = fst.open(f"{folder}/acts.zarr"), {}
        x, y = store["x"][:], store["y"][:]
        if with_model:
            model = make_pipeline(StandardScaler(), LogisticRegression(C=0.01))
            given["pred_probs"] = cross_val_predict(model, x, y, cv=5, method="predict_proba")
        lab = Datalab({"y": y}, label_name="y", verbosity=0)
        lab.find_issues(features=x, issue_types={kind: {} for kind in kinds}, **given)
    found = lab.get_issues()
    return (
        cost,
        1 - found["label_score"].to_numpy(),
        np.asarray(found.get("is_near_duplicate_issue")),
    )


def among_worst(changed, doubt):
    return np.isin(changed, np.argsort(-doubt, kind="stable")[: 3 * len(changed)]).sum()


def compare_seeds(folder, options):
    counts = []
    for seed in range(options.seeds):
        changed, _ = in_fresh_process(plant, folder, options.layer, options.rows, seed)
        fst.build_index(f"{folder}/acts.zarr", progress=False)
        runs = [in_fresh_process(ours, folder, "256MB")]
        if not options.without_cleanlab:
            runs.append(in_fresh_process(theirs, folder, True, ["label"]))
        counts.append([among_worst(changed, doubt) for _, doubt, _ in runs])
    rows = [[seed, *found] for seed, found in enumerate(counts)]
    header = ["Seed", "`audit`", "cleanlab"][: len(rows[0])]
    print_table(header, [*rows, ["All", *np.sum(counts, 0)]])


def write_tokens(folder):
    x, words = (np.load(DATA / name, mmap_mode="r") for name in ("tokens.npy", "token-words.npy"))
    fst.write(f"{folder}/acts.zarr", {"x": x, "y": np.strings.isalpha(words)}, progress=False)
    return len(fst.build_index(f"{folder}/acts.zarr", progress=False))


def time_tokens(folder):
    rows = in_fresh_process(write_tokens, folder)
    cost, _, flagged = in_fresh_process(ours, folder, "256MB")
    found = f"{cost.seconds:.0f} s", f"{cost.peak_mb:.0f} MB", f"{cost.added_mb:.0f} MB"
    print_table(["Rows", "Duplicates", "Time", "Peak", "Added"], [[rows, flagged.sum(), *found]])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layer", default="layer3")
    parser.add_argument("--rows", type=int, default=60_000)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--without-cleanlab", action="store_true")
    parser.add_argument("--tokens", action="store_true")
    options = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory(dir=DATA) as folder:
        if options.tokens:
            time_tokens(folder)
            return
        changed, copies = in_fresh_process(plant, folder, options.layer, options.rows, 0)

        def run(name, function, argument):
            cost, doubt, flagged = in_fresh_process(function, folder, argument)
            return (
                name,
                f"{among_worst(changed, doubt)} of {len(changed)}",
                f"{flagged[copies].sum()} of {len(copies)}",
                f"{cost.seconds:.0f} s",
                f"{cost.peak_mb:.0f} MB",
                f"{cost.added_mb:.0f} MB",
            )

        rows = [run("`audit`", ours, "256MB")]
        fst.build_index(f"{folder}/acts.zarr", progress=False)
        rows.append(run("`audit` with an index", ours, "256MB"))
        rows.append(run('The same with `memory="64MB"`', ours, "64MB"))
        if not options.without_cleanlab:
            rows.append(run("cleanlab", theirs, False))
            rows.append(run("cleanlab with a logistic regression", theirs, True))
        print_table(["", "Changed labels", "Duplicates", "Time", "Peak", "Added"], rows)
        compare_seeds(folder, options)


if __name__ == "__main__":
    main()
