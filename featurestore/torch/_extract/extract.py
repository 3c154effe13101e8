"""`extract`: run a model over a dataset, and store what comes out."""

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import Any, Unpack

import torch

from featurestore._errors import ArgumentError, SourceError, StoreExistsError
from featurestore._ingest.base import Batches
from featurestore._plan.view import View
from featurestore._storage.base import is_url
from featurestore._storage.local import PathLike
from featurestore._store import Store
from featurestore._write.options import WriteOptions, WriterOptions
from featurestore.torch._extract.forward import Forward, Layers, Pool
from featurestore.torch._extract.identity import describe_dataset, describe_model, digest
from featurestore.torch._extract.parts import Parts, parts_folder
from featurestore.torch._extract.relay import Computed, ingest_behind
from featurestore.torch._extract.samples import Samples
from featurestore.torch._ranks import Ranks, all_ranks


def extract(
    model: torch.nn.Module,
    dataset: Any,
    path: PathLike,
    *,
    layers: Layers | None = None,
    pool: Pool | Mapping[str, Pool] = None,
    forward: Callable[[Any, Any], Any] | None = None,
    device: str | int | torch.device | None = None,
    batch_size: int | None = None,
    num_workers: int | None = None,
    collate_fn: Callable[[Any], Any] | None = None,
    distributed: bool = True,
    **options: Unpack[WriterOptions],
) -> Store:
    """Store a model's output for each sample as `x`, and the sample's target as `y`.

    The model runs in eval mode without gradients, and is left as it was found. Each batch is
    written while the next is computed, so two batches of features are held beside `memory`.

    Running the call again returns a finished store, and resumes an interrupted one after its
    committed rows. With other weights, data or options it raises `FileExistsError`.

    Parameters
    ----------
    dataset
        A torch Dataset, a DataLoader that does not shuffle, a Store, a tensor, an array or a list.
        A sample is an input; or a tuple of inputs followed by the target; or a dict, whose `y`,
        `label(s)` or `target(s)` is the target and whose `id` is stored too. Samples that differ
        in shape are never padded: each runs at its own.
    layers
        Submodules whose outputs to store instead: a dict from column to name or module, one name
        (stored as `x`) or a list of names. Of a tuple or dict, the first tensor counts.
    pool
        `"mean"`, `"max"` or `"first"` reduce `(batch, channel, height, width)` over its positions
        and `(batch, step, feature)` over the steps that an `attention_mask` keeps. Or `"flatten"`,
        a function of the batch's tensor, or a dict of these by column.
    forward
        Called as `forward(model, inputs)` in place of the model, with the inputs on the device.
        If it returns a plain dict, each entry becomes a column.
    device
        Where to run. The default is where the model is.
    batch_size, num_workers, collate_fn
        As for a DataLoader. The defaults are the DataLoader's if one is given, or else 64 and 0.
    distributed
        Under torchrun or in a process group, every rank must make this call. Each then computes a
        range of rows, and rank 0 merges them. False has this process do all the work by itself.
    **options
        Those of `fst.writer`. Name outputs whose length varies in `ragged`.

    Examples
    --------
    >>> fst.torch.extract(resnet, images, "acts.zarr", layers={"x": "layer4"})  # doctest: +SKIP
    """
    checked = WriteOptions.check(options)
    runner = Forward.check(model, layers, pool, forward, checked.ragged)
    samples = Samples.check(dataset, batch_size, num_workers, collate_fn)
    rows, identity = samples.count, None
    if rows == 0:
        raise _empty()
    if distributed:
        _share_buffers(model)
    if rows is not None:
        recipe = runner.layers, pool, forward, samples.collate_fn
        identity = digest((describe_model(runner.model), describe_dataset(samples.dataset), recipe))

    def compute(start: int, stop: int | None = rows) -> Batches:
        feed = None
        with (
            runner.prepared(device) as run,
            contextlib.closing(samples.feeds(start, stop)) as feeds,
        ):
            for feed in feeds:
                yield run(feed)
        if feed is None and rows is None:
            raise _empty()

    with all_ranks() if distributed else contextlib.nullcontext(Ranks()) as ranks:
        local = not is_url(path)
        if ranks.size > 1 and not (local and rows):
            raise ArgumentError(
                "Ranks can share an extraction only from a dataset that has a length and "
                "an index, and only into a folder that they all see. Otherwise call extract on "
                "one rank, with distributed=False."
            )
        try:
            if (
                rows
                and identity
                and local
                and (ranks.size > 1 or os.path.isdir(parts_folder(path)))
            ):
                snapshot = Parts(path, rows, identity, compute, checked, ranks).write()
            else:
                source = Computed(rows, identity, compute)
                snapshot = ingest_behind(path, source, checked, "Extracting")
        except StoreExistsError as error:
            raise StoreExistsError(
                f"{error} extract continues its own earlier run only with the same weights "
                "(seed any that are drawn at random), dataset, layers, pool and forward."
            ) from None
    return Store(View.of(snapshot))


def _share_buffers(model: torch.nn.Module) -> None:
    """After training, batch-norm statistics differ by rank until DDP's next forward pass."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel) and model.broadcast_buffers:
        for buffer in model.module.buffers():
            torch.distributed.broadcast(buffer, group=model.process_group, group_src=0)


def _empty() -> SourceError:
    return SourceError("The dataset has no samples, so there is nothing to extract.")
