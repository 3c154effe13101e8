"""Bags of 512 patches from 24 slides of 16,384 x 1,024 float32, in shuffled batches of 8.

    python benchmarks/bags.py [--quick] [--chunk-size 64KB]

The values are normal ones, which are stored raw, or ResNet-50's third stage from features.py,
tiled, which is compressed. h5py has an uncompressed, contiguous file for each slide, and the better
of 0 and 2 DataLoader workers counts. Each way runs in a fresh process, from a warm page cache.
Times are the mean of its epochs, with the making of the loader; memory is what that adds at its
peak, without the workers'.
"""

import argparse
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import torch
from features import DATA
from harness import MB, in_fresh_process, machine, measure, print_table

import featurestore as fst

BAG, BATCH, WIDTH = 512, 8, 1024
OPTIONS = {"shuffle": True, "seed": 0}


def slides(folder, count, length, real):
    """Yield each slide as a batch of one row, and save it for h5py."""
    x = np.random.default_rng(0).standard_normal((length, WIDTH), "f4")
    if real:
        with np.load(DATA / "layers-test.npz") as file:
            x = np.resize(file["layer3"], x.shape)
    for number in range(count):
        slide = np.roll(x, number, axis=0)
        with h5py.File(folder / f"{number}.h5", "w") as file:
            file["x"] = slide
        yield {"x": [slide], "y": [number]}


def places(length):
    generator = np.random.default_rng(int(torch.randint(1 << 62, ())))
    return np.sort(generator.choice(length, BAG, replace=False))


class Files(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.paths = sorted(folder.glob("*.h5"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, number):
        with h5py.File(self.paths[number]) as file:
            x = file["x"]
            return torch.from_numpy(x[places(len(x))]), number


def drawn(folder):
    return fst.torch.loader(fst.open(folder / "s.zarr"), BATCH, draw={"x": BAG}, pad=0, **OPTIONS)


def whole(folder):
    def bag(sample):
        return sample[0][places(len(sample[0]))], sample[1]

    return fst.torch.loader(fst.open(folder / "s.zarr"), BATCH, transform=bag, pad=0, **OPTIONS)


def from_h5py(folder, workers):
    options = {"multiprocessing_context": "fork", "persistent_workers": True} if workers else {}
    return torch.utils.data.DataLoader(Files(folder), BATCH, True, num_workers=workers, **options)


def run(epochs, make_loader, *arguments):
    """Return the seconds and this process's CPU seconds of an epoch, and the added memory."""
    fst.torch.loader  # noqa: B018  Its import is not measured.
    start = time.process_time()
    with measure() as measured:
        loader = make_loader(*arguments)
        for _ in range(epochs):
            for x, *_ in loader:
                assert x.shape == (BATCH, BAG, WIDTH)
    return measured.seconds / epochs, (time.process_time() - start) / epochs, measured.added_mb


def compare(folder, count, length, real, options):
    data = slides(folder, count, length, real)
    fst.write(folder / "s.zarr", data, ragged="x", progress=False, **options)
    ours, read_whole = (
        in_fresh_process(run, 20, drawn, folder),
        in_fresh_process(run, 3, whole, folder),
    )
    theirs = min(in_fresh_process(run, 20, from_h5py, folder, workers) for workers in (0, 2))
    rule = 256 + BATCH * length * WIDTH * 4 // MB
    for way, (seconds, cpu, added), target in (
        ("`draw`", ours, "under 150 MB"),
        ("Whole slides and a transform", read_whole, f"10x; under {rule} MB"),
        ("h5py", theirs, "1.5x"),
    ):
        times = f"{seconds:.3f}", f"{cpu:.3f}", f"{seconds / ours[0]:.1f}x"
        yield ["ResNet-50" if real else "Normal", way, *times, f"{added:.0f}", target]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check the script")
    parser.add_argument("--chunk-size", help="in place of the default")
    arguments = parser.parse_args()
    count, length = (8, 4096) if arguments.quick else (24, 16_384)
    options = {"chunk_size": arguments.chunk_size} if arguments.chunk_size else {}
    print(f"{machine()}. {count} slides of {length:,} patches.\n")
    table = []
    for real in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            table += compare(Path(folder), count, length, real, options)
    header = ["Values", "Way", "Seconds an epoch", "CPU", "Against `draw`", "Added MB", "Target"]
    print_table(header, table)


if __name__ == "__main__":
    main()
