"""`extract`: run a model over a dataset, and store what comes out."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch

from featurestore._base.arguments import DEFAULT_MEMORY, Size, names_of
from featurestore._base.progress import one_bar
from featurestore._errors import ArgumentError
from featurestore._plan.view import View
from featurestore._storage.base import is_url
from featurestore._storage.local import PathLike
from featurestore._store import Store
from featurestore._write.options import CompressionOption, Mode, PrecisionOption, WriteOptions
from featurestore.torch._extract.collate import Collate
from featurestore.torch._extract.forward import Forward, Layers, check_model
from featurestore.torch._extract.job import Job
from featurestore.torch._extract.loading import Samples
from featurestore.torch._extract.missing import write_missing
from featurestore.torch._extract.model import Device, parameter_names
from featurestore.torch._extract.outputs import Pool
from featurestore.torch._extract.storing import NewColumns, write_rows
from featurestore.torch._ranks import Ranks, all_ranks
from featurestore.torch._tensors import check_callable


@one_bar
def extract(
    model: torch.nn.Module,
    dataset: Any,
    path: PathLike,
    *,
    x: str | Iterable[str] | None = None,
    layers: Layers | None = None,
    pool: Pool | Mapping[str, Pool] = None,
    forward: Callable[[Any, Any], Any] | None = None,
    keep: str | Iterable[str] | None = None,
    device: Device = None,
    batch_size: int | None = None,
    num_workers: int | None = None,
    collate_fn: Callable[[Any], Any] | None = None,
    distributed: bool = True,
    mode: Mode | Literal["columns"] = "x",
    on: str | None = None,
    compression: CompressionOption = "auto",
    precision: PrecisionOption = None,
    chunk_size: Size | None = None,
    ragged: str | Iterable[str] | None = None,
    attrs: Mapping[str, Any] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    memory: Size = DEFAULT_MEMORY,
    progress: bool = True,
    lock: bool = True,
) -> Store:
    """Store a model's output for each sample as `x`, and the sample's target as `y`.

    Each row is what its sample gives by itself, without padding. To make sure, a few rows are also
    run alone. The model runs in eval mode without gradients, and is left as it was found. Each
    batch is written while the next is computed, so two batches of features are held beside
    `memory`.

    Running the call again returns a finished store, and resumes an interrupted one after its
    committed rows. It first computes a few stored rows again. If they differ, or the weights, data
    or options do, it raises `FileExistsError`.

    Parameters
    ----------
    dataset
        A torch Dataset, a DataLoader that does not shuffle, a Store, a DataFrame, a tensor, an
        array or a list. A sample is an input; or a tuple of inputs followed by the target; or a
        dict, whose `y`, `label(s)` or `target(s)` is the target and whose `id` is stored too.
        Samples that differ in shape are not padded unless `collate_fn` does so. Then a mask or
        lengths among the inputs tell the padding from the real steps.
    x
        The column of a Store or DataFrame, or the key of a dict, that is the model's input; or a
        list of them, which are passed by name. `collate_fn` then gets a list of just those inputs.
    layers
        Submodules whose outputs to store instead: a dict from column to name or module, one name
        (stored as `x`) or a list of names. The forward pass stops after the deepest.
    pool
        `"mean"`, `"max"`, `"first"` or `"last"` reduce a feature map over its positions, with
        channels first or last, and a sequence over its real steps. Or `"flatten"`, a function of
        the batch's tensor, or a dict of these by column.
    forward
        Called as `forward(model, inputs)` in place of the model, with the inputs on the device.
        If it returns a plain dict, each entry becomes a column.
    keep
        Entries of the batches or samples to store as columns, such as `"input_ids"`. A sample that
        is a string is the entry `"text"`. Those named in `ragged` lose their padding.
    device
        Where to run. The default is where the model is.
    batch_size, num_workers, collate_fn
        As for a DataLoader. The defaults are the DataLoader's if one is given, or else 64 and 0.
    distributed
        Under torchrun or in a process group, every rank must make this call. Each then computes a
        range of rows, and rank 0 merges them. False has this process do all the work by itself.
    mode
        As in `fst.write`; or `"columns"`, which adds the features to a store that has a row for
        each sample, in one commit. The dataset's `id` and `y` must be the store's. `"a"` refuses
        to add to a column that another model, layer or pooling made.
    on
        An entry of the samples that is their key, such as `"id"`. With `mode="a"`, only the samples
        whose keys the store lacks are run. With `mode="columns"`, each row gets the features of the
        sample with its key. The dataset's keys are held in memory.
    compression, precision, chunk_size, ragged, attrs, storage_options, memory, progress, lock
        As in `fst.write`. Name outputs whose length varies in `ragged`.

    Examples
    --------
    >>> import torch
    >>> model = torch.nn.Sequential(torch.nn.Conv2d(1, 8, 3), torch.nn.ReLU(), torch.nn.Flatten())
    >>> images = torch.randn(20, 1, 6, 6)
    >>> fst.torch.extract(model, images, "conv.zarr")["x"].shape
    (20, 128)
    >>> more = {"layers": {"conv": "0"}, "pool": "mean", "mode": "columns"}
    >>> fst.torch.extract(model, images, "conv.zarr", **more)["conv"].shape
    (20, 8)
    """
    if mode not in ("x", "a", "w", "columns"):
        raise ArgumentError(
            "mode must be 'x' (create), 'a' (append or create), 'w' (replace) or 'columns' (add "
            f"columns), not {mode!r}."
        )
    checked = WriteOptions.check(
        mode="x" if mode == "columns" else mode,
        compression=compression,
        precision=precision,
        chunk_size=chunk_size,
        ragged=ragged,
        attrs=attrs,
        storage_options=storage_options,
        memory=memory,
        progress=progress,
        lock=lock,
    )
    if on is not None and not (isinstance(on, str) and mode in ("a", "columns")):
        raise ArgumentError(
            "on names one key, such as 'id', and needs mode='a' (which also creates a store) or "
            f"mode='columns'. Got on={on!r:.80} and mode={mode!r}."
        )
    wanted = [*(() if keep is None else names_of(keep)), *(() if on is None else [on])]
    kept = tuple(dict.fromkeys(wanted))
    check_callable(forward, "forward")
    check_callable(collate_fn, "collate_fn")
    call = Forward(*check_model(model, layers), pool, forward, checked.ragged, kept)
    # `forward` may pass a tuple's items on in any order, so the model's names say nothing of them.
    parameters = () if forward else parameter_names(call.model)
    inputs = x if x is None or isinstance(x, str) else tuple(names_of(x))
    collate = Collate(collate_fn, kept, parameters, inputs)
    samples = Samples(dataset, batch_size, num_workers, collate)
    if distributed:
        _broadcast_buffers(model)
    with contextlib.ExitStack() as cleanup:
        ranks = cleanup.enter_context(all_ranks()) if distributed else Ranks()
        job = Job(call, samples, device, checked, ranks, cleanup)
        if ranks.size > 1:
            _check_ranks(job, path)
        if mode == "columns":
            snapshot = NewColumns(job, path, on).write()
        else:
            snapshot = write_rows(job, path) if on is None else write_missing(job, path, on)
    return Store(View.of(snapshot))


def _check_ranks(job: Job, path: PathLike) -> None:
    if is_url(path) or job.samples.rows is None:
        raise ArgumentError(
            "Ranks can share an extraction only from a dataset that has a length and an index, and "
            "only into a folder that they all see. Otherwise call extract on one rank, with "
            "distributed=False."
        )
    if len(set(job.ranks.gather(lambda: job.fingerprint))) > 1:
        raise ArgumentError(
            f"{path}: the ranks differ in their weights, dataset or options, so their rows do not "
            "belong in one store. Load the same weights on each, and seed any that are drawn at "
            "random. For a store on each rank, pass distributed=False."
        )


def _broadcast_buffers(model: torch.nn.Module) -> None:
    """After training, batch-norm statistics differ by rank until DDP's next forward pass."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel) and model.broadcast_buffers:
        for buffer in model.module.buffers():
            torch.distributed.broadcast(buffer, group=model.process_group, group_src=0)
