"""Jobs that release 0.2.0 finished or left unfinished. `unfinished.zip` holds inputs and output.

The archive is never written again. It was made by running this file with that release. Its
argument was a folder with two stopped runs of the plain extraction by release 0.1.0, `extraction`
and `ranks`, which the archive holds under `0.1`.
"""

import contextlib
import functools
import os
import shutil
import signal
import sys
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import fsspec
import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset

import featurestore as fst
from featurestore._format import schema

ARCHIVE = Path(__file__).with_suffix(".zip")
# A function's bytecode enters an extraction's fingerprint, and changes with Python's version.
PYTHON = (3, 11)
ROWS, COMMITTED = 48, 16
X = np.arange(ROWS * 32, dtype=np.float32).reshape(ROWS, 32)
Y = np.arange(ROWS)
NAMES = [f"a/{n}.npy" for n in Y]
STEPS = np.stack([X, X + 1, X + 2], axis=1)
CLIPS = [steps[: 1 + row % 3] for row, steps in enumerate(STEPS)]
# With shards of 1 KB, 8 rows of X fill one.
LAYOUT = {"chunk_size": 256, "memory": 8192}

# What each import reads, its options, and the columns that it must end with.
IMPORTS = {
    "globs": (lambda: {"x": "in/x*.npy", "y": "in/y.npy"}, {}, {"x": X, "y": Y}),
    "keys": (
        lambda: fst.files("in/both.npz", key={"x": "features", "y": "labels"}),
        {"precision": {"x": "float16"}, "compression": "small", "attrs": {"layer": 4}},
        {"x": X.astype("f2"), "y": Y},
    ),
    "store": (lambda: "in/store.zarr", {}, {"x": X, "y": Y}),
}
# These were sent to an object store. The last has no fingerprint.
UPLOADS = {"globs": IMPORTS["globs"], "arrays": (lambda: {"x": X, "y": Y}, {}, {"x": X, "y": Y})}


class Holding(Dataset):
    """It holds one of each kind of attribute that a fingerprint hashes."""

    def __init__(self, rows):
        self.images, self.files = X[rows], [Path(name) for name in NAMES[rows]]
        self.labels, self.table = pd.Series(Y[rows]), pd.DataFrame({"name": NAMES[rows]})

    def __len__(self):
        return len(self.images)

    def __getitem__(self, row):
        return self.images[row], int(self.labels[row])


class Pad:
    def __call__(self, samples):
        clips = [torch.tensor(sample["input"]) for sample in samples]
        masks = [torch.ones(len(clip)) for clip in clips]
        return {
            "input": nn.utils.rnn.pad_sequence(clips, batch_first=True),
            "attention_mask": nn.utils.rnn.pad_sequence(masks, batch_first=True),
            "label": torch.tensor([sample["label"] for sample in samples]),
        }


def scaled(factor):
    return lambda model, inputs, *, shift=1: model(inputs) * factor + shift


def pairs(inputs=X):
    return TensorDataset(torch.tensor(inputs), torch.tensor(Y))


def clips():
    return [{"input": CLIPS[row], "label": row, "file": NAMES[row]} for row in range(ROWS)]


# Each extraction's dataset, its options, and the columns that it must end with.
EXTRACTIONS = {
    "plain": (pairs, {}, {"x": 2 * X, "y": Y}),
    "array": (lambda: X, {"compression": "small"}, {"x": 2 * X}),
    "layers": (
        lambda: Subset(pairs(STEPS), range(ROWS)),
        {
            "layers": {"mean": "", "last": ""},
            "pool": {"mean": "mean", "last": "last"},
            "precision": {"mean": fst.KeepBits(12), "last": "float16"},
            "compression": {"mean": "small"},
        },
        {"mean": 2 * (X + 1), "last": (2 * (X + 2)).astype("f2"), "y": Y},
    ),
    "padded": (
        clips,
        {"collate_fn": Pad(), "keep": "file", "ragged": "x"},
        {"x": [2 * clip for clip in CLIPS], "y": Y, "file": NAMES},
    ),
    "functions": (
        lambda: pairs(STEPS),
        {"forward": scaled(3), "pool": functools.partial(torch.amax, dim=1)},
        {"x": 6 * (X + 2) + 1, "y": Y},
    ),
    "loader": (
        lambda: DataLoader(ConcatDataset([Holding(slice(9)), Holding(slice(9, None))])),
        {},
        {"x": 2 * X, "y": Y},
    ),
    "store": (lambda: fst.open("in/store.zarr"), {}, {"x": 2 * X, "y": Y}),
    "columns": (
        pairs,
        {"mode": "columns", "layers": {"twice": ""}},
        {"x": X, "y": Y, "twice": 2 * X},
    ),
    "append": (lambda: X, {"mode": "a"}, {"x": np.concatenate([X[:3], 2 * X])}),
}
# What was at the path before these began.
_EARLIER = {"columns": {"x": X, "y": Y}, "append": {"x": X[:3]}}
# Two ranks also ran these, and stopped after 16 and 8 rows.
ON_RANKS = ("plain", "columns")


@contextlib.contextmanager
def as_frozen(folder):
    """Work in `folder`, with its inputs under the paths and times that fingerprints have hashed."""
    inputs, realpath = os.path.realpath(folder / "in"), os.path.realpath
    for file in Path(inputs).rglob("*"):
        os.utime(file, (10**9, 10**9))

    def frozen_path(path, **options):
        real = realpath(path, **options)
        is_store = "store.zarr" in os.fspath(real)
        return real if is_store or not isinstance(real, str) else real.replace(inputs, "/in")

    with (
        contextlib.chdir(folder),
        mock.patch("os.path.realpath", frozen_path),
        mock.patch.object(schema, "SHARD_BYTES", 1024),
    ):
        yield


def write(job, path, **more):
    source, options, _ = job
    return fst.write(path, source(), **LAYOUT, **options, **more)


def extract(name, path, failing=(), **more):
    """Double the inputs, but raise at a `failing` row. Return the store and the rows that ran."""
    model, seen = nn.Linear(32, 32, bias=False), set()
    model.weight.data = 2 * torch.eye(32)

    def note_rows(_, args, kwargs):
        (inputs,) = (*args, *kwargs.values())
        seen.update(int(first) // 32 for first in inputs.flatten(1)[:, 0])
        if not seen.isdisjoint(failing):
            raise ZeroDivisionError

    model.register_forward_pre_hook(note_rows, with_kwargs=True)
    dataset, options, _ = EXTRACTIONS[name]
    store = fst.torch.extract(model, dataset(), path, batch_size=4, **LAYOUT, **options, **more)
    return store, seen


def _save_inputs():
    os.makedirs("in")
    for number, rows in enumerate(np.split(X, [7, 30])):
        np.save(f"in/x{number}.npy", rows)
    np.save("in/y.npy", Y)
    np.savez("in/both.npz", features=X, labels=Y)
    fst.write("in/store.zarr", {"x": X, "y": Y}, lock=False, **LAYOUT)


def _fork(work, *arguments):
    if pid := os.fork():
        return pid
    try:
        with contextlib.suppress(ZeroDivisionError):
            work(*arguments)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    os._exit(0)


def _killed(work, *arguments):
    def replace_or_die(source, target, replace=os.replace):
        if target.endswith("x/c/2/0"):
            os.kill(os.getpid(), signal.SIGKILL)
        replace(source, target)

    os.replace = replace_or_die
    work(*arguments)


def _rank(name, rank, rendezvous):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    extract(name, f"ranks/{name}", failing=(16, 32))


def _upload(name):
    from featurestore._storage.remote import RemoteStorage

    def put_or_fail(storage, key, file, put=RemoteStorage.put_once, **options):
        if key == "x/c/3/0":
            raise ZeroDivisionError
        return put(storage, key, file, **options)

    with (
        mock.patch.object(RemoteStorage, "put_once", put_or_fail),
        contextlib.suppress(ZeroDivisionError),
    ):
        write(UPLOADS[name], f"memory://{name}")
    fsspec.filesystem("memory").get(f"/{name}", f"uploads/{name}", recursive=True)


def _freeze_imports():
    for name, job in IMPORTS.items():
        os.waitpid(_fork(_killed, write, job, f"imports/{name}"), 0)
    write(IMPORTS["globs"], "imports/finished")
    for name in UPLOADS:
        _upload(name)


def _freeze_extractions(rendezvous):
    os.waitpid(_fork(_killed, extract, "plain", "killed/plain"), 0)
    # Large shards keep the archive small.
    with mock.patch.object(schema, "SHARD_BYTES", 1 << 20):
        for path in ("finished/columns", "stopped/columns", "ranks/columns", "stopped/append"):
            fst.write(path, _EARLIER[os.path.basename(path)], **LAYOUT)
        for name in ON_RANKS:
            for pid in [_fork(_rank, name, rank, f"{rendezvous}/{name}") for rank in range(2)]:
                os.waitpid(pid, 0)
        for name in EXTRACTIONS:
            with contextlib.suppress(ZeroDivisionError):
                extract(name, f"stopped/{name}", failing=[COMMITTED])
            if name != "append":
                extract(name, f"finished/{name}")


if __name__ == "__main__":
    assert not ARCHIVE.exists() and sys.version_info[:2] == PYTHON
    with tempfile.TemporaryDirectory() as work, tempfile.TemporaryDirectory() as other:
        shutil.copytree(sys.argv[1], Path(work, "0.1"))
        with contextlib.chdir(work):
            _save_inputs()
        with as_frozen(Path(work)):
            _freeze_imports()
            _freeze_extractions(other)
        with zipfile.ZipFile(ARCHIVE, "x", zipfile.ZIP_DEFLATED, compresslevel=9) as archive:
            for file in sorted(filter(Path.is_file, Path(work).rglob("*"))):
                archive.write(file, file.relative_to(work))
