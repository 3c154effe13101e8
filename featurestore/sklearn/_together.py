"""One stream of rows for the `partial_fit` of many estimators."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np

from featurestore._base.progress import progress_bar
from featurestore._base.rows import Array
from featurestore._compute.batches import Stream, batch_rows, batches, cut
from featurestore._compute.data import POSITION, Block
from featurestore.sklearn._incremental import Trainer
from featurestore.sklearn._jobs import Job, Shared, alive


def train_together(jobs: Sequence[Job], shared: Shared) -> None:
    """Each epoch is one pass, from which every job takes its own rows, in batches of its size."""
    data, options = shared.data, shared.options
    subsets = {key: shared.take(rows) for key, rows in {id(j.rows): j.rows for j in jobs}.items()}
    feeds: dict[tuple[int, int, int], _Feed] = {}
    for job in jobs:
        with job.guard():
            trainer = Trainer(job.last, job.before, subsets[id(job.rows)], options, job.model)
            key = (id(job.rows), trainer.size, trainer.least)
            if key not in feeds:
                feeds[key] = _Feed(shared.counts(job.rows), trainer.size, trainer.least)
            feeds[key].trainers[job] = trainer
    trainers = [trainer for feed in feeds.values() for trainer in feed.trainers.values()]
    if not trainers:
        return
    epochs = max(trainer.epochs for trainer in trainers)
    label = f"{len(trainers)} fits of {type(trainers[0].step).__name__}"
    size = batch_rows(data.width(), options.memory)
    blocks = data.packed_blocks if options.sparse else data.blocks
    with (
        closing(Stream(blocks(options.order, epochs))) as stream,
        progress_bar(label, epochs * len(data), enabled=options.progress) as advance,
    ):
        trainers[0].check_order(stream.peek())
        for epoch in range(1, epochs + 1):
            active = [feed for feed in feeds.values() if feed.trainers]
            if not active:
                break
            for batch in batches(stream, cut(len(data), size), advance):
                counted = batch[POSITION] - data.first_row
                for feed in active:
                    feed.add(batch, counted)
            for feed in active:
                feed.end_epoch(epoch)


class _Feed:
    """Collects the rows of one fold into batches of one size, for the trainers that take those."""

    def __init__(self, counts: Array, size: int, least: int) -> None:
        self._counts = counts
        self._sizes = list(cut(int(counts.sum()), size, least))
        self._done = self._held = 0
        self._parts: list[Block] = []
        self.trainers: dict[Job, Trainer] = {}

    def add(self, batch: Block, positions: Array) -> None:
        rows = np.repeat(np.arange(len(positions)), self._counts[positions])
        while len(rows):
            part, rows = np.split(rows, [self._sizes[self._done] - self._held])
            self._parts.append({role: values[part] for role, values in batch.items()})
            self._held += len(part)
            if self._held == self._sizes[self._done]:
                self._learn()

    def _learn(self) -> None:
        for job in alive([*self.trainers]):
            # Each gets its own copy, since a step with copy=False changes it.
            batch = {
                role: np.concatenate([p[role] for p in self._parts]) for role in self._parts[0]
            }
            with job.guard():
                self.trainers[job].learn(batch)
        self._parts, self._held, self._done = [], 0, self._done + 1

    def end_epoch(self, epoch: int) -> None:
        self._done = 0
        for job, trainer in list(self.trainers.items()):
            with job.guard():
                if job.error is None and not trainer.end_epoch() and epoch < trainer.epochs:
                    continue
                if job.error is None:
                    trainer.finish()
            del self.trainers[job]
