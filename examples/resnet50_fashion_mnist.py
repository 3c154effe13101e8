"""Store ResNet-50's features for Fashion-MNIST, and check them against a direct forward pass.

    python examples/resnet50_fashion_mnist.py resnet.zarr --rows 2000

It needs transformers, which downloads `microsoft/resnet-50`, and the Fashion-MNIST files (Zalando
Research; on Debian, the package dataset-fashion-mnist). Stop it and run it again, and it resumes.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel

import featurestore as fst

# ImageNet's statistics, which the model was trained with.
MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


class FashionMNIST(torch.utils.data.Dataset):
    def __init__(self, folder, rows, size):
        def load(name, header):
            data = gzip.decompress((folder / f"train-{name}-ubyte.gz").read_bytes())
            return np.frombuffer(data, np.uint8, offset=header)

        self.images = load("images-idx3", 16).reshape(-1, 1, 1, 28, 28)[:rows]
        self.targets = load("labels-idx1", 8)[:rows]
        self.size = size

    def __len__(self):
        return len(self.images)

    def __getitem__(self, row):
        image = torch.tensor(self.images[row]) / 255
        image = torch.nn.functional.interpolate(image, self.size, mode="bilinear")[0]
        return (image - MEAN) / STD, self.targets[row]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", help="where to write the store")
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--rows", type=int, default=60_000)
    parser.add_argument("--size", type=int, default=128, help="the side of an image, in pixels")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    model = AutoModel.from_pretrained("microsoft/resnet-50")
    dataset = FashionMNIST(args.data, args.rows, args.size)
    store = fst.torch.extract(
        model,
        dataset,
        args.path,
        layers={"x": "encoder.stages.3", "pooled": "pooler"},
        pool={"pooled": "flatten"},
        device=args.device,
        batch_size=32,
    )
    print(store, store["x"], store["pooled"], sep="\n")

    rows = np.unique(np.linspace(0, len(store) - 1, 8).astype(int))
    with torch.no_grad():
        direct = model.eval()(torch.stack([dataset[row][0] for row in rows]))
    # Kernels round differently from one batch size to another, and more so on a GPU.
    tolerance = 1e-3 if args.device == "cpu" else 0.1
    for name, values in ("x", direct.last_hidden_state), ("pooled", direct.pooler_output):
        stored = store[name][rows]
        error = np.abs(stored - values.numpy().reshape(stored.shape)).max()
        print(f"{name}: {len(rows)} rows differ from a direct pass by at most {error:.1e}")
        assert error < tolerance
    assert (store["y"][:] == dataset.targets).all()


if __name__ == "__main__":
    main()
