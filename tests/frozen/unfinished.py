"""Jobs that release 0.1.0 left unfinished. `unfinished.zip` holds their inputs and their output.

The archive is never written again. It was made by running this file with that release.
"""

import contextlib
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

import fsspec
import numpy as np

import featurestore as fst
from featurestore._format import schema

ARCHIVE = Path(__file__).with_suffix(".zip")
ROWS = 48
X = np.arange(ROWS * 32, dtype=np.float32).reshape(ROWS, 32)
Y = np.arange(ROWS)
NAMES = [f"a/{n}.npy" for n in Y]
# With shards of 1 KB, 8 rows of X fill one.
LAYOUT = {"chunk_size": 256, "memory": 8192}

# What each import reads, its options, and the columns that it must end with.
IMPORTS = {
    "globs": (lambda: {"x": "in/x*.npy", "y": "in/y.npy"}, {}, {"x": X, "y": Y}),
    "beside an array": (lambda: {"x": fst.files("in/x*.npy"), "y": Y}, {}, {"x": X, "y": Y}),
    "keys": (
        lambda: fst.files("in/both.npz", key={"x": "features", "y": "labels"}),
        {"precision": {"x": "float16"}, "compression": "small", "attrs": {"layer": 4}},
        {"x": X.astype("f2"), "y": Y},
    ),
    "table": (
        lambda: fst.table("in/samples/t.csv", files={"x": "id"}),
        {},
        {"x": X, "y": Y, "id": NAMES},
    ),
    "folders": (lambda: fst.folders("in/samples"), {}, {"x": X, "y": ["a"] * ROWS, "id": NAMES}),
    "store": (lambda: "in/store.zarr", {}, {"x": X, "y": Y}),
    "append": (lambda: "in/x*.npy", {"mode": "a"}, {"x": np.concatenate([X[:3], X])}),
    "shuffled": (lambda: "in/store.zarr", {"shuffle": True, "seed": 0}, {"x": X, "y": Y}),
}
# These were also sent to an object store. The last has no fingerprint.
UPLOADS = {name: IMPORTS[name] for name in ("globs", "shuffled")}
UPLOADS["arrays"] = (lambda: {"x": X, "y": Y}, {}, {"x": X, "y": Y})


@contextlib.contextmanager
def as_frozen(folder):
    """Work in `folder`, with its inputs under the paths and times that fingerprints have hashed."""
    inputs, realpath = os.path.realpath(folder / "in"), os.path.realpath
    for file in Path(inputs).rglob("*"):
        os.utime(file, (10**9, 10**9))

    def frozen_path(path, **options):
        found = realpath(path, **options)
        is_store = "store.zarr" in os.fspath(found)
        return found if is_store or not isinstance(found, str) else found.replace(inputs, "/in")

    with (
        contextlib.chdir(folder),
        mock.patch("os.path.realpath", frozen_path),
        mock.patch.object(schema, "SHARD_BYTES", 1024),
    ):
        yield


def write(job, path):
    source, options, _ = job
    return fst.write(path, source(), **LAYOUT, **options)


def extract(path, limit=ROWS * 2):
    """Double X, but stop after `limit` rows. Return the store and the rows that the model saw."""
    import torch

    model, seen = torch.nn.Linear(32, 32, bias=False), []
    model.weight.data = 2 * torch.eye(32)

    def count(_, inputs):
        if len(seen) >= limit:
            raise ZeroDivisionError
        seen.extend(int(first) // 32 for first in inputs[0][:, 0])

    model.register_forward_pre_hook(count)
    dataset = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    return fst.torch.extract(model, dataset, path, batch_size=4, **LAYOUT), seen


def _save_inputs():
    os.makedirs("in/samples/a")
    for number, rows in enumerate(np.split(X, [7, 30])):
        np.save(f"in/x{number}.npy", rows)
    np.save("in/y.npy", Y)
    np.savez("in/both.npz", features=X, labels=Y)
    for name, row in zip(NAMES, X, strict=True):
        np.save(f"in/samples/{name}", row)
    Path("in/samples/t.csv").write_text("id,y\n" + "".join(f"{NAMES[n]},{n}\n" for n in Y))
    with mock.patch.object(schema, "SHARD_BYTES", 1024):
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


def _rank(rank, rendezvous):
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    extract("ranks", limit=(16, 8)[rank])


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


def _freeze(folder, rendezvous):
    with contextlib.chdir(folder):
        _save_inputs()
    with as_frozen(folder):
        fst.write("append", {"x": X[:3]}, **LAYOUT)
        for name, job in IMPORTS.items():
            os.waitpid(_fork(_killed, write, job, name), 0)
        write(IMPORTS["shuffled"], "shuffled and finished")
        for name in UPLOADS:
            _upload(name)
        import torch  # noqa: F401

        os.waitpid(_fork(_killed, extract, "extraction"), 0)
        for pid in [_fork(_rank, rank, rendezvous) for rank in range(2)]:
            os.waitpid(pid, 0)
    shutil.make_archive(ARCHIVE.with_suffix(""), "zip", folder)


if __name__ == "__main__":
    assert not ARCHIVE.exists()
    with tempfile.TemporaryDirectory() as work, tempfile.TemporaryDirectory() as other:
        _freeze(Path(work), f"{other}/rendezvous")
