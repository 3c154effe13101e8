"""`featurestore demo`: the main job from end to end, on data that needs no download."""

import contextlib
import gzip
import tempfile
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import featurestore as fst
from featurestore._base.arguments import format_size
from featurestore._base.optional import require
from featurestore._base.progress import progress_bar
from featurestore._base.rows import Array
from featurestore._errors import MissingDependencyError, SourceError
from featurestore._store import Store, view_of

FEATURES = 1024
CLASSES = 10
# The network sees about this many rows, so small data gets more epochs.
_ROWS_TO_SEE = 40_000
# A CPU takes about a minute to run ResNet-50 on this many small images.
_RESNET_IMAGES = 5000


def run(
    fashion_mnist: Path | None, keep: str | None, resnet50: bool, say: Callable[[str], None]
) -> None:
    # On macOS, torch is reported to crash if xgboost's OpenMP is loaded before its own.
    with contextlib.suppress(MissingDependencyError):
        require("torch", "The demo")
    model = _load_resnet50() if resnet50 else None
    images, labels = _digits() if fashion_mnist is None else read_fashion_mnist(fashion_mnist)
    name = "handwritten digits" if fashion_mnist is None else "Fashion-MNIST images"
    with tempfile.TemporaryDirectory(prefix="featurestore-demo-") as folder:
        store = _write(keep or f"{folder}/demo.zarr", images, labels)
        x = view_of(store, "store").spec("x")
        say(f"Wrote {FEATURES:,} features for each of {len(store):,} {name}, class by class.")
        say(
            f"  {format_size(x.raw_bytes)} raw, {format_size(x.stored_bytes)} on disk "
            f"({x.raw_bytes / x.stored_bytes:.1f} times smaller, lossless)"
        )
        train, test = store.split([0.8, 0.2], stratify="y")
        say(f"Training from that one store on {len(train):,} rows; {len(test):,} are held out.")
        for learner, fit in (("sklearn", _sklearn), ("xgboost", _xgboost), ("torch", _torch)):
            start = time.perf_counter()
            try:
                kind, accuracy = fit(train, test)
            except MissingDependencyError as error:
                say(f"  {learner:8} is skipped. {error}")
                continue
            seconds = time.perf_counter() - start
            say(f"  {learner:8} {kind:25} accuracy {accuracy:.3f}  ({seconds:.1f} s)")
        if model is None:
            say("Which column suits a linear model best? (--resnet50 compares ResNet-50's layers.)")
            _compare(store, ["pixels", "x"], say)
        else:
            layers = _extract(model, images, labels, f"{folder}/resnet50.zarr")
            say(
                f"Which of ResNet-50's layers suits a linear model best, on {len(layers):,} images?"
            )
            _compare(layers, [name for name in layers.columns if name != "y"], say)
    if keep:
        say(f"Open it with: featurestore.open({keep!r})")


def _digits() -> tuple[Array, Array]:
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    return images, labels


def read_fashion_mnist(folder: Path, part: str = "train") -> tuple[Array, Array]:
    """Return the images, as rows of 784 pixels, and the labels. The test set's part is "t10k"."""

    def load(name: str, header: int, row: tuple[int, ...]) -> Array:
        try:
            data = gzip.decompress((folder / name).read_bytes())
            return np.frombuffer(data, np.uint8, offset=header).reshape(-1, *row)
        except (OSError, EOFError, ValueError, zlib.error) as error:
            raise SourceError(
                f"Cannot read {name} in {folder}: {error}. Give the folder that holds "
                "Fashion-MNIST's .gz files, such as /usr/share/datasets/fashion-mnist."
            ) from error

    images = load(f"{part}-images-idx3-ubyte.gz", 16, (784,))
    return images, load(f"{part}-labels-idx1-ubyte.gz", 8, ())


def _write(path: str, images: Array, labels: Array) -> Store:
    """Run a random ReLU layer over the images. Like a trained network's, most outputs are zero."""
    weights = np.random.default_rng(0).standard_normal((images.shape[1], FEATURES), np.float32)
    mean = images.mean(axis=0, dtype=np.float32)
    weights /= np.linalg.norm(images[:1000] - mean, axis=1).mean()
    with fst.writer(path) as writer:
        for label in np.unique(labels):
            members = images[labels == label]
            for start in range(0, len(members), 512):
                pixels = members[start : start + 512].astype(np.float32) - mean
                features = np.maximum(pixels @ weights - 0.7, 0)
                y = np.full(len(features), label, np.int64)
                writer.append(x=features, y=y, pixels=members[start : start + 512])
    return fst.open(path)


def _load_resnet50() -> Any:
    require("torch", "--resnet50")
    transformers = require("transformers", "--resnet50")
    transformers.logging.set_verbosity_error()
    try:
        return transformers.AutoModel.from_pretrained("microsoft/resnet-50")
    except OSError as error:
        raise SourceError(f"Cannot download ResNet-50: {error}") from error


def _extract(model: Any, images: Array, labels: Array, path: str) -> Store:
    """Store the mean over space of each of the four stages, for the first images at 64 px."""
    import torch

    side = round(images.shape[1] ** 0.5)
    pixels = torch.tensor(images[:_RESNET_IMAGES] / images.max(), dtype=torch.float32)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]

    def forward(model: Any, batch: Any) -> Any:
        large = torch.nn.functional.interpolate(batch.view(-1, 1, side, side), 64, mode="bilinear")
        return model((large - mean) / std)

    return fst.torch.extract(
        model,
        torch.utils.data.TensorDataset(pixels, torch.tensor(labels[:_RESNET_IMAGES])),
        path,
        layers={f"layer{number + 1}": f"encoder.stages.{number}" for number in range(4)},
        pool="mean",
        forward=forward,
    )


def _compare(store: Store, columns: list[str], say: Callable[[str], None]) -> None:
    train, test = store.split([0.8, 0.2], stratify="y")
    table = fst.sklearn.probe(train, test, x=columns, model="ridge")
    say("  column   features  ridge's score  alpha")
    for name, score, alpha, _ in table.itertuples():
        say(f"  {name:8} {store[name].shape[1]:8,}  {score:13.3f}  {alpha:,.1f}")


def _sklearn(train: Store, test: Store) -> tuple[str, float]:
    from sklearn.linear_model import LogisticRegression

    from featurestore._compute.penalty import penalty_parameter

    model = fst.sklearn.fit(LogisticRegression(**penalty_parameter(0.1), tol=1e-3), train)
    return "exact LogisticRegression", fst.sklearn.score(model, test)


def _xgboost(train: Store, test: Store) -> tuple[str, float]:
    params = {"objective": "multi:softmax", "max_depth": 4, "max_bin": 16, "colsample_bytree": 0.3}
    booster = fst.xgboost.train(params, train, num_boost_round=20)
    predicted = fst.xgboost.predict(booster, test, labels=True)
    return "20 rounds of trees", float(np.mean(predicted == test["y"][:]))


def _torch(train: Store, test: Store) -> tuple[str, float]:
    loader = fst.torch.loader(train, 64, shuffle=True, seed=0)
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(FEATURES, 128), torch.nn.ReLU(), torch.nn.Linear(128, CLASSES)
    )
    optimizer = torch.optim.Adam(model.parameters())
    epochs = min(-(-_ROWS_TO_SEE // len(train)), 8)
    with progress_bar("Training", epochs * len(loader), enabled=True, unit="batches") as advance:
        for _ in range(epochs):
            for x, y in loader:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(x), y).backward()
                optimizer.step()
                advance(1)
    loader.close()
    with torch.no_grad():
        right = sum(int((model(x).argmax(1) == y).sum()) for x, y in fst.torch.loader(test, 1024))
    return "a two-layer network", right / len(test)
