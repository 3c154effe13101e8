"""Opening many parts as one store, and exporting it.

The parts hold the `pooled` features of features.py, tiled, with a label and an id for each row.
Each job runs once in a fresh process, with the files in the page cache and the default `memory`.
Memory is the rise of the process's peak.
"""

import argparse
import os
import tempfile

import duckdb
import numpy as np
import pyarrow.parquet  # noqa: F401 (Imported before the clock starts.)
from features import load, tiled
from harness import MB, in_fresh_process, machine, measure, print_table

import featurestore as fst

JOBS = {
    "`fst.open` of the glob": lambda store, folder: fst.open(f"{folder}/*.zarr"),
    "One shuffled epoch": lambda store, folder: sum(1 for _ in store.batches(256, shuffle=True)),
    "`export` to .npy": lambda store, folder: store["x"].export(f"{folder}/x.npy"),
    "`export` to Parquet": lambda store, folder: store.export(f"{folder}/all.parquet"),
    "DuckDB, a mean by label over the stream": lambda store, folder: duckdb.sql(
        "select y, avg(x[2]) from store group by y"
    ).fetchall(),
}


def write(folder, parts, rows):
    x, y = load("pooled")
    for part in range(parts):
        start, stop = part * rows, (part + 1) * rows
        columns = dict(zip("xy", tiled(x, y, start, stop), strict=True), id=np.arange(start, stop))
        fst.write(f"{folder}/{part}.zarr", columns)
    print(f"{parts:,} parts, {parts * rows * x[0].nbytes / MB:,.0f} MB raw\n")


def run(folder, name):
    store = fst.open(f"{folder}/*.zarr")
    with measure() as cost:
        JOBS[name](store, folder)
    return name, f"{cost.seconds:.1f}", f"{cost.added_mb:.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parts", type=int, default=1000)
    parser.add_argument("--rows", type=int, default=64, help="in each part")
    parser.add_argument("--keep", metavar="FOLDER", help="write the parts here, or use those here")
    args = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as temporary:
        folder = args.keep or temporary
        if not os.path.exists(f"{folder}/0.zarr"):
            write(folder, args.parts, args.rows)
        print_table(["Job", "Seconds", "MB"], (in_fresh_process(run, folder, job) for job in JOBS))


if __name__ == "__main__":
    main()
