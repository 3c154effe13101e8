"""`loader`: shuffled epochs of tensors, shared among ranks and resumable at any batch."""

import multiprocessing
import os
import types
import weakref
from collections.abc import Generator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from featurestore._base.arguments import (
    DEFAULT_MEMORY,
    Size,
    listing,
    parse_size,
    resolve_seed,
    whole_number,
)
from featurestore._errors import ArgumentError, ArgumentTypeError
from featurestore._plan.plan import Order
from featurestore._plan.ranks import Layout, size_of
from featurestore._read.epochs import Epochs
from featurestore._store import Store, view_of
from featurestore.torch._dataset import Dataset
from featurestore.torch._loader.pipeline import Pipeline
from featurestore.torch._loader.position import Position, from_state, order_digest, to_state
from featurestore.torch._loader.reader import Reader
from featurestore.torch._ranks import has_group
from featurestore.torch._tensors import Names, Transform, check_callable


def loader(
    store: Store,
    batch_size: int,
    *,
    columns: Names | None = None,
    shuffle: bool = False,
    seed: int | None = None,
    drop_last: bool = False,
    balance: str | None = None,
    memory: Size = DEFAULT_MEMORY,
    num_workers: int = 0,
    multiprocessing_context: Any = None,
    pin_memory: bool = False,
    rank: int | None = None,
    world_size: int | None = None,
    transform: Transform | None = None,
    batch_transform: Transform | None = None,
    dtypes: Mapping[str, Any] | None = None,
    encode: Names | None = None,
    pad: Any = None,
    max_length: int | None = None,
    bucket: bool = False,
) -> "Loader":
    """Return a loader of batches, as tuples of CPU tensors. Each pass over it is the next epoch.

    Rows are read ahead within `memory`, which counts once for each process. Reading runs on into
    the next epoch, so a loader holds that memory between passes, until it is closed or dropped.

    Parameters
    ----------
    batch_size
        The rows in a batch on each rank.
    columns, dtypes, encode
        As in `fst.torch.Dataset`.
    shuffle, seed, drop_last, balance, pad, max_length, bucket
        As in `Store.batches`. A padded column is followed in the tuple by its lengths.
    num_workers, multiprocessing_context
        Read in persistent processes, started by `"fork"`, `"spawn"` or `"forkserver"`. They pay
        off for costly transforms. Without them, threads do the reading.
    pin_memory
        Put batches in page-locked memory, if there is an accelerator.
    rank, world_size
        By default, those of the process group. With shuffling, all ranks get equally many
        batches, and fewer than `world_size` rows sit out each epoch. Without it each row goes to
        exactly one rank, so a rank may have one batch fewer than another.
    transform, batch_transform
        Functions of a sample and of a batch, each the whole tuple. What they draw from the global
        generators of torch, NumPy and Python depends only on the seed, the epoch and the batch.

    Examples
    --------
    >>> batches = fst.torch.loader(train, 128, shuffle=True, seed=0)  # doctest: +SKIP
    >>> for epoch in range(10):  # doctest: +SKIP
    ...     for x, y in batches:
    ...         step(x, y)
    """
    view, size = (
        view_of(store, "The data for a loader"),
        whole_number(batch_size, "batch_size", minimum=1),
    )
    check_callable(batch_transform, "batch_transform")
    dataset = Dataset(
        store,
        columns=columns,
        transform=transform,
        dtypes=dtypes,
        encode=encode,
        pad=pad,
        max_length=max_length,
        memory=memory,
    )
    converter, budget = dataset._converter, parse_size(memory)
    epochs = Epochs(view, converter.columns, budget, bool(shuffle), balance, size * bool(bucket))
    workers = whole_number(num_workers, "num_workers")
    reader = Reader(epochs, converter, batch_transform, size, workers)
    settings = _Settings(
        rank=None if rank is None else whole_number(rank, "rank"),
        ranks=None if world_size is None else whole_number(world_size, "world_size", minimum=1),
        drop_last=bool(drop_last),
        pin_memory=bool(pin_memory),
        start_method=_start_method(multiprocessing_context),
    )
    return Loader(dataset, reader, settings, seed)


@dataclass(frozen=True)
class _Settings:
    rank: int | None
    ranks: int | None
    drop_last: bool
    pin_memory: bool
    start_method: str | None


@dataclass
class _Progress:
    """`done` moves on with each batch that is handed out."""

    start: Position
    done: int
    begun: bool = False

    @property
    def position(self) -> Position:
        return replace(self.start, done=self.done)


class Loader:
    """What `fst.torch.loader` returns. As a context manager, it closes itself."""

    # Lightning expects this of anything that has a `sampler`.
    batch_sampler = None

    def __init__(
        self, dataset: Dataset, reader: Reader, settings: _Settings, seed: int | None
    ) -> None:
        self.dataset, self.batch_size = dataset, reader.batch_size
        self._reader, self._settings = reader, settings
        self._location = reader.epochs.view.location
        self._seed_is_drawn = seed is None
        self._digests: dict[Order, int] = {}
        self._move_to(reader.start_of(resolve_seed(seed), 0, self._layout()[0]))
        self._check_seed()
        self._own_pipelines()

    def __len__(self) -> int:
        """The batches that this rank gets in a whole epoch."""
        layout, rank = self._layout()
        return layout.batches(((0, len(self.dataset)),), rank)

    def __repr__(self) -> str:
        columns = listing(self._reader.epochs.columns)
        return f"<Loader {self._location!r}: {len(self):,} batches of {columns}>"

    def __iter__(self) -> Generator[Any, None, None]:
        # Nothing happens before the first `next`. Lightning makes iterators that it never uses,
        # and sets the epoch only after it has made the one that it does use.
        progress, rank = self._begin()
        start = progress.start
        count = start.layout.batches(start.slots, rank)
        if start.done < count:
            pipeline = self._free_pipeline()
            pipeline.busy = True
            try:
                if pipeline.waits_at != (start, rank):
                    pipeline.stop()
                pipeline.waits_at = None
                while progress.done < count:
                    if not pipeline.running:
                        pipeline.start(progress.position, rank)
                    batch = pipeline.take()
                    progress.done += 1
                    if progress.done < count:
                        yield batch
                # Set before the last batch goes out, as many loops never ask for one more.
                pipeline.waits_at = self._reader.after(start), rank
            except BaseException:
                pipeline.stop()
                raise
            finally:
                pipeline.busy = False
            yield batch
        if self._progress is progress:
            self._move_to(self._reader.after(start))

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. A state just loaded for that epoch keeps its place."""
        progress, epoch = self._progress, whole_number(epoch, "epoch")
        order = progress.start.order
        if progress.begun or epoch != order.epoch:
            self._move_to(self._reader.start_of(order.seed, epoch, progress.start.layout))

    @property
    def sampler(self) -> Any:
        """An object with `set_epoch`, where Lightning and most DDP scripts look for it."""
        return types.SimpleNamespace(set_epoch=self.set_epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch handed out, as a small dict of JSON values.

        Between two batches all ranks have the same place, so rank 0's state serves them all.
        """
        position = self._progress.position
        return to_state(position, self._data(), self._digest(position))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass give the rest of a saved epoch, with the saved seed from then on.

        With the same ranks, workers and batch size it gives the very batches of an unbroken run.
        With others, it gives each row that no rank had seen.
        """
        position, digest = from_state(state, self._data(), self._location)
        if position.order.shuffle != self._progress.start.order.shuffle:
            raise ArgumentError(
                f"{self._location}: this state is from a loader with "
                f"shuffle={position.order.shuffle}. Make this one the same way."
            )
        if digest != self._digest(position):
            raise ArgumentError(
                f"{self._location}: this state's epoch was shuffled in another order than it would "
                "be here, so rows would be repeated and missed. That happens when a store moves to "
                "or from an object store, or with another release of featurestore or NumPy. Start "
                f"that epoch again with loader.set_epoch({position.order.epoch})."
            )
        self._move_to(position)

    def close(self) -> None:
        """End all threads and workers, and free what was read ahead. A new pass restarts them."""
        _close_all(self._pipelines)

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_pipelines": None, "_progress": replace(self._progress)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._own_pipelines()

    def _own_pipelines(self) -> None:
        self._pipelines: list[Pipeline] = []
        weakref.finalize(self, _close_all, self._pipelines)

    def _free_pipeline(self) -> Pipeline:
        """Return an idle pipeline. There is more than one only if passes overlap."""
        for pipeline in self._pipelines:
            if not pipeline.busy and pipeline.process == os.getpid():
                return pipeline
        context = multiprocessing.get_context(self._settings.start_method)
        pin = self._settings.pin_memory and torch.cuda.is_available()
        self._pipelines.append(Pipeline(self._reader, context, pin))
        return self._pipelines[-1]

    def _move_to(self, position: Position) -> None:
        self._progress = _Progress(position, position.done)

    def _begin(self) -> tuple[_Progress, int]:
        layout, rank = self._layout()
        position = self._progress.position
        if self._progress.begun:
            position = self._reader.after(position)
        if self._check_seed():
            seeds = [position.order.seed]
            dist.broadcast_object_list(seeds, 0)
            position = replace(position, order=replace(position.order, seed=seeds[0]))
            self._seed_is_drawn = False
        self._move_to(position.under(layout))
        self._progress.begun = True
        return self._progress, rank

    def _layout(self) -> tuple[Layout, int]:
        """Look at the process group each time: Lightning makes it after the loader is made."""
        settings, reader = self._settings, self._reader
        rank, ranks = settings.rank, settings.ranks
        if ranks is None and (has_group() or rank is None):
            ranks = dist.get_world_size() if has_group() else 1
        if rank is None and (has_group() or ranks == 1):
            rank = 0 if ranks == 1 else dist.get_rank()
        if rank is None or ranks is None or rank >= ranks:
            raise ArgumentError(
                f"rank is {rank} and world_size is {ranks}, but rank must be below world_size. "
                "Without a process group, pass both or neither."
            )
        order = reader.epochs.order(0, 0)
        lanes = max(reader.workers, 1) if order.shuffle else 1
        layout = Layout(
            reader.batch_size, ranks, lanes, order.shuffle, settings.drop_last, order.bucket or 1
        )
        return layout, rank

    def _check_seed(self) -> bool:
        """Return whether the ranks have yet to agree on a seed."""
        layout = self._layout()[0]
        needed = self._seed_is_drawn and layout.equal and layout.ranks > 1
        if needed and not has_group():
            raise ArgumentError(
                f"{self._location}: {layout.ranks} ranks must shuffle alike, and with seed=None "
                "they agree through a process group, but there is none. Pass the same seed on "
                "every rank, or call torch.distributed.init_process_group first."
            )
        return needed

    def _data(self) -> str:
        view, balance = self._reader.epochs.view, self._reader.epochs.balance
        labels = "" if balance is None else f"/{view.fingerprint}/{balance}"
        return self.dataset._view.fingerprint + labels

    def _digest(self, position: Position) -> int | None:
        """Identify the order of an epoch that is under way. Any order can start a new one."""
        order = position.order
        untouched = not position.done and size_of(position.slots) == len(self.dataset)
        if untouched or not (order.shuffle or order.bucket):
            return None
        if order not in self._digests:
            self._digests = {order: order_digest(self._reader.epochs.plan_for(order))}
        return self._digests[order]


def _close_all(pipelines: list[Pipeline]) -> None:
    for pipeline in pipelines:
        pipeline.close()


def _start_method(context: Any) -> str | None:
    if isinstance(context, multiprocessing.context.BaseContext):
        return context.get_start_method()
    if context is not None and context not in (methods := multiprocessing.get_all_start_methods()):
        raise ArgumentTypeError(
            f"multiprocessing_context must be one of {listing(methods)}, not {context!r:.60}."
        )
    return None if context is None else str(context)
