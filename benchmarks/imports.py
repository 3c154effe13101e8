"""Importing large `.pt` files, many small ones from a table, and files of awkward shapes.

    python benchmarks/imports.py [--quick] [JOB ...]

Large files: three zip-format files of 2 GB, of float32 rows like pooled activations (2,048 values,
half of them zero). The baseline writes the same three arrays from memory, with `fst.writer`, and so
needs 6 GB. The two take turns, each in a fresh process, and the best time of each counts. The files
were just written, so they are read from the page cache. Memory is the peak of resident memory above
the level after the imports, and the highest of the runs.

Small files: 50,000 files of one sample (512 values), named by a CSV file. The baseline is a loop of
`torch.load` over the same files, which stores nothing. The cold runs first ask the kernel to drop
the files from the page cache. Every store is compared with the arrays that were saved.

Awkward files, each imported with `memory="64MB"`: 100,000 entries of 16 values in each format that
has entries, but 50,000 in torch's legacy format; a CSV file of 200 rows with
30,000 columns of features; and a Parquet column of 30,000 strings of 10 KB in a dictionary, saved
without its Arrow schema.
"""

import argparse
import functools
import io
import os
import pickle
import shutil
import tempfile
from pathlib import Path

import numpy as np
from harness import MB, in_fresh_process, machine, measure, print_table

import featurestore as fst

WIDTH, SAMPLE_WIDTH, PARTS = 2048, 512, 3


def save_parts(folder, rows):
    import torch

    rng = np.random.default_rng(0)
    for part in range(PARTS):
        x = rng.standard_normal((rows, WIDTH), np.float32)
        torch.save(torch.from_numpy(np.maximum(x, 0, out=x)), folder / f"part_{part}.pt")
    os.sync()


def load_parts(folder, **options):
    import torch

    return [torch.load(folder / f"part_{part}.pt", **options).numpy() for part in range(PARTS)]


def write_from_memory(folder):
    parts = load_parts(folder)
    with measure() as result, fst.writer(folder / "store.zarr", progress=False) as writer:
        for part in parts:
            writer.append(x=part)
    return result


def import_parts(folder):
    with measure() as result:
        fst.write(folder / "store.zarr", {"x": folder / "part_*.pt"}, progress=False)
    return result


def check_parts(folder):
    column, done = fst.open(folder / "store.zarr")["x"], 0
    for part in load_parts(folder, mmap=True):
        for start in range(0, len(part), 8192):
            rows = part[start : start + 8192]
            assert np.array_equal(column[done : done + len(rows)], rows)
            done += len(rows)
    assert done == len(column)


def large_files(folder, file_bytes, repeats):
    in_fresh_process(save_parts, folder, file_bytes // (4 * WIDTH))
    runs = {write_from_memory: [], import_parts: []}
    for _ in range(repeats):
        for function, results in runs.items():
            shutil.rmtree(folder / "store.zarr", ignore_errors=True)
            results.append(in_fresh_process(function, folder))
    rerun = in_fresh_process(import_parts, folder)
    in_fresh_process(check_parts, folder)
    baseline, ours = (min(run.seconds for run in results) for results in runs.values())
    added, total = max(run.added_mb for run in runs[import_parts]), PARTS * file_bytes / MB
    print(f"Three zip-format .pt files of {file_bytes // MB:,} MB each\n")
    print_table(
        ["Measure", "Result", "Target"],
        [
            ["Writing the arrays from memory", f"{total / baseline:,.0f} MB/s", ""],
            ["Importing the files", f"{total / ours:,.0f} MB/s", ""],
            ["Ratio of speeds", f"{baseline / ours:.2f}", "at least 0.7"],
            ["Memory above the imports", f"{added:.0f} MB", "under 500 MB"],
            ["Running the finished import again", f"{rerun.seconds:.3f} s", "at once"],
        ],
    )


def samples(count):
    return np.random.default_rng(0).standard_normal((count, SAMPLE_WIDTH), np.float32)


def save_samples(folder, count):
    import torch

    for number, row in enumerate(samples(count)):
        torch.save(torch.tensor(row), buffer := io.BytesIO())
        (folder / f"{number}.pt").write_bytes(buffer.getvalue())
    lines = (f"{number}.pt,class_{number % 100}\n" for number in range(count))
    (folder / "labels.csv").write_text("path,label\n" + "".join(lines))
    os.sync()


def evict(folder):
    for file in folder.glob("*.pt"):
        with open(file, "rb") as handle:
            os.posix_fadvise(handle.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def load_samples(folder, count):
    import torch

    with measure() as result:
        for number in range(count):
            torch.load(folder / f"{number}.pt")
    return result


def import_samples(folder, count):
    source = fst.table(folder / "labels.csv", files={"x": "path"})
    with measure() as result:
        store = fst.write(folder / "store.zarr", source)
    assert np.array_equal(store["x"][:], samples(count))
    assert store["label"][:].tolist() == [f"class_{number % 100}" for number in range(count)]
    return result


def small_files(folder, count):
    in_fresh_process(save_samples, folder, count)
    rows = []
    for name, function, cold in (
        ("A loop of torch.load, cached", load_samples, False),
        ("fst.table, cached", import_samples, False),
        ("fst.table, cold", import_samples, True),
    ):
        shutil.rmtree(folder / "store.zarr", ignore_errors=True)
        if cold:
            evict(folder)
        rows.append((name, in_fresh_process(function, folder, count)))
    rows.append(("The finished import again", in_fresh_process(import_samples, folder, count)))
    print(f"{count:,} one-sample .pt files, named by a table\n")
    print_table(
        ["Run", "Time", "Files a second", "Memory above the imports"],
        [
            [name, f"{run.seconds:.1f} s", f"{count / run.seconds:,.0f}", f"{run.added_mb:.0f} MB"]
            for name, run in rows
        ],
    )
    ratio = rows[1][1].seconds / rows[0][1].seconds
    print(f"The cached import takes {ratio:.2f} times the loop; the target is at most 1.3.\n")


def entries(count):
    values = np.random.default_rng(0).standard_normal((count, 16), np.float32)
    return {f"P{number:07}": row for number, row in enumerate(values)}


def save_awkward(path, count):
    if path.suffix == ".h5":
        import h5py

        with h5py.File(path, "w") as file:
            file.update(entries(count))
    elif path.suffix == ".npz":
        np.savez(path, **entries(count))
    elif path.suffix == ".safetensors":
        import safetensors.numpy

        safetensors.numpy.save_file(entries(count), path)
    elif path.suffix in (".pt", ".legacy"):
        import torch

        tensors = {name: torch.tensor(row) for name, row in entries(count).items()}
        torch.save(tensors, path, _use_new_zipfile_serialization=path.suffix == ".pt")
    elif path.suffix == ".pkl":
        path.write_bytes(pickle.dumps(entries(count)))
    elif path.suffix == ".csv":
        header = ",".join(f"f{number}" for number in range(count))
        np.savetxt(path, wide(count), "%.3f", ",", header=header, comments="")
    else:
        import pyarrow.parquet

        texts = pyarrow.DictionaryArray.from_arrays(
            np.arange(count) % 2, ["a" * 10_000, "b" * 10_000]
        )
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), path, store_schema=False)


def wide(count):
    return np.random.default_rng(0).standard_normal((200, count)).round(3)


def import_awkward(path, count):
    import h5py  # noqa: F401
    import pandas  # noqa: F401
    import pyarrow.parquet  # noqa: F401

    source = {".csv": fst.table(path, gather={"x": "f*"}), ".parquet": path}.get(path.suffix)
    source = source or fst.files(path, entries="rows")
    with measure() as result:
        store = fst.write(path.with_suffix(".zarr"), source, memory="64MB", progress=False)
    if path.suffix == ".csv":
        assert np.array_equal(store["x"][:], wide(count))
    elif path.suffix == ".parquet":
        assert (len(store), store["text"][count - 1]) == (count, "b" * 10_000)
    else:
        expected = entries(count)
        assert store["id"][:].tolist() == list(expected)
        assert np.array_equal(store["x"][:], list(expected.values()))
    return result


def awkward_file(suffix, folder, count):
    path = folder / f"awkward.{suffix}"
    in_fresh_process(save_awkward, path, count)
    run = in_fresh_process(import_awkward, path, count)
    print(f"{suffix}, {count:,}: {run.seconds:.1f} s, {run.added_mb:.0f} MB above the imports\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="use tiny sizes")
    parser.add_argument("jobs", nargs="*", help="large, small, or the suffix of an awkward file")
    given = parser.parse_args()
    quick = given.quick
    counts = dict.fromkeys(("h5", "npz", "safetensors", "pt", "pkl"), 100_000)
    counts |= {"legacy": 50_000, "csv": 30_000, "parquet": 30_000}
    jobs = {
        "large": lambda folder: large_files(
            folder, (16 if quick else 2048) * MB, 1 if quick else 2
        ),
        "small": lambda folder: small_files(folder, 500 if quick else 50_000),
    }
    for suffix, count in counts.items():
        jobs[suffix] = functools.partial(awkward_file, suffix, count=count // (100 if quick else 1))
    print(f"{machine()}\n")
    for name in given.jobs or jobs:
        with tempfile.TemporaryDirectory() as folder:
            jobs[name](Path(folder))


if __name__ == "__main__":
    main()
