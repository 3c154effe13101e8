"""`fst.torch.extract` and the loader on a GPU, each against a bare loop.

Extracting. ResNet-50 runs on Fashion-MNIST's test images at 224 px, in batches of 256. The images
are enlarged on the GPU, so no loader holds either side back. The bare loop copies its features to
the CPU and stores nothing. The time of `extract` is that of the whole call.

Training. An MLP learns from the pooled features, repeated to 2 GB, for a shuffled epoch. The bare
loops index a tensor that is already on the GPU, or one in the CPU's memory.

Each figure is the better of two turns.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from harness import machine, print_table
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import featurestore as fst
from featurestore._cli.demo import read_fashion_mnist

BATCH_SIZE = 256


class Stages(nn.Module):
    def __init__(self, name, size, pooled):
        super().__init__()
        self.resnet = transformers.AutoModel.from_pretrained(name)
        self.size, self.pooled = size, pooled

    def forward(self, images):
        large = nn.functional.interpolate(images / 255, self.size, mode="bilinear")
        maps = self.resnet((large.expand(-1, 3, -1, -1) - 0.45) / 0.225).last_hidden_state
        return maps.mean((2, 3)) if self.pooled else maps


def best_seconds(work, device):
    times = []
    for _ in range(2):
        start = time.perf_counter()
        work()
        torch.ones(1, device=device).item()  # Waits for the GPU.
        times.append(time.perf_counter() - start)
    return min(times)


def extracting(model, dataset, path, device):
    loader = DataLoader(dataset, BATCH_SIZE)

    @torch.no_grad()
    def bare():
        for images, _ in loader:
            model(images.to(device)).cpu()

    def ours():
        fst.torch.extract(model, loader, path, device=device, mode="w", progress=False)

    times = [best_seconds(work, device) for work in (bare, ours)]
    return [*(f"{len(dataset) / each:,.0f}" for each in times), f"{times[0] / times[1]:.2f}"]


def training(store, size, device):
    model = nn.Sequential(nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 10)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())

    def rate(batches):
        def epoch():
            for x, y in batches():
                scores = model(x.to(device, non_blocking=True))
                nn.functional.cross_entropy(scores, y.to(device, non_blocking=True)).backward()
                optimizer.step()
                optimizer.zero_grad()

        return f"{len(store) / best_seconds(epoch, device):,.0f}"

    def indexing(place):
        x, y = (torch.from_numpy(store[name][:]).to(place) for name in "xy")
        return lambda: ((x[i], y[i]) for i in torch.randperm(len(x), device=place).split(size))

    rates = [rate(indexing(place)) for place in (device, "cpu")]
    for pin in (False, True):
        with fst.torch.loader(store, size, shuffle=True, pin_memory=pin) as loader:
            rates.append(rate(loader.__iter__))
    return [size, *rates]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="microsoft/resnet-50", help="a name or a folder")
    parser.add_argument("--images", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--quick", action="store_true", help="tiny and on the CPU, as a check")
    options = parser.parse_args()
    device, size, repeats = ("cpu", 32, 1) if options.quick else ("cuda", 224, 3)
    images, labels = read_fashion_mnist(options.images, "t10k")
    rows = np.arange(20 if options.quick else repeats * len(images)) % len(images)
    dataset = TensorDataset(
        torch.tensor(images[rows]).view(-1, 1, 28, 28), torch.tensor(labels[rows]).long()
    )
    print(f"{machine()}, {device if options.quick else torch.cuda.get_device_name()}\n")
    with tempfile.TemporaryDirectory() as folder:
        table = []
        for name, pooled in (("unpooled", False), ("pooled", True)):
            model = Stages(options.model, size, pooled).eval().to(device)
            table.append([name, *extracting(model, dataset, f"{folder}/{name}", device)])
        print_table(["Last stage", "Bare loop, images/s", "`extract`", "Ratio"], table)
        store = fst.write(
            f"{folder}/large", fst.concat([fst.open(f"{folder}/pooled")] * repeats**2)
        )
        header = ["Batch", "From the GPU, rows/s", "From RAM", "Loader", "Loader, pinned"]
        print_table(header, [training(store, size, device) for size in (256, 4096)])


if __name__ == "__main__":
    main()
