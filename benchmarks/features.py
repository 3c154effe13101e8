"""Real features for the benchmarks. Run this once; it needs torch, transformers and Fashion-MNIST.

wide    ResNet-50's last stage on Fashion-MNIST at 128 px: 32,768 values a row
pooled  the same, averaged over space: 2,048 values
dense   all-MiniLM-L6-v2 on sentences from Python's reference manual: 384 values
layers  every stage of ResNet-50 on all of Fashion-MNIST at 64 px, averaged over space; and
        30,000 values of the second stage, as they are, for 20,000 training and 2,000 test images
tokens  all-MiniLM-L6-v2 on each of a million tokens, in distinct paragraphs from the docstrings of
        Python, NumPy, SciPy, pandas, scikit-learn and torch: 384 values; and 1,000 more as queries

Benchmarks of speed tile the first three to the size they need. Chunks are compressed one by one
and are far smaller than a tile, so tiling does not help compression.
"""

import ast
import random
import re
import sys
import sysconfig
from pathlib import Path

import numpy as np

from featurestore._cli.demo import read_fashion_mnist

DATA = Path(__file__).parent / "data"
IMAGES = 2048
SENTENCES = 2048
UNPOOLED_VALUES = 30_000
TOKENS = 1_000_000
QUERIES = 1_000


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


def resnet_stages(images, size):
    """Yield the feature maps of ResNet-50's four stages, a batch of images at a time."""
    import torch
    from transformers import AutoModel

    model = AutoModel.from_pretrained("microsoft/resnet-50").eval()
    model.to(memory_format=torch.channels_last)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    with torch.inference_mode():
        for batch in torch.tensor(images.reshape(-1, 1, 28, 28)).split(32):
            pixels = torch.nn.functional.interpolate(batch / 255, size=size, mode="bilinear")
            stages = model((pixels - mean) / std, output_hidden_states=True).hidden_states[1:]
            yield [stage.numpy() for stage in stages]


def image_features(folder):
    images, labels = read_fashion_mnist(folder)
    labels = labels[:IMAGES].astype(np.int64)
    wide = np.concatenate([stages[-1] for stages in resnet_stages(images[:IMAGES], 128)])
    np.savez_compressed(DATA / "wide.npz", x=wide.reshape(IMAGES, -1), y=labels)
    np.savez(DATA / "pooled.npz", x=wide.mean(axis=(2, 3)), y=labels)


def layer_features(folder, part, name, unpooled_rows):
    images, labels = read_fashion_mnist(folder, part)
    shape = (unpooled_rows, UNPOOLED_VALUES)
    unpooled = np.lib.format.open_memmap(DATA / f"unpooled-{name}.npy", "w+", np.float32, shape)
    pooled, done = [], 0
    for stages in resnet_stages(images, 64):
        pooled.append([stage.mean(axis=(2, 3)) for stage in stages])
        rows = unpooled[done : done + len(stages[1])]
        if len(rows):
            rows[:] = stages[1].reshape(len(stages[1]), -1)[: len(rows), :UNPOOLED_VALUES]
        done += len(stages[1])
    layers = {f"layer{n}": np.concatenate(s) for n, s in enumerate(zip(*pooled, strict=True), 1)}
    np.savez(DATA / f"layers-{name}.npz", y=labels.astype(np.int64), **layers)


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


def paragraphs():
    """Return the distinct paragraphs of prose in some libraries' docstrings, shuffled."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    for package in ("numpy", "scipy", "pandas", "sklearn", "torch"):
        files += sorted(Path(sysconfig.get_path("purelib"), package).rglob("*.py"))
    found = set()
    for file in files:
        if "tests" in file.parts or "testing" in file.parts:
            continue
        try:
            nodes = ast.walk(ast.parse(file.read_bytes()))
        except SyntaxError:  # Written for a newer Python.
            continue
        for node in nodes:
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                texts = (ast.get_docstring(node) or "").split("\n\n")
                found.update(" ".join(t.split()) for t in texts if not re.search(">>>|---", t))
    texts = sorted(text for text in found if 60 < len(text) < 500)
    random.Random(0).shuffle(texts)
    return texts


def token_features():
    import torch
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).eval()
    texts, wanted = paragraphs(), TOKENS + 100 * QUERIES
    x, ids, done = np.empty((wanted, 384), np.float32), np.empty(wanted, np.int32), 0
    with torch.inference_mode():
        for start in range(0, len(texts), 1024):
            # Texts of like length share a batch, so that little is padding.
            some = sorted(texts[start : start + 1024], key=lambda t: len(tokenizer.tokenize(t)))
            for at in range(0, len(some), 32):
                batch = tokenizer(some[at : at + 32], padding=True, return_tensors="pt")
                real = batch["attention_mask"].bool()
                states = model(**batch).last_hidden_state[real][: wanted - done]
                x[done : done + len(states)] = states
                ids[done : done + len(states)] = batch["input_ids"][real][: len(states)]
                done += len(states)
            if done >= TOKENS + 20 * QUERIES:
                break
    assert done >= TOKENS + 10 * QUERIES, f"The docstrings have only {done} tokens."
    np.save(DATA / "tokens.npy", x[:TOKENS])
    np.save(DATA / "token-words.npy", tokenizer.convert_ids_to_tokens(ids[:TOKENS].tolist()))
    # The queries are from other paragraphs than the rows.
    chosen = np.random.default_rng(0).choice(np.arange(TOKENS + 512, done), QUERIES, replace=False)
    np.save(DATA / "token-queries.npy", x[chosen])


if __name__ == "__main__":
    DATA.mkdir(exist_ok=True)
    fashion_mnist = Path(sys.argv[1] if len(sys.argv) > 1 else "/usr/share/datasets/fashion-mnist")
    image_features(fashion_mnist)
    text_features()
    token_features()
    layer_features(fashion_mnist, "t10k", "test", 2_000)
    layer_features(fashion_mnist, "train", "train", 20_000)
