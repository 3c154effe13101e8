"""One stream of rows for the `partial_fit` of one estimator or of many."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing

import numpy as np

from featurestore._base.progress import progress_bar
from featurestore._base.rows import Array
from featurestore._compute.batches import Stream, batch_rows, batches, cut
from featurestore._compute.data import POSITION, Block
from featurestore.sklearn._context import Context, Job
from featurestore.sklearn._incremental.trainer import Trainer


def fit_incrementally(jobs: Sequence[Job], context: Context) -> None:
    """Each epoch is one pass, from which every job takes its own rows, in batches of its size."""
    options, groups = context.options, defaultdict[object, list[Trainer]](list)
    subsets = {key: context.take(rows) for key, rows in {id(j.rows): j.rows for j in jobs}.items()}
    for job in jobs:
        with job.guard():
            trainer = Trainer(job, subsets[id(job.rows)], options)
            groups[id(job.rows), trainer.size, trainer.least].append(trainer)
    if not (trainers := [trainer for group in groups.values() for trainer in group]):
        return
    first, epochs = trainers[0], max(trainer.epochs_left for trainer in trainers)
    label, data, size, least = type(first.step).__name__, first.data, first.size, first.least
    feeds: list[Callable[[Block], None]] = [first.learn]
    if len(trainers) > 1:
        label, data, least = f"{len(trainers)} fits of {label}", context.data, 1
        size = batch_rows(data.width(), options.memory)
        feeds = [_Feed(group, context.counts(group[0].job.rows)) for group in groups.values()]
    blocks = (data.packed() if options.sparse else data).blocks(options.order, epochs)
    with (
        closing(Stream(blocks)) as stream,
        progress_bar(label, epochs * len(data), enabled=options.progress) as advance,
    ):
        first.check_order(stream.peek())
        while active := [trainer for trainer in trainers if trainer.is_active]:
            for batch in batches(stream, cut(len(data), size, least), advance):
                for feed in feeds:
                    feed(batch)
                if not any(trainer.is_active for trainer in active):
                    return
            for trainer in active:
                trainer.end_epoch(report=options.progress and len(trainers) == 1)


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
