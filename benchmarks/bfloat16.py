"""bfloat16 batches from the torch loader, against a memmap of them in the page cache.

Dense features (see `features.py`) are tiled to 512 MB of bfloat16, and stored with that precision:
with the default codec, and packed. The loader has the default options and is asked for bfloat16.
The memmap, on one thread, gathers the rows of a full shuffle and makes tensors of them. Both give
256-row batches with labels. They take turns at an epoch, and a figure is the median of the ratios
within a turn. The aims are 0.6 with the default codec, and 0.9 packed.

Each epoch has a loader of its own, since one that is kept reads ahead during the memmap's turn.
"""

import argparse
import statistics
import tempfile
import time

import features
import numpy as np
import peers
import torch
from harness import MB, machine, print_table

import featurestore as fst


def timed(batches, rows):
    start = time.perf_counter()
    count = sum(len(y) for x, y in batches if x.dtype == torch.bfloat16)
    assert count == rows
    return time.perf_counter() - start


def from_memmap(memmap, seed):
    for x, y in memmap.epoch(seed):
        yield torch.from_numpy(x).view(torch.bfloat16), torch.from_numpy(y)


def from_store(store, seed, workers):
    options = {"dtypes": {"x": torch.bfloat16}, "num_workers": workers}
    with fst.torch.loader(store, peers.BATCH, shuffle=True, seed=seed, **options) as loader:
        yield from loader


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=512)
    parser.add_argument("--repeats", type=int, default=5)
    options, table = parser.parse_args(), []
    base, labels = features.load("dense")
    copies = options.megabytes * MB // (2 * base.size)
    x, y = torch.from_numpy(base).to(torch.bfloat16).repeat(copies, 1), np.tile(labels, copies)
    with tempfile.TemporaryDirectory() as folder:
        memmap = peers.Memmap(folder, x.view(torch.int16).numpy(), y, None, 1)
        for compression in ("auto", "packed"):
            how = {"precision": {"x": "bfloat16"}, "compression": {"x": compression}}
            store = fst.write(f"{folder}/{compression}", {"x": x, "y": y}, progress=False, **how)
            first = next(iter(fst.torch.loader(store, 9, dtypes={"x": torch.bfloat16})))[0]
            assert torch.equal(first, x[:9])
            for workers in (0, 2):
                turns = [
                    [
                        timed(batches, len(y))
                        for batches in (from_memmap(memmap, seed), from_store(store, seed, workers))
                    ]
                    for seed in range(options.repeats)
                ]
                ratio = statistics.median(theirs / ours for theirs, ours in turns)
                speeds = (
                    f"{x.nbytes / MB / 1024 / seconds:.2f}" for seconds in np.median(turns, 0)
                )
                table.append([store._view.spec("x").values.codec, workers, *speeds, f"{ratio:.2f}"])
    print_table(["Codec", "Workers", "The memmap, GB/s", "The loader, GB/s", "Ratio"], table)
    print(f"Measured on {machine()}.")


if __name__ == "__main__":
    main()
