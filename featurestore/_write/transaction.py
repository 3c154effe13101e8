"""The one way to change a store: begin, append or rewrite, then commit or abort."""

import contextlib
import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

from featurestore._base.interrupts import defer_interrupts
from featurestore._base.threads import Background
from featurestore._errors import (
    ArgumentError,
    CorruptStoreError,
    FeatureStoreError,
    StorageError,
)
from featurestore._format.codecs import FormatError
from featurestore._format.schema import ArraySpec
from featurestore._format.snapshot import Snapshot
from featurestore._format.versions import VERSION
from featurestore._read.opening import open_snapshot
from featurestore._storage.base import Storage, is_url, storage_error
from featurestore._storage.local import LocalStorage, PathLike
from featurestore._storage.remote import RemoteStorage
from featurestore._write.appender import Appender, Published, ShardKey
from featurestore._write.columns import Columns
from featurestore._write.local import LocalTarget
from featurestore._write.options import WriteOptions
from featurestore._write.remote import RemoteTarget
from featurestore._write.resume import Run, refuse_unfinished_job
from featurestore._write.target import Target, TemporaryTarget

# A commit rewrites each array's last shard, so timed ones are kept this far apart.
COMMIT_SECONDS = 60.0
# Full shards of less than this are not worth a thread.
BACKGROUND_BYTES = 1 << 20


class Transaction:
    """Changes to the store at a target, which no reader sees before a commit.

    `state` is what the next commit will show, together with the rows in `columns`. Leaving a `with`
    block without `close` aborts, except that a job keeps the rows that a rerun can resume after.
    It is not safe to share between threads.
    """

    def __init__(self, target: Target, options: WriteOptions) -> None:
        self.target, self.options = target, options
        self.committed = self.state = target.snapshot
        self.columns = self.new_columns()
        # Set if the transaction appends to all columns, and not for other changes.
        self.run: Run | None = None
        # Whether a rerun would continue after the committed rows.
        self.resumes = False
        # Gives the records of what made each column, which may be known only once rows have come.
        self.provenance: Callable[[], Mapping[str, Any]] = dict
        self.closed = self._finishing = self._released = self._in_doubt = False
        self._failure: OSError | None = None
        self._last_commit = time.monotonic()
        # It runs only during `write`, and a commit waits for it.
        self._publishing: Background[Published] = Background()
        self._publishing_shards: set[ShardKey] = set()

    @classmethod
    def begin(
        cls,
        path: PathLike,
        options: WriteOptions,
        fingerprint: str | None = None,
        *,
        resumable: bool = True,
    ) -> Self:
        """Begin appending to the store that `options.mode` asks for, or resume a job's own.

        A job that cannot start at any row is not `resumable`, and is written all or nothing.
        """
        target: Target
        if is_url(path):
            target = RemoteTarget(RemoteStorage.at(path, options.storage_options), fingerprint)
        else:
            target = LocalTarget(LocalStorage.at(path), options, fingerprint)
        try:
            self, base = cls(target, options), target.snapshot
            self.run = Run.start(base, fingerprint, options)
            self.resumes = resumable and fingerprint is not None and target.keeps_progress
            self.state = replace(base, attrs=base.attrs | options.attrs)
            with self.guard("open the store"):
                self.columns = self.columns.resumed(base, target.full_bytes)
        except BaseException:
            target.release(discard=True)
            raise
        return self

    @classmethod
    @contextlib.contextmanager
    def temporary(cls, beside: PathLike, options: WriteOptions) -> Iterator[Self]:
        """Begin a store that lasts until the block ends. `flush` returns it for reading."""
        with TemporaryTarget.beside(beside) as target, cls(target, options) as self:
            yield self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self.resumes and self.rows > self.target.snapshot.rows:
            self.suspend(discard=True)
        else:
            self.abort()

    @property
    def rows(self) -> int:
        """The rows of the columns being written, with those that are not committed yet."""
        return self.columns.rows

    @property
    def seconds_to_commit(self) -> float:
        return self._last_commit + COMMIT_SECONDS - time.monotonic()

    def new_columns(self, taken: Iterable[str] = ()) -> Columns:
        """Return columns for the next batch to define, beside arrays of the `taken` names."""
        target = self.target
        columns = Columns(target.storage, self.options, target.location, target.claim, {})
        return replace(columns, taken=(*taken,), rechunk_to=self._rechunk_to)

    def _rechunk_to(self, appender: Appender) -> Storage | None:
        # The array is about to be read back, with any shard that is on its way.
        self._publishing.join()
        return self.target.rechunk_to(appender)

    def write(self, batches: Iterable[Mapping[str, Any]]) -> None:
        """Append each batch. A full shard is published while the next one is being filled."""
        try:
            for batch in batches:
                self.append(batch, overlap=True)
                del batch
                if self.resumes:
                    self.commit_if_due()
        finally:
            # An abort would let go of the lock while a shard may still be renamed into the store.
            with defer_interrupts():
                self._publishing.join()

    def append(self, batch: Mapping[str, Any], *, overlap: bool = False) -> None:
        run = self.run
        if run and not run.origin:
            refuse_unfinished_job(run.base, "appending other rows")
        with self.guard("append"):
            # This one assignment is what makes an append all or nothing.
            self.columns = self.columns.extended(batch)
            if self._full_shards() - self._publishing_shards:
                self._publish_full(overlap)

    def _full_shards(self) -> set[ShardKey]:
        return {key for a in self.columns.appenders if a.full for key in a.unpublished}

    def _publish_full(self, overlap: bool) -> None:
        """Publish the full shards, after any earlier ones. That mostly waits for the disk."""
        self._note_published(self._publishing.take())
        appenders = self.columns.appenders

        def publish() -> Published:
            return {key: size for a in appenders for key, size in a.publish_full().items()}

        size = sum(sum(shard.sizes) for a in appenders for shard in a.full)
        if not overlap or size < BACKGROUND_BYTES:
            self._note_published(publish())
        else:
            self._publishing.start(publish)
            self._publishing_shards = self._full_shards()

    def _note_published(self, published: Published | None) -> None:
        """Should Ctrl-C lose the note, the shards are published again, with the same bytes."""
        self._publishing_shards = set()
        if published:
            self.columns = self.columns.map(lambda appender: appender.without(published))
            self.target.collect(self.columns.appenders)

    def flush(self) -> Snapshot:
        """Put every appended row into a shard, and return the state that a commit would show."""
        with self.guard("write a shard"):
            self._note_published(self._publishing.take())
            self.columns = self.columns.map(Appender.published)
            self.target.collect(self.columns.appenders)
        columns = self.state.by_name | {column.name: column for column in self.columns.specs}
        return replace(self.state, columns=tuple(columns.values()))

    def commit_if_due(self) -> None:
        """Commit on the timer, or after a shard unless that rewrites too much of other columns."""
        appenders = self.columns.appenders
        due = self.seconds_to_commit <= 0
        if not due and any(appender.filled_a_shard for appender in appenders):
            new = sum((a.length - a.spec.length) * a.spec.row_bytes for a in appenders)
            rewritten = sum(sum(a.shard.sizes) for a in appenders if not a.filled_a_shard)
            due = rewritten <= max(new // 8, 1 << 20)
        if due:
            self.commit()

    def commit(self, *, last: bool = False) -> None:
        old, new = self.committed, self.flush().with_provenance(self.provenance())
        if self.run is not None:
            new = self.run.marked(new, last=last)
        history = new.history.extended(new.rows, self.target.claim.author, ends=new.complete)
        new = replace(new, history=history, version=old.version)
        if self._in_doubt or new != old or json.dumps(new.attrs) != json.dumps(old.attrs):
            # If the commit is interrupted, the root on disk may be either.
            self._in_doubt, new = True, replace(new, version=VERSION)
            with self.guard("commit"):
                if rechunked := self._rechunked():
                    self.target.swap_in(new, {array.name for array in rechunked})
                    self._follow_swap()
                else:
                    changed = [c for c in new.columns if c != old.by_name.get(c.name)]
                    self.target.commit(new, changed)
        self.committed, self._last_commit = new, time.monotonic()
        self._in_doubt = False

    def _rechunked(self) -> list[ArraySpec]:
        """Return the arrays that wait in a successor, for the next commit to swap in."""
        return [a.spec for a in self.columns.appenders if a.storage != self.target.storage]

    def _follow_swap(self) -> None:
        if (rechunked := self._rechunked()) and self.target.finish_swap(rechunked[0]):
            self.columns = self.columns.map(lambda a: replace(a, storage=self.target.storage))

    def close(self) -> Snapshot:
        """Commit for the last time, put the store in its place, and return it.

        If this raises, the caller still has to `suspend` or `abort`, as a `with` block does.
        """
        self.commit(last=True)
        self._finishing = True
        with self.guard("replace the store"):
            snapshot = self.target.finish(self.committed)
        self._release(discard=False)
        return snapshot

    def suspend(self, *, discard: bool = False) -> None:
        """Commit the finished appends, if the disk allows, and leave the store incomplete."""
        try:
            if not self.closed and self._failure is None and not self._finishing:
                self.commit()
        finally:
            self._release(discard=discard)

    def abort(self) -> None:
        """Forget all that is not committed, and a store with no rows that this one created."""
        self._release(discard=True)

    def _release(self, *, discard: bool) -> None:
        self.closed = True
        if not self._released:
            # Ctrl-C may have come just before `write` could wait for it.
            self._publishing.join()
            self.target.release(discard=discard)
            self._released = True

    @contextlib.contextmanager
    def guard(self, action: str) -> Iterator[None]:
        """Explain a failure, and refuse calls after it: no file is trusted after a failed fsync."""
        location, advice = self.target.location, self.target.advice
        if self.closed:
            raise ArgumentError(f'{location}: this writer is closed. Open one with mode="a".')
        if self._failure is not None:
            raise StorageError(
                f"{location}: this writer stopped after an I/O error. {advice}"
            ) from self._failure
        try:
            if self._in_doubt:
                self._follow_swap()
            yield
        except FormatError as error:
            self._failure = CorruptStoreError(
                f"{location}: could not {action}: a column changed under the writer ({error}). "
                "Run verify() on the store."
            )
            raise self._failure from None
        except FeatureStoreError as error:
            if isinstance(error, StorageError):
                self._failure = error
            raise
        except OSError as error:
            self._failure = storage_error(error, location, action, advice)
            raise self._failure from error


class Change(Transaction):
    """A transaction on a local store that exists, with one commit."""

    target: LocalTarget

    def __init__(self, path: PathLike, options: WriteOptions) -> None:
        open_snapshot(path)
        target = LocalTarget(LocalStorage.at(path), replace(options, mode="a"))
        target.advice = "The store is as it was before, or has the whole change."
        super().__init__(target, options)

    def stage(self, shared: Snapshot | None = None) -> None:
        """Make the change in a successor that shares this store's shards, or those of `shared`.

        A change that replaces a shard or moves one needs this, to be all or nothing.
        """
        self.target.stage(shared or self.committed)
        self.state = replace(self.state, storage=self.target.storage)

    def touch(self, columns: Iterable[str], action: str) -> None:
        """Note that values will change or go. A job counts only while its columns are intact."""
        origin = self.state.origin
        if origin is not None and not set(columns).isdisjoint(origin.columns):
            refuse_unfinished_job(self.committed, action)
            self.state = replace(self.state, origin=None)
