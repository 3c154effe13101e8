"""One stream of rows for the `partial_fit` of one estimator or of many."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from featurestore._base.progress import progress_bar
from featurestore._base.rows import Array
from featurestore._compute.batches import Stream, batch_rows, batches, cut, gather
from featurestore._compute.data import POSITION, Block, Data, LazyBlock
from featurestore._plan.budget import kept_rows_bytes
from featurestore.sklearn._context import Context, Job, pick
from featurestore.sklearn._incremental.trainer import Trainer
from featurestore.sklearn._options import Options

_ROLES = ("x", "y", "sample_weight")


def fit_incrementally(jobs: Sequence[Job], context: Context) -> None:
    """Each epoch is one pass, from which every job takes its own rows, in batches of its size."""
    options, trainers = context.options, []
    subsets = {key: context.take(rows) for key, rows in {id(j.rows): j.rows for j in jobs}.items()}
    for job in jobs:
        with job.guard():
            trainers.append(Trainer(job, subsets[id(job.rows)], options))
    _fit_at_once([trainer for trainer in trainers if _needs_no_batches(trainer, context)], context)
    if trainers := [trainer for trainer in trainers if trainer.is_active]:
        _run_epochs(trainers, context)
    for trainer in trainers:
        trainer.finish()


def _needs_no_batches(trainer: Trainer, context: Context) -> bool:
    """Whether the estimator's own `fit` can have all the rows, and no option asks for more."""
    options = context.options
    asked = options.batch_size, options.classes, options.held_out
    return (
        trainer.is_open_ended
        and hasattr(trainer.step, "fit")
        and all(option is None for option in asked)
        and _can_keep(context.data, options, trainer.widest if trainer.job.before else 0)
    )


def _can_keep(data: Data, options: Options, made: int = 0) -> bool:
    """Whether the rows fit in memory, and so do the `made` float64 that steps make of each."""
    x = data.empty("x")
    # Values of float16 are widened, and the size of texts is unknown.
    size = max(max(x.itemsize, 4) * data.width(), 8 * made) + 8 * ("y" in data and data.width("y"))
    fits = len(data) * size <= kept_rows_bytes(options.memory)
    return fits and x.dtype.kind in "biuf" and not options.sparse


def _fit_at_once(trainers: list[Trainer], context: Context) -> None:
    roles = [role for role in _ROLES if any(role in trainer.data for trainer in trainers)]
    held = {role: gather(context.data, role, context.options.memory) for role in roles}
    for trainer in trainers:
        label = f"{type(trainer.step).__name__}, in memory"
        with progress_bar(label, None, enabled=context.options.progress, unit=""):
            trainer.fit_at_once({role: pick(rows, trainer.job.rows) for role, rows in held.items()})


def _blocks(data: Data, options: Options, epochs: int, *, fair: bool) -> Iterator[LazyBlock]:
    """Yield the blocks of all epochs. Rows that fit in memory are read only for the first."""
    if epochs == 1 or not _can_keep(data, options):
        source = data.packed() if options.sparse else data
        yield from source.blocks(options.order, epochs, fair=fair)
        return
    parts = [read() for read in data.blocks(options.order, fair=fair)]
    kept = {role: np.concatenate([part.pop(role) for part in parts]) for role in list(parts[0])}

    def block(rows: Array) -> Block:
        return {role: values[rows] for role, values in kept.items()}

    for epoch in range(epochs):
        rows = np.arange(len(data))
        if epoch and options.order.shuffle:
            replace(options.order, epoch=epoch).generator("blocks").shuffle(rows)
        for part in np.array_split(rows, min(len(rows), 4)):
            yield functools.partial(block, part)


def _run_epochs(trainers: list[Trainer], context: Context) -> None:
    options, groups = context.options, defaultdict[object, list[Trainer]](list)
    for trainer in trainers:
        groups[id(trainer.job.rows), trainer.size, trainer.least].append(trainer)
    first, epochs = trainers[0], max(trainer.epochs_left for trainer in trainers)
    label, data, size, least = type(first.step).__name__, first.data, first.size, first.least
    feeds: list[Callable[[Block], None]] = [first.learn]
    if len(trainers) > 1:
        label, data, least = f"{len(trainers)} fits of {label}", context.data, 1
        size = batch_rows(data.width(), options.memory)
        feeds = [_Feed(group, context.counts(group[0].job.rows)) for group in groups.values()]
    shown, total = options.progress, None if first.is_open_ended else epochs
    # Scalers and naive Bayes learn the same in any order.
    fair = any(trainer.is_iterative for trainer in trainers)
    with (
        closing(Stream(_blocks(data, options, epochs, fair=fair))) as stream,
        progress_bar(label, total, enabled=shown and epochs > 1, unit="epochs") as count_epoch,
    ):
        while active := [trainer for trainer in trainers if trainer.is_active]:
            with progress_bar(label if epochs == 1 else "", len(data), enabled=shown) as advance:
                for batch in batches(stream, cut(len(data), size, least), advance):
                    for feed in feeds:
                        feed(batch)
                    if not any(trainer.is_active for trainer in active):
                        return
            for trainer in active:
                trainer.end_epoch(report=len(trainers) == 1)
            count_epoch(1)


class _Feed:
    """Collects the rows of one fold into batches of one size, for the trainers that take those."""

    def __init__(self, trainers: list[Trainer], counts: Array) -> None:
        self._trainers, self._counts = trainers, counts
        self._sizes = list(cut(int(counts.sum()), trainers[0].size, trainers[0].least))
        self._done = self._held = 0
        self._parts: list[Block] = []

    def __call__(self, batch: Block) -> None:
        active = [trainer for trainer in self._trainers if trainer.is_active]
        rows = np.repeat(np.arange(len(batch[POSITION])), self._counts[batch[POSITION]])
        while active and len(rows):
            size = self._sizes[self._done % len(self._sizes)]
            part, rows = np.split(rows, [size - self._held])
            self._parts.append({role: values[part] for role, values in batch.items()})
            self._held += len(part)
            if self._held == size:
                for trainer in active:
                    # Each gets its own copy, since a step with copy=False changes it.
                    trainer.learn({r: np.concatenate([p[r] for p in self._parts]) for r in batch})
                self._parts, self._held, self._done = [], 0, self._done + 1
