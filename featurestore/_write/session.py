"""One writer's time with a store: appends, commits, failure and closing."""

import contextlib
import operator
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from featurestore._errors import ArgumentError, CorruptStoreError, FeatureStoreError, StorageError
from featurestore._format.codecs import FormatError
from featurestore._format.snapshot import Origin, Snapshot
from featurestore._storage.base import storage_error
from featurestore._write.appender import Appender
from featurestore._write.columns import Columns
from featurestore._write.commit import commit
from featurestore._write.options import WriteOptions
from featurestore._write.site import Site

# A commit rewrites each array's last shard, so timed ones are kept this far apart.
COMMIT_SECONDS = 60.0
# Makes a snapshot differ from every real one, so that the next commit is not skipped.
_UNKNOWN = Origin("", 0)


class Session:
    """Appends to the store at a site. Not safe to share between threads."""

    def __init__(self, site: Site, options: WriteOptions) -> None:
        self.site = site
        self.committed = site.snapshot
        self.origin: Origin | None = None
        self.closed = self._finishing = self._released = False
        self.attrs = site.snapshot.attrs | options.attrs
        self._failure: OSError | None = None
        self._last_commit = time.monotonic()
        try:
            with self._guard("open the store"):
                columns = Columns.new(site.snapshot.storage, options, site.location)
                self.columns = columns.resumed(site.snapshot, site.full_bytes)
        except BaseException:
            site.release(discard=True)
            raise

    @property
    def rows(self) -> int:
        """The rows in the store, with those that are not committed yet."""
        return self.columns.rows

    @property
    def seconds_to_commit(self) -> float:
        return self._last_commit + COMMIT_SECONDS - time.monotonic()

    def append(self, batch: Mapping[str, Any]) -> None:
        with self._guard("append"):
            if any(len(appender.full) > 1 for appender in self.columns.appenders):
                publish = operator.methodcaller("with_full_published", keep=1)
                self.columns = self.columns.map(publish)
            # This one assignment is what makes an append all or nothing.
            self.columns = self.columns.extended(batch)

    def commit_if_due(self) -> None:
        """Commit on the timer, or after a shard unless other columns make that too dear."""
        appenders = self.columns.appenders
        due = self.seconds_to_commit <= 0
        if not due and any(appender.filled_a_shard for appender in appenders):
            new = sum((a.length - a.spec.length) * a.spec.row_bytes for a in appenders)
            rewritten = sum(sum(a.shard.sizes) for a in appenders if not a.filled_a_shard)
            due = rewritten <= max(new // 8, 1 << 20)
        if due:
            self.commit()

    def commit(self, *, complete: bool = False) -> None:
        with self._guard("commit"):
            self.columns = self.columns.map(Appender.published)
            columns, old = self.columns.specs, self.committed
            origin = self.origin
            if origin is not None and not origin.columns:
                origin = replace(origin, columns=tuple(column.name for column in columns))
            new = Snapshot(old.storage, columns, complete, self.attrs, origin)
            if new != old or new.attrs != old.attrs:
                # Until the commit returns, the root on disk may be either.
                self.committed = replace(old, origin=_UNKNOWN)
                commit(new, [c for c in columns if c != old.by_name.get(c.name)])
            self.committed, self._last_commit = new, time.monotonic()

    def close(self) -> Snapshot:
        """Commit, mark the store complete and put it in its place.

        If this raises, the caller still has to `suspend` or `abort`.
        """
        self.commit(complete=True)
        self._finishing = True
        with self._guard("replace the store"):
            snapshot = self.site.finish(self.committed)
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
        """Forget the rows that are not committed, and the store if this session started it."""
        self._release(discard=True)

    def _release(self, *, discard: bool) -> None:
        self.closed = True
        if not self._released:
            self.site.release(discard=discard)
            self._released = True

    @contextlib.contextmanager
    def _guard(self, action: str) -> Iterator[None]:
        """Refuse calls after a failure. After a failed write or fsync no file can be trusted."""
        location = self.site.location
        advice = 'Committed rows are safe. Reopen with mode="a" to continue at committed_rows.'
        if self.closed:
            raise ArgumentError(f'{location}: this writer is closed. Open one with mode="a".')
        if self._failure is not None:
            raise StorageError(
                f"{location}: this writer stopped after an I/O error. {advice}"
            ) from self._failure
        try:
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
