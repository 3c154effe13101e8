"""`fst.torch.extract` against a bare forward loop, and an early layer against the whole model.

    python benchmarks/extraction.py [--quick]

It downloads two models. The bare loop runs the same DataLoader and the same pooling under
`no_grad`, and stores nothing. The time of `extract` is that of the whole call: the fingerprint of
the weights and data, the rows that it runs alone as a check, compression and the last commit. Both
use torch's own number of threads, so the writer has no core to itself. They take turns, and each
figure is the best of two, as the machine's drift is larger than the difference.

Images are Fashion-MNIST at 128 px through ResNet-50, whose last stage is stored whole. Texts are
sentences from Python's reference manual through all-MiniLM-L6-v2, padded to the longest of a batch
and averaged over their real tokens. The early layer is the second of its six, and its bare loop
runs a model that has been cut off there.
"""

import argparse
import copy
import re
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from harness import machine
from torch.utils.data import DataLoader

import featurestore as fst
from featurestore._cli.demo import read_fashion_mnist

BATCH_SIZE = 32
TARGET = 0.95
EARLY = "encoder.layer.1"


class Images(torch.utils.data.Dataset):
    def __init__(self, rows):
        images, labels = read_fashion_mnist(Path("/usr/share/datasets/fashion-mnist"))
        self.images, self.labels = torch.tensor(images[:rows]), torch.tensor(labels[:rows])

    def __len__(self):
        return len(self.images)

    def __getitem__(self, row):
        image = self.images[row].view(1, 1, 28, 28) / 255
        large = torch.nn.functional.interpolate(image, 128, mode="bilinear")[0]
        return (large.expand(3, -1, -1) - 0.45) / 0.225, self.labels[row]


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def compare(step, model, dataset, turns, collate_fn=None, **options):
    """Return the seconds of a bare loop over `step`, and of `extract`."""
    loader = DataLoader(dataset, BATCH_SIZE, collate_fn=collate_fn)

    @torch.no_grad()
    def bare(batches=loader):
        for batch in batches:
            step(batch)

    def extract():
        with tempfile.TemporaryDirectory() as folder:
            fst.torch.extract(model, loader, Path(folder, "store"), progress=False, **options)

    bare([next(iter(loader))])
    times = [(seconds(bare), seconds(extract)) for _ in range(turns)]
    return tuple(map(min, zip(*times, strict=True)))


def mean_of(model):
    def step(batch):
        mask = batch["attention_mask"][..., None]
        return (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="two batches, to check that it runs")
    quick = parser.parse_args().quick
    image_rows, text_rows, turns = (64, 64, 1) if quick else (160, 768, 2)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    resnet = transformers.AutoModel.from_pretrained("microsoft/resnet-50").eval()
    name = "sentence-transformers/all-MiniLM-L6-v2"
    minilm = transformers.AutoModel.from_pretrained(name).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    shallow = copy.deepcopy(minilm)
    del shallow.encoder.layer[2:]
    prose = re.findall(r"[A-Z][a-z][^.]{30,200}\.", " ".join(" ".join(topics.values()).split()))
    texts = list(dict.fromkeys(prose))[:text_rows]

    def tokenize(texts):
        return tokenizer(texts, padding=True, return_tensors="pt")

    text = {"turns": turns, "collate_fn": tokenize, "pool": "mean"}
    images, extracting = Images(image_rows), []

    def row(case, *args, **options):
        bare, ours = compare(*args, **options)
        extracting.append(ours)
        print(f"| {case} | {bare:.2f} s | {ours:.2f} s | {bare / ours:.2f} |", flush=True)

    print(machine(), end="\n\n")
    print(f"| Features | Bare loop | `extract` | Speed (aim {TARGET}) |\n|---|---|---|---|")
    row(f"MiniLM, {len(texts):,} texts", mean_of(minilm), minilm, texts, **text)
    row("Its second layer of six", mean_of(shallow), minilm, texts, layers=EARLY, **text)
    row(f"ResNet-50, {len(images):,} images", lambda batch: resnet(batch[0]), resnet, images, turns)
    print(f"\nA third of the layers takes {extracting[1] / extracting[0]:.2f} of the time.")


if __name__ == "__main__":
    main()
