"""`loader`: checks what the user asks for, and makes the Loader."""

import multiprocessing
import numbers
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from featurestore._base.arguments import DEFAULT_MEMORY, Size, listing, parse_size, whole_number
from featurestore._errors import ArgumentError, ArgumentTypeError
from featurestore._plan.draws import Counts, draws_of
from featurestore._read.epochs import Epochs, row_weights
from featurestore._store import Store, view_of
from featurestore.torch._dataset import Dataset
from featurestore.torch._loader.loader import Loader
from featurestore.torch._loader.reader import Reader
from featurestore.torch._tensors import Encode, Names, Transform, check_callable


def loader(
    store: Store,
    batch_size: int,
    *,
    columns: Names | None = None,
    as_dict: bool = False,
    shuffle: bool = False,
    seed: int | None = None,
    drop_last: bool = False,
    balance: str | None = None,
    weights: Any = None,
    memory: Size = DEFAULT_MEMORY,
    num_workers: int = 0,
    multiprocessing_context: Any = None,
    pin_memory: bool = False,
    rank: int | None = None,
    world_size: int | None = None,
    transform: Transform | None = None,
    batch_transform: Transform | None = None,
    dtypes: Mapping[str, Any] | None = None,
    encode: Encode | None = None,
    pad: Any = None,
    max_length: int | None = None,
    bucket: bool = False,
    draw: Counts | None = None,
    crop: Counts | None = None,
    collate_fn: Transform | None = None,
    generator: torch.Generator | None = None,
    persistent_workers: bool = True,
    prefetch_factor: int | None = None,
    timeout: float = 0,
    worker_init_fn: Callable[[int], object] | None = None,
    in_order: bool = True,
    pin_memory_device: str = "",
    sampler: None = None,
    batch_sampler: None = None,
) -> Loader:
    """Return a loader of batches, as tuples of CPU tensors. Each pass over it is the next epoch.

    Rows are read ahead within `memory`, which counts once for each process. Reading runs on into
    the next epoch, so a loader holds that memory between passes, until it is closed or dropped.

    Parameters
    ----------
    batch_size
        The rows in a batch on each rank.
    columns, as_dict, dtypes, encode
        As in `fst.torch.Dataset`. `loader.classes` has the labels of each encoded column by code.
    shuffle, seed, drop_last, balance, weights, pad, max_length, bucket, draw, crop
        As in `Store.batches`. A padded column is followed in the tuple by its lengths.
    num_workers, multiprocessing_context
        Read in processes, started by `"fork"`, `"spawn"` or `"forkserver"`. They pay off for
        costly transforms. Without them, threads do the reading.
    pin_memory
        Put batches in page-locked memory, if there is an accelerator.
    rank, world_size
        By default, those of the process group, or else of torchrun. With shuffling, all ranks get
        equally many batches, and fewer than `world_size` rows sit out each epoch. Without it each
        row goes to exactly one rank, so a rank may have one batch fewer than another.
    transform, batch_transform
        Functions of a whole sample and of a whole batch. What they draw from the global
        generators of torch, NumPy and Python depends only on the seed, the epoch and the batch.
        `transform` comes after `draw` and `crop`, and before `max_length` and `pad`.
    collate_fn, persistent_workers, prefetch_factor, timeout, worker_init_fn
        As in `DataLoader`, but workers persist by default, and `memory` limits the prefetching.
    generator
        The seed is drawn from it, if `seed` is None.
    in_order, pin_memory_device
        Accepted, with no effect: batches are always in order, and pinned for the current device.
    sampler, batch_sampler
        Only None. The loader chooses its own rows.

    Examples
    --------
    >>> with fst.torch.loader(store, 4, shuffle=True, seed=0) as batches:
    ...     for epoch in range(2):
    ...         print(sum(len(y) for x, y in batches) == len(store))
    True
    True
    """
    view = view_of(store, "The data for a loader")
    size = whole_number(batch_size, "batch_size", minimum=1)
    check_callable(batch_transform, "batch_transform")
    check_callable(collate_fn, "collate_fn")
    check_callable(worker_init_fn, "worker_init_fn")
    if sampler is not None or batch_sampler is not None:
        raise ArgumentError(
            f"{view.location}: this loader takes no sampler. It shares the rows among ranks by "
            "itself; for others use shuffle=True, weights= or store.take(rows). Any sampler works "
            "with DataLoader(fst.torch.Dataset(store), sampler=...)."
        )
    if collate_fn is not None and pad is not None:
        raise ArgumentError(f"{view.location}: pass pad, or a collate_fn that pads, but not both.")
    if not isinstance(timeout, numbers.Real) or not timeout >= 0:
        raise ArgumentError(f"timeout must be a number of seconds from 0 up, not {timeout!r:.60}.")
    dataset = Dataset(
        store,
        columns=columns,
        transform=transform,
        as_dict=as_dict,
        dtypes=dtypes,
        encode=encode,
        pad=pad,
        max_length=max_length,
        memory=memory,
    )
    converter = replace(dataset._converter, collate=collate_fn)
    budget = parse_size(memory)
    epochs = Epochs(
        view,
        converter.columns,
        budget,
        bool(shuffle),
        balance,
        size * bool(bucket),
        converter.read_length,
        weights=row_weights(view, weights, budget),
        draws=draws_of(dataset._view, draw, crop),
    )
    if prefetch_factor is not None:
        prefetch_factor = whole_number(prefetch_factor, "prefetch_factor", minimum=1)
    reader = Reader(
        epochs,
        converter,
        batch_transform,
        batch_size=size,
        workers=whole_number(num_workers, "num_workers"),
        worker_init=worker_init_fn,
        prefetch_factor=prefetch_factor or 2,
        rank=None if rank is None else whole_number(rank, "rank"),
        ranks=None if world_size is None else whole_number(world_size, "world_size", minimum=1),
        drop_last=bool(drop_last),
        pin_memory=bool(pin_memory),
        start_method=_start_method(multiprocessing_context),
        persistent_workers=bool(persistent_workers),
        timeout=float(timeout),
    )
    return Loader(dataset, reader, seed, _drawn_from(generator))


def _drawn_from(generator: Any) -> int | None:
    if generator is None:
        return None
    if not isinstance(generator, torch.Generator):
        raise ArgumentTypeError(f"generator must be a torch.Generator, not {generator!r:.60}.")
    return int(torch.randint(1 << 62, (), generator=generator, device=generator.device))


def _start_method(context: Any) -> str | None:
    if isinstance(context, multiprocessing.context.BaseContext):
        return context.get_start_method()
    if context is not None and context not in (methods := multiprocessing.get_all_start_methods()):
        raise ArgumentTypeError(
            f"multiprocessing_context must be one of {listing(methods)}, not {context!r:.60}."
        )
    return None if context is None else str(context)
