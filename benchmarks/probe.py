"""Which of ResNet-50's stages suits Fashion-MNIST best, by `fst.sklearn.probe`.

The features are `layers` from features.py: each stage at 64 px, averaged over space. The 60,000
training rows are written class by class, with the default options. Each model probes each stage in
a fresh process, and is scored on the 10,000 test rows.

A pass is as many rows read from the training column as it has. Memory is the rise of the process's
peak. Name models on the command line to run only those.
"""

import argparse
import tempfile
from unittest import mock

import numpy as np
from features import DATA
from harness import in_fresh_process, machine, measure, print_table

import featurestore as fst
from featurestore._compute.data import ColumnData

LAYERS = ["layer1", "layer2", "layer3", "layer4"]
SETTINGS = {"logistic": "C", "ridge": "alpha", "knn": "k"}


def write(folder, part):
    with np.load(DATA / f"layers-{part}.npz") as file:
        order = np.argsort(file["y"], kind="stable")
        fst.write(f"{folder}/{part}.zarr", {name: file[name][order] for name in file})


def run(folder, model, layer, memory):
    train, test = (fst.open(f"{folder}/{part}.zarr") for part in ("train", "test"))
    probe, blocks, rows = fst.sklearn.probe, ColumnData.blocks, []

    def counted(data, order, epochs=1, **options):
        rows.append(epochs * len(data) * ("x" in data and data.where.endswith("train.zarr")))
        return blocks(data, order, epochs, **options)

    with mock.patch.object(ColumnData, "blocks", counted), measure() as cost:
        found = probe(train, test, x=layer, model=model, memory=memory, progress=False).loc[layer]
    return [
        model,
        f"{layer} ({train[layer].shape[1]:,})",
        f"{found.score:.4f}",
        f"{SETTINGS[model]}={found.setting:.3g}",
        f"{sum(rows) / len(train):.1f}",
        f"{cost.added_mb:.0f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=list(SETTINGS))
    parser.add_argument("--layers", nargs="+", default=LAYERS)
    parser.add_argument("--memory", default="256MB")
    args = parser.parse_args()
    print(machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as folder:
        for part in ("train", "test"):
            in_fresh_process(write, folder, part)
        rows = (
            in_fresh_process(run, folder, model, layer, args.memory)
            for model in args.models
            for layer in args.layers
        )
        print_table(["Model", "Stage (features)", "Accuracy", "Setting", "Passes", "MB"], rows)


if __name__ == "__main__":
    main()
