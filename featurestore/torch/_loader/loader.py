"""`Loader`: which epoch and batch comes next on this rank, and the iterator that hands them out."""

import functools
import hashlib
import types
import weakref
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from featurestore._base.arguments import listing, resolve_seed, whole_number
from featurestore._base.caching import cached_property
from featurestore._base.interrupts import run_in_destructor
from featurestore._errors import ArgumentError, warn
from featurestore._plan.plan import Order
from featurestore._plan.ranks import Layout, size_of
from featurestore._state import PickledAsState
from featurestore.torch._dataset import Dataset, LazyBatch
from featurestore.torch._loader.cursor import Cursor, from_state, order_digest, to_state
from featurestore.torch._loader.pipeline import Pipeline
from featurestore.torch._loader.reader import Reader
from featurestore.torch._ranks import agree, can_agree, has_group, rank_and_size


@dataclass
class Progress:
    """`done` moves on with each batch that is handed out."""

    start: Cursor
    done: int
    begun: bool = False

    @property
    def cursor(self) -> Cursor:
        return replace(self.start, done=self.done)


class Loader(PickledAsState):
    """What `fst.torch.loader` returns. As a context manager, it closes itself."""

    def __init__(
        self, dataset: Dataset, reader: Reader, seed: int | None, generated: int | None
    ) -> None:
        """`generated` stands in for a missing seed. Unlike a seed, it may differ between ranks."""
        self.dataset, self.batch_size, self._reader = dataset, reader.batch_size, reader
        self.classes = dataset.classes
        self._location = reader.epochs.view.location
        self._seed_is_drawn = seed is None
        seed = generated if seed is None else seed
        # Whether another run of the program gets the same seed.
        self._seed_repeats = seed is not None
        self._last_digest: tuple[Order, int] | None = None
        self._move_to(reader.start_of(resolve_seed(seed), 0, self._layout()[0]))
        if rank_and_size() is None:  # Under a launcher, a process group may yet be made.
            self._needs_common_seed()

    def __len__(self) -> int:
        """The batches that this rank gets in a whole epoch."""
        layout, rank = self._layout()
        return layout.batches(((0, len(self.dataset)),), rank)

    def __repr__(self) -> str:
        columns = listing(self._reader.epochs.columns)
        return f"<Loader {self._location!r}: {len(self):,} batches of {columns}>"

    def __iter__(self) -> Generator[Any, None, None]:
        return self._iterate()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. A state just loaded for that epoch keeps its place."""
        progress, epoch = self._progress, whole_number(epoch, "epoch")
        order = progress.start.order
        if progress.begun or epoch != order.epoch:
            self._move_to(self._reader.start_of(order.seed, epoch, progress.start.layout))

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch handed out, as a small dict of JSON values.

        Between two batches all ranks have the same place, so rank 0's state serves them all.
        """
        cursor = self._progress.cursor
        digest = self._digest(cursor)
        runs = None if digest is None else self._reader.epochs.fair_runs(cursor.order)
        return to_state(cursor, self._data_digest, digest, runs)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass give the rest of a saved epoch, with the saved seed from then on.

        With the same ranks, workers and batch size it gives the very batches of an unbroken run.
        With others, it gives each row that no rank had seen.
        """
        cursor, digest = from_state(state, self._data_digest, self._location)
        if cursor.order.shuffle != self._progress.start.order.shuffle:
            raise ArgumentError(
                f"{self._location}: this state is from a loader with "
                f"shuffle={cursor.order.shuffle}. Make this one the same way."
            )
        if digest is not None:
            cursor = self._resumed(cursor, digest, state.get("runs"))
        self._move_to(cursor)
        self._seed_repeats = True

    def _resumed(self, cursor: Cursor, digest: int, runs: list[int] | None) -> Cursor:
        """Take on the order of an epoch that is under way, and return where to go on.

        Its `runs` are kept, since columns that are not read may call for others by now. A state
        has none if its order took no notice of sorted labels.
        """
        order, epochs = cursor.order, self._reader.epochs
        short_run, stages = runs or (0, 0)
        plan = replace(epochs.usual_plan(order), short_run=short_run, stages=stages)
        if bool(stages) != (0 < short_run < plan.span_rows) or digest != order_digest(plan):
            raise ArgumentError(
                f"{self._location}: this state's epoch was shuffled in another order than it would "
                "be here, so rows would be repeated and missed. That happens when a store moves to "
                "or from an object store, or with another release of featurestore or NumPy. Start "
                f"that epoch again with loader.set_epoch({order.epoch})."
            )
        if runs and epochs.runs.get(order.memory) != (short_run, stages):
            self.close()  # Workers keep the runs that they started with.
            epochs.runs[order.memory], self._last_digest = (short_run, stages), None
        is_over = cursor.done >= cursor.layout.batches(cursor.slots, 0)
        if runs or is_over or not any(epochs.fair_runs(order, self._layout()[0].ranks)):
            return cursor
        warn(
            f"{self._location}: this state's epoch was shuffled in an order that mixes the store's "
            "sorted labels poorly: by featurestore 0.2, or before they were added. Epoch "
            f"{order.epoch} starts again, in an order that mixes them."
        )
        return self._reader.start_of(order.seed, order.epoch, cursor.layout)

    def close(self) -> None:
        """End all threads and workers, and free what was read ahead. A new pass restarts them."""
        _close_all(self._pipelines)

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    # What other libraries look for in a DataLoader. To skip batches, accelerate makes a plain one
    # from `dataset`, `batch_sampler`, `collate_fn` and `prefetch_factor`.

    prefetch_factor = None

    @property
    def sampler(self) -> Any:
        """An object with `set_epoch`, where Lightning and most DDP scripts look for it."""
        return types.SimpleNamespace(set_epoch=self.set_epoch)

    @property
    def batch_sampler(self) -> "_LazyBatches":
        return _LazyBatches(self)

    @staticmethod
    def collate_fn(batch: Any) -> Any:
        return batch

    def _iterate(self, skip: int | None = None) -> Generator[Any, None, None]:
        # Nothing happens before the first `next`. Lightning makes iterators that it never uses,
        # and sets the epoch only after it has made the one that it does use.
        progress, rank = self._begin(skip)
        start = progress.start
        count = start.layout.batches(start.slots, rank)
        if start.done < count:
            pipeline = self._claim_pipeline()
            try:
                if pipeline.waits_at != (start, rank):
                    pipeline.stop()
                pipeline.waits_at = None
                while progress.done < count:
                    if pipeline.inherited:
                        pipeline = self._claim_pipeline()
                    if not pipeline.running:
                        pipeline.start(progress.cursor, rank)
                    batch = pipeline.take()
                    progress.done += 1
                    if progress.done < count:
                        yield batch
                        del batch  # Or it would stay in memory while the next is read.
                # Done before the last batch goes out, as many loops never ask for one more.
                pipeline.waits_at = self._reader.next_epoch(start), rank
                if self._reader.workers and not self._reader.persistent_workers:
                    pipeline.close()
            except GeneratorExit:
                _interrupt = run_in_destructor(pipeline.stop)
                return
            except BaseException:
                pipeline.stop()
                raise
            finally:
                pipeline.busy = False
            yield batch
        if self._progress is progress:
            self._move_to(self._reader.next_epoch(start))

    def _begin(self, skip: int | None) -> tuple[Progress, int]:
        (layout, rank), reader = self._layout(), self._reader
        for encoder in reader.converter.encoders:
            encoder.check()  # Here, as a worker would keep its verdict after the cure.
        cursor = self._progress.cursor
        if self._progress.begun:
            cursor = reader.next_epoch(cursor)
        if skip and cursor.order.shuffle and not self._seed_repeats:
            raise ArgumentError(
                f"{self._location}: this loader has drawn a new seed, so its first {skip:,} "
                "batches are not those that an earlier run saw. Give it the seed of that run, or "
                "load that run's loader.state_dict(). Always pass a seed to a loader for a Trainer."
            )
        if self._needs_common_seed():
            seed = agree(cursor.order.seed, self._data_digest)
            cursor = replace(cursor, order=replace(cursor.order, seed=seed))
            # Before there is a group, one rank may be looking at a batch by itself.
            self._seed_is_drawn = not has_group()
        if skip is not None:
            whole = reader.start_of(cursor.order.seed, cursor.order.epoch, layout)
            cursor = replace(whole, order=cursor.order, done=skip)
        # Here, or each worker would sample the labels at a time of its own, and they may change.
        # After a resumed epoch, the next may have another `memory`.
        for order in (cursor.order, reader.next_epoch(cursor).order):
            reader.epochs.fair_runs(order, layout.ranks)
        self._move_to(cursor.under(layout))
        self._progress.begun = True
        return self._progress, rank

    def _move_to(self, cursor: Cursor) -> None:
        self._progress = Progress(cursor, cursor.done)

    @cached_property
    def _pipelines(self) -> list[Pipeline]:
        """Like every cached property it is left out of a pickle, so a copy starts its own."""
        pipelines: list[Pipeline] = []
        weakref.finalize(self, run_in_destructor, functools.partial(_close_all, pipelines))
        return pipelines

    def _claim_pipeline(self) -> Pipeline:
        """There is more than one pipeline only if passes overlap, or after a fork."""
        idle = (each for each in self._pipelines if not (each.busy or each.inherited))
        if (pipeline := next(idle, None)) is None:
            self._pipelines.append(pipeline := Pipeline(self._reader))
        pipeline.busy = True
        return pipeline

    def _layout(self) -> tuple[Layout, int]:
        """Look at the process group each time: Lightning makes it after the loader is made."""
        reader = self._reader
        rank, ranks, launched = reader.rank, reader.ranks, rank_and_size()
        if ranks is None and (launched or rank is None):
            ranks = launched[1] if launched else 1
        if rank is None and (launched or ranks == 1):
            rank = launched[0] if launched and ranks != 1 else 0
        if rank is None or ranks is None or rank >= ranks:
            raise ArgumentError(
                f"rank is {rank} and world_size is {ranks}, but rank must be below world_size. "
                "Without a process group, pass both or neither."
            )
        order = reader.epochs.order(0, 0)
        workers = max(reader.workers, 1) if order.shuffle else 1
        layout = Layout(
            reader.batch_size, ranks, workers, order.shuffle, reader.drop_last, order.bucket or 1
        )
        return layout, rank

    def _needs_common_seed(self) -> bool:
        """Return whether the ranks have yet to agree on a seed, and raise if they cannot."""
        layout = self._layout()[0]
        # Draws are right with any seeds, but rank 0's state resumes them only with a common one.
        is_random = layout.equal or (bool(self._reader.epochs.draws) and can_agree())
        needed = self._seed_is_drawn and is_random and layout.ranks > 1
        if needed and not can_agree():
            raise ArgumentError(
                f"{self._location}: {layout.ranks} ranks must shuffle alike, and with seed=None "
                "they agree through a process group or torchrun, but there is neither. Pass the "
                "same seed on every rank, or call torch.distributed.init_process_group first."
            )
        return needed

    @cached_property
    def _data_digest(self) -> str:
        """Identify the rows and how they are drawn."""
        epochs, rows = self._reader.epochs, self.dataset._view.fingerprint
        for draw in epochs.draws:
            rows += f"/{'crop' if draw.is_crop else 'draw'} {draw.count} of {list(draw.columns)}"
        if epochs.weights is not None:
            return f"{rows}/{hashlib.sha256(epochs.weights.data).hexdigest()[:32]}"
        if epochs.balance is not None:
            return f"{rows}/{epochs.view.fingerprint}/{epochs.balance}"
        return rows

    def _digest(self, cursor: Cursor) -> int | None:
        """Identify the order of an epoch that is under way. Any order can start a new one."""
        order = cursor.order
        untouched = not cursor.done and size_of(cursor.slots) == len(self.dataset)
        if untouched or not (order.shuffle or order.bucket):
            return None
        if self._last_digest is None or self._last_digest[0] != order:
            self._last_digest = order, order_digest(self._reader.epochs.plan_for(order))
        return self._last_digest[1]


@dataclass(frozen=True)
class _LazyBatches:
    """A loader's next epoch. It starts at the first batch that is read, and skips those before."""

    loader: Loader

    def __len__(self) -> int:
        return len(self.loader)

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)

    def __iter__(self) -> Iterator[LazyBatch]:
        batches: Iterator[Any] | None = None
        following = 0

        def read(number: int) -> Any:
            nonlocal batches, following
            if batches is not None and number != following:
                raise ArgumentError(
                    f"{self.loader._location}: these batches are one rank's already, so sharing "
                    "them out again would drop rows. Call skip_first_batches after prepare."
                )
            batches, following = batches or self.loader._iterate(skip=number), number + 1
            return next(batches)

        for number in range(len(self)):
            yield LazyBatch(functools.partial(read, number))
        next(batches or self.loader._iterate(skip=len(self)), None)


def _close_all(pipelines: list[Pipeline]) -> None:
    for pipeline in pipelines:
        pipeline.close()
