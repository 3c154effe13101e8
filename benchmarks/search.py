"""The index on a million token vectors of 384 values, against our exact search and faiss in RAM.

The store has the default options and is in the page cache. Queries are tokens of other texts, asked
one at a time for their ten nearest by cosine, and a time is the median. faiss holds every row in an
`IndexIVFFlat` of as many lists as ours, and probes the fewest that give a recall of 0.95. With
`--audit`, all rows are audited too, which takes minutes.
"""

import argparse
import os
import tempfile
import time

import numpy as np
from features import DATA
from harness import MB, in_fresh_process, machine, measure, print_table

import featurestore as fst


def timed(search, queries):
    """Return each query's result, and the median of their milliseconds."""
    found, times = [], []
    for query in queries:
        start = time.perf_counter()
        found.append(search(query))
        times.append(time.perf_counter() - start)
    return np.array(found), 1000 * np.median(times)


def recall(found, true):
    return (found[:, :, None] == true[:, None]).sum() / true.size


def build(path):
    import faiss  # noqa: F401

    with measure() as cost:
        fst.build_index(path, progress=False)
    return cost


def ours(path, queries):
    import faiss  # noqa: F401

    store, rows = fst.open(path), []
    with measure() as first:
        store["x"].nearest(queries[0], exact=False)
    rows.append(("The first query of a process", "", f"{1000 * first.seconds:.0f} ms"))
    half, tenth = store.split([0.5, 0.1, 0.4])[:2]
    for name, view in ("All rows", store), ("Half of them", half), ("A tenth", tenth):
        column = view["x"]
        true = column.nearest(queries)[0]
        found, each = timed(lambda query, c=column: c.nearest(query, exact=False)[0], queries)
        rows.append((f"`exact=False`. {name}", f"{recall(found, true):.3f}", f"{each:.1f} ms"))
        if view is store:
            truth = true
    with measure() as together:
        store["x"].nearest(queries, exact=False)
    each = 1000 * together.seconds / len(queries)
    rows.append(("`exact=False`. All queries in one call", "", f"{each:.2f} ms"))
    each = timed(lambda query: store["x"].nearest(query)[0], queries[:7])[1]
    rows.append(("`exact=True`", "1", f"{each:.0f} ms"))
    return rows, truth, first.added_mb


def in_ram(rows, queries, true):
    import faiss

    x, queries = np.load(DATA / "tokens.npy", mmap_mode="r")[:rows].copy(), queries.copy()
    faiss.normalize_L2(x)
    faiss.normalize_L2(queries)
    lists = int(len(x) ** 0.5)
    index = faiss.index_factory(x.shape[1], f"IVF{lists},Flat", faiss.METRIC_INNER_PRODUCT)
    index.train(x[:: max(len(x) // (48 * lists), 1)])
    index.add(x)
    while recall(index.search(queries, 10)[1], true) < 0.95:
        index.nprobe += 1 + index.nprobe // 8
    found, each = timed(lambda query: index.search(query[None], 10)[1][0], queries)
    return f"faiss in RAM, {index.nprobe} lists", f"{recall(found, true):.3f}", f"{each:.1f} ms"


def audit(path):
    with measure() as cost:
        found = fst.open(path).audit(progress=False)
    return cost, (found["duplicate_of"] >= 0).sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--audit", action="store_true")
    options = parser.parse_args()
    print(machine())
    x = np.load(DATA / "tokens.npy", mmap_mode="r")[: options.rows]
    queries = np.load(DATA / "token-queries.npy")[:500]
    with tempfile.TemporaryDirectory(dir=DATA) as folder:
        fst.write(path := f"{folder}/tokens.zarr", {"x": x}, progress=False)
        cost = in_fresh_process(build, path)
        size = os.path.getsize(f"{path}/x/.fst-index-cosine")
        print(
            f"Built in {cost.seconds:.0f} s, with a peak of {cost.peak_mb:.0f} MB. The index takes "
            f"{size / MB:.0f} MB, {size / x.nbytes:.1%} of the raw size."
        )
        rows, true, loaded = in_fresh_process(ours, path, queries)
        print(f"Loading it adds {loaded:.0f} MB at the peak.")
        rows.append(in_fresh_process(in_ram, len(x), queries, true))
        print_table(["Search", "Recall", "A query"], rows)
        if options.audit:
            cost, count = in_fresh_process(audit, path)
            print(f"audit: {cost.seconds:.0f} s, {cost.peak_mb:.0f} MB, {count:,} duplicates.")


if __name__ == "__main__":
    main()
