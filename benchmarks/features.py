"""Real features for the benchmarks. Run this once; it needs torch, transformers and Fashion-MNIST.

wide    ResNet-50's last stage on Fashion-MNIST at 128 px: 32,768 values a row
pooled  the same, averaged over space: 2,048 values
dense   all-MiniLM-L6-v2 on sentences from Python's reference manual: 384 values

Benchmarks tile these rows to the size they need. Chunks are compressed one by one and are far
smaller than a tile, so tiling does not help compression.
"""

import re
import sys
from pathlib import Path

import numpy as np

DATA = Path(__file__).parent / "data"
IMAGES = 2048
SENTENCES = 2048


def load(kind):
    """Return the features of one kind, and a label for each row."""
    with np.load(DATA / f"{kind}.npz") as file:
        return file["x"], file["y"]


def tiled(x, y, start, stop):
    """Return rows `start` to `stop` of an endless tiling.

    The first value of each row becomes its number. That makes every row unique, which a
    dictionary encoding would otherwise exploit, and lets a benchmark check the rows it gets.
    """
    numbers = np.arange(start, stop)
    rows = x[numbers % len(x)]
    rows[:, 0] = numbers
    return rows, y[numbers % len(y)]


def image_features(folder):
    import torch
    from transformers import AutoModel

    from featurestore._demo import read_fashion_mnist

    images, labels = read_fashion_mnist(folder)
    images, labels = images[:IMAGES].reshape(-1, 1, 28, 28), labels[:IMAGES].astype(np.int64)
    model = AutoModel.from_pretrained("microsoft/resnet-50").eval()
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    maps = []
    with torch.inference_mode():
        for batch in torch.tensor(images).split(32):
            pixels = torch.nn.functional.interpolate(batch / 255, size=128, mode="bilinear")
            maps.append(model((pixels - mean) / std).last_hidden_state.contiguous().numpy())
    wide = np.concatenate(maps)
    np.savez_compressed(DATA / "wide.npz", x=wide.reshape(IMAGES, -1), y=labels)
    np.savez(DATA / "pooled.npz", x=wide.mean(axis=(2, 3)), y=labels)


def text_features():
    from pydoc_data.topics import topics

    import torch
    from transformers import AutoModel, AutoTokenizer

    # The label is the topic that a sentence comes from, folded into ten classes.
    found = {
        sentence: number % 10
        for number, text in enumerate(topics.values())
        for sentence in re.split(r"(?<=\.) ", " ".join(text.split()))
        if 20 < len(sentence) < 300
    }
    sentences, labels = list(found)[:SENTENCES], list(found.values())[:SENTENCES]
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).eval()
    rows = []
    with torch.inference_mode():
        for start in range(0, len(sentences), 32):
            batch = tokenizer(sentences[start : start + 32], padding=True, return_tensors="pt")
            total = (model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)
            rows.append(torch.nn.functional.normalize(total).numpy())
    np.savez(DATA / "dense.npz", x=np.concatenate(rows), y=np.array(labels))


if __name__ == "__main__":
    DATA.mkdir(exist_ok=True)
    image_features(Path(sys.argv[1] if len(sys.argv) > 1 else "/usr/share/datasets/fashion-mnist"))
    text_features()
