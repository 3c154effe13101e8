"""From a source into a store: the path that every `write`, import and extraction takes."""

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from featurestore._base.arguments import listing, resolve_seed
from featurestore._base.progress import progress_bar
from featurestore._base.rows import dense
from featurestore._errors import FeatureStoreError, SchemaError, StoreExistsError
from featurestore._format.snapshot import Origin, Snapshot
from featurestore._ingest import cluster
from featurestore._ingest.arrays import Viewed
from featurestore._ingest.base import Batches, Source, batch_length
from featurestore._plan.budget import source_memory
from featurestore._plan.view import View
from featurestore._read.keys import check_distinct, locate
from featurestore._read.opening import open_snapshot
from featurestore._read.rows import read
from featurestore._read.scan import check_labels
from featurestore._storage.base import is_url, refuse_url
from featurestore._storage.local import LocalStorage, PathLike
from featurestore._storage.remote import RemoteStorage
from featurestore._write import alter, remote
from featurestore._write.opening import open_session
from featurestore._write.options import WriteOptions
from featurestore._write.remote_drafts import write_columns
from featurestore._write.session import Session


def ingest(
    path: PathLike, source: Source, options: WriteOptions, *, label: str = "Writing"
) -> Snapshot:
    """Write a source. One with a fingerprint resumes its earlier run; others are atomic."""
    if options.mode != "x":
        refuse_url(path, f'mode="{options.mode}"')
    fingerprint = source.fingerprint()
    if fingerprint is not None:
        fingerprint = hashlib.sha256(
            ascii((fingerprint, options.describe_layout())).encode()
        ).hexdigest()

    def recognise(snapshot: Snapshot) -> bool:
        origin = snapshot.origin
        if origin is None:
            # A run that was killed before it could record what it was.
            return not snapshot.columns and not snapshot.complete
        return origin.fingerprint == fingerprint and origin.first_row == 0

    if fingerprint is not None and options.mode == "x":
        # Without the lock, so that a finished store may lie where this user cannot write.
        with contextlib.suppress(FeatureStoreError):
            earlier = open_snapshot(path, options.storage_options)
            if earlier.complete and recognise(earlier):
                return earlier
    if is_url(path):
        return _create_remote(path, source, fingerprint, options, label)
    session = open_session(path, options, None if fingerprint is None else recognise)
    if isinstance(source, cluster.Clustered) and not session.committed.columns:
        return _create_on_cluster(session, source, options, label)
    resumable = source.resumes and fingerprint is not None and options.mode != "w"
    try:
        if not session.rows:
            session.attrs = dict(source.attrs()) | session.attrs
        if fingerprint is not None:
            session.origin = _origin(session.committed, fingerprint, options)
    except BaseException:
        session.abort()
        raise
    try:
        start = session.rows - session.origin.first_row if session.origin else 0
        with contextlib.closing(_read(source, start, options, label)) as batches:
            for batch in batches:
                session.append(batch)
                del batch
                if resumable:
                    session.commit_if_due()
        return session.close()
    except BaseException:
        if resumable and session.rows > session.site.snapshot.rows:
            session.suspend(discard=True)
        else:
            session.abort()
        raise


def _create_remote(
    url: PathLike, source: Source, fingerprint: str | None, options: WriteOptions, label: str
) -> Snapshot:
    """A rerun reads the source from its start, as the narrow columns' shards are put last."""
    read = functools.partial(_read, start=0, options=options, label=label)
    with remote.creating(RemoteStorage.at(url, options.storage_options), fingerprint) as creation:
        if isinstance(source, cluster.Clustered):
            return cluster.write(creation, source, options, read)
        fresh = creation.claim.columns(creation.drafts, options, creation.location)
        with contextlib.closing(read(source)) as batches:
            columns = write_columns(creation, fresh, batches)
        return creation.commit(columns, dict(source.attrs()) | options.attrs)


def _create_on_cluster(
    session: Session, source: cluster.Clustered, options: WriteOptions, label: str
) -> Snapshot:
    read = functools.partial(_read, start=0, options=options, label=label)
    try:
        creation = cluster.SharedDiskCreation(session.site)
        try:
            snapshot = cluster.write(creation, source, replace(options, attrs=session.attrs), read)
        finally:
            creation.dismiss_workers()
    except BaseException:
        session.abort()
        raise
    session.site.release(discard=False)
    return snapshot


def _origin(existing: Snapshot, fingerprint: str, options: WriteOptions) -> Origin:
    origin = existing.origin
    if origin is None or (existing.complete and options.mode == "a"):
        return Origin(fingerprint, existing.rows)
    if origin.fingerprint == fingerprint:
        return origin
    if existing.rows == origin.first_row:
        return Origin(fingerprint, existing.rows)
    raise StoreExistsError(
        f"{existing.location} holds an unfinished run with other inputs or options, which these "
        'rows would not continue. Finish that run first, or pass mode="w" to start again.'
    )


def _read(source: Source, start: int, options: WriteOptions, label: str) -> Batches:
    batches = source.batches(start, replace(options, memory=source_memory(options.memory)))
    bar = progress_bar(label, source.count(), enabled=options.progress, initial=start)
    with contextlib.closing(batches), bar as advance:
        for batch in batches:
            yield batch
            advance(batch_length(batch))
            del batch


@contextlib.contextmanager
def spooled(source: Source, beside: PathLike, options: WriteOptions) -> Iterator[View]:
    """Yield a source as a view, through a temporary store unless it is one already."""
    if isinstance(source, Viewed):
        yield source.view
        return
    if is_url(beside):
        folder, name = tempfile.gettempdir(), "featurestore"
    else:
        folder, name = os.path.split(LocalStorage.at(beside).location)
    os.makedirs(folder, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f"{name}.fst-temp-", dir=folder) as temporary:
        # With the precision, which lets files differ in dtype. Rounding again changes nothing.
        quick = replace(options, mode="x", compression="fast", lock=False)
        yield View.of(ingest(os.path.join(temporary, name), source, quick, label="Reading"))


class Shuffled(Source):
    """A source in the order of a shuffled epoch."""

    resumes = False

    def __init__(self, source: Source, seed: int | None, beside: PathLike) -> None:
        self._source, self._seed, self._beside = source, seed, beside

    def count(self) -> int | None:
        return self._source.count()

    def fingerprint(self) -> str | None:
        inner = self._source.fingerprint()
        return inner and repr((inner, "shuffled", self._seed))

    def attrs(self) -> Mapping[str, Any]:
        return self._source.attrs()

    def batches(self, start: int, options: WriteOptions) -> Batches:
        with spooled(self._source, self._beside, options) as view:
            yield from Viewed(view, resolve_seed(self._seed)).batches(start, options)


def add_columns(
    path: PathLike, source: Source, options: WriteOptions, *, on: str | None, overwrite: bool
) -> Snapshot:
    with alter.altering(path, options) as site, contextlib.ExitStack() as stack:
        if on is not None:
            View.of(site.snapshot).spec(on)
            values = stack.enter_context(spooled(source, path, options))
            source = Viewed(_joined(View.of(site.snapshot), values, on, options.memory))
        if (count := source.count()) not in (None, site.snapshot.rows):
            raise alter.length_error(site.snapshot, f"{count:,}")
        batches = stack.enter_context(contextlib.closing(_read(source, 0, options, "Adding")))
        return alter.add(site, batches, options, overwrite=overwrite)


def _joined(stored: View, values: View, on: str, memory: int) -> View:
    """Return the new values, in the order of the stored rows that have the same keys."""
    where = f"The new values for {stored.location}"
    if on not in values.columns or len(values.columns) < 2:
        raise SchemaError(
            f"{where} need the key column {on!r} and at least one other, but have "
            f"{listing(values.columns)}. If the key is a DataFrame's index, call reset_index()."
        )
    for view, name in ((values, where), (stored, stored.location)):
        check_labels(view, on, "on")
        keys = dense(read(view.select([on]))[on]).ravel()
        check_distinct(keys, on, name)
    positions = locate(values, on, keys, memory, where=where)
    return values.take(positions).select(name for name in values.columns if name != on)
