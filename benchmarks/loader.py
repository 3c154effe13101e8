"""The torch loader: time spent waiting for data, rows a second, memory, and one-row reads.

    python benchmarks/loader.py [--quick] [--only {time,memory}]

The data is made up: float32 rows of which 60% are zeros, like a network's pooled activations, and
a label. Every epoch is shuffled, the page cache is warm, and each figure comes from a new process.
All workers, a stock DataLoader's too, are forked and persistent.

Waiting. The training step is a sleep of 1.5 times the time that the loader takes to read a batch
with that number of workers, as found under Speed. The wait is the time inside `iter` and `next`
after the run's first batch, epoch boundaries included, as a share of the run from that batch on.
Beside the loader are stock DataLoaders over a `TensorDataset` in memory and over one `.pt` file a
sample, with the same steps. The files hold only the first rows, as they are slow to write. A single
stall decides the loader's figure, so it is the median of five runs, and the range is given too.

Speed. Whole epochs with no step, from making the loader to its last batch. The loader and `batches`
take turns, and the best of three runs counts. So do two of DataLoader's workers that read just as
the loader's do, and send either NumPy arrays through their queue or tensors through /dev/shm.

Memory. The proportional set size of the process and its workers after each epoch, less that before
the first. Growth compares the highest of the last five epochs with the highest of epochs 2 to 6.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from harness import MB, in_fresh_process, machine, print_table
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, get_worker_info

import featurestore as fst
from featurestore._base.threads import limit_threads, thread_count

STEP_FACTOR = 1.5


def write(path, rows, width):
    def blocks():
        generator, step = np.random.default_rng(0), (4 << 20) // width
        for start in range(0, rows, step):
            count = min(step, rows - start)
            x = np.maximum(generator.standard_normal((count, width), np.float32) - 0.25, 0)
            yield {"x": x, "y": generator.integers(10, size=count)}

    return fst.write(path, blocks(), progress=False)


class Files(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.paths = sorted(folder.iterdir())

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, row):
        return torch.load(self.paths[row], weights_only=True)


class Shares(IterableDataset):
    """What the loader's workers read, for DataLoader's workers to read instead."""

    def __init__(self, loader, *, tensors):
        self.reader, self.start, self.tensors = loader._reader, loader._progress.cursor, tensors

    def __iter__(self):
        worker = get_worker_info()
        with limit_threads(max(thread_count() // worker.num_workers, 1)):
            for raw in self.reader.read(self.start, 0, worker.id):
                yield self.reader.convert(raw) if self.tensors else raw


def through_torchs_workers(loader, rows, *, tensors):
    shares = Shares(loader, tensors=tensors)
    options = {"num_workers": 2, "multiprocessing_context": "fork", "prefetch_factor": 4}
    for message in DataLoader(shares, None, collate_fn=lambda message: message, **options):
        rows -= sum(len(y) for _, y in (message if tensors else shares.reader.convert(message)))
        if rows <= 0:
            return time.perf_counter()
    raise AssertionError("The workers ended early.")


def ours(path, size, workers):
    options = {"shuffle": True, "seed": 0, "num_workers": workers}
    return fst.torch.loader(fst.open(path), size, multiprocessing_context="fork", **options)


def stock(kind, path, size, workers):
    if kind == "files":
        dataset = Files(path)
    elif kind == "tensors":
        dataset = TensorDataset(*fst.torch.Dataset(fst.open(path))[:])
    else:
        dataset = fst.torch.Dataset(fst.open(path))
    options = {"multiprocessing_context": "fork", "persistent_workers": True} if workers else {}
    return DataLoader(dataset, size, shuffle=True, num_workers=workers, **options)


def wait_share(kind, path, size, workers, step, epochs):
    batches = ours(path, size, workers) if kind == "loader" else stock(kind, path, size, workers)
    start, waited, longest = None, 0.0, 0.0
    marks = []
    for _ in range(epochs):
        asked = time.perf_counter()
        for _ in batches:
            now = time.perf_counter()
            if start is None:
                start = now
            else:
                waited, longest = waited + now - asked, max(longest, now - asked)
            time.sleep(step)
            asked = time.perf_counter()
        waited += time.perf_counter() - asked
        marks.append((waited, time.perf_counter() - start))
    (first_wait, first_time), (_, total) = marks[0], marks[-1]
    return waited / total, (waited - first_wait) / (total - first_time), longest


def rows_a_second(path, size, epochs):
    """Return the rates of `batches`, the loader with 0 and 2 workers, and DataLoader's workers."""
    store = fst.open(path)

    def run(workers):
        start = time.perf_counter()
        with ours(path, size, workers or 0) as loader:
            for epoch in range(epochs):
                plain = store.batches(size, shuffle=True, seed=0, epoch=epoch)
                for _ in plain if workers is None else loader:
                    pass
            return epochs * len(store) / (time.perf_counter() - start)

    def run_torchs(tensors):
        start, rows = time.perf_counter(), epochs * len(store)
        return rows / (through_torchs_workers(ours(path, size, 2), rows, tensors=tensors) - start)

    runs = [[*map(run, (None, 0, 2)), *map(run_torchs, (False, True))] for _ in range(3)]
    return np.max(runs, axis=0)


def memory_by_epoch(path, size, workers):
    def used():
        own = psutil.Process()
        return sum(process.memory_full_info().pss for process in [own, *own.children()]) / MB

    loader, found = ours(path, size, workers), []
    before = used()
    for _ in range(20):
        for _ in loader:
            pass
        time.sleep(0.4)  # Until the read-ahead is full, so that each epoch is measured alike.
        found.append(used() - before)
    return found


def microseconds_a_row(kind, path, count):
    dataset = stock(kind, path, 1, 0).dataset
    rows = np.random.default_rng(0).integers(len(dataset), size=count).tolist()
    start = time.perf_counter()
    for row in rows:
        dataset[row]
    return (time.perf_counter() - start) / count * 1e6


def report_speed(stores, epochs):
    """Print the speeds, and return the loader's seconds for a batch, by store and workers."""
    table, seconds = [], {}
    for path, (width, size) in stores.items():
        plain, threads, workers, *torchs = in_fresh_process(rows_a_second, path, size, epochs)
        seconds[path] = {0: size / threads, 2: size / workers}
        rates = [f"{rate:,.0f} ({rate / plain:.2f}x)" for rate in (threads, workers, *torchs)]
        table.append([f"{width:,}", size, f"{plain:,.0f}", *rates, "0.9x on threads"])
    header = ["Values a row", "Batch", "`batches`, rows/s", "Loader", "Loader, 2 workers"]
    print_table([*header, "torch's workers, arrays", "torch's workers, tensors", "Target"], table)
    return seconds


def report_waits(path, files, size, seconds, epochs, repeats):
    table = []
    for name, kind, workers in (
        ("`fst.torch.loader`", "loader", 0),
        ("`fst.torch.loader`", "loader", 2),
        ("DataLoader over `TensorDataset`", "tensors", 0),
        ("DataLoader over `TensorDataset`", "tensors", 2),
        ("DataLoader over `.pt` files", "files", 0),
        ("DataLoader over `.pt` files", "files", 2),
    ):
        source, step = files if kind == "files" else path, STEP_FACTOR * seconds[workers]
        runs = np.array(
            [
                in_fresh_process(wait_share, kind, source, size, workers, step, epochs)
                for _ in range(repeats if kind == "loader" else 1)
            ]
        )
        share, later, longest = np.median(runs, axis=0)
        spread = f" ({runs[:, 0].min():.1%} to {runs[:, 0].max():.1%})" if len(runs) > 1 else ""
        target = "under 2%" if kind == "loader" else ""
        table.append(
            [
                name,
                workers,
                f"{step * 1e3:.1f} ms",
                f"{share:.1%}{spread}",
                f"{later:.1%}",
                f"{longest * 1e3:.1f} ms",
                target,
            ]
        )
    print(f"{epochs} epochs in batches of {size}:\n")
    print_table(
        ["Source", "Workers", "Step", "Waiting", "After the first epoch", "Longest wait", "Target"],
        table,
    )


def report_memory(path, size):
    table = []
    for workers in (0, 2):
        used = in_fresh_process(memory_by_epoch, path, size, workers)
        early, late = max(used[1:6]), max(used[-5:])
        table.append(
            [workers, f"{early:.0f} MB", f"{late:.0f} MB", f"{late - early:+.0f} MB", "flat"]
        )
    print_table(["Workers", "Epochs 2 to 6", "Epochs 16 to 20", "Growth", "Target"], table)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check the script")
    parser.add_argument("--only", choices=["time", "memory"], help="leave out the other tables")
    arguments = parser.parse_args()
    quick = arguments.quick
    values, file_count, epochs = (4 << 20, 300, 2) if quick else (128 << 20, 5000, 5)
    print(f"{machine()}. Each store holds {4 * values // MB} MB raw.\n")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        shapes = ((128, 256), (2048, 256), (32768, 64))
        stores = {folder / f"{width}.zarr": (width, size) for width, size in shapes}
        for path, (width, _) in stores.items():
            write(path, values // width, width)
        pooled, files = folder / "2048.zarr", folder / "files"
        files.mkdir()
        for row, sample in enumerate(fst.torch.Dataset(fst.open(pooled).take(slice(file_count)))):
            torch.save(sample, files / f"{row}.pt")

        if arguments.only != "time":
            report_memory(pooled, 256)
        if arguments.only == "memory":
            return
        seconds = report_speed(stores, 2)
        report_waits(pooled, files, 256, seconds[pooled], epochs, repeats=1 if quick else 5)
        reads = [
            [name, f"{in_fresh_process(microseconds_a_row, kind, path, file_count):.0f} µs"]
            for name, kind, path in (
                ("`fst.torch.Dataset`", "store", pooled),
                ("One `.pt` file a sample", "files", files),
            )
        ]
        print_table(["Source", "One random row of 2,048 values"], reads)


if __name__ == "__main__":
    main()
