"""Files that are read where they lie: a shuffled epoch over eleven `.pt` files, and opening many.

    python benchmarks/in_place.py [--gb SIZE] [--folder DIR] [--quick] [epoch] [opening]

Epoch: eleven pairs of `.pt` files, with `--gb` of float32 rows of 2,048 values in all, and their
labels. The job is the training part of an 80/10/10 split, shuffled, in batches of 256 from a torch
loader. The baseline is `torch.load(mmap=True)`, `ConcatDataset`, `random_split` and a `DataLoader`,
with no workers and with one for each core. The other is our own store with `compression="none"`.
Each runs in a fresh process, and the best of three epochs counts, after one that warms the cache.

If the files are larger than memory, each run starts with them out of the page cache, and stops
after 30 seconds. The store is then written only if the disk has room for it.

Opening: 1,000 files of batches, and 50,000 files of one row that a CSV file names, with their
headers in the page cache. Each is the best of three fresh processes.
"""

import argparse
import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import evict, in_fresh_process, machine, print_table

import featurestore as fst
from featurestore._base.memory import machine_memory

FILES, WIDTH, BATCH, COLD_SECONDS = 11, 2048, 256, 30
DATA = {"x": "tensor_*.pt", "y": "target_*.pt"}


def save_files(folder, rows):
    """Each row starts with its own number, which is also its label."""
    import torch

    x = torch.rand(rows, WIDTH)
    for number in range(FILES):
        x[:, 0] = y = torch.arange(number * rows, (number + 1) * rows)
        torch.save(x, folder / f"tensor_{number}.pt")
        torch.save(y, folder / f"target_{number}.pt")


def in_place():
    return fst.torch.loader(fst.open(DATA).split([0.8, 0.1, 0.1])[0], BATCH, shuffle=True)


def own_store():
    return fst.torch.loader(fst.open("raw.zarr").split([0.8, 0.1, 0.1])[0], BATCH, shuffle=True)


def mapped(workers):
    import torch
    from torch.utils import data

    def load(name, number):
        return torch.load(f"{name}_{number}.pt", mmap=True, weights_only=True)

    pairs = [data.TensorDataset(load("tensor", n), load("target", n)) for n in range(FILES)]
    train = data.random_split(data.ConcatDataset(pairs), [0.8, 0.1, 0.1])[0]
    options = {"persistent_workers": True, "multiprocessing_context": "fork"} if workers else {}
    return data.DataLoader(train, BATCH, shuffle=True, num_workers=workers, **options)


def epoch_speed(folder, is_cold, make_loader, *arguments):
    """Return the GB of features a second."""
    os.chdir(folder)
    if is_cold:
        evict(folder)
    loader, speeds = make_loader(*arguments), []
    for _ in range(1 if is_cold else 4):
        size, start = 0, time.perf_counter()
        for x, y in loader:
            assert x[0, 0] == y[0].float()
            size += x.nbytes
            if is_cold and time.perf_counter() - start > COLD_SECONDS:
                break
        speeds.append(size / (time.perf_counter() - start) / 2**30)
    return max(speeds[-3:])


def epoch(folder, gb):
    rows = int(gb * 2**30) // (4 * WIDTH * FILES)
    in_fresh_process(save_files, folder, rows)
    is_cold, cores = gb * 2**30 > machine_memory(), len(os.sched_getaffinity(0))
    readers = {
        "In place": (in_place,),
        "`torch.load(mmap=True)`": (mapped, 0),
        f"The same with {cores} workers": (mapped, cores),
    }
    if shutil.disk_usage(folder).free > 1.1 * gb * 2**30:
        data = {name: folder / pattern for name, pattern in DATA.items()}
        fst.write(folder / "raw.zarr", data, compression="none", progress=False)
        readers["Our uncompressed store"] = (own_store,)
    os.sync()
    speeds = {n: in_fresh_process(epoch_speed, folder, is_cold, *r) for n, r in readers.items()}
    ours = speeds["In place"]
    print_table(
        [f"{gb:g} GB, {'beyond memory' if is_cold else 'warm'}", "GB/s", "In place, as a multiple"],
        [(name, f"{speed:.3f}", f"{ours / speed:.2f}") for name, speed in speeds.items()],
    )


def save_many(folder, suffix, count, shapes):
    import torch

    for number in range(count):
        x, path = torch.full(shapes(number), float(number)), folder / f"{number}.{suffix}"
        torch.save(x, path) if suffix == "pt" else np.save(path, x.numpy())
    lines = (f"{number}.{suffix},{number % 10}\n" for number in range(count))
    (folder / "labels.csv").write_text("path,y\n" + "".join(lines))


def opening_seconds(folder, suffix, count, by_table):
    table = fst.table(folder / "labels.csv", files={"x": "path"})
    start, cpu = time.perf_counter(), time.process_time()
    store = fst.open(table if by_table else folder / f"*.{suffix}")
    seconds = time.perf_counter() - start, time.process_time() - cpu
    assert store["x"][-1][0] == count - 1
    return seconds


def opening(folder, scale):
    rows = []
    for suffix in ("npy", "pt"):
        for count, by_table in ((1000 // scale, False), (50_000 // scale, True)):
            (inner := folder / f"{suffix}_{count}").mkdir()
            # No two batches are equally long, so every header has to be parsed.
            save_many(inner, suffix, count, lambda n, one=by_table: (512,) if one else (n + 1, 64))
            runs = [
                in_fresh_process(opening_seconds, inner, suffix, count, by_table) for _ in "123"
            ]
            kind = "of one row, from a table" if by_table else "of batches"
            rows.append((f"{count:,} `.{suffix}` files {kind}", *(f"{s:.2f}" for s in min(runs))))
            shutil.rmtree(inner)
    print_table(["Opening", "Seconds", "CPU seconds"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", default=["epoch", "opening"])
    parser.add_argument("--gb", type=float, default=2, help="the size of the eleven files")
    parser.add_argument("--folder", help="where to put the files")
    parser.add_argument("--quick", action="store_true", help="a tenth of each size")
    arguments = parser.parse_args()
    scale = 10 if arguments.quick else 1
    print(machine(), end="\n\n")
    for job, size in ((epoch, arguments.gb / scale), (opening, scale)):
        if job.__name__ in arguments.jobs:
            with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
                job(Path(folder).resolve(), size)


if __name__ == "__main__":
    main()
